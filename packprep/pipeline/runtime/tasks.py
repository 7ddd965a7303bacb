"""A task is a pure function of its fields, and counts as done once its receipt exists.

Its folder is named by a hash of the fields, such as `encode/9f2c.../`. So resuming is passing over
the folders that have a receipt, and work on other input or under other options is never found.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import msgspec

from packprep.errors import PackprepError
from packprep.pipeline.progress.observer import Advance, Observer
from packprep.pipeline.runtime.seals import seal
from packprep.pipeline.runtime.sizes import Sizes
from packprep.pipeline.runtime.work import RECEIPT, draft_folder, fingerprint, make_folder
from packprep.storage.paths import Location, Url

_T = TypeVar("_T")
Receipt = TypeVar("Receipt")
_kept = threading.local()


class WorkerDied(PackprepError):
    """No fault of the input, so finished work is worth keeping."""


class Task(ABC, Generic[Receipt]):
    # The folder of the working files that its own lies in
    stage: ClassVar[str]
    receipt: ClassVar[Any]

    @cached_property
    def name(self) -> str:
        """The task's folder. A change to anything that it reads gives another name."""
        return f"{self.stage}/{fingerprint(self)}"

    @property
    @abstractmethod
    def weight(self) -> int:
        """Its share of the stage's progress."""

    @abstractmethod
    def run(self, work: Location, out: Path, advance: Advance) -> Receipt:
        """Reads other tasks' folders under `work`, and writes only under `out`."""


class Executor(Protocol):
    # False if tasks run in this process.
    parallel: bool

    def map(
        self, tasks: Sequence[Task[Receipt]], work: Location, advance: Advance
    ) -> Iterator[Receipt]:
        """Starts the tasks at once. Receipts, and so the first error, come in task order."""


@dataclass(frozen=True)
class Runtime:
    """What every stage runs with."""

    work: Location
    executor: Executor
    sizes: Sizes
    observer: Observer

    def map(self, tasks: Sequence[Task[Receipt]], advance: Advance) -> Iterator[Receipt]:
        return self.executor.map(tasks, self.work, advance)


def perform(task: Task[Receipt], work: Location, advance: Advance) -> Receipt:
    folder, reported = work / task.name, 0

    def report(amount: int) -> None:
        nonlocal reported
        reported += amount
        advance(amount)

    if not is_done(task, work):
        with draft_folder(work) as draft:
            (draft / RECEIPT).write_bytes(msgspec.json.encode(task.run(work, draft, report)))
            if not isinstance(work, Url):
                seal(draft)
            _commit(draft, folder)
    advance(task.weight - reported)
    return read_receipt(task, work)


def read_receipt(task: Task[Receipt], work: Location) -> Receipt:
    stored = (work / task.name / RECEIPT).read_bytes()
    # The hook makes Counters, which msgspec does not know.
    return msgspec.json.decode(stored, type=task.receipt, dec_hook=lambda kind, value: kind(value))


def _commit(draft: Path, folder: Location) -> None:
    """A second run of the task writes the same bytes, so it may lose or win a race."""
    if isinstance(folder, Url):
        for file in sorted(draft.iterdir(), key=lambda file: file.name == RECEIPT):
            (folder / file.name).upload(file)
        return
    make_folder(folder.parent)
    try:
        draft.rename(folder)
    except OSError:
        if not (folder / RECEIPT).exists():
            raise


def is_done(task: Task, work: Location) -> bool:
    return (work / task.name / RECEIPT).is_file()


def keep(slot: str, key: object, make: Callable[[], _T]) -> _T:
    """Keeps a costly object from task to task. Each thread has its own, since it has state."""
    if slot not in vars(_kept) or vars(_kept)[slot][0] != key:
        vars(_kept).pop(slot, None)
        vars(_kept)[slot] = key, make()
    return vars(_kept)[slot][1]


def forget_kept() -> None:
    vars(_kept).clear()
