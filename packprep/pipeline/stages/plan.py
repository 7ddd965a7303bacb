"""Plan: decide from lengths alone which segments share a row."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from packprep.pipeline.accounting.histogram import Histogram
from packprep.pipeline.documents.overflow import aligned
from packprep.pipeline.options import Options
from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.runtime.tasks import Receipt, Task
from packprep.pipeline.stages import chunk
from packprep.storage.paths import Location, Url

PLACED = "placed"
ROW_OFFSETS = "row_offsets"
# Documents that the packer cut, sorted.
CUT = "cut"
# The segments of rows that were handed on, to be packed again with those of other groups.
LEFTOVER = "leftover"
# For the scatter stage: each chunk's segments in the order of their rows.
BY_CHUNK = "by_chunk"
PLACED_SEGMENT = np.dtype([*chunk.SEGMENT.descr, ("chunk", "i4")])
RUN = np.dtype([("start", "i8"), ("length", "i8")])
OFFSET = np.dtype("i8")
_STRIPES = 4
# What the manifest keeps of the first rows, so that a report can draw them without a shard.
_SHOWN_ROWS, _SHOWN_SEGMENTS = 12, 128


@dataclass(frozen=True, kw_only=True)
class Plan(Task):
    """Packs one of `groups` equal shares of a block's segments. Most corpora are one group."""

    stage = "plan"

    block: tuple[chunk.Chunk, ...]
    group: int
    groups: int
    seed: int
    # Adjacent segments that stay together.
    sides: int
    options: Options
    scattered: bool
    # Instead of a share, pack what these plans handed on: (name, segments)
    leftovers: tuple[tuple[str, int], ...] = ()

    @property
    def weight(self) -> int:
        low, high = share(sum(entry.segments for entry in self.block), self.group, self.groups)
        return 0 if self.leftovers else high - low

    def run(self, work: Location, out: Path, advance: Advance) -> Receipt:
        # Numba is slow to import, and most workers never plan.
        from packprep.binpack.pack import pack
        from packprep.binpack.shuffle import permutation

        options, align = self.options, self.options.align
        items = self._read_share(work).reshape(-1, self.sides)
        packing = pack(
            aligned(items["length"], align).sum(axis=1) // align,
            options.seq_len // align,
            options.strategy,
            options.max_docs_per_row,
            self.seed,
        )
        counts, entries = np.diff(packing.row_offsets), np.arange(len(packing.order))
        if options.strategy == "concat":  # The strategies that sort have shuffled their rows.
            rows = permutation(packing.num_rows, self.seed)
            counts = counts[rows]
            entries += np.repeat(packing.row_offsets[rows] - (np.cumsum(counts) - counts), counts)
        placed = _take(items.ravel(), packing.order[entries], self.sides)

        cut = np.empty(0, OFFSET)
        if len(packing.order) > len(items):
            skipped, room = packing.starts[entries] * align, packing.sizes[entries] * align
            placed["start"] += skipped
            placed["offset"] += skipped
            placed["length"] = np.minimum(placed["length"] - skipped, room)
            cut = np.unique(placed["doc"][skipped > 0])
        placed, counts, leftover = self._hand_on(placed, counts)
        (out / LEFTOVER).write_bytes(leftover.data)
        by_chunk = self._scatter(placed, out) if self.scattered else None
        (out / CUT).write_bytes(cut.data)
        (out / PLACED).write_bytes(placed.data)
        (out / ROW_OFFSETS).write_bytes(np.cumsum(np.r_[0, counts * self.sides], dtype=OFFSET).data)

        per_row = Histogram()
        per_row.add(counts)
        return {
            "rows": len(counts),
            "handed_on": len(leftover),
            "lower_bound": int(packing.lower_bound),
            "per_row": per_row.columns(),
            "padding": int((-placed["length"] % align).sum()),
            "cut": len(cut),
            "by_chunk": by_chunk,
            "first_rows": _first_rows(placed["length"], counts * self.sides),
        }

    def _hand_on(
        self, placed: np.ndarray, counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Takes out the emptiest rows, which hold nearly all that packing in groups would cost."""
        if self.groups == 1 or self.options.strategy == "sequential" or not len(counts):
            return placed, counts, placed[:0]
        sizes = counts * self.sides
        used = np.add.reduceat(
            aligned(placed["length"], self.options.align), np.cumsum(sizes) - sizes
        )
        emptiest = np.argsort(used, kind="stable")[: (used < self.options.row_capacity).sum()]
        # All groups' leftovers together make at most about one more group.
        quota = len(placed) // max(self.groups, 16)
        chosen = np.zeros(len(counts), bool)
        chosen[emptiest[: max(1, int(np.searchsorted(np.cumsum(sizes[emptiest]), quota)))]] = True
        moving = np.repeat(chosen, sizes)
        staying = _take(placed, np.flatnonzero(~moving), 1)
        return staying, counts[~chosen], placed[moving]

    def _read_share(self, work: Location) -> np.ndarray:
        if self.leftovers:
            files = ((work / name / LEFTOVER, count) for name, count in self.leftovers)
            return np.concatenate([chunk.read_rows(f, PLACED_SEGMENT, 0, n) for f, n in files])
        counts = [entry.segments // self.sides for entry in self.block]
        ranges = [(i, a * self.sides, b * self.sides) for i, a, b in self._ranges(counts) if a < b]
        edges = np.cumsum([0, *(stop - start for _, start, stop in ranges)])
        segments = np.empty(edges[-1], PLACED_SEGMENT)

        def read(number: int) -> None:
            index, start, stop = ranges[number]
            entry, own = self.block[index], segments[edges[number] : edges[number + 1]]
            file = work / entry.name / chunk.SEGMENTS
            own[list(chunk.SEGMENT.fields or ())] = chunk.read_rows(
                file, chunk.SEGMENT, start, stop
            )
            own["doc"] += entry.first_doc
            own["chunk"] = index

        with ThreadPoolExecutor(16 if isinstance(work, Url) else 1) as threads:
            list(threads.map(read, range(len(ranges))))
        return segments

    def _ranges(self, counts: list[int]) -> list[tuple[int, int, int]]:
        """Which items are this group's: (chunk, start, stop)."""
        if self.options.strategy == "sequential" or self.groups == 1:
            low, high = share(sum(counts), self.group, self.groups)
            edges = enumerate(pairwise(np.cumsum([0, *counts]).tolist()))
            return [(i, max(low, a) - a, min(high, b) - a) for i, (a, b) in edges]
        # Stripes of every chunk, so that a corpus sorted by source or length still mixes.
        groups = self.groups
        return [
            (i, *share(count, stripe * groups + (self.group + i) % groups, _STRIPES * groups))
            for i, count in enumerate(counts)
            for stripe in range(_STRIPES)
        ]

    def _scatter(self, placed: np.ndarray, out: Path) -> list[int]:
        """Points `placed` at the files that scatter will write. Returns each chunk's range."""
        order = np.argsort(placed["chunk"], kind="stable")
        runs = np.empty(len(placed), RUN)
        runs["start"], runs["length"] = placed["start"][order], placed["length"][order]
        (out / BY_CHUNK).write_bytes(runs.data)
        counts = np.bincount(placed["chunk"], minlength=len(self.block))
        edges, before = np.r_[0, np.cumsum(counts)], np.r_[0, np.cumsum(runs["length"])]
        placed["start"][order] = before[:-1] - np.repeat(before[edges[:-1]], counts)
        return list(edges.tolist())


def _first_rows(lengths: np.ndarray, counts: np.ndarray) -> list[list[int]]:
    edges = np.cumsum(np.r_[0, counts[:_SHOWN_ROWS]])
    return [lengths[a:b][:_SHOWN_SEGMENTS].tolist() for a, b in pairwise(edges)]


def _take(segments: np.ndarray, items: np.ndarray, sides: int) -> np.ndarray:
    # As opaque bytes, since numpy copies records field by field.
    whole = segments.view(f"V{segments.itemsize * sides}")
    return whole.take(items).view(segments.dtype)


def share(total: int, index: int, shares: int) -> tuple[int, int]:
    return total * index // shares, total * (index + 1) // shares
