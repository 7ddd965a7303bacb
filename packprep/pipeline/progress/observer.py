"""How a build tells of its progress. This one logs; the command line draws bars instead."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Advance = Callable[[int], None]

_log = logging.getLogger("packprep")


class Observer:
    seconds_between_lines = 10.0
    anything_left_out = False

    def note(self, text: str) -> None:
        _log.info("%s", text)

    def warn(self, text: str) -> None:
        _log.warning("%s", text)

    def left_out(self, text: str) -> None:
        """A warning about files or lines that gave no records, and so are in no ledger."""
        self.anything_left_out = True
        self.warn(text)

    @contextmanager
    def stage(self, name: str, total: int, unit: str) -> Iterator[Advance]:
        """Yields a function that any thread may call with the amount just done."""
        start = last = time.monotonic()
        done, lock = 0, threading.Lock()

        def advance(amount: int) -> None:
            nonlocal done, last
            with lock:
                done += amount
                now = time.monotonic()
                if 0 < done < total and now - last >= self.seconds_between_lines:
                    last, rate = now, done / (now - start)
                    self.note(
                        f"{name}: {done / total:.0%} of {quantity(total, unit)}, "
                        f"{quantity(rate, unit)}/s, {duration((total - done) / rate)} left"
                    )

        yield advance
        self.finished(name, total, unit, time.monotonic() - start)

    def finished(self, name: str, total: int, unit: str, seconds: float) -> None:
        rate = f" ({quantity(total / seconds, unit)}/s)" if seconds >= 1 else ""
        self.note(f"{name}: {quantity(total, unit)} in {duration(seconds)}{rate}")


# Set by the command line, so that it can call `build` without adding to its signature.
current_observer = ContextVar("observer", default=Observer())  # noqa: B039


def quantity(amount: float, unit: str) -> str:
    if unit != "bytes":
        return f"{amount:,.0f} {unit.removesuffix('s') if round(amount) == 1 else unit}"
    for prefix, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if amount >= size:
            return f"{amount / size:,.1f} {prefix}"
    return f"{amount / 1e3:.1f} kB"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
