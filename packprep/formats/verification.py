"""Checks everything that the format promises of a stored dataset."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from packprep.errors import PackprepError
from packprep.formats.columns import DOC_IDS, DOC_OFFSETS, INPUT_IDS, LOSS_MASK, Column
from packprep.formats.documents import FATES, iter_documents
from packprep.formats.manifest import DOCUMENTS, MANIFEST, ROW_COUNTS, Manifest, ShardInfo
from packprep.formats.row_counts import ROW_DTYPE
from packprep.formats.segments import Segments, starts_of
from packprep.formats.shard import Shard, count_rows, read_shard
from packprep.storage.checksum import FileInfo, describe_file
from packprep.storage.paths import Location, on_disk, read_range


class _Broken(Exception):
    pass


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise _Broken(fault)


def find_faults(folder: Location, manifest: Manifest, advance: Callable[[int], None]) -> list[str]:
    """One line for each damaged file. Memory does not follow the dataset's size."""
    verifier, faults = _Verifier(folder, manifest), []
    for info in (*manifest.files, *manifest.shards):
        faults += _caught(folder / info.name, verifier.file, info)
        advance(info.bytes)
    listed = {shard.name for shard in manifest.shards}
    for path in folder.iterdir():
        if (
            path.name.startswith("shard-")
            and path.name.endswith(".arrow")
            and path.name not in listed
        ):
            faults.append(f"{path}: not in the manifest, but a glob of shards would read it")
    # Sums over damaged files would only repeat their faults.
    faults = faults or _caught(folder / DOCUMENTS, verifier.documents)
    return faults or _caught(folder / MANIFEST, verifier.ledger)


def _caught(path: Location, check: Callable[..., None], *arguments: object) -> list[str]:
    try:
        check(*arguments)
    except FileNotFoundError:
        return [f"{path}: missing"]
    except PackprepError as error:
        return [str(error)]
    except _Broken as error:
        return [f"{path}: {error}"]
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
        return [f"{path}: damaged ({type(error).__name__}: {error})"]
    return []


