"""A lower bound from prices.

Give each length any value at all. If no row can hold more than V, the items need at least their
total value / V rows. The linear program only suggests the values: V is found exactly, and the sum
and the division are in Python's integers.
"""

import math

import numpy as np

from packprep.binpack.coarsen import choose_grid, rescale
from packprep.binpack.histogram import Problem
from packprep.binpack.kernel import Floats, Ints
from packprep.binpack.knapsack import MAX_KINDS, Knapsack, layers_for


def priced_bound(problem: Problem, sizes: Ints, prices: Floats, steps: int) -> int:
    """The bound from `prices` for `sizes`, longest first, which need not be the problem's own."""
    steps //= layers_for(problem.max_items)
    kinds = len(problem.sizes)
    affordable = max(steps // kinds if kinds < MAX_KINDS else 0, min(math.isqrt(steps), MAX_KINDS))
    cells = choose_grid(problem, affordable)
    # Rounded down, every real row still fits. Items that round to nothing are given no value.
    widths = rescale(problem.sizes, problem.capacity, cells)
    last = np.flatnonzero(np.diff(widths, append=0))
    widths, wanted = widths[last], problem.sizes[last]
    counts = np.diff(np.cumsum(problem.counts)[last], prepend=0)
    if len(widths) == 0:
        return 0

    # Other lengths take the price next below, or one on the line to the next above.
    known, prices = np.append(0, sizes[::-1]), np.append(0.0, prices[::-1])
    below = np.searchsorted(known, wanted, side="right") - 1
    guesses = [prices[below]]
    if (wanted != known[below]).any():
        slopes = np.append(np.diff(prices) / np.diff(known), 0)
        guesses.append(prices[below] + slopes[below] * (wanted - known[below]))

    knapsack, bound = Knapsack(widths, cells, problem.max_items), 0
    for guess in guesses:
        if guess.max() > 0:
            values, row_values = knapsack.solve(guess)
            total = int(values.astype(object) @ counts.astype(object))
            bound = max(bound, -(-total // int(row_values.max())))
    return bound
