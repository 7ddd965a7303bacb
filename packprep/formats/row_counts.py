"""rows.npy: counts for every row of the dataset, readable without touching tokens."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from packprep.errors import PackprepError
from packprep.formats.manifest import ROW_COUNTS
from packprep.formats.shard import Shard, unpack_bits

ROW_DTYPE = np.dtype(
    [("tokens", "<i4"), ("targets", "<i4"), ("segments", "<i4"), ("squared_lengths", "<i8")]
)


def count_rows(shard: Shard) -> np.ndarray:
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
        counts["targets"] = np.add.reduceat(targets, shard.token_offsets[:-1], dtype=np.int32)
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
