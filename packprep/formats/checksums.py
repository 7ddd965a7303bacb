"""Checksums of the parts of a file, so that a reader can check just what it reads.

A file has a list of checksums: one for each row, or one for each block of bytes. The build stores
these lists end to end in checksums.bin:

    shard 0: rows, blocks | shard 1: rows, blocks | ... | rows.npy: rows | documents.parquet: blocks

The manifest's checksum of the whole file has the last word. Where a list is absent, as in datasets
of 0.1 and 0.2, or disagrees with what was read, the file is checked whole and the list is computed
from it. A machine's processes share such lists through its cache.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import xxhash

from packprep.formats.manifest import CHECKSUMS, DOCUMENTS, ROW_COUNTS, Manifest
from packprep.storage.checksum import (
    DamagedFile,
    FileInfo,
    as_checksum,
    changed_file,
    unreadable_file,
)
from packprep.storage.paths import Location, default_cache_folder, read_range, write_whole

CHECKSUM = np.dtype("<u8")
BLOCK_BYTES = 1 << 16
# A smaller file is checked whole in under a millisecond, so its list is not worth caching.
_SMALLEST_CACHED_FILE = 1 << 20
_T = TypeVar("_T")
# Reads a whole file, and gives its list in pieces. It raises DamagedFile if the file has changed.
Compute = Callable[[], Iterable[np.ndarray]]


def seed_of(info: FileInfo, layout: str = "") -> int:
    """Ties a list to its file, so that another dataset's file does not pass with its own list."""
    return xxhash.xxh3_64_intdigest((info.checksum + layout).encode())


def read_in_pieces(folder: Location, info: FileInfo, first: int, size: int) -> Iterator[bytes]:
    """The file from byte `first` on. After the last piece, it raises if the file has changed."""
    try:
        with (folder / info.name).open("rb") as file:
            digest = xxhash.xxh3_128(file.read(first))
            for piece in iter(partial(file.read, size), b""):
                digest.update(piece)
                yield piece
            size_read = file.tell()
    except OSError as error:
        raise unreadable_file(folder / info.name, error) from error
    if (size_read, as_checksum(digest)) != (info.bytes, info.checksum):
        raise changed_file(folder, info.name)


def compute_block_checksums(folder: Location, info: FileInfo) -> Iterator[np.ndarray]:
    for piece in read_in_pieces(folder, info, 0, 64 * BLOCK_BYTES):
        yield _hash_blocks(piece, seed_of(info))


def _hash_blocks(data: bytes, seed: int) -> np.ndarray:
    view = memoryview(data)
    blocks = (view[start : start + BLOCK_BYTES] for start in range(0, len(data), BLOCK_BYTES))
    return np.array([xxhash.xxh3_64_intdigest(block) ^ seed for block in blocks], CHECKSUM)


def _count_blocks(size: int) -> int:
    return (size + BLOCK_BYTES - 1) // BLOCK_BYTES


