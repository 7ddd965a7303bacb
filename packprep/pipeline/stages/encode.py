"""Encode: one chunk of input to flat tokens, segments and a ledger."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from packprep.errors import PackprepError
from packprep.formats.storage import Location
from packprep.pipeline.documents import Documents
from packprep.pipeline.inputs import SKIP_HINT, Part, Source
from packprep.pipeline.kinds import KINDS
from packprep.pipeline.kinds.stored import restore
from packprep.pipeline.ledger import Ledger
from packprep.pipeline.notices import BAD_RECORD
from packprep.pipeline.observer import Advance
from packprep.pipeline.overflow import Fitted, aligned, fit
from packprep.pipeline.readers import READERS, dataset
from packprep.pipeline.readers.base import BATCH_BYTES
from packprep.pipeline.recipe import Recipe
from packprep.pipeline.shapes.detect import Shape, getter
from packprep.pipeline.stages import chunk
from packprep.pipeline.tasks import Receipt, Task, keep
from packprep.pipeline.tokenizing.encoder import Encoder
from packprep.pipeline.tokenizing.tokens import Tokens

# Characters at the start of the input on which the engines must agree.
_FIRST_CHECK = 1 << 15


class RecordFault(PackprepError):
    """(part, line within it, cause). Only the driver knows how many lines came before the part."""


def needs_tokenizer(source: Source) -> bool:
    return bool(source.shape and source.shape.kind != "tokens" and source.format != dataset.FORMAT)


def kind_of(shape: Shape | None) -> str:
    """Tokenized records are treated as text if all of their tokens are trained."""
    if shape and shape.kind == "tokens":
        return "completion" if {"mask", "labels"} & shape.columns.keys() else "text"
    return shape.kind if shape else "text"


@dataclass
class _Batch:
    source: Source
    values: list[Any] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    parts: list[int] = field(default_factory=list)
    bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class Encode(Task):
    stage = "encode"

    parts: tuple[Part, ...]
    recipe: Recipe
    first: bool

    @property
    def weight(self) -> int:
        return sum(part.span.bytes for part in self.parts)

    def run(self, work: Location, out: Path, advance: Advance) -> Receipt:
        sources = [part.source for part in self.parts]
        masked = any(kind_of(source.shape) != "text" for source in sources)
        # Ids that arrive as numbers may be of any size.
        narrow = self.recipe.tokenizer and self.recipe.tokenizer.vocab_size <= 1 << 16
        id_type = "<u2" if narrow and all(map(needs_tokenizer, sources)) else "<u4"
        encoder = self._encoder(work) if any(map(needs_tokenizer, sources)) else None
        parts = [{"lines": 0, "records": 0} for _ in self.parts]
        with chunk.ChunkWriter(out, masked) as writer:
            state = _Encoding(self.recipe, encoder, writer, id_type, masked)
            for batch in self._batches(parts):
                state.add(batch)
                advance(batch.bytes)
        return {
            "parts": parts,
            "segments": state.segments,
            "id_type": id_type,
            "top_id": state.top_id,
            "masked": state.hides_tokens,
            "ledger": state.ledger.to_json(),
        }

    def _encoder(self, work: Location) -> Encoder:
        recipe, info = self.recipe, self.recipe.tokenizer
        assert info is not None
        encoder = keep(
            "encoder",
            (info, recipe.fast),
            lambda: Encoder(
                (work / recipe.tokenizer_file).read_bytes().decode(), info, recipe.fast
            ),
        )
        encoder.extra_checked = _FIRST_CHECK if self.first else 0
        return encoder

    def _batches(self, counts: list[dict[str, int]]) -> Iterator[_Batch]:
        """Small files share a batch, since each batch has a fixed cost."""
        batch: _Batch | None = None
        for index, part in enumerate(self.parts):
            shape, done = part.source.shape, 0
            columns = list(shape.columns.values()) if shape else None
            small = part.span.bytes < BATCH_BYTES // 16 and part.span.format != dataset.FORMAT
            if batch and not (small and batch.source.shape == shape):
                yield batch
                batch = None
            for records in READERS[part.span.format].read(part.span, columns, BATCH_BYTES):
                batch = batch or _Batch(part.source)
                batch.values += records.values
                batch.lines += records.lines
                batch.parts += [index] * len(records.values)
                batch.bytes += records.bytes_read - done
                counts[index]["lines"] = records.lines_read
                counts[index]["records"] += len(records.values)
                if not small or done or batch.bytes >= BATCH_BYTES // 4:
                    yield batch
                    batch = None
                done = records.bytes_read
        if batch:
            yield batch


@dataclass
class _Encoding:
    recipe: Recipe
    encoder: Encoder | None
    writer: chunk.ChunkWriter
    id_type: str
    masked: bool
    ledger: Ledger = field(default_factory=Ledger)
    records: int = 0
    segments: int = 0
    tokens: int = 0
    top_id: int = 0
    hides_tokens: bool = False

    def add(self, batch: _Batch) -> None:
        shape, options = batch.source.shape, self.recipe.options
        if not batch.values:
            return
        kind = kind_of(shape)
        if shape is None:  # No record of this file could be read.
            causes = {i: value.cause for i, value in enumerate(batch.values)}
            documents = Documents(tokens=Tokens.join([]), records=np.arange(0), unusable=causes)
        elif batch.source.format == dataset.FORMAT:
            documents, kind = restore(batch.values, shape), batch.values[0].row["kind"]
            options.check_kind(kind, batch.source.path)
        else:
            documents = KINDS[shape.kind](batch.values, shape, self.encoder, self.recipe)  # type: ignore[arg-type]
        policy = options.overflow_for(kind)
        fitted = fit(documents, policy, options)
        self._raise_first_fault(batch, documents, fitted, policy)
        self._store_segments(documents, fitted)
        self._store_records(batch, kind, documents, fitted)

    def _raise_first_fault(
        self, batch: _Batch, documents: Documents, fitted: Fitted, policy: str
    ) -> None:
        faults, options = {}, self.recipe.options
        if options.on_bad_record == "error":
            faults = {i: f"{_sentence(why)} {SKIP_HINT}" for i, why in documents.unusable.items()}
        if policy == "error" and fitted.overlong.any():
            doc = int(fitted.overlong.argmax())
            needed = fitted.needed_seq_len[doc]
            limit = "--seq-len" if needed > options.row_capacity else "--max-doc-len"
            faults[int(documents.records[doc])] = (
                f"the document needs {needed:,} tokens, more than {limit} allows. "
                f"Raise {limit}, or choose another --overflow."
            )
        if faults:
            first = min(faults)
            raise RecordFault(batch.parts[first], batch.lines[first], faults[first])

    def _store_segments(self, documents: Documents, fitted: Fitted) -> None:
        tokens, docs = documents.tokens, fitted.sequences // documents.sides
        segments = np.zeros(len(docs), chunk.SEGMENT)
        segments["start"] = self.tokens + tokens.bounds[fitted.sequences] + fitted.offsets
        segments["length"] = fitted.lengths
        segments["doc"] = self.records + documents.records[docs]
        segments["offset"] = fitted.offsets
        if documents.history:
            segments["offset"] += documents.history.offsets[fitted.sequences]
        if documents.desirable is not None:
            segments["desirable"] = documents.desirable[docs]
        self.writer.append(chunk.SEGMENTS, segments)
        self.writer.append(chunk.IDS, np.ascontiguousarray(tokens.ids, self.id_type))
        if self.masked:
            mask = np.ones(len(tokens.ids), bool) if documents.mask is None else documents.mask
            self.writer.append(chunk.MASK, mask)
            self.hides_tokens = self.hides_tokens or not mask.all()
        if self.id_type == "<u4":
            self.top_id = max(self.top_id, int(tokens.ids.max(initial=0)))
        self.segments += len(segments)
        self.tokens += len(tokens.ids)

        align, histograms = self.recipe.options.align, self.ledger.histograms
        histograms["segments"].add(fitted.lengths)
        units = aligned(fitted.lengths, align) // align
        histograms["items"].add(units.reshape(-1, documents.sides).sum(axis=1))

    def _store_records(
        self, batch: _Batch, kind: str, documents: Documents, fitted: Fitted
    ) -> None:
        own, sides, shape = documents.records, documents.sides, batch.source.shape
        records = np.zeros(len(batch.values), chunk.RECORD)
        records["part"], records["line"] = batch.parts, batch.lines
        records["length"][own] = documents.tokens.lengths.reshape(-1, sides).sum(axis=1)
        records["kept"][own] = fitted.kept
        records["split"][own] = np.bincount(fitted.sequences // sides, minlength=len(own)) > sides
        reasons = {int(own[doc]): why for doc, why in fitted.dropped.items()}
        reasons |= dict.fromkeys(documents.unusable, BAD_RECORD)
        labels = chunk.Labels(len(records), kind, None, reasons, documents.unusable)
        if history := documents.history:
            labels.sources, codes = _coded(history.sources)
            records["part"], records["line"] = codes, history.lines
            records["length"] = history.lengths
            labels.ids, labels.details = history.ids, history.details
            reasons |= history.reasons
        elif shape and "id" in shape.columns:
            ids = map(getter(shape.columns["id"]), batch.values)
            labels.ids = [None if value is None else str(value) for value in ids]
        self.writer.append(chunk.RECORDS, records)
        self.writer.append(chunk.LABELS, msgspec.json.encode(labels) + b"\n")
        self.records += len(records)

        lengths, kept = records["length"], records["kept"]
        self.ledger.tokens.update(
            input=int(lengths.sum()),
            truncated=int((lengths - kept)[kept > 0].sum()),
            dropped=int(lengths[kept == 0].sum()),
        )
        self.ledger.drop_reasons.update(reasons.values())
        self.ledger.notes.update(documents.notes)
        self.ledger.histograms["documents"].add(lengths[lengths > 0])
        self.ledger.histograms["needed"].add(fitted.needed_seq_len[fitted.usable])


def _coded(values: list[str]) -> tuple[list[str], list[int]]:
    codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
    return list(codes), [codes[value] for value in values]


def _sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else text + "."
