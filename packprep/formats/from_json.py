"""Parsed JSON to dataclasses. msgspec does this, but loading a dataset must work without it."""

from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints


@cache
def converter(kind: Any) -> Callable[[Any], Any]:
    """Entries may be added within a format version, so unknown ones are passed over."""
    if is_dataclass(kind) and isinstance(kind, type):
        types = get_type_hints(kind)
        own = [
            (f.name, converter(types[f.name]), f.default is f.default_factory is MISSING)
            for f in fields(kind)
        ]
        return lambda data: kind(**{n: to(data[n]) for n, to, needed in own if needed or n in data})
    origin, inner = get_origin(kind), [converter(argument) for argument in get_args(kind)]
    if origin in (list, tuple):
        return lambda items: origin(map(inner[0], items))
    if origin is dict:
        return lambda entries: {key: inner[1](value) for key, value in dict(entries).items()}
    if origin is UnionType:  # X | None
        return lambda value: None if value is None else inner[0](value)
    return lambda value: value
