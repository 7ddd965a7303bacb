"""Looks into a record: finds a column, takes an object's keys, and opens structure in a string.

A column is named by a path, whatever its letter case, and a plus sign joins columns:

    column_getter("meta.tags.0")({"Meta": '{"tags": ["fish"]}'})      ->  "fish"
    column_getter("title+text")({"title": "Cod", "text": "A fish"})   ->  "Cod\\n\\nA fish"

As the first line shows, a path goes on into a string that spells an object or a list. A CSV cell
has no other way to hold one.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from operator import itemgetter
from typing import Any

import msgspec

from packprep.errors import RecordError
from packprep.pipeline.options import fold

WHOLE_RECORD = ""
"""The column of a record that is no object, but a bare string or list."""

_TYPE_NAMES = {
    str: "a string",
    bool: "a boolean",
    int: "a number",
    float: "a number",
    list: "a list",
    dict: "an object",
    type(None): "missing or null",
}
_LABELS = dict.fromkeys(("true", "1", "1.0", "good", "desirable"), True)
_LABELS |= dict.fromkeys(("false", "0", "0.0", "-1", "bad", "undesirable"), False)
_SETTINGS = {"on", "off", "true", "false", "yes", "no", "none", "auto", "required"}
_SETTINGS |= {"low", "medium", "high"}


# Columns and paths


@lru_cache(maxsize=256)
def column_getter(column: str) -> Callable[[Any], Any]:
    """A function from a record to its value in `column`, or to None where it has none."""
    if column == WHOLE_RECORD:
        return lambda record: record
    path = fold(column)

    def get(record: Any) -> Any:
        if isinstance(record, dict):
            if column in record:
                return record[column]
            if not may_hold(tuple(record), path):
                return None
        return None if isinstance(record, str) else _follow_path(record, path)

    def get_joined(record: Any) -> Any:
        value = get(record)
        if value is not None:
            return value
        values = (column_getter(name)(record) for name in split_joined(column))
        return "\n\n".join(as_text(value) for value in values if not is_empty(value)) or None

    return get_joined if "+" in column else get


def column_values(records: list[Any], column: str) -> list[Any]:
    """Each record's value in `column`. It is quickest if all have that very key."""
    if column != WHOLE_RECORD and "+" not in column:
        with suppress(KeyError, TypeError):
            return list(map(itemgetter(column), records))
    return list(map(column_getter(column), records))


def _follow_path(value: Any, path: str) -> Any:
    value = decoded_or_same(value)
    if isinstance(value, list):
        index, _, rest = path.partition(".")
        if not index.isdecimal() or int(index) >= len(value):
            return None
        return _follow_path(value[int(index)], rest) if rest else value[int(index)]
    if not isinstance(value, dict):
        return None
    # A key may itself hold dots, so the path cannot simply be split.
    for key, item in value.items():
        name = fold(key)
        if name == path and item is not None:
            return item
        if path.startswith(name + "."):
            found = _follow_path(item, path[len(name) + 1 :])
            if found is not None:
                return found
    return None


@lru_cache(maxsize=256)
def may_hold(keys: tuple[Any, ...], path: str) -> bool:
    """Whether a record with these keys could have a value at the folded `path`.

    It is cached because optional columns are looked for in every record, and are mostly absent.
    """
    return any(paths_under([path], key) for key in keys)


def split_joined(column: str) -> list[str]:
    """The columns that a name such as `title+text` joins."""
    return [name for name in column.split("+") if name]


def possible_columns(column: str) -> list[str]:
    """All that a name may refer to: a column may really be called `title+text`."""
    return [column, *split_joined(column)] if "+" in column else [column]


def paths_under(paths: Sequence[str], key: object) -> list[str]:
    """What is left of the folded paths that start with `key`. An empty one is the key itself.

    (["a.b", "a", "c"], "A") -> ["b", ""]
    """
    start = fold(key) + "."
    return [path[len(start) :] for path in paths if f"{path}.".startswith(start)]


