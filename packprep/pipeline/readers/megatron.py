"""Megatron's token files: NAME.bin holds the ids, and NAME.idx where each sequence lies."""

import struct
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from packprep.errors import PackprepError
from packprep.pipeline.readers import limits
from packprep.pipeline.readers.base import Reader, Records, Span
from packprep.storage.paths import as_location, read_range

# Magic, version, type code, sequences, entries in the list of documents' first sequences
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\x00\x00"
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# Documents looked up at a time
_STEP = 1 << 16


def index_path(tokens_path: str) -> str:
    return tokens_path.removesuffix(".bin") + ".idx"


class _Index:
    """Read by ranges, since it can be gigabytes and far away."""

    def __init__(self, path: str, name: str) -> None:
        self.file, self.name = as_location(index_path(path)), name or path
        header = read_range(self.file, 0, _HEADER.size).ljust(_HEADER.size)
        magic, version, code, self.sequences, self.entries = _HEADER.unpack(header)
        self._require(magic == _MAGIC and version == 1, "the .idx file has an unknown header")
        self._require(code in _TYPES, "they do not hold whole numbers")
        self.type = np.dtype(_TYPES[code])
        self.pointers_at = _HEADER.size + 4 * self.sequences
        self.entries_at = self.pointers_at + 8 * self.sequences
        whole = self.entries and self.file.stat().st_size >= self.entries_at + 8 * self.entries
        self._require(whole, "the .idx file is cut off")
        self.ended = int(self._numbers(self.entries_at, "<i8", self.entries - 1, self.entries)[0])
        first = self._numbers(self.entries_at, "<i8", 0, 1)[0]
        self._require(first == 0 <= self.ended <= self.sequences, "documents are out of order")
        # A writer that never calls end_document means each sequence to be one.
        self.documents = self.entries - 1 + self.sequences - self.ended
        self.stored = as_location(path).stat().st_size
        edges = [self.bounds(d, d)[0] for d in (0, self.documents)]
        self._require(edges == [0, self.stored], "the .bin file is not as long as the .idx says")

    def _require(self, holds: object, otherwise: str) -> None:
        if not holds:
            raise PackprepError(
                f"{self.name}: not a whole pair of Megatron token files ({otherwise}). "
                "Copy or write both again."
            )

    def _numbers(self, at: int, type: str, start: int, stop: int) -> np.ndarray:
        width = np.dtype(type).itemsize
        return np.frombuffer(read_range(self.file, at + width * start, at + width * stop), type)

    def bounds(self, start: int, stop: int) -> np.ndarray:
        """Where in the .bin file documents `start` to `stop` begin, both included."""
        listed = self._numbers(
            self.entries_at, "<i8", min(start, self.entries), min(stop + 1, self.entries)
        )
        unlisted = np.arange(max(start, self.entries), stop + 1) - self.entries + 1 + self.ended
        firsts = np.concatenate([listed, unlisted])
        ordered = firsts.min() >= 0 and firsts.max() <= self.sequences
        self._require(ordered and (np.diff(firsts) >= 0).all(), "documents are out of order")
        if not self.sequences:
            return np.zeros_like(firsts)
        low, high = (
            min(int(firsts[0]), self.sequences - 1),
            min(int(firsts[-1]) + 1, self.sequences),
        )
        sizes = self._numbers(_HEADER.size, "<i4", low, high).astype(np.int64) * self.type.itemsize
        pointers = self._numbers(self.pointers_at, "<i8", low, high)
        edges = pointers[0] + np.concatenate([[0], np.cumsum(sizes)])
        inside = sizes.min() >= 0 and 0 <= pointers[0] < 1 << 62
        self._require(inside and np.array_equal(edges[:-1], pointers), "sequences are out of order")
        self._require(edges[-1] <= self.stored, "the .bin file is not as long as the .idx says")
        return np.asarray(edges[firsts - low])

    def runs(self, start: int, stop: int, size: int) -> Iterator[np.ndarray]:
        """The bounds of runs of documents that fill about `size` bytes."""
        for first in range(start, stop, _STEP):
            bounds, at = self.bounds(first, min(first + _STEP, stop)), 0
            while at + 1 < len(bounds):
                end = max(int(np.searchsorted(bounds, bounds[at] + size, "right")) - 1, at + 1)
                yield bounds[at : end + 1]
                at = end


def _split(span: Span, chunk_bytes: int) -> Iterator[tuple[int, int, int]]:
    index, start = _Index(span.path, span.name), 0
    for bounds in index.runs(0, index.documents, chunk_bytes):
        yield start, start + len(bounds) - 1, int(bounds[-1] - bounds[0])
        start += len(bounds) - 1


def _read(span: Span, columns: Sequence[str] | None, batch_bytes: int) -> Iterator[Records]:
    index, count, done = _Index(span.path, span.name), 0, 0
    for bounds in index.runs(span.start, min(span.stop, index.documents), batch_bytes):
        first, size = int(bounds[0]), int(bounds[-1] - bounds[0])
        values: list[object] = [limits.TOO_LARGE]
        if size <= limits.RECORD_BYTES:
            ids = np.frombuffer(read_range(as_location(span.path), first, first + size), index.type)
            edges = ((bounds - first) // index.type.itemsize).tolist()
            values = [{"input_ids": ids[a:b]} for a, b in pairwise(edges)]
        lines = range(count + 1, count + len(values) + 1)
        count, done = count + len(values), done + size
        yield Records(values=values, lines=lines, lines_read=count, bytes_read=done)


MEGATRON = Reader(split=_split, read=_read, unit="document")
