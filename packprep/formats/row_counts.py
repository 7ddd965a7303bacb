"""rows.npy: counts for every row of the dataset, readable without touching tokens."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from packprep.formats.checksums import CHECKSUM, Checksums, read_in_pieces, seed_of
from packprep.formats.manifest import ROW_COUNTS
from packprep.storage.checksum import FileInfo, changed_file, unreadable_file
from packprep.storage.paths import Location, read_range

ROW_DTYPE = np.dtype(
    [("tokens", "<i4"), ("targets", "<i4"), ("segments", "<i4"), ("squared_lengths", "<i8")]
)
_PAGE_ROWS = 1 << 16
# The first five powers of an odd number, modulo 2**64. Datasets depend on them.
_MULTIPLIERS = np.array([pow(0x9E3779B97F4A7C15, n, 2**64) for n in range(1, 6)], CHECKSUM)


def write_row_counts(path: Path, parts: Iterable[np.ndarray], rows: int) -> None:
    header = {"descr": ROW_DTYPE.descr, "fortran_order": False, "shape": (rows,)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for part in parts:
            file.write(part.tobytes())


def compute_count_checksums(folder: Location, info: FileInfo, rows: int) -> Iterator[np.ndarray]:
    size = ROW_DTYPE.itemsize
    for piece in read_in_pieces(folder, info, _header_bytes(info, rows), _PAGE_ROWS * size):
        yield _hash_counts(np.frombuffer(piece, ROW_DTYPE, len(piece) // size), seed_of(info))


def _hash_counts(counts: np.ndarray, seed: int) -> np.ndarray:
    """Every rank checks every row of a step, so this is a weighted sum, which NumPy can do."""
    words = counts.view("<u4").reshape(len(counts), len(_MULTIPLIERS))
    return np.asarray(words @ _MULTIPLIERS + np.uint64(seed))


def _header_bytes(info: FileInfo, rows: int) -> int:
    return max(info.bytes - rows * ROW_DTYPE.itemsize, 0)


class RowCounts:
    """Looks rows up, and checks them. It keeps no file open."""

    def __init__(self, checksums: Checksums) -> None:
        info = checksums.manifest.file(ROW_COUNTS)
        assert info is not None  # A manifest without it is refused.
        self._folder, self._rows = checksums.folder, checksums.manifest.rows
        self._file = self._folder / ROW_COUNTS
        self._start, self._seed = _header_bytes(info, self._rows), seed_of(info)
        compute = partial(compute_count_checksums, self._folder, info, self._rows)
        self._checksums = checksums.of_rows(info, compute)
        self._page = lru_cache(64)(self._read_page)

    def take(self, row_ids: np.ndarray) -> np.ndarray:
        if self._rows <= _PAGE_ROWS:
            return self._page(0).take(row_ids)
        if isinstance(self._file, Path):
            return self._take_from_mapping(row_ids)
        pages, places = np.divmod(row_ids, _PAGE_ROWS)
        counts = np.empty(len(row_ids), ROW_DTYPE)
        for page in np.unique(pages).tolist():
            counts[pages == page] = self._page(page)[places[pages == page]]
        return counts

    def pages(self) -> Iterator[np.ndarray]:
        """Every row's counts, in order and in bounded memory."""
        return (self._read_page(first // _PAGE_ROWS) for first in range(0, self._rows, _PAGE_ROWS))

    def _take_from_mapping(self, row_ids: np.ndarray) -> np.ndarray:
        def read() -> np.ndarray:
            mapped = np.memmap(str(self._file), ROW_DTYPE, "r", self._start, self._rows)
            return np.asarray(mapped).take(row_ids)

        return self._read_checked(read, lambda: self._checksums.take(row_ids))

    def _read_page(self, page: int) -> np.ndarray:
        first, last = page * _PAGE_ROWS, min((page + 1) * _PAGE_ROWS, self._rows)

        def read() -> np.ndarray:
            start, stop = (self._start + row * ROW_DTYPE.itemsize for row in (first, last))
            return np.frombuffer(read_range(self._file, start, stop), ROW_DTYPE, last - first)

        return self._read_checked(read, lambda: self._checksums.read(first, last))

    def _read_checked(
        self, read: Callable[[], np.ndarray], expected: Callable[[], np.ndarray]
    ) -> np.ndarray:
        def read_and_compare() -> np.ndarray:
            try:
                counts = read()
            except (OSError, ValueError) as error:
                raise unreadable_file(self._file, error) from error
            if not np.array_equal(_hash_counts(counts, self._seed), expected()):
                raise changed_file(self._folder, ROW_COUNTS)
            return counts

        return self._checksums.confirm(read_and_compare)
