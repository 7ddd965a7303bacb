"""Inputs that can be read only from start to end. Each is copied to a working file first.

They are pipes, Python objects, and files whose web server cannot send a part of them. A Python
table is copied as Arrow, and an iterable of records as JSON Lines. The rest of the build then sees
only files.
"""

import base64
import datetime
import io
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping, Sized
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from packprep.errors import PackprepError, UsageError
from packprep.images.files import as_shown
from packprep.pipeline.inputs.source import FileStamp, FoundInput
from packprep.pipeline.readers.json import TOO_DEEP
from packprep.pipeline.runtime.work import INPUT, draft_folder, make_folder
from packprep.storage.checksum import describe_file
from packprep.storage.paths import Location, Url, move

# These guesses at a stream's size decide how many workers start.
_GUESSED_STREAM_BYTES = 512 << 20
_GUESSED_RECORD_BYTES = 2 << 10
_COPY_BYTES = 1 << 20
_COPY_ROWS = 1000

_TOKENIZED_TYPES = frozenset({list, np.ndarray, int, str})
# This matches such a record's JSON without its numbers and commas, as in {"id":"a""ids":[]}.
_TOKENIZED_OUTLINE = re.compile(rb'\[\]|\{(?:"\w+":(?:\[(?:true|false)*+\]|"[\w ./:<>]*+")?)*+\}')


def as_inputs(value: Any) -> list[Any]:
    """The first argument of `packprep.build` as a list, whether it is one input or several."""
    if is_path(value) or _is_table(value) or is_dataset_dict(value) or isinstance(value, io.IOBase):
        return [value]
    _require_iterable(value)
    if isinstance(value, list | tuple):
        return [value] if value and _is_record(value[0]) else list(value)
    items = iter(sorted(value, key=str) if isinstance(value, set | frozenset) else value)
    try:
        first = next(items)
    except StopIteration:
        return []
    return [chain([first], items)] if _is_record(first) else [first, *items]


def is_path(value: Any) -> bool:
    """Whether an input is named, rather than being a Python object that holds the records."""
    return isinstance(value, str | os.PathLike)


def is_dataset_dict(value: Any) -> bool:
    """Whether it is an object of `datasets` that has splits."""
    return _is_instance(value, "datasets", "DatasetDict", "IterableDatasetDict")


def _is_instance(value: Any, module_name: str, *class_names: str) -> bool:
    """`isinstance` without a slow import. Whoever holds a module's object has imported it."""
    module = sys.modules.get(module_name)
    if module is None:
        return False
    return isinstance(value, tuple(getattr(module, name) for name in class_names))


def _is_record(value: Any) -> bool:
    """A record is a dict, or a list of messages or of token ids. A list of records is an input."""
    if isinstance(value, Mapping):
        return not is_dataset_dict(value)
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        return "role" in value[0] or "from" in value[0]
    return isinstance(value, list | tuple) or getattr(value, "ndim", None) == 1


def _is_table(value: Any) -> bool:
    if _is_instance(value, "datasets", "Dataset"):
        # A transform is applied only to rows that are asked for one by one.
        return bool(value.format["type"] != "custom")
    return hasattr(value, "__arrow_c_stream__") and getattr(value, "ndim", 2) == 2


def _require_iterable(value: Any) -> None:
    is_indexed = hasattr(value, "__getitem__") and isinstance(value, Sized)
    if isinstance(value, Mapping | bytes) or not (is_indexed or isinstance(value, Iterable)):
        raise UsageError(
            f"An input is a {type(value).__name__}. Give a path, a dataset or an iterable of dicts."
        )


def from_stdin() -> FoundInput:
    """The input that the user named `-`."""
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError("The input is -, but nothing is piped in. Pipe the data, or name a file.")
    return FoundInput(path="<stdin>", bytes=_GUESSED_STREAM_BYTES, stream=sys.stdin.buffer)


def from_pipe(path: Path) -> FoundInput:
    """The input for a named pipe, such as a shell makes for `<(zcat a.gz)`."""
    return FoundInput(path=str(path), bytes=_GUESSED_STREAM_BYTES, stream=path)


def from_download(item: FoundInput) -> FoundInput:
    """The input for a web address that can only be downloaded whole."""
    return replace(item, bytes=_GUESSED_STREAM_BYTES, stream=Url(item.path))


