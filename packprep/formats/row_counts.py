"""rows.npy: counts for every row of the dataset, readable without touching tokens."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from packprep.errors import PackprepError
from packprep.formats.manifest import ROW_COUNTS
from packprep.formats.storage import Location, Url

if TYPE_CHECKING:
    from packprep.formats.shard import Shard

ROW_DTYPE = np.dtype(
    [("tokens", "<i4"), ("targets", "<i4"), ("segments", "<i4"), ("squared_lengths", "<i8")]
)
_PAGE_ROWS = 1 << 16


def count_rows(shard: "Shard") -> np.ndarray:
    # The driver of a build uses this module too, and has no other need of pyarrow.
    from packprep.formats.shard import unpack_bits

    steps = np.diff(shard.cu_seqlens).astype(np.int64)
    lengths = steps[steps > 0]  # The step from one row's end to the next row's 0 is negative.
    counts = np.empty(shard.num_rows, ROW_DTYPE)
    counts["tokens"] = np.diff(shard.token_offsets)
    counts["segments"] = np.diff(shard.segment_offsets)
    counts["squared_lengths"] = np.add.reduceat(lengths**2, shard.segment_offsets[:-1])
    if shard.loss_mask is None:
        counts["targets"] = counts["tokens"] - counts["segments"]
    else:
        targets = unpack_bits(shard.loss_mask, 0, len(shard.input_ids))
        targets[np.cumsum(lengths) - lengths] = False  # Nothing predicts a segment's first token.
        counts["targets"] = [
            np.count_nonzero(targets[a:b]) for a, b in pairwise(shard.token_offsets.tolist())
        ]
    return counts


def write_row_counts(path: Path, parts: Iterable[np.ndarray], rows: int) -> None:
    header = {"descr": ROW_DTYPE.descr, "fortran_order": False, "shape": (rows,)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for part in parts:
            file.write(part.tobytes())


def read_row_counts(folder: Path, rows: int) -> np.ndarray:
    path = folder / ROW_COUNTS
    try:
        counts = np.load(path, mmap_mode="r")
        if counts.dtype != ROW_DTYPE or counts.shape != (rows,):
            raise ValueError("it does not match the manifest")
    except (OSError, ValueError, EOFError) as error:
        raise PackprepError(
            f"{path}: missing or damaged ({error}). Copy it again, or build the dataset again."
        ) from error
    return np.asarray(counts)


class RowCounts:
    """Looks rows up in a local file by mapping it, and in a remote one by pages."""

    def __init__(self, folder: Location, rows: int) -> None:
        self._folder, self._rows = folder, rows
        self._page = lru_cache(64)(self._read_page)

    def take(self, row_ids: np.ndarray) -> np.ndarray:
        if not isinstance(self._folder, Url):
            return read_row_counts(self._folder, self._rows)[row_ids]
        pages, places = np.divmod(row_ids, _PAGE_ROWS)
        counts = np.empty(len(row_ids), ROW_DTYPE)
        for page in np.unique(pages).tolist():
            counts[pages == page] = self._page(page)[places[pages == page]]
        return counts

    def _read_page(self, page: int) -> np.ndarray:
        file = Url(str(self._folder / ROW_COUNTS))
        header = file.stat().st_size - self._rows * ROW_DTYPE.itemsize if file.is_file() else 0
        if header <= 0 or header % 64:  # numpy pads its header to a multiple of 64 bytes.
            raise PackprepError(f"{file}: missing or damaged. Upload it again, or build again.")
        rows = (page * _PAGE_ROWS, min((page + 1) * _PAGE_ROWS, self._rows))
        data = file.read_range(*(header + row * ROW_DTYPE.itemsize for row in rows))
        return np.frombuffer(data, ROW_DTYPE)