class ChecksumList:
    """One file's checksums. It keeps no file open."""

    __slots__ = ("_cache_file", "_compute", "_file", "_in_memory", "_start")

    def __init__(
        self, stored: tuple[Location, int] | None, cache_file: Path | None, compute: Compute
    ) -> None:
        """`stored` is checksums.bin and the byte at which this list starts there."""
        self._file: Location | None
        self._file, self._start = stored or (cache_file, 0)
        self._cache_file, self._compute = cache_file, compute
        self._in_memory: np.ndarray | None = None

    def read(self, start: int, stop: int) -> np.ndarray:
        def from_file(file: Location) -> np.ndarray:
            first, last = (self._start + index * CHECKSUM.itemsize for index in (start, stop))
            return np.frombuffer(read_range(file, first, last), CHECKSUM, stop - start)

        return self._look_up(from_file, slice(start, stop))

    def take(self, indexes: np.ndarray) -> np.ndarray:
        """For a local dataset only."""

        def from_file(file: Location) -> np.ndarray:
            count = int(indexes.max(initial=0)) + 1
            return np.asarray(np.memmap(str(file), CHECKSUM, "r", self._start, count))[indexes]

        return self._look_up(from_file, indexes)

    def _look_up(
        self, from_file: Callable[[Location], np.ndarray], which: slice | np.ndarray
    ) -> np.ndarray:
        if self._in_memory is not None:
            return self._in_memory[which]
        if self._file is not None:
            with suppress(OSError, ValueError):  # The list is absent, or cut short.
                return from_file(self._file)
        return self.recompute()[which]

    def recompute(self) -> np.ndarray:
        """Checks the whole file, and takes the list from it."""
        checksums = self._in_memory = np.concatenate(list(self._compute()))
        if self._cache_file is not None:
            with suppress(OSError):  # Without a cache, each process keeps the list itself.
                self._cache_file.parent.mkdir(parents=True, exist_ok=True)
                write_whole(self._cache_file, checksums.tobytes())
                self._file, self._start, self._in_memory = self._cache_file, 0, None
        return checksums

    def confirm(self, read_and_compare: Callable[[], _T]) -> _T:
        """Runs a read that raises DamagedFile on a difference, which may be the list's fault."""
        try:
            return read_and_compare()
        except DamagedFile:
            self.recompute()
        return read_and_compare()


class CheckedFile:
    """A file of which any range can be read, and is checked block by block."""

    def __init__(self, folder: Location, info: FileInfo, blocks: ChecksumList) -> None:
        self._folder, self._info, self._blocks = folder, info, blocks
        self.size = info.bytes

    def read_range(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size)
        if start >= stop:
            return b""
        first, last = start // BLOCK_BYTES, _count_blocks(stop)
        data = self._blocks.confirm(partial(self._read_blocks, first, last))
        return data[start - first * BLOCK_BYTES : stop - first * BLOCK_BYTES]

    def _read_blocks(self, first: int, last: int) -> bytes:
        expected, path = self._blocks.read(first, last), self._folder / self._info.name
        try:
            data = read_range(path, first * BLOCK_BYTES, min(last * BLOCK_BYTES, self.size))
        except OSError as error:
            raise unreadable_file(path, error) from error
        if not np.array_equal(_hash_blocks(data, seed_of(self._info)), expected):
            raise changed_file(self._folder, self._info.name)
        return data


class Checksums:
    """Finds the lists of a dataset's files."""

    def __init__(self, folder: Location, manifest: Manifest, cache: Path | None = None) -> None:
        self.folder, self.manifest, self._cache = folder, manifest, cache
        self._starts = _find_starts(manifest) if manifest.file(CHECKSUMS) else None

    def of_rows(self, info: FileInfo, compute: Compute) -> ChecksumList:
        """For a shard, or for rows.npy."""
        return self._find(info, "rows", compute)

    def checked_file(self, info: FileInfo) -> CheckedFile:
        """For a shard, or for documents.parquet."""
        blocks = self._find(info, "blocks", partial(compute_block_checksums, self.folder, info))
        return CheckedFile(self.folder, info, blocks)

    def _find(self, info: FileInfo, unit: str, compute: Compute) -> ChecksumList:
        stored = cache_file = None
        if self._starts is not None:
            stored = self.folder / CHECKSUMS, self._starts[info.name, unit]
        if info.bytes >= _SMALLEST_CACHED_FILE:
            cache = self._cache or default_cache_folder()
            cache_file = cache / "checksums" / f"{info.cache_key}.{unit}"
        return ChecksumList(stored, cache_file, compute)


def _find_starts(manifest: Manifest) -> dict[tuple[str, str], int]:
    """The byte of checksums.bin at which each list starts, by its file's name and its unit."""
    starts, count = {}, 0
    for shard in manifest.shards:
        starts[shard.name, "rows"] = count * CHECKSUM.itemsize
        starts[shard.name, "blocks"] = (count + shard.rows) * CHECKSUM.itemsize
        count += shard.rows + _count_blocks(shard.bytes)
    starts[ROW_COUNTS, "rows"] = count * CHECKSUM.itemsize
    starts[DOCUMENTS, "blocks"] = (count + manifest.rows) * CHECKSUM.itemsize
    return starts
