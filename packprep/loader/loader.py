"""Batches for one rank, in an order that every rank works out alone and any run can resume."""

import operator
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from packprep.errors import PackprepError, UsageError
from packprep.loader.assemble import Step
from packprep.loader.dataset import PackedDataset, source_of
from packprep.loader.fetch import Fetcher, RowsToFetch
from packprep.loader.order import split_by_cost, split_evenly
from packprep.loader.ranks import find_ranks, require_no_new_ranks
from packprep.parallel.groups import has_process_group

_STATE_VERSION = 1
_ROWS_PLANNED_AT_ONCE = 4096


class PackedLoader:
    """Yields one rank's batches of a dataset or a mix. A `for` finishes the current epoch.

    Only a step's total of rows decides which rows it holds; ranks and workers merely divide them.

    Args:
        rows_per_batch, accumulation_steps: A step is this many rows times batches on each rank.
        seed, shuffle: Each epoch has a new order, which follows from the seed.
        rank, world_size: By default torch.distributed's. Give the data-parallel ones.
        drop_last: Drop an incomplete last step, instead of padding it.
        balance: Divide each step's rows so that the ranks' attention costs about the same.
        static_shapes: Pad every batch to one shape, for torch.compile.
        num_workers, prefetch_factor, pin_memory: As in torch's DataLoader.
        context_parallel: A size or a DeviceMesh. Each group of ranks then counts as one rank, and
            its members get a `PackedPart` each of the same batches.
        layout: How those parts are cut: contiguous, ring or zigzag.
    """

    def __init__(
        self,
        dataset: PackedDataset,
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
        self.dataset = dataset
        self._source = source = source_of(dataset, "PackedLoader")
        self.rank, self.world_size, context = find_ranks(
            rank, world_size, context_parallel, layout, source.layout.align
        )
        self._context = context
        self._assumed_alone = world_size is None and not has_process_group()
        self.rows_per_batch = _at_least(1, "rows_per_batch", rows_per_batch)
        self.accumulation_steps = _at_least(1, "accumulation_steps", accumulation_steps)
        self._seed = operator.index(seed)
        self._shuffle, self._balance = bool(shuffle), bool(balance)
        self._step_rows = self.world_size * self.accumulation_steps * self.rows_per_batch
        self._least_step_rows = self._step_rows if drop_last else 1
        if len(dataset) < self._least_step_rows:
            raise UsageError(
                f"A step takes {self._step_rows:,} rows and the dataset has {len(dataset):,}, so "
                "an epoch would be empty. Take fewer rows a step, or turn drop_last off."
            )
        self._fetcher = Fetcher(
            source=source,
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
        wanted = islice(self._rows_to_fetch(self._epoch, self._rows_done), self._batches_done, None)
        for batch in self._fetcher.batches(wanted, self.rows_per_batch):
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
            "version": _STATE_VERSION,
            "dataset": self._source.fingerprint,
            "seed": self._seed,
            "shuffle": self._shuffle,
            "epoch": self._epoch,
            "rows": self._rows_done,
            "batches": self._batches_done,
            **self._split(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes over the saved order and place. Ranks, batch size and workers may differ."""
        version = state.get("version") if isinstance(state, Mapping) else None
        if isinstance(version, int) and version > _STATE_VERSION:
            raise PackprepError(
                f"This loader state has version {version}, which is newer than this packprep reads "
                f"({_STATE_VERSION}). Upgrade packprep."
            )
        if version != _STATE_VERSION or not self.state_dict().keys() <= state.keys():
            raise PackprepError("This is not a state that PackedLoader.state_dict() gave.")
        if state["dataset"] != self._source.fingerprint:
            raise PackprepError(
                "This state was saved for another dataset or mix, so resuming would skip and "
                "repeat rows. Use the same data and weights, or start without the state."
            )
        changed = [
            f"{name}={state[name]}" for name, own in self._split().items() if state[name] != own
        ]
        if state["batches"] and changed:
            raise PackprepError(
                "This state was saved between a step's accumulated batches, so it needs "
                f"{', '.join(changed)} again. Save after the optimizer steps to be free to change "
                "how a step is divided."
            )
        epoch, rows, batches = (int(state[name]) for name in ("epoch", "rows", "batches"))
        if epoch < 0 or not (
            0 <= rows < len(self._source) and 0 <= batches < self.accumulation_steps
        ):
            raise PackprepError("This state is damaged: its place lies outside the dataset.")
        self._seed, self._shuffle = int(state["seed"]), bool(state["shuffle"])
        self._epoch, self._rows_done, self._batches_done = epoch, rows, batches
        self._current_run = None
        self._end_epoch_if_spent()

    def balance_report(self, steps: int = 1000) -> dict[str, float]:
        """The slowest rank's attention cost over the mean rank's, with and without `balance`."""
        plain = balanced = total = 0.0
        for _, costs, _ in islice(self._steps(self._epoch, 0), _at_least(1, "steps", steps)):
            plain += max(int(costs[own].sum()) for own in split_evenly(len(costs), self.world_size))
            balanced += max(int(costs[own].sum()) for own in split_by_cost(costs, self.world_size))
            total += int(costs.sum()) / self.world_size
        return {"unbalanced": plain / total, "balanced": balanced / total, "gain": plain / balanced}

    def _split(self) -> dict[str, int]:
        """How a step is divided."""
        return {
            "world_size": self.world_size,
            "accumulation_steps": self.accumulation_steps,
            "rows_per_batch": self.rows_per_batch,
            "balance": self._balance,
        }

    def _steps_after(self, rows: int) -> int:
        return (len(self._source) - rows - self._least_step_rows) // self._step_rows + 1

    def _count_batch(self) -> None:
        self._batches_done += 1
        if self._batches_done == self.accumulation_steps:
            self._rows_done, self._batches_done = self._rows_done + self._step_rows, 0
            self._end_epoch_if_spent()

    def _end_epoch_if_spent(self) -> None:
        if self._steps_after(self._rows_done) <= 0:
            self._epoch, self._rows_done, self._batches_done = self._epoch + 1, 0, 0

    def _steps(self, epoch: int, start: int) -> Iterator[tuple[np.ndarray, np.ndarray, Step]]:
        """The ids and attention costs of each step's rows over all ranks, and their totals."""
        size, step = len(self._source), self._step_rows
        key = (self._seed,) if self._shuffle else None
        stop = min(start + self._steps_after(start) * step, size)
        block = max(_ROWS_PLANNED_AT_ONCE // step, 1) * step
        for first in range(start, stop, block):
            positions = np.arange(first, min(first + block, stop)) + epoch * size
            ids = self._source.row_ids(positions, key)
            counts = self._source.row_counts(ids)
            costs, starts = counts["squared_lengths"], np.arange(0, len(ids), step)
            totals = (
                np.add.reduceat(counts[name], starts, dtype=np.int64).tolist()
                for name in ("targets", "segments")
            )
            for at, targets, segments in zip(starts.tolist(), *totals, strict=True):
                own = slice(at, at + step)
                yield ids[own], costs[own], Step(targets, segments, self.world_size)

    def _rows_to_fetch(self, epoch: int, start: int) -> Iterator[RowsToFetch]:
        size = self.rows_per_batch
        share = size * self.accumulation_steps
        for ids, costs, step in self._steps(epoch, start):
            self._source.prefetch(ids)
            if self._balance:
                own = ids[split_by_cost(costs, self.world_size)[self.rank]].tolist()
            elif len(ids) < self._step_rows:
                own = ids[split_evenly(len(ids), self.world_size)[self.rank]].tolist()
            else:  # What `split_evenly` gives, sooner.
                own = ids[self.rank * share : (self.rank + 1) * share].tolist()
            for at in range(0, share, size):
                yield own[at : at + size], step


def _at_least(least: int, name: str, value: int) -> int:
    if operator.index(value) < least:
        raise UsageError(f"{name} is {value}. Give {least} or more.")
    return operator.index(value)
