"""Arrow batches to records, for Parquet and Arrow files."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import msgspec

from packprep.pipeline.options import fold
from packprep.pipeline.readers import limits
from packprep.pipeline.readers.base import BATCH_BYTES, Records, Span, Unreadable
from packprep.pipeline.readers.streams import Stream, open_file
from packprep.storage.paths import is_url

Steps = Callable[[Span, Sequence[str] | None, int], Iterator[Any]]


@contextmanager
def open_table(span: Span, what: str) -> Iterator[Any]:
    """A path or a seekable file. Whatever Arrow then raises becomes a message."""
    import pyarrow as pa

    try:
        if span.form.compression:
            with tempfile.TemporaryFile() as copy:
                copy.writelines(Stream(span).raw(BATCH_BYTES))
                copy.seek(0)
                yield copy
        elif is_url(span.path):
            with open_file(span.path) as file:
                yield file
        else:
            yield span.path
    except (pa.ArrowException, OSError, UnicodeDecodeError, MemoryError) as error:
        if getattr(error, "errno", None):
            raise
        why = str(error).strip().partition("\n")[0][:200]
        raise span.error(f"not a whole {what} file ({why}). Download or copy it again.") from error


def wanted_names(names: Sequence[str], columns: Sequence[str] | None) -> list[str]:
    if columns is None:
        return list(names)
    paths = [fold(column) + "." for column in columns]
    return [name for name in names if any(path.startswith(fold(name) + ".") for path in paths)]


def read_table(
    steps: Steps, span: Span, columns: Sequence[str] | None, batch_bytes: int
) -> Iterator[Records]:
    values: list[Any] = []
    count = size = reported = 0

    def batch() -> Records:
        lines = range(count - len(values) + 1, count + 1)
        done = min(size, span.bytes)
        return Records(values=values, lines=lines, lines_read=count, bytes_read=done)

    for step in steps(span, columns, batch_bytes):
        values += _rows(step, columns is None, span.spare)
        # Even an empty row costs a Python object.
        count, size = count + len(step), size + max(step.nbytes, 16 * len(step))
        if size - reported >= batch_bytes:
            yield batch()
            values, reported = [], size
    if values:
        yield batch()


def _rows(step: Any, surveying: bool, spare: Sequence[str]) -> list[Any]:
    if step.nbytes > limits.RECORD_BYTES:
        rows = (step.slice(index, 1) for index in range(len(step)))
        if len(step) == 1:
            return [limits.TOO_LARGE]
        return [value for row in rows for value in _rows(row, surveying, spare)]
    names, rows_of_cells = step.schema.names, [()] * len(step)
    convert = _cells if surveying else _arrays_or_cells
    columns = (
        _glance(column) if name in spare else convert(column)
        for name, column in zip(names, step.columns, strict=True)
    )
    try:
        if names:
            rows_of_cells = list(zip(*columns, strict=True))
    except (ValueError, OverflowError, LookupError):
        return [
            _row(step.slice(index, 1), names if surveying else spare) for index in range(len(step))
        ]
    return [dict(zip(names, cells, strict=True)) for cells in rows_of_cells]


def _row(row: Any, spare: Sequence[str]) -> Any:
    record = {}
    for name, column in zip(row.schema.names, row.columns, strict=True):
        try:
            record[name] = _cells(column)[0]
        except (ValueError, OverflowError, LookupError) as error:
            if name not in spare:
                why = (
                    "is not valid UTF-8" if isinstance(error, UnicodeError) else f"is bad: {error}"
                )
                return Unreadable(f"the value in column {name!r} {why}. Mend the row.")
            record[name] = "\N{REPLACEMENT CHARACTER}" if isinstance(error, UnicodeError) else None
    return record


def _glance(column: Any) -> list[Any]:
    """Only text, marks and boundaries are looked at. Embeddings need only be counted."""
    kind = str(column.type)
    if column.null_count or "string" in kind or "int" in kind or not column.type.num_fields:
        return _arrays_or_cells(column)
    return [b""] * len(column)


def _arrays_or_cells(column: Any) -> list[Any]:
    """Token ids and masks stay arrays."""
    import pyarrow as pa

    kind = column.type
    if is_list(kind) and not column.null_count:
        flat = column.flatten()
        if not flat.null_count and (pa.types.is_integer(flat.type) or flat.type == pa.bool_()):
            numbers = flat.to_numpy(zero_copy_only=False)
            if pa.types.is_fixed_size_list(kind):
                return list(numbers.reshape(len(column), kind.list_size))
            offsets = column.offsets.to_numpy()
            return [numbers[a:b] for a, b in pairwise((offsets - offsets[0]).tolist())]
    return _cells(column)


def is_list(kind: Any) -> bool:
    from pyarrow import types

    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _cells(column: Any) -> list[Any]:
    cells: list[Any] = column.to_pylist()
    if "arrow.json" in (name := str(column.type)) or "map<" in name:
        return [_restore(cell, column.type) for cell in cells]
    return cells


def _restore(value: Any, kind: Any) -> Any:
    """`datasets` stores objects whose keys vary as JSON text, and Arrow gives maps as pairs."""
    from pyarrow import types

    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return msgspec.json.decode(value)
    if types.is_map(kind):
        return {str(key): _restore(item, kind.item_type) for key, item in value}
    if types.is_struct(kind):
        return {field.name: _restore(value[field.name], field.type) for field in kind}
    return [_restore(item, kind.value_type) for item in value] if is_list(kind) else value
