"""documents.parquet: one row for every record that was read, in order of doc id."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from packprep.formats.checksums import CheckedFile, Checksums
from packprep.formats.manifest import DOCUMENTS, MANIFEST, Manifest, read_manifest
from packprep.storage.checksum import RESTORE, DamagedFile, unreadable_file
from packprep.storage.paths import Location
from packprep.storage.ranges import RangeReader

FATES = ("packed", "split", "truncated", "dropped")
_CODED = pa.dictionary(pa.int32(), pa.string())
_SCHEMA = pa.schema(
    {
        "doc_id": pa.int64(),
        "source": _CODED,
        "line": pa.int64(),
        "id": pa.large_string(),
        "kind": _CODED,
        "length": pa.int64(),
        "packed_length": pa.int64(),
        "fate": _CODED,
        "reason": pa.large_string(),
        "detail": pa.large_string(),
        "rows": pa.large_list(pa.int64()),
    }
)
_GROUP_ROWS = 1 << 17
# A row group's columns lie side by side, so one request to a store can serve several.
_READ_AHEAD = 1 << 20


@dataclass(frozen=True, kw_only=True)
class DocumentRows:
    """Consecutive records of one kind. `reasons` and `details` are keyed by place among them."""

    first_doc: int
    sources: list[str]
    source_codes: np.ndarray
    lines: np.ndarray
    ids: Sequence[str | None] | None
    kind: str
    lengths: np.ndarray
    packed: np.ndarray
    fates: np.ndarray
    reasons: dict[int, str]
    details: dict[int, str]
    # Record r lies in the rows `rows[row_bounds[r]:row_bounds[r + 1]]`.
    rows: np.ndarray
    row_bounds: np.ndarray


def write_documents(path: Path, batches: Iterable[DocumentRows]) -> None:
    counting = dict.fromkeys(("doc_id", "line", "rows.list.element"), "DELTA_BINARY_PACKED")
    # Without the stored schema, readers see plain strings where dictionaries save time here.
    with pq.ParquetWriter(
        path,
        _SCHEMA,
        store_schema=False,
        write_page_index=False,  # `join_parquet` would have to move it.
        compression="zstd",
        use_dictionary=["source", "kind", "fate", "reason"],
        column_encoding=counting,
    ) as writer:
        group: list[pa.RecordBatch] = []
        rows = 0
        for batch in batches:
            group.append(_to_arrow(batch))
            rows += len(batch.lines)
            if rows >= _GROUP_ROWS:
                writer.write_table(pa.Table.from_batches(group))
                group, rows = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


class Footer(NamedTuple):
    """What it takes to find and check any row group."""

    file: CheckedFile
    metadata: pq.FileMetaData | None = None


def iter_documents(
    folder: Location,
    start: int = 0,
    stop: int = 2**63,
    columns: list[str] | None = None,
    footer: Footer | None = None,
) -> Iterator[pa.Table]:
    """Documents `start` to `stop`, a row group at a time. Other row groups are not read."""
    with _open(folder, footer or read_footer(folder)) as file:
        for index, first, last in _groups(file):
            if first < stop and start < last:
                group = file.read_row_group(index, columns, use_threads=False)
                yield group[max(start - first, 0) : min(stop, last) - first]


def read_footer(folder: Location, manifest: Manifest | None = None) -> Footer:
    """It grows with the table, so whoever reads many ranges should keep it.

    Give the manifest with which the dataset was opened, or a newer dataset's table would pass.
    """
    manifest = manifest or read_manifest(folder)
    info = manifest.file(DOCUMENTS)
    if info is None:
        raise DamagedFile(f"{folder / MANIFEST} does not list {DOCUMENTS}. {RESTORE}")
    footer = Footer(Checksums(folder, manifest).checked_file(info))
    with _open(folder, footer) as file:
        return footer._replace(metadata=file.metadata)


def read_documents(
    folder: Location, doc_ids: Iterable[int], footer: Footer | None = None
) -> dict[int, dict[str, Any]]:
    wanted = sorted(set(doc_ids))
    found: dict[int, dict[str, Any]] = {}
    with _open(folder, footer or read_footer(folder)) as file:
        for index, first, last in _groups(file):
            if own := [doc for doc in wanted if first <= doc < last]:
                group = file.read_row_group(index, use_threads=False)
                found |= {doc: group.slice(doc - first, 1).to_pylist()[0] for doc in own}
    return found


@contextmanager
def _open(folder: Location, footer: Footer) -> Iterator[pq.ParquetFile]:
    """Read it without threads: one that still holds a Python buffer at exit aborts the process."""
    raw = RangeReader(footer.file.read_range, footer.file.size)
    try:
        with (
            io.BufferedReader(raw, _READ_AHEAD) as stream,
            pq.ParquetFile(stream, metadata=footer.metadata, pre_buffer=False) as file,
        ):
            yield file
    except (OSError, pa.ArrowException) as error:
        raise unreadable_file(folder / DOCUMENTS, error) from error


def _groups(file: pq.ParquetFile) -> Iterator[tuple[int, int, int]]:
    last = 0
    for index in range(file.num_row_groups):
        first, last = last, last + file.metadata.row_group(index).num_rows
        yield index, first, last


def _to_arrow(rows: DocumentRows) -> pa.RecordBatch:
    count = len(rows.lines)

    def sparse(texts: dict[int, str]) -> pa.Array:
        return _strings(list(map(texts.get, range(count))) if texts else None, count)

    columns = [
        _numbers(np.arange(count) + rows.first_doc),
        _coded(rows.source_codes, rows.sources),
        _numbers(rows.lines),
        _strings(rows.ids, count),
        _coded(np.zeros(count), [rows.kind]),
        _numbers(rows.lengths),
        _numbers(rows.packed),
        _coded(rows.fates, FATES),
        sparse(rows.reasons),
        sparse(rows.details),
        pa.LargeListArray.from_arrays(_numbers(rows.row_bounds), _numbers(rows.rows)),
    ]
    return pa.RecordBatch.from_arrays(columns, schema=_SCHEMA)


# Built from raw buffers: pa.array() would import pandas, which takes longer than all of this.
def _numbers(values: np.ndarray, dtype: str = "int64") -> pa.Array:
    data = pa.py_buffer(np.ascontiguousarray(values, dtype))
    return pa.Array.from_buffers(pa.type_for_alias(dtype), len(values), [None, data])


def _coded(codes: np.ndarray, names: Sequence[str]) -> pa.Array:
    dictionary = _strings(names, len(names), "int32")
    return pa.DictionaryArray.from_arrays(_numbers(codes, "int32"), dictionary)


def _strings(texts: Sequence[str | None] | None, count: int, offset: str = "int64") -> pa.Array:
    kind = pa.large_string() if offset == "int64" else pa.string()
    if texts is None:
        return pa.nulls(count, kind)
    encoded = [(text or "").encode(errors="backslashreplace") for text in texts]
    valid = np.packbits([text is not None for text in texts], bitorder="little")
    buffers = valid, np.cumsum([0, *map(len, encoded)], dtype=offset), b"".join(encoded)
    return pa.Array.from_buffers(kind, count, list(map(pa.py_buffer, buffers)))
