"""A packing told in lengths alone, and how it is filled with items."""

from dataclasses import dataclass

import numpy as np

from packprep.binpack.shuffle import shuffle_runs
from packprep.jit import Indices, Ints, kernel, offsets_of


@dataclass(frozen=True)
class Patterns:
    """`repeats[p]` rows each hold `copies[e]` items of `kinds[e]`, for e in offsets[p]:[p + 1]."""

    repeats: Ints
    offsets: Ints
    kinds: Ints
    copies: Ints

    @classmethod
    def empty(cls) -> "Patterns":
        none = np.zeros(0, np.int64)
        return cls(none, np.zeros(1, np.int64), none, none)

    @property
    def num_rows(self) -> int:
        return int(self.repeats.sum())

    def __add__(self, other: "Patterns") -> "Patterns":
        return Patterns(
            np.concatenate([self.repeats, other.repeats]),
            np.concatenate([self.offsets[:-1], other.offsets + len(self.kinds)]),
            np.concatenate([self.kinds, other.kinds]),
            np.concatenate([self.copies, other.copies]),
        )

    def counts(self, kinds: int) -> Ints:
        """The items of each kind in all rows."""
        counts = np.zeros(kinds, np.int64)
        np.add.at(counts, self.kinds, self.copies * np.repeat(self.repeats, np.diff(self.offsets)))
        return counts


def fill_patterns(patterns: Patterns, counts: Ints, items: Indices, seed: int) -> tuple[Ints, Ints]:
    """The order and row offsets, from `items` grouped by kind, which it shuffles in place."""
    first_of_kind = offsets_of(counts)
    shuffle_runs(items, first_of_kind, seed, "items")
    rows = np.repeat(np.arange(len(patterns.repeats), dtype=np.uint32), patterns.repeats)
    shuffle_runs(rows, np.array([0, len(rows)], np.int64), seed, "rows")
    # NumPy asks for huge pages and Numba does not, so large arrays are made here.
    order, row_offsets = np.empty(len(items), np.int64), np.zeros(len(rows) + 1, np.int64)
    slots = np.repeat(patterns.kinds.astype(np.uint32), patterns.copies)
    first_slot = offsets_of(patterns.copies)[patterns.offsets]
    _place_items(rows, first_slot, slots, first_of_kind, items, order, row_offsets)
    return order, row_offsets


@kernel
def _place_items(
    rows: Indices,
    first_slot: Ints,
    slots: Indices,
    cursors: Ints,
    items: Indices,
    order: Ints,
    row_offsets: Ints,
) -> None:
    placed = 0
    for row in range(len(rows)):
        for slot in range(first_slot[rows[row]], first_slot[rows[row] + 1]):
            kind = slots[np.uint32(slot)]
            cursor = cursors[kind]
            order[np.uint32(placed)], cursors[kind] = items[np.uint32(cursor)], cursor + 1
            placed += 1
        row_offsets[row + 1] = placed
