"""The working files of one encoded chunk."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from packprep.storage.paths import Location, read_range

IDS = "ids"
MASK = "mask"
SEGMENTS = "segments"
RECORDS = "records"
# One JSON line of Labels for each batch.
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
    id_type: str
    masked: bool


class Labels(msgspec.Struct):
    """What is text about a batch's records."""

    records: int
    kind: str
    ids: list[str | None] | None
    reasons: dict[int, str]
    details: dict[int, str]
    # For repacked documents, the files that they first came from. `part` then indexes these.
    sources: list[str] | None = None


class ChunkWriter(ExitStack):
    def __init__(self, folder: Path, masked: bool) -> None:
        super().__init__()
        names = (IDS, SEGMENTS, RECORDS, LABELS, *[MASK] * masked)
        self._files = {name: self.enter_context((folder / name).open("wb")) for name in names}

    def append(self, name: str, data: Any) -> None:
        self._files[name].write(data)


def read_rows(file: Location, dtype: np.dtype, start: int, stop: int) -> np.ndarray:
    data = read_range(file, int(start) * dtype.itemsize, int(stop) * dtype.itemsize)
    return np.frombuffer(data, dtype, stop - start)
