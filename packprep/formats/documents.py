"""documents.parquet: a table of what became of every record, in order of doc id.

    doc_id  source   line  id    length  packed_length  fate     reason  rows
    0       a.jsonl  1     tide  7       7              packed           [3]
    1       a.jsonl  2           0       0              dropped  empty   []
    2       a.jsonl  3     rye   20      20             split            [1, 4, 5]

It may be far larger than memory, so it is written, read and searched a row group at a time.
"""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from packprep.formats.checksums import CheckedFile, Checksums
from packprep.formats.manifest import DOCUMENTS, MANIFEST, Manifest, read_manifest
from packprep.formats.shard import to_arrow
from packprep.formats.statistics import DUPLICATE, FATES
from packprep.storage.checksum import HOW_TO_RESTORE, DamagedFile, reading
from packprep.storage.paths import Location, RangeReader

_CATEGORY = pa.dictionary(pa.int32(), pa.string())
_SCHEMA = pa.schema(
    {
        "doc_id": pa.int64(),
        "source": _CATEGORY,
        "line": pa.int64(),
        "id": pa.large_string(),
        "kind": _CATEGORY,
        "length": pa.int64(),
        "packed_length": pa.int64(),
        "fate": _CATEGORY,
        "reason": pa.large_string(),
        "detail": pa.large_string(),
        "rows": pa.large_list(pa.int64()),
    }
)
_GROUP_ROWS = 1 << 17
# A row group's columns lie side by side, so one request to a store can serve several.
_READ_AHEAD_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class DocumentRows:
    """The table's rows for some consecutive records of one kind, as columns."""

    first_doc: int
    # Record r comes from `sources[source_codes[r]]`, and its fate is `FATES[fates[r]]`.
    sources: list[str]
    source_codes: np.ndarray
    lines: np.ndarray
    ids: Sequence[str | None] | None
    kind: str
    lengths: np.ndarray
    packed: np.ndarray
    fates: np.ndarray
    # Few records have these, so they are keyed by r.
    reasons: dict[int, str]
    details: dict[int, str]
    # Record r lies in the rows `rows[row_bounds[r]:row_bounds[r + 1]]`.
    rows: np.ndarray
    row_bounds: np.ndarray


def write_documents(path: Path, batches: Iterable[DocumentRows]) -> None:
    """Writes the table, in row groups of whole batches."""
    rising_columns = ("doc_id", "line", "rows.list.element")
    with pq.ParquetWriter(
        path,
        _SCHEMA,
        # Categories save time here. Without the stored schema, readers see them as plain strings.
        store_schema=False,
        compression="zstd",
        use_dictionary=["source", "kind", "fate", "reason"],
        column_encoding=dict.fromkeys(rising_columns, "DELTA_BINARY_PACKED"),
    ) as writer:
        group: list[pa.RecordBatch] = []
        group_rows = 0
        for batch in batches:
            group.append(_to_record_batch(batch))
            group_rows += len(batch.lines)
            if group_rows >= _GROUP_ROWS:
                writer.write_table(pa.Table.from_batches(group))
                group, group_rows = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _to_record_batch(batch: DocumentRows) -> pa.RecordBatch:
    count = len(batch.lines)
    no_texts = pa.nulls(count, pa.large_string())

    def sparse_strings(texts: dict[int, str]) -> pa.Array:
        rows = sorted(texts)
        return _strings_at(rows, [texts[row] for row in rows], count) if texts else no_texts

    columns = {
        "doc_id": _integers(np.arange(count) + batch.first_doc),
        "source": _categories(batch.source_codes, batch.sources),
        "line": _integers(batch.lines),
        "id": no_texts if batch.ids is None else _strings(batch.ids),
        "kind": _categories(np.zeros(count), [batch.kind]),
        "length": _integers(batch.lengths),
        "packed_length": _integers(batch.packed),
        "fate": _categories(batch.fates, FATES),
        "reason": sparse_strings(batch.reasons),
        "detail": sparse_strings(batch.details),
        "rows": pa.LargeListArray.from_arrays(_integers(batch.row_bounds), _integers(batch.rows)),
    }
    return pa.RecordBatch.from_arrays([columns[name] for name in _SCHEMA.names], schema=_SCHEMA)


def _integers(values: np.ndarray) -> pa.Array:
    return to_arrow(np.asarray(values, np.int64))


def _categories(codes: np.ndarray, names: Sequence[str]) -> pa.Array:
    indexes = to_arrow(np.asarray(codes, np.int32))
    return pa.DictionaryArray.from_arrays(indexes, _strings(names, large=False))


def _strings(texts: Sequence[str | None], large: bool = True) -> pa.Array:
    rows: slice | list[int] = slice(None)
    if None in texts:
        rows = [row for row, text in enumerate(texts) if text is not None]
    return _strings_at(rows, [text for text in texts if text is not None], len(texts), large)


def _strings_at(
    rows: slice | list[int], texts: list[str], count: int, large: bool = True
) -> pa.Array:
    """Returns `count` values, which are null except for the texts at these rising rows.

    It builds the array from its buffers, because `pa.array` would import pandas.
    """
    joined = "".join(texts)
    encode = partial(str.encode, errors="backslashreplace")
    sizes = np.zeros(count + 1, np.int64 if large else np.int32)
    sizes[1:][rows] = list(map(len, texts if joined.isascii() else map(encode, texts)))
    is_valid = np.zeros(count, bool)
    is_valid[rows] = True
    parts = np.packbits(is_valid, bitorder="little"), sizes.cumsum(out=sizes), encode(joined)
    buffers = [pa.py_buffer(data) for data in parts]
    return pa.Array.from_buffers(pa.large_string() if large else pa.string(), count, buffers)


