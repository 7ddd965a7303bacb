"""A run's order. Which rows a step holds is a pure function of its number, and of its leg.

A run has one leg until it resumes with a change: other rows a step, weights, datasets or seed.
The new leg notes where every dataset stood, and goes on from there.

    leg 0, from step 0      a a a b a a a b           a has given 6 rows, and b 2
    leg 1, from step 4                      b a b a   b's third row, a's seventh, ...
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from packprep.formats.from_json import converter
from packprep.order.blend import UNITS, Blend
from packprep.order.shuffle import shuffled_within
from packprep.order.sources import Dataset


@dataclass(frozen=True, kw_only=True)
class Cursor:
    """Where one dataset stands when a leg begins."""

    fingerprint: str
    rows: int
    # Its mean row, in each unit
    row_size: dict[str, float]
    # The rows that it has given, over all passes
    drawn: int = 0
    # The seed, then its path in the mix. A pass that has begun keeps its key.
    key: tuple[int, ...]
    # (place, seed): from that place on, the rest of that pass was shuffled again.
    reshuffles: tuple[tuple[int, int], ...] = ()

    @classmethod
    def at_start(cls, dataset: Dataset, key: tuple[int, ...]) -> Self:
        sizes = {unit: dataset.row_size(unit) for unit in UNITS}
        return cls(fingerprint=dataset.fingerprint, rows=len(dataset), row_size=sizes, key=key)

    def advanced(self, rows: int, seed: int) -> Self:
        """After `rows` more, in a leg with that seed."""
        moved = replace(self, drawn=self.drawn + rows)
        same_pass = moved.drawn // self.rows == self.drawn // self.rows
        return moved if same_pass else replace(moved, key=(seed, *self.key[1:]), reshuffles=())

    def reseeded(self, seed: int) -> Self:
        """The rows that its pass has not shown yet come in a new order, and no others."""
        if place := self.drawn % self.rows:
            return replace(self, reshuffles=(*self.reshuffles, (place, seed)))
        return replace(self, key=(seed, *self.key[1:]))

    def row_ids(self, dataset: Dataset, draws: np.ndarray, seed: int) -> np.ndarray:
        """Of draws that are counted over all passes, from `drawn` on."""
        later_key = (seed, *self.key[1:])
        if later_key == self.key and not self.reshuffles:
            return dataset.row_ids(draws, self.key)
        number, ids = self.drawn // self.rows, np.empty_like(draws)
        now = draws // self.rows == number
        ids[~now] = dataset.row_ids(draws[~now], later_key)
        if now.any():
            places, edges = draws[now] % self.rows, dataset.window_edges(number, self.key)
            for start, own_seed in reversed(self.reshuffles):
                key = (own_seed, *self.key[1:], number, start)
                places = shuffled_within(places, np.r_[start, edges[edges > start]], key)
            ids[now] = dataset.row_ids(places + number * self.rows, self.key)
        return ids


@dataclass(frozen=True, kw_only=True)
class Leg:
    # Where it begins: its step, that step's epoch and the rows done in it, and the blend's position
    step: int = 0
    epoch: int = 0
    rows: int = 0
    position: int = 0
    step_rows: int
    drop_last: bool
    seed: int
    shuffle: bool
    blend: Blend
    # Those of the blend's datasets. Then those of datasets that have left the mix, and may return.
    cursors: tuple[Cursor, ...]

    @classmethod
    def first(cls, blend: Blend, datasets: Sequence[Dataset], seed: int, **others: Any) -> Self:
        keys = ((seed, *path) for path in blend.paths)
        cursors = tuple(map(Cursor.at_start, datasets, keys))
        return cls(blend=blend, cursors=cursors, seed=seed, **others)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        cursors = tuple(map(converter(Cursor), data["cursors"]))
        data = data | {"blend": Blend.from_json(data["blend"]), "cursors": cursors}
        return cls(**data)

    @property
    def fingerprints(self) -> list[str]:
        """Of the blend's datasets."""
        return [cursor.fingerprint for cursor in self.cursors[: len(self.blend.paths)]]

    def steps_after(self, rows: int) -> int:
        """How many steps an epoch has left after that many rows."""
        whole, rest = divmod(self.blend.rows - rows, self.step_rows)
        return whole + bool(rest and not self.drop_last)

    def place_of(self, step: int) -> tuple[int, int]:
        """The step's epoch, and the rows of that epoch before it."""
        beyond = step - self.step - self.steps_after(self.rows)
        if beyond < 0:
            return self.epoch, self.rows + (step - self.step) * self.step_rows
        epochs, steps = divmod(beyond, self.steps_after(0))
        return self.epoch + 1 + epochs, steps * self.step_rows

    def step_at(self, epoch: int, rows: int) -> int:
        """Undoes `place_of`."""
        if epoch == self.epoch:
            return self.step - (self.rows - rows) // self.step_rows
        before = self.steps_after(self.rows) + (epoch - self.epoch - 1) * self.steps_after(0)
        return self.step + before - -rows // self.step_rows

    def position_at(self, epoch: int, rows: int) -> int:
        return self.position + (epoch - self.epoch) * self.blend.rows + rows - self.rows

    def cursors_at(self, position: int) -> list[Cursor]:
        each = zip(self.cursors, self.blend.drawn(position), self._drawn_before, strict=False)
        moved = [cursor.advanced(now - before, self.seed) for cursor, now, before in each]
        return [*moved, *self.cursors[len(moved) :]]

    def row_ids(
        self, datasets: Sequence[Dataset], epoch: int, start: int, stop: int
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """For an epoch's rows `start` to `stop`: a dataset's number, its indexes, its row ids."""
        positions = self.position_at(epoch, start) + np.arange(stop - start)
        for number, own, draws in self.blend.draws(positions):
            cursor, dataset = self.cursors[number], datasets[number]
            draws = draws + (cursor.drawn - self._drawn_before[number])
            if self.shuffle:
                yield number, own, cursor.row_ids(dataset, draws, self.seed)
            else:
                yield number, own, dataset.row_ids(draws, None)

    @cached_property
    def _drawn_before(self) -> list[int]:
        """What the blend would have drawn before this leg, had it been in use from the start."""
        return self.blend.drawn(self.position)
