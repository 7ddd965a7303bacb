"""Packs one group of segments into rows. An item is the segments that must share a row."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from packprep.formats.columns import DOC_IDS, DOC_OFFSETS, Column
from packprep.formats.segments import ranges, starts_of
from packprep.pipeline.accounting.ledger import RowLedger
from packprep.pipeline.documents.overflow import aligned
from packprep.pipeline.options import Options
from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.runtime.tasks import Task
from packprep.pipeline.runtime.work import PACK
from packprep.pipeline.stages.encode.files import SEGMENTS, Chunk, read_array, segment_dtype
from packprep.storage.paths import Location, Url

# The task's files. Row r is the segments `ROW_OFFSETS[r]:ROW_OFFSETS[r + 1]` of PLACED.
PLACED, ROW_OFFSETS = "placed", "row_offsets"
# Documents that the packer cut, sorted.
CUT = "cut"
# The segments of rows that were handed on, to be packed again with those of other groups.
LEFTOVER = "leftover"
# For `Scatter`: each chunk's segments in the order of their rows.
BY_CHUNK = "by_chunk"
RUN = np.dtype([("start", "i8"), ("length", "i8")])
OFFSET = np.dtype("i8")
_STRIPES = 4
# What the manifest keeps of the first rows, so that a report can draw them without a shard.
_SHOWN_ROWS, _SHOWN_SEGMENTS = 12, 128


@dataclass(frozen=True, kw_only=True)
class PackReceipt:
    ledger: RowLedger
    lower_bound: int
    first_rows: list[list[int]]
    # Entries of LEFTOVER and of CUT, and each chunk's range in BY_CHUNK
    handed_on: int
    cut: int
    by_chunk: list[int]


@dataclass(frozen=True)
class Pack(Task[PackReceipt]):
    """Packs one of `groups` equal shares of a block's segments. Most corpora are one group."""

    stage, receipt = PACK, PackReceipt

    block: tuple[Chunk, ...]
    group: int
    groups: int
    seed: int
    options: Options
    columns: list[Column]
    # Instead of a share, pack what these tasks handed on: (name, segments)
    leftovers: tuple[tuple[str, int], ...] = ()

    @property
    def weight(self) -> int:
        low, high = share(sum(chunk.segments for chunk in self.block), self.group, self.groups)
        return 0 if self.leftovers else high - low

    def run(self, work: Location, out: Path, advance: Advance) -> PackReceipt:
        placed, offsets, cut, lower_bound = self._pack(self._read_share(work))
        placed, sizes, leftover = self._hand_on(placed, np.diff(offsets))
        offsets = np.append(starts_of(sizes), len(placed))
        by_chunk = self._scatter(placed, out) if isinstance(work, Url) else []
        arrays = {LEFTOVER: leftover, CUT: cut, PLACED: placed, ROW_OFFSETS: offsets}
        for name, array in arrays.items():
            (out / name).write_bytes(array.view(np.uint8).data)

        lengths, align = placed["length"], self.options.align
        ledger = RowLedger(rows=len(sizes), alignment_padding=int((-lengths % align).sum()))
        ledger.items_per_row.add(np.add.reduceat(placed["sequence"] == 0, offsets[:-1], dtype=int))
        ledger.segments_per_row.add(sizes)
        shown = pairwise(offsets[: _SHOWN_ROWS + 1])
        return PackReceipt(
            ledger=ledger,
            lower_bound=lower_bound,
            first_rows=[lengths[a:b][:_SHOWN_SEGMENTS].tolist() for a, b in shown],
            handed_on=len(leftover),
            cut=len(cut),
            by_chunk=by_chunk,
        )

    def _pack(self, segments: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        """The segments in rows, where each row starts, the documents cut, and the lower bound."""
        # Numba is slow to import, and most workers never pack.
        from packprep.binpack.pack import pack
        from packprep.binpack.shuffle import permutation

        options, align = self.options, self.options.align
        firsts = np.flatnonzero(segments["sequence"] == 0)
        lengths = np.add.reduceat(aligned(segments["length"], align), firsts) // align
        capacity = options.seq_len // align
        packing = pack(lengths, capacity, options.strategy, options.max_docs_per_row, self.seed)
        counts, entries = np.diff(packing.row_offsets), np.arange(len(packing.order))
        if options.strategy == "concat":  # The strategies that sort have shuffled their rows.
            rows = permutation(packing.num_rows, self.seed)
            counts, entries = counts[rows], ranges(packing.row_offsets[rows], counts[rows])
        items, offsets = packing.order[entries], np.append(0, np.cumsum(counts))
        if len(firsts) == len(segments):  # Every item is one segment.
            placed = _take(segments, items)
        else:
            sizes = np.diff(firsts, append=len(segments))[items]
            placed = _take(segments, ranges(firsts[items], sizes))
            offsets = np.append(0, np.cumsum(sizes))[offsets]

        cut = np.empty(0, OFFSET)
        if len(items) > len(firsts):  # Only text is cut, and its items are single segments.
            skipped, room = packing.starts[entries] * align, packing.sizes[entries] * align
            placed["start"] += skipped
            placed["columns"][DOC_OFFSETS.name] += skipped
            placed["length"] = np.minimum(placed["length"] - skipped, room)
            cut = np.unique(placed["columns"][DOC_IDS.name][skipped > 0])
        return placed, offsets, cut, int(packing.lower_bound)

    def _hand_on(self, placed: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, ...]:
        """Takes out the emptiest rows, which hold nearly all that packing in groups would cost."""
        if self.groups == 1 or self.options.strategy == "sequential" or not len(sizes):
            return placed, sizes, placed[:0]
        used = np.add.reduceat(aligned(placed["length"], self.options.align), starts_of(sizes))
        emptiest = np.argsort(used, kind="stable")[: (used < self.options.row_capacity).sum()]
        # All groups' leftovers together make at most about one more group.
        quota = len(placed) // max(self.groups, 16)
        chosen = np.zeros(len(sizes), bool)
        chosen[emptiest[: max(1, int(np.searchsorted(np.cumsum(sizes[emptiest]), quota)))]] = True
        moving = np.repeat(chosen, sizes)
        return _take(placed, np.flatnonzero(~moving)), sizes[~chosen], placed[moving]

    def _read_share(self, work: Location) -> np.ndarray:
        dtype = segment_dtype(self.columns)

        def read(place: tuple[int, int, int]) -> np.ndarray:
            index, start, stop = place
            chunk = self.block[index]
            # An item belongs to the range that holds its last segment.
            low, high = max(start - chunk.most_sequences + 1, 0), min(stop + 1, chunk.segments)
            own = read_array(work / chunk.file(SEGMENTS), dtype, low, high)
            start, stop = (
                at - low - (int(own["sequence"][at - low]) if at < chunk.segments else 0)
                for at in (start, stop)
            )
            own = _take(own, np.arange(start, stop))
            own["columns"][DOC_IDS.name] += chunk.first_doc
            own["chunk"] = index
            return own

        if self.leftovers:
            pieces = [read_array(work / name / LEFTOVER, dtype, 0, n) for name, n in self.leftovers]
        else:
            with ThreadPoolExecutor(16 if isinstance(work, Url) else 1) as threads:
                pieces = list(threads.map(read, (r for r in self._ranges() if r[1] < r[2])))
        return np.frombuffer(b"".join(piece.view(np.uint8).data for piece in pieces), dtype)

    def _ranges(self) -> list[tuple[int, int, int]]:
        """Which segments are this group's: (chunk, start, stop)."""
        counts = [chunk.segments for chunk in self.block]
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


def _take(segments: np.ndarray, indexes: np.ndarray) -> np.ndarray:
    # As opaque bytes, since numpy copies records field by field.
    return segments.view(f"V{segments.itemsize}").take(indexes).view(segments.dtype)


def share(total: int, index: int, shares: int) -> tuple[int, int]:
    return total * index // shares, total * (index + 1) // shares
