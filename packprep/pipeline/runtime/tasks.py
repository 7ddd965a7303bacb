"""A task is a pure function of its fields. It counts as done once its receipt exists."""

import secrets
import shutil
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

import msgspec
import xxhash

from packprep.errors import PackprepError
from packprep.pipeline.progress.observer import Advance
from packprep.storage.paths import Location, Url, write_whole
from packprep.version import __version__

Receipt = dict[str, Any]
DRAFT = "draft-"
RECEIPT = "receipt.json"
_T = TypeVar("_T")
_kept = threading.local()


class WorkerDied(PackprepError):
    """No fault of the input, so finished work is worth keeping."""


def fingerprint(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode([__version__, value]))


class Task(ABC):
    stage: ClassVar[str]

    @cached_property
    def name(self) -> str:
        """The task's folder. A change to anything that it reads gives another name."""
        return f"{self.stage}-{fingerprint(self)}"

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

    def map(self, tasks: Sequence[Task], work: Location, advance: Advance) -> Iterator[Receipt]:
        """Starts the tasks at once. Receipts, and so the first error, come in task order."""


def perform(task: Task, work: Location, advance: Advance) -> Receipt:
    folder, reported = work / task.name, 0

    def report(amount: int) -> None:
        nonlocal reported
        reported += amount
        advance(amount)

    if not is_done(task, work):
        parent = Path(tempfile.gettempdir()) if isinstance(work, Url) else work
        draft = parent / f"{DRAFT}packprep-{secrets.token_hex(8)}"
        draft.mkdir()
        try:
            receipt = task.run(work, draft, report)
            (draft / RECEIPT).write_bytes(msgspec.json.encode(receipt))
            _commit(draft, folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    advance(task.weight - reported)
    return dict(msgspec.json.decode((folder / RECEIPT).read_bytes()))


def _commit(draft: Path, folder: Location) -> None:
    """A second run of the task writes the same bytes, so it may lose or win a race."""
    if isinstance(folder, Url):
        for file in sorted(draft.iterdir(), key=lambda file: file.name == RECEIPT):
            (folder / file.name).upload(file)
        return
    try:
        draft.rename(folder)
    except OSError:
        if not (folder / RECEIPT).exists():
            raise


def is_done(task: Task, work: Location) -> bool:
    return (work / task.name / RECEIPT).is_file()


def write_shared(work: Location, value: object) -> str:
    """Stores what is too large to copy into each task, under a name that stands for it."""
    name = f"shared-{fingerprint(value)}.json"
    write_whole(work / name, msgspec.json.encode(value))
    return name


def read_shared(work: Location, name: str, type: type[_T]) -> _T:
    return msgspec.json.decode((work / name).read_bytes(), type=type)


def keep(slot: str, key: object, make: Callable[[], _T]) -> _T:
    """Keeps a costly object from task to task. Each thread has its own, since it has state."""
    if slot not in vars(_kept) or vars(_kept)[slot][0] != key:
        vars(_kept).pop(slot, None)
        vars(_kept)[slot] = key, make()
    return vars(_kept)[slot][1]


def forget_kept() -> None:
    vars(_kept).clear()
