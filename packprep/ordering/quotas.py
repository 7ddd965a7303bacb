"""Turns a mix's weights into the quotas of rows of a `MixSchedule`.

    weights [1, 1] by tokens, for rows of 100 and of 300 tokens   ->   quotas (3, 1)

All of it is in fractions and whole numbers, so that every machine agrees.
"""

import math
import operator
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any, Protocol

import numpy as np

from packprep.errors import UsageError
from packprep.ordering.order import MAX_POSITION, UNITS, MixSchedule, Phase

# The interleaving multiplies two counts of rows in 64 bits.
_MAX_ROWS = 2**31
# An epoch is lengthened by up to this many rows, until its shares are this close to the weights.
_SPARE_ROWS = 2000
_SHARE_TOLERANCE = 0.0025


class Measured(Protocol):
    """A dataset whose mean row is known in each of the `UNITS`."""

    def row_size(self, unit: str) -> float: ...


class MixPart(Protocol):
    """All that a schedule depends on, of a dataset or of a mix within the mix."""

    @property
    def schedule(self) -> MixSchedule: ...
    @property
    def datasets(self) -> Sequence[Measured]: ...
    def __len__(self) -> int: ...


@dataclass(frozen=True, kw_only=True)
class Weights:
    """What the user has asked of a mix. It applies to the parts' rows, or to their documents."""

    names: list[str]
    # Each phase's shares, by the count at which it starts. None gives each part once.
    shares_by_start: dict[int, list[Fraction]] | None
    by: str
    rows: int | None
    max_repeats: float | None

    def plan_schedule(self, parts: Sequence[MixPart]) -> MixSchedule:
        """Returns the schedule, and refuses one that repeats a part too often."""
        if self.shares_by_start is None:
            sizes = _normalize([Fraction(len(part)) for part in parts])
            schedule = _plan_schedule(parts, {0: sizes}, "rows", self.rows)
        else:
            schedule = _plan_schedule(parts, self.shares_by_start, self.by, self.rows)
        taken = schedule.rows_by_part(schedule.rows)
        repeats = [rows / len(part) for rows, part in zip(taken, parts, strict=True)]
        self.check_repeats(repeats, schedule)
        return schedule

    def check_repeats(self, repeats: Iterable[float], schedule: MixSchedule) -> None:
        """Takes how many times an epoch passes over each part."""
        excess = [
            f"{name} {times:,.2f} times"
            for name, times in zip(self.names, repeats, strict=True)
            if self.max_repeats is not None and times > self.max_repeats
        ]
        if excess:
            raise UsageError(
                f"An epoch of this mix would repeat {' and '.join(excess)}, and max_repeats is "
                f"{self.max_repeats:g}. Lower that weight, add data, or set `rows` below the "
                f"epoch's {schedule.rows:,}."
            )


def parse_weights(
    names: list[str], weights: Any, by: str, rows: int | None, max_repeats: float | None
) -> Weights:
    """Checks the arguments of `mix` that have these names."""
    if by not in UNITS:
        raise UsageError(f"by is {by!r}. Give one of {', '.join(map(repr, UNITS))}.")
    if max_repeats is not None and not (isinstance(max_repeats, Real) and max_repeats > 0):
        raise UsageError(f"max_repeats is {max_repeats!r}. Give a number above 0.")
    return Weights(
        names=names,
        shares_by_start=None if weights is None else _parse_phases(weights, names, by),
        by=by,
        rows=None if rows is None else _check_epoch_rows(operator.index(rows)),
        max_repeats=max_repeats,
    )


def _parse_phases(weights: Any, names: list[str], by: str) -> dict[int, list[Fraction]]:
    """Returns each phase's shares, by the count at which the phase starts."""
    has_phases = isinstance(weights, Mapping) and not any(name in weights for name in names)
    phases = weights if has_phases else {0: weights}
    are_counts = all(isinstance(key, Real) and float(key) >= 0 and key % 1 == 0 for key in phases)
    if 0 not in phases or not are_counts:
        raise UsageError(
            f"A schedule's keys are the whole numbers of {by} at which its phases start, and one "
            f"of them is 0, as in {{0: ..., 1e9: ...}}. These are {list(phases)}."
        )
    return {int(count): _parse_shares(phases[count], names) for count in sorted(phases)}


def _parse_shares(weights: Any, names: list[str]) -> list[Fraction]:
    """Turns [3, 1] into [3/4, 1/4]. A dict gives 0 to the names that it lacks."""
    if isinstance(weights, Mapping):
        for name in weights:
            if name not in names:
                raise UsageError(f"{name!r} has a weight, but the datasets are named {names}.")
        weights = [weights.get(name, 0) for name in names]
    try:
        weights = list(weights)
        usable = len(weights) == len(names) and all(0 <= weight < math.inf for weight in weights)
    except TypeError:
        usable = False
    if not usable:
        raise UsageError(f"mix needs a list of one weight per dataset, 0 or more, not {weights}.")
    if not any(weights):
        raise UsageError("Every weight is 0. Give at least one dataset a positive weight.")
    # By way of its text, 0.1 becomes one tenth, and not the float that is nearest to that.
    return _normalize([Fraction(str(float(weight))) for weight in weights])


