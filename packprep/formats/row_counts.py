"""rows.npy: counts for every row of the dataset, readable without touching tokens."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from packprep.formats.manifest import ROW_COUNTS, damaged_file
from packprep.storage.paths import Location, read_range

ROW_DTYPE = np.dtype(
    [("tokens", "<i4"), ("targets", "<i4"), ("segments", "<i4"), ("squared_lengths", "<i8")]
)
_PAGE_ROWS = 1 << 16
_LONGEST_HEADER = 1024


def write_row_counts(path: Path, parts: Iterable[np.ndarray], rows: int) -> None:
    header = {"descr": ROW_DTYPE.descr, "fortran_order": False, "shape": (rows,)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for part in parts:
            file.write(part.tobytes())


class RowCounts:
    """Looks rows up. It keeps no file open."""

    def __init__(self, folder: Location, rows: int) -> None:
        self._file, self._rows = folder / ROW_COUNTS, rows
        self._page = lru_cache(64)(self._read_page)

    def take(self, row_ids: np.ndarray) -> np.ndarray:
        if self._rows <= _PAGE_ROWS:
            return self._page(0).take(row_ids)
        if isinstance(self._file, Path):
            with self._reading():
                mapped = np.memmap(self._file, ROW_DTYPE, "r", self._start, self._rows)
            return np.asarray(mapped)[row_ids]
        pages, places = np.divmod(row_ids, _PAGE_ROWS)
        counts = np.empty(len(row_ids), ROW_DTYPE)
        for page in np.unique(pages).tolist():
            counts[pages == page] = self._page(page)[places[pages == page]]
        return counts

    def pages(self) -> Iterator[np.ndarray]:
        """Every row's counts, in order and in bounded memory."""
        return map(self._read_page, range(-(-self._rows // _PAGE_ROWS)))

    def _read_page(self, page: int) -> np.ndarray:
        first, last = page * _PAGE_ROWS, min((page + 1) * _PAGE_ROWS, self._rows)
        with self._reading():
            start, stop = (self._start + row * ROW_DTYPE.itemsize for row in (first, last))
            return np.frombuffer(read_range(self._file, start, stop), ROW_DTYPE, last - first)

    @cached_property
    def _start(self) -> int:
        """Where the header ends."""
        head = io.BytesIO(read_range(self._file, 0, _LONGEST_HEADER))
        np.lib.format.read_magic(head)
        if np.lib.format.read_array_header_1_0(head) != ((self._rows,), False, ROW_DTYPE):
            raise ValueError("it does not match the manifest")
        return head.tell()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise damaged_file(self._file, error) from error
