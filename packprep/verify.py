"""Checks everything that the format promises of a stored dataset, in three steps.

1. Each file has its checksum, and each shard obeys the rules for rows.
2. documents.parquet describes the documents that the shards hold.
3. The manifest's statistics are what the files add up to.

Memory does not follow the dataset's size: the files are read one at a time, and compared through
running sums.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import compute

from packprep.errors import BrokenRule, PackprepError, require
from packprep.formats.columns import (
    DOC_IDS,
    DOC_OFFSETS,
    IMAGE_IDS,
    INPUT_IDS,
    LOSS_MASK,
    LOSS_WEIGHTS,
    Column,
)
from packprep.formats.documents import iter_documents
from packprep.formats.manifest import (
    DOCUMENTS,
    MANIFEST,
    ROW_COUNTS,
    Manifest,
    ShardInfo,
    image_pack_names,
)
from packprep.formats.row_counts import ROW_DTYPE, count_rows, header_bytes
from packprep.formats.segments import Segments, aligned, sorted_distinct, starts_of
from packprep.formats.shard import Shard, map_shard
from packprep.formats.statistics import FATES
from packprep.images.store import ImageStore
from packprep.prefixes.stored import check_prefixes
from packprep.storage.checksum import FileInfo, describe_file
from packprep.storage.paths import Location, on_disk, read_range


def find_faults(folder: Location, manifest: Manifest, advance: Callable[[int], None]) -> list[str]:
    """Returns one line for each damaged file. `advance` is told of the bytes that are done."""
    verifier = _Verifier(folder, manifest)
    faults: list[str] = []
    for info in (*manifest.files, *manifest.shards):
        with _collect_fault(folder / info.name, faults):
            verifier.check_file(info)
        advance(info.bytes)
    listed = {shard.name for shard in manifest.shards}
    for path in folder.iterdir():
        if fnmatchcase(path.name, "shard-*.arrow") and path.name not in listed:
            faults.append(
                f"{path}: not in the manifest, but a glob of shards would read it. Remove it."
            )

    # Sums over damaged files would only repeat their faults.
    if not faults:
        with _collect_fault(folder / DOCUMENTS, faults):
            verifier.check_documents()
    if not faults:
        with _collect_fault(folder / MANIFEST, faults):
            verifier.check_statistics()
    return faults


@contextmanager
def _collect_fault(path: Location, faults: list[str]) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        faults.append(f"{path}: missing")
    except PackprepError as error:
        faults.append(str(error))
    except BrokenRule as error:
        faults.append(f"{path}: {error}")
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
        faults.append(f"{path}: damaged ({type(error).__name__}: {error})")


class _DocumentSums:
    """Three sums over all documents, in which each is weighted by a hash of its doc id.

    The shards and documents.parquet give the same sums only if they agree on every document.
    """

    def __init__(self) -> None:
        self.tokens = 0
        self.offsets = 0
        self.rows = 0

    def add_tokens(self, doc_ids: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> None:
        """Adds runs of tokens: their number, and twice the sum of their offsets in the document."""
        self.tokens = self._add(self.tokens, doc_ids, lengths)
        self.offsets = self._add(self.offsets, doc_ids, lengths * (2 * starts + lengths - 1))

    def add_rows(self, doc_ids: np.ndarray, rows: np.ndarray) -> None:
        """Adds that each document lies in the row beside it."""
        self.rows = self._add(self.rows, doc_ids, rows + 1)

    @staticmethod
    def _add(total: int, doc_ids: np.ndarray, values: np.ndarray) -> int:
        weights = (doc_ids.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        weights = (weights ^ (weights >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
        return (total + int((weights * values.astype(np.uint64)).sum())) % 2**64


class _Verifier:
    """Checks a dataset's files in turn, and keeps the sums that the later steps compare."""

    def __init__(self, folder: Location, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self.first_rows = dict(zip(manifest.shards, manifest.row_offsets, strict=False))
        self.images = ImageStore(folder, manifest)
        self.image_packs = {image_pack_names(pack)[0]: pack for pack in range(self.images.packs)}
        # This is where the entries of rows.npy start, once that file is known to be sound.
        self.row_counts_start: int | None = None
        self.shard_sums = _DocumentSums()
        # These are the manifest's statistics as the files give them, by names like "tokens.input".
        self.found: Counter[str] = Counter()
        self.drop_reasons: Counter[str] = Counter()

    def check_file(self, info: FileInfo) -> None:
        with on_disk(self.folder, info.name) as local_folder:
            path = local_folder / info.name
            actual = describe_file(path)
            require(actual.bytes == info.bytes, f"{actual.bytes:,} bytes, not {info.bytes:,}")
            require(actual.checksum == info.checksum, "its checksum differs")
            if isinstance(info, ShardInfo):
                _check_arrow(path, self.manifest.columns)
                self._check_shard(map_shard(local_folder, info, self.manifest.columns), info)
            elif info.name == ROW_COUNTS:
                self.row_counts_start = header_bytes(info, self.manifest.rows)
            elif info.name in self.image_packs:
                pack = self.image_packs[info.name]
                self.found["images.files"] += self.images.check_pack(pack, path)
                self.found["images.bytes"] += info.bytes

    def _check_shard(self, shard: Shard, info: ShardInfo) -> None:
        manifest = self.manifest
        row_offsets = np.asarray(shard.segment_offsets)
        per_token = {name: values[:] for name, values in shard.per_token.items()}
        segments = Segments(_check_boundaries(shard, manifest), per_token, shard.per_segment)
        # These are each segment's row in the shard, and its index in that row.
        rows = np.arange(info.rows).repeat(np.diff(row_offsets))
        indexes_in_row = np.arange(len(rows)) - row_offsets[rows]

        whole_lengths = check_prefixes(segments, indexes_in_row)
        max_doc_len = manifest.max_doc_len
        require(whole_lengths.max() <= max_doc_len, "a segment is longer than max_doc_len")
        _check_doc_ids(segments, indexes_in_row, manifest)
        _check_tokens(segments, manifest)
        if IMAGE_IDS.name in per_token:
            image_ids = per_token[IMAGE_IDS.name]
            mask = per_token.get(LOSS_MASK.name)
            self.images.check_column(image_ids, mask, starts_of(segments.lengths))
            self.found["images.uses"] += int(np.count_nonzero(image_ids > 0))
            self.found["images.tokens"] += int(np.count_nonzero(image_ids))
        self._check_row_counts(count_rows(segments, row_offsets), info)

        doc_ids = segments.per_segment[DOC_IDS.name]
        self.shard_sums.add_tokens(doc_ids, segments.per_segment[DOC_OFFSETS.name], whole_lengths)
        # A document lists a row once, however many of its segments lie there.
        listed_docs, listed_rows = np.divmod(sorted_distinct(doc_ids * info.rows + rows), info.rows)
        self.shard_sums.add_rows(listed_docs, self.first_rows[info] + listed_rows)
        self.found["tokens.shared"] += int((whole_lengths - segments.lengths).sum())
        self._keep_largest("segments_per_row.max", np.diff(row_offsets))
        self._keep_largest("max_row_keys", np.add.reduceat(whole_lengths, row_offsets[:-1]))

    def _keep_largest(self, name: str, values: np.ndarray) -> None:
        self.found[name] = max(self.found[name], int(values.max()))

    def _check_row_counts(self, counts: np.ndarray, info: ShardInfo) -> None:
        for name in ("segments", "tokens", "targets"):
            total = counts[name].sum()
            require(total == getattr(info, name), f"its {name} differ from the manifest")
        if self.row_counts_start is not None:
            start = self.row_counts_start + self.first_rows[info] * ROW_DTYPE.itemsize
            stored = read_range(self.folder / ROW_COUNTS, start, start + counts.nbytes)
            require(stored == counts.tobytes(), f"its counts differ from {ROW_COUNTS}")

    def check_documents(self) -> None:
        table_sums = _DocumentSums()
        lists_rows = False  # Version 0.1 did not list a document's rows.
        columns = ["doc_id", "length", "packed_length", "fate", "reason", "rows"]
        for group in iter_documents(self.folder, columns=columns):
            doc_ids = np.asarray(group["doc_id"])
            expected_ids = self.found["documents.read"] + np.arange(len(group))
            require((doc_ids == expected_ids).all(), "doc ids do not count from 0")
            self._count_fates(group)
            packed = np.asarray(group["packed_length"])
            table_sums.add_tokens(doc_ids, np.zeros_like(packed), packed)
            if "rows" in group.column_names:
                lists_rows = True
                rows = group["rows"].combine_chunks()
                listed_docs = doc_ids.repeat(np.asarray(rows.value_lengths()))
                table_sums.add_rows(listed_docs, np.asarray(rows.flatten()))

        same_tokens = table_sums.tokens == self.shard_sums.tokens
        require(same_tokens, "some document's tokens differ from the shards'")
        # A truncated document may start at any offset.
        if self.manifest.single_sequences and not self.found["documents.truncated"]:
            same_offsets = table_sums.offsets == self.shard_sums.offsets
            require(same_offsets, "the pieces of some document overlap or leave a gap")
        if lists_rows:
            same_rows = table_sums.rows == self.shard_sums.rows
            require(same_rows, "some document is not in the rows that it lists")

    def _count_fates(self, group: pa.Table) -> None:
        lengths = np.asarray(group["length"])
        packed = np.asarray(group["packed_length"])
        has_fate = {
            fate: np.asarray(compute.equal(group["fate"], fate).fill_null(False)) for fate in FATES
        }
        is_dropped = packed == 0
        is_truncated = (packed > 0) & (packed < lengths)
        is_possible = np.any(list(has_fate.values()), axis=0) & (packed <= lengths)
        fits = (has_fate["dropped"] == is_dropped) & (has_fate["truncated"] == is_truncated)
        require((is_possible & fits).all(), "a fate contradicts the document's lengths")

        self.found["documents.read"] += len(group)
        self.found["documents.packed"] += int(np.count_nonzero(packed))
        for fate in ("split", "truncated", "dropped"):
            self.found[f"documents.{fate}"] += int(np.count_nonzero(has_fate[fate]))
        self.found["tokens.input"] += int(lengths.sum())
        self.found["tokens.truncated"] += int((lengths - packed)[is_truncated].sum())
        self.found["tokens.dropped"] += int(lengths[is_dropped].sum())
        self.drop_reasons.update(filter(None, group["reason"].drop_null().to_pylist()))

    def check_statistics(self) -> None:
        manifest, stats, found = self.manifest, self.manifest.stats, self.found
        found["tokens.packed"] = sum(shard.tokens for shard in manifest.shards)
        found["tokens.targets"] = sum(shard.targets for shard in manifest.shards)

        def compare(name: str, claimed: object, actual: object) -> None:
            require(claimed == actual, f"{name} is {claimed}, but the data gives {actual}")

        def compare_counts(section: str, *counts: str) -> None:
            for count in counts:
                claimed = getattr(getattr(stats, section), count, 0)  # `images` may be None.
                compare(f"{section}.{count}", claimed, found[f"{section}.{count}"])

        compare("rows", stats.rows, manifest.rows)
        compare("fill", stats.fill, found["tokens.packed"] / (manifest.rows * manifest.seq_len))
        compare_counts("segments_per_row", "max")
        compare("drop_reasons", stats.drop_reasons, dict(self.drop_reasons))
        compare_counts("documents", "packed", "read", "split", "truncated", "dropped")
        compare_counts("tokens", "input", "truncated", "dropped", "packed", "targets", "shared")
        if stats.tokens.shared:
            compare("max_row_keys", manifest.max_row_keys, found["max_row_keys"])
        compare_counts("images", "files", "bytes", "uses", "tokens")

        tokens = stats.tokens
        accounted = tokens.packed + tokens.shared + tokens.truncated + tokens.dropped
        require(tokens.input == accounted, "the token ledger does not balance")
        require(stats.lower_bound_rows <= manifest.rows, "the lower bound is above the rows")
        names = [shard.name for shard in manifest.shards]
        require(names == sorted(set(names)), "the shards are not listed once each, in order")


def _check_arrow(path: Path, columns: Sequence[Column]) -> None:
    """Checks a shard as plain pyarrow sees it: its types, and the lengths of each row's lists."""
    with pa.memory_map(str(path)) as file:
        batches = list(pa.ipc.open_stream(file))
    require(len(batches) == 1, "it is not one record batch")
    batch = batches[0]
    batch.validate(full=True)

    allowed_types = {column.name: [pa.type_for_alias(column.dtype)] for column in columns}
    allowed_types[INPUT_IDS.name].append(pa.uint16())
    allowed_types["cu_seqlens"] = [pa.int32()]
    list_lengths = {}
    for name in batch.schema.names:
        if name in allowed_types:
            lists = batch[name]
            is_allowed = lists.type in map(pa.list_, allowed_types[name])
            require(is_allowed, f"column {name} has type {lists.type}")
            require(not (lists.null_count or lists.values.null_count), f"column {name} has nulls")
            offsets = np.frombuffer(lists.buffers()[1], np.int32, len(lists) + 1)
            list_lengths[name] = np.diff(offsets)

    list_lengths["cu_seqlens"] -= 1  # A row has one boundary more than it has segments.
    per_token = {column.name for column in columns if column.per == "token"}
    for name, lengths in list_lengths.items():
        reference = INPUT_IDS.name if name in per_token else DOC_IDS.name
        matches = (lengths == list_lengths[reference]).all()
        require(matches, f"column {name} does not match {reference} in length")


def _check_boundaries(shard: Shard, manifest: Manifest) -> np.ndarray:
    """Checks every row's `cu_seqlens`, and returns the lengths of the segments."""
    cu_seqlens = np.asarray(shard.cu_seqlens)
    row_starts = np.asarray(shard.segment_offsets)[:-1]
    row_segments = np.diff(shard.segment_offsets)
    require(row_segments.min() > 0, "a row is empty")

    first_boundaries = row_starts + np.arange(len(row_starts))
    require(not cu_seqlens[first_boundaries].any(), "cu_seqlens does not start at 0")
    row_ends = cu_seqlens[first_boundaries + row_segments]
    require((row_ends == np.diff(shard.token_offsets)).all(), "cu_seqlens misses a row's end")

    # The step from one row's last boundary to the next row's first is no segment.
    lengths = np.delete(np.diff(cu_seqlens), first_boundaries[1:] - 1).astype(np.int64)
    require(lengths.min() > 0, "cu_seqlens does not rise")
    row_slots = np.add.reduceat(aligned(lengths, manifest.align), row_starts)
    require(row_slots.max() <= manifest.seq_len, "a row is longer than seq_len")
    return lengths


def _check_doc_ids(segments: Segments, indexes_in_row: np.ndarray, manifest: Manifest) -> None:
    doc_ids = segments.per_segment[DOC_IDS.name]
    row_starts = np.flatnonzero(indexes_in_row == 0)
    in_range = doc_ids.min() >= 0 and doc_ids.max() < manifest.stats.documents.read
    require(in_range, "a doc id is out of range")
    require(segments.per_segment[DOC_OFFSETS.name].min() >= 0, "a doc offset is negative")
    if manifest.pairs:
        rows_are_even = not (row_starts % 2).any()
        sides_match = np.array_equal(doc_ids[::2], doc_ids[1::2])
        require(rows_are_even and sides_match, "the sides of a pair are not adjacent")

    # Adjacent sequences of one document count once, but each piece of a split document counts.
    is_counted = (indexes_in_row == 0) | (np.diff(doc_ids, prepend=-1) != 0)
    is_counted |= manifest.single_sequences
    row_documents = np.add.reduceat(is_counted, row_starts, dtype=int)
    max_docs_per_row = manifest.options.get("max_docs_per_row") or manifest.seq_len
    require(row_documents.max() <= max_docs_per_row, "a row exceeds max_docs_per_row")


def _check_tokens(segments: Segments, manifest: Manifest) -> None:
    per_token = segments.per_token
    if manifest.tokenizer:
        in_vocabulary = per_token[INPUT_IDS.name].max() < manifest.tokenizer.vocab_size
        require(in_vocabulary, "a token id is outside the vocabulary")
    if LOSS_MASK.name in per_token:
        starts = starts_of(segments.lengths)
        is_target = per_token[LOSS_MASK.name].copy()
        # Plain text is unmasked, and a piece of it may be a single token.
        is_unmasked = np.logical_and.reduceat(is_target, starts)
        is_target[starts] = False
        is_trained = is_unmasked | np.logical_or.reduceat(is_target, starts)
        if manifest.groups:  # Some of a group's completions may be empty.
            doc_ids = segments.per_segment[DOC_IDS.name]
            is_trained = np.isin(doc_ids, doc_ids[is_trained])
        require(is_trained.all(), "a segment has no target")
    if LOSS_WEIGHTS.name in per_token:
        weights = per_token[LOSS_WEIGHTS.name]
        require(0 <= weights.min() <= weights.max() < np.inf, "a weight is negative or not finite")
