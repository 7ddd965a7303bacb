"""A lower bound from prices.

Give each length any value at all. If no row can hold more than V, the items need at least their
total value / V rows. The linear program only suggests the values: V is found exactly, and the sum
and the division are in Python's integers.
"""

import math

import numpy as np

from packprep.binpack.coarsen import choose_grid, rescale
from packprep.binpack.histogram import Problem
from packprep.binpack.knapsack import MAX_KINDS, Knapsack, layers_for
from packprep.jit import Floats, Ints

_MAX_REPAIRS = 8


def priced_bound(problem: Problem, sizes: Ints, prices: Floats, steps: int) -> int:
    """The bound from `prices` for `sizes`, longest first, which need not be the problem's own."""
    # A table costs cells times distinct widths, of which there are no more than cells or kinds.
    area, kinds = steps // layers_for(problem.max_items), len(problem.sizes)
    affordable = max(area // kinds if kinds < MAX_KINDS else 0, min(math.isqrt(area), MAX_KINDS))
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

    bound = 0
    for guess in guesses:
        knapsack = Knapsack(widths, cells, problem.max_items)
        for _ in range(_MAX_REPAIRS):
            if guess.max() <= 0 or knapsack.steps > steps:
                break
            values, row_values = knapsack.solve(guess)
            total = int(values.astype(object) @ counts.astype(object))
            bound = max(bound, -(-total // int(row_values.max())))
            # One overvalued row would drag the whole bound down. Valuing each length by its share
            # of its own best row lowers only those at fault, and raises those with room to spare.
            guess = values / np.maximum(row_values, 1)
    return bound
