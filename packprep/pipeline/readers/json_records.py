"""One JSON record to a value, within the limits."""

import gc
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from packprep.pipeline.readers import limits
from packprep.pipeline.readers.base import Unreadable
from packprep.pipeline.readers.decoding import decode

_parse_fast = msgspec.json.Decoder().decode
_QUOTE, _COMMA, _OPEN, _CLOSE = 1, 2, 3, 4
_MARKS = {b'"': _QUOTE, b",": _COMMA, b"[": _OPEN, b"{": _OPEN, b"]": _CLOSE, b"}": _CLOSE}
_CLASSES = bytes(_MARKS.get(bytes([byte]), 0) for byte in range(256))
_STEPS = np.array([0, 0, 0, 1, -1])
_SLICE = 1 << 18


@dataclass(frozen=True)
class Malformed(Unreadable):
    """Not JSON at all, so it is unsure where the record ends."""

    # Within the record, from 0
    line: int = 0


def parse_all(records: list[bytes]) -> list[Any]:
    values = None
    if max(map(len, records), default=0) <= limits.JSON_VALUES:
        with suppress(ValueError, RecursionError):
            values = containers = list(map(_parse_fast, records))
    if values is None:
        values = list(map(parse_json, records))
        containers = [value for value in values if isinstance(value, list | dict)]
    if _too_deep(containers):
        return [
            limits.TOO_DEEP if isinstance(value, list | dict) and _too_deep([value]) else value
            for value in values
        ]
    return values


def parse_json(record: bytes) -> Any:
    if len(record) > limits.JSON_VALUES and (fault := _too_costly(record)):
        return fault
    try:
        return _parse_fast(record)
    except (ValueError, RecursionError):
        pass
    if isinstance(text := decode(record.rstrip()), Unreadable):
        return text
    # Python's parser takes NaN and Infinity, which Python's writer emits, and explains faults best.
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        message = f"not valid JSON ({cause} at column {error.colno}). Mend the record."
        return Malformed(message, error.lineno - 1)
    except UnicodeEncodeError as error:
        half = ord(error.object[error.start])
        return Unreadable(f"\\u{half:04x} is half of a surrogate pair, not a character. Remove it.")
    except RecursionError:
        return limits.TOO_DEEP
    except ValueError:
        return Unreadable("a number has thousands of digits. Make it a string.")
    return value


def _too_deep(level: list[Any]) -> bool:
    # This steps down a level of the whole batch in one call, far quicker than a walk in Python.
    for _ in range(limits.JSON_DEPTH):
        if not (level := gc.get_referents(*level)):
            return False
    return any(isinstance(value, list | dict) for value in level)


def _too_costly(record: bytes) -> Unreadable | None:
    if len(record) > limits.RECORD_BYTES:
        return limits.TOO_LARGE
    count = 0
    for _, steps, depths in structure(record):
        count += int(np.count_nonzero(steps >= 0))
        if count > limits.JSON_VALUES:
            return limits.TOO_MANY
        if depths.max(initial=0) > limits.JSON_DEPTH:
            return limits.TOO_DEEP
    return None


def structure(data: bytes | bytearray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The brackets and commas outside strings, a slice at a time.

    For each: its place, its step (1 opens, -1 closes, 0 is a comma) and the depth after it.
    """
    start = depth = quotes = 0
    while start < len(data):
        text = data[start : start + _SLICE]
        if b"\\" in text:
            text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        classes = np.frombuffer(text.translate(_CLASSES), np.uint8)
        places = np.flatnonzero(classes > 0)
        marks = classes[places]
        is_quote = marks == _QUOTE
        outside = ((quotes + np.cumsum(is_quote)) & 1 == 0) & ~is_quote
        steps = _STEPS[marks[outside]]
        yield start + places[outside], steps, depth + np.cumsum(steps)
        quotes += int(np.count_nonzero(is_quote))
        depth += int(steps.sum())
        # A last backslash escapes the first byte of the next slice.
        start += len(text) + text.endswith(b"\\")
