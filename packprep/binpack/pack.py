"""`pack`: checks the arguments and runs a strategy."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from packprep.binpack.best_fit import best_fit
from packprep.binpack.bounds import lower_bound
from packprep.binpack.histogram import group_by_length
from packprep.binpack.in_order import fill_in_order
from packprep.binpack.patterns import fill_patterns
from packprep.binpack.search import search
from packprep.errors import UsageError
from packprep.jit import FEW_ITEMS, MAX_INDEX, Ints, interpreted, offsets_of

# Leaves room to add two sums in an int64.
MAX_TOTAL = 2**61


@dataclass(frozen=True, eq=False)
class Packing:
    """What `pack` returns. Row r holds the items `order[row_offsets[r]:row_offsets[r + 1]]`.

    `order` holds indexes into the lengths, and `row_offsets` has `num_rows + 1` entries. No packing
    of these items has fewer than `lower_bound` rows. Under `concat` an item appears in `order` once
    per piece, `starts` and `sizes` describe the pieces, and the bound is for packings that may cut.
    """

    order: Ints
    row_offsets: Ints
    lower_bound: int
    _lengths: NDArray[np.integer]
    _piece_sizes: Ints | None = None

    @property
    def num_rows(self) -> int:
        return len(self.row_offsets) - 1

    @cached_property
    def sizes(self) -> Ints:
        """The length of each entry of `order`."""
        if self._piece_sizes is None:
            return self._lengths[self.order].astype(np.int64)
        return self._piece_sizes

    @cached_property
    def starts(self) -> Ints:
        """Where each entry of `order` starts within its item."""
        if self._piece_sizes is None:
            return np.zeros(len(self.order), np.int64)
        return (
            offsets_of(self._piece_sizes)[:-1]
            - offsets_of(self._lengths.astype(np.int64))[self.order]
        )

    def __repr__(self) -> str:
        return f"Packing(num_rows={self.num_rows}, lower_bound={self.lower_bound})"


def _optimal(lengths: Ints, capacity: int, max_items: int, seed: int) -> Packing:
    problem, items = group_by_length(lengths, capacity, max_items)
    patterns, bound = search(problem)
    return Packing(*fill_patterns(patterns, problem.counts, items, seed), bound, lengths)


def _bfd(lengths: Ints, capacity: int, max_items: int, seed: int) -> Packing:
    problem, items = group_by_length(lengths, capacity, max_items)
    bound = lower_bound(problem.sizes, problem.counts, capacity, max_items)
    return Packing(*fill_patterns(best_fit(problem), problem.counts, items, seed), bound, lengths)


def _sequential(lengths: Ints, capacity: int, max_items: int, seed: int) -> Packing:
    problem, _ = group_by_length(lengths, capacity, max_items)
    bound = lower_bound(problem.sizes, problem.counts, capacity, max_items)
    order, row_offsets, _ = fill_in_order(lengths, capacity, max_items, cut=False)
    return Packing(order, row_offsets, bound, lengths)


def _concat(lengths: Ints, capacity: int, max_items: int, seed: int) -> Packing:
    order, row_offsets, sizes = fill_in_order(lengths, capacity, max_items, cut=True)
    fewest_pieces = -int((-lengths // capacity).sum())
    bound = max(-(-int(lengths.sum()) // capacity), -(-fewest_pieces // max_items))
    return Packing(order, row_offsets, bound, lengths, sizes)


STRATEGIES: dict[str, Callable[[Ints, int, int, int], Packing]] = {
    "optimal": _optimal,
    "bfd": _bfd,
    "sequential": _sequential,
    "concat": _concat,
}


def pack(
    lengths: ArrayLike,
    capacity: int,
    strategy: str = "optimal",
    max_items: int | None = None,
    seed: int = 0,
) -> Packing:
    """Puts items into rows, and returns a `Packing`: each row's items, and a bound on the rows.

    lengths: a positive integer for each item. Only `concat` takes any above `capacity`.
    capacity: the most that a row's lengths may add up to.
    strategy: `optimal` searches for the fewest rows, and `bfd` is best-fit decreasing.
        `sequential` keeps the input's order. `concat` keeps it too, and cuts items to fill rows.
    max_items: the most items in a row.
    seed: under `optimal` and `bfd`, decides the order of rows and which equal items go where.
    """
    if not isinstance(strategy, str) or strategy not in STRATEGIES:
        raise UsageError(f"Unknown strategy {strategy!r}. Use one of: {', '.join(STRATEGIES)}.")
    capacity = _integer("capacity", capacity, positive=True)
    seed = _integer("seed", seed)
    if max_items is not None:
        max_items = _integer("max_items", max_items, positive=True)
    lengths, longest = _checked_lengths(lengths, None if strategy == "concat" else capacity)
    if len(lengths) == 0:
        return Packing(np.zeros(0, np.int64), np.zeros(1, np.int64), 0, lengths)
    # Limits that cannot bind are lowered until they fit the kernels' integers.
    capacity = min(capacity, longest * len(lengths), MAX_TOTAL)
    max_items = min(max_items or len(lengths), len(lengths))
    with interpreted(len(lengths) + int(lengths.sum()) // capacity <= FEW_ITEMS):
        packing = STRATEGIES[strategy](lengths, capacity, max_items, seed)
    # A narrow copy, because `sizes` is computed later, when the caller's array may have changed.
    return replace(packing, _lengths=lengths.astype(np.min_scalar_type(longest)))


def _integer(name: str, value: int, *, positive: bool = False) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{name} is {value!r}. Give an integer.") from None
    if positive and number < 1:
        raise UsageError(f"{name} is {number}, so no row could hold anything. Give 1 or more.")
    return number


def _checked_lengths(lengths: ArrayLike, limit: int | None) -> tuple[Ints, int]:
    """The lengths as the kernels need them, and the longest."""
    fix = "Give a flat list or array of integers, one per item."
    try:
        array = np.asarray(lengths)
    except ValueError:
        raise UsageError(f"lengths holds nested lists. {fix}") from None
    if array.ndim != 1:
        raise UsageError(f"lengths is a {type(lengths).__name__} of shape {array.shape}. {fix}")
    if len(array) == 0:
        return np.zeros(0, np.int64), 0
    if array.dtype.kind not in "iu":
        raise UsageError(f"lengths has type {array.dtype}. {fix}")
    if len(array) > MAX_INDEX:
        raise UsageError(f"There are more than {MAX_INDEX:,} items. Pack them in several groups.")
    if array.min() < 1:
        item = int(np.argmax(array < 1))
        raise UsageError(
            f"Item {item} has length {array[item]}. Lengths start at 1: leave empty items out."
        )
    longest = int(array.max())
    if limit is not None and longest > limit:
        item = int(np.argmax(array > limit))
        raise UsageError(
            f"Item {item} has length {array[item]}, above the capacity of {limit}. "
            f"Split or drop it, raise capacity to {longest}, or use strategy='concat'."
        )
    if longest * len(array) > MAX_TOTAL and array.sum(dtype=np.float64) > MAX_TOTAL:
        raise UsageError("The lengths add up to more than 2**61. Count them in a larger unit.")
    return np.require(array, np.int64, ["CONTIGUOUS", "ALIGNED", "WRITEABLE"]), longest
