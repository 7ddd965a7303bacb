"""Finds stored segments by row or by document."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from packprep.formats.columns import DOC_IDS
from packprep.formats.manifest import Manifest, ShardInfo
from packprep.formats.prefixes import take_whole
from packprep.formats.segments import Segments, starts_of
from packprep.formats.shard import Shard, load_shard
from packprep.storage.paths import Location


@dataclass(frozen=True)
class FoundSegment:
    row: int
    # Its number in the row, and its first token's.
    place: int
    start: int
    # It alone, as it is stored and with any shared prefix written out
    stored: Segments
    whole: Segments


def find_row(folder: Location, manifest: Manifest, row: int) -> Iterator[FoundSegment]:
    for first, info in _with_first_rows(manifest):
        if first <= row < first + info.rows:
            shard = load_shard(folder, info, manifest.columns)
            yield from _found(shard, np.arange(*shard.segment_offsets[row - first :][:2]), first)


def find_document(
    folder: Location, manifest: Manifest, doc_id: int, rows: list[int] | None
) -> Iterator[FoundSegment]:
    """Reads only the shards with its `rows`. The first release did not record which those are."""
    for first, info in _with_first_rows(manifest):
        if rows is None or any(first <= row < first + info.rows for row in rows):
            shard = load_shard(folder, info, manifest.columns)
            own = np.flatnonzero(shard.per_segment[DOC_IDS.name] == doc_id)
            yield from _found(shard, own, first)


def _with_first_rows(manifest: Manifest) -> Iterator[tuple[int, ShardInfo]]:
    firsts = starts_of(np.array([info.rows for info in manifest.shards]))
    return zip(firsts.tolist(), manifest.shards, strict=True)


def _found(shard: Shard, indexes: np.ndarray, first_row: int) -> Iterator[FoundSegment]:
    for index in indexes.tolist():
        row = int(np.searchsorted(shard.segment_offsets, index, "right")) - 1
        place, start = index - int(shard.segment_offsets[row]), int(shard.cu_seqlens[index + row])
        one = np.array([index])
        yield FoundSegment(first_row + row, place, start, shard.take(one), take_whole(shard, one))
