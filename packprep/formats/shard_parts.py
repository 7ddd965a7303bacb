"""Reads a part of a shard from its file, without mapping or downloading the rest.

`ArrayLocations` remembers where each array lies in the file, and reads any slice of one.
`UnmappedShard` reads single rows with it, and `SegmentTable` the columns that describe segments.
"""

import mmap
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from packprep.formats.checksums import CheckedFile, ChecksumList, Checksums
from packprep.formats.columns import (
    DOC_IDS,
    DOC_OFFSETS,
    INPUT_IDS,
    LOSS_MASK,
    PREFIX_LENGTHS,
    Column,
)
from packprep.formats.manifest import Manifest, ShardInfo
from packprep.formats.segments import starts_of
from packprep.formats.shard import Bits, Shard, lengths_between, parse_shard, unreadable_shard
from packprep.storage.checksum import reading
from packprep.storage.paths import Location, read_range

_REMOTE_READERS = 8
# Arrow's header takes less than this for each column.
_HEADER_BYTES_PER_COLUMN = 1024
# A kept column may be named "token_offsets", but no column's name is a tuple.
_TOKEN_OFFSETS = (INPUT_IDS.name, "offsets")
_SEGMENT_OFFSETS = (DOC_IDS.name, "offsets")
_BYTE = np.dtype(np.uint8)

_ArrayName = str | tuple[str, str]
_ReadRange = Callable[[int, int], bytes]
_Result = TypeVar("_Result")


class _ArrayTypes(NamedTuple):
    """Which arrays a shard has. Many shards share one of these."""

    # For each array, its index among `ArrayLocations._starts`, and its type.
    by_name: dict[_ArrayName, tuple[int, np.dtype]]
    per_token: tuple[str, ...]
    per_segment: tuple[str, ...]


@cache
def _array_types(
    dtypes: tuple[np.dtype, ...], per_token: tuple[str, ...], per_segment: tuple[str, ...]
) -> _ArrayTypes:
    names: list[_ArrayName] = [_TOKEN_OFFSETS, _SEGMENT_OFFSETS, "cu_seqlens"]
    names += per_token + per_segment
    return _ArrayTypes(dict(zip(names, enumerate(dtypes), strict=True)), per_token, per_segment)


class ArrayLocations:
    """Where each of a shard's arrays starts in its file. A process may hold 300,000 of these."""

    __slots__ = ("_starts", "segment_count", "token_count", "types")

    def __init__(self, shard: Shard) -> None:
        offsets = map(np.asarray, (shard.token_offsets, shard.segment_offsets, shard.cu_seqlens))
        arrays = [*offsets, *shard.per_token.values(), *shard.per_segment.values()]
        dtypes = tuple(array.dtype for array in arrays)
        self.types = _array_types(dtypes, tuple(shard.per_token), tuple(shard.per_segment))
        stored = (array.packed if isinstance(array, Bits) else array for array in arrays)
        self._starts = tuple(np.asarray(array).ctypes.data - shard.address for array in stored)
        self.token_count = len(shard.per_token[INPUT_IDS.name])
        self.segment_count = len(shard.per_segment[DOC_IDS.name])

    def read(self, read_range: _ReadRange, name: _ArrayName, start: int, stop: int) -> np.ndarray:
        """Reads `array[start:stop]`, through a function that reads a range of the file's bytes."""
        index, dtype = self.types.by_name[name]
        origin = self._starts[index]
        if dtype.kind == "b":
            first_byte, last_byte = start // 8, (stop + 7) // 8
            data = read_range(origin + first_byte, origin + last_byte)
            packed = np.frombuffer(data, _BYTE, last_byte - first_byte)
            return Bits(packed.data, stop - 8 * first_byte)[start % 8 :]
        data = read_range(origin + start * dtype.itemsize, origin + stop * dtype.itemsize)
        return np.frombuffer(data, dtype, stop - start)


