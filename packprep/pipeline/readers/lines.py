"""Files with one record a line: JSON Lines and plain text."""

import io
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from packprep.pipeline.readers.base import Reader, Records, Span, Unreadable
from packprep.pipeline.readers.streams import BOM, is_compressed, open_stream

_decode = msgspec.json.Decoder().decode


def split_lines(path: str, chunk_bytes: int) -> Iterator[tuple[int, int, int]]:
    size = Path(path).stat().st_size
    if is_compressed(path):
        yield 0, size, size
        return
    with Path(path).open("rb") as file:
        start = 0
        while start < size:
            file.seek(min(start + chunk_bytes, size) - 1)
            while (rest := file.readline(1 << 20)) and not rest.endswith(b"\n"):
                pass
            stop = file.tell()
            yield start, stop, stop - start
            start = stop


def read_lines(
    parse: Callable[[bytes], Any], span: Span, columns: Sequence[str] | None, batch_bytes: int
) -> Iterator[Records]:
    with open_stream(span.path) as (stream, file):
        file.seek(span.start)
        count = 0
        while True:
            left = span.stop - file.tell() if stream is file else batch_bytes
            block = stream.read(min(left, batch_bytes))
            if not block:
                return
            if not block.endswith(b"\n"):
                block += stream.readline()
            if span.start == count == 0:
                block = block.removeprefix(BOM)
            raw = io.BytesIO(block).readlines()
            filled = [i for i, line in enumerate(raw) if not line.isspace()]
            yield Records(
                values=[parse(raw[i]) for i in filled],
                lines=[count + i + 1 for i in filled],
                lines_read=count + len(raw),
                bytes_read=file.tell() - span.start,
            )
            count += len(raw)


def parse_json(line: bytes) -> Any:
    try:
        return _decode(line)
    except (ValueError, RecursionError):
        pass
    # Python's parser takes NaN and Infinity, which Python's writer emits, and explains faults best.
    try:
        value = json.loads(line.removeprefix(BOM).rstrip().decode())
        json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        return Unreadable(explain(error))
    return value


def parse_text(line: bytes) -> Any:
    try:
        return {"text": line.removesuffix(b"\n").removesuffix(b"\r").decode()}
    except UnicodeDecodeError as error:
        return Unreadable(explain(error))


def explain(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        return f"not valid JSON ({cause} at column {error.colno}). Mend the record."
    if isinstance(error, UnicodeDecodeError):
        byte = error.object[error.start]
        return f"byte 0x{byte:02x} is not valid UTF-8. Save the file as UTF-8."
    if isinstance(error, UnicodeEncodeError):
        half = ord(error.object[error.start])
        return f"\\u{half:04x} is half of a surrogate pair, not a character. Remove it."
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply. Flatten the record."
    return f"not usable JSON ({error}). Mend the record."


JSON_LINES = Reader(split=split_lines, read=partial(read_lines, parse_json))
TEXT_LINES = Reader(split=split_lines, read=partial(read_lines, parse_text))
