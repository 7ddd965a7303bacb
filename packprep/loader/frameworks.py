"""What Lightning and accelerate look for in a loader. Neither is imported.

Fabric takes only a `DataLoader`, and both would divide a DataLoader's rows among the ranks once
more, unless they are told that this has been done.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from packprep.errors import UsageError


class LoaderForFrameworks(DataLoader[Any], ABC):
    """A DataLoader in name. It uses none of that class's work."""

    batch_size = batch_sampler = multiprocessing_context = None
    persistent_workers = False
    _is_accelerate_prepared = True

    @property
    def sampler(self) -> "_OwnOrder":  # type: ignore[override]
        """Tells Lightning that the ranks already have their own rows, and learns its epoch."""
        return _OwnOrder(self)

    @abstractmethod
    def _start_at_epoch(self, epoch: int) -> None: ...

    def _become_copy(self, arguments: dict[str, Any]) -> None:
        """To predict, Lightning calls the class again, with a DataLoader's arguments."""
        if not isinstance(sampler := arguments.get("sampler"), _OwnOrder):
            raise TypeError(f"{type(self).__name__}() takes no argument {min(arguments)!r}")
        vars(self).update(vars(sampler.loader))


class _OwnOrder(DistributedSampler[int]):
    num_replicas = 1  # It repeats no rows to make the ranks even.

    def __init__(self, loader: LoaderForFrameworks) -> None:
        self.loader = loader

    def set_epoch(self, epoch: int) -> None:
        """Lightning restores no loader from a checkpoint that it saved at the end of an epoch."""
        self.loader._start_at_epoch(epoch)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[int]:
        raise UsageError(
            "A PackedLoader orders and batches its rows itself, so no other DataLoader can be "
            "made from its sampler. Iterate over it as it is, and use loader.skip to skip steps."
        )
