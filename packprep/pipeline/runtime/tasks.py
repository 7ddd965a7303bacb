"""What a task is, and how one is run so that a stopped build can resume.

A task is a pure function of its fields. It writes into a folder that is named by a hash of those
fields, and counts as done once that folder holds a receipt:

    encode/9f2c.../receipt.json

Resuming is therefore skipping the tasks that have a receipt. Work on other input, or under other
options, lies in folders with other names and is never found.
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
from packprep.pipeline.progress import Advance, Observer
from packprep.pipeline.runtime.work import RECEIPT, commit_draft, draft_folder, fingerprint
from packprep.storage.paths import Location

_T = TypeVar("_T")
Receipt = TypeVar("Receipt")

# A task's files and receipt cost as much as encoding a quarter of a megabyte. In a chunk of this
# size, that cost no longer matters.
_EFFICIENT_CHUNK_BYTES = 8 << 20


class WorkerDied(PackprepError):
    """A worker ended through no fault of the input, so the finished work is worth keeping."""


class Task(ABC, Generic[Receipt]):
    """One unit of a stage's work. A subclass is a frozen dataclass of all that the work reads."""

    # The task's folder lies in this folder of the working files.
    stage: ClassVar[str]
    # This is the type that `run` returns, which must survive a trip through JSON.
    receipt: ClassVar[Any]

    @cached_property
    def name(self) -> str:
        """The task's folder. A change to anything that the task reads gives another name."""
        return f"{self.stage}/{fingerprint(self)}"

    @property
    @abstractmethod
    def weight(self) -> int:
        """The task's share of its stage's progress."""

    @abstractmethod
    def run(self, work: Location, out: Path, advance: Advance) -> Receipt:
        """Does the work. It may read any task's folder under `work`, but writes only in `out`."""


class Executor(Protocol):
    """Decides where tasks run. `parallel` is false if they run in this process."""

    parallel: bool

    def map(
        self, tasks: Sequence[Task[Receipt]], work: Location, advance: Advance
    ) -> Iterator[Receipt]:
        """Starts the tasks. Their receipts, and so the first error, come in the tasks' order."""


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """How work is divided. None of it depends on the machine, so neither do the output's bytes."""

    min_chunk_bytes: int = 2 << 20
    max_chunk_bytes: int = 128 << 20
    # A shard draws on at most this many chunks, which bounds the reads that writing it takes.
    block_chunks: int = 512
    # At most this many segments are packed together, which bounds the packer's memory.
    group_segments: int = 2 << 20
    shard_tokens: int = 32 << 20
    # One task writes this many records of documents.parquet.
    table_records: int = 1 << 20

    def chunk_bytes(self, input_bytes: int) -> int:
        """Returns a size that keeps many workers evenly busy, without too many working files."""
        # The aim is 32 chunks until they have an efficient size, and from there on 256.
        target = max(input_bytes // 256, min(input_bytes // 32, _EFFICIENT_CHUNK_BYTES - 1))
        # With a power of two, mending one input file does not move the chunks of the others.
        size = 1 << target.bit_length()
        return min(max(size, self.min_chunk_bytes), self.max_chunk_bytes)


@dataclass(frozen=True)
class Runtime:
    """What every stage runs with."""

    work: Location
    executor: Executor
    sizes: Sizes
    observer: Observer

    def map(self, tasks: Sequence[Task[Receipt]], advance: Advance) -> Iterator[Receipt]:
        """Starts the tasks, and yields their receipts in order."""
        return self.executor.map(tasks, self.work, advance)


def run_task(task: Task[Receipt], work: Location, advance: Advance) -> Receipt:
    """Runs a task in this process, unless it is already done, and returns its receipt."""
    reported = 0

    def report(amount: int) -> None:
        nonlocal reported
        reported += amount
        advance(amount)

    if not is_done(task, work):
        with draft_folder(work) as draft:
            receipt = task.run(work, draft, report)
            (draft / RECEIPT).write_bytes(msgspec.json.encode(receipt))
            commit_draft(draft, work / task.name)
    advance(task.weight - reported)
    return read_receipt(task, work)


def is_done(task: Task, work: Location) -> bool:
    """Whether this run or an earlier one has finished the task."""
    return (work / task.name / RECEIPT).is_file()


def read_receipt(task: Task[Receipt], work: Location, folder: str = "") -> Receipt:
    """Returns the receipt of a task that is done, or of one of its type that has this `folder`."""
    stored = (work / (folder or task.name) / RECEIPT).read_bytes()
    # The hook makes Counters, which msgspec does not know.
    return msgspec.json.decode(stored, type=task.receipt, dec_hook=lambda cls, value: cls(value))


class _ThreadCache(threading.local):
    """For each slot, a key and the object that was made for it."""

    def __init__(self) -> None:
        self.slots: dict[str, tuple[object, Any]] = {}


_thread_cache = _ThreadCache()


def thread_cached(slot: str, key: object, make: Callable[[], _T]) -> _T:
    """Keeps a costly object, such as a tokenizer, from one task to the next.

    A slot holds one object, which is made anew when the key changes. Such objects have state, so
    threads do not share them.
    """
    slots = _thread_cache.slots
    if slot not in slots or slots[slot][0] != key:
        slots.pop(slot, None)  # The old object's memory is freed before the new one is made.
        slots[slot] = (key, make())
    return slots[slot][1]


def clear_thread_cache() -> None:
    """Frees all that `thread_cached` keeps for this thread."""
    _thread_cache.slots.clear()
