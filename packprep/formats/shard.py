"""A shard: rows in an Arrow IPC stream of one record batch, which is read as flat arrays.

    rows               [a b c] [d e]  |  [f g h i]
    input_ids           a b c d e        f g h i
    doc_ids             7 2              0
    cu_seqlens          0 3 5            0 4
    token_offsets       0 5 9
    segment_offsets     0 2 3

`write_shard` stores one, `map_shard` and `load_shard` open it, and `copy_rows` takes a batch's rows
out of it.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from packprep.formats.checksums import CHECKSUM_DTYPE, seed_of
from packprep.formats.columns import DOC_IDS, INPUT_IDS, RESERVED_NAMES, Column
from packprep.formats.manifest import ShardInfo
from packprep.formats.segments import Segments, take_segments
from packprep.storage.checksum import HOW_TO_RESTORE, DamagedFile, read_intact
from packprep.storage.paths import Location

# One row's `cu_seqlens` and its values in each column, by name. They are memoryviews, which are
# quicker than arrays to slice and to join.
RowView = dict[str, Any]
_ROWS_HASHED_AT_ONCE = 64


@dataclass(frozen=True, kw_only=True, eq=False)
class Shard:
    """An open shard. Row r has the tokens `token_offsets[r]:token_offsets[r + 1]`, and so on."""

    path: str
    # The size of the file, if the arrays are mapped from it.
    mapped_bytes: int = 0
    # Where the file starts in memory.
    address: int = 0
    # If this holds only some of the file's rows, the number of the first.
    first_row: int = 0
    # These three are memoryviews of int32, which give single values quicker than arrays do.
    token_offsets: Sequence[int]
    segment_offsets: Sequence[int]
    # A row has one boundary more than it has segments, so row r starts at `segment_offsets[r] + r`.
    cu_seqlens: memoryview
    # Each column is an array or `Bits`. A slice of either is an array.
    per_token: dict[str, Any]
    per_segment: dict[str, Any]
    # What `hash_row` must give for each row, or None if the shard was checked whole.
    checksums: Sequence[int] | None = None
    seed: int

    @cached_property
    def sorted_columns(self) -> list[tuple[str, bool, Any]]:
        """Each column's name, whether it is per token, and its memoryview or `Bits`."""
        return [
            (name, name in self.per_token, values if isinstance(values, Bits) else values.data)
            for name, values in sorted((self.per_token | self.per_segment).items())
        ]

    def hash_row(self, view: RowView) -> int:
        """The checksum of a row. Datasets store these, so it can never change."""
        return xxh3_64_intdigest(b"".join(view.values())) ^ self.seed

    def compute_checksums(self) -> np.ndarray:
        """Hashes every row."""
        checksums = np.empty(len(self.token_offsets) - 1, CHECKSUM_DTYPE)
        for start in range(0, len(checksums), _ROWS_HASHED_AT_ONCE):
            stop = min(start + _ROWS_HASHED_AT_ONCE, len(checksums))
            views = _view_rows([(self, row) for row in range(start, stop)])
            checksums[start:stop] = list(map(self.hash_row, views))
        return checksums

    def was_cut(self) -> bool:
        """Whether the file is now shorter than its mapping. Reading that would kill the process.

        A cut in the moment between this call and the read still does, with SIGBUS.
        """
        try:
            # This runs for each batch, and Path.stat is slower.
            return os.stat(self.path).st_size < self.mapped_bytes  # noqa: PTH116
        except OSError:  # The mapping of a file that was removed stays whole.
            return False

    def take(self, indexes: np.ndarray) -> Segments:
        """Copies these segments, in time that does not depend on the size of the shard."""
        return take_segments(self, indexes, *self.locate(indexes))

    def locate(self, indexes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns where these segments start among the shard's tokens, and their lengths."""
        rows = np.searchsorted(self.segment_offsets, indexes, "right") - 1
        starts, stops = np.take(self.cu_seqlens, [indexes + rows, indexes + rows + 1])
        return np.take(self.token_offsets, rows) + starts, stops - starts


@dataclass(frozen=True)
class Bits:
    """Booleans as Arrow keeps them, eight to a byte. A slice unpacks only what it covers."""

    packed: memoryview
    count: int
    dtype = np.dtype(np.bool_)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, run: slice) -> np.ndarray:
        start, stop, _ = run.indices(self.count)
        unpacked = _unpack(self.packed[start // 8 : (stop + 7) // 8])
        return unpacked[start % 8 : start % 8 + stop - start]


def _unpack(packed: bytearray | memoryview) -> np.ndarray:
    return np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little").view(np.bool_)


def write_shard(
    path: Path, segments: Segments, row_offsets: np.ndarray, order: Sequence[Column]
) -> None:
    """Stores the segments as rows. Row r is the segments `row_offsets[r]:row_offsets[r + 1]`."""
    ends = np.cumsum(segments.lengths)
    token_offsets = np.append(0, ends)[row_offsets]
    ends_in_row = ends - np.repeat(token_offsets[:-1], np.diff(row_offsets))
    cu_seqlens = np.insert(ends_in_row, row_offsets[:-1], 0).astype(np.int32)

    lists = {name: _to_lists(token_offsets, values) for name, values in segments.per_token.items()}
    lists |= {name: _to_lists(row_offsets, values) for name, values in segments.per_segment.items()}
    names = [column.name for column in order if column.name in lists]
    names.insert(1, "cu_seqlens")
    lists["cu_seqlens"] = _to_lists(row_offsets + np.arange(len(row_offsets)), cu_seqlens)
    batch = pa.RecordBatch.from_arrays([lists[name] for name in names], names=names)
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, batch.schema) as writer:
        writer.write_batch(batch)


def to_arrow(values: np.ndarray) -> pa.Array:
    """Does what `pa.array` does, but without its slow import of pandas."""
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values
    buffers = [None, pa.py_buffer(np.ascontiguousarray(data))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def _to_lists(offsets: np.ndarray, values: np.ndarray) -> pa.Array:
    items = to_arrow(values)
    buffers = [None, pa.py_buffer(offsets.astype(np.int32))]
    return pa.Array.from_buffers(pa.list_(items.type), len(offsets) - 1, buffers, children=[items])


def _from_arrow(array: pa.Array) -> Any:
    """Views the array as NumPy's, or as `Bits`. `to_numpy` would import pandas."""
    data = array.buffers()[1]
    dtype = str(array.type)
    if dtype == "bool":
        return Bits(memoryview(data), len(array))
    return np.frombuffer(data, "float32" if dtype == "float" else dtype, len(array))


def map_shard(folder: Path, info: ShardInfo, columns: Sequence[Column]) -> Shard:
    """Maps the shard, unchecked, in constant time. The arrays keep the mapping alive."""
    path = folder / info.name
    try:
        with pa.memory_map(str(path)) as file:
            data = file.read_buffer()
    except OSError as error:
        raise unreadable_shard(path, error) from error
    return parse_shard(data, path, info, columns, mapped=True)


def load_shard(folder: Location, info: ShardInfo, columns: Sequence[Column]) -> Shard:
    """Reads the shard into memory, and checks all of it."""
    return parse_shard(pa.py_buffer(read_intact(folder, info)), folder / info.name, info, columns)


def parse_shard(
    data: pa.Buffer,
    path: Location,
    info: ShardInfo,
    columns: Sequence[Column],
    mapped: bool = False,
) -> Shard:
    """Finds the arrays in a shard's bytes, from Arrow's header. Nothing is copied."""
    try:
        if data.size != info.bytes:
            raise ValueError(f"it has {data.size:,} bytes, not {info.bytes:,}")
        batch = pa.ipc.open_stream(data).read_next_batch()
        batch.validate()
        if batch.num_rows != info.rows:
            raise ValueError(f"it has {batch.num_rows:,} rows, not {info.rows:,}")

        per_token: dict[str, Any] = {}
        per_segment: dict[str, Any] = {}
        stored_names = batch.schema.names
        for column in columns:
            if column.default is None or column.name in stored_names:
                table = per_token if column.per == "token" else per_segment
                table[column.name] = _from_arrow(batch[column.name].values)
        for table in (per_token, per_segment):
            if len({len(values) for values in table.values()}) > 1:
                raise ValueError("its columns differ in length")

        # The same bytes under another type are other values, so the checksums cover the types.
        arrays = sorted((per_token | per_segment).items())
        column_types = "".join(f" {name}:{values.dtype.str}" for name, values in arrays)
        return Shard(
            path=str(path),
            mapped_bytes=data.size if mapped else 0,
            address=data.address,
            token_offsets=_from_arrow(batch[INPUT_IDS.name].offsets).data,
            segment_offsets=_from_arrow(batch[DOC_IDS.name].offsets).data,
            cu_seqlens=_from_arrow(batch["cu_seqlens"].values).astype(np.int32, copy=False).data,
            per_token=per_token,
            per_segment=per_segment,
            seed=seed_of(info, column_types),
        )
    except Exception as error:  # A damaged header can describe any type, and so raise any error.
        raise unreadable_shard(path, error) from error


def unreadable_shard(path: Location | str, error: Exception) -> DamagedFile:
    """The error to raise when opening or parsing a shard failed with `error`."""
    cause = "missing" if isinstance(error, FileNotFoundError) else f"damaged ({error})"
    return DamagedFile(f"{path}: the shard is {cause}. {HOW_TO_RESTORE}")


class DamagedRow(DamagedFile):
    """One of the rows that `copy_rows` was asked for is damaged: the one at `index`."""

    index: int


def copy_rows(
    rows: list[tuple[Shard, int]], columns: Sequence[Column], seq_len: int, counts: list[int]
) -> tuple[list[Segments], list[int]]:
    """Copies and checks rows. Returns them in groups of `counts`, and each row's segment count.

    This is the loader's hot path, where calls of NumPy cost more than the copying does. So it
    works on memoryviews and lists, and copies the rows of several batches at once.
    """
    row_of_each_shard = {shard: index for index, (shard, _) in enumerate(rows)}
    for shard, index in row_of_each_shard.items():
        if shard.was_cut():
            raise _damaged_row(rows, index)

    views = _view_rows(rows)
    row_tokens = [len(view[INPUT_IDS.name]) for view in views]
    row_segments = [len(view[DOC_IDS.name]) for view in views]

    # Kernels trust boundaries, and a wrong one makes them read and write other memory.
    boundaries = [view["cu_seqlens"] for view in views]
    for index, cu_seqlens in enumerate(boundaries):
        if not (
            len(cu_seqlens) - 1 == row_segments[index] > 0
            and cu_seqlens[0] == 0
            and cu_seqlens[-1] == row_tokens[index] <= seq_len
        ):
            raise _damaged_row(rows, index)
    lengths = lengths_between(np.frombuffer(b"".join(boundaries), np.int32).astype(np.int64))
    if len(lengths) != sum(row_segments):
        rises = [list(cu_seqlens) == sorted(set(cu_seqlens)) for cu_seqlens in boundaries]
        raise _damaged_row(rows, rises.index(False))

    segments = Segments(lengths, *_copy_columns(views, columns))

    # The checksums come after the copy, so that a write to the file during it is noticed too.
    for index, (shard, row) in enumerate(rows):
        if shard.checksums and shard.hash_row(views[index]) != shard.checksums[row]:
            raise _damaged_row(rows, index)
    if len(counts) == 1:
        return [segments], row_segments
    return split_rows(segments, row_tokens, row_segments, counts), row_segments


def _view_rows(rows: list[tuple[Shard, int]]) -> list[RowView]:
    """Each row's boundaries, then its columns in order of name. Only booleans are copied."""
    views = []
    # All the booleans are gathered here and unpacked at once. A call for each row is far slower.
    packed = bytearray()
    places = []
    for shard, row in rows:
        first, last = shard.segment_offsets[row], shard.segment_offsets[row + 1]
        segments = slice(first, last)
        tokens = slice(shard.token_offsets[row], shard.token_offsets[row + 1])
        view: RowView = {"cu_seqlens": shard.cu_seqlens[first + row : last + row + 1]}
        for name, is_per_token, values in shard.sorted_columns:
            run = tokens if is_per_token else segments
            if type(values) is Bits:
                start, stop, _ = run.indices(values.count)
                places.append((view, name, 8 * len(packed) + start % 8, stop - start))
                packed += values.packed[start // 8 : (stop + 7) // 8]
                view[name] = None  # This keeps its place in the order.
            else:
                view[name] = values[run]
        views.append(view)
    if places:
        booleans = _unpack(packed).data
        for view, name, start, count in places:
            view[name] = booleans[start : start + count]
    return views


def lengths_between(cu_seqlens: np.ndarray) -> np.ndarray:
    """The segments' lengths, from the boundaries of some rows end to end."""
    steps = cu_seqlens[1:] - cu_seqlens[:-1]
    return np.asarray(steps[steps > 0])  # Between two rows, the boundaries fall back to 0.


def _copy_columns(
    views: list[RowView], columns: Sequence[Column]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Joins the rows. A column that only some of them have takes its default in the others."""
    per_token: dict[str, np.ndarray] = {}
    per_segment: dict[str, np.ndarray] = {}
    for column in columns:
        name = column.name
        table = per_token if column.per == "token" else per_segment
        values = [view[name] for view in views if name in view]
        # A kept column is in every batch of a mix, though only some datasets may have it.
        if len(values) < len(views) and (values or name not in RESERVED_NAMES):
            values = [_values_or_default(column, view) for view in views]
        if not values:
            if column.default is None or name not in RESERVED_NAMES:
                table[name] = np.zeros(0, column.dtype)
        elif name == INPUT_IDS.name:
            table[name] = _join_values(values)  # The ids stay narrow, which pads more quickly.
        else:
            table[name] = _join_values(values).astype(column.dtype, copy=False)
    return per_token, per_segment


def _values_or_default(column: Column, view: RowView) -> Any:
    if column.name in view:
        return view[column.name]
    count = len(view[INPUT_IDS.name if column.per == "token" else DOC_IDS.name])
    return np.full(count, column.default, column.dtype).data


def _join_values(values: list[memoryview]) -> np.ndarray:
    """Concatenates one column of several rows. Those of one type are joined as bytes."""
    formats = {part.format for part in values}
    if len(formats) == 1:
        return np.frombuffer(bytearray().join(values), formats.pop())
    return np.concatenate(values)  # A mix has datasets of different types.


def split_rows(
    joined: Segments, row_tokens: list[int], row_segments: list[int], counts: list[int]
) -> list[Segments]:
    """Divides the rows into groups of `counts`, without copying."""
    token_offsets = [0, *accumulate(row_tokens)]
    segment_offsets = [0, *accumulate(row_segments)]
    groups = []
    for first, last in pairwise(accumulate(counts, initial=0)):
        tokens = slice(token_offsets[first], token_offsets[last])
        segments = slice(segment_offsets[first], segment_offsets[last])
        per_token = {name: values[tokens] for name, values in joined.per_token.items()}
        per_segment = {name: values[segments] for name, values in joined.per_segment.items()}
        groups.append(Segments(joined.lengths[segments], per_token, per_segment))
    return groups


def _damaged_row(rows: list[tuple[Shard, int]], index: int) -> DamagedRow:
    shard, row = rows[index]
    error = DamagedRow(
        f"{shard.path}: its row {shard.first_row + row:,} is damaged. {HOW_TO_RESTORE}"
    )
    error.index = index
    return error
