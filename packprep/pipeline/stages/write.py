"""The write stage, which gathers each shard's tokens from the chunks, and writes the dataset.

    shard-*.arrow              one task each
    images-*.bin, .npy         one task for each pack of images
    documents.parquet          see table.py
    rows.npy, checksums.bin    joined by the driver, from the parts that the tasks leave

A shard draws on up to 512 chunks, at many places in each. In object storage that would take too
many requests, so there each chunk is first rewritten in the order of its rows. Working files are
deleted as soon as their last reader is done, which keeps the peak disk space low.
"""

import math
import mmap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from pathlib import Path

import numpy as np

from packprep.formats.checksums import compute_block_checksums
from packprep.formats.columns import IMAGE_IDS, Column
from packprep.formats.manifest import CHECKSUMS, ROW_COUNTS, WORK, ShardInfo, shard_name
from packprep.formats.row_counts import ROW_DTYPE, compute_count_checksums, write_row_counts
from packprep.formats.segments import Segments, starts_of
from packprep.formats.statistics import ImageCounts
from packprep.images.packs import IMAGE_USE, ImagePack, count_images, count_packs, gather_image_pack
from packprep.ordering.shuffle import group_indexes
from packprep.pipeline.ledger import InputLedger
from packprep.pipeline.progress import Advance
from packprep.pipeline.runtime.tasks import Runtime, Task
from packprep.pipeline.runtime.work import (
    SHARED,
    WRITE,
    draft_folder,
    fingerprint,
    read_shared,
    remove_files,
    write_shared,
)
from packprep.pipeline.stages.chunk_files import (
    HASH_RANGES,
    IMAGE_FILES,
    IMAGE_USES,
    SEGMENTS,
    EncodedChunk,
    read_array,
    read_by_hash,
    segment_dtype,
    take_entries,
)
from packprep.pipeline.stages.encode import EncodedInput
from packprep.pipeline.stages.pack import (
    PLACED,
    ROW_OFFSET,
    ROW_OFFSETS,
    TOKEN_RANGE,
    TOKEN_RANGES,
    PackedGroup,
    equal_part,
)
from packprep.pipeline.stages.table import TableWriter
from packprep.storage.checksum import FileInfo, describe_file
from packprep.storage.paths import Location, Url, move, sync

# Beside its shard, a task leaves this file with its rows' entries of rows.npy.
_SHARD_ROW_COUNTS = "counts"
# From this size on, a range is copied sooner by a step of a Python loop than by NumPy.
_LONG_RANGE_BYTES = 512


@dataclass
class WrittenFiles:
    """The files of one dataset, which still lie among the working files."""

    shards: list[ShardInfo] = field(default_factory=list)
    files: list[FileInfo] = field(default_factory=list)
    # For each shard's or file's name, its path among the working files
    working_paths: dict[str, str] = field(default_factory=dict)
    # For each input as it was typed, what became of its records
    inputs: dict[str, InputLedger] = field(default_factory=dict)
    images: ImageCounts | None = None

    def add_file(self, file: FileInfo, path: str) -> None:
        self.files.append(file)
        self.working_paths[file.name] = path


def write_all(
    runtime: Runtime,
    encoded: EncodedInput,
    groups: list[PackedGroup],
    columns: list[Column],
    delete_tokens: bool,
) -> WrittenFiles:
    """Writes one dataset. Pass `delete_tokens` unless another will be written from these chunks."""
    work = runtime.work
    remove_files(work, [chunk.file(SEGMENTS) for chunk in encoded.chunks])
    if isinstance(work, Url):
        blocks = _scatter_chunks(runtime, groups, delete_tokens)
    else:
        blocks = [group.task.block for group in groups]
    shard_tasks, last_readers = _make_shard_tasks(runtime, groups, blocks, columns)
    if not delete_tokens:
        for chunk in encoded.chunks:
            for file in chunk.token_files().values():
                last_readers.pop(file, None)
    spent_after = defaultdict(list)
    for file, shard_index in last_readers.items():
        spent_after[shard_index].append(file)

    written = WrittenFiles()
    image_tokens = 0
    rows = sum(task.weight for task in shard_tasks)
    is_in_output = work.name == WORK
    syncs = []
    with (
        runtime.observer.stage("Writing", rows, "rows") as advance,
        ThreadPoolExecutor(1) as syncing,
    ):
        # The table starts first, since its last step is one task and may take the longest.
        table = TableWriter(runtime, encoded, groups)
        image_packs = _write_images(runtime, encoded.chunks, delete_tokens)
        for task, receipt in zip(shard_tasks, runtime.map(shard_tasks, advance), strict=True):
            remove_files(work, spent_after[task.index])
            written.shards.append(receipt.shard)
            path = written.working_paths[receipt.shard.name] = f"{task.name}/{receipt.shard.name}"
            # Publishing waits until the shards are on the disk, so each is sent there at once,
            # unless it lies in --work-dir and will only be copied.
            if is_in_output:
                syncs.append(syncing.submit(sync, work / path))
            image_tokens += receipt.image_tokens
        table_file, written.inputs = table.finish()
    for finished in syncs:
        finished.result()  # The system reports a failed write only once.

    written.add_file(table_file, f"{table.folder}/{table_file.name}")
    join_row_counts_and_checksums(work, shard_tasks, table.folder, written)
    for folder, image_pack in image_packs.items():
        for file_info in image_pack.files:
            written.add_file(file_info, f"{folder}/{file_info.name}")
    written.images = count_images(list(image_packs.values()), image_tokens)
    return written


