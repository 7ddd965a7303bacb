"""Decides which row each segment goes into. An item is the segments that must share one."""

from dataclasses import dataclass, replace

import numpy as np

from packprep.binpack.bounds import lower_bound
from packprep.binpack.pack import Packing, pack
from packprep.binpack.shuffle import permutation
from packprep.formats.columns import DOC_OFFSETS, PREFIX_LENGTHS, PREFIX_PARENTS
from packprep.formats.segments import ranges, starts_of
from packprep.jit import FEW_ITEMS, interpreted
from packprep.pipeline.documents.overflow import aligned
from packprep.pipeline.options import Options
from packprep.pipeline.stages.encode.files import take_segments
from packprep.pipeline.stages.pack.bundles import Starts, bundle, link


@dataclass(frozen=True)
class Placed:
    """Row r is `segments[offsets[r]:offsets[r + 1]]`."""

    segments: np.ndarray
    offsets: np.ndarray
    lower_bound: int

    @property
    def rows(self) -> int:
        return len(self.offsets) - 1


class Items:
    """Their sizes and the row's are in units of the alignment."""

    def __init__(self, segments: np.ndarray, options: Options, seed: int) -> None:
        self.segments, self.options, self.seed = segments, options, seed
        self.firsts = np.flatnonzero(segments["sequence"] == 0)
        self.counts = np.diff(self.firsts, append=len(segments))
        align = options.align
        self.sizes = np.add.reduceat(aligned(segments["length"], align), self.firsts) // align
        self.capacity = options.seq_len // align

    def pack(self, sizes: np.ndarray) -> Packing:
        options = self.options
        return pack(sizes, self.capacity, options.strategy, options.max_docs_per_row, self.seed)

    def arrange(self, items: np.ndarray, offsets: np.ndarray, bound: int) -> Placed:
        """Row r is to hold `items[offsets[r]:offsets[r + 1]]`."""
        if len(self.firsts) == len(self.segments):  # Every item is one segment.
            return Placed(take_segments(self.segments, items), offsets, bound)
        counts = self.counts[items]
        segments = take_segments(self.segments, ranges(self.firsts[items], counts))
        return Placed(segments, np.append(0, np.cumsum(counts))[offsets], bound)


def place(segments: np.ndarray, options: Options, seed: int) -> Placed:
    items = Items(segments, options, seed)
    packing = items.pack(items.sizes)
    if options.strategy != "concat":
        return items.arrange(packing.order, packing.row_offsets, int(packing.lower_bound))
    # The strategies that sort have shuffled their rows.
    rows = permutation(packing.num_rows, seed)
    counts = np.diff(packing.row_offsets)[rows]
    entries = ranges(packing.row_offsets[rows], counts)
    offsets = np.append(0, np.cumsum(counts))
    placed = items.arrange(packing.order[entries], offsets, int(packing.lower_bound))
    if len(entries) > len(items.firsts):  # Only text is cut, and its items are single segments.
        pieces = placed.segments
        skipped, room = (own[entries] * options.align for own in (packing.starts, packing.sizes))
        pieces["start"] += skipped
        pieces["columns"][DOC_OFFSETS.name] += skipped
        pieces["length"] = np.minimum(pieces["length"] - skipped, room)
        pieces["first"] &= skipped == 0
    return placed


def place_shared(segments: np.ndarray, marks: np.ndarray, options: Options, seed: int) -> Placed:
    """Smaller items do not always pack into fewer rows, so the plainer ways are tried too."""
    items = Items(segments, options, seed)
    roots = segments[items.firsts]
    starts = Starts(marks, roots["first_mark"], roots["marks"].astype(np.int64))
    # Bundles would reorder the items, and hide their number.
    free = options.strategy in ("optimal", "bfd") and options.max_docs_per_row is None
    leaves = starts.in_order() if free else np.arange(0)
    best = _place_bundles(items, starts, leaves) if len(leaves) else place(segments, options, seed)
    if segments["apart"].any():  # Other runs of a chat's turns might do better.
        best = replace(best, lower_bound=0)

    whole = Items(_written_out(segments), options, seed)
    if whole.sizes.max() <= whole.capacity and whole.sizes.sum() <= whole.capacity * (
        best.rows - 1
    ):
        plain = place(whole.segments, options, seed)
        if plain.rows < best.rows:
            return replace(plain, lower_bound=best.lower_bound)
    return best


def _place_bundles(items: Items, starts: Starts, leaves: np.ndarray) -> Placed:
    count, align = len(items.sizes), items.options.align

    def packer(sizes: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
        # A search is worth its time only at the few forks that hold much.
        strategy = items.options.strategy if 16 * len(sizes) >= count else "bfd"
        packing = pack(sizes, capacity, strategy, seed=items.seed)
        return packing.order, packing.row_offsets

    common = starts.common(leaves)
    with interpreted(count <= FEW_ITEMS):  # Each fork is small, but there may be many.
        bundles, sizes = bundle(items.sizes, leaves, common // align, items.capacity, packer)
    packing = items.pack(sizes)
    if items.sizes.sum() <= items.capacity * (packing.num_rows - 1):
        alone = items.pack(items.sizes)
        if alone.num_rows < packing.num_rows:
            packing, bundles = alone, np.arange(count)

    row_of = np.empty(len(packing.order), np.int64)
    row_of[packing.order] = np.arange(packing.num_rows).repeat(np.diff(packing.row_offsets))
    rows, rank = row_of[bundles], np.arange(count) + count
    rank[leaves] = np.arange(len(leaves))
    order, in_row = np.lexsort((rank, rows)), np.bincount(rows)
    bound = _fewest_rows(items, leaves, -(-common // align))
    placed = items.arrange(order, np.append(0, np.cumsum(in_row)), bound)
    shared = starts.common(order)
    shared[starts_of(in_row)] = 0
    link(placed.segments, items.counts[order], shared)
    return placed


def _fewest_rows(items: Items, leaves: np.ndarray, common: np.ndarray) -> int:
    """Each branch of the tree is stored at least once, and what all have in common in each row."""
    trunk = int(common[1:].min()) if len(leaves) == len(items.sizes) else 0
    branches = int(items.sizes.sum() - common.sum()) - trunk
    least = items.sizes.copy()
    least[leaves] -= np.maximum(common, np.append(common[1:], 0))
    sizes, counts = np.unique(least[least > 0], return_counts=True)
    by_total = -(-branches // max(items.capacity - trunk, 1))
    return max(by_total, lower_bound(sizes, counts, items.capacity), 1)


def _written_out(segments: np.ndarray) -> np.ndarray:
    """As they would be without sharing."""
    segments, columns = segments.copy(), segments["columns"]
    segments["start"] -= columns[PREFIX_LENGTHS.name]
    segments["length"] += columns[PREFIX_LENGTHS.name]
    segments["columns"][PREFIX_LENGTHS.name] = segments["columns"][PREFIX_PARENTS.name] = 0
    segments["sequence"][segments["apart"]] = 0
    return segments
