"""What every reader takes and gives."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from packprep.errors import PackprepError

# Input bytes decoded and tokenized at a time.
BATCH_BYTES = 2 << 20
# As a span's stop: the rest of the file, in any unit.
END = 1 << 62


@dataclass(frozen=True, kw_only=True)
class Form:
    """How a file was saved. It is told once, from the start, and then holds for every span."""

    compression: str | None = None
    encoding: str = "utf-8"
    newline: str = "\n"
    # The rest is for CSV. A table of one column has no delimiter.
    delimiter: str = ""
    quoted: bool = True
    # Many tab-separated files do not quote at all, and the user has not said that this one does.
    quotes_unsure: bool = False
    # Spaces follow each delimiter.
    spaced: bool = False
    header: tuple[str, ...] = ()
    header_line: int = 0

    @property
    def plain(self) -> bool:
        """The stored bytes are those that are parsed, so reading can start anywhere."""
        return self.compression is None and self.encoding == "utf-8" and self.newline != "\r"


@dataclass(frozen=True)
class Pieces:
    """Entries `start` to `stop` of an index among the working files. See regrouped.py."""

    work: str
    index: str
    start: int
    stop: int


@dataclass(frozen=True, kw_only=True)
class Span:
    """A run of whole records of one file. `start` and `stop` are in the reader's own unit."""

    # Absolute, or a URL. It may be a working copy of a part of the input.
    path: str
    format: str
    start: int
    stop: int
    bytes: int
    # What the user calls the input.
    name: str = ""
    form: Form = field(default_factory=Form)
    # Known only if the file was scanned to find this span.
    lines_before: int = 0
    last: bool = True
    # Columns of a table that are only counted, so that a fault in one spoils no row
    spare: tuple[str, ...] = ()
    # Of a built dataset: its manifest's checksum, and where the span's tokens were copied to
    version: str = ""
    pieces: Pieces | None = None

    def error(self, cause: str, line: int | None = None) -> PackprepError:
        """For a fault after which no further record can be found, so skipping is no way out."""
        place = "" if line is None else f", line {self.lines_before + line}"
        return PackprepError(f"{self.name or self.path}{place}: {cause}")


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


# (text that starts with a record, size, form) -> where the last record within `size` bytes ends,
# or else the first record, or 0 if even that is not whole.
Cut = Callable[[bytearray, int, Form], int]
# A block's values, and their lines
Parsed = tuple[list[Any], list[int]]


@dataclass(frozen=True, kw_only=True)
class Reader:
    # (span, the columns needed or None for all, batch bytes) -> batches
    read: Callable[[Span, Sequence[str] | None, int], Iterator[Records]]
    # For a plain file: (all of it, bytes wanted per span) -> (start, stop, bytes) of each span
    split: Callable[[Span, int], Iterator[tuple[int, int, int]]] | None = None
    # A file that `split` cannot divide is read through: text with `cut`, a table with `steps`,
    # which is like `read` but gives Arrow batches.
    cut: Cut | None = None
    steps: Callable[[Span, Sequence[str] | None, int], Iterator[Any]] | None = None
    # What messages call a record's place.
    unit: str = "line"
    # A table's schema gives every record the keys of all, as nulls.
    columnar: bool = False


def choose_cut(ends: Iterable[int], size: int) -> int:
    """A Cut's answer, from the ends of the records in order."""
    chosen = 0
    for end in ends:
        if end > size:
            return chosen or end
        chosen = end
    return chosen
