"""Arrow IPC streams and files (Feather), and `TableReader`, which turns Arrow batches into records.

pyarrow is imported only where it is used, so that a worker that reads text starts without it.
"""

import tempfile
from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from packprep.pipeline.options import fold
from packprep.pipeline.readers.base import (
    BATCH_BYTES,
    MAX_RECORD_BYTES,
    TOO_LARGE,
    Reader,
    Records,
    Span,
    Unreadable,
)
from packprep.pipeline.readers.text_stream import TextStream, open_file
from packprep.storage.paths import as_location, is_url

FILE_MAGIC = b"ARROW1"
STREAM_MAGIC = b"\xff\xff\xff\xff"
_MAX_BATCH_ROWS = 1024
# Even an empty row costs a Python object, so a row counts as at least this many bytes.
_MIN_ROW_BYTES = 16
# Converting a value to Python raises these, for invalid UTF-8 or a date out of range.
_BAD_VALUE = (ValueError, OverflowError, LookupError)


class TableReader(Reader):
    """Reads a columnar format. A subclass gives its rows as Arrow record batches."""

    unit = "row"
    columnar = True
    splittable = True

    @abstractmethod
    def arrow_batches(
        self, span: Span, columns: Sequence[str] | None, batch_bytes: int
    ) -> Iterator[Any]:
        """The span's rows, in Arrow record batches of at most about `batch_bytes`."""

    def read(
        self, span: Span, columns: Sequence[str] | None, batch_bytes: int
    ) -> Generator[Records]:
        rows_read = 0
        bytes_read = 0
        batches = self.arrow_batches(span, columns, batch_bytes)
        while True:
            values = []
            enough_bytes = bytes_read + batch_bytes
            for batch in batches:
                values += _to_records(batch, span.spare, surveying=columns is None)
                bytes_read += max(batch.nbytes, _MIN_ROW_BYTES * len(batch))
                if bytes_read >= enough_bytes:
                    break
            if not values:
                return
            lines = range(rows_read + 1, rows_read + len(values) + 1)
            rows_read += len(values)
            yield Records(
                values=values,
                lines=lines,
                lines_read=rows_read,
                bytes_read=min(bytes_read, span.bytes),
            )


@contextmanager
def open_table(span: Span, format_name: str) -> Iterator[Any]:
    """A path or a seekable file for pyarrow. What pyarrow then raises becomes a clear error."""
    import pyarrow as pa

    try:
        if span.form.compression:
            with tempfile.TemporaryFile() as copy:
                copy.writelines(TextStream(span).decompressed(BATCH_BYTES))
                copy.seek(0)
                yield copy
        elif is_url(span.path):
            with open_file(span.path) as file:
                yield file
        else:
            yield span.path
    except (pa.ArrowException, OSError, UnicodeDecodeError, MemoryError) as error:
        # An error with a number comes from the system, and is no fault of the file.
        if getattr(error, "errno", None):
            raise
        why = str(error).strip().partition("\n")[0][:200]
        cause = f"not a whole {format_name} file ({why}). Download or copy it again."
        raise span.error(cause) from error


def select_names(names: Sequence[str], columns: Sequence[str] | None) -> list[str]:
    """The names in a table's schema that hold `columns`, such as "Doc" for "doc.body"."""
    if columns is None:
        return list(names)
    paths = [fold(column) + "." for column in columns]
    return [name for name in names if any(path.startswith(fold(name) + ".") for path in paths)]


# From an Arrow batch to records


def _to_records(batch: Any, spare: Sequence[str], surveying: bool) -> list[Any]:
    """A dict for each row. A survey for the records' shape gets lists in place of arrays."""
    if batch.nbytes > MAX_RECORD_BYTES:
        if len(batch) == 1:
            return [TOO_LARGE]
        return [_to_records(row, spare, surveying)[0] for row in _single_rows(batch)]
    names = batch.schema.names
    if not names:
        return [{} for _ in range(len(batch))]
    convert = _to_python if surveying else _to_arrays_or_python
    try:
        columns = [
            _convert_spare(column) if name in spare else convert(column)
            for name, column in zip(names, batch.columns, strict=True)
        ]
    except _BAD_VALUE:
        # A survey does not know yet which columns are used, so a bad value spoils none of its rows.
        return [_to_one_record(row, names if surveying else spare) for row in _single_rows(batch)]
    # Filling in a column at a time is twice as fast as making each row's dict from its cells.
    first_name = names[0]
    records = [{first_name: cell} for cell in columns[0]]
    for name, cells in zip(names[1:], columns[1:], strict=True):
        for record, cell in zip(records, cells, strict=True):
            record[name] = cell
    return records