def _plan_schedule(
    parts: Sequence[MixPart],
    shares_by_start: dict[int, list[Fraction]],
    by: str,
    rows: int | None,
) -> MixSchedule:
    schedules = tuple(part.schedule for part in parts)
    schedule = MixSchedule(rows=0, parts=schedules, by=by, sized=rows is not None)

    if by == "rows" and len(shares_by_start) == 1:
        # One round of quotas is the whole epoch here. The states of 0.1 depend on that.
        shares = shares_by_start[0]
        if rows is None:
            weighted = zip(parts, shares, strict=True)
            rows = max(math.ceil(len(part) / share) for part, share in weighted if share)
        quotas = _divide(_check_epoch_rows(rows), shares)
        if _starves_a_part(quotas, shares):
            raise UsageError(
                f"In {rows:,} rows, some dataset's share is under one row. Raise rows=, or make "
                "that weight 0."
            )
        phase = Phase(start=0, quotas=quotas, count=0, shares=tuple(map(float, shares)))
        return replace(schedule, rows=rows, phases=(phase,))

    row_sizes = [size for part in parts for size in _row_sizes(part, by)]
    part_row_sizes = [mean_row_size(part, by) for part in parts]
    phases: list[Phase] = []
    start, rows_before = 0, [0] * len(parts)

    def find_length(end: int) -> int:
        """Returns the rows that the latest phase needs to bring the parts' total to that count."""

        def has_ended(phase_rows: int) -> bool:
            part_rows = phases[-1].rows_by_part(phase_rows, rows_before)
            return math.fsum(schedule.amounts_of(part_rows, row_sizes)) >= end

        return bisect_left(range(MAX_POSITION - start), True, key=has_ended)

    for count, shares in shares_by_start.items():
        if phases:
            length = find_length(count)
            start, rows_before = start + length, phases[-1].rows_by_part(length, rows_before)
        quotas = _exact_quotas(shares, part_row_sizes, by)
        phase = Phase(start=start, quotas=quotas, count=count, shares=tuple(map(float, shares)))
        phases.append(phase)
    schedule = replace(schedule, phases=tuple(phases))
    return replace(schedule, rows=rows or _check_epoch_rows(_rows_to_show_all(schedule, row_sizes)))


def _row_sizes(part: MixPart, unit: str) -> list[float]:
    return [dataset.row_size(unit) for dataset in part.datasets]


def mean_row_size(part: MixPart, unit: str) -> float:
    """A mix within the mix counts with the mean row of its first epoch."""
    row_sizes = _row_sizes(part, unit)
    if not part.schedule.parts:
        return row_sizes[0]
    return math.fsum(part.schedule.amounts_by_part(len(part), row_sizes)) / len(part)


def _exact_quotas(shares: list[Fraction], row_sizes: list[float], by: str) -> tuple[int, ...]:
    """These quotas do not depend on the epoch's length, so a short epoch does not round them."""
    row_weights = []
    for share, size in zip(shares, row_sizes, strict=True):
        if share and not size:
            raise UsageError(
                f"A dataset that has no {by} cannot give a share of them. Mix by tokens."
            )
        row_weights.append(share / Fraction(size) if share else share)
    quotas = _divide(_round_rows(row_weights), row_weights)
    if _starves_a_part(quotas, shares):
        raise UsageError(f"A weight comes to less than one row in {_MAX_ROWS:,}. Make it 0.")
    return quotas


def _round_rows(weights: list[Fraction]) -> int:
    """Returns the fewest rows that these weights divide evenly, or else the most that may be."""
    largest = max(weights)
    ratios = [weight / largest for weight in weights]
    largest_quota = 1
    for ratio in ratios:
        largest_quota = math.lcm(largest_quota, ratio.denominator)
        if largest_quota > _MAX_ROWS:
            return _MAX_ROWS
    return min(int(sum(ratios) * largest_quota), _MAX_ROWS)


def _rows_to_show_all(schedule: MixSchedule, row_sizes: list[float]) -> int:
    """Returns the rows of the earlier phases, and of enough of the last to show all its rows."""
    last = schedule.phases[-1]
    amounts_before = schedule.amounts_by_part(last.start, row_sizes)

    def shows_every_row(rows: int) -> bool:
        parts = zip(schedule.parts, last.quotas, last.rows_by_part(rows - last.start), strict=True)
        return all(taken >= part.rows for part, quota, taken in parts if quota)

    def meets_the_shares(rows: int) -> bool:
        amounts = np.subtract(schedule.amounts_by_part(rows, row_sizes), amounts_before)
        return bool(np.abs(amounts / math.fsum(amounts) - last.shares).max() <= _SHARE_TOLERANCE)

    fewest = bisect_left(range(MAX_POSITION), True, last.start, key=shows_every_row)
    return next(filter(meets_the_shares, range(fewest, fewest + _SPARE_ROWS)), fewest)


def _normalize(weights: list[Fraction]) -> list[Fraction]:
    total = sum(weights)
    return [weight / total for weight in weights]


def _divide(rows: int, weights: list[Fraction]) -> tuple[int, ...]:
    """Divides 10 rows by [2, 1] into (6, 4)."""
    # A sum of fractions gets longer with every term, so the weights are counted in tiny units.
    # They are rounded up and their total down, so that a whole number of rows stays whole.
    unit = min(filter(None, weights)) / 2**256
    units = [weight / unit for weight in weights]
    total = sum(map(math.floor, units))
    ends = [rows * so_far // total for so_far in accumulate(map(math.ceil, units))]
    return tuple(stop - start for start, stop in pairwise([0, *ends]))


def _starves_a_part(quotas: Sequence[int], shares: list[Fraction]) -> bool:
    return any(share and not quota for share, quota in zip(shares, quotas, strict=True))


def _check_epoch_rows(rows: int) -> int:
    if not 0 < rows <= _MAX_ROWS:
        raise UsageError(f"An epoch would have {rows:,} rows. Set rows= from 1 to {_MAX_ROWS:,}.")
    return rows
