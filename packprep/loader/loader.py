"""Batches for one rank, in an order that every rank works out alone and any run can resume."""

import operator
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from packprep.errors import PackprepError, UsageError
from packprep.formats.manifest import VALIDATION
from packprep.loader.assemble import Step
from packprep.loader.dataset import PackedDataset, source_of
from packprep.loader.documents import documents_of_step
from packprep.loader.fetch import Fetcher, RowsToFetch
from packprep.loader.frameworks import LoaderForFrameworks, UnloadedState
from packprep.loader.ranks import find_ranks, require_no_new_ranks, split_by_cost, split_evenly
from packprep.order.exclusions import Exclusions, restore_exclusions, save_exclusions
from packprep.order.run import Leg
from packprep.order.saved import Place, read_state, write_state
from packprep.order.state import resume
from packprep.parallel.groups import has_process_group

_ROWS_PLANNED_AT_ONCE = 4096


class _DefaultSeed(int):
    """A 0 that nobody chose, so a saved state may replace it without a word."""


_DEFAULT_SEED = _DefaultSeed(0)


class _Loop(NamedTuple):
    """Where a `for` began, and whether it is an evaluation."""

    epoch: int
    step: int
    batches_done: int
    evaluates: bool


class PackedLoader(LoaderForFrameworks):
    """Yields one rank's batches of a dataset or a mix. A `for` finishes the current epoch.

    Only a step's total of rows decides which rows it holds; ranks and workers merely divide them.

    Args:
        rows_per_batch, accumulation_steps: A step is this many rows times batches on each rank.
        seed, shuffle: Each epoch has a new order, which follows from the seed.
        rank, world_size: By default torch.distributed's. Give the data-parallel ones.
        restart: Where a `for` begins if the last one stopped early. By default, training goes
            on from there, and an evaluation begins again: a loop without gradients, or over a
            build's `validation` folder. True always begins at the first batch, and False never.
        average: What a step's loss is the mean of: every "token", or every "sample", which is a
            segment that has a target. The second sets `batch.loss_weights`.
        drop_last: Drop an incomplete last step, instead of padding it.
        balance: Divide each step's rows so that the ranks' attention costs about the same.
        static_shapes: Pad every batch to one shape, for torch.compile.
        num_workers, prefetch_factor, pin_memory: As in torch's DataLoader.
        context_parallel: A size or a DeviceMesh. Each group of ranks then counts as one rank, and
            its members get a `PackedPart` each of the same batches.
        layout: How those parts are cut: contiguous, ring or zigzag.
    """

    _steps_planned = 0
    # The latest loop, unless a state or a skip has since fixed the loader's place
    _last_loop: _Loop | None = None
    _absent_exclusions: Exclusions = []  # noqa: RUF012 - It is replaced, and never changed.

    def __init__(
        self,
        dataset: PackedDataset,
        rows_per_batch: int = 4,
        *,
        seed: int = _DEFAULT_SEED,
        rank: int | None = None,
        world_size: int | None = None,
        num_workers: int = 0,
        accumulation_steps: int = 1,
        shuffle: bool = True,
        drop_last: bool = False,
        balance: bool = False,
        static_shapes: bool = False,
        pin_memory: bool = False,
        prefetch_factor: int = 2,
        context_parallel: Any = None,
        layout: str = "contiguous",
        restart: bool | None = None,
        average: str = "token",
        **_from_lightning: Any,
    ) -> None:
        if _from_lightning:
            self._become_copy(_from_lightning)
            return
        self.dataset = dataset
        self._source = source = source_of(dataset, "PackedLoader")
        self.rank, self.world_size, context = find_ranks(
            rank, world_size, context_parallel, layout, source.layout.align
        )
        self._context = context
        self._assumed_alone = world_size is None and not has_process_group()
        self.rows_per_batch = _at_least(1, "rows_per_batch", rows_per_batch)
        self.accumulation_steps = _at_least(1, "accumulation_steps", accumulation_steps)
        if average not in ("token", "sample"):
            raise UsageError(f'average is {average!r}. Give "token" or "sample".')
        self._balance, self._restart, self._average = bool(balance), restart, average
        step_rows = self.world_size * self.accumulation_steps * self.rows_per_batch
        if drop_last and len(dataset) < step_rows:
            raise UsageError(
                f"A step takes {step_rows:,} rows and the dataset has {len(dataset):,}, so "
                "an epoch would be empty. Take fewer rows a step, or turn drop_last off."
            )
        self._seed_given = not isinstance(seed, _DefaultSeed)
        self._begin(int(operator.index(seed)), bool(shuffle), step_rows, bool(drop_last))
        self.num_workers, self.pin_memory = _at_least(0, "num_workers", num_workers), pin_memory
        self._fetcher = Fetcher(
            source=source,
            static_rows=self.rows_per_batch if static_shapes else None,
            num_workers=self.num_workers,
            prefetch_factor=_at_least(1, "prefetch_factor", prefetch_factor),
            pin_memory=pin_memory,
        )
        self._current_run: object = None

    def _begin(self, seed: int, shuffle: bool, step_rows: int, drop_last: bool) -> None:
        options = {"shuffle": shuffle, "step_rows": step_rows, "drop_last": drop_last}
        self._first_leg = Leg.first(self._source.blend, self._source.datasets, seed, **options)
        self._legs = [self._first_leg]
        # The step of the next batch, and how many of its batches have been delivered
        self._step = self._batches_done = 0

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self._legs[-1].place_of(self._step)[0]

    @property
    def step(self) -> int:
        """The step of the next batch, from 0 and over the whole run. Skipped steps count."""
        return self._step

    @property
    def step_ended(self) -> bool:
        """Whether the batch just delivered was its step's last, so that the optimizer may step."""
        return self._batches_done == 0

    def __len__(self) -> int:
        """Batches in a whole epoch; the same on every rank."""
        return self._first_leg.steps_after(0) * self.accumulation_steps

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """Each is a PackedBatch, or with `context_parallel` a PackedPart."""
        return self._batches(self._evaluates())

    def _batches(self, evaluates: bool) -> Iterator[Any]:
        if self._assumed_alone:
            require_no_new_ranks()
        self._begin_loop(evaluates)
        self._current_run = run = object()
        epoch = self.epoch
        while self.epoch == epoch:
            wanted = islice(self._rows_to_fetch(self._step), self._batches_done, None)
            for batch in self._fetcher.batches(wanted, self.rows_per_batch):
                if self._current_run is not run:
                    raise UsageError(
                        "The loader was restored or iterated anew during this loop, which would "
                        "now repeat rows. Start a new loop."
                    )
                step = self._count_batch()  # As it is delivered, not as it is prefetched.
                yield batch if self._context is None else self._context.part(batch)
                if self._step != step and self._current_run is run:
                    break  # After a skip, what was read ahead is of no use.
            else:
                return

    def _begin_loop(self, evaluates: bool) -> None:
        last = self._last_loop
        if self._restart:
            self._legs, self._step, self._batches_done = [self._first_leg], 0, 0
        elif self._restart is None and last and last.evaluates and last.epoch == self.epoch:
            self._step, self._batches_done = last.step, last.batches_done
        self._last_loop = _Loop(self.epoch, self._step, self._batches_done, evaluates)

    def _evaluates(self) -> bool:
        return not torch.is_grad_enabled() or self._is_held_out()

    def _is_held_out(self) -> bool:
        return all(dataset.path.name == VALIDATION for dataset in self._source.datasets)

    def _keep_place(self) -> None:
        """Whoever saves or sets the loader's place counts on the next loop to go on from there."""
        self._last_loop = None

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON values, the same on every rank."""
        if not self._is_held_out():
            self._keep_place()
        leg = self._legs[-1]
        epoch, rows = leg.place_of(self._step)
        order: dict[str, Any] = {"seed": leg.seed, "shuffle": leg.shuffle} | self._split()
        place = Place(epoch=epoch, rows=rows, batches=self._batches_done, **order)
        exclusions = save_exclusions(self._source.datasets, self._absent_exclusions)
        return write_state(place, self._legs, exclusions)

    def load_state_dict(self, state: Mapping[str, Any], allow_changes: bool = False) -> None:
        """Takes over the saved order and place. Ranks, batch size and workers may differ.

        With `allow_changes`, so may a mix's datasets, weights and length, and the seed. Each
        dataset then goes on where it was: it shows the rest of its rows before it repeats one.

        Documents that the saved run excluded are added to the datasets' own `exclude`.
        """
        saved = read_state(state)
        self._legs, self._step, self._batches_done = resume(
            saved,
            self._source,
            self._first_leg,
            self._split(),
            seed_given=self._seed_given,
            allow_changes=allow_changes,
        )
        self._absent_exclusions = restore_exclusions(saved.exclusions, self._source.datasets)
        self._current_run = None
        self._keep_place()

    def skip(self, steps: int) -> None:
        """Passes over that many steps, unread. Call it on every rank; inside a loop is fine."""
        if not self.step_ended:
            raise UsageError(
                "Some of this step's batches have been delivered, and its loss counts on the "
                "others. Skip when loader.step_ended is true."
            )
        self._step += _at_least(0, "steps", steps)
        self._keep_place()

    def documents_at(self, step: int) -> list[dict[str, Any]]:
        """All ranks' documents in a step, past or to come. No tokens are read.

        Each is a dict of `source_id` and `doc_id`, as in a batch, and of the record's own `id`,
        its `source` file and its `line`.
        """
        step = _at_least(0, "step", step)
        leg = next(leg for leg in reversed(self._legs) if leg.step <= step)
        return documents_of_step(self._source, leg, step)

    def balance_report(self, steps: int = 1000) -> dict[str, float]:
        """The slowest rank's attention cost over the mean rank's, with and without `balance`."""
        plain = balanced = total = 0.0
        leg = self._legs[-1]
        first = max(leg.step_at(self.epoch, 0), leg.step)
        for _, costs, _ in islice(self._steps(first), _at_least(1, "steps", steps)):
            plain += max(int(costs[own].sum()) for own in split_evenly(len(costs), self.world_size))
            balanced += max(int(costs[own].sum()) for own in split_by_cost(costs, self.world_size))
            total += int(costs.sum()) / self.world_size
        return {"unbalanced": plain / total, "balanced": balanced / total, "gain": plain / balanced}

    def _split(self) -> dict[str, Any]:
        """How a step is divided."""
        return {
            "world_size": self.world_size,
            "accumulation_steps": self.accumulation_steps,
            "rows_per_batch": self.rows_per_batch,
            "balance": self._balance,
        }

    def _start_at_epoch(self, epoch: int, unloaded: UnloadedState | None) -> None:
        """Only a loader that does not know its place yet takes the trainer's word for it."""
        if self._step or self._batches_done or self._evaluates():
            return
        self._step = self._legs[-1].step_at(epoch, 0)
        if unloaded is not None:
            exclusions = read_state(unloaded.state).exclusions
            self._absent_exclusions = restore_exclusions(exclusions, self._source.datasets)
            if unloaded.is_current:
                with suppress(PackprepError):  # Between epochs, a run is free to take other data.
                    self.load_state_dict(unloaded.state)

    def _count_batch(self) -> int:
        ended, self._batches_done = divmod(self._batches_done + 1, self.accumulation_steps)
        self._step += ended
        return self._step

    def _steps(self, first_step: int) -> Iterator[tuple[np.ndarray, np.ndarray, Step]]:
        """To the epoch's end: the ids and attention costs of each step's rows, and their totals."""
        source, leg = self._source, self._legs[-1]
        (epoch, start), size = leg.place_of(first_step), leg.step_rows
        stop = min(start + leg.steps_after(start) * size, len(source))
        first = start
        while first < stop:
            ids = np.empty(min(self._steps_to_plan(size) * size, stop - first), np.int64)
            for number, own, rows in leg.row_ids(source.datasets, epoch, first, first + len(ids)):
                ids[own] = rows + source.first_ids[number]
            counts = source.row_counts(ids)
            samples = source.row_samples(ids) if self._average == "sample" else np.zeros_like(ids)
            costs, starts = counts["squared_lengths"], np.arange(0, len(ids), size)
            totals = (
                np.add.reduceat(values, starts, dtype=np.int64).tolist()
                for values in (counts["targets"], counts["segments"], samples)
            )
            for at, targets, segments, counted in zip(starts.tolist(), *totals, strict=True):
                step = Step(targets, segments, self.world_size, self._average, counted)
                yield ids[at : at + size], costs[at : at + size], step
            first += len(ids)

    def _steps_to_plan(self, step_rows: int) -> int:
        """One at first, then more. Planning may read the rows' shards, and no step should wait."""
        steps = max(min(self._steps_planned, _ROWS_PLANNED_AT_ONCE // step_rows), 1)
        self._steps_planned += steps
        return steps

    def _rows_to_fetch(self, first_step: int) -> Iterator[RowsToFetch]:
        size = self.rows_per_batch
        share = size * self.accumulation_steps
        for ids, costs, step in self._steps(first_step):
            self._source.prefetch(ids)
            if self._balance:
                own = ids[split_by_cost(costs, self.world_size)[self.rank]].tolist()
            elif len(ids) < share * self.world_size:
                own = ids[split_evenly(len(ids), self.world_size)[self.rank]].tolist()
            else:  # What `split_evenly` gives, sooner.
                own = ids[self.rank * share : (self.rank + 1) * share].tolist()
            for at in range(0, share, size):
                yield own[at : at + size], step


def _at_least(least: int, name: str, value: int) -> int:
    if operator.index(value) < least:
        raise UsageError(f"{name} is {value}. Give {least} or more.")
    return operator.index(value)
