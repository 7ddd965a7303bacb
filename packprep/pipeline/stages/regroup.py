"""The regroup stage, which makes an input that is a built dataset quick to read in chunks.

A chunk reads a span of consecutive documents, but packing has scattered those over hundreds of
shards. So each shard is read once, and copied with its segments sorted by span:

    shard [7 2 9 | 3 8 1]   ->   copy [2 3 1] [7 9 8]      for the spans 0 to 5 and 5 to 10

An index then lists each span's pieces, of which every copy has at most one. The driver holds
it in memory, at an estimated 2 GB for each trillion tokens.
"""

from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np

from packprep.formats.columns import DOC_IDS, Column
from packprep.formats.manifest import ShardInfo, read_manifest
from packprep.ordering.seen import SeenPart
from packprep.pipeline.inputs.chunks import Chunks
from packprep.pipeline.inputs.source import Part
from packprep.pipeline.progress import Advance
from packprep.pipeline.readers.base import RegroupedRange
from packprep.pipeline.readers.dataset import (
    DATASET_FORMAT,
    REGROUPED_FILE,
    REGROUPED_INDEX_ENTRY,
    SEEN_COLUMN,
    encode_segments,
)
from packprep.pipeline.runtime.tasks import Runtime, Task, thread_cached
from packprep.pipeline.runtime.work import (
    INPUT,
    fingerprint,
    make_folder,
    read_shared,
    write_shared,
)
from packprep.pipeline.stages.seen import SeenFlags
from packprep.storage.checksum import require_intact
from packprep.storage.paths import Location, as_location, on_disk, write_whole


def regroup(
    runtime: Runtime, chunks: Chunks, check_files: bool, seen: dict[int, SeenPart]
) -> Chunks:
    """Returns the same chunks, in which each span of a built dataset knows its pieces."""
    built = [part for parts in chunks for part in parts if part.span.format == DATASET_FORMAT]
    # By the source's number and the span's start
    pieces: dict[tuple[int, int], RegroupedRange] = {}
    for number, group in groupby(built, lambda part: part.source.number):
        parts = list(group)
        regrouped = _regroup_dataset(runtime, parts, check_files, seen.get(number))
        for part, found in zip(parts, regrouped, strict=True):
            pieces[number, part.span.start] = found

    def with_pieces(part: Part) -> Part:
        found = pieces.get((part.source.number, part.span.start))
        return replace(part, span=replace(part.span, pieces=found)) if found else part

    return [tuple(map(with_pieces, parts)) for parts in chunks]


@dataclass(frozen=True)
class RegroupReceipt:
    """For each piece of a shard's copy, in order: the number of its span, and its bytes."""

    spans: list[int]
    sizes: list[int]


@dataclass(frozen=True)
class RegroupShard(Task[RegroupReceipt]):
    """Copies one shard, with its segments sorted by span."""

    stage = INPUT
    receipt = RegroupReceipt

    dataset: str
    shard: ShardInfo
    columns: tuple[Column, ...]
    # This names a shared list of doc ids: the first span's start and stop, then the second's, ...
    span_edges: str
    check_file: bool
    first_row: int
    seen: SeenFlags | None

    @property
    def weight(self) -> int:
        return self.shard.bytes

    def run(self, work: Location, out: Path, advance: Advance) -> RegroupReceipt:
        # These import pyarrow, which would slow the start of every build.
        from packprep.formats.shard import map_shard
        from packprep.prefixes.stored import take_whole_sequences

        def read_edges() -> np.ndarray:
            return np.array(read_shared(work, self.span_edges, list[int]))

        with on_disk(as_location(self.dataset), self.shard.name) as local:
            if self.check_file:
                require_intact(local / self.shard.name, self.shard, self.dataset)
            shard = map_shard(local, self.shard, self.columns)
        edges = thread_cached("spans", self.span_edges, read_edges)
        doc_ids = shard.per_segment[DOC_IDS.name]
        if self.seen:
            rows = self.first_row + np.arange(self.shard.rows).repeat(
                np.diff(shard.segment_offsets)
            )
            shard.per_segment[SEEN_COLUMN] = self.seen.of_segments(work, rows, doc_ids)
        edges_passed = np.searchsorted(edges, doc_ids, "right")
        order = np.argsort(edges_passed, kind="stable")
        distinct, starts = np.unique(edges_passed[order], return_index=True)

        receipt = RegroupReceipt(spans=[], sizes=[])
        with (out / REGROUPED_FILE).open("wb") as file:
            for passed, segments in zip(
                distinct.tolist(), np.split(order, starts[1:]), strict=True
            ):
                # After an even number of edges, a document lies between the spans of a sample.
                span, is_inside = divmod(passed, 2)
                if is_inside:
                    receipt.spans.append(span)
                    sequences = take_whole_sequences(shard, segments, self.columns)
                    receipt.sizes.append(file.write(encode_segments(sequences)))
        return receipt


def _regroup_dataset(
    runtime: Runtime, parts: list[Part], check_files: bool, seen: SeenPart | None
) -> list[RegroupedRange]:
    """Copies the shards of one dataset, and returns the pieces of each of its parts."""
    source = parts[0].source
    folder = as_location(source.location)
    manifest = read_manifest(folder)
    edges = [edge for part in parts for edge in (part.span.start, part.span.stop)]
    span_edges = write_shared(runtime.work, edges)
    flags = SeenFlags.write(runtime.work, folder, seen) if seen else None
    tasks = [
        RegroupShard(
            source.location, shard, manifest.columns, span_edges, check_files, first_row, flags
        )
        for shard, first_row in zip(manifest.shards, manifest.row_offsets, strict=False)
    ]

    spans, entries = [], []
    with runtime.observer.stage("Regrouping", source.bytes, "bytes") as advance:
        receipts = runtime.map(tasks, advance)
        for file in manifest.files if check_files else ():
            # Images and checksums are checked whenever they are read.
            if not file.name.endswith(".bin"):
                require_intact(folder / file.name, file, source.location)
        for task, receipt in zip(tasks, receipts, strict=True):
            spans.append(np.array(receipt.spans, np.int64))
            entries.append(_index_entries(task, receipt))

    span_of_entry = np.concatenate(spans)
    index = np.concatenate(entries)[np.argsort(span_of_entry, kind="stable")]
    index_path = f"{INPUT}/{fingerprint([task.name for task in tasks])}"
    make_folder(runtime.work / INPUT)
    write_whole(runtime.work / index_path, index.tobytes())
    stops = np.bincount(span_of_entry, minlength=len(parts)).cumsum().tolist()
    return [
        RegroupedRange(str(runtime.work), index_path, *bounds) for bounds in pairwise([0, *stops])
    ]


def _index_entries(task: RegroupShard, receipt: RegroupReceipt) -> np.ndarray:
    offsets = np.cumsum([0, *receipt.sizes])
    entries = np.empty(len(receipt.sizes), REGROUPED_INDEX_ENTRY)
    entries["task"] = task.name
    entries["start"] = offsets[:-1]
    entries["stop"] = offsets[1:]
    return entries
