"""Measure: encode a chunk once, fit it to several row lengths, and keep no tokens."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from packprep.pipeline.documents.document import Documents, History
from packprep.pipeline.inputs.sampling import Thinning
from packprep.pipeline.options import Options
from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.runtime.tasks import Receipt
from packprep.pipeline.stages.chunk import ChunkWriter
from packprep.pipeline.stages.encode import Encode, make_documents, needs_tokenizer
from packprep.pipeline.stages.recording import Batch, Recorder
from packprep.pipeline.tokenizing.encoder import Encoder
from packprep.pipeline.tokenizing.tokens import Tokens
from packprep.storage.paths import Location, as_location


@dataclass(frozen=True, kw_only=True)
class Measure(Encode):
    """Leaves in folder N what Encode would under `variants[N]`, but for the ids and masks."""

    stage = "measure"

    variants: tuple[Options, ...]
    # For each part
    thinning: tuple[Thinning, ...]
    # The numbers of the built datasets whose documents table says all that matters.
    from_table: tuple[int, ...]

    def run(self, work: Location, out: Path, advance: Advance) -> Receipt:
        raw = any(needs_tokenizer(part.source) for part in self.parts)
        parts = [{"lines": 0, "records": 0} for _ in self.parts]
        with ExitStack() as files:
            own = []
            for number, options in enumerate(self.variants):
                (out / str(number)).mkdir()
                writer = files.enter_context(ChunkWriter(out / str(number), masked=False))
                own.append(Recorder(options, writer))
            encoder = self.encoder(work) if raw else None
            for tabled, run in groupby(range(len(parts)), self._is_tabled):
                indexes = list(run)
                if tabled:
                    for index in indexes:
                        self._add_table(own, index, parts[index])
                        advance(self.parts[index].span.bytes)
                else:
                    self._add_records(own, encoder, indexes[0], indexes[-1] + 1, parts, advance)
        fixed = {"parts": parts, "id_type": "<u2", "top_id": 0, "masked": False}
        return {
            "variants": [
                fixed | {"segments": v.segments, "ledger": v.ledger.to_json()} for v in own
            ]
        }

    def _is_tabled(self, index: int) -> bool:
        return self.parts[index].source.number in self.from_table

    def _add_records(
        self,
        recorders: list[Recorder],
        encoder: Encoder | None,
        start: int,
        stop: int,
        parts: list[dict[str, int]],
        advance: Advance,
    ) -> None:
        seen = 0
        for batch in replace(self, parts=self.parts[start:stop]).batches(parts[start:stop]):
            batch.parts = [start + index for index in batch.parts]
            if any(thinning.share < 1 for thinning in self.thinning):
                kept = []
                for at, index in enumerate(batch.parts):
                    if self.thinning[index].keeps(seen + at):
                        kept.append(at)
                    else:
                        parts[index]["records"] -= 1
                seen += len(batch.parts)
                for column in (batch.values, batch.lines, batch.parts):
                    column[:] = [column[at] for at in kept]
            if batch.values:
                kind, documents = make_documents(batch, encoder, self.recipe)
                for recorder in recorders:
                    recorder.record(batch, kind, documents)
            advance(batch.bytes)

    def _add_table(self, recorders: list[Recorder], index: int, counts: dict[str, int]) -> None:
        source, span = self.parts[index].source, self.parts[index].span
        for kind, table in _runs_of_one_kind(span.path, span.start, span.stop):
            places = counts["lines"] + np.arange(len(table))
            counts["lines"] += len(table)
            chosen = np.flatnonzero(self.thinning[index].keeps(places))
            counts["records"] += len(chosen)
            if len(chosen):
                lines = (places[chosen] + 1).tolist()
                batch = Batch(source, [None] * len(chosen), lines, [index] * len(chosen))
                documents = _blank_documents(table, chosen)
                for recorder in recorders:
                    recorder.record(batch, kind, documents)


def _runs_of_one_kind(path: str, start: int, stop: int) -> Iterator[tuple[str, Any]]:
    from packprep.formats.documents import iter_documents

    columns = ["kind", "length", "packed_length", "reason"]
    for group in iter_documents(as_location(path), start, stop, columns):
        at = 0
        for kind, run in groupby(group["kind"].to_pylist()):
            count = len(list(run))
            yield kind, group.slice(at, count)
            at += count


def _blank_documents(table: Any, chosen: np.ndarray) -> Documents:
    """Documents of the lengths that an earlier build kept, whose ids take no memory."""
    kept = np.asarray(table["packed_length"])[chosen]
    records, reasons = np.flatnonzero(kept), table["reason"]
    bounds = np.r_[0, np.cumsum(kept[records])]
    return Documents(
        tokens=Tokens(np.broadcast_to(np.uint32(0), int(bounds[-1])), bounds),
        records=records,
        history=History(
            sources=[""] * len(kept),
            lines=[0] * len(kept),
            ids=[],
            lengths=np.asarray(table["length"])[chosen].tolist(),
            reasons={i: reasons[chosen[i]].as_py() for i in np.flatnonzero(kept == 0).tolist()},
            details={},
            offsets=np.zeros(len(records), np.int64),
        ),
    )
