"""From the weights that a user gives, in rows, tokens or targets, to a blend's quotas of rows."""

import math
import operator
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any

from packprep.errors import UsageError
from packprep.order.blend import Blend, Phase

Weights = Sequence[float] | Mapping[int, Sequence[float]]
_MAX_ROWS = 2**31  # The interleaving multiplies two row counts in 64 bits.
# An epoch is lengthened by up to this many rows, until its shares are this close to the weights.
_SPARE_ROWS, _CLOSE = 2000, 0.0025


def plan_blend(
    parts: Sequence[Blend], row_sizes: list[float], weights: Weights, by: str, rows: int | None
) -> Blend:
    """`row_sizes` has the mean of each dataset's rows, in the unit `by`."""
    schedule = _read_schedule(weights, len(parts), by)
    if rows is not None:
        rows = _in_range(operator.index(rows))
    blend = Blend(rows=0, parts=tuple(parts), by=by, sized=rows is not None)
    if by == "rows" and len(schedule) == 1:  # The order of the first release
        rows = rows or _in_range(rows_to_show([part.rows for part in parts], schedule[0]))
        quotas = divide(rows, schedule[0])
        if any(share and not quota for share, quota in zip(schedule[0], quotas, strict=True)):
            raise UsageError(
                f"In {rows:,} rows, some dataset's share is under one row. Raise rows=."
            )
        return replace(blend, rows=rows, phases=(_phase(0, quotas, 0, schedule[0]),))

    sizes = _part_row_sizes(parts, row_sizes)
    for count, shares in schedule.items():
        start = blend.position_of(count, row_sizes) if count else 0
        phase = _phase(start, _fine_quotas(shares, sizes, by), count, shares)
        blend = replace(blend, phases=(*blend.phases, phase))
    return replace(blend, rows=rows or _in_range(_whole_epoch(blend, row_sizes)))


def rows_to_show(lengths: Sequence[int], weights: Sequence[Any]) -> int:
    """The fewest rows in which every dataset that has a weight gives all of its own."""
    total = sum(weights)
    return int(max(-(-n * total // w) for n, w in zip(lengths, weights, strict=True) if w))


def divide(rows: int, weights: Sequence[Any]) -> list[int]:
    """10, [2, 1] -> [6, 4]. The weights are whole numbers or fractions, so that it is exact."""
    total = sum(weights)
    ends = [rows * before // total for before in accumulate(weights, initial=0)]
    return [stop - start for start, stop in pairwise(ends)]


def _read_schedule(weights: Weights, datasets: int, by: str) -> dict[int, list[Fraction]]:
    """Each phase's shares, by the count at which it starts."""
    given: Mapping[Any, Any] = weights if isinstance(weights, Mapping) else {0: weights}
    if 0 not in given or not all(isinstance(n, Real) and n % 1 == 0 <= float(n) for n in given):
        raise UsageError(
            f"A schedule's keys are the whole numbers of {by} at which its phases start, and one "
            f"of them is 0, as in {{0: [7, 3], 10**9: [4, 6]}}. These are {list(given)}."
        )
    return {int(count): _read_shares(given[count], datasets) for count in sorted(given)}


def _read_shares(weights: Any, datasets: int) -> list[Fraction]:
    """[3, 1] -> [3/4, 1/4]"""
    try:
        weights = list(weights)
        usable = len(weights) == datasets and all(0 <= weight < math.inf for weight in weights)
    except TypeError:
        usable = False
    if not usable:
        raise UsageError(f"mix needs a list of one weight per dataset, 0 or more, not {weights}.")
    if not any(weights):
        raise UsageError("Every weight is 0. Give at least one dataset a positive weight.")
    exact = [Fraction(str(float(weight))) for weight in weights]
    return [weight / sum(exact) for weight in exact]


def _phase(start: int, quotas: list[int], count: int, shares: list[Fraction]) -> Phase:
    return Phase(start=start, quotas=tuple(quotas), count=count, shares=tuple(map(float, shares)))


def _part_row_sizes(parts: Sequence[Blend], row_sizes: list[float]) -> list[float]:
    """A mix within the mix has the mean of its own epoch."""
    edges = pairwise(accumulate((len(part.paths) for part in parts), initial=0))
    return [
        math.fsum(part.amounts(part.rows, row_sizes[a:b])) / part.rows
        if part.parts
        else row_sizes[a]
        for part, (a, b) in zip(parts, edges, strict=True)
    ]


def _fine_quotas(shares: list[Fraction], sizes: list[float], by: str) -> list[int]:
    """Quotas that do not depend on an epoch's length, so a short epoch does not round them."""
    if any(share and not size for share, size in zip(shares, sizes, strict=True)):
        raise UsageError(f"A dataset that has no {by} cannot give a share of them. Mix by tokens.")
    weights = [share and share / Fraction(size) for share, size in zip(shares, sizes, strict=True)]
    period = math.lcm(*((weight / sum(weights)).denominator for weight in weights))
    quotas = divide(min(period, _MAX_ROWS), weights)
    if any(share and not quota for share, quota in zip(shares, quotas, strict=True)):
        raise UsageError(f"A weight comes to less than one row in {_MAX_ROWS:,}. Make it 0.")
    return quotas


def _whole_epoch(blend: Blend, row_sizes: list[float]) -> int:
    """The earlier phases, and enough of the last to show every row of its datasets."""
    last = blend.phases[-1]
    before = blend.amounts(last.start, row_sizes)

    def shows_all(rows: int) -> bool:
        each = zip(last.quotas, last.taken(rows - last.start), blend.parts, strict=True)
        return all(taken >= part.rows for quota, taken, part in each if quota)

    def is_close(rows: int) -> bool:
        given = list(map(operator.sub, blend.amounts(rows, row_sizes), before))
        each = zip(given, last.shares, strict=True)
        return all(abs(own / math.fsum(given) - share) <= _CLOSE for own, share in each)

    least = bisect_left(range(2**62), True, last.start, key=shows_all)
    return next(filter(is_close, range(least, least + _SPARE_ROWS)), least)


def _in_range(rows: int) -> int:
    if not 0 < rows <= _MAX_ROWS:
        raise UsageError(f"An epoch would have {rows:,} rows. Set rows= from 1 to {_MAX_ROWS:,}.")
    return rows
