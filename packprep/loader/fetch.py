"""From the plan of a batch to the batch, in this process or through workers."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from packprep.formats.segments import Segments
from packprep.loader.assemble import Step, assemble
from packprep.loader.batch import PackedBatch
from packprep.loader.source import RowLayout, RowSource

_RUN = 8


class RowsToFetch(NamedTuple):
    row_ids: list[int]
    step: Step


@dataclass(frozen=True)
class _Fetched:
    """What a worker sends. Stored rows cross a pipe far faster than tensors cross shared memory."""

    rows: list[Segments]
    layout: RowLayout
    static_rows: int | None
    step: Step

    def batch(self) -> PackedBatch:
        return assemble(self.rows, self.layout, self.static_rows, self.step)

    def pin_memory(self) -> PackedBatch:
        """Called on the DataLoader's pinning thread."""
        return self.batch().pin_memory()


@dataclass(frozen=True, kw_only=True)
class Fetcher(Dataset[_Fetched]):
    """All that a worker gets. It keeps no place, so the number of workers changes nothing."""

    source: RowSource
    static_rows: int | None
    num_workers: int
    prefetch_factor: int
    pin_memory: bool

    def __getitem__(self, plan: RowsToFetch) -> _Fetched:
        rows = [self.source.read_row(row_id) for row_id in plan.row_ids]
        return _Fetched(rows, self.source.layout, self.static_rows, plan.step)

    def batches(self, plans: Iterator[RowsToFetch]) -> Iterator[PackedBatch]:
        if not self.num_workers and not self.pin_memory:
            return self._batches_here(plans)
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=plans,
            num_workers=self.num_workers,
            prefetch_factor=self.prefetch_factor if self.num_workers else None,
            pin_memory=self.pin_memory,
            generator=torch.Generator(),  # Or starting a loop would shift the model's dropout.
        )
        return (item.batch() if isinstance(item, _Fetched) else item for item in loader)

    def _batches_here(self, plans: Iterator[RowsToFetch]) -> Iterator[PackedBatch]:
        read, layout = self.source.read_row, self.source.layout
        # Each batch's tensors flush the processor's caches, so rows are found in runs between them.
        while run := [(list(map(read, ids)), step) for ids, step in islice(plans, _RUN)]:
            for rows, step in run:
                yield assemble(rows, layout, self.static_rows, step)
