"""Encode: one chunk of input to flat tokens, segments and a ledger."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from packprep.errors import PackprepError
from packprep.pipeline.documents import Documents
from packprep.pipeline.inputs import SKIP_HINT, Part
from packprep.pipeline.kinds import KINDS
from packprep.pipeline.ledger import Ledger
from packprep.pipeline.notices import BAD_RECORD
from packprep.pipeline.observer import Advance
from packprep.pipeline.overflow import Fitted, aligned, fit
from packprep.pipeline.readers import READERS
from packprep.pipeline.readers.base import BATCH_BYTES, Records
from packprep.pipeline.recipe import Recipe
from packprep.pipeline.shapes.detect import Shape, getter
from packprep.pipeline.stages import chunk
from packprep.pipeline.tasks import Receipt, Task
from packprep.pipeline.tokenizing.encoder import Encoder
from packprep.pipeline.tokenizing.tokens import Tokens

# Characters at the start of the input on which the engines must agree.
_FIRST_CHECK = 1 << 15

load_encoder = lru_cache(maxsize=1)(Encoder)


class RecordFault(PackprepError):
    """(part, line within it, cause). Only the driver knows how many lines came before the part."""


@dataclass(frozen=True, kw_only=True)
class Encode(Task):
    stage = "encode"

    parts: tuple[Part, ...]
    recipe: Recipe
    masked: bool
    first: bool

    @property
    def weight(self) -> int:
        return sum(part.span.bytes for part in self.parts)

    def run(self, work: Path, out: Path, advance: Advance) -> Receipt:
        recipe = self.recipe
        encoder = load_encoder(work / recipe.tokenizer_file, recipe.tokenizer, recipe.fast)
        encoder.extra_checked = _FIRST_CHECK if self.first else 0
        parts = []
        with chunk.ChunkWriter(out, self.masked) as writer:
            state = _Encoding(self, encoder, writer)
            for index, part in enumerate(self.parts):
                shape, before, lines, done = part.source.shape, state.records, 0, 0
                columns = list(shape.columns.values()) if shape else None
                for batch in READERS[part.span.format].read(part.span, columns, BATCH_BYTES):
                    state.add(index, batch, shape)
                    advance(batch.bytes_read - done)
                    lines, done = batch.lines_read, batch.bytes_read
                parts.append({"lines": lines, "records": state.records - before})
        return {"parts": parts, "segments": state.segments, "ledger": state.ledger.to_json()}


class _Encoding:
    def __init__(self, task: Encode, encoder: Encoder, writer: chunk.ChunkWriter) -> None:
        self.task, self.encoder, self.writer = task, encoder, writer
        self.options = task.recipe.options
        self.ledger = Ledger()
        self.records = self.segments = self.tokens = 0

    def add(self, part: int, batch: Records, shape: Shape | None) -> None:
        if shape is None:  # No record of this file could be read.
            causes = {i: value.cause for i, value in enumerate(batch.values)}
            documents = Documents(tokens=Tokens.join([]), records=np.arange(0), unusable=causes)
        else:
            documents = KINDS[shape.kind](batch.values, shape, self.encoder, self.task.recipe)
        policy = self.options.overflow_for(shape.kind if shape else "text")
        fitted = fit(documents, policy, self.options)
        self._raise_first_fault(part, batch, documents, fitted, policy)
        self._store_segments(documents, fitted)
        self._store_records(part, batch, shape, documents, fitted)

    def _raise_first_fault(
        self, part: int, batch: Records, documents: Documents, fitted: Fitted, policy: str
    ) -> None:
        faults = {}
        if self.options.on_bad_record == "error":
            faults = {i: f"{sentence(why)} {SKIP_HINT}" for i, why in documents.unusable.items()}
        if policy == "error" and fitted.overlong.any():
            doc = int(fitted.overlong.argmax())
            needed = fitted.needed_seq_len[doc]
            limit = "--seq-len" if needed > self.options.row_capacity else "--max-doc-len"
            faults[int(documents.records[doc])] = (
                f"the document needs {needed:,} tokens, more than {limit} allows. "
                f"Raise {limit}, or choose another --overflow."
            )
        if faults:
            raise RecordFault(part, batch.lines[min(faults)], faults[min(faults)])

    def _store_segments(self, documents: Documents, fitted: Fitted) -> None:
        tokens, docs = documents.tokens, fitted.sequences // documents.sides
        segments = np.zeros(len(docs), chunk.SEGMENT)
        segments["start"] = self.tokens + tokens.bounds[fitted.sequences] + fitted.offsets
        segments["length"] = fitted.lengths
        segments["doc"] = self.records + documents.records[docs]
        segments["offset"] = fitted.offsets
        if documents.desirable is not None:
            segments["desirable"] = documents.desirable[docs]
        self.writer.append(chunk.SEGMENTS, segments)
        self.writer.append(chunk.IDS, tokens.ids.astype(self.task.recipe.id_type, copy=False))
        if self.task.masked:
            mask = np.ones(len(tokens.ids), bool) if documents.mask is None else documents.mask
            self.writer.append(chunk.MASK, mask)
        self.segments += len(segments)
        self.tokens += len(tokens.ids)

        align, histograms = self.options.align, self.ledger.histograms
        histograms["segments"].add(fitted.lengths)
        units = aligned(fitted.lengths, align) // align
        histograms["items"].add(units.reshape(-1, documents.sides).sum(axis=1))

    def _store_records(
        self, part: int, batch: Records, shape: Shape | None, documents: Documents, fitted: Fitted
    ) -> None:
        lengths = documents.tokens.lengths.reshape(-1, documents.sides).sum(axis=1)
        pieces = np.bincount(fitted.sequences // documents.sides, minlength=len(lengths))
        records = np.zeros(len(batch.values), chunk.RECORD)
        records["part"], records["line"] = part, batch.lines
        records["length"][documents.records] = lengths
        records["kept"][documents.records] = fitted.kept
        records["split"][documents.records] = pieces > documents.sides
        reasons = {int(documents.records[doc]): why for doc, why in fitted.dropped.items()}
        reasons |= dict.fromkeys(documents.unusable, BAD_RECORD)
        column = shape.columns.get("id") if shape else None
        ids = None if column is None else list(map(_id_text, map(getter(column), batch.values)))
        labels = chunk.Labels(len(records), ids, reasons, documents.unusable)
        self.writer.append(chunk.RECORDS, records)
        self.writer.append(chunk.LABELS, msgspec.json.encode(labels) + b"\n")
        self.records += len(records)

        lost = lengths - fitted.kept
        self.ledger.tokens.update(
            input=int(lengths.sum()),
            truncated=int(lost[fitted.kept > 0].sum()),
            dropped=int(lost[fitted.kept == 0].sum()),
        )
        self.ledger.drop_reasons.update(reasons.values())
        self.ledger.notes.update(documents.notes)
        self.ledger.histograms["documents"].add(lengths[lengths > 0])
        self.ledger.histograms["needed"].add(fitted.needed_seq_len[fitted.usable])


def sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else text + "."


def _id_text(value: Any) -> str | None:
    return None if value is None else str(value)
