"""Items grouped by length. Searches see only this, so they do not grow with the corpus."""

from dataclasses import dataclass

import numpy as np

from packprep.jit import Indices, Ints, kernel, offsets_of


@dataclass(frozen=True, kw_only=True)
class Problem:
    """`counts[k]` items of kind k, each `sizes[k]` long, longest first. A count may be 0."""

    sizes: Ints
    counts: Ints
    capacity: int
    max_items: int

    @property
    def total(self) -> int:
        return int(self.sizes @ self.counts)


def group_by_length(lengths: Ints, capacity: int, max_items: int) -> tuple[Problem, Indices]:
    """The problem, and the items in the order of its kinds."""
    longest = int(lengths.max())
    if longest <= 8 * len(lengths) + 4096:
        keys, values = lengths, np.arange(longest + 1, dtype=np.int64)
    else:  # A table with an entry for every length would dwarf the input.
        values, inverse = np.unique(lengths, return_inverse=True)
        keys = inverse.astype(np.int64)
    counts = np.zeros(len(values), np.int64)
    _count(keys, counts)
    counts = counts[::-1]
    items = np.empty(len(keys), np.uint32)
    _scatter(keys, offsets_of(counts)[-2::-1].copy(), items)
    present = counts > 0
    sizes, counts = values[::-1][present], counts[present]
    return Problem(sizes=sizes, counts=counts, capacity=capacity, max_items=max_items), items


@kernel
def _count(keys: Ints, counts: Ints) -> None:
    """Twice as fast as `np.bincount`, which first looks for the extremes."""
    for item in range(len(keys)):
        counts[np.uint64(keys[item])] += 1


@kernel
def _scatter(keys: Ints, cursors: Ints, items: Indices) -> None:
    for item in range(len(keys)):
        items[cursors[keys[item]]] = item
        cursors[keys[item]] += 1
