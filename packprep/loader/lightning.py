"""What `PackedLoader` needs to know of Lightning, which it does not import.

Lightning speaks to a loader only through its sampler. All else is found among the callers.
"""

import inspect
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DistributedSampler

from packprep.errors import UsageError


class LightningSampler(DistributedSampler[int]):
    """Lightning would divide the rows once more if it found no DistributedSampler."""

    num_replicas = 1  # This says that no rows are repeated to make the ranks even.

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def set_epoch(self, epoch: int) -> None:
        self.loader._start_at_epoch(epoch)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[int]:
        raise UsageError(
            "A PackedLoader orders and batches its rows itself, so no other DataLoader can be "
            "made from its sampler. Iterate over it as it is, and use loader.skip to skip steps."
        )


def find_fit_loop() -> Any:
    """Returns Lightning's training loop if it is among the callers, or else None."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "on_advance_start" else None
        if hasattr(caller, "_combined_loader_states_to_load"):
            return caller
        frame = frame.f_back
    return None


def check_steps(trainer: Any, step_batches: int | None) -> None:
    """Refuses a trainer that would cut steps apart. `step_batches` is None where it varies."""
    if step_batches is None:
        raise UsageError(
            "Lightning's Trainer steps after a fixed number of batches, which would cut steps "
            "of samples apart. Use rows_per_batch, or a loop that heeds loader.step_ended."
        )
    count = trainer.accumulate_grad_batches
    if trainer.lightning_module.automatic_optimization and count % step_batches:
        raise UsageError(
            f"Lightning steps after {count} batches, and the loader's steps have "
            f"{step_batches}. Give accumulate_grad_batches that number too."
        )


def withheld_state(fit_loop: Any, loader: object) -> Any:
    """Returns the loader's state in Lightning's training loop, or else None.

    Lightning restores no loader from a checkpoint that it saved at the end of an epoch, which would
    forget the excluded documents. A loader cannot ask for its state, so this looks into the caller.
    """
    states = getattr(fit_loop, "_combined_loader_states_to_load", None)
    if not states:
        return None
    all_loaders = fit_loop._combined_loader.flattened
    stateful = [other for other in all_loaders if hasattr(other, "state_dict")]
    is_known = len(stateful) == len(states) and loader in stateful
    return states[stateful.index(loader)] if is_known else None
