"""Batches for one rank, in an order that every rank works out alone and any run can resume."""

import operator
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from packprep.errors import PackprepError, UsageError
from packprep.loader.assemble import Step
from packprep.loader.fetch import Fetcher, Plan
from packprep.loader.order import deal, deal_by_cost
from packprep.loader.ranks import find_ranks, require_no_new_ranks
from packprep.loader.source import RowSource

STATE_VERSION = 1
_ROWS_PLANNED_AT_ONCE = 4096


class PackedLoader:
    """A step is `accumulation_steps` batches on each rank. A `for` finishes the current epoch.

    Only a step's total of rows decides which rows it holds; ranks and workers merely divide them.
    With `context_parallel`, a size or a DeviceMesh, each group of ranks counts as one rank here,
    and its members get parts of the same batches.
    """

    def __init__(
        self,
        dataset: RowSource,
        rows_per_batch: int = 4,
        *,
        seed: int = 0,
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
    ) -> None:
        if not isinstance(dataset, RowSource):
            raise UsageError("PackedLoader takes a PackedArrowDataset, or a mix of them.")
        self.dataset = dataset
        self.rank, self.world_size, context = find_ranks(
            rank, world_size, context_parallel, layout, dataset.layout.align
        )
        self._context = context
        self._assumed_alone = world_size is None and self.world_size == 1 and context is None
        self.rows_per_batch = _at_least(1, "rows_per_batch", rows_per_batch)
        self.accumulation_steps = _at_least(1, "accumulation_steps", accumulation_steps)
        self._seed, self._shuffle, self._balance = operator.index(seed), shuffle, balance
        self._step_rows = self.world_size * self.accumulation_steps * self.rows_per_batch
        self._least_step_rows = self._step_rows if drop_last else 1
        if len(dataset) < self._least_step_rows:
            raise UsageError(
                f"A step takes {self._step_rows:,} rows and the dataset has {len(dataset):,}, so "
                "an epoch would be empty. Take fewer rows a step, or turn drop_last off."
            )
        self._fetcher = Fetcher(
            dataset=dataset,
            static_rows=self.rows_per_batch if static_shapes else None,
            num_workers=_at_least(0, "num_workers", num_workers),
            prefetch_factor=_at_least(1, "prefetch_factor", prefetch_factor),
            pin_memory=pin_memory,
        )
        # Rows of the epoch's finished steps, and batches delivered of the step after them.
        self._epoch = self._rows_done = self._batches_done = 0
        self._current_run: object = None

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self._epoch

    @property
    def step_ended(self) -> bool:
        """Whether the batch just delivered was its step's last, so that the optimizer may step."""
        return self._batches_done == 0

    def __len__(self) -> int:
        """Batches in a whole epoch; the same on every rank."""
        return self._steps_after(0) * self.accumulation_steps

    def __iter__(self) -> Iterator[Any]:
        """Each is a PackedBatch, or with `context_parallel` a PackedPart."""
        if self._assumed_alone:
            require_no_new_ranks()
        self._current_run = run = object()
        plans = islice(self._plans(self._epoch, self._rows_done), self._batches_done, None)
        for batch in self._fetcher.batches(plans):
            if self._current_run is not run:
                raise UsageError(
                    "The loader was restored or iterated anew during this loop, which would now "
                    "repeat rows. Start a new loop."
                )
            self._count_batch()  # As it is delivered, not as it is prefetched.
            yield batch if self._context is None else self._context.part(batch)

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON values, the same on every rank."""
        return {
            "version": STATE_VERSION,
            "dataset": self.dataset.fingerprint,
            "seed": self._seed,
            "shuffle": self._shuffle,
            "epoch": self._epoch,
            "rows": self._rows_done,
            "batches": self._batches_done,
            "split": self._split(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes over the saved order and place. Ranks, batch size and workers may differ."""
        whole = isinstance(state, Mapping) and self.state_dict().keys() <= state.keys()
        if not whole or state["version"] != STATE_VERSION:
            raise PackprepError("This is not a state that this version of PackedLoader saves.")
        if state["dataset"] != self.dataset.fingerprint:
            raise PackprepError(
                "This state was saved for another dataset or mix, so resuming would skip and "
                "repeat rows. Use the same data and weights, or start without the state."
            )
        if state["batches"] and list(state["split"]) != self._split():
            raise PackprepError(
                "This state was saved between a step's accumulated batches, so it needs the same "
                f"[world_size, accumulation_steps, rows_per_batch, balance]: {state['split']}. "
                "Save after the optimizer steps to be free to change them."
            )
        epoch, rows, batches = (int(state[name]) for name in ("epoch", "rows", "batches"))
        if epoch < 0 or not (
            0 <= rows < len(self.dataset) and 0 <= batches < self.accumulation_steps
        ):
            raise PackprepError("This state is damaged: its place lies outside the dataset.")
        self._seed, self._shuffle = int(state["seed"]), bool(state["shuffle"])
        self._epoch, self._rows_done, self._batches_done = epoch, rows, batches
        self._current_run = None
        self._end_epoch_if_spent()

    def balance_report(self, steps: int = 1000) -> dict[str, float]:
        """The slowest rank's attention cost over the mean rank's, with and without `balance`."""
        plain = balanced = total = 0.0
        for _, counts in islice(self._steps(self._epoch, 0), steps):
            costs = counts["squared_lengths"]
            plain += max(int(costs[hand].sum()) for hand in deal(len(costs), self.world_size))
            balanced += max(int(costs[h].sum()) for h in deal_by_cost(costs, self.world_size))
            total += int(costs.sum()) / self.world_size
        return {"unbalanced": plain / total, "balanced": balanced / total, "gain": plain / balanced}

    def _split(self) -> list[int]:
        return [self.world_size, self.accumulation_steps, self.rows_per_batch, int(self._balance)]

    def _steps_after(self, rows: int) -> int:
        return (len(self.dataset) - rows - self._least_step_rows) // self._step_rows + 1

    def _count_batch(self) -> None:
        self._batches_done += 1
        if self._batches_done == self.accumulation_steps:
            self._rows_done, self._batches_done = self._rows_done + self._step_rows, 0
            self._end_epoch_if_spent()

    def _end_epoch_if_spent(self) -> None:
        if self._steps_after(self._rows_done) <= 0:
            self._epoch, self._rows_done, self._batches_done = self._epoch + 1, 0, 0

    def _steps(self, epoch: int, start: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The ids and counts of each step's rows, over all ranks."""
        size, step = len(self.dataset), self._step_rows
        key = (self._seed,) if self._shuffle else None
        stop = min(start + self._steps_after(start) * step, size)
        block = max(_ROWS_PLANNED_AT_ONCE // step, 1) * step
        for first in range(start, stop, block):
            positions = np.arange(first, min(first + block, stop)) + epoch * size
            ids = self.dataset.row_ids(positions, key)
            counts = self.dataset.row_counts(ids)
            for at in range(0, len(ids), step):
                yield ids[at : at + step], counts[at : at + step]

    def _plans(self, epoch: int, start: int) -> Iterator[Plan]:
        usual_hand = deal(self._step_rows, self.world_size)[self.rank]
        for ids, counts in self._steps(epoch, start):
            self.dataset.prefetch(ids)
            if self._balance:
                hand = deal_by_cost(counts["squared_lengths"], self.world_size)[self.rank]
            elif len(ids) < self._step_rows:
                hand = deal(len(ids), self.world_size)[self.rank]
            else:
                hand = usual_hand
            own, size = ids[hand].tolist(), self.rows_per_batch
            targets, segments = sum(counts["targets"].tolist()), sum(counts["segments"].tolist())
            step = Step(targets, segments, self.world_size)
            for number in range(self.accumulation_steps):
                yield Plan(own[number * size : (number + 1) * size], step)


def _at_least(least: int, name: str, value: int) -> int:
    if operator.index(value) < least:
        raise UsageError(f"{name} is {value}. Give {least} or more.")
    return operator.index(value)
