"""Chooses rows: which rank this process is, and which of each step's rows it gets in which batch.

The run's order says which rows a step holds, whatever the ranks. Every rank works out the whole
step alone, adds up its totals from the stored counts, and takes its share:

    step      r0 r1 r2 r3 r4 r5 r6 r7          2 ranks, 2 accumulated batches, 2 rows a batch
    rank 0    [r0 r1] [r2 r3]
    rank 1                    [r4 r5] [r6 r7]

No tokens are read here.
"""

import heapq
import math
import operator
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, islice, pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
from torch import distributed

from packprep.errors import UsageError
from packprep.formats.documents import read_documents, read_footer
from packprep.loader.assemble import StepTotals
from packprep.loader.batch import PackedBatch, PackedPart
from packprep.loader.documents import DocumentSource, StoredDocuments
from packprep.loader.rows import RowLayout, RowSource, StoredRows
from packprep.ordering.order import RowOrder
from packprep.ordering.saved import StepSplit
from packprep.ordering.shuffle import group_indexes
from packprep.parallel.parts import alignment_error, check_rank, has_process_group, segment_multiple

_ROWS_PLANNED_AT_ONCE = 4096
# Each dataset costs a plan about as much as a step does. So a mix's plan has a step for each of its
# datasets, up to this many rows.
_MAX_PLANNED_ROWS = 2**18
# Ranks along these dimensions of a DeviceMesh work on the same rows.
_SAME_ROWS_DIMENSIONS = ("cp", "tp", "pp")

# The ids of a batch's rows, the totals of its step, and the layout of that step's phase.
BatchPlan = tuple[list[int], StepTotals, RowLayout]


