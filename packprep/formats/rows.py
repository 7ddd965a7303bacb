"""Copies rows out of shards, and checks them. It runs for each batch, so it calls NumPy little."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from packprep.formats.columns import DOC_IDS, INPUT_IDS, Column
from packprep.formats.segments import Segments
from packprep.formats.shard import Shard
from packprep.storage.checksum import RESTORE, DamagedFile


class DamagedRow(DamagedFile):
    # Its place among the rows that were asked for
    index: int


def copy_rows(
    rows: list[tuple[Shard, int]], columns: Sequence[Column], seq_len: int, counts: list[int]
) -> tuple[list[Segments], list[int]]:
    """The rows in groups of `counts`, and how many segments each row has.

    Copying several groups at once spares each its own calls. A column that only some of the
    rows have takes its default in the others.
    """
    for shard, index in {shard: index for index, (shard, _) in enumerate(rows)}.items():
        if shard.was_cut():
            raise _damaged(rows, index)
    row_pieces = [shard.row_pieces(row) for shard, row in rows]
    bounds = [pieces["cu_seqlens"] for pieces in row_pieces]
    row_tokens = [len(pieces[INPUT_IDS.name]) for pieces in row_pieces]
    row_segments = [len(pieces[DOC_IDS.name]) for pieces in row_pieces]
    token_offsets, segment_offsets = [0, *accumulate(row_tokens)], [0, *accumulate(row_segments)]

    # Kernels trust boundaries, and a wrong one makes them read and write other memory.
    for index, edges in enumerate(bounds):
        if not (
            len(edges) - 1 == row_segments[index] > 0
            and edges[0] == 0
            and edges[-1] == row_tokens[index] <= seq_len
        ):
            raise _damaged(rows, index)
    ends, starts = [edges[1:] for edges in bounds], [edges[:-1] for edges in bounds]
    both = np.frombuffer(b"".join(ends + starts), np.int32).astype(np.int64)
    lengths = both[: len(both) // 2] - both[len(both) // 2 :]
    if rows and lengths.item(shortest := lengths.argmin()) < 1:
        raise _damaged(rows, bisect_right(segment_offsets, shortest) - 1)

    per_token: dict[str, np.ndarray] = {}
    per_segment: dict[str, np.ndarray] = {}
    for column in columns:
        name = column.name
        copied = per_token if column.per == "token" else per_segment
        values = [pieces[name] for pieces in row_pieces if name in pieces]
        if 0 < len(values) < len(rows):
            values = [_or_default(column, pieces) for pieces in row_pieces]
        if values:
            joined, narrow = _join(values), name == INPUT_IDS.name  # Narrow ids pad more quickly.
            copied[name] = joined if narrow else joined.astype(column.dtype, copy=False)
        elif column.default is None:
            copied[name] = np.zeros(0, column.dtype)

    # Checked after the copy, so that a write to the file during the copy is noticed too.
    for index, (shard, row) in enumerate(rows):
        if shard.checksums and shard.hash_row(row_pieces[index]) != shard.checksums[row]:
            raise _damaged(rows, index)
    if len(counts) == 1:
        return [Segments(lengths, per_token, per_segment)], row_segments
    groups = []
    for first, last in pairwise(accumulate(counts, initial=0)):
        tokens = slice(token_offsets[first], token_offsets[last])
        segments = slice(segment_offsets[first], segment_offsets[last])
        of_tokens = {name: values[tokens] for name, values in per_token.items()}
        of_segments = {name: values[segments] for name, values in per_segment.items()}
        groups.append(Segments(lengths[segments], of_tokens, of_segments))
    return groups, row_segments


def _join(pieces: list[Any]) -> np.ndarray:
    formats = {type(piece) is memoryview and piece.format for piece in pieces}
    if len(formats) == 1 and (only := formats.pop()):
        return np.frombuffer(bytearray().join(pieces), only)
    return np.concatenate(pieces)  # Booleans, or the types of several datasets in a mix


def _or_default(column: Column, pieces: dict[str, Any]) -> np.ndarray:
    if column.name in pieces:
        return pieces[column.name]
    as_long = INPUT_IDS if column.per == "token" else DOC_IDS
    return np.full(len(pieces[as_long.name]), column.default, column.dtype)


def _damaged(rows: list[tuple[Shard, int]], index: int) -> DamagedRow:
    shard, row = rows[index]
    error = DamagedRow(f"{shard.path}: its row {shard.first_row + row:,} is damaged. {RESTORE}")
    error.index = index
    return error
