"""Steps of a fixed number of samples: the run's order chooses documents, and they are then packed.

Every rank packs the whole step alone, into a multiple of the world size, and takes its batches:

    step      d7 d2 d9 d4 d1 d5                2 ranks, which need 2 batches each
    rank 0    [d9]     [d2 d1]
    rank 1    [d7 d5]  [d4]

The index has the lengths, so a rank reads only its batches. Where prefixes are shared, the packing
depends on the tokens, so it reads the whole step.

`DocumentView` serves a trainer that chooses each step's samples with a sampler of its own.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
from torch.utils.data import Dataset

from packprep.formats.columns import SHARED_PREFIXES
from packprep.formats.segments import Segments
from packprep.loader.batch import PackedBatch
from packprep.loader.budget import Items, Placement, compute_costs, plan_batches
from packprep.loader.documents import DocumentSource, SequenceReader, documents_of, step_layout
from packprep.loader.fetch import FetchedRows, Workers, assembled
from packprep.loader.rows import RowLayout, RowSource
from packprep.loader.samples import Samples, total_step
from packprep.loader.steps import split_by_cost
from packprep.ordering.order import RowOrder, initial_progress

_DOCUMENTS_PLANNED_AT_ONCE = 4096
# Without workers, small steps are read several at once, since each read has a fixed cost.
_TOKENS_READ_AT_ONCE = 2**16


class StepPlan(NamedTuple):
    """A step's entries of the index, and how many of its batches have been delivered already."""

    sequences: np.ndarray
    batches_done: int


@dataclass(frozen=True, kw_only=True)
class StepPacker(Dataset[list[FetchedRows]]):
    """Turns a step into this rank's batches. It has no index, so it is small to send to workers."""

    source: RowSource
    reader: SequenceReader
    layout: RowLayout
    rank: int
    world_size: int
    average: str
    static_shapes: bool

    def __getitem__(self, plan: StepPlan) -> list[FetchedRows]:
        """The DataLoader calls this in a worker, with a plan in place of an index."""
        return [rows for rows, _ in self.fetch_steps([plan])]

    def fetch_steps(self, plans: list[StepPlan]) -> Iterator[tuple[FetchedRows, bool]]:
        """Yields the rows of each batch that is left, and whether that batch ends its step."""
        static_rows = 1 if self.static_shapes else None
        for plan, batches in zip(plans, self._read_steps(plans), strict=True):
            totals = total_step(plan.sequences["targets"], self.world_size, self.average)
            for rows in batches[plan.batches_done :]:
                pixels = self.source.make_pixels(rows)
                fetched = FetchedRows(rows, self.layout, static_rows, totals, pixels)
                yield fetched, rows is batches[-1]

    def _read_steps(self, plans: list[StepPlan]) -> Iterator[list[Segments]]:
        """Yields the rows of this rank's batches in each step."""
        steps = [plan.sequences for plan in plans]
        if SHARED_PREFIXES in self.layout.features:
            for samples in self._read_samples(steps):
                share = self._divide(samples.find_items(self.layout))[self.rank]
                yield [samples.take(placement, self.layout) for placement in share]
        else:
            shares = [self.divide(sequences)[self.rank] for sequences in steps]
            wanted = [
                sequences.take(placement.sequences)
                for sequences, share in zip(steps, shares, strict=True)
                for placement in share
            ]
            batches = iter(self.reader.read_lists(wanted))
            for share in shares:
                yield list(islice(batches, len(share)))

    def _read_samples(self, steps: list[np.ndarray]) -> Iterator[Samples]:
        for sequences, stored in zip(steps, self.reader.read_lists(steps), strict=True):
            yield Samples.of_stored(stored, sequences["starts_item"], self.layout)

    def divide(self, sequences: np.ndarray) -> list[list[Placement]]:
        """Returns each rank's batches in a step. It reads tokens only if prefixes are shared."""
        if SHARED_PREFIXES in self.layout.features:
            (samples,) = self._read_samples([sequences])
            return self._divide(samples.find_items(self.layout))
        return self._divide(Items(sequences["length"], sequences["starts_item"], self.layout))

    def _divide(self, items: Items) -> list[list[Placement]]:
        placements = plan_batches(items, self.world_size)
        if self.world_size == 1:
            return [placements]
        # Each rank's costliest batch comes first, so ranks that wait for each other wait least.
        costs = np.array([placement.cost for placement in placements])
        shares = split_by_cost(costs, self.world_size)
        return [[placements[index] for index in share] for share in shares]


