"""Checksums of the parts of a file, so that a reader can check just what it reads.

A file has a list of checksums: one for each row, or one for each block of bytes. The build stores
these lists end to end in checksums.bin:

    shard 0: rows, blocks | shard 1: rows, blocks | ... | rows.npy: rows | documents.parquet: blocks

A checksum is a little-endian 64-bit number. With H for XXH3-64, a file's seed is H of the text of
its `checksum` in the manifest, and the checksums are:

    a block of 64 KiB      H of its bytes, XOR the seed. A file's last block may be shorter.
    a row of a shard       H of its `cu_seqlens` and then of its other columns in order of name,
                           with a byte for each boolean, XOR the seed. Here the seed's text goes on
                           with each of those other columns' name and NumPy type: " doc_ids:<i8".
    an entry of rows.npy   the seed, plus the entry's five 32-bit words times the powers 1 to 5 of
                           0x9E3779B97F4A7C15, modulo 2**64.

The manifest's checksum of the whole file has the last word. Where a list is absent, as in datasets
of 0.1 and 0.2, or disagrees with what was read, the file is checked whole and the list is computed
from it. A machine's processes share such lists through its cache, which may be deleted at any time.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
from xxhash import xxh3_64_intdigest

from packprep.formats.manifest import CHECKSUMS, DOCUMENTS, ROW_COUNTS, Manifest
from packprep.storage.checksum import DamagedFile, FileInfo, stream_intact
from packprep.storage.paths import Location, default_cache_folder, read_range, write_whole

CHECKSUM_DTYPE = np.dtype("<u8")
BLOCK_BYTES = 1 << 16
# A smaller file is checked whole in under a millisecond, so its list is not worth caching.
_SMALLEST_CACHED_FILE = 1 << 20

# Such a function reads a whole file and yields its list, or raises DamagedFile if it has changed.
ComputeChecksums = Callable[[], Iterable[np.ndarray]]
_Parts = TypeVar("_Parts")


class Checksums:
    """Finds the list of checksums for any of a dataset's files."""

    def __init__(self, folder: Location, manifest: Manifest, cache: Path | None = None) -> None:
        self.folder = folder
        self.manifest = manifest
        self._cache = cache
        self._list_starts = _find_list_starts(manifest) if manifest.file(CHECKSUMS) else None

    def of_rows(self, info: FileInfo, compute: ComputeChecksums) -> "ChecksumList":
        """The checksums of the rows of a shard, or of rows.npy."""
        return self._find_list(info, "rows", compute)

    def checked_file(self, info: FileInfo) -> "CheckedFile":
        """Opens a shard or documents.parquet, to read ranges of its bytes."""
        compute = partial(compute_block_checksums, self.folder, info)
        return CheckedFile(self.folder / info.name, info, self._find_list(info, "blocks", compute))

    def _find_list(
        self, info: FileInfo, unit: Literal["rows", "blocks"], compute: ComputeChecksums
    ) -> "ChecksumList":
        cache_file = None
        if info.bytes >= _SMALLEST_CACHED_FILE:
            cache = self._cache or default_cache_folder()
            cache_file = cache / "checksums" / f"{info.cache_key}.{unit}"
        checksums = ChecksumList(self.folder, info.name, compute, cache_file, list_file=cache_file)
        if self._list_starts is not None:
            checksums.list_file = self.folder / CHECKSUMS
            checksums.list_start = self._list_starts[info.name, unit]
        return checksums


def _find_list_starts(manifest: Manifest) -> dict[tuple[str, str], int]:
    """The byte of checksums.bin at which each list starts, by its file's name and its unit."""
    starts = {}
    count = 0
    for shard in manifest.shards:
        starts[shard.name, "rows"] = count * CHECKSUM_DTYPE.itemsize
        starts[shard.name, "blocks"] = (count + shard.rows) * CHECKSUM_DTYPE.itemsize
        count += shard.rows + _count_blocks(shard.bytes)
    starts[ROW_COUNTS, "rows"] = count * CHECKSUM_DTYPE.itemsize
    starts[DOCUMENTS, "blocks"] = (count + manifest.rows) * CHECKSUM_DTYPE.itemsize
    return starts


