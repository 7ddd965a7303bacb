"""Structure inside a string: JSON, or the Python repr that `to_csv` writes."""

import ast
import json
import re
import warnings
from typing import Any

import msgspec

from packprep.errors import RecordError

# Python's parser needs hundreds of bytes for each character.
_LONGEST_PYTHON = 1 << 20
# NumPy prints an array without commas, and Python would join ['a' 'b'] into one string.
_VALUE_THEN_GAP = re.compile(
    r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\w.]++|[\]}])(\s++(?=['"\w\[{-]))?""", re.S
)
REPR = re.compile(r"\s*[\[(]?\{'")
_FAULTS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def decode(text: str, what: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        cause = f"{what} must be valid JSON, but {text[:60]!r} is not ({error})"
    try:
        return _literal(_python(_with_commas(text.strip()), "eval").body)
    except _FAULTS:
        saving = "it looks like the output of to_csv, so save the data with to_json or to_parquet"
        raise RecordError(
            f"{cause}; {saving if REPR.match(text) else 'correct the record'}"
        ) from None


def decoded_or_same(value: Any) -> Any:
    """The object or list that a string spells. Anything else stays as it is."""
    if isinstance(value, str) and value[:1] in "[{" and value.rstrip()[-1:] in "]}":
        try:
            return decode(value, "")
        except RecordError:
            pass
    return value


def python_calls(text: str) -> list[dict[str, Any]]:
    """'tide(port="Hull")' -> [{"name": "tide", "arguments": {"port": "Hull"}}], or else none."""
    calls = []
    try:
        for line in _python(text.strip(), "exec").body:
            for call in getattr(line.value, "elts", [line.value]):
                if call.args or not all(keyword.arg for keyword in call.keywords):
                    return []
                arguments = {keyword.arg: _literal(keyword.value) for keyword in call.keywords}
                calls.append({"name": ast.unparse(call.func), "arguments": arguments})
    except (*_FAULTS, AttributeError):
        return []
    return calls


def _with_commas(text: str) -> str:
    if len(text) > _LONGEST_PYTHON:
        raise ValueError
    return _VALUE_THEN_GAP.sub(lambda found: found[1] + ", " * bool(found[2]), text)


def _python(text: str, mode: str) -> Any:
    if len(text) > _LONGEST_PYTHON:
        raise ValueError
    with warnings.catch_warnings(action="ignore"):  # Of odd escapes
        return ast.parse(text, mode=mode)


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id))


def _literal(tree: ast.expr) -> Any:
    """Nothing is run. The way through JSON refuses sets, bytes and NumPy's `...`."""
    return msgspec.json.decode(json.dumps(ast.literal_eval(_JsonWords().visit(tree))))
