"""What Lightning and accelerate look for in a loader. Neither is imported.

Fabric takes only a `DataLoader`, and both would divide a DataLoader's rows among the ranks once
more, unless they are told that this has been done.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, DistributedSampler

from packprep.errors import UsageError


class UnloadedState(NamedTuple):
    """A loader's state in a checkpoint, which Lightning has read but not handed over."""

    state: Any
    # False if the run has gone on since, and has made a new loader
    is_current: bool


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
    def _start_at_epoch(self, epoch: int, unloaded: UnloadedState | None) -> None: ...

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
        self.loader._start_at_epoch(epoch, _find_unloaded_state(self.loader))

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[int]:
        raise UsageError(
            "A PackedLoader orders and batches its rows itself, so no other DataLoader can be "
            "made from its sampler. Iterate over it as it is, and use loader.skip to skip steps."
        )


def _find_unloaded_state(loader: LoaderForFrameworks) -> UnloadedState | None:
    """Lightning restores no loader from a checkpoint that it saved at the end of an epoch.

    That would forget the run's excluded documents. It gives a loader no way to ask for the state,
    so this looks for the training loop among the callers, which still holds it.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "on_advance_start":
            loop: Any = frame.f_locals.get("self")
            if states := getattr(loop, "_combined_loader_states_to_load", None):
                loaders = [d for d in loop._combined_loader.flattened if hasattr(d, "state_dict")]
                if len(loaders) == len(states) and loader in loaders:
                    state = states[loaders.index(loader)]
                    return UnloadedState(state, getattr(loop, "is_resuming", False))
        frame = frame.f_back
    return None
