"""Packs one group of segments into rows. An item is the segments that must share a row."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from packprep.formats.columns import DOC_IDS, PREFIX_LENGTHS, Column
from packprep.formats.segments import ranges, starts_of
from packprep.pipeline.accounting.ledger import RowLedger
from packprep.pipeline.documents.overflow import aligned
from packprep.pipeline.options import Options
from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.runtime.tasks import Task
from packprep.pipeline.runtime.work import PACK
from packprep.pipeline.stages.encode.files import (
    MARK,
    MARKS,
    SEGMENTS,
    Chunk,
    read_array,
    segment_dtype,
    take_segments,
)
from packprep.pipeline.stages.pack.placing import place, place_shared
from packprep.storage.paths import Location, Url

# The task's files. Row r is the segments `ROW_OFFSETS[r]:ROW_OFFSETS[r + 1]` of PLACED.
PLACED, ROW_OFFSETS = "placed", "row_offsets"
# A PLACE for each segment, in order of document
PLACES = "places"
PLACE = np.dtype([("doc", "i8"), ("row", "i8")])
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
    # Entries of LEFTOVER, and each chunk's range in PLACES and BY_CHUNK
    handed_on: int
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
        segments, marks = self._read_share(work)
        if self.options.share_prefixes and len(segments) and not self.leftovers:
            packed = place_shared(segments, marks, self.options, self.seed)
        else:
            packed = place(segments, self.options, self.seed)
        del segments
        placed, sizes, leftover = self._hand_on(packed.segments, np.diff(packed.offsets))
        offsets = np.append(starts_of(sizes), len(placed))
        by_chunk = np.r_[0, np.cumsum(np.bincount(placed["chunk"], minlength=len(self.block)))]
        if isinstance(work, Url):
            self._scatter(placed, by_chunk, out)
        places = _places(placed, sizes)
        arrays = {LEFTOVER: leftover, PLACES: places, PLACED: placed, ROW_OFFSETS: offsets}
        for name, array in arrays.items():
            (out / name).write_bytes(array.view(np.uint8).data)

        shown = pairwise(offsets[: _SHOWN_ROWS + 1])
        return PackReceipt(
            ledger=self._ledger(placed, offsets),
            lower_bound=packed.lower_bound,
            first_rows=[placed["length"][a:b][:_SHOWN_SEGMENTS].tolist() for a, b in shown],
            handed_on=len(leftover),
            by_chunk=by_chunk.tolist(),
        )

    def _ledger(self, placed: np.ndarray, offsets: np.ndarray) -> RowLedger:
        lengths, firsts = placed["length"], offsets[:-1]
        padding = int((-lengths % self.options.align).sum())
        ledger = RowLedger(rows=len(firsts), alignment_padding=padding)
        ledger.documents_per_row.add(np.add.reduceat(placed["first"], firsts, dtype=int))
        ledger.segments_per_row.add(np.diff(offsets))
        if self.options.share_prefixes:
            prefixes = placed["columns"][PREFIX_LENGTHS.name]
            ledger.shared_tokens = int(prefixes.sum(dtype=np.int64))
            ledger.most_keys = int(np.add.reduceat(lengths + prefixes, firsts).max(initial=0))
        return ledger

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
        return take_segments(placed, np.flatnonzero(~moving)), sizes[~chosen], placed[moving]

    def _read_share(self, work: Location) -> tuple[np.ndarray, np.ndarray]:
        """The segments, and their marks."""
        dtype, no_marks = segment_dtype(self.columns), np.empty(0, MARK)

        def read(place: tuple[int, int, int]) -> tuple[np.ndarray, np.ndarray]:
            index, start, stop = place
            chunk = self.block[index]
            # An item belongs to the range that holds its last segment.
            low, high = max(start - chunk.most_sequences + 1, 0), min(stop + 1, chunk.segments)
            own = read_array(work / chunk.file(SEGMENTS), dtype, low, high)
            start, stop = (
                at - low - (int(own["sequence"][at - low]) if at < chunk.segments else 0)
                for at in (start, stop)
            )
            own = take_segments(own, np.arange(start, stop))
            own["columns"][DOC_IDS.name] += chunk.first_doc
            own["chunk"] = index
            if not (chunk.marks and len(own) and own["marks"].any()):
                return own, no_marks
            low, high = own["first_mark"][0], own["first_mark"][-1] + own["marks"][-1]
            marks = read_array(work / chunk.file(MARKS), MARK, low, high)
            return own, marks[ranges(own["first_mark"] - low, own["marks"])]

        if self.leftovers:
            files = ((work / name / LEFTOVER, count) for name, count in self.leftovers)
            pieces = [(read_array(file, dtype, 0, count), no_marks) for file, count in files]
        else:
            with ThreadPoolExecutor(16 if isinstance(work, Url) else 1) as threads:
                pieces = list(threads.map(read, (r for r in self._ranges() if r[1] < r[2])))
        joined = bytearray().join(own.view(np.uint8).data for own, _ in pieces)
        segments = np.frombuffer(joined, dtype)
        if self.options.share_prefixes:
            segments["first_mark"] = starts_of(segments["marks"])
        return segments, np.concatenate([no_marks, *(marks for _, marks in pieces)])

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

    def _scatter(self, placed: np.ndarray, edges: np.ndarray, out: Path) -> None:
        """Points `placed` at the files that scatter will write."""
        order = np.argsort(placed["chunk"], kind="stable")
        runs = np.empty(len(placed), RUN)
        runs["start"], runs["length"] = placed["start"][order], placed["length"][order]
        (out / BY_CHUNK).write_bytes(runs.data)
        before = np.r_[0, np.cumsum(runs["length"])]
        placed["start"][order] = before[:-1] - np.repeat(before[edges[:-1]], np.diff(edges))


def _places(placed: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    docs, places = (
        np.ascontiguousarray(placed["columns"][DOC_IDS.name]),
        np.empty(len(placed), PLACE),
    )
    order = docs.argsort()
    places["doc"], places["row"] = docs[order], np.arange(len(sizes)).repeat(sizes)[order]
    return places


def share(total: int, index: int, shares: int) -> tuple[int, int]:
    return total * index // shares, total * (index + 1) // shares
