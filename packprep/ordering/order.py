"""Which stored row comes at which step of a run, also after the run resumes with changes.

No list of rows is kept, and no iterator is saved. Any step's rows follow from three lookups:

    RowOrder          a step      -> its positions, which count through an endless stream of rows
    MixSchedule       a position  -> a dataset, and a draw: how many rows that dataset gave before
    DatasetProgress   a draw      -> a stored row, by the shuffle of the pass that the draw is in

Say that a has four rows and b has three, that they are mixed 3:1, and that a step takes two rows.
The seed shuffles a's passes to 2 0 1 3, 0 3 1 2, ... and b's to 0 1 2, 2 0 1, ...

    step        0       1       2       3
    position    0   1   2   3   4   5   6   7
    dataset     b   a   a   a   b   a   a   a
    draw        0   0   1   2   1   3   4   5
    row         b0  a2  a0  a1  b1  a3  a0  a3

To resume unchanged, the step's number is all that is needed. But now stop before step 2, and resume
with weights of 1:1. `RowOrder.carry_on_as` notes each dataset's progress in a new `RowOrder`: a has
given three rows, and b one. It enters the new schedule where that has given four rows too. From
there on the new schedule picks the datasets, and each one's draws count on from its progress:

    step                        2       3       4
    position                    4   5   6   7   8   9
    dataset                     b   a   b   a   b   a
    draw                        1   3   2   4   3   5
    row                         b1  a3  b2  a0  b2  a3

Here both schedules stand at position 4. If they counted tokens, and a's rows were longer than b's,
the new one would be entered at another. That matters where weights change in phases, each of which
starts after so many rows, tokens or targets.

So each dataset finishes its pass before it repeats a row. A run's history is the list of the orders
that it has had, and saved.py stores that. A lone dataset is a mix without parts.

In steps of samples, all of this holds with documents in place of rows.

Saved loader states depend on all of this arithmetic.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise, zip_longest
from typing import Protocol

import numpy as np

from packprep.formats.manifest import Manifest
from packprep.ordering.shuffle import ShuffleKey, group_indexes, shuffled_within
from packprep.storage.paths import Location

# What the weights of a mix may be shares of.
UNITS = ("rows", "tokens", "targets")
# Positions must fit NumPy's 64-bit integers.
MAX_POSITION = 2**62
# Under `shuffle_window`, a dataset's fingerprint ends with this and the window's size.
WINDOW_SUFFIX = "-window"
# In steps of samples, it ends with this.
SAMPLES_SUFFIX = "-samples"


def without_window(fingerprint: str) -> str:
    """Returns the fingerprint of the rows alone, in whichever windows they are shuffled."""
    return fingerprint.partition(WINDOW_SUFFIX)[0]


class Passes(Protocol):
    """The order of a dataset's rows in each pass. `Shuffler` has these methods, and says more."""

    def row_ids(self, draws: np.ndarray, key: ShuffleKey | None) -> np.ndarray: ...
    def window_edges(self, pass_number: int, key: ShuffleKey) -> np.ndarray: ...


class ShuffledDataset(Passes, Protocol):
    """What an order needs of a stored dataset. `StoredRows` has these methods, and says more."""

    fingerprint: str
    path: Location
    manifest: Manifest

    def __len__(self) -> int: ...
    def row_size(self, unit: str) -> float: ...


class OrderedSource(Protocol):
    """What a mix and a saved state need of a dataset's or a mix's rows, or of its documents."""

    schedule: MixSchedule
    names: Sequence[str]

    def __len__(self) -> int: ...
    @property
    def parts(self) -> Sequence[OrderedSource]: ...
    @property
    def datasets(self) -> Sequence[ShuffledDataset]: ...


