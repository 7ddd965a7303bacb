"""Makes accelerate and DeepSpeed take the loader's steps. It imports neither.

Both count batches to find a step's end, and divide each loss by that count. But a step of samples
has no fixed count, and `loss_scale` is the whole step's already. So while a loop trains, their
count is 1, and the loader tells them where each step ends.

Neither hands itself to a loader. So the methods that a loop calls on them are wrapped, and each
object is set up when it is first used. Outside a loader's loop, the wrappers do nothing.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from typing import Any, NamedTuple

import torch

from packprep.errors import UsageError

# A loop in one of these modules arranges its steps itself.
_TRAINERS = ("packprep.trl.", "transformers.trainer", "deepspeed.runtime.pipe.")


class _Batch(NamedTuple):
    """What the frameworks need to know of the batch that a loop has just been given."""

    step_batches: int | None
    ends_step: bool


# The running loops, of which the last has had the newest batch.
_loops: dict[object, _Batch] = {}
# The ids of the objects whose settings are changed, and what puts those back.
_changed: set[int] = set()
_undo = ExitStack()


@contextmanager
def leading_frameworks(step_batches: int | None) -> Iterator[Callable[[bool], None]]:
    """Gives a function to call before each batch, with whether it ends its step.

    `step_batches` is None where their number varies. The frameworks' settings return afterwards.
    """
    for module, class_name, methods, lead in _ENTRY_POINTS:
        if module in sys.modules:
            _wrap_methods(getattr(sys.modules[module], class_name), methods, lead)
    loop = object()
    is_exiting = sys.is_finalizing

    def announce(ends_step: bool) -> None:
        _loops.pop(loop, None)
        _loops[loop] = _Batch(step_batches, ends_step)

    try:
        yield announce
    finally:
        # A loop that is unfinished when Python exits may be closed after this module's names go.
        if not is_exiting():
            _loops.pop(loop, None)
            if _accumulated_batch() is None:
                _undo.close()
                _changed.clear()


def _accumulated_batch() -> _Batch | None:
    """A loader that was not asked to accumulate leaves that to the framework."""
    return next((batch for batch in reversed(_loops.values()) if batch.step_batches != 1), None)


def _lead_scheduler(scheduler: Any) -> None:
    """It would take a step for each rank, as if `prepare` had shortened the loader."""
    if id(scheduler) not in _changed:
        _set_for_now(scheduler, "split_batches", True)


def _lead_accelerator(accelerator: Any) -> None:
    batch = _accumulated_batch()
    if batch is None:
        return
    if id(accelerator) not in _changed:
        _check_count("accelerate", accelerator.gradient_accumulation_steps, batch.step_batches)
        _set_for_now(accelerator, "gradient_accumulation_steps", 1)
        _set_for_now(accelerator, "_do_sync", lambda: None)  # `accumulate` counts in this.
        _set_for_now(accelerator, "sync_gradients", True)
    accelerator.sync_gradients = batch.ends_step


def _lead_engine(engine: Any) -> None:
    batch = _accumulated_batch()
    if batch is None or not torch.is_grad_enabled() or not _counts_batches(engine):
        return
    if id(engine) not in _changed:
        _check_count("DeepSpeed", engine.gradient_accumulation_steps(), batch.step_batches)
        _set_for_now(engine._config, "gradient_accumulation_steps", 1)
        _set_for_now(engine, "_is_gradient_accumulation_boundary", True)
    engine.set_gradient_accumulation_boundary(batch.ends_step)


_ENTRY_POINTS = [
    ("accelerate.scheduler", "AcceleratedScheduler", ("step",), _lead_scheduler),
    ("accelerate.accelerator", "Accelerator", ("accumulate", "backward"), _lead_accelerator),
    ("deepspeed.runtime.engine", "DeepSpeedEngine", ("forward", "backward"), _lead_engine),
]


def _counts_batches(engine: Any) -> bool:
    """A reference model's engine has no optimizer, and an unmanaged one steps when it is told."""
    is_managed = getattr(engine._config, "managed_gradient_accumulation", True)
    return is_managed and engine.basic_optimizer is not None


def _check_count(framework: str, count: int, step_batches: int | None) -> None:
    if count not in (1, step_batches):
        setting = f"accumulation_steps={step_batches}" if step_batches else "samples_per_step"
        raise UsageError(
            f"{framework} has gradient_accumulation_steps={count}, but the loader's {setting} "
            f"decides the steps. Set {framework}'s to {step_batches or 1}."
        )


def _set_for_now(owner: Any, name: str, value: Any) -> None:
    _undo.callback(setattr, owner, name, getattr(owner, name, None))
    _changed.add(id(owner))
    setattr(owner, name, value)


@cache
def _wrap_methods(cls: type, names: tuple[str, ...], lead: Callable[[Any], None]) -> None:
    def wrap(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def led_method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if _loops and not _is_within_trainer():
                lead(self)
            return method(self, *args, **kwargs)

        return led_method

    for name in names:
        setattr(cls, name, wrap(getattr(cls, name)))


def _is_within_trainer() -> bool:
    frame = inspect.currentframe()
    while frame is not None and not frame.f_globals.get("__name__", "").startswith(_TRAINERS):
        frame = frame.f_back
    return frame is not None
