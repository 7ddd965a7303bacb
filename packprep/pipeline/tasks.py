"""A task is a pure function of its fields. Its folder and receipt appear whole or not at all."""

import secrets
import shutil
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import xxhash

from packprep import __version__
from packprep.pipeline.observer import Advance

Receipt = dict[str, Any]
_RECEIPT = "receipt.json"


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
    def run(self, work: Path, out: Path, advance: Advance) -> Receipt:
        """Reads other tasks' folders under `work`, and writes only under `out`."""


def perform(task: Task, work: Path, advance: Advance) -> Receipt:
    folder, reported = work / task.name, 0

    def report(amount: int) -> None:
        nonlocal reported
        reported += amount
        advance(amount)

    if not is_done(task, work):
        draft = work / f"draft-{secrets.token_hex(8)}"
        draft.mkdir()
        try:
            receipt = task.run(work, draft, report)
            (draft / _RECEIPT).write_bytes(msgspec.json.encode(receipt))
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    advance(task.weight - reported)
    return dict(msgspec.json.decode((folder / _RECEIPT).read_bytes()))


def is_done(task: Task, work: Path) -> bool:
    return (work / task.name / _RECEIPT).exists()
