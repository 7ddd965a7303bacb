"""Regroup: read each shard of a built input once, and sort its segments by chunk."""

from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np

from packprep.formats.columns import DOC_IDS, Column
from packprep.formats.manifest import ShardInfo, read_manifest
from packprep.pipeline.inputs.chunks import Chunks
from packprep.pipeline.inputs.source import Part
from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.readers.base import Pieces
from packprep.pipeline.readers.dataset import FORMAT
from packprep.pipeline.readers.regrouped import COPY, PIECE, encode_piece
from packprep.pipeline.runtime.tasks import Runtime, Task, keep
from packprep.pipeline.runtime.work import (
    INPUT,
    fingerprint,
    make_folder,
    read_shared,
    write_shared,
)
from packprep.storage.checksum import require_intact
from packprep.storage.paths import Location, as_location, on_disk, write_whole


@dataclass(frozen=True)
class Regroup(Task[list[tuple[int, int]]]):
    """Its receipt has each piece's span and size."""

    stage, receipt = INPUT, list[tuple[int, int]]

    folder: str
    shard: ShardInfo
    columns: tuple[Column, ...]
    # A shared list of each span's first document and its end, in order
    spans: str
    checked: bool

    @property
    def weight(self) -> int:
        return self.shard.bytes

    def run(self, work: Location, out: Path, advance: Advance) -> list[tuple[int, int]]:
        # pyarrow would slow every worker's start.
        from packprep.formats.prefixes import take_whole
        from packprep.formats.shard import read_shard

        with on_disk(as_location(self.folder), self.shard.name) as local:
            if self.checked:
                require_intact(local / self.shard.name, self.shard, self.folder)
            shard = read_shard(local, self.shard, self.columns)
        edges = keep(
            "spans", self.spans, lambda: np.array(read_shared(work, self.spans, list[int]))
        )
        places = np.searchsorted(edges, shard.per_segment[DOC_IDS.name], "right")
        order = np.argsort(places, kind="stable")
        found, firsts = np.unique(places[order], return_index=True)
        with (out / COPY).open("wb") as file:
            return [
                (place // 2, file.write(encode_piece(take_whole(shard, own))))
                for place, own in zip(found.tolist(), np.split(order, firsts[1:]), strict=True)
                if place % 2  # The others lie between the spans of a sample.
            ]


def regroup(runtime: Runtime, chunks: Chunks, checked: bool) -> Chunks:
    """The same chunks, with the pieces of each built dataset's span."""
    built = (part for chunk in chunks for part in chunk if part.span.format == FORMAT)
    pieces: dict[tuple[int, int], Pieces] = {}
    for number, group in groupby(built, lambda part: part.source.number):
        parts = list(group)
        for part, own in zip(parts, _copy_shards(runtime, parts, checked), strict=True):
            pieces[number, part.span.start] = own

    def with_pieces(part: Part) -> Part:
        own = pieces.get((part.source.number, part.span.start))
        return replace(part, span=replace(part.span, pieces=own)) if own else part

    return [tuple(map(with_pieces, chunk)) for chunk in chunks]


def _copy_shards(runtime: Runtime, parts: list[Part], checked: bool) -> list[Pieces]:
    source, work = parts[0].source, runtime.work
    manifest = read_manifest(folder := as_location(source.location))
    spans = write_shared(work, [edge for p in parts for edge in (p.span.start, p.span.stop)])
    tasks = [Regroup(source.location, s, manifest.columns, spans, checked) for s in manifest.shards]
    owners, entries = [], []
    with runtime.observer.stage("Regrouping", source.bytes, "bytes") as advance:
        receipts = runtime.map(tasks, advance)
        for file in manifest.files if checked else ():
            if not file.name.endswith(".bin"):  # An image is checked whenever it is read.
                require_intact(folder / file.name, file, source.location)
        for task, receipt in zip(tasks, receipts, strict=True):
            numbers, sizes = np.array(receipt, np.int64).reshape(-1, 2).T
            own = np.empty(len(sizes), PIECE)
            own["task"], own["start"], own["stop"] = (
                task.name,
                sizes.cumsum() - sizes,
                sizes.cumsum(),
            )
            owners.append(numbers)
            entries.append(own)
    owner = np.concatenate(owners)
    index = f"{INPUT}/{fingerprint([task.name for task in tasks])}"
    make_folder(work / INPUT)
    write_whole(work / index, np.concatenate(entries)[owner.argsort(kind="stable")].tobytes())
    ends = [0, *np.bincount(owner, minlength=len(parts)).cumsum().tolist()]
    return [Pieces(str(work), index, *ends[n : n + 2]) for n in range(len(parts))]
