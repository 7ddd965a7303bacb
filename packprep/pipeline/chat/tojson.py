"""The `tojson` filter of transformers, which escapes neither HTML nor other scripts."""

import json
import marshal
from functools import lru_cache
from typing import Any

_LARGEST_KEPT = 1 << 13
_encode = json.JSONEncoder(ensure_ascii=False).encode


def tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    style = (ensure_ascii, indent, separators, sort_keys)
    if type(value) is dict and "function" in value:
        # Chats share their tools. marshal makes an exact key, several times as fast as JSON.
        try:
            key = marshal.dumps((value, style), 2)
        except ValueError:
            return _dump(value, style)
        if len(key) <= _LARGEST_KEPT:
            return _dump_again(key)
    return _dump(value, style)


@lru_cache(maxsize=1024)
def _dump_again(key: bytes) -> str:
    return _dump(*marshal.loads(key))


def _dump(value: Any, style: tuple[Any, ...]) -> str:
    ensure_ascii, indent, separators, sort_keys = style
    if not ensure_ascii and indent is None and separators is None and not sort_keys:
        return _encode(value)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
