"""Write: gather one shard's tokens from the encoded chunks."""

import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from packprep.formats.manifest import shard_name
from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.runtime.tasks import Receipt, Task, read_shared
from packprep.pipeline.stages import chunk, plan
from packprep.storage.checksum import describe_file
from packprep.storage.paths import Location, Url

COUNTS = "counts"


@dataclass(frozen=True, kw_only=True)
class TokenFiles:
    """Where one chunk's tokens are, for one plan."""

    ids: str
    id_type: str
    mask: str | None


@dataclass(frozen=True, kw_only=True)
class Scatter(Task):
    """Rewrites a chunk in the order of its rows, so that a shard needs one request for it."""

    stage = "scatter"

    source: chunk.Chunk
    # For each plan of the chunk's block: its name, and the chunk's range in its BY_CHUNK.
    plans: tuple[tuple[str, int, int], ...]

    @property
    def weight(self) -> int:
        return 1

    def files(self, group: int) -> TokenFiles:
        return token_files(self.source, self.name, f"-{group}")

    def run(self, work: Location, out: Path, advance: Advance) -> Receipt:
        types = {chunk.IDS: self.source.id_type} | ({chunk.MASK: "?"} if self.source.masked else {})
        for name, dtype in types.items():
            data = memoryview((work / self.source.name / name).read_bytes())
            for group, (plan_name, start, stop) in enumerate(self.plans):
                if start < stop:
                    runs = chunk.read_rows(work / plan_name / plan.BY_CHUNK, plan.RUN, start, stop)
                    joined = _join(data, runs["start"], runs["length"], dtype)
                    (out / f"{name}-{group}").write_bytes(joined.data)
        return {}


def token_files(source: chunk.Chunk, folder: str, suffix: str = "") -> TokenFiles:
    mask = f"{folder}/{chunk.MASK}{suffix}" if source.masked else None
    return TokenFiles(ids=f"{folder}/{chunk.IDS}{suffix}", id_type=source.id_type, mask=mask)


@dataclass(frozen=True, kw_only=True)
class WriteShard(Task):
    stage = "write"

    # A shared list of TokenFiles, one for each chunk of the block.
    sources: str
    plan_name: str
    rows: tuple[int, int]
    index: int
    id_type: str
    masked: bool
    labelled: bool

    @property
    def weight(self) -> int:
        return self.rows[1] - self.rows[0]

    def run(self, work: Location, out: Path, advance: Advance) -> Receipt:
        # pyarrow would slow every worker's start.
        from packprep.formats.row_counts import count_rows
        from packprep.formats.shard import Shard, write_shard

        planned, (first, last) = work / self.plan_name, self.rows
        offsets = chunk.read_rows(planned / plan.ROW_OFFSETS, plan.OFFSET, first, last + 1)
        placed = chunk.read_rows(planned / plan.PLACED, plan.PLACED_SEGMENT, *offsets[[0, -1]])
        sources = read_shared(work, self.sources, list[TokenFiles])
        ids, mask = np.empty(int(placed["length"].sum()), self.id_type), None
        _gather(ids, placed, [(work / files.ids, files.id_type) for files in sources])
        if self.masked:
            mask = np.ones(len(ids), bool)
            _gather(mask, placed, [(work / f.mask, "?") if f.mask else None for f in sources])
        shard = Shard.from_segments(
            input_ids=ids,
            lengths=placed["length"],
            segment_offsets=offsets - offsets[0],
            doc_ids=placed["doc"],
            doc_offsets=placed["offset"],
            loss_mask=mask,
            desirable=placed["desirable"] if self.labelled else None,
        )
        path = out / shard_name(self.index)
        write_shard(path, shard)
        counts = count_rows(shard)
        (out / COUNTS).write_bytes(counts.data)
        totals = {name: int(counts[name].sum()) for name in ("segments", "tokens", "targets")}
        return asdict(describe_file(path)) | {"rows": shard.num_rows} | totals


def _gather(
    into: np.ndarray, placed: np.ndarray, files: Sequence[tuple[Location, str] | None]
) -> None:
    """Opens one chunk at a time, so that neither open files nor memory follow the corpus."""
    places = np.cumsum(placed["length"]) - placed["length"]
    order = np.lexsort((placed["start"], placed["chunk"]))
    chunks, firsts = np.unique(placed["chunk"][order], return_index=True)
    for index, own in zip(chunks.tolist(), np.split(order, firsts[1:]), strict=True):
        if (source := files[index]) is None:
            continue
        file, dtype = source
        starts, lengths, size = (
            placed["start"][own],
            placed["length"][own],
            np.dtype(dtype).itemsize,
        )
        with _view(file, int(starts[0]) * size, int(starts[-1] + lengths[-1]) * size) as data:
            if dtype == into.dtype:
                _copy(into, places[own], data, starts - starts[0], lengths)
            else:
                converted = _join(data, starts - starts[0], lengths, dtype).astype(into.dtype)
                joined = np.cumsum(lengths) - lengths
                _copy(into, places[own], converted.data.cast("B"), joined, lengths)


@contextmanager
def _view(file: Location, start: int, stop: int) -> Iterator[memoryview]:
    if isinstance(file, Url):
        yield memoryview(file.read_range(start, stop))
        return
    with (
        file.open("rb") as opened,
        mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
        memoryview(mapped) as whole,
        whole[start:stop] as part,
    ):
        yield part


def _join(data: memoryview, starts: np.ndarray, lengths: np.ndarray, dtype: str) -> np.ndarray:
    joined = np.empty(int(lengths.sum()), dtype)
    _copy(joined, np.cumsum(lengths) - lengths, data, starts, lengths)
    return joined


def _copy(
    into: np.ndarray, places: np.ndarray, data: memoryview, starts: np.ndarray, lengths: np.ndarray
) -> None:
    target = into.data.cast("B")
    for to, start, size in zip(
        *(np.stack([places, starts, lengths]) * into.itemsize).tolist(), strict=True
    ):
        target[to : to + size] = data[start : start + size]