def _single_rows(batch: Any) -> Iterator[Any]:
    return (batch.slice(index, 1) for index in range(len(batch)))


def _to_one_record(row: Any, spare: Sequence[str]) -> dict[str, Any] | Unreadable:
    """Converts one cell at a time, to find the bad value in a batch that has one."""
    record = {}
    for name, column in zip(row.schema.names, row.columns, strict=True):
        try:
            record[name] = _to_python(column)[0]
        except _BAD_VALUE as error:
            is_text = isinstance(error, UnicodeError)
            if name not in spare:
                why = "is not valid UTF-8" if is_text else f"is bad: {error}"
                return Unreadable(f"the value in column {name!r} {why}. Mend the row.")
            record[name] = "\N{REPLACEMENT CHARACTER}" if is_text else None
    return record


def _convert_spare(column: Any) -> list[Any]:
    """A column that is only counted. Nested floats, such as embeddings, are not converted at all.

    Text and whole numbers are needed at any depth, since they may be content or boundaries.
    """
    type_name = str(column.type)
    is_nested = column.type.num_fields > 0
    if is_nested and not (column.null_count or "string" in type_name or "int" in type_name):
        return [b""] * len(column)
    return _to_arrays_or_python(column)


def _to_arrays_or_python(column: Any) -> list[Any]:
    """Lists of token ids and masks become NumPy arrays, which is far faster than Python lists."""
    import pyarrow as pa

    if not _is_list(column.type) or column.null_count:
        return _to_python(column)
    items = column.flatten()
    if items.null_count or not (pa.types.is_integer(items.type) or items.type == pa.bool_()):
        return _to_python(column)
    numbers = items.to_numpy(zero_copy_only=False)
    if pa.types.is_fixed_size_list(column.type):
        return list(numbers.reshape(len(column), column.type.list_size))
    offsets = column.offsets.to_numpy()
    return [numbers[start:stop] for start, stop in pairwise((offsets - offsets[0]).tolist())]


def _to_python(column: Any) -> list[Any]:
    cells: list[Any] = column.to_pylist()
    # A type's name also names the types nested in it.
    type_name = str(column.type)
    if "arrow.json" in type_name or "map<" in type_name:
        return [_restore_objects(cell, column.type) for cell in cells]
    return cells


def _restore_objects(value: Any, value_type: Any) -> Any:
    """`datasets` stores objects whose keys vary as JSON text, and Arrow gives a map as pairs."""
    from pyarrow import types

    if value is None:
        return None
    if getattr(value_type, "extension_name", None) == "arrow.json":
        return msgspec.json.decode(value)
    if types.is_map(value_type):
        return {str(key): _restore_objects(item, value_type.item_type) for key, item in value}
    if types.is_struct(value_type):
        return {field.name: _restore_objects(value[field.name], field.type) for field in value_type}
    if _is_list(value_type):
        return [_restore_objects(item, value_type.value_type) for item in value]
    return value


def _is_list(arrow_type: Any) -> bool:
    import pyarrow as pa

    is_list = pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type)
    return bool(is_list or pa.types.is_fixed_size_list(arrow_type))


# Arrow's IPC format


