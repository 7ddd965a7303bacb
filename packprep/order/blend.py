"""Which dataset each position of a mix draws on, as plain numbers that a loader's state can hold.

    quotas (2, 1)     position   0 1 2 3 4 5
                      dataset    b a a b a a
                      its draw   0 0 1 1 2 3

Saved loader states depend on this order.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from packprep.formats.from_json import converter

UNITS = ("rows", "tokens", "targets")


@dataclass(frozen=True, kw_only=True)
class Phase:
    """From position `start` on, each part takes its quota of every `sum(quotas)` positions."""

    start: int
    quotas: tuple[int, ...]
    # What was asked for, in the blend's unit: the count of the run at the start, and the weights.
    count: int = field(compare=False)
    shares: tuple[float, ...] = field(compare=False)

    def taken(self, positions: int) -> list[int]:
        """How many of the phase's first `positions` each part takes."""
        left, counts = sum(self.quotas), []
        for quota in self.quotas:
            counts.append(positions * quota // left if quota else 0)
            positions, left = positions - counts[-1], left - quota
        return counts

    def draws(self, positions: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """As `Blend.draws`, by part, with positions and draws counted from the phase's start."""
        left = sum(self.quotas)
        rounds, places = np.divmod(positions, left)
        pending = np.arange(len(positions))
        # Each part in turn takes `quota` evenly spaced places of those that are left.
        for part, quota in enumerate(self.quotas):
            if quota:
                before = places * quota // left
                own = (places + 1) * quota // left > before
                yield part, pending[own], rounds[pending[own]] * quota + before[own]
                pending, places, left = pending[~own], (places - before)[~own], left - quota


@dataclass(frozen=True, kw_only=True)
class Blend:
    """An endless stream, of which an epoch is `rows` positions. The last phase never ends.

    A stored dataset is a blend without parts. Datasets are numbered through all mixes of mixes.
    """

    rows: int
    parts: tuple["Blend", ...] = ()
    phases: tuple[Phase, ...] = ()
    by: str = field(default="rows", compare=False)
    # Whether the user chose `rows`
    sized: bool = field(default=False, compare=False)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        parts, phases = map(cls.from_json, data["parts"]), map(converter(Phase), data["phases"])
        data = data | {"parts": tuple(parts), "phases": tuple(phases)}
        return cls(**data)

    @cached_property
    def paths(self) -> list[tuple[int, ...]]:
        """Each dataset's index in the mix, and in each mix within it: (0,), (1, 0), (1, 1)."""
        return [(n, *path) for n, part in enumerate(self.parts) for path in part.paths] or [()]

    def taken(self, position: int) -> list[int]:
        """How many rows each part has given before this position."""
        stops = [*(min(phase.start, position) for phase in self.phases[1:]), position]
        each = (p.taken(max(stop - p.start, 0)) for p, stop in zip(self.phases, stops, strict=True))
        return [sum(counts) for counts in zip(*each, strict=True)]

    def drawn(self, position: int) -> list[int]:
        """How many rows each dataset has given before this position."""
        if not self.parts:
            return [position]
        taken = zip(self.parts, self.taken(position), strict=True)
        return [count for part, own in taken for count in part.drawn(own)]

    def draws(self, positions: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """A dataset's number, the indexes of its positions among these, and its draws at them."""
        if not self.parts:
            yield 0, np.arange(len(positions)), positions
            return
        numbers = np.searchsorted([phase.start for phase in self.phases], positions, "right") - 1
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            phase, (within,) = self.phases[number], (numbers == number).nonzero()
            before = self.taken(phase.start)
            for part, own, draws in phase.draws(positions[within] - phase.start):
                first = bisect_left(self.paths, (part,))
                for dataset, inner, its in self.parts[part].draws(draws + before[part]):
                    if len(inner):
                        yield first + dataset, within[own[inner]], its

    def amounts(self, position: int, row_sizes: Sequence[float]) -> list[float]:
        """What each part has given before this position, from the size of each dataset's rows."""
        each: list[list[float]] = [[] for _ in self.parts]
        for path, rows, size in zip(self.paths, self.drawn(position), row_sizes, strict=True):
            each[path[0]].append(rows * size)
        return [math.fsum(own) for own in each]

    def position_of(self, count: float, row_sizes: Sequence[float]) -> int:
        """The first position by which the parts together have given `count`."""
        return bisect_left(range(2**62), count, key=lambda n: math.fsum(self.amounts(n, row_sizes)))
