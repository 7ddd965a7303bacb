"""Inputs that can be read only from start to end. Each is copied to a file first.

They are pipes, Python objects, and files whose web server cannot send a part of them.
"""

import base64
import datetime
import io
import json
import os
import shutil
import sys
from collections.abc import Iterable, Mapping, Sized
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import IO, Any

from packprep.errors import PackprepError, UsageError
from packprep.pipeline.inputs.source import Found
from packprep.pipeline.readers.limits import TOO_DEEP
from packprep.pipeline.runtime.work import INPUT, draft_folder, make_folder
from packprep.storage.checksum import describe_file
from packprep.storage.paths import Location, Url, move
from packprep.vision.files import as_shown

# Guesses that decide how many workers start
_UNKNOWN_BYTES = 512 << 20
_RECORD_BYTES = 2 << 10
_TABLE_ROWS = 1000


@dataclass(frozen=True)
class _Pipe:
    # None is standard input.
    path: Path | None


def as_inputs(given: Any) -> list[Any]:
    """The argument of `packprep.build` as a list, whether it is one input or several."""
    if _is_path(given) or _is_table(given) or has_splits(given) or isinstance(given, io.IOBase):
        return [given]
    _require_iterable(given)
    if isinstance(given, list | tuple):
        return [given] if given and _is_record(given[0]) else list(given)
    rest = iter(sorted(given, key=str) if isinstance(given, set | frozenset) else given)
    for first in rest:
        return [chain([first], rest)] if _is_record(first) else [first, *rest]
    return []


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_record(value: Any) -> bool:
    """A record is a dict, or a list of messages or of token ids. A list of records is an input."""
    if isinstance(value, Mapping):
        return not has_splits(value)
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        return "role" in value[0] or "from" in value[0]
    return isinstance(value, list | tuple) or getattr(value, "ndim", None) == 1


def _is_datasets(value: Any, *names: str) -> bool:
    # Whoever holds one of its objects has imported it.
    module = sys.modules.get("datasets")
    return module is not None and isinstance(value, tuple(getattr(module, n) for n in names))


def has_splits(value: Any) -> bool:
    return _is_datasets(value, "DatasetDict", "IterableDatasetDict")


def _is_table(value: Any) -> bool:
    if _is_datasets(value, "Dataset"):
        # A transform is applied only to rows that are asked for one by one.
        return bool(value.format["type"] != "custom")
    return hasattr(value, "__arrow_c_stream__") and getattr(value, "ndim", 2) == 2


def _require_iterable(value: Any) -> None:
    indexed = hasattr(value, "__getitem__") and isinstance(value, Sized)
    if isinstance(value, Mapping | bytes) or not (indexed or isinstance(value, Iterable)):
        raise UsageError(
            f"An input is a {type(value).__name__}. Give a path, a dataset or an iterable of dicts."
        )


def from_pipe(path: Path | None) -> Found:
    if path is None and (sys.stdin is None or sys.stdin.isatty()):
        raise UsageError("The input is -, but nothing is piped in. Pipe the data, or name a file.")
    return Found(path=str(path or "<stdin>"), bytes=_UNKNOWN_BYTES, stream=_Pipe(path))


def from_download(item: Found) -> Found:
    return replace(item, bytes=_UNKNOWN_BYTES, stream=Url(item.path))


def from_python(value: Any) -> Found:
    if isinstance(value, io.IOBase):
        if isinstance(value, io.TextIOBase):
            raise UsageError(
                "An input is a file in text mode. Open it with 'rb', or give its path."
            )
        return Found(path="<file>", bytes=_UNKNOWN_BYTES, stream=value)
    if not _is_table(value):
        _require_iterable(value)
    size = len(value) * _RECORD_BYTES if isinstance(value, Sized) else _UNKNOWN_BYTES
    if _is_table(value):
        size = value.data.nbytes if _is_datasets(value, "Dataset") else size
        return Found(path="<dataset>", bytes=size, format="arrow", stream=value)
    return Found(path="<records>", bytes=size, format="python", stream=value)


def capture(item: Found, work: Location) -> tuple[Found, str]:
    """The input as a working file, and its checksum. That names the file, so a build can resume."""
    with draft_folder(work) as draft:
        if isinstance(item.stream, Url):
            item.stream.download(draft / "copy")
        else:
            write = {"arrow": _write_table, "python": _write_records}.get(item.format, _copy)
            with (draft / "copy").open("wb") as file:
                write(item, file)
        info = describe_file(draft / "copy")
        target = make_folder(work / INPUT) / info.checksum.partition(":")[2]
        move(draft / "copy", target)
    return replace(item, location=str(target), stamps=((info.bytes, None),)), info.checksum


def _copy(item: Found, file: IO[bytes]) -> None:
    with ExitStack() as stack:
        source = item.stream
        if isinstance(source, _Pipe):
            source = (
                stack.enter_context(source.path.open("rb")) if source.path else sys.stdin.buffer
            )
        shutil.copyfileobj(source, file, 1 << 20)


def _write_table(item: Found, file: IO[bytes]) -> None:
    import pyarrow as pa

    try:
        if _is_datasets(item.stream, "Dataset"):
            # This follows `select`, `filter` and `shuffle`, which leave the stored table as it is.
            rows = item.stream.with_format("arrow")
            schema, tables = rows[:0].schema, rows.iter(_TABLE_ROWS)
        else:
            tables = pa.RecordBatchReader.from_stream(item.stream)
            schema = tables.schema
        with pa.ipc.new_stream(file, schema) as writer:
            for table in tables:
                writer.write(table)
    except pa.ArrowException as error:
        raise PackprepError(
            f"{item.path} is not a table that Arrow can hold ({error}). Give its rows as dicts."
        ) from error


def _write_records(item: Found, file: IO[bytes]) -> None:
    encode = json.JSONEncoder(default=_plain, skipkeys=True, separators=(",", ":")).encode
    for number, record in enumerate(item.stream, 1):
        try:
            file.write(encode(record).encode() + b"\n")
        except (ValueError, RecursionError) as error:
            cause = TOO_DEEP.cause if isinstance(error, RecursionError) else f"{error}. Mend it."
            raise PackprepError(f"{item.path}, record {number}: {cause}") from error


def _plain(value: Any) -> Any:
    """What JSON cannot hold is harmless in a field that is not used, and missing in one that is."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    if isinstance(value, bytes | bytearray) and 0 in value[:256]:  # No text, so perhaps an image
        return "data:;base64," + base64.b64encode(value).decode()
    if "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image):
        as_shown(value).save(file := io.BytesIO(), "PNG", compress_level=1)
        return _plain(file.getvalue())
    is_id = isinstance(value, os.PathLike | datetime.date) or type(value).__name__ == "UUID"
    return str(value) if is_id else None
