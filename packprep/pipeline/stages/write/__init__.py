"""Write: gather each shard's tokens, and write the tables. Working files go once they are used."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from packprep.formats.columns import Column
from packprep.formats.manifest import DOCUMENTS, ROW_COUNTS, ShardInfo
from packprep.formats.row_counts import ROW_DTYPE, write_row_counts
from packprep.pipeline.runtime.tasks import Runtime
from packprep.pipeline.runtime.work import draft_folder, remove_files, write_shared
from packprep.pipeline.stages.encode import Encoded
from packprep.pipeline.stages.encode.files import SEGMENTS, Chunk
from packprep.pipeline.stages.pack import Packed
from packprep.pipeline.stages.pack.task import BY_CHUNK, PLACED, share
from packprep.pipeline.stages.write.shards import COUNTS, Scatter, WriteShard
from packprep.pipeline.stages.write.table import WriteTable
from packprep.storage.checksum import FileInfo, describe_file
from packprep.storage.paths import Url, move


@dataclass(frozen=True, kw_only=True)
class Written:
    shards: list[ShardInfo]
    files: list[FileInfo]
    # By its name in the dataset, where each lies among the working files.
    places: dict[str, str]
    fates: Counter[str]


def write_all(runtime: Runtime, encoded: Encoded, packed: Packed, columns: list[Column]) -> Written:
    remove_files(runtime.work, (chunk.file(SEGMENTS) for chunk in encoded.chunks))
    remote = isinstance(runtime.work, Url)
    blocks = _scatter(runtime, packed) if remote else [task.block for task, _ in packed]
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
        read += [f"{pack.name}/{PLACED}", f"{pack.name}/{BY_CHUNK}"]
        last_reader |= dict.fromkeys(read if count else (), len(writes) - 1)
    used_up: dict[int, list[str]] = {}
    for name, index in last_reader.items():
        used_up.setdefault(index, []).append(name)

    table, shards = table_task(runtime, encoded, packed), []
    with runtime.observer.stage("Writing", sum(task.weight for task in writes), "rows") as advance:
        # The table is one long task, so it starts first and is waited for last.
        tables = runtime.map([table], advance)
        for index, shard in enumerate(runtime.map(writes, advance)):
            remove_files(runtime.work, used_up.get(index, ()))
            shards.append(shard)
        tabulated = next(tables)
    places = {s.name: f"{task.name}/{s.name}" for task, s in zip(writes, shards, strict=True)}
    return Written(
        shards=shards,
        files=[tabulated.file, _write_row_counts(runtime, writes)],
        places=places | {DOCUMENTS: f"{table.name}/{DOCUMENTS}", ROW_COUNTS: ROW_COUNTS},
        fates=tabulated.fates,
    )


def table_task(runtime: Runtime, encoded: Encoded, packed: Packed) -> WriteTable:
    cuts = tuple((task.name, receipt.cut) for task, receipt in packed if receipt.cut)
    return WriteTable(origins=write_shared(runtime.work, encoded.origins), cuts=cuts)


def _scatter(runtime: Runtime, packed: Packed) -> list[tuple[Chunk, ...]]:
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
            remove_files(runtime.work, task.chunk.token_files().values())
    return blocks


def _write_row_counts(runtime: Runtime, writes: list[WriteShard]) -> FileInfo:
    files = (runtime.work / task.name / COUNTS for task in writes)
    parts = (np.frombuffer(file.read_bytes(), ROW_DTYPE) for file in files)
    with draft_folder(runtime.work) as draft:
        write_row_counts(draft / ROW_COUNTS, parts, sum(task.weight for task in writes))
        info = describe_file(draft / ROW_COUNTS)
        move(draft / ROW_COUNTS, runtime.work / ROW_COUNTS)
    return info
