"""The pack stage, which decides from the lengths alone which segments share a row.

Most corpora are packed by one task. One that is too large for that is divided twice:

    chunks  ->  blocks of chunks, spread over the corpus  ->  groups of a block's segments

Each group is packed by one task. The emptiest rows of a block's groups hold nearly all that the
division would cost, so one more task packs their segments again, together.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from packprep.binpack.bounds import lower_bound
from packprep.binpack.mixing import mix_rows
from packprep.binpack.pack import pack
from packprep.binpack.patterns import offsets_of, permutation
from packprep.formats.columns import DOC_IDS, DOC_OFFSETS, PREFIX_LENGTHS, Column
from packprep.formats.segments import join_entries, ranges
from packprep.pipeline.documents.fitting import aligned
from packprep.pipeline.ledger import Ledger, RowLedger
from packprep.pipeline.options import Options
from packprep.pipeline.progress import Advance
from packprep.pipeline.runtime.executors import Pool
from packprep.pipeline.runtime.tasks import Runtime, Task
from packprep.pipeline.runtime.work import PACK
from packprep.pipeline.stages.chunk_files import (
    PREFIX_HASHES,
    SEGMENTS,
    EncodedChunk,
    read_array,
    segment_dtype,
    take_entries,
)
from packprep.prefixes.bundles import PREFIX_HASH, link_items, pack_bundles, without_sharing
from packprep.storage.paths import Location, Url

# These are the files that a task leaves. PLACED has its segments in the order of their rows, and
# ROW_OFFSETS has the segment at which each row starts.
PLACED = "placed"
ROW_OFFSETS = "row_offsets"
ROW_OFFSET = np.dtype("i8")
# This has the row of each segment, sorted by chunk, for documents.parquet.
DOC_ROWS = "doc_rows"
DOC_ROW = np.dtype([("doc", "i8"), ("row", "i8")])
# In object storage, this has each chunk's segments in the order of their rows. See `ScatterChunk`.
TOKEN_RANGES = "token_ranges"
TOKEN_RANGE = np.dtype([("start", "i8"), ("length", "i8")])
# This has the segments of the rows that are to be packed again.
_LEFTOVERS = "leftovers"

# A group takes this many stripes from every chunk of its block.
_STRIPES = 4
# Eight prefix hashes take as much memory as one segment.
_HASHES_PER_SEGMENT = 8
# Adding this number gives seeds that lie far apart. It is 2**64 divided by the golden ratio.
_SEED_STEP = 0x9E3779B97F4A7C15
# The manifest keeps this much of the first rows, so that a report can draw them without a shard.
_SHOWN_ROWS = 12
_SHOWN_SEGMENTS = 128


@dataclass(frozen=True, kw_only=True)
class PackReceipt:
    """What one group's rows hold."""

    ledger: RowLedger
    # No packing of the group has fewer rows. It is 0 if no bound is known.
    lower_bound: int
    first_rows: list[list[int]]
    leftover_segments: int
    # Chunk c of the block has the entries `chunk_offsets[c]` to `chunk_offsets[c + 1]` of DOC_ROWS,
    # and of TOKEN_RANGES.
    chunk_offsets: list[int]


class PackedGroup(NamedTuple):
    """A finished task. A dataset's rows are those of its groups, in order."""

    task: "PackGroup"
    receipt: PackReceipt


