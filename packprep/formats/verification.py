"""Checks everything that the format promises of a stored dataset."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from packprep.errors import PackprepError
from packprep.formats.columns import DOC_IDS, DOC_OFFSETS, IMAGE_IDS
from packprep.formats.documents import FATES, iter_documents
from packprep.formats.images import ImageStore, image_id, pack_of
from packprep.formats.manifest import (
    DOCUMENTS,
    MANIFEST,
    ROW_COUNTS,
    Manifest,
    ShardInfo,
    image_pack_names,
)
from packprep.formats.row_counts import ROW_DTYPE
from packprep.formats.segments import Segments
from packprep.formats.shard import Shard, count_rows, read_shard
from packprep.formats.shard_checks import Broken, check_arrow, check_rows, require
from packprep.storage.checksum import FileInfo, describe_file
from packprep.storage.paths import Location, on_disk, read_range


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
    except Broken as error:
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
        # And for the rows that each document lies in.
        self.places = 0
        self.table: Counter[str] = Counter()
        self.reasons: Counter[str] = Counter()
        # Counted in the shards and packs
        self.stored: Counter[str] = Counter()
        self.most_segments = self.most_keys = 0
        self.images = ImageStore(folder, manifest)
        self.packs = {image_pack_names(pack)[0]: pack for pack in range(self.images.packs)}

    def file(self, info: FileInfo) -> None:
        with on_disk(self.folder, info.name) as local:
            found = describe_file(local / info.name)
            require(found.bytes == info.bytes, f"{found.bytes:,} bytes, not {info.bytes:,}")
            require(found.checksum == info.checksum, "its checksum differs")
            self.sound[info.name] = info
            if isinstance(info, ShardInfo):
                check_arrow(local / info.name, self.manifest.columns)
                self._shard(read_shard(local, info, self.manifest.columns), info)
            elif info.name in self.packs:
                self._pack(local / info.name, self.packs[info.name])

    def _pack(self, path: Path, pack: int) -> None:
        index = self.images.index(pack)
        require((np.diff(index["id"]) > 0).all(), "its index is not in order")
        with path.open("rb") as file:
            for image, start, size in index.tolist():
                placed = start == file.tell() and pack_of(image, self.images.packs) == pack
                require(placed and image_id(file.read(size)) == image, "it differs from its index")
        self.stored.update(files=len(index), bytes=path.stat().st_size)

    def _shard(self, shard: Shard, info: ShardInfo) -> None:
        lengths, whole = check_rows(shard, self.manifest)
        per_token, per_segment = shard.per_token, shard.per_segment
        row_offsets = np.asarray(shard.segment_offsets)
        if (images := per_token.get(IMAGE_IDS.name)) is not None:
            shown = images[images > 0].tolist()
            require(all(image in self.images for image in set(shown)), "an image is in no pack")
            self.stored.update(uses=len(shown), tokens=int(np.count_nonzero(images)))

        counts = count_rows(Segments(lengths, per_token, per_segment), row_offsets)
        for name in ("segments", "tokens", "targets"):
            require(
                counts[name].sum() == getattr(info, name), f"its {name} differ from the manifest"
            )
        if ROW_COUNTS in self.sound:
            start = self.sound[ROW_COUNTS].bytes
            start -= (self.rows - self.first_rows[info.name]) * ROW_DTYPE.itemsize
            entries = read_range(self.folder / ROW_COUNTS, max(start, 0), start + counts.nbytes)
            require(entries == counts.tobytes(), f"its counts differ from {ROW_COUNTS}")
        docs, segments = per_segment[DOC_IDS.name], np.diff(row_offsets)
        self.signature += _weighted(docs, whole)
        self.offsets += _weighted(docs, _offset_sum(per_segment[DOC_OFFSETS.name], whole))
        distinct = np.unique(docs * info.rows + np.arange(info.rows).repeat(segments))
        self.places += _weighted(
            distinct // info.rows, distinct % info.rows + self.first_rows[info.name] + 1
        )
        self.stored["shared"] += int((whole - lengths).sum())
        self.most_segments = max(self.most_segments, int(segments.max()))
        self.most_keys = max(self.most_keys, int(np.add.reduceat(whole, row_offsets[:-1]).max()))

    def documents(self) -> None:
        columns = ["doc_id", "length", "packed_length", "fate", "reason", "rows"]
        for group in iter_documents(self.folder, columns=columns):
            docs, lengths, kept = (np.asarray(group[name]) for name in columns[:3])
            numbered = docs == self.table["read"] + np.arange(len(docs))
            require(numbered.all(), "doc ids do not count from 0")
            fates = np.array(group["fate"].to_pylist())
            truncated = (kept > 0) & (kept < lengths)
            fitting = ((fates == "dropped") == (kept == 0)) & ((fates == "truncated") == truncated)
            known = np.isin(fates, FATES) & (kept <= lengths)
            require((fitting & known).all(), "a fate contradicts the document's lengths")
            self.signature -= _weighted(docs, kept)
            self.offsets -= _weighted(docs, _offset_sum(np.zeros_like(kept), kept))
            if "rows" in group.column_names:
                rows = group["rows"].combine_chunks()
                owners = docs.repeat(np.asarray(rows.value_lengths()))
                self.places -= _weighted(owners, np.asarray(rows.flatten()) + 1)
            else:  # The first release did not list them.
                self.places = 0
            self.table.update(fates.tolist())
            self.table["read"] += len(docs)
            self.table["input tokens"] += int(lengths.sum())
            self.table["truncated tokens"] += int((lengths - kept)[truncated].sum())
            self.table["dropped tokens"] += int(lengths[kept == 0].sum())
            self.reasons.update(filter(None, group["reason"].to_pylist()))
        require(self.signature % 2**64 == 0, "some document's tokens differ from the shards'")
        # A truncated document may start at any offset.
        if self.manifest.single_sequences and not self.table["truncated"]:
            require(self.offsets % 2**64 == 0, "the pieces of some document overlap or leave a gap")
        require(self.places % 2**64 == 0, "some document is not in the rows that it lists")

    def ledger(self) -> None:
        stats, table = self.manifest.stats, self.table
        for name, claimed, found in self._figures():
            require(claimed == found, f"{name} is {claimed}, but the data gives {found}")
        tokens = stats.tokens
        rest = tokens.shared + tokens.truncated + tokens.dropped
        require(table["input tokens"] == tokens.packed + rest, "the token ledger does not balance")
        require(stats.lower_bound_rows <= self.rows, "the lower bound is above the rows")
        names = [shard.name for shard in self.manifest.shards]
        require(names == sorted(set(names)), "the shards are not listed once each, in order")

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
        yield "tokens.shared", stats.tokens.shared, self.stored["shared"]
        if stats.tokens.shared:
            yield "max_row_keys", self.manifest.max_row_keys, self.most_keys
        for name in ("files", "bytes", "uses", "tokens"):
            yield f"images.{name}", getattr(stats.images, name, 0), self.stored[name]


def _weighted(docs: np.ndarray, lengths: np.ndarray) -> int:
    weights = (docs.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    weights = (weights ^ (weights >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return int((weights * lengths.astype(np.uint64)).sum())


def _offset_sum(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return lengths * (2 * starts + lengths - 1)
