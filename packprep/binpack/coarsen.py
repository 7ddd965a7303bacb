"""Many lengths rounded to a few, so that the linear program and its knapsack stay small."""

import numpy as np

from packprep.binpack.histogram import Problem
from packprep.binpack.knapsack import layers_for
from packprep.jit import Ints, offsets_of

# Divisible by 1 to 10, so that halves, thirds and so on of a row stay exact on a grid.
_ROUND_GRID = 2520
_MAX_TABLE = 2**22


def choose_grid(problem: Problem, affordable: int) -> int:
    """Cells to a row: the capacity itself, which rounds nothing, if that many can be afforded."""
    cells = max(min(affordable, _MAX_TABLE // layers_for(problem.max_items)), 2 * _ROUND_GRID)
    return problem.capacity if problem.capacity <= cells else cells - cells % _ROUND_GRID


def rescale(sizes: Ints, old: int, new: int, *, up: bool = False) -> Ints:
    """Sizes in a row of `old` as sizes in a row of `new`, rounded down or up without error."""
    wide = sizes.astype(object) if old * (new + 1) >= 2**63 else sizes
    return ((wide * new + (old - 1 if up else 0)) // old).astype(np.int64)


def merge(widths: Ints, counts: Ints, cells: int, classes: int) -> tuple[Ints, Ints]:
    """At most `classes` distinct widths, and their counts. Items only ever join a wider class."""
    first = np.flatnonzero(np.diff(widths, prepend=0))
    before = offsets_of(counts)
    parity = 0
    while True:
        tops, members = widths[first], np.diff(before[first], append=before[-1])
        if len(first) <= classes:
            return tops, members
        # Growing past a half or a third of the row costs a place in it, however small the step.
        share = cells / (cells // tops)
        cost = members[1:] * (-np.diff(tops) - 0.1 * np.diff(share))
        # Neighbours may not go in one pass: the cost of each assumes that the other stays.
        cheap = np.argsort(cost, kind="stable")[: len(cost) // 4 + 1]
        first = np.delete(first, 1 + cheap[cheap % 2 == parity][: len(first) - classes])
        parity ^= 1
