"""Write: gather each shard's tokens, and write the tables. Working files go once they are used."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from packprep.formats.columns import Column
from packprep.formats.manifest import CHECKSUMS, DOCUMENTS, ROW_COUNTS, ShardInfo
from packprep.formats.row_counts import ROW_DTYPE, compute_count_checksums, write_row_counts
from packprep.formats.statistics import ImageCounts
from packprep.pipeline.accounting.ledger import FateLedger
from packprep.pipeline.runtime.tasks import Runtime
from packprep.pipeline.runtime.work import (
    SHARED,
    draft_folder,
    fingerprint,
    remove_files,
    write_shared,
)
from packprep.pipeline.stages.encode import Encoded
from packprep.pipeline.stages.encode.files import IMAGES, SEGMENTS, Chunk
from packprep.pipeline.stages.pack import Packed
from packprep.pipeline.stages.pack.task import BY_CHUNK, PLACED, share
from packprep.pipeline.stages.write.images import image_tasks
from packprep.pipeline.stages.write.shards import COUNTS, Scatter, WriteShard
from packprep.pipeline.stages.write.table import JoinTable, table_tasks
from packprep.storage.checksum import FileInfo, describe_file
from packprep.storage.paths import Url, move


@dataclass(frozen=True, kw_only=True)
class Written:
    shards: list[ShardInfo]
    files: list[FileInfo]
    # By its name in the dataset, where each lies among the working files.
    places: dict[str, str]
    inputs: dict[str, FateLedger]
    images: ImageCounts | None


def write_all(
    runtime: Runtime, encoded: Encoded, packed: Packed, columns: list[Column], last: bool = True
) -> Written:
    """Two datasets may be written from the same tokens. Only the `last` uses them up."""
    remove_files(runtime.work, (chunk.file(SEGMENTS) for chunk in encoded.chunks))
    remote = isinstance(runtime.work, Url)
    blocks = _scatter(runtime, packed, last) if remote else [task.block for task, _ in packed]
    writes: list[WriteShard] = []
    # Each working file, by the last shard that reads it
    last_reader: dict[str, int] = {}
    for (pack, receipt), chunks in zip(packed, blocks, strict=True):
        rows, shared = receipt.ledger.rows, write_shared(runtime.work, chunks)
        count = -(-rows // max(1, runtime.sizes.shard_tokens // pack.options.seq_len))
        for index in range(count):
            own = share(rows, index, count)
            writes.append(WriteShard(shared, pack.name, own, len(writes), pack.columns, columns))
        read = [file for chunk in chunks for file in chunk.token_files().values()]
        read *= last or remote
        read += [f"{pack.name}/{PLACED}", f"{pack.name}/{BY_CHUNK}"]
        last_reader |= dict.fromkeys(read if count else (), len(writes) - 1)
    used_up: dict[int, list[str]] = {}
    for name, index in last_reader.items():
        used_up.setdefault(index, []).append(name)

    parts = table_tasks(encoded, packed, runtime.sizes.table_records)
    table, images = JoinTable([part.name for part in parts]), image_tasks(runtime, encoded.chunks)
    shards, image_tokens = [], 0
    inputs: dict[str, FateLedger] = defaultdict(FateLedger)
    with runtime.observer.stage("Writing", sum(task.weight for task in writes), "rows") as advance:
        tabulated = runtime.map(parts, advance)
        packs = list(runtime.map(images, advance))
        remove_files(
            runtime.work, (c.file(IMAGES) for c in encoded.chunks if last and c.image_bytes)
        )
        shard_receipts = runtime.map(writes, advance)
        for counted in tabulated:
            for name, ledger in counted.items():
                inputs[name].update(ledger)
        joined = runtime.map([table], advance)
        for index, written in enumerate(shard_receipts):
            remove_files(runtime.work, used_up.get(index, ()))
            shards.append(written.shard)
            image_tokens += written.image_tokens
        documents = next(joined)
    remove_files(runtime.work, (f"{part.name}/{DOCUMENTS}" for part in parts))

    joined_places = {n: f"{SHARED}/{fingerprint(table)}-{n}" for n in (ROW_COUNTS, CHECKSUMS)}
    files = [documents, *_join_lists(runtime, writes, table, joined_places)]
    places = {s.name: f"{task.name}/{s.name}" for task, s in zip(writes, shards, strict=True)}
    places |= {DOCUMENTS: f"{table.name}/{DOCUMENTS}"} | joined_places
    for task, stored in zip(images, packs, strict=True):
        files += stored.files
        places |= {file.name: f"{task.name}/{file.name}" for file in stored.files}
    totals = ImageCounts(
        files=sum(own.images for own in packs),
        bytes=sum(own.files[0].bytes for own in packs),
        uses=sum(own.uses for own in packs),
        tokens=image_tokens,
    )
    return Written(
        shards=shards,
        files=files,
        places=places,
        inputs=inputs,
        images=totals if packs else None,
    )


def count_fates(runtime: Runtime, encoded: Encoded, packed: Packed) -> dict[str, FateLedger]:
    """What the table would say, by input."""
    inputs: dict[str, FateLedger] = defaultdict(FateLedger)
    for task in table_tasks(encoded, packed, runtime.sizes.table_records):
        for _ in task.rows(runtime.work, inputs):
            pass
    return inputs


def _scatter(runtime: Runtime, packed: Packed, last: bool) -> list[tuple[Chunk, ...]]:
    """For each pack task, its block's chunks as they were rewritten for it."""
    tasks: list[Scatter] = []
    blocks = []
    for block, members in groupby(packed, lambda member: member[0].block):
        edges = [(task.name, receipt.by_chunk) for task, receipt in members]
        own = [
            Scatter(chunk=chunk, packs=tuple((name, at[i], at[i + 1]) for name, at in edges))
            for i, chunk in enumerate(block)
        ]
        blocks += [tuple(task.rewritten(group) for task in own) for group in range(len(edges))]
        tasks += own
    with runtime.observer.stage("Shuffling", len(tasks), "chunks") as advance:
        for task, _ in zip(tasks, runtime.map(tasks, advance), strict=True):
            remove_files(runtime.work, task.chunk.token_files().values() if last else ())
    return blocks


def _join_lists(
    runtime: Runtime, writes: list[WriteShard], table: JoinTable, places: dict[str, str]
) -> list[FileInfo]:
    """Writes rows.npy and checksums.bin, from the parts that the tasks have left."""
    work, rows = runtime.work, sum(task.weight for task in writes)
    files = (work / task.name / COUNTS for task in writes)
    parts = (np.frombuffer(file.read_bytes(), ROW_DTYPE) for file in files)
    with draft_folder(work) as draft:
        write_row_counts(draft / ROW_COUNTS, parts, rows)
        counts = describe_file(draft / ROW_COUNTS)
        with (draft / CHECKSUMS).open("wb") as file:
            file.writelines((work / task.name / CHECKSUMS).read_bytes() for task in writes)
            file.writelines(part.data for part in compute_count_checksums(draft, counts, rows))
            file.write((work / table.name / CHECKSUMS).read_bytes())
        checksums = describe_file(draft / CHECKSUMS)
        for name, place in places.items():
            move(draft / name, work / place)
    return [counts, checksums]