class StepPlanner:
    """Plans one rank's batches, from a given one to the end of its epoch."""

    def __init__(self, source: RowSource, split: StepSplit, rank: int, average: str) -> None:
        self._source = source
        self.split = split
        self._rank = rank
        self._average = average
        self._has_planned = False

    def plan_batches(self, order: RowOrder, step: int, batches_done: int) -> Iterator[BatchPlan]:
        """Starts after so many batches of that step. A batch may have no rows."""
        return islice(self._plan_whole_steps(order, step), batches_done, None)

    def _plan_whole_steps(self, order: RowOrder, first_step: int) -> Iterator[BatchPlan]:
        split, rank = self.split.resized(order.rows_per_step), self._rank
        batch_rows = split.rows_per_batch
        rank_rows = batch_rows * split.accumulation_steps
        position = order.position_of_step(first_step)
        for row_ids, costs, totals in self._find_steps(order, first_step):
            layout = self._source.layout_between(position, position + len(row_ids))
            position += len(row_ids)
            self._source.prefetch(row_ids)
            if split.balance:
                share = row_ids[split_by_cost(costs, split.world_size)[rank]].tolist()
            elif len(row_ids) < order.rows_per_step:
                share = row_ids[split_evenly(len(row_ids), split.world_size)[rank]].tolist()
            else:  # For a whole step, this slice is what `split_evenly` gives, and is quicker.
                share = row_ids[rank * rank_rows : (rank + 1) * rank_rows].tolist()
            for start in range(0, rank_rows, batch_rows):
                yield share[start : start + batch_rows], totals, layout

    def _find_steps(
        self, order: RowOrder, first_step: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray, StepTotals]]:
        """Yields each step's row ids, those rows' attention costs, and the step's totals."""
        source, step_rows = self._source, order.rows_per_step
        epoch, start = order.locate_step(first_step)
        epoch_end = min(start + order.steps_left(start) * step_rows, len(source))
        plan_sizes = self._plan_sizes(step_rows)
        while start < epoch_end:
            stop = min(start + next(plan_sizes) * step_rows, epoch_end)
            numbers, rows = order.find_rows(source.datasets, epoch, start, stop)
            row_ids = np.take(source.first_ids, numbers) + rows
            counts = source.row_counts(row_ids)
            costs = counts["squared_lengths"]
            step_starts = np.arange(0, len(row_ids), step_rows)
            all_totals = self._add_up_steps(row_ids, counts, step_starts)
            for first, totals in zip(step_starts.tolist(), all_totals, strict=True):
                yield row_ids[first : first + step_rows], costs[first : first + step_rows], totals
            start = stop

    def _plan_sizes(self, step_rows: int) -> Iterator[int]:
        """Yields the steps of each plan. Plans grow, since a loop may stop after a few steps."""
        mix_rows = min(len(self._source.datasets) * step_rows, _MAX_PLANNED_ROWS)
        usual_steps = max(_ROWS_PLANNED_AT_ONCE // step_rows, 1)
        most_steps = max(mix_rows // step_rows, usual_steps)
        # Planning may read shards, and a run's first step should wait only for its own.
        steps = usual_steps if self._has_planned else 1
        self._has_planned = True
        while True:
            yield steps
            steps = min(16 * steps, most_steps)

    def _add_up_steps(
        self, row_ids: np.ndarray, counts: np.ndarray, step_starts: np.ndarray
    ) -> Iterator[StepTotals]:
        by_sample = self._average == "sample"
        row_samples = self._source.row_samples(row_ids) if by_sample else np.zeros_like(row_ids)
        sums = [
            np.add.reduceat(row_values, step_starts, dtype=np.int64).tolist()
            for row_values in (counts["targets"], counts["segments"], row_samples)
        ]
        for targets, segments, samples in zip(*sums, strict=True):
            yield StepTotals(targets, segments, self.split.world_size, self._average, samples)

    def report_balance(self, order: RowOrder, first_step: int, steps: int) -> dict[str, float]:
        """Returns the figures of `PackedLoader.balance_report`, over that many steps."""
        ranks = self.split.world_size
        plain = balanced = mean = 0.0
        for _, costs, _ in islice(self._find_steps(order, first_step), steps):
            plain += max(int(costs[share].sum()) for share in split_evenly(len(costs), ranks))
            balanced += max(int(costs[share].sum()) for share in split_by_cost(costs, ranks))
            mean += int(costs.sum()) / ranks
        return {"unbalanced": plain / mean, "balanced": balanced / mean, "gain": plain / balanced}


def split_evenly(rows: int, ranks: int) -> list[range]:
    """Returns each rank's indexes among a step's rows: consecutive, and about equal in number."""
    fewest, rest = divmod(rows, ranks)
    sizes = [fewest + 1] * rest + [fewest] * (ranks - rest)
    return list(starmap(range, pairwise(accumulate(sizes, initial=0))))


def split_by_cost(costs: np.ndarray, ranks: int) -> list[list[int]]:
    """As `split_evenly`, but the costliest row left goes to the least loaded rank with room."""
    room = list(map(len, split_evenly(len(costs), ranks)))
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks) if room[rank]]
    order = np.argsort(-costs, kind="stable")
    for index, cost in zip(order.tolist(), costs[order].tolist(), strict=True):
        load, rank = loads[0]
        shares[rank].append(index)
        if len(shares[rank]) < room[rank]:
            heapq.heapreplace(loads, (load + cost, rank))
        else:
            heapq.heappop(loads)
    return shares


def list_documents(
    source: RowSource | DocumentSource, order: RowOrder, step: int
) -> list[dict[str, Any]]:
    """Names each document of a step once, in the order of the step's rows."""
    datasets: Sequence[StoredRows | StoredDocuments] = source.datasets
    if order.fingerprints != [dataset.fingerprint for dataset in datasets]:
        # The step lies before a change of the mix, so its datasets are found by their rows.
        by_fingerprint = {dataset.fingerprint: dataset for dataset in datasets}
        if not by_fingerprint.keys() >= set(order.fingerprints):
            raise UsageError(
                f"At step {step:,} the mix had a dataset that it no longer has, so that step's "
                "documents cannot be named. Keep the dataset in the mix, with a weight of 0."
            )
        datasets = [by_fingerprint[fingerprint] for fingerprint in order.fingerprints]

    epoch, start = order.locate_step(step)
    stop = min(start + order.rows_per_step, order.schedule.rows)
    numbers, rows = order.find_rows(datasets, epoch, start, stop)
    row_documents: dict[int, list[int]] = {}
    tables = {}
    for number, indexes in group_indexes(numbers):
        dataset = datasets[number]
        doc_ids = dataset.row_documents(rows[indexes])
        row_documents.update(zip(indexes.tolist(), doc_ids, strict=True))
        footer = read_footer(dataset.path, dataset.manifest)
        tables[number] = read_documents(dataset.path, chain(*doc_ids), footer)

    documents = {}
    for index, number in enumerate(numbers.tolist()):
        path = order.schedule.paths[number]
        origin: dict[str, Any] = {"source_id": path[0] if path else 0}
        if source.names:  # The dataset may have had another number at that step.
            part, *_ = source.schedule.paths[list(source.datasets).index(datasets[number])]
            origin["source_name"] = source.names[part]
        for doc_id in row_documents[index]:
            entry = tables[number][doc_id]
            names = {name: entry[name] for name in ("doc_id", "id", "source", "line")}
            documents[number, doc_id] = origin | names
    return list(documents.values())