@dataclass(frozen=True)
class SampleSteps:
    """One rank's batches in steps of samples. It has the methods of `RowSteps`."""

    documents: DocumentSource
    packer: StepPacker
    workers: Workers

    def fetch_batches(
        self, order: RowOrder, step: int, batches_done: int
    ) -> Iterator[tuple[PackedBatch, bool]]:
        """Yields the batches from there to the epoch's end, and whether each ends its step."""
        plans = (
            StepPlan(sequences, 0 if number else batches_done)
            for number, sequences in enumerate(self._find_steps(order, step))
        )
        if self.workers.are_needed:
            for batches in self.workers.run(self.packer, plans):
                for batch in batches:
                    yield assembled(batch), batch is batches[-1]
        else:
            step_tokens = order.rows_per_step * max(
                dataset.row_size("tokens") for dataset in self.documents.datasets
            )
            # The first step is read alone, so that it waits for no other step's shards.
            group = list(islice(plans, 1))
            while group:
                for rows, ends_step in self.packer.fetch_steps(group):
                    yield rows.assemble(), ends_step
                group = list(islice(plans, math.ceil(_TOKENS_READ_AT_ONCE / step_tokens)))

    def _find_steps(self, order: RowOrder, first_step: int) -> Iterator[np.ndarray]:
        step_size = order.rows_per_step
        epoch, first = order.locate_step(first_step)
        epoch_end = min(first + order.steps_left(first) * step_size, len(self.documents))
        at_once = max(_DOCUMENTS_PLANNED_AT_ONCE // step_size, 1) * step_size
        for start in range(first, epoch_end, at_once):
            stop = min(start + at_once, epoch_end)
            yield from self.documents.find_sequences(order, epoch, start, stop)

    def report_balance(self, order: RowOrder, first_step: int, steps: int) -> dict[str, float]:
        """Compares the packer's division with one that gives each rank as many whole sequences."""
        ranks = self.packer.world_size
        slowest, mean = np.zeros((2, 2))
        for sequences in islice(self._find_steps(order, first_step), steps):
            costs = compute_costs(sequences["length"].astype(np.int64))
            by_count = [share.sum() for share in np.array_split(costs, ranks)]
            shares = self.packer.divide(sequences)
            by_cost = [sum(placement.cost for placement in share) for share in shares]
            slowest += np.max([by_count, by_cost], axis=1)
            mean += np.mean([by_count, by_cost], axis=1)
        unbalanced, balanced = (slowest / mean).tolist()
        return {"unbalanced": unbalanced, "balanced": balanced, "gain": unbalanced / balanced}


class Document(NamedTuple):
    """A document's whole sequences, with all their columns. An excluded one has none."""

    sequences: Segments
    starts_item: np.ndarray


class DocumentView(Dataset[Document]):
    """A map-style dataset of documents, in order of doc id. A mix shows one fixed epoch."""

    def __init__(self, source: RowSource, max_tokens: int | None = None) -> None:
        self._source = source
        self._documents = documents = documents_of(source)
        self._reader = SequenceReader(source)
        # The size of a step matters only to static shapes, which these batches do not have.
        self.layout = step_layout(source, documents, 1, max_tokens or source.layout.seq_len)
        self._order = RowOrder(
            rows_per_step=1,
            drop_last=False,
            seed=0,
            shuffle=bool(source.parts),
            schedule=documents.schedule,
            progress=initial_progress(documents.schedule, documents.datasets, seed=0),
        )

    def __len__(self) -> int:
        return len(self._documents)

    def __getitem__(self, index: int) -> Document:
        index = range(len(self))[index]
        (sequences,) = self._documents.find_sequences(self._order, 0, index, index + 1)
        return Document(self._reader.read(sequences), sequences["starts_item"])

    def join(self, documents: Sequence[Document]) -> Samples:
        """Returns these items of the view as the samples of one step."""
        stored = self._reader.join([document.sequences for document in documents])
        starts_item = np.array([flag for document in documents for flag in document.starts_item])
        return Samples.of_stored(stored, starts_item.astype(bool), self.layout)
