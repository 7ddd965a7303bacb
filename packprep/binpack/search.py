"""The `optimal` strategy: ever dearer methods, until one meets the bound or the budget is spent.

Effort is counted in steps, about one pass of a vectorized inner loop each, and never in seconds, so
that a slow machine gives the same rows as a fast one.
"""

from dataclasses import dataclass, replace

import numpy as np

from packprep.binpack.best_fit import best_fit
from packprep.binpack.bounds import lower_bound
from packprep.binpack.coarsen import choose_grid, merge, rescale
from packprep.binpack.exact_fill import exact_fill
from packprep.binpack.histogram import Problem
from packprep.binpack.knapsack import Knapsack, layers_for
from packprep.binpack.patterns import Patterns
from packprep.binpack.proof import priced_bound
from packprep.binpack.rounding import fill_places
from packprep.binpack.simplex import relax
from packprep.jit import FEW_ITEMS, Floats, Ints, interpreted, offsets_of

# A stage may take this for each row, and for each percent of the rows, that it could still save.
_STEPS_PER_ROW, _STEPS_PER_PERCENT = 40_000_000, 300_000_000
_MAX_STEPS = 5_000_000_000

_FILL_PATTERNS, _MAX_TRIES = 2000, 32

_MIN_CLASSES, _MAX_CLASSES = 48, 512
_MIN_PROGRAM_STEPS, _STEPS_PER_KIND = 20_000_000, 200
# Rows of rounded lengths come out better than planned, so only this share of a plan is followed.
_COARSE_SHARE = 0.7
# Far above the error of floats. It only decides when to give up.
_MARGIN = 1e-4


@dataclass
class _Best:
    patterns: Patterns
    bound: int

    @property
    def gap(self) -> int:
        return self.patterns.num_rows - self.bound

    @property
    def worth(self) -> int:
        """The steps that closing the gap is worth."""
        return self.gap * _STEPS_PER_ROW + 100 * self.gap * _STEPS_PER_PERCENT // self.bound

    def offer(self, patterns: Patterns) -> None:
        if patterns.num_rows < self.patterns.num_rows:
            self.patterns = patterns


def search(problem: Problem) -> tuple[Patterns, int]:
    """The best packing found, never worse than best fit, and a proven lower bound."""
    problem = _simplified(problem)
    bound = lower_bound(problem.sizes, problem.counts, problem.capacity, problem.max_items)
    best = _Best(best_fit(problem), bound)
    for stage in _fill_rows, _round_programs:
        if best.gap:
            stage(problem, best)
    return best.patterns, best.bound


def _simplified(problem: Problem) -> Problem:
    """The same problem in the largest unit, and without an item limit that no row could reach."""
    unit = int(np.gcd.reduce(problem.sizes))
    sizes, capacity = problem.sizes // unit, problem.capacity // unit
    # A row takes the most items by taking the shortest.
    room = capacity - offsets_of((sizes * problem.counts)[::-1])[:-1]
    most = int(np.clip(room // sizes[::-1], 0, problem.counts[::-1]).sum())
    max_items = problem.max_items if problem.max_items < most else capacity
    return replace(problem, sizes=sizes, capacity=capacity, max_items=max_items)


def _fill_rows(problem: Problem, best: _Best) -> None:
    kinds = len(problem.sizes)
    # A draw walks a tree over the kinds, and each level is less likely to be in the cache.
    steps_per_draw = 4 * kinds.bit_length() ** 2
    draws = min(int(problem.counts.sum()) // best.bound, 4)
    steps_per_try = steps_per_draw * draws * min(best.bound, kinds + _FILL_PATTERNS)
    if best.worth >= steps_per_try:
        tries = min(min(4 * best.worth, _MAX_STEPS) // steps_per_try + 1, _MAX_TRIES)
        with interpreted(best.bound * tries + int(problem.counts.sum()) <= 2 * FEW_ITEMS):
            best.offer(exact_fill(problem, tries=tries, batch=best.bound // _FILL_PATTERNS + 1))


@interpreted(False)  # Even a small program takes millions of steps.
def _round_programs(problem: Problem, best: _Best) -> None:
    """Solves the linear program, fixes the rows that it is surest of, and goes on with the rest."""
    budget = steps = min(best.worth, _MAX_STEPS)
    rest, fixed = problem, Patterns.empty()
    # The last programs are small, and without them the first are wasted: let them overdraw.
    while best.gap and rest.counts.any() and steps > -budget // 2:
        knapsack, counts, exact = _coarse_program(rest, max(steps, _MIN_PROGRAM_STEPS))
        rows_to_beat = best.patterns.num_rows - 1 - fixed.num_rows + _MARGIN
        solution = relax(
            knapsack,
            counts,
            steps=max(steps * 3 // 5, _MIN_PROGRAM_STEPS),
            enough=rows_to_beat if exact else np.inf,
        )
        steps -= solution.steps + _STEPS_PER_KIND * len(problem.sizes)
        place_sizes = rescale(knapsack.widths, knapsack.cells, problem.capacity)
        if rest is problem:
            longest_in_class = problem.sizes[np.searchsorted(-problem.sizes, -place_sizes)]
            proven = priced_bound(problem, longest_in_class, solution.prices, budget // 8)
            best.bound = max(best.bound, proven)
        if not best.gap or (exact and solution.estimate > rows_to_beat):
            return

        wanted = _round_amounts(solution.amounts, 1.0 if exact else _COARSE_SHARE)
        rows = fill_places(rest, solution.columns, place_sizes, wanted)
        fixed += rows
        rest = replace(rest, counts=rest.counts - rows.counts(len(rest.sizes)))
        best.offer(fixed + best_fit(rest))


def _coarse_program(problem: Problem, steps: int) -> tuple[Knapsack, Ints, bool]:
    """The finest program that `steps` should solve, and whether its lengths are the real ones."""
    present = problem.counts > 0
    sizes, counts = problem.sizes[present], problem.counts[present]
    # n classes take from 8 to 50 times n**3 steps.
    classes = _MIN_CLASSES
    while classes < _MAX_CLASSES and 60 * classes**3 < steps:
        classes += 8
    if len(sizes) <= min(classes * 3 // 2, _MAX_CLASSES):  # Exact lengths are worth a stretch.
        classes = len(sizes)
    steps_per_cell = layers_for(problem.max_items) * classes * (classes + 32)
    cells = choose_grid(problem, steps // steps_per_cell)
    widths, counts = merge(rescale(sizes, problem.capacity, cells, up=True), counts, cells, classes)
    exact = cells == problem.capacity and len(widths) == len(sizes)
    return Knapsack(widths, cells, problem.max_items), counts, exact


def _round_amounts(amounts: Floats, share: float) -> Ints:
    """Rounds down, and where that leaves little, rounds the largest fractions up."""
    rows = (amounts * share + 1e-3).astype(np.int64)
    planned = int(np.cumsum(amounts)[-1])  # Unlike sum, cumsum adds in one order everywhere.
    if 4 * rows.sum() <= planned:
        rows[np.argsort(rows - amounts, kind="stable")[: planned // 6 + 1]] += 1
    return rows
