"""Write: gather one shard's tokens from the encoded chunks."""

import mmap
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from packprep.formats.checksum import describe_file
from packprep.formats.manifest import shard_name
from packprep.pipeline.observer import Advance
from packprep.pipeline.stages import chunk, plan
from packprep.pipeline.tasks import Receipt, Task

COUNTS = "counts"


@dataclass(frozen=True, kw_only=True)
class WriteShard(Task):
    stage = "write"

    chunk_list: str
    plan_name: str
    rows: tuple[int, int]
    index: int
    id_type: str
    masked: bool
    labelled: bool

    @property
    def weight(self) -> int:
        return self.rows[1] - self.rows[0]

    def run(self, work: Path, out: Path, advance: Advance) -> Receipt:
        # pyarrow would slow every worker's start.
        from packprep.formats.row_counts import count_rows
        from packprep.formats.shard import Shard, write_shard

        planned, (first, last) = work / self.plan_name, self.rows
        offsets = chunk.read_rows(planned / plan.ROW_OFFSETS, plan.OFFSET, first, last + 1)
        placed = chunk.read_rows(planned / plan.PLACED, plan.PLACED_SEGMENT, *offsets[[0, -1]])
        folders = [work / entry.name for entry in chunk.read_chunk_list(work / self.chunk_list)]
        shard = Shard.from_segments(
            input_ids=_gather(placed, folders, chunk.IDS, self.id_type),
            lengths=placed["length"],
            segment_offsets=offsets - offsets[0],
            doc_ids=placed["doc"],
            doc_offsets=placed["offset"],
            loss_mask=_gather(placed, folders, chunk.MASK, "?") if self.masked else None,
            desirable=placed["desirable"] if self.labelled else None,
        )
        path = out / shard_name(self.index)
        write_shard(path, shard)
        counts = count_rows(shard)
        (out / COUNTS).write_bytes(counts.data)
        totals = {name: int(counts[name].sum()) for name in ("segments", "tokens", "targets")}
        return asdict(describe_file(path)) | {"rows": shard.num_rows} | totals


def _gather(placed: np.ndarray, folders: list[Path], name: str, dtype: str) -> np.ndarray:
    """Maps one chunk at a time, so that neither open files nor memory follow the corpus."""
    gathered = np.empty(int(placed["length"].sum()), dtype)
    sizes, sources = placed["length"] * gathered.itemsize, placed["start"] * gathered.itemsize
    copies = np.stack([np.cumsum(sizes) - sizes, sources, sizes])
    order = np.lexsort((sources, placed["chunk"]))
    chunks, firsts = np.unique(placed["chunk"][order], return_index=True)
    target = gathered.data.cast("B")
    for index, own in zip(chunks.tolist(), np.split(order, firsts[1:]), strict=True):
        with (
            (folders[index] / name).open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
            memoryview(mapped) as source,
        ):
            for to, start, size in zip(*copies[:, own].tolist(), strict=True):
                target[to : to + size] = source[start : start + size]
    return gathered
