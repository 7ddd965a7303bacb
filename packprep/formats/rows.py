"""Copies rows out of mapped shards. This runs for each batch, so it calls NumPy sparingly."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from packprep.errors import PackprepError
from packprep.formats.columns import INPUT_IDS, Column
from packprep.formats.segments import Segments
from packprep.formats.shard import Shard


def copy_rows(
    rows: list[tuple[Shard, int]], columns: Sequence[Column], seq_len: int, counts: list[int]
) -> list[Segments]:
    """The rows in groups of `counts`. Copying several groups at once spares each its own calls.

    A column that only some of the rows have takes its default in the others.
    """
    tokens, segments, starts, ends, offsets = [], [], [], [], [(0, 0)]
    for shard, row in rows:
        start, stop = shard.token_offsets[row], shard.token_offsets[row + 1]
        first, last = shard.segment_offsets[row], shard.segment_offsets[row + 1]
        bounds = shard.cu_seqlens[first + row : last + row + 1]
        # Kernels trust boundaries, and a wrong one makes them read and write other memory.
        if not (
            0 <= start < stop <= shard.token_count
            and 0 <= first < last <= shard.segment_count
            and len(bounds) == last - first + 1
            and bounds[0] == 0
            and bounds[-1] == stop - start <= seq_len
        ):
            raise _damaged(shard, row)
        tokens.append((shard.buffers, slice(start, stop)))
        segments.append((shard.buffers, slice(first, last)))
        starts.append(bounds[:-1])
        ends.append(bounds[1:])
        offsets.append((offsets[-1][0] + stop - start, offsets[-1][1] + last - first))
    edges = np.frombuffer(b"".join(ends + starts), np.int32).astype(np.int64)
    lengths = edges[: len(edges) // 2] - edges[len(edges) // 2 :]
    if rows and lengths.item(shortest := lengths.argmin()) < 1:
        raise _damaged(*rows[bisect_right(offsets, shortest, key=itemgetter(1)) - 1])

    per_token: dict[str, np.ndarray] = {}
    per_segment: dict[str, np.ndarray] = {}
    for column in columns:
        name = column.name
        copied, runs = (per_token, tokens) if column.per == "token" else (per_segment, segments)
        pieces = [table[name][run] for table, run in runs if name in table]
        if 0 < len(pieces) < len(rows):
            pieces = [_or_default(column, table, run) for table, run in runs]
        if pieces:
            joined, narrow = _join(pieces), name == INPUT_IDS.name  # Narrow ids pad more quickly.
            copied[name] = joined if narrow else joined.astype(column.dtype, copy=False)
        elif column.default is None:
            copied[name] = np.zeros(0, column.dtype)
    if len(counts) == 1:
        return [Segments(lengths, per_token, per_segment)]
    return [
        Segments(
            lengths[first:last],
            {name: own[start:stop] for name, own in per_token.items()},
            {name: own[first:last] for name, own in per_segment.items()},
        )
        for (start, first), (stop, last) in pairwise(
            offsets[n] for n in accumulate(counts, initial=0)
        )
    ]


def _join(pieces: list[Any]) -> np.ndarray:
    formats = {type(piece) is memoryview and piece.format for piece in pieces}
    if len(formats) == 1 and (only := formats.pop()):
        return np.frombuffer(bytearray().join(pieces), only)
    return np.concatenate(pieces)  # Booleans, or the types of several datasets in a mix


def _or_default(column: Column, table: dict[str, Any], run: slice) -> np.ndarray:
    if column.name in table:
        return table[column.name][run]
    return np.full(run.stop - run.start, column.default, column.dtype)


def _damaged(shard: Shard, row: int) -> PackprepError:
    return PackprepError(
        f"{shard.path}: the boundaries of its row {shard.first_row + row:,} are damaged. "
        "Copy the shard again, or build the dataset again."
    )