class ArrowReader(TableReader):
    """Reads an Arrow IPC stream or file. Its spans count rows."""

    def arrow_batches(
        self, span: Span, columns: Sequence[str] | None, batch_bytes: int
    ) -> Iterator[Any]:
        with _open_stored_batches(span) as stored_batches:
            next_row = 0
            for stored in stored_batches:
                stored.validate()
                first_row = next_row
                next_row += len(stored)
                if next_row <= span.start:
                    continue
                names = stored.schema.names
                stored = stored.select([names.index(name) for name in select_names(names, columns)])
                start = max(span.start - first_row, 0)
                stop = min(next_row, span.stop) - first_row
                yield from _checked_slices(stored, start, stop, batch_bytes)
                if next_row >= span.stop:
                    return

    def split(self, file: Span, size: int) -> list[Span]:
        # Passing over rows is free only in a mapped file whose buffers are not compressed.
        file_bytes = as_location(file.path).stat().st_size
        if is_url(file.path) or file_bytes <= size:
            return [file]
        spans = []
        start = stop = span_bytes = total_bytes = 0
        with _open_stored_batches(file) as stored_batches:
            for stored in stored_batches:
                stored.validate()
                stored_bytes = stored.get_total_buffer_size()
                total_bytes += stored_bytes
                if total_bytes > file_bytes:  # The buffers are compressed.
                    return [file]
                # A large batch is cut evenly, and small ones are gathered.
                first_row = stop
                cuts = min(len(stored), max(1, stored_bytes // size))
                for cut in range(1, cuts + 1):
                    stop = first_row + len(stored) * cut // cuts
                    span_bytes += stored_bytes // cuts
                    if span_bytes >= size:
                        spans.append(replace(file, start=start, stop=stop, bytes=span_bytes))
                        start = stop
                        span_bytes = 0
        if start < stop:
            spans.append(replace(file, start=start, stop=stop, bytes=span_bytes))
        return spans


@contextmanager
def _open_stored_batches(span: Span) -> Iterator[Iterator[Any]]:
    import pyarrow as pa

    with open_table(span, "Arrow") as table, ExitStack() as stack:
        file = stack.enter_context(pa.memory_map(table)) if isinstance(table, str) else table
        is_stream = file.read(len(FILE_MAGIC)) != FILE_MAGIC
        file.seek(0)
        if is_stream:
            yield pa.ipc.open_stream(file)
        else:
            reader = pa.ipc.open_file(file)
            yield map(reader.get_batch, range(reader.num_record_batches))


def _checked_slices(stored: Any, start: int, stop: int, batch_bytes: int) -> Iterator[Any]:
    """Rows `start` to `stop` of a stored batch, in slices that are safe to convert."""
    import pyarrow as pa

    fitting_rows = batch_bytes * len(stored) // max(1, stored.get_total_buffer_size())
    rows = min(max(fitting_rows, 1), _MAX_BATCH_ROWS)
    schema = pa.schema(map(_without_views, stored.schema))
    for first_row in range(start, stop, rows):
        batch = stored.slice(first_row, min(rows, stop - first_row))
        for column in batch.columns:
            _validate(column)
        yield batch if schema == batch.schema else batch.cast(schema)


def _without_views(field: Any) -> Any:
    """Polars writes strings as views, and a slice of views still holds the text of all rows."""
    import pyarrow as pa

    old = field.type
    if "_view" not in str(old):  # A type's name also names the types nested in it.
        return field
    if pa.types.is_struct(old):
        return field.with_type(pa.struct(map(_without_views, old)))
    if _is_list(old):
        return field.with_type(pa.large_list(_without_views(old.value_field)))
    if pa.types.is_dictionary(old):
        value_type = _without_views(field.with_type(old.value_type)).type
        return field.with_type(pa.dictionary(old.index_type, value_type))
    replacements = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return field.with_type(replacements.get(old, old))


def _validate(column: Any) -> None:
    """Arrow trusts its offsets, so damaged ones would crash the process."""
    import pyarrow as pa

    column.validate()
    # A slice of a list still holds the items of all rows, and checking those would be quadratic.
    if _is_list(column.type) and len(column):
        if hasattr(column, "offsets") and (np.diff(column.offsets.to_numpy()) < 0).any():
            raise OSError("its offsets are out of order")
        _validate(column.flatten())
    elif pa.types.is_struct(column.type):
        for index in range(column.type.num_fields):
            _validate(column.field(index))
    else:
        # Strings are checked as bytes, so that invalid UTF-8 spoils only the row that holds it.
        binary_type = {
            "string": pa.binary(),
            "large_string": pa.large_binary(),
            "string_view": pa.binary_view(),
        }.get(str(column.type))
        (column.view(binary_type) if binary_type else column).validate(full=True)
