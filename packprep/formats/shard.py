"""A shard: rows in an Arrow IPC stream of one record batch, seen as flat arrays."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from packprep.formats.checksums import CHECKSUM, seed_of
from packprep.formats.columns import DOC_IDS, INPUT_IDS, LOSS_MASK, PREFIX_LENGTHS, Column
from packprep.formats.manifest import ShardInfo
from packprep.formats.row_counts import ROW_DTYPE
from packprep.formats.segments import Segments, starts_of, take
from packprep.storage.checksum import RESTORE, DamagedFile, read_intact
from packprep.storage.paths import Location


@dataclass(frozen=True, kw_only=True, eq=False)
class Shard:
    """Row r holds tokens `token_offsets[r]:token_offsets[r + 1]`, and likewise segments."""

    path: str
    # The size of the file, if the arrays are mapped from it
    mapped_bytes: int = 0
    # Where the file starts in memory, and which of its rows is row 0 here
    address: int = 0
    first_row: int = 0
    token_count: int
    segment_count: int
    # Of int32. A memoryview gives single values quicker than an array does.
    token_offsets: Sequence[int]
    segment_offsets: Sequence[int]
    # Each row's own 0 and segment ends, so row r starts at `segment_offsets[r] + r`.
    cu_seqlens: memoryview
    # Each column's values, which a slice gives as an array.
    per_token: dict[str, Any]
    per_segment: dict[str, Any]
    # What `hash_row` must give for each row. None if the shard was checked whole.
    checksums: Sequence[int] | None = None
    seed: int

    @cached_property
    def _buffers(self) -> list[tuple[str, bool, Any]]:
        """Each column's name, whether it is per token, and its values, in order of name."""
        columns = sorted((self.per_token | self.per_segment).items())
        # A memoryview is quicker to slice and to join than an array.
        return [
            (name, name in self.per_token, values if values.dtype.kind == "b" else values.data)
            for name, values in columns
        ]

    def row_pieces(self, row: int) -> dict[str, Any]:
        """The row's boundaries, and then its values in each column. Only booleans are copied."""
        first, last = self.segment_offsets[row], self.segment_offsets[row + 1]
        tokens = slice(self.token_offsets[row], self.token_offsets[row + 1])
        pieces = {"cu_seqlens": self.cu_seqlens[first + row : last + row + 1]}
        for name, per_token, values in self._buffers:
            pieces[name] = values[tokens] if per_token else values[first:last]
        return pieces

    def hash_row(self, pieces: dict[str, Any]) -> int:
        return xxh3_64_intdigest(b"".join(pieces.values())) ^ self.seed

    def compute_checksums(self) -> np.ndarray:
        rows = range(len(self.token_offsets) - 1)
        return np.fromiter(map(self.hash_row, map(self.row_pieces, rows)), CHECKSUM)

    def was_cut(self) -> bool:
        """Reading a mapping beyond the end of its file would kill the process."""
        try:
            # This runs for each batch, and Path.stat is slower.
            return os.stat(self.path).st_size < self.mapped_bytes  # noqa: PTH116
        except OSError:  # The mapping of a file that was removed stays whole.
            return False

    def take(self, indexes: np.ndarray) -> Segments:
        """Copies these segments, in time that does not depend on the others."""
        return take(self, indexes, *self.locate(indexes))

    def locate(self, indexes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where these segments start among the shard's tokens, and their lengths."""
        rows = np.searchsorted(self.segment_offsets, indexes, "right") - 1
        starts, stops = np.take(self.cu_seqlens, [indexes + rows, indexes + rows + 1])
        return np.take(self.token_offsets, rows) + starts, stops - starts


@dataclass(frozen=True)
class Bits:
    """Booleans as Arrow keeps them, eight to a byte."""

    packed: np.ndarray
    count: int
    dtype = np.dtype(np.bool_)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, run: slice) -> np.ndarray:
        start, stop, _ = run.indices(self.count)
        unpacked = np.unpackbits(self.packed[start // 8 : (stop + 7) // 8], bitorder="little")
        return unpacked[start % 8 : start % 8 + stop - start].view(np.bool_)


def write_shard(
    path: Path, segments: Segments, row_offsets: np.ndarray, order: Sequence[Column]
) -> None:
    """Row r is the segments `row_offsets[r]:row_offsets[r + 1]`."""
    ends = np.cumsum(segments.lengths)
    token_offsets = np.concatenate([[0], ends])[row_offsets]
    ends_in_row = ends - np.repeat(token_offsets[:-1], np.diff(row_offsets))
    cu_seqlens = np.insert(ends_in_row, row_offsets[:-1], 0).astype(np.int32)
    lists = {name: _lists(token_offsets, own) for name, own in segments.per_token.items()}
    lists |= {name: _lists(row_offsets, own) for name, own in segments.per_segment.items()}
    names = [column.name for column in order if column.name in lists]
    names.insert(1, "cu_seqlens")
    lists["cu_seqlens"] = _lists(row_offsets + np.arange(len(row_offsets)), cu_seqlens)
    batch = pa.RecordBatch.from_arrays([lists[name] for name in names], names=names)
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, batch.schema) as writer:
        writer.write_batch(batch)


def read_shard(folder: Path, info: ShardInfo, columns: Sequence[Column]) -> Shard:
    """Maps the shard, unchecked, in constant time. The arrays keep the mapping alive."""
    path = folder / info.name
    try:
        with pa.memory_map(str(path)) as file:
            whole = file.read_buffer()
    except OSError as error:
        raise unreadable_shard(path, error) from error
    return _parse(whole, path, info, columns, mapped=True)


def load_shard(folder: Location, info: ShardInfo, columns: Sequence[Column]) -> Shard:
    """Reads the shard into memory, and checks all of it."""
    whole = pa.py_buffer(read_intact(folder, info))
    return _parse(whole, folder / info.name, info, columns, mapped=False)


def _parse(
    whole: pa.Buffer, path: Location, info: ShardInfo, columns: Sequence[Column], mapped: bool
) -> Shard:
    try:
        if whole.size != info.bytes:
            raise ValueError(f"it has {whole.size:,} bytes, not {info.bytes:,}")
        batch = pa.ipc.open_stream(whole).read_next_batch()
        batch.validate()
        if batch.num_rows != info.rows:
            raise ValueError(f"it has {batch.num_rows:,} rows, not {info.rows:,}")
        tables: dict[str, dict[str, Any]] = {"token": {}, "segment": {}}
        for column in columns:
            if column.default is None or column.name in batch.schema.names:
                tables[column.per][column.name] = _view(batch[column.name].values)
        if any(len(set(map(len, table.values()))) > 1 for table in tables.values()):
            raise ValueError("its columns differ in length")
        # The same bytes under another type are other values, so the checksums cover the types.
        arrays = sorted((tables["token"] | tables["segment"]).items())
        layout = "".join(f" {name}:{values.dtype.str}" for name, values in arrays)
        return Shard(
            path=str(path),
            mapped_bytes=whole.size if mapped else 0,
            address=whole.address,
            token_count=len(tables["token"][INPUT_IDS.name]),
            segment_count=len(tables["segment"][DOC_IDS.name]),
            token_offsets=_view(batch[INPUT_IDS.name].offsets).data,
            segment_offsets=_view(batch[DOC_IDS.name].offsets).data,
            cu_seqlens=_view(batch["cu_seqlens"].values).astype(np.int32, copy=False).data,
            per_token=tables["token"],
            per_segment=tables["segment"],
            seed=seed_of(info, layout),
        )
    except Exception as error:  # A damaged header can describe any type, and so raise any error.
        raise unreadable_shard(path, error) from error


def unreadable_shard(path: object, error: Exception) -> DamagedFile:
    cause = "missing" if isinstance(error, FileNotFoundError) else f"damaged ({error})"
    return DamagedFile(f"{path}: the shard is {cause}. {RESTORE}")


def count_rows(segments: Segments, row_offsets: np.ndarray) -> np.ndarray:
    """Each row's entry of rows.npy."""
    lengths, firsts = segments.lengths, row_offsets[:-1]
    counts = np.empty(len(firsts), ROW_DTYPE)
    counts["tokens"] = np.add.reduceat(lengths, firsts)
    counts["segments"] = np.diff(row_offsets)
    # Attention's cost: (p + n)**2 - p**2, where n tokens follow a prefix of p.
    prefixes = np.asarray(segments.per_segment.get(PREFIX_LENGTHS.name, 0), np.int64)
    counts["squared_lengths"] = np.add.reduceat(lengths * (lengths + 2 * prefixes), firsts)
    counts["targets"] = counts["tokens"]
    # Nothing predicts a segment's first token.
    unpredicted = counts["segments"]
    if LOSS_MASK.name in segments.per_token:
        mask = segments.per_token[LOSS_MASK.name][:]
        edges = pairwise([0, *np.cumsum(counts["tokens"]).tolist()])
        counts["targets"] = [np.count_nonzero(mask[start:stop]) for start, stop in edges]
        unpredicted = np.add.reduceat(mask[starts_of(lengths)], firsts, dtype=np.int32)
    counts["targets"] -= unpredicted
    return counts


# Both directions go through raw buffers: pa.array() and to_numpy() would import pandas.
def _lists(offsets: np.ndarray, values: np.ndarray) -> pa.Array:
    item = pa.from_numpy_dtype(values.dtype)
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values
    flat = pa.Array.from_buffers(
        item, len(values), [None, pa.py_buffer(np.ascontiguousarray(data))]
    )
    buffers = [None, pa.py_buffer(offsets.astype(np.int32))]
    return pa.Array.from_buffers(pa.list_(item), len(offsets) - 1, buffers, children=[flat])


def _view(array: pa.Array) -> Any:
    data, kind = array.buffers()[1], str(array.type)
    if kind == "bool":
        return Bits(np.frombuffer(data, np.uint8), len(array))
    return np.frombuffer(data, "float32" if kind == "float" else kind, len(array))