# Which rank this process is


@dataclass(frozen=True)
class ContextGroup:
    """The context-parallel ranks that share this rank's batches, and its number among them."""

    rank: int
    size: int
    layout: str
    process_group: Any = None

    def take_part(self, batch: PackedBatch) -> PackedPart:
        """Returns this rank's part of the batch, which is pinned if the batch was."""
        part = replace(batch.shard(self.rank, self.size, self.layout), _group=self.process_group)
        return part.pin_memory() if batch.input_ids.is_pinned() else part


class Ranks(NamedTuple):
    """The data-parallel rank and world size, in which a context-parallel group counts as one."""

    rank: int
    world_size: int
    context_group: ContextGroup | None = None


def find_ranks(
    rank: int | None, world_size: int | None, context_parallel: Any, layout: str, align: int
) -> Ranks:
    """Reads the arguments of `PackedLoader` that have these names, for a dataset of `align`."""
    if context_parallel is None:
        if layout != "contiguous":
            raise UsageError(f"layout={layout!r} needs context_parallel: a size or a DeviceMesh.")
        return Ranks(*_find_global_rank(rank, world_size))

    if hasattr(context_parallel, "mesh_dim_names"):
        if rank is not None or world_size is not None:
            raise UsageError("A DeviceMesh already says where this rank is. Omit rank, world_size.")
        mesh = context_parallel
        rank, world_size = _find_data_rank(mesh)
        size = mesh.shape[mesh.mesh_dim_names.index("cp")]
        group = ContextGroup(mesh.get_local_rank("cp"), size, layout, mesh.get_group("cp"))
    else:
        rank, world_size = _find_global_rank(rank, world_size)
        size = operator.index(context_parallel)
        if size < 1 or world_size % size:
            raise UsageError(
                f"context_parallel is {size}. Give a divisor of the world size, {world_size}."
            )
        group = ContextGroup(rank % size, size, layout)
        rank, world_size = rank // size, world_size // size
    if align % segment_multiple(layout, group.size):
        raise alignment_error(layout, group.size, align)
    return Ranks(rank, world_size, group)


def _find_global_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size == 1:
        rank = 0
    if has_process_group():
        rank = distributed.get_rank() if rank is None else rank
        world_size = distributed.get_world_size() if world_size is None else world_size
    elif not rank and world_size is None and os.environ.get("WORLD_SIZE", "1") == "1":
        rank, world_size = 0, 1
    if rank is None or world_size is None:
        raise UsageError(
            "The rank is unknown, so every process would train on the same rows. Call "
            "torch.distributed.init_process_group first, or give both rank and world_size."
        )
    check_rank(rank, world_size)
    return operator.index(rank), operator.index(world_size)


def _find_data_rank(mesh: Any) -> tuple[int, int]:
    """Returns the rank and the size over all of the mesh's data-parallel dimensions."""
    names = mesh.mesh_dim_names or ()
    data_names = [name for name in names if name not in _SAME_ROWS_DIMENSIONS]
    if "cp" not in names or not all(name.startswith("dp") for name in data_names):
        raise UsageError(
            f"The mesh's dimensions are named {names}, so it is unclear which ranks share rows. "
            'Name one "cp", and the others "tp", "pp" or, for data parallelism, "dp...".'
        )
    if mesh.size() != distributed.get_world_size():
        raise UsageError(
            f"The mesh has {mesh.size()} of the {distributed.get_world_size()} ranks, so the "
            "others would train on the same rows. Pass the whole mesh, not a slice of it."
        )
    sizes = dict(zip(names, mesh.shape, strict=True))
    rank = 0
    for name in data_names:
        rank = rank * sizes[name] + mesh.get_local_rank(name)
    return rank, math.prod(sizes[name] for name in data_names)