def values_beside(value: Any, paths: Sequence[str], name: str) -> Iterator[tuple[str, Any]]:
    """All that the value called `name` holds apart from these paths, each with its name."""
    if "" in paths or is_empty(value):
        return
    if paths:
        value = decoded_or_same(value)
    if paths and isinstance(value, list):
        for index, item in enumerate(value):
            yield from values_beside(item, paths_under(paths, index), name)
    elif paths and isinstance(value, dict):
        for key, item in value.items():
            yield from values_beside(item, paths_under(paths, key), f"{name}.{key}")
    else:
        yield name, value


def without_paths(value: Any, paths: Sequence[str]) -> Any:
    """A copy of the value that lacks these paths. In a list, they apply to every item."""
    if not paths:
        return value
    value = decoded_or_same(value)
    if isinstance(value, list):
        return [without_paths(item, paths) for item in value]
    if not isinstance(value, dict):
        return value
    copy = {}
    for key, item in value.items():
        inner_paths = paths_under(paths, key)
        if "" not in inner_paths:
            copy[key] = without_paths(item, inner_paths)
    return copy


# Values


def is_empty(value: Any) -> bool:
    """Whether a value says nothing. That includes NaN, which is a table's empty cell."""
    if isinstance(value, (str, list, dict)):
        return not value
    return value is None or (type(value) is float and value != value)


def is_setting(value: Any) -> bool:
    """Whether a value is a word that sets an option, as in {"reasoning": "on"}."""
    return str(value).strip().lower() in _SETTINGS


def as_label(value: Any) -> bool | None:
    """Whether a label calls its record desirable, or None if the value is no such label."""
    return _LABELS.get(str(value).strip().lower())


def is_list(value: Any) -> bool:
    """Whether a value is a list or an array, or spells a list."""
    return isinstance(decoded_or_same(value), list) or getattr(value, "ndim", 0) > 0


def as_list(value: Any) -> list[Any]:
    """The list that a value is or spells, or else a list of that one value."""
    value = value.tolist() if hasattr(value, "tolist") else decoded_or_same(value)
    return value if isinstance(value, list) else [value]


def as_text(value: Any) -> str:
    """A value as text. ["Cow", "Cod"] and {"A": "Cow", "B": "Cod"} give a line for each entry."""
    if isinstance(value, list):
        return "\n".join(as_text(item) for item in value if not is_empty(item))
    if isinstance(value, dict):
        filled = (key for key in value if not is_empty(value[key]))
        return "\n".join(f"{key}: {as_text(value[key])}" for key in filled)
    return str(value)


def strings_in(value: Any) -> Iterator[str]:
    """Every string within a value, apart from the keys of its objects."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def describe_type(value: Any) -> str:
    """A value's type in the words of JSON, for an error message."""
    return _TYPE_NAMES.get(type(value), f"of type {type(value).__name__}")


# The keys of an object


@lru_cache(maxsize=4096)
def fold_key(key: object) -> str:
    """The form in which the keys and the speakers of messages are compared."""
    return str(key).strip().lower().replace("_", "").replace(" ", "")


