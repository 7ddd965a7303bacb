"""Arrow IPC streams and files (Feather), by row."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from packprep.pipeline.readers.base import END, Reader, Span
from packprep.pipeline.readers.tables import is_list, open_table, read_table, wanted_names
from packprep.storage.paths import as_location, is_url

FILE_MAGIC = b"ARROW1"
STREAM_MAGIC = b"\xff\xff\xff\xff"
_MOST_ROWS = 1024


@contextmanager
def _open(span: Span) -> Iterator[Iterator[Any]]:
    import pyarrow as pa

    with open_table(span, "Arrow") as source, ExitStack() as stack:
        file = stack.enter_context(pa.memory_map(source)) if isinstance(source, str) else source
        is_file = file.read(len(FILE_MAGIC)) == FILE_MAGIC
        file.seek(0)
        if is_file:
            reader = pa.ipc.open_file(file)
            yield map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield pa.ipc.open_stream(file)


def _steps(span: Span, columns: Sequence[str] | None, batch_bytes: int) -> Iterator[Any]:
    import pyarrow as pa

    with _open(span) as batches:
        passed = 0
        for batch in batches:
            batch.validate()
            first, passed = passed, passed + len(batch)
            if passed <= span.start:
                continue
            names = batch.schema.names
            batch = batch.select(list(map(names.index, wanted_names(names, columns))))
            rows = batch_bytes * len(batch) // max(1, batch.get_total_buffer_size())
            rows, stop = min(max(rows, 1), _MOST_ROWS), min(passed, span.stop) - first
            plain = pa.schema(map(_without_views, batch.schema))
            for start in range(max(span.start - first, 0), stop, rows):
                step = batch.slice(start, min(rows, stop - start))
                for column in step.columns:
                    _check(column)
                yield step if plain == step.schema else step.cast(plain)
            if passed >= span.stop:
                return


def _without_views(field: Any) -> Any:
    """Polars writes strings as views. A slice of those holds the text of all rows."""
    import pyarrow as pa

    kind = field.type
    if "_view" not in str(kind):
        return field
    if pa.types.is_struct(kind):
        return field.with_type(pa.struct(map(_without_views, kind)))
    if is_list(kind):
        return field.with_type(pa.large_list(_without_views(kind.value_field)))
    if pa.types.is_dictionary(kind):
        values = _without_views(field.with_type(kind.value_type)).type
        return field.with_type(pa.dictionary(kind.index_type, values))
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return field.with_type(plain.get(kind, kind))


def _check(column: Any) -> None:
    """Arrow trusts its offsets, so damaged ones would crash the process."""
    import pyarrow as pa

    column.validate()
    # A slice of a list still holds the items of all rows, and checking those is quadratic.
    if is_list(column.type) and len(column):
        if hasattr(column, "offsets") and (np.diff(column.offsets.to_numpy()) < 0).any():
            raise OSError("its offsets are out of order")
        _check(column.flatten())
    elif pa.types.is_struct(column.type):
        for index in range(column.type.num_fields):
            _check(column.field(index))
    else:
        # Invalid UTF-8 spoils only its own row.
        as_bytes = {
            "string": pa.binary(),
            "large_string": pa.large_binary(),
            "string_view": pa.binary_view(),
        }.get(str(column.type))
        (column.view(as_bytes) if as_bytes else column).validate(full=True)


def _split(span: Span, chunk_bytes: int) -> Iterator[tuple[int, int, int]]:
    """Passing over rows is free only in a mapped file whose buffers are not compressed."""
    stored = as_location(span.path).stat().st_size
    whole = iter([(0, END, stored)])
    if is_url(span.path) or stored <= chunk_bytes:
        return whole
    spans, start, stop, size, total = [], 0, 0, 0, 0
    with _open(span) as batches:
        for batch in batches:
            batch.validate()
            weight, first = batch.get_total_buffer_size(), stop
            if (total := total + weight) > stored:
                return whole
            parts = min(len(batch), max(1, weight // chunk_bytes))
            for part in range(1, parts + 1):
                stop, size = first + len(batch) * part // parts, size + weight // parts
                if size >= chunk_bytes:
                    spans.append((start, stop, size))
                    start, size = stop, 0
    return iter([*spans, (start, stop, size)] if start < stop else spans)


ARROW = Reader(
    split=_split, steps=_steps, read=partial(read_table, _steps), unit="row", columnar=True
)