@dataclass(slots=True, eq=False)
class ChecksumList:
    """The checksums of the parts of the file `folder / name`. It keeps no file open."""

    folder: Location
    name: str
    compute: ComputeChecksums
    # A computed list is saved here. Where it cannot be, it stays in memory.
    cache_file: Path | None
    in_memory: np.ndarray | None = None
    # Otherwise the list is read from this file and byte: checksums.bin, or the cache's file.
    list_file: Location | None = None
    list_start: int = 0

    def read(self, start: int, stop: int) -> np.ndarray:
        """The checksums of the parts from `start` to `stop`."""
        return self._look_up(slice(start, stop))

    def read_checked(
        self,
        which: slice | np.ndarray,
        read_parts: Callable[[], _Parts],
        hash_parts: Callable[[_Parts], np.ndarray],
    ) -> _Parts:
        """Returns `read_parts()`, once its hashes match the checksums that `which` selects."""

        def read_and_compare() -> _Parts:
            try:
                parts = read_parts()
            except (OSError, ValueError) as error:
                raise DamagedFile.unreadable(self.folder / self.name, error) from error
            if not np.array_equal(hash_parts(parts), self._look_up(which)):
                raise DamagedFile.changed(self.folder, self.name)
            return parts

        try:
            return read_and_compare()
        except DamagedFile:
            self.recompute()  # The list may be what is damaged. If the file is, this raises.
        return read_and_compare()

    def recompute(self) -> np.ndarray:
        """Checks the whole file, and replaces the list with one that is computed from it."""
        checksums = np.concatenate(list(self.compute()))
        self.in_memory = checksums
        if self.cache_file is not None:
            with suppress(OSError):
                self.cache_file.parent.mkdir(parents=True, exist_ok=True)
                write_whole(self.cache_file, checksums.tobytes())
                self.list_file, self.list_start = self.cache_file, 0
                self.in_memory = None
        return checksums

    def _look_up(self, which: slice | np.ndarray) -> np.ndarray:
        if self.in_memory is not None:
            return self.in_memory[which]
        if self.list_file is not None:
            with suppress(OSError, ValueError):  # The list may be absent, or cut short.
                return read_entries(self.list_file, self.list_start, CHECKSUM_DTYPE, which)
        return self.recompute()[which]


def read_entries(
    file: Location, array_start: int, dtype: np.dtype, which: slice | np.ndarray
) -> np.ndarray:
    """Reads `array[which]` of an array that starts at this byte. Indexes need a local file.

    It raises ValueError if the file is too short.
    """
    if isinstance(which, slice):
        start = array_start + which.start * dtype.itemsize
        stop = array_start + which.stop * dtype.itemsize
        return np.frombuffer(read_range(file, start, stop), dtype, which.stop - which.start)
    count = int(which.max(initial=0)) + 1
    return np.asarray(np.memmap(str(file), dtype, "r", array_start, count)).take(which)


@dataclass(frozen=True)
class CheckedFile:
    """A file of which any range can be read, and is checked block by block."""

    path: Location
    info: FileInfo
    checksums: ChecksumList

    def read_range(self, start: int, stop: int) -> bytes:
        """Reads the blocks that hold these bytes, checks them, and returns the bytes."""
        stop = min(stop, self.info.bytes)
        if start >= stop:
            return b""
        blocks = slice(start // BLOCK_BYTES, _count_blocks(stop))
        blocks_start = blocks.start * BLOCK_BYTES
        blocks_stop = min(blocks.stop * BLOCK_BYTES, self.info.bytes)
        data = self.checksums.read_checked(
            blocks,
            partial(read_range, self.path, blocks_start, blocks_stop),
            partial(_hash_blocks, seed=seed_of(self.info)),
        )
        return data[start - blocks_start : stop - blocks_start]


def compute_block_checksums(folder: Location, info: FileInfo) -> Iterator[np.ndarray]:
    """Yields the checksums of all of a file's blocks, and raises if the file has changed."""
    for data in stream_intact(folder, info, 64 * BLOCK_BYTES):
        yield _hash_blocks(data, seed_of(info))


def seed_of(info: FileInfo, column_types: str = "") -> int:
    """The number that ties a list to its file, so that another dataset's pair does not pass."""
    return xxh3_64_intdigest((info.checksum + column_types).encode())


def _hash_blocks(data: bytes, seed: int) -> np.ndarray:
    view = memoryview(data)
    blocks = (view[start : start + BLOCK_BYTES] for start in range(0, len(data), BLOCK_BYTES))
    return np.array([xxh3_64_intdigest(block) ^ seed for block in blocks], CHECKSUM_DTYPE)


def _count_blocks(size: int) -> int:
    return (size + BLOCK_BYTES - 1) // BLOCK_BYTES
