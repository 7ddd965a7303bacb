"""A built dataset as input: its documents, put back together, with all that is known of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from packprep.errors import PackprepError
from packprep.formats.manifest import Manifest, read_manifest
from packprep.pipeline.readers.base import Reader, Records, Span
from packprep.storage.paths import as_location

FORMAT = "packprep"
# What a document costs beside its tokens, in bytes of input.
_OVERHEAD = 64


@dataclass(slots=True)
class StoredDocument:
    # Its row of the documents table
    row: dict[str, Any]
    # Per side: its first kept token's offset, the ids, the mask. Empty if it was dropped.
    sides: list[tuple[int, np.ndarray, np.ndarray | None]]
    desirable: bool | None


def _split(path: str, chunk_bytes: int, *_: Any) -> Iterator[tuple[int, int, int]]:
    from packprep.formats.documents import iter_documents

    start = stop = size = 0
    for group in iter_documents(as_location(path), columns=["packed_length"]):
        ends = size + np.cumsum(_weight(np.asarray(group["packed_length"])))
        first, stop, passed = stop, stop + len(ends), 0
        while (index := int(np.searchsorted(ends, passed + chunk_bytes))) < len(ends):
            yield start, first + index + 1, int(ends[index]) - passed
            start, passed = first + index + 1, int(ends[index])
        size = int(ends[-1]) - passed
    if start < stop:
        yield start, stop, size


def _weight(tokens: Any) -> Any:
    return 2 * tokens + _OVERHEAD


def _read(span: Span, columns: Sequence[str] | None, batch_bytes: int) -> Iterator[Records]:
    from packprep.formats.documents import iter_documents

    folder = as_location(span.path)
    manifest = read_manifest(folder)
    pieces = _pieces(folder, manifest, span.start, span.stop)
    values: list[StoredDocument] = []
    count = done = reported = 0

    def flush() -> Records:
        lines = range(count - len(values) + 1, count + 1)
        return Records(values=values, lines=lines, lines_read=count, bytes_read=done)

    for group in iter_documents(folder, span.start, span.stop):
        for row in group.to_pylist():
            # A batch is of one kind, since the kind decides what overflow does.
            if values and (done - reported >= batch_bytes or row["kind"] != values[0].row["kind"]):
                yield flush()
                values, reported = [], done
            values.append(_join(row, pieces.pop(row["doc_id"], []), manifest, span.path))
            count, done = count + 1, done + _weight(row["packed_length"])
    if values:
        yield flush()


def _pieces(folder: Any, manifest: Manifest, start: int, stop: int) -> dict[int, list[Any]]:
    """The segments of documents `start` to `stop`, copied so that no shard stays mapped."""
    from packprep.formats.shard import read_shard, unpack_bits

    pieces: dict[int, list[Any]] = {}
    for info in manifest.shards:
        shard = read_shard(folder, info)
        own = np.flatnonzero((shard.doc_ids >= start) & (shard.doc_ids < stop))
        rows = np.searchsorted(shard.segment_offsets, own, "right") - 1
        firsts = shard.token_offsets[rows] + shard.cu_seqlens[own + rows]
        lasts = shard.token_offsets[rows] + shard.cu_seqlens[own + rows + 1]
        columns = (own, shard.doc_ids[own], shard.doc_offsets[own], firsts, lasts)
        for index, doc, offset, first, last in zip(*(c.tolist() for c in columns), strict=True):
            mask, labels = shard.loss_mask, shard.desirable
            pieces.setdefault(doc, []).append(
                (
                    offset,
                    shard.input_ids[first:last].copy(),
                    None if mask is None else unpack_bits(mask, first, last),
                    None if labels is None else bool(unpack_bits(labels, index, index + 1)[0]),
                )
            )
    return pieces


def _join(row: dict[str, Any], pieces: list[Any], manifest: Manifest, path: str) -> StoredDocument:
    if sum(len(piece[1]) for piece in pieces) != row["packed_length"]:
        raise PackprepError(
            f"{path}: the shards do not hold the tokens of document {row['doc_id']}. "
            "Run `packprep verify` to find the damage."
        )
    sides = [piece[:3] for piece in pieces]
    if len(pieces) > 1 and manifest.kind != "preference":
        offsets, ids, masks = zip(*sorted(sides, key=lambda side: side[0]), strict=True)
        sides = [
            (offsets[0], np.concatenate(ids), None if masks[0] is None else np.concatenate(masks))
        ]
    return StoredDocument(row, sides, pieces[0][3] if pieces else None)


DATASET = Reader(split=_split, read=_read, unit="document")
