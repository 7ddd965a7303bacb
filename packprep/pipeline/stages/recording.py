"""Fits documents to rows, and keeps the segments, records and ledger of a chunk."""

from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from packprep.errors import PackprepError
from packprep.pipeline.accounting.ledger import Ledger
from packprep.pipeline.accounting.notices import BAD_RECORD
from packprep.pipeline.documents.document import Documents
from packprep.pipeline.documents.overflow import Fitted, aligned, fit
from packprep.pipeline.inputs import SKIP_HINT, Source
from packprep.pipeline.options import Options
from packprep.pipeline.shapes.fields import getter
from packprep.pipeline.stages import chunk


class RecordFault(PackprepError):
    """(part, line within it, cause). Only the driver knows how many lines came before the part."""


@dataclass
class Batch:
    source: Source
    values: list[Any] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    parts: list[int] = field(default_factory=list)
    bytes: int = 0


@dataclass
class Recorder:
    options: Options
    writer: chunk.ChunkWriter
    # None stores no tokens.
    id_type: str | None = None
    masked: bool = False
    ledger: Ledger = field(default_factory=Ledger)
    records: int = 0
    segments: int = 0
    tokens: int = 0
    top_id: int = 0
    hides_tokens: bool = False

    def record(self, batch: Batch, kind: str, documents: Documents) -> None:
        policy = self.options.overflow_for(kind)
        fitted = fit(documents, policy, self.options)
        self._raise_first_fault(batch, documents, fitted, policy)
        self._store_segments(documents, fitted)
        self._store_records(batch, kind, documents, fitted)

    def _raise_first_fault(
        self, batch: Batch, documents: Documents, fitted: Fitted, policy: str
    ) -> None:
        faults, options = {}, self.options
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
        if self.id_type:
            self.writer.append(chunk.IDS, np.ascontiguousarray(tokens.ids, self.id_type))
        if self.masked:
            mask = np.ones(len(tokens.ids), bool) if documents.mask is None else documents.mask
            self.writer.append(chunk.MASK, mask)
            self.hides_tokens = self.hides_tokens or not mask.all()
        if self.id_type == "<u4":
            self.top_id = max(self.top_id, int(tokens.ids.max(initial=0)))
        self.segments += len(segments)
        self.tokens += len(tokens.ids)

        align, histograms = self.options.align, self.ledger.histograms
        histograms["segments"].add(fitted.lengths)
        units = aligned(fitted.lengths, align) // align
        histograms["items"].add(units.reshape(-1, documents.sides).sum(axis=1))

    def _store_records(self, batch: Batch, kind: str, documents: Documents, fitted: Fitted) -> None:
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
