"""Progress on standard error: bars on a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from packprep.cli.text import printable
from packprep.pipeline.progress.observer import Advance, Observer, duration, quantity


class Lines(Observer):
    def note(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)

    def warn(self, text: str) -> None:
        self.note(f"warning: {text}")


class Bars(Lines):
    @contextmanager
    def stage(self, name: str, total: int, unit: str) -> Iterator[Advance]:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, ProgressColumn, Task, TaskProgressColumn
        from rich.text import Text

        class Pace(ProgressColumn):
            def render(self, task: Task) -> Text:
                if not task.speed:  # A running clock shows that a slow start is no hang.
                    return Text(f"of {quantity(total, unit)}, {duration(task.elapsed or 0)} so far")
                left = duration((total - task.completed) / task.speed)
                return Text(
                    f"of {quantity(total, unit)}, {quantity(task.speed, unit)}/s, {left} left"
                )

        start = time.monotonic()
        columns = (f"{name:<10}", BarColumn(bar_width=24), TaskProgressColumn(), Pace())
        with Progress(*columns, console=Console(stderr=True), transient=True) as bars:
            task = bars.add_task(name, total=total)
            yield lambda amount: bars.advance(task, amount)
        self.finished(name, total, unit, time.monotonic() - start)


def choose_observer() -> Observer:
    return Bars() if sys.stderr.isatty() else Lines()
