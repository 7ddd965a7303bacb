"""The Jinja environment of transformers, with a fixed date, limits and a few short cuts."""

import datetime
from collections.abc import Callable, Iterator
from itertools import repeat
from types import BuiltinMethodType, CodeType
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.ext import loopcontrols
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from packprep.pipeline.chat.compiler import DICT_ATTRIBUTES, GenerationTag, MarkingGenerator
from packprep.pipeline.chat.tojson import tojson
from packprep.pipeline.runtime.confine import allow

BASE_LIMIT = 1_000_000
"""Characters of output, and steps, that a template may always use."""
GROWTH_LIMIT = 20
"""How many more of each it may use for each byte of the chat."""

Render = Callable[[Context], Iterator[Any]]
"""Yields a template's output, with the compiler's marks."""

_READS = ("strip", "lstrip", "rstrip", "split", "startswith", "endswith", "lower", "upper")
_LOOP_FACTS = ("index", "index0", "first", "last", "length")
_HARMLESS = {
    str: frozenset(_READS),
    dict: frozenset(("get", "items", "keys", "values")),
    LoopContext: frozenset(_LOOP_FACTS),
}
_own_attribute = object.__getattribute__


def allow_render(size: int, steps: int = BASE_LIMIT) -> None:
    """Steps and output can be counted. All else that a template does is held by these limits."""
    allow(memory=(1 << 30) + 32 * size, seconds=4 + steps / 1e6)


class PastLimit(TemplateError):
    """The template has used up its steps or its output."""


def _fail(message: str) -> NoReturn:
    raise TemplateError(message)


class _Namespace(Namespace):
    """Holds public names only: Python looks up private ones, and would call what it finds."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        contents = dict(*args, **kwargs)
        for name in contents:
            _check_public(name)
        self._Namespace__attrs = contents

    def __setitem__(self, name: str, value: Any) -> None:
        if name[0] == "_":
            _check_public(name)
        _own_attribute(self, "_Namespace__attrs")[name] = value


def _check_public(name: object) -> None:
    if isinstance(name, str) and name[:1] == "_":
        raise SecurityError(f"a namespace may not hold the private name {name!r}")


class _DictMaker:
    """Stands in for `dict`, so that templates cannot reach the methods that change one."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class Sandbox(ImmutableSandboxedEnvironment):
    """Holds the limits of the render in progress, so one instance serves one thread."""

    code_generator_class = MarkingGenerator

    def __init__(self, date: datetime.date) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols]
        )
        self.date = date
        midnight = datetime.datetime(date.year, date.month, date.day)
        self.filters.update(tojson=tojson)
        self.globals.update(
            raise_exception=_fail,
            strftime_now=lambda format: midnight.strftime(format),
            namespace=_Namespace,
            dict=_DictMaker(),
        )
        # The same input must give the same text.
        del self.filters["random"], self.globals["lipsum"]
        # The number of the loop whose passes are marked
        self.watched: int | None = None
        self.set_limits(0, 0)

    def load(self, code: CodeType) -> Render:
        return self.template_class.from_code(self, code, {}).root_render_func

    def set_limits(self, size: int, messages: int) -> None:
        """Sets the limits for one render of a chat of `size` bytes."""
        self.limit = BASE_LIMIT + GROWTH_LIMIT * size
        # Some templates look through all messages at each message.
        steps = self.limit + 4 * messages * messages
        self.steps = repeat(False, steps)
        allow_render(size, steps)

    def out_of_steps(self) -> NoReturn:
        raise PastLimit(f"it was still looping after {self.limit:,} steps")

    def too_long(self) -> NoReturn:
        raise PastLimit(f"its output passed the limit of {self.limit:,} characters")

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is _Namespace:
            contents = _own_attribute(obj, "_Namespace__attrs")
            if attribute in contents:
                return contents[attribute]
        elif attribute in _HARMLESS.get(kind, ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(function)
        if kind is BuiltinMethodType:
            harmless = function.__name__ in _HARMLESS.get(type(function.__self__), ())
            if harmless and kwargs.keys() <= {"_loop_vars"}:
                return function(*args)
        elif kind is Macro or function is _Namespace:
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            if kind is not Macro:
                return _Namespace(*args, **kwargs)
            return function(context.eval_ctx, *args, **kwargs)
        return super().call(context, function, *args, **kwargs)