def _make_shard_tasks(
    runtime: Runtime,
    groups: list[PackedGroup],
    blocks: list[tuple[EncodedChunk, ...]],
    columns: list[Column],
) -> tuple[list["WriteShard"], dict[str, int]]:
    """Returns the tasks, and for each file that they read, the index of the last one to read it."""
    tasks: list[WriteShard] = []
    last_readers = {}
    for (pack_task, receipt), block in zip(groups, blocks, strict=True):
        rows = receipt.ledger.rows
        if not rows:
            continue
        most_rows = max(1, runtime.sizes.shard_tokens // pack_task.options.seq_len)
        shard_count = math.ceil(rows / most_rows)
        shared_block = write_shared(runtime.work, block)
        for number in range(shard_count):
            task = WriteShard(
                index=len(tasks),
                pack_folder=pack_task.name,
                rows=equal_part(rows, number, shard_count),
                block=shared_block,
                working_columns=pack_task.columns,
                columns=columns,
            )
            tasks.append(task)
        files = [f"{pack_task.name}/{PLACED}", f"{pack_task.name}/{TOKEN_RANGES}"]
        for chunk in block:
            files += chunk.token_files().values()
        last_readers.update(dict.fromkeys(files, tasks[-1].index))
    return tasks, last_readers


def join_row_counts_and_checksums(
    work: Location, shard_tasks: Sequence[Task], table_folder: str, written: WrittenFiles
) -> None:
    """Writes rows.npy and checksums.bin, and adds them to `written`."""
    rows = sum(task.weight for task in shard_tasks)
    folders = [work / task.name for task in shard_tasks]
    with draft_folder(work) as draft:
        parts = ((folder / _SHARD_ROW_COUNTS).read_bytes() for folder in folders)
        write_row_counts(draft / ROW_COUNTS, (np.frombuffer(p, ROW_DTYPE) for p in parts), rows)
        row_counts = describe_file(draft / ROW_COUNTS)
        with (draft / CHECKSUMS).open("wb") as file:
            file.writelines((folder / CHECKSUMS).read_bytes() for folder in folders)
            file.writelines(part.data for part in compute_count_checksums(draft, row_counts, rows))
            file.write((work / table_folder / CHECKSUMS).read_bytes())
        for info in (row_counts, describe_file(draft / CHECKSUMS)):
            path = f"{SHARED}/{fingerprint(table_folder)}-{info.name}"
            move(draft / info.name, work / path)
            written.add_file(info, path)


@dataclass(frozen=True)
class ShardReceipt:
    """What one shard holds."""

    shard: ShardInfo
    image_tokens: int


@dataclass(frozen=True, kw_only=True)
class WriteShard(Task[ShardReceipt]):
    """Writes one shard, from a range of the rows of one pack task."""

    stage = WRITE
    receipt = ShardReceipt

    index: int
    pack_folder: str
    rows: tuple[int, int]
    # This names a shared list of the EncodedChunks that hold the rows' tokens.
    block: str
    # The columns as the working files have them, and as the shard is to have them
    working_columns: list[Column]
    columns: list[Column]

    @property
    def weight(self) -> int:
        return self.rows[1] - self.rows[0]

    def run(self, work: Location, out: Path, advance: Advance) -> ShardReceipt:
        segments, row_offsets = self._read_rows(work)
        return store_shard(out, shard_name(self.index), segments, row_offsets, self.columns)

    def _read_rows(self, work: Location) -> tuple[Segments, np.ndarray]:
        """Returns the shard's segments with their tokens, and where each row's segments start."""
        folder = work / self.pack_folder
        first_row, last_row = self.rows
        offsets = read_array(folder / ROW_OFFSETS, ROW_OFFSET, first_row, last_row + 1)
        dtype = segment_dtype(self.working_columns)
        placed = read_array(folder / PLACED, dtype, offsets[0], offsets[-1])
        block = read_shared(work, self.block, list[EncodedChunk])
        per_token, per_segment = {}, {}
        for column in self.columns:
            if column.per == "token":
                per_token[column.name] = _gather_column(work, block, placed, column)
            else:
                per_segment[column.name] = placed["columns"][column.name].astype(column.dtype)
        return Segments(placed["length"], per_token, per_segment), offsets - offsets[0]


def store_shard(
    out: Path, name: str, segments: Segments, row_offsets: np.ndarray, columns: Sequence[Column]
) -> ShardReceipt:
    """Writes a shard into a task's folder, with its parts of rows.npy and checksums.bin."""
    # This imports pyarrow, which would slow the start of every build.
    from packprep.formats.row_counts import count_rows
    from packprep.formats.shard import map_shard, write_shard

    path = out / name
    write_shard(path, segments, row_offsets, columns)
    counts = count_rows(segments, row_offsets)
    (out / _SHARD_ROW_COUNTS).write_bytes(counts.data)
    info = ShardInfo(
        **asdict(describe_file(path)),
        rows=len(counts),
        segments=int(counts["segments"].sum()),
        tokens=int(counts["tokens"].sum()),
        targets=int(counts["targets"].sum()),
    )
    row_checksums = map_shard(out, info, columns).compute_checksums()
    checksums = np.concatenate([row_checksums, *compute_block_checksums(out, info)])
    (out / CHECKSUMS).write_bytes(checksums.data)
    image_tokens = np.count_nonzero(segments.per_token.get(IMAGE_IDS.name, ()))
    return ShardReceipt(info, int(image_tokens))


def _gather_column(
    work: Location, block: list[EncodedChunk], placed: np.ndarray, column: Column
) -> np.ndarray:
    """Returns a per-token column's values for the placed segments, end to end.

    It opens one chunk at a time, so neither the open files nor the memory grow with the corpus.
    """
    values = np.empty(placed["length"].sum(), column.dtype)
    if column.default is not None:
        values.fill(column.default)
    targets = starts_of(placed["length"])
    for number, in_chunk in group_indexes(np.ascontiguousarray(placed["chunk"])):
        chunk = block[number]
        dtype = chunk.token_columns.get(column.name)
        if dtype is None:
            continue  # All of this chunk's values are the default.
        segments = take_entries(placed, in_chunk)
        starts, lengths = segments["start"], segments["length"]
        first, last = int(starts.min()), int((starts + lengths).max())
        itemsize = np.dtype(dtype).itemsize
        file = work / chunk.token_files()[column.name]
        with _view_bytes(file, first * itemsize, last * itemsize) as data:
            if dtype == values.dtype:
                _copy_ranges(data, starts - first, lengths, values, targets[in_chunk])
            else:
                converted = _join_ranges(data, starts - first, lengths, dtype)
                converted_bytes = converted.astype(values.dtype).data.cast("B")
                _copy_ranges(
                    converted_bytes, starts_of(lengths), lengths, values, targets[in_chunk]
                )
    return values


@contextmanager
def _view_bytes(file: Location, start: int, stop: int) -> Iterator[memoryview]:
    """A local file is mapped, since a shard needs only a small share of the range."""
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


def _join_ranges(
    data: memoryview, starts: np.ndarray, lengths: np.ndarray, dtype: str
) -> np.ndarray:
    joined = np.empty(int(lengths.sum()), dtype)
    _copy_ranges(data, starts, lengths, joined, starts_of(lengths))
    return joined


def _copy_ranges(
    data: memoryview, starts: np.ndarray, lengths: np.ndarray, into: np.ndarray, targets: np.ndarray
) -> None:
    """Copies ranges of values, which `data` holds as bytes, to their targets in `into`."""
    into_bytes = into.data.cast("B")
    in_bytes = np.stack([starts, lengths, targets]) * into.itemsize
    is_long = in_bytes[1] >= _LONG_RANGE_BYTES
    for start, size, target in zip(*in_bytes[:, is_long].tolist(), strict=True):
        into_bytes[target : target + size] = data[start : start + size]

    # NumPy copies many windows at once if they have one width. A range of 8 to 15 bytes is covered
    # by its first 8 and its last 8, so a few widths serve all the short ranges.
    _, bit_lengths = np.frexp(np.where(is_long, 0, in_bytes[1]))
    for bit_length in np.flatnonzero(np.bincount(bit_lengths)[1:]) + 1:
        width = 2 ** int(bit_length - 1)
        starts, sizes, targets = in_bytes.compress(bit_lengths == bit_length, axis=1)
        source, destination = _windows(data, width), _windows(into_bytes, width)
        destination[targets] = source[starts]
        destination[targets + sizes - width] = source[starts + sizes - width]


def _windows(data: memoryview, width: int) -> np.ndarray:
    """Returns a view whose entry i is `data[i : i + width]`."""
    return np.ndarray(len(data) - width + 1, f"V{width}", data, strides=(1,))


def _scatter_chunks(
    runtime: Runtime, groups: list[PackedGroup], delete_tokens: bool
) -> list[tuple[EncodedChunk, ...]]:
    """Returns, for each group, the chunks of its block as they were rewritten for it."""
    all_tasks: list[ScatterChunk] = []
    blocks = []
    for block, members in groupby(groups, lambda group: group.task.block):
        offsets = {group.task.name: group.receipt.chunk_offsets for group in members}
        tasks = []
        for n, chunk in enumerate(block):
            lists = tuple((folder, edges[n], edges[n + 1]) for folder, edges in offsets.items())
            tasks.append(ScatterChunk(chunk, lists))
        for group in range(len(offsets)):
            blocks.append(tuple(task.rewritten_for(group) for task in tasks))
        all_tasks += tasks
    with runtime.observer.stage("Shuffling", len(all_tasks), "chunks") as advance:
        for task, _ in zip(all_tasks, runtime.map(all_tasks, advance), strict=True):
            if delete_tokens:
                remove_files(runtime.work, task.chunk.token_files().values())
    return blocks


@dataclass(frozen=True)
class ScatterChunk(Task[None]):
    """Rewrites a chunk's tokens in the order of their rows, into a file for each group.

    A shard then needs only one request for its tokens from this chunk.
    """

    stage = WRITE
    receipt = None

    chunk: EncodedChunk
    # For each group of the block: its task's folder, and this chunk's range of its TOKEN_RANGES
    range_lists: tuple[tuple[str, int, int], ...]

    @property
    def weight(self) -> int:
        return 1

    def rewritten_for(self, group: int) -> EncodedChunk:
        return replace(self.chunk, folder=self.name, suffix=group)

    def run(self, work: Location, out: Path, advance: Advance) -> None:
        for column, file in self.chunk.token_files().items():
            data = memoryview((work / file).read_bytes())
            dtype = self.chunk.token_columns[column]
            for group, (folder, start, stop) in enumerate(self.range_lists):
                if start < stop:
                    wanted = read_array(work / folder / TOKEN_RANGES, TOKEN_RANGE, start, stop)
                    values = _join_ranges(data, wanted["start"], wanted["length"], dtype)
                    name = Path(self.rewritten_for(group).token_files()[column]).name
                    (out / name).write_bytes(values.data)


def _write_images(
    runtime: Runtime, chunks: list[EncodedChunk], delete_copies: bool
) -> dict[str, ImagePack]:
    """Writes the packs of images, and returns them by their tasks' folders."""
    chunks = [chunk for chunk in chunks if chunk.image_bytes]
    if not chunks:
        return {}
    pack_count = min(count_packs(sum(chunk.image_bytes for chunk in chunks)), HASH_RANGES)
    shared_chunks = write_shared(runtime.work, chunks)
    tasks = [WriteImages(shared_chunks, number, pack_count) for number in range(pack_count)]
    receipts = runtime.map(tasks, lambda amount: None)
    packs = {task.name: receipt for task, receipt in zip(tasks, receipts, strict=True)}
    if delete_copies:
        remove_files(runtime.work, [chunk.file(IMAGE_FILES) for chunk in chunks])
    return packs


@dataclass(frozen=True)
class WriteImages(Task[ImagePack]):
    """Writes one pack, with the images whose hashes lie in its share."""

    stage = WRITE
    receipt = ImagePack

    # This names a shared list of the EncodedChunks that have images.
    chunks: str
    number: int
    pack_count: int

    @property
    def weight(self) -> int:
        return 0

    def run(self, work: Location, out: Path, advance: Advance) -> ImagePack:
        chunks = read_shared(work, self.chunks, list[EncodedChunk])
        files = [work / chunk.file(IMAGE_FILES) for chunk in chunks]
        uses = [
            read_by_hash(work / chunk.file(IMAGE_USES), IMAGE_USE, self.number, self.pack_count)
            for chunk in chunks
        ]
        return gather_image_pack(out, self.number, files, uses)