def from_python(value: Any) -> FoundInput:
    """The input for an open file, a table, or an iterable of records."""
    if isinstance(value, io.TextIOBase):
        raise UsageError("An input is a file in text mode. Open it with 'rb', or give its path.")
    if isinstance(value, io.IOBase):
        return FoundInput(path="<file>", bytes=_GUESSED_STREAM_BYTES, stream=value)
    if not _is_table(value):
        _require_iterable(value)
        return FoundInput(path="<records>", bytes=_guess_size(value), format="python", stream=value)
    size = value.data.nbytes if _is_instance(value, "datasets", "Dataset") else _guess_size(value)
    return FoundInput(path="<dataset>", bytes=size, format="arrow", stream=value)


def _guess_size(records: Any) -> int:
    if isinstance(records, Sized):
        return len(records) * _GUESSED_RECORD_BYTES
    return _GUESSED_STREAM_BYTES


# Copying


def copy_to_working_file(item: FoundInput, work: Location) -> tuple[FoundInput, str]:
    """The input as a file, and its checksum. That also names the file, so a build can resume."""
    with draft_folder(work) as draft:
        copy = draft / "copy"
        if isinstance(item.stream, Url):
            item.stream.download(copy)
        else:
            with copy.open("wb", _COPY_BYTES) as file:
                _write_stream(item, file)
        info = describe_file(copy)
        target = make_folder(work / INPUT) / info.checksum.partition(":")[2]
        move(copy, target)
    return replace(item, location=str(target), stamps=(FileStamp(info.bytes, None),)), info.checksum


def _write_stream(item: FoundInput, file: IO[bytes]) -> None:
    if item.format == "arrow":
        _write_table(item, file)
    elif item.format == "python":
        _write_records(item, file)
    elif isinstance(item.stream, Path):
        with item.stream.open("rb") as pipe:
            shutil.copyfileobj(pipe, file, _COPY_BYTES)
    else:
        shutil.copyfileobj(item.stream, file, _COPY_BYTES)


def _write_table(item: FoundInput, file: IO[bytes]) -> None:
    import pyarrow as pa

    try:
        if _is_instance(item.stream, "datasets", "Dataset"):
            # This follows `select`, `filter` and `shuffle`, which leave the stored table as it is.
            dataset = item.stream.with_format("arrow")
            schema = dataset[:0].schema
            batches = dataset.iter(_COPY_ROWS)
        else:
            batches = pa.RecordBatchReader.from_stream(item.stream)
            schema = batches.schema
        with pa.ipc.new_stream(file, schema) as writer:
            for batch in batches:
                writer.write(batch)
    except pa.ArrowException as error:
        raise PackprepError(
            f"{item.path} is not a table that Arrow can hold ({error}). Give its rows as dicts."
        ) from error


def _write_records(item: FoundInput, file: IO[bytes]) -> None:
    encode = json.JSONEncoder(default=_to_json_value, skipkeys=True, separators=(",", ":")).encode
    all_are_tokenized = True
    for number, record in enumerate(item.stream, 1):
        try:
            line = _encode_tokenized(record) if all_are_tokenized else None
            if line is None:
                all_are_tokenized = False
                line = encode(record).encode()
            file.write(line + b"\n")
        except (ValueError, RecursionError) as error:
            cause = TOO_DEEP.cause if isinstance(error, RecursionError) else f"{error}. Mend it."
            raise PackprepError(f"{item.path}, record {number}: {cause}") from error


def _encode_tokenized(record: Any) -> bytes | None:
    """The JSON of a record that has only whole numbers, flat lists of them and plain strings.

    msgspec writes numbers seven times as fast as Python does. It would write other values, such as
    NaN, in another way, which would change the input's checksum and where its chunks are cut.
    """
    values = record.values() if type(record) is dict else [record]
    if not _TOKENIZED_TYPES.issuperset(map(type, values)):
        return None
    try:
        line = msgspec.json.encode(record, enc_hook=_to_json_value)
    except (TypeError, ValueError, OverflowError, RecursionError):
        return None
    return line if _TOKENIZED_OUTLINE.fullmatch(line.translate(None, b"0123456789,-")) else None


def _to_json_value(value: Any) -> Any:
    """What cannot be converted becomes null, which is harmless in a field that is not used."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    # Several libraries have a UUID class that is not derived from Python's.
    if isinstance(value, os.PathLike | datetime.date) or type(value).__name__ == "UUID":
        return str(value)
    if _is_instance(value, "PIL.Image", "Image"):
        file = io.BytesIO()
        as_shown(value).save(file, "PNG", compress_level=1)
        value = file.getvalue()
    # Bytes with a zero are no text, so they may be a picture's file.
    if isinstance(value, bytes | bytearray) and 0 in value[:256]:
        return "data:;base64," + base64.b64encode(value).decode()
    return None
