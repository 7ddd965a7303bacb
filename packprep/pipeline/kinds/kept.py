"""Reads the values of kept columns. Anything but a finite number or a boolean is a bad record."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import compress
from typing import Any

import msgspec
import numpy as np

from packprep.errors import RecordError
from packprep.pipeline.readers.base import Unreadable
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.shapes.fields import describe, each_of, getter
from packprep.pipeline.shapes.structured import decoded_or_same

_LARGEST = {bool: 1, int: 2**53, float: float(np.finfo(np.float32).max)}


def read_per_record(records: list[Any], shape: Shape) -> tuple[list[Any], dict[str, list[Any]]]:
    """The records, with those that lack a number made unreadable, and each column's numbers."""
    names = [column.name for column in shape.kept if column.per == "segment"]
    records, numbers = list(records), {name: [0] * len(records) for name in names}
    for name in names:
        for index, record in enumerate(records):
            try:
                if not isinstance(record, Unreadable):
                    value = _value(record, name, shape)
                    numbers[name][index] = for_each_sequence(value, name, record, shape, _number)
            except RecordError as error:
                records[index] = Unreadable(str(error))
    return records, numbers


def for_each_sequence(
    value: Any, name: str, record: Any, shape: Shape, read: Callable[[Any, str], Any]
) -> Any:
    """What `read` makes of the value. For a group, a list with an entry for each completion."""
    if not shape.grouped:
        return read(value, name)
    count, listed = len(each_of(getter(shape.columns["completions"])(record))), each_of(value)
    if listed == [value]:
        return [read(value, name)] * count
    if len(listed) != count:
        raise RecordError(
            f"field {name!r} has {len(listed):,} entries for {count:,} completions. "
            "Give one for each, or a single number."
        )
    return [read(own, name) for own in listed]


def read_per_token(record: Any, name: str, shape: Shape, real: np.ndarray) -> np.ndarray:
    """The numbers of the tokens that are `real`. Those under padding may be anything."""
    listed = _value(record, name, shape)
    if not isinstance(listed, list | np.ndarray):
        raise RecordError(
            f"field {name!r} is {describe(listed)}. Give a list, with a number for each token."
        )
    if len(listed) != len(real):
        raise RecordError(
            f"field {name!r} has {len(listed):,} entries for {len(real):,} tokens. "
            "Give one for each token."
        )
    values = listed.tolist() if isinstance(listed, np.ndarray) else listed
    values = values if real.all() else list(compress(values, real.tolist()))
    # Nearly always all are well, which is quicker to see than to read them one by one.
    types = set(map(type, values))
    if types <= _LARGEST.keys():
        numbers = np.array(values)
        if (abs(numbers) < _LARGEST[int]).all() and numbers.dtype != object:
            return narrowest(numbers)
    return narrowest([_number(value, name, "holds a value that ") for value in values])


def narrowest(numbers: Sequence[Any] | np.ndarray) -> np.ndarray:
    """[True] -> bool, [True, 2] -> int64, [2, 0.5] -> float32"""
    array = np.asarray(numbers) if len(numbers) else np.zeros(0, bool)
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def _value(record: Any, name: str, shape: Shape) -> Any:
    value = getter(name)(record)
    return _parse_cell(value) if shape.kept_as_text and isinstance(value, str) else value


def _parse_cell(text: str) -> Any:
    """As a spreadsheet or pandas writes it: 3, +.5, TRUE or [0.1, 0.2]."""
    for parse in (msgspec.json.decode, int, float) if "_" not in text else ():
        with suppress(ValueError, RecursionError):
            return parse(text.lower()) if text.strip() else None
    return decoded_or_same(text.strip())


def _number(value: Any, name: str, subject: str = "") -> Any:
    value = float(value) if isinstance(value, Decimal | np.floating) else value
    if type(value) in _LARGEST and abs(value) <= _LARGEST[type(value)]:
        return value
    if type(value) in _LARGEST:
        fault = "is NaN" if value != value else "is too large to store"
        fault = "is infinite" if abs(value) == math.inf else fault
        fix = "Give a finite float32, or a whole number of at most 2**53"
    elif isinstance(value, list | np.ndarray) and not subject:
        fault, fix = "is a list", "Give one number. Only groups and tokenized records take a list"
    else:
        fault, fix = f"is {describe(value)}", "Give a number or a boolean"
    raise RecordError(f"field {name!r} {subject}{fault}. {fix}.")
