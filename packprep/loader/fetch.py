"""From a batch's row ids to the batch, in this process or through workers."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch.utils.data import DataLoader, Dataset

from packprep.formats.segments import Segments
from packprep.loader.assemble import Step, assemble
from packprep.loader.batch import PackedBatch
from packprep.loader.source import RowLayout, RowSource

# Without workers, this many rows are read at once. More would not stay in the processor's cache.
_RUN_ROWS = 32
# A batch's row ids, and its step's totals
RowsToFetch = tuple[list[int], Step]


@dataclass(frozen=True)
class _Fetched:
    """What a worker sends. Stored rows cross a pipe far faster than tensors cross shared memory."""

    rows: Segments
    layout: RowLayout
    static_rows: int | None
    step: Step
    pixels: dict[str, torch.Tensor] | None  # These are so large that shared memory wins.
    row_segments: list[int]

    def batch(self) -> PackedBatch:
        return assemble(
            self.rows, self.layout, self.static_rows, self.step, self.pixels, self.row_segments
        )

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

    def __getitem__(self, wanted: RowsToFetch) -> _Fetched:
        row_ids, step = wanted
        ((rows, counts),) = self.source.read_batches(row_ids)
        pixels = self.source.make_pixels(rows)
        return _Fetched(rows, self.source.layout, self.static_rows, step, pixels, counts)

    def batches(self, wanted: Iterator[RowsToFetch], rows_per_batch: int) -> Iterator[PackedBatch]:
        if not self.num_workers and not self.pin_memory:
            return self._batches_here(wanted, -(-_RUN_ROWS // rows_per_batch))
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=wanted,
            num_workers=self.num_workers,
            prefetch_factor=self.prefetch_factor if self.num_workers else None,
            pin_memory=self.pin_memory,
            generator=torch.Generator(),  # Or starting a loop would shift the model's dropout.
        )
        return (item.batch() if isinstance(item, _Fetched) else item for item in loader)

    def _batches_here(self, wanted: Iterator[RowsToFetch], count: int) -> Iterator[PackedBatch]:
        # The first batch is read alone, so that it waits for no other batch's shards.
        run = list(islice(wanted, 1))
        while run:
            row_ids, steps = zip(*run, strict=True)
            for (rows, counts), step in zip(self.source.read_batches(*row_ids), steps, strict=True):
                pixels = self.source.make_pixels(rows)  # A batch at a time: they are large.
                yield assemble(rows, self.source.layout, self.static_rows, step, pixels, counts)
            run = list(islice(wanted, count))