def pack_all(
    runtime: Runtime,
    chunks: list[EncodedChunk],
    options: Options,
    columns: list[Column],
    advance: Advance,
    mix: bool = True,
) -> list[PackedGroup]:
    """Packs the segments of all the chunks into rows. To `mix` them changes no count of a plan."""
    # Trades change the number of a row's documents, so they could break a limit on that.
    mix = mix and options.strategy == "optimal" and options.max_docs_per_row is None
    blocks: list[list[PackGroup]] = []
    seed = options.seed
    for block in _make_blocks(chunks, options, runtime.sizes.block_chunks):
        segments = sum(chunk.segments for chunk in block)
        hashes = sum(chunk.prefix_hashes for chunk in block)
        memory = max(segments, hashes // _HASHES_PER_SEGMENT)
        group_count = math.ceil(memory / runtime.sizes.group_segments)
        blocks.append([])
        for group in range(group_count):
            blocks[-1].append(PackGroup(block, group, group_count, seed, options, columns, mix))
            seed = (seed + _SEED_STEP) % 2**63

    receipts: dict[str, PackReceipt] = {}

    def run_tasks(tasks: list[PackGroup]) -> None:
        for task, receipt in zip(tasks, runtime.map(tasks, advance), strict=True):
            receipts[task.name] = receipt

    first_tasks = [task for tasks in blocks for task in tasks]
    if len(first_tasks) == 1:
        # A single task runs in this process, which has already loaded the kernels.
        runtime = replace(runtime, executor=Pool(0))
    run_tasks(first_tasks)

    leftover_tasks = []
    for tasks in blocks:
        leftovers = tuple((task.name, receipts[task.name].leftover_segments) for task in tasks)
        if any(count for _, count in leftovers):
            tasks.append(replace(tasks[0], group_count=1, leftovers=leftovers))
            leftover_tasks.append(tasks[-1])
    run_tasks(leftover_tasks)
    return [PackedGroup(task, receipts[task.name]) for tasks in blocks for task in tasks]


def _make_blocks(
    chunks: list[EncodedChunk], options: Options, block_chunks: int
) -> list[tuple[EncodedChunk, ...]]:
    chunks = [chunk for chunk in chunks if chunk.segments]
    count = math.ceil(len(chunks) / block_chunks)
    if options.strategy == "sequential":
        return [tuple(chunks[slice(*equal_part(len(chunks), n, count))]) for n in range(count)]
    return [tuple(chunks[n::count]) for n in range(count)]


def equal_part(total: int, number: int, parts: int) -> tuple[int, int]:
    """Returns the start and stop of one part, if `total` things are divided into equal `parts`."""
    return total * number // parts, total * (number + 1) // parts


def row_ledger(groups: list[PackedGroup]) -> RowLedger:
    """Returns the sum of the groups' ledgers."""
    return RowLedger.sum(group.receipt.ledger for group in groups)


def fewest_rows(groups: list[PackedGroup], ledger: Ledger, options: Options) -> int:
    """Returns a number of rows that no packing of this dataset can beat."""
    if len(groups) == 1 and groups[0].receipt.lower_bound:
        return groups[0].receipt.lower_bound
    # The sum of the groups' bounds is no proof, since packing across groups could beat it.
    sizes, counts = ledger.item_sizes.arrays()
    capacity = options.seq_len // options.align
    if options.strategy == "concat":
        return math.ceil(int(sizes @ counts) / capacity)
    max_docs = options.max_docs_per_row
    if max_docs and options.share_prefixes:
        # The ledger counts a chat's turns as several items, but they may be one document in a row.
        by_documents = math.ceil(ledger.kept_lengths.total() / max_docs)
        return max(int(lower_bound(sizes, counts, capacity)), by_documents)
    return int(lower_bound(sizes, counts, capacity, max_docs))


class _ChunkRange(NamedTuple):
    """Some consecutive segments of the block's chunk with this number."""

    chunk: int
    start: int
    stop: int


@dataclass(frozen=True)
class _PlacedRows:
    """Row r holds `segments[offsets[r]:offsets[r + 1]]`."""

    segments: np.ndarray
    offsets: np.ndarray
    lower_bound: int

    @property
    def count(self) -> int:
        return len(self.offsets) - 1


@dataclass(frozen=True)
class PackGroup(Task[PackReceipt]):
    """Packs one of `group_count` equal groups of a block's segments."""

    stage = PACK
    receipt = PackReceipt

    block: tuple[EncodedChunk, ...]
    group: int
    group_count: int
    seed: int
    options: Options
    columns: list[Column]
    mix: bool
    # If these are given, it packs them in place of a group: each is a task's name and its count.
    leftovers: tuple[tuple[str, int], ...] = ()

    @property
    def weight(self) -> int:
        if self.leftovers:
            return 0
        segments = sum(chunk.segments for chunk in self.block)
        start, stop = equal_part(segments, self.group, self.group_count)
        return stop - start

    def run(self, work: Location, out: Path, advance: Advance) -> PackReceipt:
        rows, leftovers = self._set_aside_emptiest(self._place(work))
        if self.mix:
            rows = _mix(rows, self.options, self.seed)
        segments = rows.segments
        chunk_numbers = np.ascontiguousarray(segments["chunk"])
        by_chunk = np.argsort(chunk_numbers, kind="stable")
        chunk_offsets = offsets_of(np.bincount(chunk_numbers, minlength=len(self.block)))
        files = {_LEFTOVERS: leftovers, DOC_ROWS: _doc_rows(rows, by_chunk)}
        if isinstance(work, Url):
            files[TOKEN_RANGES] = _redirect_to_scattered_files(segments, by_chunk, chunk_offsets)
        files |= {PLACED: segments, ROW_OFFSETS: rows.offsets}
        for name, array in files.items():
            (out / name).write_bytes(array.view(np.uint8).data)

        first_rows = []
        for start, stop in pairwise(rows.offsets[: _SHOWN_ROWS + 1]):
            first_rows.append(segments["length"][start:stop][:_SHOWN_SEGMENTS].tolist())
        return PackReceipt(
            ledger=self._count_rows(rows),
            lower_bound=rows.lower_bound,
            first_rows=first_rows,
            leftover_segments=len(leftovers),
            chunk_offsets=chunk_offsets.tolist(),
        )

    def _place(self, work: Location) -> _PlacedRows:
        """Reads this task's segments, and puts them into rows."""
        dtype = segment_dtype(self.columns)
        if self.leftovers:
            pieces = [
                read_array(work / name / _LEFTOVERS, dtype, 0, count)
                for name, count in self.leftovers
            ]
            return _place_items(join_entries(pieces, dtype), self.options, self.seed)

        chunk_ranges = [part for part in self._chunk_ranges() if part.start < part.stop]
        with ThreadPoolExecutor(16 if isinstance(work, Url) else 1) as threads:
            pieces = list(threads.map(partial(self._read_items, work), chunk_ranges))
            hashes = []
            if self.options.share_prefixes:
                hashes = list(threads.map(partial(self._read_prefix_hashes, work), pieces))
        segments = join_entries(pieces, dtype)
        del pieces  # They would double the memory that packing needs.
        if self.options.share_prefixes and len(segments):
            return _place_with_sharing(segments, np.concatenate(hashes), self.options, self.seed)
        return _place_items(segments, self.options, self.seed)

    def _chunk_ranges(self) -> list[_ChunkRange]:
        """Returns the segments that belong to this group. Some of the ranges may be empty."""
        counts = [chunk.segments for chunk in self.block]
        found = []
        if self.options.strategy == "sequential" or self.group_count == 1:
            start, stop = equal_part(sum(counts), self.group, self.group_count)
            for number, (first, last) in enumerate(pairwise(accumulate(counts, initial=0))):
                found.append(
                    _ChunkRange(number, max(start, first) - first, min(stop, last) - first)
                )
            return found
        # Every group takes stripes of every chunk, so a corpus that is sorted still gets mixed.
        parts = _STRIPES * self.group_count
        for number, count in enumerate(counts):
            first_part = (self.group + number) % self.group_count
            for part in range(first_part, parts, self.group_count):
                found.append(_ChunkRange(number, *equal_part(count, part, parts)))
        return found

    def _read_items(self, work: Location, wanted: _ChunkRange) -> np.ndarray:
        """Reads the whole items whose last segments lie in the range."""
        chunk = self.block[wanted.chunk]
        first = max(wanted.start - chunk.most_sequences + 1, 0)
        last = min(wanted.stop + 1, chunk.segments)
        nearby = read_array(work / chunk.file(SEGMENTS), segment_dtype(self.columns), first, last)

        def start_of_item(segment: int) -> int:
            index = segment - first
            return index - int(nearby["index_in_item"][index]) if index < len(nearby) else index

        indexes = np.arange(start_of_item(wanted.start), start_of_item(wanted.stop))
        segments = take_entries(nearby, indexes)
        segments["columns"][DOC_IDS.name] += chunk.first_doc
        segments["chunk"] = wanted.chunk
        return segments

    def _read_prefix_hashes(self, work: Location, segments: np.ndarray) -> np.ndarray:
        """Reads the hashes of some segments of one chunk, end to end."""
        firsts, counts = segments["first_hash"], segments["hash_count"]
        if not counts.any():
            return np.empty(0, PREFIX_HASH)
        file = work / self.block[segments["chunk"][0]].file(PREFIX_HASHES)
        # This may include the hashes of segments that the select stage has dropped.
        nearby = read_array(file, PREFIX_HASH, firsts[0], firsts[-1] + counts[-1])
        return nearby[ranges(firsts - firsts[0], counts)]

    def _set_aside_emptiest(self, rows: _PlacedRows) -> tuple[_PlacedRows, np.ndarray]:
        """Returns the rows that stay, and the segments of those that are to be packed again."""
        segments = rows.segments
        if self.group_count == 1 or self.options.strategy == "sequential" or not rows.count:
            return rows, segments[:0]
        row_sizes = np.diff(rows.offsets)
        used = np.add.reduceat(aligned(segments["length"], self.options.align), rows.offsets[:-1])
        not_full = np.count_nonzero(used < self.options.row_capacity)
        emptiest = np.argsort(used, kind="stable")[:not_full]
        # With this quota, all groups' leftovers together make at most about one more group.
        quota = len(segments) // max(self.group_count, 16)
        within_quota = int(np.searchsorted(np.cumsum(row_sizes[emptiest]), quota))
        row_stays = np.ones(rows.count, bool)
        row_stays[emptiest[: max(1, within_quota)]] = False
        segment_stays = np.repeat(row_stays, row_sizes)
        staying = replace(
            rows,
            segments=take_entries(segments, np.flatnonzero(segment_stays)),
            offsets=offsets_of(row_sizes[row_stays]),
        )
        return staying, segments[~segment_stays]

    def _count_rows(self, rows: _PlacedRows) -> RowLedger:
        segments, row_starts = rows.segments, rows.offsets[:-1]
        lengths = segments["length"]
        padding = aligned(lengths, self.options.align) - lengths
        ledger = RowLedger(rows=rows.count, alignment_padding=int(padding.sum()))
        documents = np.add.reduceat(segments["starts_document"], row_starts, dtype=int)
        ledger.documents_per_row.add(documents)
        ledger.segments_per_row.add(np.diff(rows.offsets))
        if self.options.share_prefixes:
            prefixes = segments["columns"][PREFIX_LENGTHS.name]
            ledger.shared_tokens = int(prefixes.sum(dtype=np.int64))
            ledger.max_row_keys = int(
                np.add.reduceat(lengths + prefixes, row_starts).max(initial=0)
            )
        return ledger


class _Items:
    """Segments as the packer sees them: as items, with sizes in units of the alignment."""

    def __init__(self, segments: np.ndarray, options: Options) -> None:
        self.segments = segments
        self.first_segments = np.flatnonzero(segments["index_in_item"] == 0)
        self.segment_counts = np.diff(self.first_segments, append=len(segments))
        lengths = aligned(segments["length"], options.align)
        if len(self.first_segments) < len(segments):
            lengths = np.add.reduceat(lengths, self.first_segments)
        self.sizes = lengths // options.align
        self.capacity = options.seq_len // options.align

    def arrange(self, order: np.ndarray, row_offsets: np.ndarray, bound: int) -> _PlacedRows:
        """Gives row r the items `order[row_offsets[r]:row_offsets[r + 1]]`."""
        if len(self.sizes) == len(self.segments):  # This shortcut is for text, the commonest case.
            return _PlacedRows(take_entries(self.segments, order), row_offsets, bound)
        counts = self.segment_counts[order]
        segments = take_entries(self.segments, ranges(self.first_segments[order], counts))
        return _PlacedRows(segments, offsets_of(counts)[row_offsets], bound)


def _place_items(segments: np.ndarray, options: Options, seed: int) -> _PlacedRows:
    if options.strategy == "concat" and not options.keep_order:
        # Only text is concatenated, so every item is one segment.
        segments = take_entries(segments, permutation(len(segments), seed + 1))
    items = _Items(segments, options)
    packing = pack(items.sizes, items.capacity, options.strategy, options.max_docs_per_row, seed)
    bound = int(packing.lower_bound)
    if options.strategy != "concat":
        return items.arrange(packing.order, packing.row_offsets, bound)

    # The strategies that sort have shuffled their rows, but concat's follow its items.
    shuffled_rows = permutation(packing.num_rows, seed)
    row_sizes = np.diff(packing.row_offsets)[shuffled_rows]
    entries = ranges(packing.row_offsets[shuffled_rows], row_sizes)
    rows = items.arrange(packing.order[entries], offsets_of(row_sizes), bound)
    if len(entries) > len(items.sizes):
        # An item that was cut appears once for each piece.
        pieces = rows.segments
        skipped = packing.starts[entries] * options.align
        room = packing.sizes[entries] * options.align
        pieces["start"] += skipped
        pieces["length"] = np.minimum(pieces["length"] - skipped, room)
        pieces["starts_document"] &= skipped == 0
        pieces["columns"][DOC_OFFSETS.name] += skipped
    return rows


def _mix(rows: _PlacedRows, options: Options, seed: int) -> _PlacedRows:
    """Spreads the short items over the rows. Segments that share a prefix move as one item."""
    items = _Items(rows.segments, options)
    item_offsets = np.searchsorted(items.first_segments, rows.offsets)
    order, row_offsets = mix_rows(items.sizes, item_offsets, items.capacity, seed)
    return items.arrange(order, row_offsets, rows.lower_bound)


def _place_with_sharing(
    segments: np.ndarray, hashes: np.ndarray, options: Options, seed: int
) -> _PlacedRows:
    """Puts items that start alike into the same rows, unless sharing nothing takes fewer rows."""
    items = _Items(segments, options)
    bundled = None
    # Bundles change the order of the items, and hide their number from the packer.
    if options.strategy in ("optimal", "bfd") and options.max_docs_per_row is None:
        hash_counts = segments["hash_count"][items.first_segments]
        bundled = pack_bundles(
            items.sizes, items.capacity, options.align, hashes, hash_counts, options.strategy, seed
        )
    if bundled:
        rows = items.arrange(bundled.order, bundled.row_offsets, bundled.lower_bound)
        link_items(rows.segments, items.segment_counts[bundled.order], bundled.shared_tokens)
    else:
        rows = _place_items(segments, options, seed)
    if segments["apart"].any():
        # The bound is for these items, and a chat's turns could have been joined into others.
        rows = replace(rows, lower_bound=0)

    # Smaller items do not always pack into fewer rows.
    whole = _Items(without_sharing(segments), options)
    all_fit = whole.sizes.max() <= whole.capacity
    if all_fit and whole.sizes.sum() <= whole.capacity * (rows.count - 1):
        plain_rows = _place_items(whole.segments, options, seed)
        if plain_rows.count < rows.count:
            return replace(plain_rows, lower_bound=rows.lower_bound)
    return rows


def _doc_rows(rows: _PlacedRows, by_chunk: np.ndarray) -> np.ndarray:
    doc_rows = np.empty(len(by_chunk), DOC_ROW)
    doc_rows["doc"] = rows.segments["columns"][DOC_IDS.name]
    doc_rows["row"] = np.repeat(np.arange(rows.count), np.diff(rows.offsets))
    return take_entries(doc_rows, by_chunk)


def _redirect_to_scattered_files(
    segments: np.ndarray, by_chunk: np.ndarray, chunk_offsets: np.ndarray
) -> np.ndarray:
    """Returns the ranges that `ScatterChunk` is to copy, and points the segments at the copies."""
    token_ranges = np.empty(len(segments), TOKEN_RANGE)
    token_ranges["start"] = segments["start"][by_chunk]
    token_ranges["length"] = segments["length"][by_chunk]
    tokens_before = offsets_of(token_ranges["length"])
    in_earlier_chunks = np.repeat(tokens_before[chunk_offsets[:-1]], np.diff(chunk_offsets))
    segments["start"][by_chunk] = tokens_before[:-1] - in_earlier_chunks
    return token_ranges