class UnmappedShard(ArrayLocations):
    """Reads single rows of a shard that was once mapped. A new mapping takes four times as long."""

    __slots__ = ("_checksums", "_path", "_seed")

    def __init__(self, shard: Shard, checksums: ChecksumList) -> None:
        super().__init__(shard)
        self._path = shard.path
        self._seed = shard.seed
        self._checksums = checksums

    def read_row(self, row: int) -> Shard:
        """Returns a shard that holds only a copy of this row."""
        try:
            file = os.open(self._path, os.O_RDONLY)
            try:
                return self._read_row(lambda start, stop: os.pread(file, stop - start, start), row)
            finally:
                os.close(file)
        except (OSError, ValueError) as error:
            raise unreadable_shard(self._path, error) from error

    def fetch_row(self, file: Location, row: int) -> Shard:
        """As `read_row`, from the shard's file in a store, with a request for each array."""
        try:
            return self._read_row(partial(read_range, file), row)
        except (OSError, ValueError) as error:
            raise unreadable_shard(self._path, error) from error

    def _read_row(self, pread: _ReadRange, row: int) -> Shard:
        start, stop = self.read(pread, _TOKEN_OFFSETS, row, row + 2).tolist()
        first, last = self.read(pread, _SEGMENT_OFFSETS, row, row + 2).tolist()
        if not (0 <= start < stop <= self.token_count and 0 <= first < last <= self.segment_count):
            raise ValueError(f"the boundaries of its row {row:,} are wrong")
        types = self.types
        return Shard(
            path=self._path,
            first_row=row,
            token_offsets=(0, stop - start),
            segment_offsets=(0, last - first),
            cu_seqlens=self.read(pread, "cu_seqlens", first + row, last + row + 1).data,
            per_token={name: self.read(pread, name, start, stop) for name in types.per_token},
            per_segment={name: self.read(pread, name, first, last) for name in types.per_segment},
            checksums=self._checksums.read(row, row + 1).tolist(),
            seed=self._seed,
        )


def read_header(file: CheckedFile, info: ShardInfo, columns: Sequence[Column]) -> Shard:
    """Returns a shard whose arrays are blank, but lie where the file's do."""
    # Arrow finds the arrays from its header alone, and blank pages take no memory.
    copy = mmap.mmap(-1, info.bytes)
    copy.write(file.read_range(0, _HEADER_BYTES_PER_COLUMN * (len(columns) + 2)))
    return parse_shard(pa.py_buffer(copy), file.path, info, columns)


class SegmentTable:
    """What the shard `number` says of its segments. Each column is read and checked when needed."""

    def __init__(self, checksums: Checksums, number: int, first_row: int) -> None:
        self.number = number
        self.first_row = first_row
        info = checksums.manifest.shards[number]
        self._rows = info.rows
        self._file = checksums.checked_file(info)
        self._arrays = ArrayLocations(read_header(self._file, info, checksums.manifest.columns))

    @cached_property
    def segment_offsets(self) -> np.ndarray:
        """Where each row's segments start, and where the last row's end."""
        return self._read(_SEGMENT_OFFSETS, self._rows + 1)

    @cached_property
    def doc_ids(self) -> np.ndarray:
        """Each segment's doc id."""
        return self._read(DOC_IDS.name, self._arrays.segment_count)

    @property
    def doc_offsets(self) -> np.ndarray:
        """Where each segment starts in its document."""
        return self._read(DOC_OFFSETS.name, self._arrays.segment_count)

    @cached_property
    def lengths(self) -> np.ndarray:
        """The tokens that each segment stores."""
        return lengths_between(self._read("cu_seqlens", self._arrays.segment_count + self._rows))

    @property
    def prefix_lengths(self) -> np.ndarray:
        """The tokens that each segment shares with an earlier one."""
        if PREFIX_LENGTHS.name not in self._arrays.types.per_segment:
            return np.zeros_like(self.lengths)
        return self._read(PREFIX_LENGTHS.name, self._arrays.segment_count)

    @cached_property
    def targets(self) -> np.ndarray:
        """Each segment's number of targets. Nothing predicts its first token."""
        if LOSS_MASK.name not in self._arrays.types.per_token:
            return self.lengths - 1
        mask = self._read(LOSS_MASK.name, self._arrays.token_count).view(np.uint8)
        starts = starts_of(self.lengths)
        return np.asarray(np.add.reduceat(mask, starts, dtype=np.int32) - mask[starts])

    def doc_ids_of(self, row: int) -> np.ndarray:
        """The doc ids in a row, which is counted from the start of the dataset."""
        index = row - self.first_row
        return self.doc_ids[self.segment_offsets[index] : self.segment_offsets[index + 1]]

    def sum_rows(self, per_segment: np.ndarray) -> np.ndarray:
        """Turns a count for each segment into a count for each row."""
        return np.add.reduceat(per_segment, self.segment_offsets[:-1], dtype=np.int32)

    def _read(self, name: _ArrayName, count: int) -> np.ndarray:
        return self._arrays.read(self._file.read_range, name, 0, count)


def read_segment_tables(
    folder: Location,
    manifest: Manifest,
    shards: Sequence[int],
    use: Callable[[SegmentTable], _Result],
) -> list[_Result]:
    """Calls `use` on each of these shards' tables, several at once if they are remote."""
    checksums = Checksums(folder, manifest)
    row_offsets = manifest.row_offsets

    def read(number: int) -> _Result:
        with reading(folder / manifest.shards[number].name, ValueError, LookupError):
            return use(SegmentTable(checksums, number, row_offsets[number]))

    if isinstance(folder, Path):
        return list(map(read, shards))
    with ThreadPoolExecutor(_REMOTE_READERS) as threads:
        return list(threads.map(read, shards))
