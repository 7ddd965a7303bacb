"""`PackedLoader`: one rank's batches, in an order that any later run can resume exactly.

The loader holds only the run's orders and its place in the run. From those, `RowSteps` or
`SampleSteps` makes the batches.
"""

import operator
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import distributed
from torch.utils.data import BatchSampler, DataLoader

from packprep.errors import PackprepError, UsageError
from packprep.formats.columns import SHARED_PREFIXES
from packprep.formats.manifest import VALIDATION
from packprep.loader.dataset import PackedDataset, source_of
from packprep.loader.documents import DocumentSource, SequenceReader, documents_of, step_layout
from packprep.loader.fetch import RowSteps, Workers
from packprep.loader.frameworks import leading_frameworks
from packprep.loader.lightning import LightningSampler, check_steps, find_fit_loop, withheld_state
from packprep.loader.rows import RowSource
from packprep.loader.sample_steps import SampleSteps, StepPacker
from packprep.loader.state import (
    check_same_exclusions,
    restore_exclusions,
    resume_run,
    save_exclusions,
)
from packprep.loader.steps import StepPlanner, find_ranks, list_documents
from packprep.ordering.order import RowOrder, first_step_of, initial_progress
from packprep.ordering.saved import (
    Exclusions,
    Place,
    SamplePacking,
    StepSplit,
    read_state,
    write_state,
)
from packprep.ordering.step_sizes import StepSizes
from packprep.parallel.parts import has_process_group


class _Default(int):
    """A number that nobody chose. A saved state may replace such a seed without a warning."""


_DEFAULT_SEED = _Default(0)
_DEFAULT_ROWS = _Default(4)


class _EvaluationStart(NamedTuple):
    """Where an evaluation began. If it stops early, the next loop begins there again."""

    epoch: int
    place: Place


