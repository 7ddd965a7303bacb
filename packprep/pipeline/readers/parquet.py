"""Parquet files, by row group."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from packprep.pipeline.readers.base import Reader, Span
from packprep.pipeline.readers.tables import open_table, read_table, wanted_names

# The metadata understates rows that share a dictionary entry, so steps start small.
_FIRST_ROWS = 8
_MOST_ROWS = 512


@contextmanager
def _open(span: Span) -> Iterator[Any]:
    import pyarrow.parquet as pq

    # Without a buffer size, pyarrow loads a row group's whole column at once.
    options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
    with open_table(span, "Parquet") as source, pq.ParquetFile(source, **options) as file:
        yield file


def _split(span: Span, chunk_bytes: int) -> Iterator[tuple[int, int, int]]:
    with _open(span) as file:
        start = size = 0
        for index in range(file.num_row_groups):
            size += max(0, file.metadata.row_group(index).total_byte_size)
            if size >= chunk_bytes or index + 1 == file.num_row_groups:
                yield start, index + 1, size
                start, size = index + 1, 0


def _steps(span: Span, columns: Sequence[str] | None, batch_bytes: int) -> Iterator[Any]:
    with _open(span) as file:
        names = wanted_names(file.schema_arrow.names, columns)
        for index in range(span.start, min(span.stop, file.num_row_groups)):
            group, count = file.metadata.row_group(index), 0
            rows = batch_bytes * group.num_rows // max(1, group.total_byte_size)
            rows = min(max(rows, 1), _FIRST_ROWS)
            for step in file.iter_batches(rows, [index], names, use_threads=False):
                count += len(step)
                fitting = batch_bytes * len(step) // max(1, step.nbytes)
                file.reader.set_batch_size(min(max(fitting, 1), 2 * len(step) + 1, _MOST_ROWS))
                yield step
            if count != group.num_rows:
                raise OSError(f"{count} rows where its index has {group.num_rows}")


PARQUET = Reader(
    split=_split, steps=_steps, read=partial(read_table, _steps), unit="row", columnar=True
)
