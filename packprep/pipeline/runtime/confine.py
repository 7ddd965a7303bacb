"""Runs what could take any amount of memory or time, under the system's own limits.

Those hold for a whole process, so they are set only in a worker, which does one thing at a time.
Any other process, such as the user's program or a Dask worker, hands the call to a worker.
"""

import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.runtime.process import Worker
from packprep.pipeline.runtime.tasks import forget_kept, keep

_T = TypeVar("_T")
_in_worker = False
_limits: "_Limits | None" = None


class OutOfTime(BaseException):
    """No Exception, or the code that ran too long could catch it and go on."""


def confined(function: Callable[[], _T]) -> _T:
    """Runs `function` where `allow` takes effect. It and its result must pickle."""
    if _in_worker:
        return _run(function)
    worker = keep("worker", None, Worker)
    try:
        return worker.call(partial(_run, function))
    except BaseException:
        worker.close()
        forget_kept()
        raise


def allow(memory: int, seconds: float = 0) -> None:
    """Sets the limits of the confined call in progress, if there is one.

    Past `memory` bytes more than the call began with, it gets a MemoryError. That limit only
    grows, as earlier results are still held. After `seconds` more of CPU time, it gets OutOfTime.
    """
    if _limits:
        _limits.set(memory, seconds)


def become_worker() -> None:
    global _in_worker
    _in_worker = True
    signal.signal(signal.SIGPROF, _out_of_time)
    signal.signal(signal.SIGVTALRM, signal.SIG_DFL)


def _out_of_time(*_: object) -> NoReturn:
    raise OutOfTime


def _run(function: Callable[[], _T], advance: Advance | None = None) -> _T:
    global _limits
    _limits = limits = _Limits()
    try:
        return function()
    finally:
        _limits = None
        limits.lift()


class _Limits:
    def __init__(self) -> None:
        self._users = resource.getrlimit(resource.RLIMIT_AS)
        self._allowed = self._used = 0
        with suppress(FileNotFoundError):  # Only Linux has it, and only Linux keeps the limit.
            pages = Path("/proc/self/statm").read_text().split()[0]
            self._used = int(pages) * resource.getpagesize()

    def set(self, memory: int, seconds: float) -> None:
        _set_timers(seconds)
        if self._used and memory > self._allowed:
            self._allowed, (soft, hard) = memory, self._users
            if soft == resource.RLIM_INFINITY or self._used + memory < soft:
                soft = self._used + memory
            resource.setrlimit(resource.RLIMIT_AS, (soft, hard))

    def lift(self) -> None:
        _set_timers(0)
        resource.setrlimit(resource.RLIMIT_AS, self._users)


def _set_timers(seconds: float) -> None:
    signal.setitimer(signal.ITIMER_PROF, seconds)
    # A loop inside one C function never gets to Python's handler. This signal ends the process.
    signal.setitimer(signal.ITIMER_VIRTUAL, 2 * seconds)
