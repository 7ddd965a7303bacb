"""Single rows of a shard that is no longer mapped. Mapping it again takes four times as long."""

import os
from functools import cache
from typing import Any

import numpy as np

from packprep.formats.checksums import ChecksumList
from packprep.formats.shard import Bits, Shard, unreadable_shard

_INT32, _BYTE = np.dtype(np.int32), np.dtype(np.uint8)
# Shards have the same columns, so one copy of their description serves them all.
_shared = cache(lambda value: value)


class UnmappedShard:
    """Remembers where each array starts in the file. There may be 300,000 of these."""

    __slots__ = ("_checksums", "_columns", "_counts", "_path", "_seed", "_starts")

    def __init__(self, shard: Shard, checksums: ChecksumList) -> None:
        self._path, self._seed, self._checksums = shard.path, shard.seed, checksums
        self._counts = shard.token_count, shard.segment_count
        columns = shard.per_token | shard.per_segment
        self._columns = _shared(
            tuple((name, name in shard.per_token, own.dtype) for name, own in columns.items())
        )
        arrays: list[Any] = [shard.token_offsets, shard.segment_offsets, shard.cu_seqlens]
        arrays += [own.packed if isinstance(own, Bits) else own for own in columns.values()]
        self._starts = tuple(np.asarray(own).ctypes.data - shard.address for own in arrays)

    def read_row(self, row: int) -> Shard:
        """A shard that holds only a copy of that row."""
        try:
            file = os.open(self._path, os.O_RDONLY)
            try:
                return self._read(file, row)
            finally:
                os.close(file)
        except (OSError, ValueError) as error:
            raise unreadable_shard(self._path, error) from error

    def _read(self, file: int, row: int) -> Shard:
        def read(place: int, dtype: np.dtype, start: int, stop: int) -> np.ndarray:
            size = dtype.itemsize
            data = os.pread(file, (stop - start) * size, place + start * size)
            return np.frombuffer(data, dtype, stop - start)

        tokens_at, segments_at, bounds_at, *places = self._starts
        start, stop = read(tokens_at, _INT32, row, row + 2).tolist()
        first, last = read(segments_at, _INT32, row, row + 2).tolist()
        if not (0 <= start < stop <= self._counts[0] and 0 <= first < last <= self._counts[1]):
            raise ValueError(f"the boundaries of its row {row:,} are wrong")
        per_token: dict[str, np.ndarray] = {}
        per_segment: dict[str, np.ndarray] = {}
        for (name, of_tokens, dtype), place in zip(self._columns, places, strict=True):
            table, a, b = (per_token, start, stop) if of_tokens else (per_segment, first, last)
            if dtype.kind == "b":
                bits = Bits(read(place, _BYTE, a // 8, (b + 7) // 8), b - a + a % 8)
                table[name] = bits[a % 8 :]
            else:
                table[name] = read(place, dtype, a, b)
        return Shard(
            path=self._path,
            first_row=row,
            token_count=stop - start,
            segment_count=last - first,
            token_offsets=(0, stop - start),
            segment_offsets=(0, last - first),
            cu_seqlens=read(bounds_at, _INT32, first + row, last + row + 1).data,
            per_token=per_token,
            per_segment=per_segment,
            checksums=self._checksums.read(row, row + 1).tolist(),
            seed=self._seed,
        )
