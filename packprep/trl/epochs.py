"""`PackedLoader` as transformers' Trainer wants a loader: the trainer says where it stands."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from packprep.loader.dataset import PackedDataset
from packprep.loader.loader import PackedLoader


@dataclass
class Epochs:
    dataset: PackedDataset
    # Those of PackedLoader
    options: dict[str, Any] = field(default_factory=dict)
    epoch: int = 0
    # Of the epoch, by the run that is being resumed
    batches_done: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self._batches

    @cached_property
    def _batches(self) -> int:
        """Trainer asks at each batch of an evaluation, and a new loader sums over all shards."""
        return len(PackedLoader(self.dataset, **self.options))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        loader = PackedLoader(self.dataset, **self.options)
        if done := self.epoch * len(loader) + self.batches_done:
            loader.skip(done // loader.accumulation_steps)
        for batch in loader:
            yield {"input_ids": batch.input_ids, "batch": batch}  # Trainer counts the ids.
