"""A sandbox in which templates can run on text with blanks.

Operators reach the text's own methods. Filters and tests may also ask for a value's type, and
would be misled, so only those listed here are ever given a blank.
"""

import datetime
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from typing import Any

from jinja2 import Environment, Undefined, pass_eval_context
from jinja2.nodes import EvalContext
from jinja2.runtime import Context

from packprep.pipeline.chat.blanks import (
    Assumptions,
    Blanked,
    BlankedLength,
    BlankValue,
    Opaque,
    Peek,
    example_of,
    outline_of,
    written,
)
from packprep.pipeline.chat.sandbox import Render, Sandbox
from packprep.pipeline.chat.tojson import tojson

_METHODS = ("strip", "lstrip", "rstrip", "split", "replace", "startswith", "endswith")
_TYPE_TESTS = {"defined", "undefined", "none", "string", "mapping", "iterable", "sequence"}
_TYPE_TESTS |= {"number", "integer", "float", "boolean", "true", "false"}
# These pass their items on, or apply operators, other filters and other tests to them.
_BLIND_TESTS = {"==", "!=", "eq", "ne", "equalto", "in"}
_BLIND_FILTERS = {"default", "d", "list", "first", "last", "reverse", "items", "length", "count"}
_BLIND_FILTERS |= {"select", "reject", "selectattr", "rejectattr", "map", "dictsort"}
_TEXT_FILTERS: dict[str, Callable[..., Any]] = {
    "trim": Blanked.strip,
    "safe": lambda text: _Safe(text),
    "length": lambda text: BlankedLength(),
}
_BLANKS = (Blanked, BlankValue)
_BLANKLESS = (str, int, float, type(None), Undefined, Environment, Context, EvalContext)


def _blankless(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_blankless, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_blankless, value))
    return isinstance(value, _BLANKLESS)


def _guarded(function: Any, blind: bool, on_text: Callable[..., Any] | None) -> Any:
    @wraps(function)
    def guard(*args: Any, **kwargs: Any) -> Any:
        if on_text and isinstance(args[0], Opaque):
            if isinstance(args[0], Blanked):
                return on_text(*args, **kwargs)
        elif blind or _blankless((args, kwargs)):
            return function(*args, **kwargs)
        raise Peek

    return guard


def _of_example(test: Any) -> Callable[[Any], bool]:
    def test_type(value: Any) -> bool:
        if isinstance(value, BlankedLength | _Safe):
            raise Peek
        return test(example_of(value) if type(value) in _BLANKS else value)

    return test_type


class _Safe(Opaque):
    """What `|safe` gives. Text that is added to it would be escaped, so it can only be shown."""

    def __init__(self, text: Blanked) -> None:
        self._text = text


class BlankSandbox(Sandbox):
    def __init__(self, date: datetime.date) -> None:
        super().__init__(date)
        self.assumptions = Assumptions(0)
        for name, function in list(self.filters.items()):
            self.filters[name] = _guarded(function, name in _BLIND_FILTERS, _TEXT_FILTERS.get(name))
        string = self.filters["string"]
        self.filters.update(
            join=self._join,
            tojson=self._tojson,
            string=lambda value: _show(value) if type(value) in _BLANKS else string(value),
        )
        for name, test in list(self.tests.items()):
            blind = name in _BLIND_TESTS
            self.tests[name] = (
                _of_example(test) if name in _TYPE_TESTS else _guarded(test, blind, None)
            )

    def load(self, code: Any) -> Render:
        root: Any = super().load(code)
        root.__globals__.update(str=_show, str_join=lambda items: self.concat(map(_show, items)))

        def render(context: Context) -> Iterator[Any]:
            for piece in root(context):
                yield outline_of(piece) if isinstance(piece, str | Opaque) else piece

        return render

    def concat(self, pieces: Iterable[Any]) -> Any:
        return self.assumptions.text("".join(map(outline_of, pieces)))

    @pass_eval_context
    def _join(self, context: EvalContext, items: Iterable[Any], between: Any = "") -> Any:
        if context.autoescape:
            raise Peek
        return self.assumptions.text(outline_of(between).join(map(outline_of, map(_show, items))))

    def _tojson(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        if not _blankless((args, kwargs)):
            raise Peek
        if _blankless(value):
            return tojson(value, *args, **kwargs)
        if args or kwargs:
            return self.assumptions.derive(lambda own: tojson(own, *args, **kwargs), value)
        return self.assumptions.derive(tojson, value)

    def getattr(self, obj: Any, attribute: str) -> Any:
        if not isinstance(obj, Blanked):
            return super().getattr(obj, attribute)
        if not hasattr(str, attribute):
            return self.undefined(obj=obj, name=attribute)
        if attribute not in _METHODS:
            raise Peek
        return getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(argument, Opaque):
            raise Peek
        if isinstance(obj, Blanked) and isinstance(argument, str):
            return self.getattr(obj, argument)
        return super().getitem(obj, argument)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(getattr(function, "__self__", None), Blanked):
            # No positions: those in a text with blanks are not those in the real one.
            positions = function.__name__.endswith("with") and len(args) > 1
            if positions or not kwargs.keys() <= {"_loop_vars", "_block_vars"}:
                raise Peek
            return function(*args)
        return super().call(context, function, *args, **kwargs)


def _show(value: Any) -> Any:
    if type(value) is _Safe:
        return value._text
    return value if isinstance(value, Blanked) else written(str, value)