class _Verifier:
    def __init__(self, folder: Location, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        rows = np.cumsum([0, *(shard.rows for shard in manifest.shards)]).tolist()
        self.first_rows = dict(zip((shard.name for shard in manifest.shards), rows, strict=False))
        self.rows = rows[-1]
        self.sound: dict[str, FileInfo] = {}
        # Tokens weighted by a hash of their document, which the table must match.
        self.signature = 0
        # Likewise for the offsets that a split document's tokens claim, which must be 0, 1, 2, ...
        self.offsets = 0
        self.table: Counter[str] = Counter()
        self.reasons: Counter[str] = Counter()
        self.most_segments = 0

    def file(self, info: FileInfo) -> None:
        with on_disk(self.folder, info.name) as local:
            found = describe_file(local / info.name)
            _require(found.bytes == info.bytes, f"{found.bytes:,} bytes, not {info.bytes:,}")
            _require(found.checksum == info.checksum, "its checksum differs")
            self.sound[info.name] = info
            if isinstance(info, ShardInfo):
                _check_arrow(local / info.name, self.manifest.columns)
                self._shard(read_shard(local, info, self.manifest.columns), info)

    def _shard(self, shard: Shard, info: ShardInfo) -> None:
        manifest, options = self.manifest, self.manifest.options
        row_offsets, cu_seqlens = np.asarray(shard.segment_offsets), np.asarray(shard.cu_seqlens)
        segments, firsts = np.diff(row_offsets), row_offsets[:-1]
        _require(segments.min() > 0, "a row is empty")
        zeros = firsts + np.arange(info.rows)
        _require(not cu_seqlens[zeros].any(), "cu_seqlens does not start at 0")
        ends = cu_seqlens[zeros + segments]
        _require((ends == np.diff(shard.token_offsets)).all(), "cu_seqlens misses a row's end")
        lengths = np.delete(np.diff(cu_seqlens), zeros[1:] - 1).astype(np.int64)
        per_token, per_segment = shard.per_token, shard.per_segment
        docs, offsets = per_segment[DOC_IDS.name], per_segment[DOC_OFFSETS.name]
        _require(lengths.min() > 0, "cu_seqlens does not rise")
        padded = np.add.reduceat(lengths + -lengths % manifest.align, firsts)
        _require(padded.max() <= manifest.seq_len, "a row is longer than seq_len")
        longest = options.get("max_doc_len") or manifest.seq_len
        _require(lengths.max() <= longest, "a segment is longer than max_doc_len")
        if manifest.tokenizer:
            top = manifest.tokenizer.vocab_size
            _require(per_token[INPUT_IDS.name].max() < top, "a token id is outside the vocabulary")
        read = manifest.stats.documents.read
        _require(docs.min() >= 0 and docs.max() < read, "a doc id is out of range")
        _require(offsets.min() >= 0, "a doc offset is negative")
        if manifest.pairs:
            together = not (segments % 2).any() and (docs[::2] == docs[1::2]).all()
            _require(together, "the sides of a pair are not adjacent")
        most = options.get("max_docs_per_row") or manifest.seq_len
        _require(segments.max() <= most * (1 + manifest.pairs), "a row exceeds max_docs_per_row")
        if LOSS_MASK.name in per_token:
            mask, starts = per_token[LOSS_MASK.name][:], starts_of(lengths)
            plain = np.logical_and.reduceat(mask, starts)
            mask[starts] = False
            _require(
                (plain | np.logical_or.reduceat(mask, starts)).all(), "a segment has no target"
            )

        counts = count_rows(Segments(lengths, per_token, per_segment), row_offsets)
        for name in ("segments", "tokens", "targets"):
            _require(
                counts[name].sum() == getattr(info, name), f"its {name} differ from the manifest"
            )
        if ROW_COUNTS in self.sound:
            start = self.sound[ROW_COUNTS].bytes
            start -= (self.rows - self.first_rows[info.name]) * ROW_DTYPE.itemsize
            entries = read_range(self.folder / ROW_COUNTS, max(start, 0), start + counts.nbytes)
            _require(entries == counts.tobytes(), f"its counts differ from {ROW_COUNTS}")
        self.signature += _weighted(docs, lengths)
        if not manifest.pairs:
            self.offsets += _weighted(docs, _offset_sum(offsets, lengths))
        self.most_segments = max(self.most_segments, int(segments.max()))

    def documents(self) -> None:
        columns = ["doc_id", "length", "packed_length", "fate", "reason"]
        for group in iter_documents(self.folder, columns=columns):
            docs, lengths, kept = (np.asarray(group[name]) for name in columns[:3])
            numbered = docs == self.table["read"] + np.arange(len(docs))
            _require(numbered.all(), "doc ids do not count from 0")
            fates = np.array(group["fate"].to_pylist())
            truncated = (kept > 0) & (kept < lengths)
            fitting = ((fates == "dropped") == (kept == 0)) & ((fates == "truncated") == truncated)
            known = np.isin(fates, FATES) & (kept <= lengths)
            _require((fitting & known).all(), "a fate contradicts the document's lengths")
            self.signature -= _weighted(docs, kept)
            if not self.manifest.pairs:
                self.offsets -= _weighted(docs, _offset_sum(np.zeros_like(kept), kept))
            self.table.update(fates.tolist())
            self.table["read"] += len(docs)
            self.table["input tokens"] += int(lengths.sum())
            self.table["truncated tokens"] += int((lengths - kept)[truncated].sum())
            self.table["dropped tokens"] += int(lengths[kept == 0].sum())
            self.reasons.update(filter(None, group["reason"].to_pylist()))
        _require(self.signature % 2**64 == 0, "some document's tokens differ from the shards'")
        # A truncated document may start at any offset.
        joined = self.table["truncated"] or self.offsets % 2**64 == 0
        _require(joined, "the pieces of some document overlap or leave a gap")

    def ledger(self) -> None:
        stats, table = self.manifest.stats, self.table
        for name, claimed, found in self._figures():
            _require(claimed == found, f"{name} is {claimed}, but the data gives {found}")
        tokens = stats.tokens
        lost = tokens.truncated + tokens.dropped
        _require(table["input tokens"] == tokens.packed + lost, "the token ledger does not balance")
        _require(stats.lower_bound_rows <= self.rows, "the lower bound is above the rows")
        names = [shard.name for shard in self.manifest.shards]
        _require(names == sorted(set(names)), "the shards are not listed once each, in order")

    def _figures(self) -> Iterator[tuple[str, object, object]]:
        stats, table, shards = self.manifest.stats, self.table, self.manifest.shards
        packed = sum(shard.tokens for shard in shards)
        tokens = {name: table[f"{name} tokens"] for name in ("input", "truncated", "dropped")}
        tokens |= {"packed": packed, "targets": sum(shard.targets for shard in shards)}
        yield "rows", stats.rows, self.rows
        yield "fill", stats.fill, packed / (self.rows * self.manifest.seq_len)
        yield "segments_per_row.max", stats.segments_per_row.max, self.most_segments
        yield "drop_reasons", stats.drop_reasons, dict(self.reasons)
        yield "documents.packed", stats.documents.packed, table["read"] - table["dropped"]
        for name in ("read", "split", "truncated", "dropped"):
            yield f"documents.{name}", getattr(stats.documents, name), table[name]
        for name, found in tokens.items():
            yield f"tokens.{name}", getattr(stats.tokens, name), found


def _check_arrow(path: Path, columns: Sequence[Column]) -> None:
    with pa.memory_map(str(path)) as file:
        batches = list(pa.ipc.open_stream(file))
    _require(len(batches) == 1, "it is not one record batch")
    (batch,) = batches
    batch.validate(full=True)
    types = {c.name: [pa.type_for_alias(c.dtype)] for c in columns} | {"cu_seqlens": [pa.int32()]}
    types[INPUT_IDS.name].append(pa.uint16())
    sizes = {}
    for name in filter(types.get, batch.schema.names):
        lists = batch[name]
        _require(lists.type in map(pa.list_, types[name]), f"column {name} has type {lists.type}")
        _require(not (lists.null_count or lists.values.null_count), f"column {name} has nulls")
        sizes[name] = np.diff(np.frombuffer(lists.buffers()[1], np.int32, len(lists) + 1))
    sizes["cu_seqlens"] = sizes["cu_seqlens"] - 1
    per_token = {column.name for column in columns if column.per == "token"}
    for name, own in sizes.items():
        model = INPUT_IDS.name if name in per_token else DOC_IDS.name
        _require((own == sizes[model]).all(), f"column {name} does not match {model} in length")


def _weighted(docs: np.ndarray, lengths: np.ndarray) -> int:
    weights = (docs.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    weights = (weights ^ (weights >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return int((weights * lengths.astype(np.uint64)).sum())


def _offset_sum(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return lengths * (2 * starts + lengths - 1)
