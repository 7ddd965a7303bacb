"""Looks up stored segments by row or by document."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from packprep.formats.manifest import Manifest, ShardInfo
from packprep.formats.shard import Shard, read_shard, unpack_bits
from packprep.storage.paths import Location, on_disk


@dataclass(frozen=True, kw_only=True)
class Segment:
    row: int
    # Its number in the row, and its first token's.
    place: int
    start: int
    doc_id: int
    doc_offset: int
    ids: np.ndarray
    targets: np.ndarray
    desirable: bool | None


def _fetch_shard(folder: Location, info: ShardInfo) -> Shard:
    with on_disk(folder, info.name) as local:
        return read_shard(local, info)  # The mapping outlives a temporary file.


def segments_of_row(folder: Location, manifest: Manifest, row: int) -> Iterator[Segment]:
    first = 0
    for info in manifest.shards:
        if first <= row < first + info.rows:
            shard = _fetch_shard(folder, info)
            for index in range(*shard.segment_offsets[row - first : row - first + 2]):
                yield _segment(shard, index, first)
        first += info.rows


def segments_of_document(folder: Location, manifest: Manifest, doc_id: int) -> Iterator[Segment]:
    first = 0
    for info in manifest.shards:
        shard = _fetch_shard(folder, info)
        for index in np.flatnonzero(shard.doc_ids == doc_id).tolist():
            yield _segment(shard, index, first)
        first += info.rows


def _segment(shard: Shard, index: int, first_row: int) -> Segment:
    row = int(np.searchsorted(shard.segment_offsets, index, "right")) - 1
    place = index - int(shard.segment_offsets[row])
    in_row = shard.row_cu_seqlens(row)[place : place + 2]
    start, stop = (in_row + shard.token_offsets[row]).tolist()
    mask, labels = shard.loss_mask, shard.desirable
    targets = np.ones(stop - start, bool) if mask is None else unpack_bits(mask, start, stop)
    targets[0] = False
    return Segment(
        row=first_row + row,
        place=place,
        start=int(in_row[0]),
        doc_id=int(shard.doc_ids[index]),
        doc_offset=int(shard.doc_offsets[index]),
        ids=shard.input_ids[start:stop],
        targets=targets,
        desirable=None if labels is None else bool(unpack_bits(labels, index, index + 1)[0]),
    )
