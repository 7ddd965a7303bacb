"""Finds a column in a record, whatever its letter case or nesting."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from packprep.pipeline.options import fold

WHOLE_RECORD = ""
"""The column name of a record that is not an object: a bare string or list of messages."""


@lru_cache(maxsize=256)
def getter(column: str) -> Callable[[Any], Any]:
    """A function from a record to its value in `column`, or to None where it has none."""
    if column == WHOLE_RECORD:
        return lambda record: record
    folded = fold(column)

    def get(record: Any) -> Any:
        if isinstance(record, dict):
            if column in record:
                return record[column]
            if not might_hold(tuple(record), folded):
                return None
        return _search(record, folded)

    return get


@lru_cache(maxsize=256)
def might_hold(keys: tuple[Any, ...], name: str) -> bool:
    """Cached, because optional columns are looked for in every record and are mostly absent."""
    return any(f"{name}.".startswith(f"{fold(key)}.") for key in keys)


def _search(value: Any, name: str) -> Any:
    if isinstance(value, list):
        index, _, rest = name.partition(".")
        if not index.isdecimal() or int(index) >= len(value):
            return None
        return _search(value[int(index)], rest) if rest else value[int(index)]
    if not isinstance(value, dict):
        return None
    # A key may itself hold dots, so compare prefixes rather than split the name.
    for key, item in value.items():
        head = fold(key)
        if head == name and item is not None:
            return item
        if name.startswith(head + "."):
            found = _search(item, name[len(head) + 1 :])
            if found is not None:
                return found
    return None


def describe(value: Any) -> str:
    """A value's type in the words of JSON, for messages."""
    names = {str: "a string", bool: "a boolean", list: "a list", dict: "an object"}
    names |= {int: "a number", float: "a number", type(None): "missing or null"}
    return names.get(type(value), f"of type {type(value).__name__}")
