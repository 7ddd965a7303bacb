"""Parquet files, by row group."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from packprep.errors import PackprepError
from packprep.pipeline.readers import limits
from packprep.pipeline.readers.base import Reader, Span
from packprep.pipeline.readers.tables import open_table, read_table, wanted_names
from packprep.pipeline.runtime.confine import allow, confined
from packprep.pipeline.runtime.tasks import keep

# The metadata understates rows that share a dictionary entry, so steps start small.
_FIRST_ROWS = 8
_MOST_ROWS = 512
# The format's own limit
_PAGE_BYTES = 2 << 30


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
    """No row's size is stored, so each row group is weighed by its totals before it is decoded."""
    with _open(span) as file:
        names = wanted_names(file.schema_arrow.names, columns)
        starts = tuple(f"{name}." for name in names)
        leaves = [n for n, leaf in enumerate(file.schema) if f"{leaf.path}.".startswith(starts)]
        for index in range(span.start, min(span.stop, file.num_row_groups)):
            group = file.metadata.row_group(index)
            chunks = list(map(group.column, leaves))
            stored = sum(chunk.total_uncompressed_size for chunk in chunks)
            items = sum(chunk.num_values - group.num_rows for chunk in chunks)
            if max(stored, items) > max(group.num_rows, 1) * limits.RECORD_BYTES:
                raise _too_large(span, file, index)
            decode = partial(_decode, span, index, names, batch_bytes)
            if 8 * items <= limits.RECORD_BYTES:
                yield from decode(file)
                continue
            # A few bytes can stand for billions of items, and one row's list may have them all.
            memory = 4 * limits.RECORD_BYTES + 2 * min(stored, _PAGE_BYTES)
            take = partial(_next_step, secrets.token_hex(8), span, decode, memory)
            while (step := confined(take)) is not None:
                yield step


def _decode(span: Span, index: int, names: list[str], batch_bytes: int, file: Any) -> Iterator[Any]:
    group, count = file.metadata.row_group(index), 0
    rows = batch_bytes * group.num_rows // max(1, group.total_byte_size)
    rows = min(max(rows, 1), _FIRST_ROWS)
    try:
        for step in file.iter_batches(rows, [index], names, use_threads=False):
            count += len(step)
            fitting = batch_bytes * len(step) // max(1, step.nbytes)
            file.reader.set_batch_size(min(max(fitting, 1), 2 * len(step) + 1, _MOST_ROWS))
            yield step
    except MemoryError:
        raise _too_large(span, file, index) from None
    if count != group.num_rows:
        raise OSError(f"{count} rows where its index has {group.num_rows}")


def _next_step(name: str, span: Span, decode: Callable[[Any], Iterator[Any]], memory: int) -> Any:
    """One step of `decode`, which is kept from call to call under that name."""

    def steps() -> Iterator[Any]:
        with _open(span) as file:
            allow(memory)
            for step in decode(file):
                yield step
                allow(memory)

    return next(keep("row group", name, steps), None)


def _too_large(span: Span, file: Any, index: int) -> PackprepError:
    *before, own = (file.metadata.row_group(n).num_rows for n in range(index + 1))
    first, last = sum(before) + 1, sum(before) + own
    rows = f"row {first}" if own == 1 else f"one of rows {first} to {last}"
    return span.error(
        f"{rows} is too large to decode (the limit is {limits.RECORD_BYTES >> 20} MiB). "
        "Split that record, or remove it."
    )


PARQUET = Reader(
    split=_split, steps=_steps, read=partial(read_table, _steps), unit="row", columnar=True
)
