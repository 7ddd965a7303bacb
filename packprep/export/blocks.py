"""A dataset's rows, about a million tokens at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from packprep.formats.columns import IGNORE, INPUT_IDS, LOSS_MASK, SHARED_PREFIXES
from packprep.formats.manifest import Manifest, ShardInfo
from packprep.formats.prefixes import take_whole
from packprep.formats.rows import copy_rows
from packprep.formats.segments import Segments, ranges, starts_of
from packprep.formats.shard import load_shard
from packprep.storage.paths import Location

BLOCK_TOKENS = 1 << 20


@dataclass(frozen=True)
class Block:
    """Rows end to end, with any shared prefixes written out."""

    segments: Segments
    # Row r is the segments `row_offsets[r]:row_offsets[r + 1]`.
    row_offsets: np.ndarray

    @property
    def input_ids(self) -> np.ndarray:
        return self.segments.per_token[INPUT_IDS.name]

    @property
    def labels(self) -> np.ndarray:
        """Unshifted, as in a batch."""
        labels = self.input_ids.astype(np.int64)
        if (mask := self.segments.per_token.get(LOSS_MASK.name)) is not None:
            labels[~mask] = IGNORE
        labels[starts_of(self.segments.lengths)] = IGNORE
        return labels

    @property
    def position_ids(self) -> np.ndarray:
        return ranges(np.zeros_like(self.segments.lengths), self.segments.lengths)

    @property
    def segment_ids(self) -> np.ndarray:
        """Each token's segment, counted from 1 in its row."""
        counts = np.diff(self.row_offsets)
        return ranges(np.ones_like(counts), counts).repeat(self.segments.lengths)

    @property
    def cu_seqlens(self) -> np.ndarray:
        return np.append(0, self.segments.lengths.cumsum())


@dataclass(frozen=True)
class Source:
    folder: Location
    manifest: Manifest
    # Told of each count of rows that has been read
    advance: Callable[[int], None]

    def blocks(self, info: ShardInfo) -> Iterator[Block]:
        manifest = self.manifest
        shard = load_shard(self.folder, info, manifest.columns)
        size = max(BLOCK_TOKENS // max(manifest.seq_len, manifest.max_row_keys), 1)
        for start in range(0, info.rows, size):
            rows = range(start, min(start + size, info.rows))
            offsets = np.array(shard.segment_offsets[start : rows.stop + 1], np.int64)
            if SHARED_PREFIXES in manifest.required_features:
                segments = take_whole(shard, np.arange(offsets[0], offsets[-1]))
            else:
                own = [(shard, row) for row in rows]
                (segments,), _ = copy_rows(own, manifest.columns, manifest.seq_len, [len(own)])
            yield Block(segments, offsets - offsets[0])
            self.advance(len(rows))

    def __iter__(self) -> Iterator[Block]:
        for info in self.manifest.shards:
            yield from self.blocks(info)
