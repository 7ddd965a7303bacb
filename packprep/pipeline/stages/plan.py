"""Plan: decide from lengths alone which segments share a row."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from packprep.pipeline.histogram import Histogram
from packprep.pipeline.observer import Advance
from packprep.pipeline.options import Options
from packprep.pipeline.overflow import aligned
from packprep.pipeline.stages import chunk
from packprep.pipeline.tasks import Receipt, Task

PLACED = "placed"
ROW_OFFSETS = "row_offsets"
# Documents that the packer cut, sorted.
CUT = "cut"
PLACED_SEGMENT = np.dtype([*chunk.SEGMENT.descr, ("chunk", "i4")])
OFFSET = np.dtype("i8")
IN_ORDER = ("sequential", "concat")


@dataclass(frozen=True, kw_only=True)
class Plan(Task):
    """Packs one of `groups` equal shares of the segments. Most corpora are one group."""

    stage = "plan"

    chunk_list: str
    group: int
    groups: int
    # Adjacent segments that stay together.
    sides: int
    options: Options

    @property
    def weight(self) -> int:
        return 1

    def run(self, work: Path, out: Path, advance: Advance) -> Receipt:
        # Numba is slow to import, and most workers never plan.
        from packprep.binpack.pack import pack
        from packprep.binpack.shuffle import permutation

        options, align = self.options, self.options.align
        items = self._read_share(work).reshape(-1, self.sides)
        seed = options.seed + (self.group << 64)  # No two pairs of seed and group collide.
        packing = pack(
            aligned(items["length"], align).sum(axis=1) // align,
            options.seq_len // align,
            options.strategy,
            options.max_docs_per_row,
            seed,
        )
        counts, entries = np.diff(packing.row_offsets), np.arange(len(packing.order))
        if options.strategy != "sequential":
            rows = permutation(packing.num_rows, seed)
            counts = counts[rows]
            entries += np.repeat(packing.row_offsets[rows] - (np.cumsum(counts) - counts), counts)
        placed = items[packing.order[entries]].ravel()

        skipped = np.zeros(len(placed), np.int64)
        if len(packing.order) > len(items):
            skipped, room = packing.starts[entries] * align, packing.sizes[entries] * align
            placed["start"] += skipped
            placed["offset"] += skipped
            placed["length"] = np.minimum(placed["length"] - skipped, room)
        (out / CUT).write_bytes(np.unique(placed["doc"][skipped > 0]).data)
        (out / PLACED).write_bytes(placed.data)
        (out / ROW_OFFSETS).write_bytes(np.cumsum(np.r_[0, counts * self.sides], dtype=OFFSET).data)

        per_row = Histogram()
        per_row.add(counts)
        return {
            "rows": packing.num_rows,
            "lower_bound": int(packing.lower_bound),
            "per_row": per_row.columns(),
            "padding": int((aligned(placed["length"], align) - placed["length"]).sum()),
        }

    def _read_share(self, work: Path) -> np.ndarray:
        chunks = chunk.read_chunk_list(work / self.chunk_list)
        counts = [entry.segments // self.sides for entry in chunks]
        pieces = [np.empty(0, PLACED_SEGMENT)]
        for index, (start, stop) in enumerate(self._ranges(counts)):
            if start < stop:
                path = work / chunks[index].name / chunk.SEGMENTS
                read = chunk.read_rows(path, chunk.SEGMENT, start * self.sides, stop * self.sides)
                pieces.append(np.empty(len(read), PLACED_SEGMENT))
                pieces[-1][list(chunk.SEGMENT.fields or ())] = read
                pieces[-1]["doc"] += chunks[index].first_doc
                pieces[-1]["chunk"] = index
        return np.concatenate(pieces)

    def _ranges(self, counts: list[int]) -> list[tuple[int, int]]:
        """Which items of each chunk are this group's."""
        if self.options.strategy in IN_ORDER:
            low, high = share(sum(counts), self.group, self.groups)
            edges = pairwise(np.cumsum([0, *counts]).tolist())
            return [(max(low, a) - a, min(high, b) - a) for a, b in edges]
        # A slice of every chunk, so that a corpus sorted by source or length still mixes.
        return [share(n, (self.group + i) % self.groups, self.groups) for i, n in enumerate(counts)]


def share(total: int, index: int, shares: int) -> tuple[int, int]:
    return total * index // shares, total * (index + 1) // shares