# Lightning's Fabric takes only a DataLoader, so this is one in name. It uses none of its work.
class PackedLoader(DataLoader[Any]):
    """Yields one rank's batches of a dataset or a mix. A `for` finishes the current epoch.

    Only a step's total of rows or samples decides what it holds; ranks and workers divide that.

    Args:
        rows_per_batch, accumulation_steps: A step is this many rows times batches on each rank.
        samples_per_step, max_tokens: In place of those two: a step is this many documents over all
            ranks, packed into the fewest batches of at most `max_tokens`, by default `seq_len`.
            Their number varies, so step the optimizer when `step_ended` is true. A pair or a group
            stays in one batch, and a split document's pieces stay in one step.
            `max_tokens` alone stands for `rows_per_batch`: a batch has as many rows as fit into it
            in each phase of a mix, so a step keeps its tokens when the rows get longer.
        seed, shuffle: Each epoch has a new order, which follows from the seed.
        rank, world_size: By default torch.distributed's. Give the data-parallel ones.
        restart: Where a `for` begins if the last one stopped early. By default, training goes
            on from there, and an evaluation begins again: a loop without gradients, or over a
            build's `validation` folder. True always begins at the first batch, and False never.
        average: What a step's loss is the mean of: every "token", or every "sample", which is a
            segment that has a target. The second sets `batch.loss_weights`.
        drop_last: Drop an incomplete last step, instead of padding it.
        balance: Divide each step's rows so that the ranks' attention costs about the same.
            Samples are always divided by their cost.
        static_shapes: Pad every batch to one shape in each phase of a mix, for torch.compile.
            Shared prefixes then pad the keys to as much as 16 times the tokens.
        num_workers, prefetch_factor, pin_memory: As in torch's DataLoader.
        context_parallel: A size or a DeviceMesh. Each group of ranks then counts as one rank, and
            its members get a `PackedPart` each of the same batches.
        layout: How those parts are cut: contiguous, ring or zigzag.
    """

    # Frameworks read these of any DataLoader. To them, a batch is one sequence.
    batch_size = 1
    multiprocessing_context = None
    persistent_workers = False

    def __init__(
        self,
        dataset: PackedDataset,
        rows_per_batch: int = _DEFAULT_ROWS,
        *,
        samples_per_step: int | None = None,
        max_tokens: int | None = None,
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
            self._copy_for_lightning(_from_lightning)
            return
        self.dataset = dataset
        self._source = source = source_of(dataset, "PackedLoader")
        self.rank, self.world_size, self._context_group = find_ranks(
            rank, world_size, context_parallel, layout, source.layout.align
        )
        self._assumed_single_rank = world_size is None and not has_process_group()
        batch_rows = [_at_least(1, "rows_per_batch", rows_per_batch)]
        if max_tokens is not None and samples_per_step is None:
            batch_rows = _rows_that_fit(source, max_tokens, rows_per_batch)
        self.accumulation_steps = _at_least(1, "accumulation_steps", accumulation_steps)
        self.num_workers = _at_least(0, "num_workers", num_workers)
        self.pin_memory = pin_memory
        if average not in ("token", "sample"):
            raise UsageError(f'average is {average!r}. Give "token" or "sample".')
        workers = Workers(
            count=self.num_workers,
            prefetch_factor=_at_least(1, "prefetch_factor", prefetch_factor),
            pin_memory=pin_memory,
        )
        self._split = StepSplit(
            world_size=self.world_size,
            accumulation_steps=self.accumulation_steps,
            rows_per_batch=batch_rows[0],
            balance=bool(balance) or samples_per_step is not None,
        )

        # These are what the order counts, and what makes batches of a step's share of those.
        self._ordered: RowSource | DocumentSource
        self._steps: RowSteps | SampleSteps
        self._packing: SamplePacking | None = None
        if samples_per_step is None:
            step_batches = self.world_size * self.accumulation_steps
            sizes, unit = [rows * step_batches for rows in batch_rows], "rows"
            planner = StepPlanner(source, self._split, self.rank, average)
            self._ordered, self._steps = source, RowSteps(source, planner, static_shapes, workers)
        else:
            if not isinstance(rows_per_batch, _Default) or accumulation_steps != 1:
                raise UsageError(
                    "samples_per_step is the whole step, and max_tokens decides its batches. Leave "
                    "out rows_per_batch and accumulation_steps, and step when loader.step_ended."
                )
            sizes, unit = [_at_least(1, "samples_per_step", samples_per_step)], "samples"
            self._set_up_samples(sizes[0], max_tokens, average, static_shapes, workers)
        ordered = self._ordered
        self._sizes = StepSizes(ordered.schedule, sizes)
        if drop_last and len(ordered) < max(sizes):
            raise UsageError(
                f"A step takes {max(sizes):,} {unit} and the dataset has {len(ordered):,}, so an "
                f"epoch would be empty. Take fewer {unit} a step, or turn drop_last off."
            )

        self._seed_was_given = not isinstance(seed, _Default)
        seed = int(operator.index(seed))
        self._first_order = RowOrder(
            rows_per_step=self._sizes.size_at(0),
            drop_last=bool(drop_last),
            seed=seed,
            shuffle=bool(shuffle),
            schedule=ordered.schedule,
            progress=initial_progress(ordered.schedule, ordered.datasets, seed),
        )
        self._first_orders = [self._first_order, *self._sizes.later_orders(self._first_order, 0)]
        # Every order that the run has had, and then those that its later phases will bring.
        self._orders = self._first_orders
        self._place: Place = (0, 0)
        # The excluded documents of datasets that have left the mix, in case they return.
        self._absent_exclusions: Exclusions = []
        self._restart = restart
        self._evaluation_start: _EvaluationStart | None = None
        self._active_loop: object = None

    def _set_up_samples(
        self,
        samples_per_step: int,
        max_tokens: int | None,
        average: str,
        static_shapes: bool,
        workers: Workers,
    ) -> None:
        source = self._source
        budget = source.layout.seq_len if max_tokens is None else max_tokens
        budget = _at_least(1, "max_tokens", budget)
        self._ordered = documents = documents_of(source)
        # A batch with shared prefixes cannot be cut into parts.
        may_share = self._context_group is None
        layout = step_layout(source, documents, samples_per_step, budget, may_share)
        packer = StepPacker(
            source=source,
            reader=SequenceReader(source),
            layout=layout,
            rank=self.rank,
            world_size=self.world_size,
            average=average,
            static_shapes=static_shapes,
        )
        self._steps = SampleSteps(documents, packer, workers)
        self._packing = SamplePacking(
            samples_per_step=samples_per_step,
            max_tokens=budget,
            shared_prefixes=SHARED_PREFIXES in layout.features,
        )

    def _order_at(self, step: int) -> RowOrder:
        return next(order for order in reversed(self._orders) if order.start_step <= step)

    @property
    def rows_per_batch(self) -> int:
        """The rows of the next batch, in steps of rows."""
        return self._current_split().rows_per_batch

    def _current_split(self) -> StepSplit:
        if self._packing:
            return self._split
        return self._split.resized(self._order_at(self.step).rows_per_step)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        epoch, _ = self._order_at(self.step).locate_step(self.step)
        return epoch

    @property
    def step(self) -> int:
        """The step of the next batch, from 0 and over the whole run. Skipped steps count."""
        return self._place[0]

    @property
    def step_ended(self) -> bool:
        """Whether the batch just delivered was its step's last, so that the optimizer may step."""
        return self._place[1] == 0

    @property
    def steps_per_epoch(self) -> int:
        """Optimizer steps in a whole epoch: the current one, if phases change their size."""
        orders, epoch = self._first_orders, self.epoch
        return first_step_of(orders, epoch + 1) - first_step_of(orders, epoch)

    def __len__(self) -> int:
        """Batches in a whole epoch; the same on every rank."""
        if self._packing:
            raise TypeError(
                "Under samples_per_step the number of batches varies from epoch to epoch, so the "
                "loader has no length. A schedule takes loader.steps_per_epoch."
            )
        return self.steps_per_epoch * self.accumulation_steps

    def __bool__(self) -> bool:
        """An epoch is never empty. Without this, `if loader:` would ask for the length."""
        return True

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """Each item is a PackedBatch, or with `context_parallel` a PackedPart."""
        return self._finish_epoch(is_evaluation=True) if self._is_evaluating() else self._train()

    def _train(self) -> Iterator[Any]:
        step_batches = None if self._packing else self.accumulation_steps
        with leading_frameworks(step_batches) as announce:
            for batch in self._finish_epoch(is_evaluation=False):
                announce(self.step_ended)
                yield batch

    def _finish_epoch(self, is_evaluation: bool) -> Iterator[Any]:
        self._begin_loop(is_evaluation)
        self._active_loop = this_loop = object()
        epoch = self.epoch
        while self.epoch == epoch:
            step, batches_done = self._place
            later_starts = (order.start_step for order in self._orders if order.start_step > step)
            next_change = next(later_starts, None)
            for batch, ends_step in self._steps.fetch_batches(self._order_at(step), *self._place):
                if self._active_loop is not this_loop:
                    raise UsageError(
                        "The loader was restored or iterated anew during this loop, which would "
                        "now repeat rows. Start a new loop."
                    )
                # A batch counts when it is delivered, so a state never includes one read ahead.
                step, batches_done = (step + 1, 0) if ends_step else (step, batches_done + 1)
                self._place = (step, batches_done)
                yield batch if self._context_group is None else self._context_group.take_part(batch)
                if (self.step != step or step == next_change) and self._active_loop is this_loop:
                    break  # Steps were skipped or change their size, so the plans are out of date.
            else:
                return

    def _begin_loop(self, is_evaluation: bool) -> None:
        if self._assumed_single_rank and has_process_group() and distributed.get_world_size() > 1:
            raise UsageError(
                "This loader was made before torch.distributed.init_process_group, so every "
                "process would train on the same rows. Make it afterwards."
            )
        last_evaluation = self._evaluation_start
        if self._restart:
            self._orders = self._first_orders
            self._place = (0, 0)
        elif self._restart is None and last_evaluation and last_evaluation.epoch == self.epoch:
            self._place = last_evaluation.place
        start = _EvaluationStart(self.epoch, self._place)
        self._evaluation_start = start if is_evaluation else None

    def _is_evaluating(self) -> bool:
        return not torch.is_grad_enabled() or self._is_validation_set()

    def _is_validation_set(self) -> bool:
        return all(dataset.path.name == VALIDATION for dataset in self._source.datasets)

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON values, the same on every rank."""
        if not self._is_validation_set():
            # Whoever saves the loader's place counts on the next loop to go on from there.
            self._evaluation_start = None
        exclusions = save_exclusions(self._source.datasets, self._absent_exclusions)
        history = [order for order in self._orders if order.start_step <= self.step]
        return write_state(history, self._place, self._current_split(), self._packing, exclusions)

    def load_state_dict(self, state: Mapping[str, Any], allow_changes: bool = False) -> None:
        """Takes over the saved order and place. Between steps, ranks and batch sizes may differ.

        With `allow_changes`, so may a mix's datasets, weights and length, and the seed. Each
        dataset then goes on where it was: it shows the rest of its rows before it repeats one.

        Documents that the saved run excluded are added to the datasets' `exclude`.
        """
        saved = read_state(state)
        history, place = resume_run(
            saved,
            self._ordered,
            self._first_order,
            self._sizes,
            self._split,
            self._packing,
            seed_was_given=self._seed_was_given,
            allow_changes=allow_changes,
        )
        if self._packing and saved.batches:
            check_same_exclusions(saved.exclusions, self._source.datasets)
        self._place = place
        self._orders = [*history, *self._sizes.later_orders(history[-1], self.step)]
        self._absent_exclusions = restore_exclusions(saved.exclusions, self._source.datasets)
        self._active_loop = None
        self._evaluation_start = None

    def skip(self, steps: int) -> None:
        """Passes over that many steps, unread. Call it on every rank; inside a loop is fine."""
        if not self.step_ended:
            raise UsageError(
                "Some of this step's batches have been delivered, and its loss counts on the "
                "others. Skip when loader.step_ended is true."
            )
        self._place = (self.step + _at_least(0, "steps", steps), 0)
        self._evaluation_start = None

    def documents_at(self, step: int) -> list[dict[str, Any]]:
        """All ranks' documents in a step, past or to come. Excluded ones are left out.

        Each is a dict of `source_id` and `doc_id`, as in a batch, and of the record's `id` in the
        input, its `source` file and its `line`. A mix with names adds `source_name`. No tokens are
        read.
        """
        step = _at_least(0, "step", step)
        return list_documents(self._ordered, self._order_at(step), step)

    def balance_report(self, steps: int = 1000) -> dict[str, float]:
        """The slowest rank's attention cost over the mean rank's, with and without `balance`."""
        order = self._order_at(self.step)
        first_step = max(order.step_at(self.epoch, 0), order.start_step)
        return self._steps.report_balance(order, first_step, _at_least(1, "steps", steps))

    # The rest of this class serves accelerate and Lightning, which it does not import.

    # This keeps `prepare` from dividing the rows among the ranks once more.
    _is_accelerate_prepared = True

    @property
    def batch_sampler(self) -> BatchSampler:  # type: ignore[override]
        """Lightning's DeepSpeed strategy reads the batch size here."""
        return BatchSampler(self.sampler, 1, drop_last=False)

    @property
    def sampler(self) -> LightningSampler:  # type: ignore[override]
        """Tells Lightning that the rows are divided among the ranks, and learns its epoch."""
        return LightningSampler(self)

    def _copy_for_lightning(self, arguments: dict[str, Any]) -> None:
        """To predict, Lightning calls the class again, with a DataLoader's arguments."""
        sampler = getattr(arguments.get("batch_sampler"), "sampler", None)
        if not isinstance(sampler, LightningSampler):
            raise TypeError(f"{type(self).__name__}() takes no argument {min(arguments)!r}")
        self.__dict__.update(sampler.loader.__dict__)

    def _start_at_epoch(self, epoch: int) -> None:
        """Only a loader that does not know its place yet takes Lightning's word for it."""
        if self._is_evaluating():
            return
        fit_loop = find_fit_loop()
        if fit_loop is not None:
            check_steps(fit_loop.trainer, None if self._packing else self.accumulation_steps)
        if self._place != (0, 0):
            return
        self._place = (first_step_of(self._orders, epoch), 0)
        state = withheld_state(fit_loop, self)
        if state is None:
            return
        exclusions = read_state(state).exclusions
        self._absent_exclusions = restore_exclusions(exclusions, self._source.datasets)
        # Otherwise the run has gone on since the checkpoint, and has made a new loader.
        if getattr(fit_loop, "is_resuming", False):
            with suppress(PackprepError):  # Between epochs, a run is free to take other data.
                self.load_state_dict(state)


def _rows_that_fit(source: RowSource, max_tokens: int, rows_per_batch: int) -> list[int]:
    """Returns the rows of a batch in each phase."""
    if not isinstance(rows_per_batch, _Default):
        raise UsageError("max_tokens decides the rows of a batch. Leave out rows_per_batch.")
    seq_lens = source.phase_seq_lens
    budget = _at_least(max(seq_lens), "max_tokens", max_tokens)
    return [budget // seq_len for seq_len in seq_lens]


def _at_least(least: int, name: str, value: int) -> int:
    if operator.index(value) < least:
        raise UsageError(f"{name} is {value}. Give {least} or more.")
    return operator.index(value)
