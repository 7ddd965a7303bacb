"""The working files of one encoded chunk.

segments    a record of `segment_dtype` for each, with its values of the per-segment columns
column0 ..  one for each per-token column: the values of all the chunk's documents, end to end
records     a RECORD for each record that was read
texts       a JSON line of `RecordTexts` for each batch
"""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from packprep.formats.columns import Column
from packprep.storage.paths import Location, read_range

SEGMENTS, RECORDS, TEXTS = "segments", "records", "texts"
RECORD = np.dtype(
    [("part", "i4"), ("line", "i8"), ("length", "i8"), ("kept", "i8"), ("split", "?")]
)


def segment_dtype(columns: Sequence[Column]) -> np.dtype:
    """`start` is in the chunk's tokens. `sequence` counts those that must share a row, from 0."""
    own = [(column.name, column.dtype) for column in columns if column.per == "segment"]
    places = [("start", "i8"), ("length", "i8"), ("sequence", "u2"), ("chunk", "u2")]
    return np.dtype([*places, ("columns", own)])


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """An encoded chunk."""

    folder: str
    # Ends each file's name, where one folder has several sets of files.
    suffix: int = 0
    first_doc: int = 0
    segments: int
    # Of any one document
    most_sequences: int
    # The per-token columns that it has a file of, with the type of their values there
    token_columns: dict[str, str]

    def file(self, name: str) -> str:
        return f"{self.folder}/{name}-{self.suffix}"

    def token_files(self) -> dict[str, str]:
        return {name: self.file(f"column{n}") for n, name in enumerate(self.token_columns)}


@dataclass(frozen=True)
class Origin:
    """Where an encoded chunk's records came from."""

    chunk: Chunk
    # For each of its parts: the file, and the lines of that file before the part.
    paths: list[str]
    lines_before: list[int]


class RecordTexts(msgspec.Struct):
    """What is text about a batch's records."""

    records: int
    kind: str
    ids: list[str | None] | None
    reasons: dict[int, str]
    details: dict[int, str]
    # For repacked documents, the files that they first came from. `part` then indexes these.
    sources: list[str] | None = None


def read_array(file: Location, dtype: np.dtype, start: int, stop: int) -> np.ndarray:
    data = read_range(file, int(start) * dtype.itemsize, int(stop) * dtype.itemsize)
    return np.frombuffer(data, dtype, stop - start)
