"""What a shard says of its segments. Only the blocks that say so are read, and not its tokens."""

import mmap
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa

from packprep.formats.checksums import Checksums
from packprep.formats.columns import DOC_IDS, LOSS_MASK
from packprep.formats.manifest import Manifest
from packprep.formats.segments import starts_of
from packprep.storage.checksum import unreadable_file
from packprep.storage.paths import Location

_T = TypeVar("_T")
_REMOTE_READERS = 8


class Outline:
    def __init__(self, checksums: Checksums, number: int, first_row: int) -> None:
        self.number, self.first_row = number, first_row
        self._file = checksums.checked_file(checksums.manifest.shards[number])
        # Arrow finds the columns from the head alone. Pages that stay blank take no memory.
        self._copy = mmap.mmap(-1, self._file.size)
        self._whole = pa.py_buffer(self._copy)
        self._fetch(0, min(self._file.size, 1024 * (len(checksums.manifest.columns) + 2)))
        self._batch = pa.ipc.open_stream(self._whole).read_next_batch()

    @cached_property
    def segment_offsets(self) -> np.ndarray:
        """Where each row's segments start, and where the last row's end."""
        rows = self._batch.num_rows
        return np.frombuffer(self._filled(self._batch[DOC_IDS.name].buffers()[1]), "i4", rows + 1)

    @cached_property
    def doc_ids(self) -> np.ndarray:
        return self._values(DOC_IDS.name)

    @cached_property
    def targets(self) -> np.ndarray:
        """Of each segment. Nothing predicts its first token."""
        steps = np.diff(self._values("cu_seqlens"))
        lengths = steps[steps > 0]  # Between rows the boundaries fall back to 0.
        if LOSS_MASK.name not in self._batch.schema.names:
            return lengths - 1
        mask, starts = self._values(LOSS_MASK.name), starts_of(lengths)
        return np.asarray(np.add.reduceat(mask, starts, dtype=np.int32) - mask[starts])

    def doc_ids_of(self, row: int) -> np.ndarray:
        """`row` is counted through the whole dataset."""
        start, stop = self.segment_offsets[row - self.first_row :][:2]
        return self.doc_ids[start:stop]

    def sum_rows(self, of_segments: np.ndarray) -> np.ndarray:
        return np.add.reduceat(of_segments, self.segment_offsets[:-1], dtype=np.int32)

    def _values(self, name: str) -> np.ndarray:
        values = self._batch[name].values
        data = self._filled(values.buffers()[1])
        if pa.types.is_boolean(values.type):
            return np.unpackbits(np.frombuffer(data, "u1"), count=len(values), bitorder="little")
        return np.frombuffer(data, str(values.type), len(values))

    def _filled(self, buffer: pa.Buffer) -> pa.Buffer:
        start = buffer.address - self._whole.address
        self._fetch(start, start + buffer.size)
        return buffer

    def _fetch(self, start: int, stop: int) -> None:
        self._copy[start:stop] = self._file.read_range(start, stop)


def read_outlines(
    folder: Location, manifest: Manifest, shards: Sequence[int], use: Callable[[Outline], _T]
) -> list[_T]:
    """What `use` makes of each of these shards' outlines."""
    first_rows = starts_of(np.array([info.rows for info in manifest.shards])).tolist()
    checksums = Checksums(folder, manifest)

    def read(number: int) -> _T:
        try:
            return use(Outline(checksums, number, first_rows[number]))
        except (OSError, ValueError, LookupError, StopIteration, pa.ArrowException) as error:
            raise unreadable_file(folder / manifest.shards[number].name, error) from error

    if isinstance(folder, Path):
        return list(map(read, shards))
    with ThreadPoolExecutor(_REMOTE_READERS) as threads:
        return list(threads.map(read, shards))
