"""A built dataset, memory-mapped: any row in constant time."""

import os
from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from packprep.errors import PackprepError
from packprep.formats.manifest import read_manifest
from packprep.formats.row_counts import read_row_counts
from packprep.formats.shard import Shard, read_shard, unpack_bits
from packprep.loader.assemble import Row, RowLayout
from packprep.loader.order import shuffled
from packprep.loader.source import RowSource

# A mapping holds no descriptor, but Linux allows a process only 65,530 mappings.
MAX_MAPPED_SHARDS = 1024


class PackedArrowDataset(RowSource):
    """The folder that `packprep build` wrote. `ds[i]` is row i, as a batch of one row."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self.manifest = manifest = read_manifest(self.path)
        self._first_rows = [0, *accumulate(shard.rows for shard in manifest.shards)]
        self.stored_rows = self._first_rows[-1]
        self.tokenizer, self.fingerprint = manifest.tokenizer, manifest.fingerprint
        self._shard = self._shard_cache()
        self.layout = RowLayout(
            seq_len=manifest.seq_len,
            align=manifest.align,
            max_segments=manifest.stats["segments_per_row"]["max"],
            pairs=manifest.kind == "preference",
            labelled=bool(manifest.shards) and self._shard(0).desirable is not None,
        )

    def __len__(self) -> int:
        return self.stored_rows

    def __repr__(self) -> str:
        return f"PackedArrowDataset({str(self.path)!r})"

    def row_ids(self, positions: np.ndarray, key: tuple[int, ...] | None) -> np.ndarray:
        return positions % len(self) if key is None else shuffled(positions, len(self), key)

    def row_counts(self, row_ids: np.ndarray) -> np.ndarray:
        return read_row_counts(self.path, len(self))[row_ids]

    def read_row(self, row_id: int) -> Row:
        number = bisect_right(self._first_rows, row_id) - 1
        shard, row = self._shard(number), row_id - self._first_rows[number]
        start, stop = shard.token_offsets[row : row + 2].tolist()
        first, last = shard.segment_offsets[row : row + 2].tolist()
        ids, doc_ids = shard.input_ids[start:stop], shard.doc_ids[first:last]
        bounds = shard.cu_seqlens[first + row : last + row + 1]
        # Kernels trust boundaries, and a wrong one makes them read and write other memory.
        if not (
            min(start, first) >= 0
            and 0 < len(ids) == stop - start <= self.layout.seq_len
            and 0 < len(doc_ids) == last - first == len(bounds) - 1
            and bounds[0] == 0
            and bounds[-1] == len(ids)
            and not np.count_nonzero(bounds[1:] <= bounds[:-1])
        ):
            raise PackprepError(
                f"{self.path / self.manifest.shards[number].name}: the boundaries of its row "
                f"{row:,} are damaged. Copy the shard again, or build the dataset again."
            )
        return Row(
            ids,
            bounds[1:] - bounds[:-1],
            doc_ids,
            None if shard.loss_mask is None else unpack_bits(shard.loss_mask, start, stop),
            None if shard.desirable is None else unpack_bits(shard.desirable, first, last),
        )

    def _shard_cache(self) -> Callable[[int], Shard]:
        read = partial(read_shard, self.path)
        shards = self.manifest.shards
        return lru_cache(MAX_MAPPED_SHARDS)(lambda number: read(shards[number]))

    # Pickling a mapping would copy the whole shard into each worker.
    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_shard"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._shard = self._shard_cache()
