"""What every reader takes and gives."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

# Input bytes decoded and tokenized at a time.
BATCH_BYTES = 2 << 20


@dataclass(frozen=True, kw_only=True)
class Span:
    """A run of whole records of one file. `start` and `stop` are in the reader's own unit."""

    path: str
    format: str
    start: int
    stop: int
    bytes: int


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a record that could not be decoded."""

    cause: str


@dataclass(frozen=True, kw_only=True)
class Records:
    values: list[Any]
    # Each value's line or row, from 1 at the start of the span.
    lines: Sequence[int]
    # Lines and stored bytes of the span that have been passed so far.
    lines_read: int
    bytes_read: int


@dataclass(frozen=True, kw_only=True)
class Reader:
    # (path, bytes wanted per span) -> (start, stop, bytes) of each span
    split: Callable[[str, int], Iterator[tuple[int, int, int]]]
    # (span, the columns needed or None for all, batch bytes) -> batches
    read: Callable[[Span, Sequence[str] | None, int], Iterator[Records]]
    # What messages call a record's place.
    unit: str = "line"
    # A table's schema gives every record the keys of all, as nulls.
    columnar: bool = False
