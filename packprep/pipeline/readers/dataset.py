"""A built dataset as input: each document's segments, and all that is known of it."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from packprep.errors import PackprepError
from packprep.formats.columns import DOC_IDS, DOC_OFFSETS
from packprep.formats.images import ImageStore
from packprep.formats.manifest import read_manifest
from packprep.formats.segments import Segments, join, starts_of
from packprep.pipeline.readers.base import Reader, Records, Span
from packprep.pipeline.readers.regrouped import read_pieces
from packprep.pipeline.runtime.tasks import keep
from packprep.storage.paths import Location, as_location

FORMAT = "packprep"
# The same, where the documents' lengths are all that matters. No shard is read.
LENGTHS_FORMAT = "packprep lengths"
# What a document costs beside its tokens, in bytes of input.
_OVERHEAD = 64
# Of a span whose documents were all dropped
_NONE = np.arange(0)
_NO_SEGMENTS = Segments(_NONE, {}, {DOC_IDS.name: _NONE, DOC_OFFSETS.name: _NONE})


class StoredSpan(NamedTuple):
    """Consecutive documents. A record of this format is one of these, and an index into it."""

    # Their rows of the documents table
    table: Any
    # Document d is the segments `order[bounds[d]:bounds[d + 1]]`, in its own order.
    bounds: np.ndarray
    order: np.ndarray
    segments: Segments
    token_starts: np.ndarray
    # Whether a document's sequences may lie in different rows
    apart: bool
    images: ImageStore


def _split(span: Span, chunk_bytes: int) -> Iterator[tuple[int, int, int]]:
    from packprep.formats.documents import iter_documents

    start = stop = size = 0
    for group in iter_documents(as_location(span.path), columns=["packed_length"]):
        ends = size + np.cumsum(_weight(numbers_of(group["packed_length"])))
        first, stop, passed = stop, stop + len(ends), 0
        while (index := int(np.searchsorted(ends, passed + chunk_bytes))) < len(ends):
            yield start, first + index + 1, int(ends[index]) - passed
            start, passed = first + index + 1, int(ends[index])
        size = int(ends[-1]) - passed
    if start < stop:
        yield start, stop, size


def _weight(tokens: Any) -> Any:
    return 2 * tokens + _OVERHEAD


def _read(
    with_tokens: bool, span: Span, columns: Sequence[str] | None, batch_bytes: int
) -> Iterator[Records]:
    stored = _load(span, with_tokens)
    ends = np.cumsum(_weight(numbers_of(stored.table["packed_length"])))
    start = 0
    # A batch is of one kind, since the kind decides what overflow does.
    for _, run in groupby(stored.table["kind"].to_pylist()):
        last = start + len(list(run))
        while start < last:
            full = np.searchsorted(ends, batch_bytes + (ends[start - 1] if start else 0))
            stop = min(int(full) + 1, last)
            values = [(stored, index) for index in range(start, stop)]
            lines, done = range(start + 1, stop + 1), int(ends[stop - 1])
            yield Records(values=values, lines=lines, lines_read=stop, bytes_read=done)
            start = stop


def _load(span: Span, with_tokens: bool) -> StoredSpan:
    import pyarrow as pa

    from packprep.formats.documents import iter_documents

    folder = as_location(span.path)
    apart, images, footer = keep("built", (span.path, span.version), lambda: _open(folder))
    wanted = None if with_tokens else ["kind", "length", "packed_length", "reason"]
    table = pa.concat_tables(iter_documents(folder, span.start, span.stop, wanted, footer))
    kept = numbers_of(table["packed_length"])
    if with_tokens:
        assert span.pieces is not None
        segments = join(read_pieces(span.pieces) or [_NO_SEGMENTS])
        docs = segments.per_segment.pop(DOC_IDS.name) - span.start
        # Pairs and groups stay as they are. Pieces go by their offsets, and turns by their ends.
        order = np.lexsort(
            (segments.per_segment[DOC_OFFSETS.name] + apart * segments.lengths, docs)
        )
        found = np.bincount(docs, segments.lengths, len(kept))[: len(kept)]
        if wrong := np.flatnonzero(found != kept).tolist():
            raise PackprepError(
                f"{span.path}: the shards do not hold the tokens of document "
                f"{span.start + wrong[0]}. Run `packprep verify` to find the damage."
            )
    else:
        docs = np.flatnonzero(kept)
        segments, order = Segments(kept[docs], {}, {}), np.arange(len(docs))
    bounds = np.searchsorted(docs[order], np.arange(len(kept) + 1))
    return StoredSpan(table, bounds, order, segments, starts_of(segments.lengths), apart, images)


def _open(folder: Location) -> tuple[bool, ImageStore, Any]:
    """What every span needs, and what takes longer to read the larger the dataset is."""
    from packprep.formats.documents import read_footer

    manifest = read_manifest(folder)
    return manifest.each_turn, ImageStore(folder, manifest), read_footer(folder)


def numbers_of(column: Any) -> np.ndarray:
    """An int64 column of the table. np.asarray would import pandas."""
    array = column.combine_chunks()
    return np.frombuffer(array.buffers()[1], np.int64)[array.offset :][: len(array)]


DATASET = Reader(split=_split, read=partial(_read, True), unit="document")
LENGTHS = Reader(read=partial(_read, False), unit="document")
