"""Parquet files, by row group."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from packprep.errors import PackprepError
from packprep.pipeline.readers.base import Reader, Records, Span, Unreadable
from packprep.pipeline.readers.lines import explain


@contextmanager
def _open(path: str) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # Without a buffer size, pyarrow loads a row group's whole column at once.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise PackprepError(
            f"{path}: not a whole Parquet file ({error}). Download or copy it again."
        ) from error


def _stored_bytes(group: Any) -> int:
    return sum(group.column(i).total_compressed_size for i in range(group.num_columns))


def _split(path: str, chunk_bytes: int) -> Iterator[tuple[int, int, int]]:
    with _open(path) as file:
        start = size = 0
        for index in range(file.num_row_groups):
            size += _stored_bytes(file.metadata.row_group(index))
            if size >= chunk_bytes or index + 1 == file.num_row_groups:
                yield start, index + 1, size
                start, size = index + 1, 0


def _read(span: Span, columns: Sequence[str] | None, batch_bytes: int) -> Iterator[Records]:
    with _open(span.path) as file:
        groups = range(span.start, span.stop)
        total = sum(file.metadata.row_group(index).num_rows for index in groups)
        names = file.schema_arrow.names
        if columns is not None:
            names = [n for n in names if any(_holds(n, column) for column in columns)]
        # The metadata cannot tell how large decoded rows are, so small steps are gathered.
        steps = file.iter_batches(64, groups, names, use_threads=False)
        values: list[Any] = []
        count = size = 0
        for step in steps:
            values += _rows(step)
            size += step.get_total_buffer_size()
            if size >= batch_bytes or count + len(values) == total:
                lines = range(count + 1, count + len(values) + 1)
                count += len(values)
                done = span.bytes * count // total
                yield Records(values=values, lines=lines, lines_read=count, bytes_read=done)
                values, size = [], 0


def _holds(name: str, column: str) -> bool:
    name, column = name.strip().lower(), column.strip().lower()
    return column == name or column.startswith(name + ".")


def _rows(batch: Any) -> list[Any]:
    try:
        return list(batch.to_pylist())
    except UnicodeDecodeError as error:
        if len(batch) == 1:
            return [Unreadable(explain(error))]
        return [row for i in range(len(batch)) for row in _rows(batch.slice(i, 1))]


PARQUET = Reader(split=_split, read=_read, unit="row", columnar=True)