class Footer(NamedTuple):
    """The table's file and its Parquet footer, which together find and check any row group."""

    file: CheckedFile
    metadata: pq.FileMetaData


def read_footer(folder: Location, manifest: Manifest | None = None) -> Footer:
    """Reads the footer. It grows with the table, so whoever reads many ranges should keep it.

    Give the manifest with which the dataset was opened, or a newer dataset's table would pass.
    """
    manifest = manifest or read_manifest(folder)
    info = manifest.file(DOCUMENTS)
    if info is None:
        raise DamagedFile(f"{folder / MANIFEST} does not list {DOCUMENTS}. {HOW_TO_RESTORE}")
    file = Checksums(folder, manifest).checked_file(info)
    with _open_table(file) as table:
        return Footer(file, table.metadata)


def iter_documents(
    folder: Location,
    start: int = 0,
    stop: int = 2**63,
    columns: list[str] | None = None,
    footer: Footer | None = None,
) -> Iterator[pa.Table]:
    """Yields the documents from `start` to `stop`, a row group at a time."""
    with _open_table(*footer or read_footer(folder)) as table:
        for index, (first, last) in enumerate(_group_spans(table)):
            if first < stop and start < last:
                group = table.read_row_group(index, columns, use_threads=False)
                yield group[max(start - first, 0) : min(stop, last) - first]


def read_documents(
    folder: Location, doc_ids: Iterable[int], footer: Footer | None = None
) -> dict[int, dict[str, Any]]:
    """Returns these documents' rows by doc id. Only the row groups that hold them are read."""
    wanted = sorted(set(doc_ids))
    documents = {}
    with _open_table(*footer or read_footer(folder)) as table:
        for index, (first, last) in enumerate(_group_spans(table)):
            in_group = [doc_id for doc_id in wanted if first <= doc_id < last]
            if in_group:
                group = table.read_row_group(index, use_threads=False)
                for doc_id in in_group:
                    documents[doc_id] = group.slice(doc_id - first, 1).to_pylist()[0]
    return documents


@contextmanager
def _open_table(
    file: CheckedFile, metadata: pq.FileMetaData | None = None
) -> Iterator[pq.ParquetFile]:
    """Read it without threads: one that still holds a Python buffer at exit aborts the process."""
    with (
        reading(file.path, pa.ArrowException),
        io.BufferedReader(RangeReader(file.read_range, file.info.bytes), _READ_AHEAD_BYTES) as data,
        pq.ParquetFile(data, metadata=metadata, pre_buffer=False) as table,
    ):
        yield table


def _group_spans(table: pq.ParquetFile) -> Iterator[tuple[int, int]]:
    """The doc ids at which each row group starts and stops."""
    sizes = (table.metadata.row_group(index).num_rows for index in range(table.num_row_groups))
    return pairwise(accumulate(sizes, initial=0))


class FoundIds(NamedTuple):
    """The result of a search for documents."""

    # These are sorted.
    doc_ids: np.ndarray
    # Only these shards may hold the documents.
    shards: list[int]
    # These ids belong to no record, or to a record that was dropped as a copy of another.
    missing: set[str]
    copies: set[str]


def find_ids(folder: Location, manifest: Manifest, ids: set[str]) -> FoundIds:
    """Finds documents by their records' ids. Spaces around a record's id do not count."""
    from pyarrow import compute

    wanted = _strings(list(ids))

    def ids_of(documents: pa.Table) -> pa.ChunkedArray:
        return compute.utf8_trim_whitespace(documents["id"].cast(wanted.type))

    found, shards = _search(
        folder, manifest, ["id", "reason"], lambda group: compute.is_in(ids_of(group), wanted)
    )
    found_ids = ids_of(found).to_pylist()
    reasons = zip(found_ids, found["reason"].to_pylist(), strict=True)
    return FoundIds(
        doc_ids=np.array(found["doc_id"].to_pylist(), np.int64),
        shards=shards,
        missing=ids.difference(found_ids),
        copies={record_id for record_id, reason in reasons if reason == DUPLICATE},
    )


def find_doc_ids(folder: Location, manifest: Manifest, doc_ids: np.ndarray) -> FoundIds:
    """Finds the shards of documents whose doc ids are known, and sorted."""
    _, shards = _search(folder, manifest, [], lambda group: np.isin(group["doc_id"], doc_ids))
    return FoundIds(doc_ids, shards, missing=set(), copies=set())


def _search(
    folder: Location, manifest: Manifest, columns: list[str], select: Callable[[pa.Table], Any]
) -> tuple[pa.Table, list[int]]:
    """Returns the documents that the mask `select(group)` picks, and their shards."""
    footer = read_footer(folder, manifest)
    groups = iter_documents(folder, columns=["doc_id", "rows", *columns], footer=footer)
    found = pa.concat_tables(group.filter(select(group)) for group in groups)
    if not len(found):
        return found, []
    if "rows" not in found.column_names:  # Version 0.1 did not list a document's rows.
        return found, list(range(len(manifest.shards)))
    rows = found["rows"].combine_chunks().flatten()
    return found, np.unique(np.searchsorted(manifest.row_offsets, rows, "right") - 1).tolist()
