"""A file of entries in order of a hash, so that a task can read just one share of the hashes.

That is how equal things in different chunks meet, in memory that does not follow their number.
The file starts with where each of 1,024 equal ranges of hashes begins.
"""

from pathlib import Path

import numpy as np

from packprep.storage.paths import Location, read_range

MOST_SHARES = 1024
_HEAD = (MOST_SHARES + 1) * 8


def write_by_hash(file: Path, entries: np.ndarray) -> None:
    entries = entries[np.argsort(entries["hash"], kind="stable")]
    edges = np.searchsorted(
        entries["hash"] >> np.uint64(54), np.arange(MOST_SHARES + 1, dtype="u8")
    )
    file.write_bytes(edges.astype("i8").tobytes() + entries.tobytes())


def read_by_hash(file: Location, dtype: np.dtype, share: int = 0, shares: int = 1) -> np.ndarray:
    """Range r belongs to the share `r * shares // 1024`."""
    edges = np.frombuffer(read_range(file, 0, _HEAD), "i8")
    start, stop = (int(edges[-(-n * MOST_SHARES // shares)]) for n in (share, share + 1))
    if start == stop:
        return np.empty(0, dtype)
    size = dtype.itemsize
    return np.frombuffer(read_range(file, _HEAD + start * size, _HEAD + stop * size), dtype)
