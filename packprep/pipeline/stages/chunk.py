"""The working files of one encoded chunk."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

IDS = "ids"
MASK = "mask"
SEGMENTS = "segments"
RECORDS = "records"
# One JSON line a batch: the users' ids, and the reasons for dropping.
LABELS = "labels.jsonl"

SEGMENT = np.dtype(
    [("start", "i8"), ("length", "i8"), ("doc", "i8"), ("offset", "i8"), ("desirable", "?")]
)
RECORD = np.dtype(
    [("part", "i4"), ("line", "i8"), ("length", "i8"), ("kept", "i8"), ("split", "?")]
)


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """An encoded chunk's place in the whole input."""

    name: str
    first_doc: int
    segments: int
    # For each of its parts: the file, and the lines of that file before the part.
    parts: list[tuple[str, int]]


class Labels(msgspec.Struct):
    records: int
    ids: list[str | None] | None
    reasons: dict[int, str]
    details: dict[int, str]


class ChunkWriter(ExitStack):
    def __init__(self, folder: Path, masked: bool) -> None:
        super().__init__()
        names = (IDS, SEGMENTS, RECORDS, LABELS, *[MASK] * masked)
        self._files = {name: self.enter_context((folder / name).open("wb")) for name in names}

    def append(self, name: str, data: Any) -> None:
        self._files[name].write(data)


def write_chunk_list(path: Path, chunks: list[Chunk]) -> None:
    path.write_bytes(msgspec.json.encode(chunks))


def read_chunk_list(path: Path) -> list[Chunk]:
    return msgspec.json.decode(path.read_bytes(), type=list[Chunk])


def read_rows(path: Path, dtype: np.dtype, start: int, stop: int) -> np.ndarray:
    return np.fromfile(path, dtype, stop - start, offset=start * dtype.itemsize)
