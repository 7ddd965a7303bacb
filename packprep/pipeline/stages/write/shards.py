"""The tasks that put tokens in the order of their rows."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from packprep.formats.checksums import compute_block_checksums
from packprep.formats.columns import IMAGE_IDS, Column
from packprep.formats.manifest import CHECKSUMS, ShardInfo, shard_name
from packprep.formats.segments import Segments
from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.runtime.tasks import Task
from packprep.pipeline.runtime.work import WRITE, read_shared
from packprep.pipeline.stages.encode.files import Chunk, read_array, segment_dtype
from packprep.pipeline.stages.pack.task import BY_CHUNK, OFFSET, PLACED, ROW_OFFSETS, RUN
from packprep.pipeline.stages.write.gather import gather, join_runs
from packprep.storage.checksum import describe_file
from packprep.storage.paths import Location

# Beside each shard: its rows' entries of rows.npy.
COUNTS = "counts"


@dataclass(frozen=True, kw_only=True)
class Scatter(Task[None]):
    """Rewrites a chunk in object storage, so that a shard needs only one request for it."""

    stage, receipt = WRITE, None

    chunk: Chunk
    # For each pack task of the chunk's block: its name, and the chunk's range in its BY_CHUNK.
    packs: tuple[tuple[str, int, int], ...]

    @property
    def weight(self) -> int:
        return 1

    def rewritten(self, group: int) -> Chunk:
        return replace(self.chunk, folder=self.name, suffix=group)

    def run(self, work: Location, out: Path, advance: Advance) -> None:
        for name, file in self.chunk.token_files().items():
            data, dtype = memoryview((work / file).read_bytes()), self.chunk.token_columns[name]
            for group, (pack, start, stop) in enumerate(self.packs):
                if start < stop:
                    runs = read_array(work / pack / BY_CHUNK, RUN, start, stop)
                    target = out / Path(self.rewritten(group).token_files()[name]).name
                    target.write_bytes(join_runs(data, runs["start"], runs["length"], dtype).data)


@dataclass(frozen=True)
class ShardReceipt:
    shard: ShardInfo
    image_tokens: int


@dataclass(frozen=True)
class WriteShard(Task[ShardReceipt]):
    stage, receipt = WRITE, ShardReceipt

    # A shared list of the block's Chunks
    chunks: str
    pack: str
    rows: tuple[int, int]
    index: int
    # As the working files have them, and as the shard is to
    working_columns: list[Column]
    columns: list[Column]

    @property
    def weight(self) -> int:
        return self.rows[1] - self.rows[0]

    def run(self, work: Location, out: Path, advance: Advance) -> ShardReceipt:
        # pyarrow would slow every worker's start.
        from packprep.formats.shard import count_rows, read_shard, write_shard

        packed, (first, last) = work / self.pack, self.rows
        offsets = read_array(packed / ROW_OFFSETS, OFFSET, first, last + 1)
        placed = read_array(packed / PLACED, segment_dtype(self.working_columns), *offsets[[0, -1]])
        chunks = read_shared(work, self.chunks, list[Chunk])
        segments, offsets = Segments(placed["length"], {}, {}), offsets - offsets[0]
        for column in self.columns:
            if column.per == "token":
                segments.per_token[column.name] = gather(work, chunks, placed, column)
            else:
                segments.per_segment[column.name] = placed["columns"][column.name].astype(
                    column.dtype
                )
        path = out / shard_name(self.index)
        write_shard(path, segments, offsets, self.columns)
        counts = count_rows(segments, offsets)
        (out / COUNTS).write_bytes(counts.data)
        totals: dict[str, Any] = {"rows": len(counts)}
        totals |= {name: int(counts[name].sum()) for name in ("segments", "tokens", "targets")}
        image_tokens = int(np.count_nonzero(segments.per_token.get(IMAGE_IDS.name, ())))
        info = ShardInfo(**asdict(describe_file(path)), **totals)
        rows = read_shard(out, info, self.columns).compute_checksums()
        blocks = compute_block_checksums(out, info)
        (out / CHECKSUMS).write_bytes(np.concatenate([rows, *blocks]).data)
        return ShardReceipt(info, image_tokens)