@dataclass(frozen=True, kw_only=True)
class RowOrder:
    """The rows of every step from `start_step` on, until the run resumes with another change."""

    start_step: int = 0
    # That step's epoch, the rows of that epoch before it, and its first position in the schedule.
    start_epoch: int = 0
    start_row: int = 0
    start_position: int = 0
    rows_per_step: int
    drop_last: bool
    seed: int
    shuffle: bool
    schedule: MixSchedule
    # Where each of the schedule's datasets stood at that step. Datasets that have left the mix
    # follow them, since they may return.
    progress: tuple[DatasetProgress, ...]

    def find_rows(
        self, datasets: Sequence[ShuffledDataset], epoch: int, start: int, stop: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the dataset's number and the stored row, for an epoch's rows start to stop."""
        position = self.position_at(epoch, start)
        numbers, schedule_draws = self.schedule.find_draws(position, position + stop - start)
        rows = np.empty_like(numbers)
        for number, indexes in group_indexes(numbers):
            dataset, progress = datasets[number], self.progress[number]
            draws_since_start = schedule_draws[indexes] - self._schedule_draws_at_start[number]
            draws = progress.drawn + draws_since_start
            if self.shuffle:
                rows[indexes] = progress.find_rows(dataset, draws, self.seed)
            else:
                rows[indexes] = dataset.row_ids(draws, None)
        return numbers, rows

    def carry_on_as(self, wanted: RowOrder, epoch: int, rows_done: int) -> RowOrder:
        """Returns the order that has `wanted`'s settings, and starts where this one has stopped."""
        position = self.position_at(epoch, rows_done)
        saved = self.progress_at(position)
        if wanted.seed != self.seed:
            saved = [progress.reseeded(wanted.seed) for progress in saved]

        # A dataset is known by its fingerprint. One that is new starts at its first row.
        carried = []
        for fresh in wanted.progress:
            known = [progress for progress in saved if progress.fingerprint == fresh.fingerprint]
            if known:
                saved.remove(known[0])
                carried.append(known[0])
            else:
                carried.append(fresh.reseeded(wanted.seed))

        order = replace(
            wanted,
            start_step=self.step_at(epoch, rows_done),
            start_epoch=epoch,
            start_row=rows_done,
            start_position=position,
            progress=(*carried, *saved),
        )
        return order if self.has_same_mix(wanted) else order._enter_new_schedule(self.schedule)

    def progress_at(self, position: int) -> list[DatasetProgress]:
        """Returns how far each dataset has come by that position, also those that have left."""
        progress = list(self.progress)
        for number, draws in enumerate(self.schedule.rows_by_dataset(position)):
            draws_since_start = draws - self._schedule_draws_at_start[number]
            progress[number] = progress[number].advanced(draws_since_start, self.seed)
        return progress

    def _enter_new_schedule(self, old_schedule: MixSchedule) -> RowOrder:
        """Moves the start, since a position in the old schedule means nothing in the new one."""
        schedule = self.schedule
        if not schedule.parts:  # A lone dataset's epoch is its pass.
            drawn = self.progress[0].drawn
            return replace(self, start_position=drawn, start_row=drawn % schedule.rows)

        # The epoch keeps the rows that it has done, as far as its new length allows.
        epoch, rows_done = self.start_epoch, self.start_row
        if (epoch, rows_done) == (1, 0) and schedule.sized and schedule.rows > old_schedule.rows:
            epoch, rows_done = 0, old_schedule.rows  # A finished run of one epoch is made longer.
        elif rows_done >= schedule.rows:
            epoch, rows_done = epoch + 1, 0

        # Enter the new schedule where it has given as much as the run has trained, on all the
        # datasets that it ever had. That decides which phase of weights is in force.
        sizes = [progress.row_size[schedule.by] for progress in self.progress]
        trained = amount_drawn(self.progress, schedule.by)
        position = schedule.position_of(trained, sizes[: len(schedule.paths)])
        return replace(self, start_epoch=epoch, start_row=rows_done, start_position=position)

    def ending_with_passes(self, epoch: int) -> RowOrder:
        """Makes `epoch` last until the datasets of the last phase have finished their first pass.

        That is for datasets that hold only what the run has yet to see. An epoch of theirs is
        shorter by the rows that are done, which must not be taken off once more.
        """
        schedule = self.schedule
        if schedule.sized or not schedule.parts:
            return self
        last = schedule.phases[-1]
        needed = [number for number, path in enumerate(schedule.paths) if last.quotas[path[0]]]

        def has_finished(rows: int) -> bool:
            position = self.start_position + rows
            progress = self.progress_at(position)
            passes = (progress[number].drawn / progress[number].rows for number in needed)
            return position > last.start and min(passes) >= 1

        rows_left = bisect_left(range(schedule.rows), True, 1, key=has_finished)
        return replace(self, start_epoch=epoch, start_row=schedule.rows - rows_left)

    @cached_property
    def _schedule_draws_at_start(self) -> list[int]:
        """What the schedule would have drawn from each dataset, had it ruled from position 0."""
        return self.schedule.rows_by_dataset(self.start_position)

    @property
    def fingerprints(self) -> list[str]:
        """The fingerprints of the datasets that are in the mix."""
        return [progress.fingerprint for progress in self.progress[: len(self.schedule.paths)]]

    def has_same_mix(self, other: RowOrder) -> bool:
        """Whether both have the same datasets under the same schedule."""
        return self.fingerprints == other.fingerprints and self.schedule == other.schedule

    def steps_left(self, rows_done: int) -> int:
        """Returns how many steps an epoch has after that many rows."""
        whole_steps, rest = divmod(self.schedule.rows - rows_done, self.rows_per_step)
        return whole_steps + 1 if rest and not self.drop_last else whole_steps

    def locate_step(self, step: int) -> tuple[int, int]:
        """Returns the step's epoch, and how many rows of that epoch come before it."""
        steps = step - self.start_step
        steps_in_start_epoch = self.steps_left(self.start_row)
        if steps < steps_in_start_epoch:
            return self.start_epoch, self.start_row + steps * self.rows_per_step
        whole_epochs, steps = divmod(steps - steps_in_start_epoch, self.steps_left(0))
        return self.start_epoch + 1 + whole_epochs, steps * self.rows_per_step

    def step_at(self, epoch: int, rows_done: int) -> int:
        """Returns the first step that starts at or after that row. It undoes `locate_step`."""
        if epoch == self.start_epoch:
            step, rows = self.start_step, rows_done - self.start_row
        else:
            whole_epochs = epoch - self.start_epoch - 1
            steps_between = self.steps_left(self.start_row) + whole_epochs * self.steps_left(0)
            step, rows = self.start_step + steps_between, rows_done
        return step + (rows + self.rows_per_step - 1) // self.rows_per_step

    def position_of_step(self, step: int) -> int:
        """Returns the position of the step's first row."""
        return self.position_at(*self.locate_step(step))

    def position_at(self, epoch: int, rows_done: int) -> int:
        """Returns the position that an epoch has reached after that many rows."""
        rows_since_start = (epoch - self.start_epoch) * self.schedule.rows
        rows_since_start += rows_done - self.start_row
        return self.start_position + rows_since_start


@dataclass(frozen=True, kw_only=True)
class MixSchedule:
    """Says which dataset each position draws on. The stream is endless, like its last phase.

    A part is a stored dataset or another mix. Datasets are numbered through all mixes of mixes.
    """

    # The length of an epoch.
    rows: int
    parts: tuple[MixSchedule, ...] = ()
    phases: tuple[Phase, ...] = ()
    # The unit of the user's weights, and whether the user chose `rows`. Neither moves a row.
    by: str = field(default="rows", compare=False)
    sized: bool = field(default=False, compare=False)

    def find_draws(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the dataset's number and its draw, for each position from start to stop."""
        numbers, draws = np.zeros(stop - start, np.int64), np.arange(start, stop)
        for phase_number in self.phases_between(start, stop) if self.parts else ():
            phase = self.phases[phase_number]
            first = max(start, phase.start)
            last = min([stop, *self._phase_starts[phase_number + 1 : phase_number + 2]])
            turns = self.rows_by_part(first)
            for part, offsets in phase.find_turns(first - phase.start, last - first):
                # A part's turns are the positions of its stream, so it looks them up itself.
                indexes = offsets + (first - start)
                inner, draws[indexes] = self.parts[part].find_draws(
                    turns[part], turns[part] + len(indexes)
                )
                numbers[indexes] = bisect_left(self.paths, (part,)) + inner
        return numbers, draws

    @cached_property
    def paths(self) -> list[tuple[int, ...]]:
        """Each dataset's index in the mix, and in each mix within it: (0,), (1, 0), (1, 1)."""
        if not self.parts:
            return [()]
        return [(index, *path) for index, part in enumerate(self.parts) for path in part.paths]

    def phases_between(self, start: int, stop: int) -> range:
        """Returns the numbers of the phases in which the positions from start to stop lie."""
        starts = self._phase_starts
        return range(bisect_right(starts, start) - 1, bisect_left(starts, stop))

    @cached_property
    def _phase_starts(self) -> list[int]:
        return [phase.start for phase in self.phases]

    @cached_property
    def _rows_before_phases(self) -> list[list[int]]:
        rows = [[0] * len(self.parts)]
        for phase, following in pairwise(self.phases):
            rows.append(phase.rows_by_part(following.start - phase.start, rows[-1]))
        return rows

    def rows_by_part(self, position: int) -> list[int]:
        """Returns how many rows each part has given before the position."""
        number = bisect_right(self._phase_starts, position) - 1
        phase = self.phases[number]
        return phase.rows_by_part(position - phase.start, self._rows_before_phases[number])

    def rows_by_dataset(self, position: int) -> list[int]:
        """Returns how many rows each dataset has given before the position."""
        return self._rows_by_dataset(self.rows_by_part(position)) if self.parts else [position]

    def _rows_by_dataset(self, part_rows: Sequence[int]) -> list[int]:
        rows = []
        for part, part_position in zip(self.parts, part_rows, strict=True):
            rows += part.rows_by_dataset(part_position)
        return rows

    def amounts_by_part(self, position: int, row_sizes: Sequence[float]) -> list[float]:
        """As `rows_by_part`, in the unit of `row_sizes`, which has each dataset's mean row."""
        return self.amounts_of(self.rows_by_part(position), row_sizes)

    def amounts_of(self, part_rows: Sequence[int], row_sizes: Sequence[float]) -> list[float]:
        """Returns what each part's first so many rows come to, in the unit of `row_sizes`."""
        amounts: list[list[float]] = [[] for _ in self.parts]
        dataset_rows = self._rows_by_dataset(part_rows)
        for path, rows, size in zip(self.paths, dataset_rows, row_sizes, strict=True):
            amounts[path[0]].append(rows * size)
        return list(map(math.fsum, amounts))

    def position_of(self, amount: float, row_sizes: Sequence[float]) -> int:
        """Returns the first position by which the parts together have given that amount."""

        def amount_before(position: int) -> float:
            return math.fsum(self.amounts_by_part(position, row_sizes))

        return bisect_left(range(MAX_POSITION), amount, key=amount_before)


@dataclass(frozen=True, kw_only=True)
class Phase:
    """One set of weights, from position `start` on. It repeats a round of `sum(quotas)` slots.

    Each part in turn takes its quota of evenly spaced slots, among those that are still free:

        quotas (2, 1, 1)     . a . a     . a b a     c a b a
    """

    start: int
    quotas: tuple[int, ...]
    # What the user asked for, in the schedule's unit: when the phase starts, and the shares.
    count: int = field(compare=False)
    shares: tuple[float, ...] = field(compare=False)

    def find_turns(self, slot: int, count: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yields each part that takes some of the `count` slots from `slot` on, and which ones."""
        free_slots = sum(self.quotas)
        slot %= free_slots
        pending = np.arange(count)
        for part, quota in enumerate(self.quotas):
            if not len(pending):
                return
            earlier_turns = slot * quota // free_slots
            last_turn = (slot + len(pending)) * quota // free_slots
            if last_turn > earlier_turns:
                # A part's nth turn is the slot at whose end its even share has come to n.
                turns = np.arange(earlier_turns + 1, last_turn + 1)
                taken = (turns * free_slots - 1) // quota - slot
                yield part, pending[taken]
                pending = np.delete(pending, taken)
            # The next part sees only the slots that are left, numbered anew.
            slot -= earlier_turns
            free_slots -= quota

    def rows_by_part(self, positions: int, before: Sequence[int] = ()) -> list[int]:
        """Returns how many of the phase's first `positions` each part takes, plus any `before`."""
        free_slots = sum(self.quotas)
        rows = []
        for quota, earlier in zip_longest(self.quotas, before, fillvalue=0):
            taken = positions * quota // free_slots if quota else 0
            rows.append(earlier + taken)
            positions -= taken
            free_slots -= quota
        return rows


@dataclass(frozen=True, kw_only=True)
class DatasetProgress:
    """How far a run has come through one dataset, and how the pass that it is in is shuffled."""

    fingerprint: str
    rows: int
    # The size of the dataset's mean row, in each of the `UNITS`.
    row_size: dict[str, float]
    # How many rows the dataset has given, over all passes.
    drawn: int = 0
    # The key of the current pass: its seed, then the path that the dataset had when it joined.
    key: ShuffleKey
    # Each change of seed within the current pass, as (rows of the pass done by then, new seed).
    reshuffles: tuple[tuple[int, int], ...] = ()

    def find_rows(self, dataset: Passes, draws: np.ndarray, seed: int) -> np.ndarray:
        """Returns the stored row at each draw. Passes after the current one follow `seed`."""
        later_key = self._key_under(seed)
        if later_key == self.key and not self.reshuffles:
            return dataset.row_ids(draws, self.key)

        # The seed changed within this pass. The pass keeps its key, which decides what it has yet
        # to show, and each new seed has shuffled just that rest.
        pass_number = self.drawn // self.rows
        in_pass = draws // self.rows == pass_number
        rows = np.empty_like(draws)
        rows[~in_pass] = dataset.row_ids(draws[~in_pass], later_key)
        if in_pass.any():
            offsets = draws[in_pass] % self.rows
            edges = dataset.window_edges(pass_number, self.key)
            for start, new_seed in reversed(self.reshuffles):
                key = (*self._key_under(new_seed), pass_number, start)
                offsets = shuffled_within(offsets, np.append(start, edges[edges > start]), key)
            rows[in_pass] = dataset.row_ids(pass_number * self.rows + offsets, self.key)
        return rows

    def advanced(self, draws: int, seed: int) -> DatasetProgress:
        """Returns the progress after that many more draws, in an order that has that seed."""
        drawn = self.drawn + draws
        if drawn // self.rows == self.drawn // self.rows:
            return replace(self, drawn=drawn)
        return replace(self, drawn=drawn, key=self._key_under(seed), reshuffles=())

    def reseeded(self, seed: int) -> DatasetProgress:
        """Returns the same progress, with the rest of its pass in an order that follows `seed`."""
        rows_done = self.drawn % self.rows
        if rows_done:
            return replace(self, reshuffles=(*self.reshuffles, (rows_done, seed)))
        return replace(self, key=self._key_under(seed))

    def _key_under(self, seed: int) -> ShuffleKey:
        return (seed, *self.key[1:])


def amount_drawn(progress: Sequence[DatasetProgress], unit: str) -> float:
    """Returns how many rows, tokens or targets these datasets have given together."""
    return math.fsum(entry.drawn * entry.row_size[unit] for entry in progress)


def first_step_of(orders: Sequence[RowOrder], epoch: int) -> int:
    """Returns the step at which an epoch begins, in a run that has these orders in turn."""
    begun = [order for order in orders if (order.start_epoch, order.start_row) <= (epoch, 0)]
    return begun[-1].step_at(epoch, 0) if begun else 0


def initial_progress(
    schedule: MixSchedule, datasets: Sequence[ShuffledDataset], seed: int
) -> tuple[DatasetProgress, ...]:
    """Returns the progress of a run that has not begun, for a `RowOrder`."""
    return tuple(
        DatasetProgress(
            fingerprint=dataset.fingerprint,
            rows=len(dataset),
            row_size={unit: dataset.row_size(unit) for unit in UNITS},
            key=(seed, *path),
        )
        for dataset, path in zip(datasets, schedule.paths, strict=True)
    )