class UnreadKeys(dict[str, Any]):
    """The values of an object that have not been read yet, by their folded keys.

    Reading a value takes it out, so what is left at the end is known to be unread. Null values
    are left out from the start, because a table gives every object the keys of all the others.
    """

    __slots__ = ("_spellings", "path")

    def __init__(self, raw: dict[Any, Any], path: str) -> None:
        """`path` is where the object lies in its record, such as `messages.content`."""
        self.path = path
        self._spellings: dict[str, Any] = {}
        self.add(raw)

    def add(self, raw: dict[Any, Any]) -> None:
        """Adds the keys of an object that was nested in this one."""
        for key, value in raw.items():
            if value is not None:
                name = fold_key(key)
                while name in self:  # `Text` must not hide a `text` beside it.
                    name += "_"
                self[name] = value
                self._spellings[name] = key

    def take(self, names: Iterable[str]) -> Any:
        """Takes the first of these keys that is not empty, and any that are empty or repeat it."""
        found = None
        for name in names:
            if name in self:
                value = self[name]
                if found is None or is_empty(found):
                    found = value
                if found is value or is_empty(value) or found == value:
                    del self[name]
        return found

    def path_of(self, name: str) -> str:
        """The path of a key as the record spells it, for telling the user."""
        return f"{self.path}.{self._spellings[name]}"

    def as_spelled(self) -> dict[Any, Any]:
        """What is left, by its keys as the record spells them."""
        return {self._spellings[name]: value for name, value in self.items()}

    def leftovers(self) -> list[tuple[str, Any]]:
        """The path and the value of all that is left and not empty."""
        return [(self.path_of(name), value) for name, value in self.items() if not is_empty(value)]


# Structure in a string: JSON, or the Python that pandas' `to_csv` writes

PYTHON_OBJECT_START = re.compile(r"\s*[\[(]?\{'")
# Python's parser needs hundreds of bytes for each character, so longer text is not given to it.
_LONGEST_PYTHON = 1 << 20
# The first group is a value. The second is the space after it, if another value follows at once.
_VALUE_THEN_GAP = re.compile(
    r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\w.]++|[\]}])(\s++(?=['"\w\[{-]))?""", re.S
)
_NOT_A_LITERAL = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def decode_structure(text: str, subject: str) -> Any:
    """The value that a string spells. If it spells none, the error calls it `subject`."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        cause = f"{subject} must be valid JSON, but {text[:60]!r} is not ({error})"
    try:
        return _evaluate_literal(_parse_python(_with_commas(text.strip()), "eval").body)
    except _NOT_A_LITERAL:
        fix = "correct the record"
        if PYTHON_OBJECT_START.match(text):
            fix = "it looks like the output of to_csv, so save the data with to_json or to_parquet"
        raise RecordError(f"{cause}; {fix}") from None


def decoded_or_same(value: Any) -> Any:
    """The object or the list that a string spells. Any other value is returned as it is."""
    if isinstance(value, str) and value.startswith(("[", "{")) and value.rstrip()[-1] in "]}":
        try:
            return decode_structure(value, "")
        except RecordError:
            pass
    return value


def decode_python_calls(text: str) -> list[dict[str, Any]]:
    """The calls in some lines of Python, or none if the text holds anything else.

    'tide(port="Hull")' -> [{"name": "tide", "arguments": {"port": "Hull"}}]
    """
    calls = []
    try:
        for line in _parse_python(text.strip(), "exec").body:
            # A line is one call, or a list of calls.
            for call in getattr(line.value, "elts", [line.value]):
                if call.args or not all(keyword.arg for keyword in call.keywords):
                    return []
                arguments = {word.arg: _evaluate_literal(word.value) for word in call.keywords}
                calls.append({"name": ast.unparse(call.func), "arguments": arguments})
    except (*_NOT_A_LITERAL, AttributeError):
        return []
    return calls


def _with_commas(text: str) -> str:
    """NumPy prints an array without commas, and Python would read ['a' 'b'] as one string."""
    if len(text) > _LONGEST_PYTHON:
        raise ValueError
    return _VALUE_THEN_GAP.sub(lambda match: f"{match[1]}, " if match[2] else match[1], text)


def _parse_python(text: str, mode: str) -> Any:
    if len(text) > _LONGEST_PYTHON:
        raise ValueError
    with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes.
        return ast.parse(text, mode=mode)


class _JsonConstants(ast.NodeTransformer):
    """Lets true, false and null stand in a Python literal."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id))


def _evaluate_literal(tree: ast.expr) -> Any:
    """No code is run. The trip through JSON refuses sets, bytes and NumPy's `...`."""
    return msgspec.json.decode(json.dumps(ast.literal_eval(_JsonConstants().visit(tree))))
