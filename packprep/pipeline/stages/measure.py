"""Measure: encode a chunk once, fit it to several row lengths, and keep no tokens."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from packprep.formats.storage import Location, locate
from packprep.pipeline.documents import Documents, History
from packprep.pipeline.observer import Advance
from packprep.pipeline.options import Options
from packprep.pipeline.overflow import Fitted, fit
from packprep.pipeline.sampling import Thinning
from packprep.pipeline.stages.chunk import ChunkWriter
from packprep.pipeline.stages.encode import Encode, _Batch, _Encoding, needs_tokenizer
from packprep.pipeline.tasks import Receipt
from packprep.pipeline.tokenizing.tokens import Tokens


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
                own.append(
                    _Encoding(replace(self.recipe, options=options), None, writer, "<u2", False)
                )
            encoder = self._encoder(work) if raw else None
            state = _Fan(self.recipe, encoder, writer, "<u2", False, variants=own)
            for tabled, run in groupby(range(len(parts)), self._is_tabled):
                indexes = list(run)
                if tabled:
                    for index in indexes:
                        self._add_table(state, index, parts[index])
                        advance(self.parts[index].span.bytes)
                else:
                    self._add_records(state, indexes[0], indexes[-1] + 1, parts, advance)
        fixed = {"parts": parts, "id_type": "<u2", "top_id": 0, "masked": False}
        return {
            "variants": [
                fixed | {"segments": v.segments, "ledger": v.ledger.to_json()} for v in own
            ]
        }

    def _is_tabled(self, index: int) -> bool:
        return self.parts[index].source.number in self.from_table

    def _add_records(
        self, state: "_Fan", start: int, stop: int, parts: list[dict[str, int]], advance: Advance
    ) -> None:
        seen = 0
        for batch in replace(self, parts=self.parts[start:stop])._batches(parts[start:stop]):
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
            state.add(batch)
            advance(batch.bytes)

    def _add_table(self, state: "_Fan", index: int, counts: dict[str, int]) -> None:
        source, span = self.parts[index].source, self.parts[index].span
        for kind, table in _runs_of_one_kind(span.path, span.start, span.stop):
            places = counts["lines"] + np.arange(len(table))
            counts["lines"] += len(table)
            chosen = np.flatnonzero(self.thinning[index].keeps(places))
            counts["records"] += len(chosen)
            if len(chosen):
                lines = (places[chosen] + 1).tolist()
                batch = _Batch(source, [None] * len(chosen), lines, [index] * len(chosen))
                state.fan_out(batch, kind, _blank_documents(table, chosen))


@dataclass
class _Fan(_Encoding):
    """Makes documents as a build does, and hands each batch of them to every variant."""

    variants: list[_Encoding] = field(default_factory=list)

    def _store_segments(self, documents: Documents, fitted: Fitted) -> None:
        pass

    def _store_records(
        self, batch: _Batch, kind: str, documents: Documents, fitted: Fitted
    ) -> None:
        self.fan_out(batch, kind, documents, fitted)

    def fan_out(
        self, batch: _Batch, kind: str, documents: Documents, known: Fitted | None = None
    ) -> None:
        bare = replace(documents, tokens=Tokens(np.empty(0, "<u2"), documents.tokens.bounds))
        for variant in self.variants:
            options = variant.recipe.options
            policy = options.overflow_for(kind)
            fitted = (
                known
                if known and options == self.recipe.options
                else fit(documents, policy, options)
            )
            variant._raise_first_fault(batch, documents, fitted, policy)
            variant._store_segments(bare, fitted)
            variant._store_records(batch, kind, bare, fitted)


def _runs_of_one_kind(path: str, start: int, stop: int) -> Iterator[tuple[str, Any]]:
    from packprep.formats.documents import iter_documents

    columns = ["kind", "length", "packed_length", "reason"]
    for group in iter_documents(locate(path), start, stop, columns):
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
