"""Finds a column in a record, whatever its letter case or nesting."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from packprep.pipeline.options import fold
from packprep.pipeline.shapes.structured import decoded_or_same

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
        return None if isinstance(record, str) else _search(record, folded)

    def join(record: Any) -> Any:
        if (whole := get(record)) is not None:
            return whole
        found = [getter(part)(record) for part in parts_of(column)[1:]]
        return "\n\n".join(as_text(value) for value in found if not is_empty(value)) or None

    return join if "+" in column else get


def parts_of(column: str) -> list[str]:
    """`title+text` joins two columns, unless one has that very name."""
    return [column, *filter(None, column.split("+"))] if "+" in column else [column]


def is_empty(value: Any) -> bool:
    if isinstance(value, str | list | dict):
        return not value
    # Tables write an empty cell as NaN.
    return value is None or (type(value) is float and value != value)


def each_of(value: Any) -> list[Any]:
    """'[1, 2]' -> [1, 2], and 1 -> [1]"""
    value = value.tolist() if hasattr(value, "tolist") else decoded_or_same(value)
    return value if isinstance(value, list) else [value]


def as_text(value: Any) -> str:
    """["Cow", "Cod"] and {"A": "Cow", "B": "Cod"} give a line for each entry."""
    if isinstance(value, list):
        return "\n".join(as_text(item) for item in value if not is_empty(item))
    if isinstance(value, dict):
        return "\n".join(f"{key}: {as_text(v)}" for key, v in value.items() if not is_empty(v))
    return str(value)


@lru_cache(maxsize=256)
def might_hold(keys: tuple[Any, ...], name: str) -> bool:
    """Cached, because optional columns are looked for in every record and are mostly absent."""
    return any(f"{name}.".startswith(f"{fold(key)}.") for key in keys)


def _search(value: Any, name: str) -> Any:
    value = decoded_or_same(value)  # As in a CSV cell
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


def below(paths: Sequence[str], key: object) -> list[str]:
    """(["a.b", "a", "c"], "A") -> ["b", ""]"""
    head = fold(key) + "."
    return [path[len(head) :] for path in paths if f"{path}.".startswith(head)]


def rest_of(value: Any, used: Sequence[str], name: str) -> Iterator[tuple[str, Any]]:
    """The name and value of all in `value` that lies beside the `used` paths."""
    if "" in used or is_empty(value):
        return
    value = decoded_or_same(value) if used else value
    if not (used and isinstance(value, dict | list)):
        yield name, value
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from rest_of(item, below(used, index), name)
    else:
        for key, item in value.items():
            yield from rest_of(item, below(used, key), f"{name}.{key}")


def without(value: Any, paths: Sequence[str]) -> Any:
    """A copy that lacks the `paths`. In a list they apply to every item."""
    if not paths or not isinstance(value := decoded_or_same(value), dict | list):
        return value
    if isinstance(value, list):
        return [without(item, paths) for item in value]
    inner = ((key, item, below(paths, key)) for key, item in value.items())
    return {key: without(item, own) for key, item, own in inner if "" not in own}


def describe(value: Any) -> str:
    """A value's type in the words of JSON, for messages."""
    names = {str: "a string", bool: "a boolean", list: "a list", dict: "an object"}
    names |= {int: "a number", float: "a number", type(None): "missing or null"}
    return names.get(type(value), f"of type {type(value).__name__}")
