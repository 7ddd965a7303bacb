"""What every reader takes and gives: a `Span` of a file goes in, and `Records` come out.

    Span(path="a.jsonl", start=0, stop=28)   ->   values [{"text": "a"}, {"text": "b"}]
                                                  lines  [1, 2]

A fault that spoils one record gives an `Unreadable` in its place, which the build can skip. A
fault that hides the records after it is raised.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

from packprep.errors import PackprepError

# A build decodes and tokenizes this much input at a time.
BATCH_BYTES = 2 << 20
# This much of a file's start tells its format and the shape of its records.
HEAD_BYTES = 1 << 16
# A larger record is refused before it fills the memory. In JSON, 100 MB of text can take 300 MB.
MAX_RECORD_BYTES = 512 << 20
# A span with this stop runs to the end of its file, whatever its unit is.
END_OF_FILE = 1 << 62

SKIP_HINT = "To count and skip such records, pass --on-bad-record skip."


@dataclass(frozen=True, kw_only=True)
class FileForm:
    """How a file was saved. This is found once, from its start, and holds for all its spans."""

    compression: str | None = None
    encoding: str = "utf-8"
    newline: str = "\n"

    # The other fields describe a CSV file. One with a single column has no delimiter.
    delimiter: str = ""
    space_after_delimiter: bool = False
    quoted: bool = True
    # Many tab-separated files do not quote at all, so only the user can settle that one does.
    quoting_is_guessed: bool = False
    header: tuple[str, ...] = ()
    header_line: int = 0

    @property
    def plain(self) -> bool:
        """Whether the stored bytes can be parsed as they are, so reading can start anywhere."""
        return self.compression is None and self.encoding == "utf-8" and self.newline != "\r"


@dataclass(frozen=True)
class RegroupedRange:
    """The entries of a working file, `index`, that locate a span's segments. See dataset.py."""

    work: str
    index: str
    start: int
    stop: int


@dataclass(frozen=True, kw_only=True)
class Span:
    """A run of whole records of one file."""

    # The path is absolute, or a URL. It may name a working copy of a part of the input.
    path: str
    # Messages call the input by this name.
    name: str = ""
    format: str
    form: FileForm = FileForm()
    # The reader decides what these count: bytes of text, rows, row groups or documents.
    start: int = 0
    stop: int = END_OF_FILE
    bytes: int
    # These two are known only if the file was read through to find the span.
    lines_before: int = 0
    ends_file: bool = True
    # These columns of a table are only counted, so a fault in one of them spoils no row.
    spare: tuple[str, ...] = ()
    # These columns should hold lists of whole numbers, which a reader may give as NumPy arrays.
    number_lists: tuple[str, ...] = ()
    # The checksum of a built dataset's manifest or of an index, under which that is cached
    version: str = ""
    # The place of a built dataset's regrouped segments
    pieces: RegroupedRange | None = None

    def error(self, cause: str, line: int | None = None) -> PackprepError:
        """The error for a fault that cannot be skipped. `line` counts from the span's start."""
        place = "" if line is None else f", line {self.lines_before + line}"
        return PackprepError(f"{self.name or self.path}{place}: {cause}")


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a record that could not be decoded."""

    cause: str


TOO_LARGE = Unreadable(f"the record is over {MAX_RECORD_BYTES >> 20} MiB, the limit. Split it.")


@dataclass(frozen=True, kw_only=True)
class Records:
    """One batch of a span's records."""

    values: list[Any]
    # A value's line or row counts from 1 at the start of the span.
    lines: Sequence[int]
    # These count the lines and the stored bytes of this batch and of the span's earlier ones.
    lines_read: int
    bytes_read: int


class Reader(ABC):
    """Reads the files of one format. It has no state, so all files and threads share it."""

    # Messages use this word for a record's place.
    unit = "line"
    # In a columnar format every record has the keys of all records, if only as nulls.
    columnar = False
    # A reader that overrides `split` sets this.
    splittable = False

    @abstractmethod
    def read(
        self, span: Span, columns: Sequence[str] | None, batch_bytes: int
    ) -> Generator[Records]:
        """The span's records in batches. With `columns`, it may leave all other columns out."""

    def split(self, file: Span, size: int) -> list[Span]:
        """Spans of about `size` bytes that cover a plain file, found without reading it through."""
        return [file]
