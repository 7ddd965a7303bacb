"""The cutting-stock linear program: the fewest rows, if patterns may be used in fractions.

It is solved by column generation around a revised simplex method. A solver library may pick another
of many equal optima in its next version or on another processor, and then the same input would not
give the same rows. Here every float comes from single IEEE operations in a fixed order.

Nothing trusts these floats: `rounding` places real items, and `proof` redoes the bound in integers.
"""

import math
from dataclasses import dataclass

import numpy as np

from packprep.binpack.knapsack import Knapsack
from packprep.jit import Floats, Ints, kernel, offsets_of

_MIN_GAIN, _MIN_PIVOT, _NOISE = 1e-9, 1e-7, 1e-13
_STEPS_PER_ROUND = 300_000


@dataclass(frozen=True, kw_only=True)
class Relaxation:
    """`amounts[p]` rows of pattern p, which has `columns[p, k]` places for items of up to width k.

    `prices` say what share of a row each width costs, and `estimate` is the bound that they give.
    """

    columns: Ints
    amounts: Floats
    prices: Floats
    estimate: float
    steps: int


def relax(knapsack: Knapsack, counts: Ints, *, steps: int, enough: float) -> Relaxation:
    """Stops at the optimum, after `steps`, or on seeing that more than `enough` rows are needed."""
    n = len(counts)
    per_row = np.minimum(knapsack.cells // knapsack.widths, knapsack.max_items)
    basis, inverse, prices = np.diag(per_row), np.diag(1 / per_row), 1 / per_row
    # Uneven crumbs on the counts break the ties on which the simplex method stalls.
    amounts = (counts + 1e-6 * (1 + np.arange(n) * 0.6180339887 % 1)) / per_row
    costs = np.ones(n)
    # Columns that hand a place to the next narrower item, for free. They speed convergence.
    hand_down = _sparse(np.eye(n, k=1, dtype=np.int64) - np.eye(n, dtype=np.int64))
    recent: list[tuple[Ints, Ints, Ints]] = []

    spent, estimate, best_prices, pivots = 0, 0.0, prices, 1
    while pivots:
        values, row_values = knapsack.solve(prices)
        rows = math.fsum(counts * (values / row_values.max()))
        if rows > estimate:
            estimate, best_prices = rows, prices.copy()
        if spent + knapsack.steps > steps or estimate > enough:
            break
        gainful = np.flatnonzero(row_values > values.max() / prices.max())
        recent = [*recent[-3:], _sparse(knapsack.rows(gainful))]
        widths, kinds, copies = map(np.concatenate, zip(hand_down, *recent, strict=True))
        pool = offsets_of(widths), kinds, copies
        pivots, work = _pivot(*pool, basis, inverse, amounts, costs, prices, np.zeros(n))
        spent += work + _STEPS_PER_ROUND + 4 * n * n
    return Relaxation(
        columns=basis[costs > 0],
        amounts=amounts[costs > 0],
        prices=best_prices,
        estimate=estimate,
        steps=spent + knapsack.steps,
    )


def _sparse(columns: Ints) -> tuple[Ints, Ints, Ints]:
    entries = np.flatnonzero(columns != 0)
    column, kinds = np.divmod(entries, columns.shape[1])
    return np.bincount(column, minlength=len(columns)), kinds, columns.ravel()[entries]


@kernel
def _pivot(
    offsets: Ints,
    kinds: Ints,
    copies: Ints,
    basis: Ints,
    inverse: Floats,
    amounts: Floats,
    costs: Floats,
    prices: Floats,
    direction: Floats,
) -> tuple[int, int]:
    """Brings columns into the basis, and returns how many and the steps taken.

    The first n columns are free and the others cost a row. `inverse` is transposed, so that the
    long loops run along memory.
    """
    n, steps = len(prices), 0
    limit = n // 16 + 8  # Then fresh columns gain more than these.
    for pivots in range(limit):
        entering, best_gain = -1, _MIN_GAIN
        for column in range(len(offsets) - 1):
            gain = 0.0 if column < n else -1.0
            for entry in range(offsets[column], offsets[column + 1]):
                gain += prices[kinds[entry]] * copies[entry]
            if gain > best_gain:
                entering, best_gain = column, gain
        if entering < 0:
            return pivots, steps

        entries = range(offsets[entering], offsets[entering + 1])
        for i in range(n):
            direction[i] = 0
        for entry in entries:
            source, factor = inverse[kinds[entry]], float(copies[entry])
            for i in range(n):
                direction[i] += source[i] * factor
        leaving, ratio = -1, np.inf
        for i in range(n):
            # The small addend makes ties go to the largest pivot, which loses the fewest digits.
            if direction[i] > _MIN_PIVOT and amounts[i] + _MIN_GAIN < ratio * direction[i]:
                leaving, ratio = i, (amounts[i] + _MIN_GAIN) / direction[i]
        if leaving < 0:
            return pivots, steps

        amount = amounts[leaving] / direction[leaving]
        for i in range(n):
            amounts[i] = max(amounts[i] - amount * direction[i], 0.0)
            basis[leaving, i] = 0
        amounts[leaving], costs[leaving] = amount, entering >= n
        for entry in entries:
            basis[leaving, kinds[entry]] = copies[entry]
        for kind in range(n):
            target = inverse[kind]
            factor = target[leaving] / direction[leaving]
            if abs(factor) > _NOISE:
                for i in range(n):
                    target[i] -= factor * direction[i]
                prices[kind] -= factor * best_gain
                steps += n
            target[leaving] = factor
        steps += 4 * len(kinds) + 24 * n
    return limit, steps
