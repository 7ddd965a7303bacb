"""Runs a chat template as transformers does, and notes where in the text each turn lies.

    <user>Hi<eos><assistant>Hello<eos>      TemplateOutput.text
                 ^^^^^^^^^^^^^^^^^^^^^      TemplateOutput.replies[0]

The template is compiled so that it yields events between its strings: at each pass of its loop over
the messages, and around each {% generation %} block. An event is never part of a string, so no
template can see one or be changed by one.

A template is a stranger's program. It runs in a sandbox, with a fixed date and within limits.
"""

import copy
import datetime
import json
import marshal
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import repeat
from types import BuiltinMethodType, CodeType
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from packprep.errors import RecordError, UsageError
from packprep.pipeline.records.example import Message
from packprep.pipeline.runtime.workers import set_limits

# A template may take this many steps, and write this many characters, for any chat.
BASE_LIMIT = 1_000_000
# It may use this many more of both for each byte of the chat.
LIMIT_PER_BYTE = 20
# Neither a flag nor a record can set these variables.
RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")

# The start and the end of some characters of a text.
TextRange = tuple[int, int]
# A compiled template, which yields strings and events.
RenderFunction = Callable[[Context], Iterator[Any]]

# The events. A pass of the watched loop yields a tuple instead, which holds the loop's item.
_LOOP_END, _GENERATION_START, _GENERATION_END = range(3)


class TemplateFailure(RecordError):
    """The template raised an error on this chat."""


class TemplateRunaway(TemplateFailure):
    """The template failed only at its limit of steps or output, which takes long to reach."""


@dataclass(slots=True)
class TemplateOutput:
    """What one run of a template wrote."""

    text: str
    # What the watched loop wrote in each pass over an assistant message.
    replies: list[TextRange]
    # Where the watched loop ended. The generation prompt usually follows.
    loop_end: int | None
    # What the {% generation %} blocks wrote.
    tagged: list[TextRange]


class ChatTemplate:
    """A compiled template with its variables. One instance serves one thread."""

    def __init__(self, source: str, variables: dict[str, Any], date: datetime.date) -> None:
        self.source = source
        self.sandbox = Sandbox(date)
        try:
            tree = self.sandbox.parse(source)
            self.keys = _keys_in(tree)
            self.names = self.keys | {node.name for node in tree.find_all(nodes.Name)}
            self.loop_count = _instrument_loops(tree)
            tree.set_environment(self.sandbox)
            self._code = self.sandbox.compile(tree)
            self._run = self.sandbox.load(self._code)
        except (TemplateError, SyntaxError, RecursionError) as error:
            line = f" at line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
            raise UsageError(
                f"the chat template is not valid Jinja{line}: {error}. "
                "Correct it, or pass another with --chat-template FILE"
            ) from None
        self.eos: str = variables.get("eos_token") or ""
        self._variables = {**self.sandbox.globals, "documents": None, **variables}

    def copy_into(self, sandbox: "Sandbox") -> "ChatTemplate":
        """Returns the same template in another sandbox, without compiling it again."""
        template = copy.copy(self)
        template.sandbox = sandbox
        template._run = sandbox.load(self._code)
        sandbox.watched_loop = self.sandbox.watched_loop
        return template

    def with_variables(self, variables: dict[str, Any]) -> "ChatTemplate":
        """Returns a copy, in the same sandbox, that also has these variables."""
        template = copy.copy(self)
        template._variables = self._variables | variables
        return template

    def render(
        self, messages: list[Message], tools: Any, chat_bytes: int, generation_prompt: bool = False
    ) -> TemplateOutput:
        """Runs the template on one chat, within limits that grow with `chat_bytes`."""
        self.sandbox.allow_for(chat_bytes, len(messages))
        variables = self._variables.copy()
        variables["messages"] = messages
        variables["tools"] = tools
        variables["add_generation_prompt"] = generation_prompt
        try:
            return self._collect(self._run(Context(self.sandbox, variables, None, {})), messages)
        except MemoryError:
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            failure = TemplateRunaway if isinstance(error, _LimitReached) else TemplateFailure
            raise failure(
                f"the chat template failed on this chat: {str(error) or type(error).__name__}. "
                "Change the record, or pass another template with --chat-template FILE"
            ) from None

    def _collect(self, stream: Iterator[Any], messages: list[Message]) -> TemplateOutput:
        """Joins the template's strings, and turns its events into ranges of the text."""
        limit = self.sandbox.limit
        strings, replies, tagged = [], [], []
        position = generation_start = 0
        reply_start = loop_end = None
        for item in stream:
            if isinstance(item, str):
                strings.append(item)
                position += len(item)
                if position > limit:
                    raise _LimitReached(f"its output passed the limit of {limit:,} characters")
            elif type(item) is tuple or item == _LOOP_END:
                if reply_start is not None:
                    replies.append((reply_start, position))
                    reply_start = None
                if item == _LOOP_END:
                    loop_end = position
                elif _is_assistant_message(item[0], messages):
                    reply_start = position
            elif item == _GENERATION_START:
                generation_start = position
            elif position > generation_start:
                tagged.append((generation_start, position))
        return TemplateOutput("".join(strings), replies, loop_end, tagged)


def _keys_in(tree: nodes.Template) -> set[str]:
    """Returns every key that the template could read of a message."""
    attributes = {node.attr for node in tree.find_all(nodes.Getattr)}
    return attributes | {str(node.value) for node in tree.find_all(nodes.Const)}


@lru_cache(maxsize=8)
def input_variables(source: str) -> frozenset[str]:
    """Returns the variables that a template reads before it sets them, such as `documents`.

    Jinja's `find_undeclared_variables` would add every one that is set within an `if`.
    """
    sandbox = Sandbox(datetime.date.min)
    first_uses: dict[str, str] = {}

    def visit(node: nodes.Node) -> None:
        if isinstance(node, nodes.Name):
            first_uses.setdefault(node.name, node.ctx)
        elif isinstance(node, nodes.Macro):
            first_uses[node.name] = "store"
        elif isinstance(node, nodes.Assign):  # The value is worked out before the target is set.
            visit(node.node)
            visit(node.target)
            return
        for child in node.iter_child_nodes():
            visit(child)

    # A template that is not valid is reported when it is compiled.
    with suppress(TemplateError, RecursionError):
        visit(sandbox.parse(source))
    loaded = {name for name, use in first_uses.items() if use == "load"}
    return frozenset(loaded - sandbox.globals.keys() - {"loop", *RESERVED_VARIABLES})


def _is_assistant_message(item: Any, messages: list[Message]) -> bool:
    # A loop runs over the messages, over copies that the template made, or over their indexes.
    if type(item) is int and 0 <= item < len(messages):
        item = messages[item]
    return type(item) is dict and item.get("role") == "assistant"


# Compiling: the statements that yield events and count steps.

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = {"index", "index0", "first", "last", "length"}


def _statement(action: str, number: int = 0, *values: nodes.Expr) -> nodes.ExprStmt:
    """Returns a statement for `_EventCompiler.visit_ExprStmt` to compile.

    Jinja allows no new types of node. Only its `do` extension makes this type, and that is off.
    """
    return nodes.ExprStmt(nodes.Tuple([nodes.Const((action, number)), *values], "load"))


def _instrument_loops(tree: nodes.Template) -> int:
    """Makes loops report their passes, and loops and macros count steps. Returns the loop count."""
    loops = list(tree.find_all(nodes.For))
    for number, loop in enumerate(loops):
        loop.loop_number = number  # type: ignore[attr-defined]
        if isinstance(loop.target, nodes.Name):
            item = nodes.Name(loop.target.name, "load")
            loop.body.insert(0, _statement("report_pass", number, item))
        loop.body.insert(0, _statement("count_step"))
    for macro in list(tree.find_all(nodes.Macro)):
        macro.body.insert(0, _statement("count_step"))
    return len(loops)


class _GenerationTag(Extension):
    """The {% generation %} block, with which a template may mark the assistant's text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        body = [_statement("yield", _GENERATION_START), *body, _statement("yield", _GENERATION_END)]
        # As in transformers, a variable that is set inside the block stays inside it.
        return nodes.Scope(body).set_lineno(line)


class _EventCompiler(CodeGenerator):
    """Writes the Python code for the statements above, and a quicker way to read a key."""

    def visit_ExprStmt(self, node: nodes.ExprStmt, frame: Frame) -> None:
        head, *values = node.node.items  # type: ignore[attr-defined]
        action, number = head.value
        if action == "count_step":
            self.writeline("if next(environment.steps_left, True): environment.out_of_steps()")
        elif frame.buffer is not None:
            # Output that goes to a macro's result or to a variable has no known place in the text.
            self.writeline("pass")
        elif action == "yield":
            self.writeline(f"yield {number}")
        else:
            self.writeline(f"if environment.watched_loop == {number}: yield (")
            self.visit(values[0], frame)
            self.write(",)")

    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        super().visit_For(node, frame)
        if frame.buffer is None:
            number = node.loop_number  # type: ignore[attr-defined]
            self.writeline(f"if environment.watched_loop == {number}: yield {_LOOP_END}")

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if node.attr in _DICT_ATTRIBUTES:
            super().visit_Getattr(node, frame)
        else:
            self._write_lookup(node.node, node.attr, "getattr", frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        key = node.arg.value if isinstance(node.arg, nodes.Const) else None
        if isinstance(key, str) and key not in _DICT_ATTRIBUTES:
            self._write_lookup(node.node, key, "getitem", frame)
        else:
            super().visit_Getitem(node, frame)

    def _write_lookup(self, owner: nodes.Node, key: str, fallback: str, frame: Frame) -> None:
        """Reads from a plain dict or a loop directly, and leaves all else to the sandbox."""
        by_sandbox = f"environment.{fallback}(owner, {key!r})"
        kind = "dict"
        direct = f"(owner[{key!r}] if {key!r} in owner else environment.absent_key({key!r}))"
        if key in _LOOP_ATTRIBUTES:
            kind, direct = "LoopContext", f"owner.{key}"
        self.write(f"({direct} if type(owner := ")
        self.visit(owner, frame)
        self.write(f") is {kind} else {by_sandbox})")


# The sandbox, and the functions that a template may call.

# Templates use these all the time, and they can change nothing, so they skip Jinja's slow checks.
_SAFE_ATTRIBUTES: dict[type, set[str]] = {
    str: {"strip", "lstrip", "rstrip", "split", "startswith", "endswith", "lower", "upper"},
    dict: {"get", "items", "keys", "values"},
}
# A namespace answers every look-up from its contents, so its real attributes are read with this.
_real_attribute = object.__getattribute__


class _LimitReached(TemplateError):
    """The template has used up its steps or its output."""


def allow_render(chat_bytes: int, steps: int = BASE_LIMIT) -> None:
    """Limits the process's memory and time, which bounds whatever cannot be counted in steps."""
    set_limits(memory=(1 << 30) + 32 * chat_bytes, seconds=4 + steps / 1e6)


class Sandbox(ImmutableSandboxedEnvironment):
    """The Jinja environment of transformers. It holds the limits of the render in progress."""

    code_generator_class = _EventCompiler

    def __init__(self, date: datetime.date) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        self.date = date
        midnight = datetime.datetime(date.year, date.month, date.day)
        self.filters.update(tojson=tojson)
        self.globals.update(
            raise_exception=_raise_exception,
            strftime_now=lambda format: midnight.strftime(format),
            namespace=_Namespace,
            dict=_DictMaker(),
        )
        # The same input must give the same text.
        del self.filters["random"], self.globals["lipsum"]
        # What a dict gives for a key that it lacks. That depends on the key alone.
        self.absent_key = cache(lambda key: self.undefined(obj={}, name=key))
        # The number of the loop over the messages, once turns.py has found out which that is.
        self.watched_loop: int | None = None
        self.allow_for(0, 0)

    def load(self, code: CodeType) -> RenderFunction:
        """Makes a compiled template run in this sandbox."""
        return self.template_class.from_code(self, code, {}).root_render_func

    def allow_for(self, chat_bytes: int, message_count: int) -> None:
        """Sets the limits for the next render."""
        self.limit = BASE_LIMIT + LIMIT_PER_BYTE * chat_bytes
        # Some templates look through all messages at each message.
        steps = self.limit + 4 * message_count * message_count
        # Taking an item from an iterator is the quickest way to count down.
        self.steps_left = repeat(False, steps)
        allow_render(chat_bytes, steps)

    def out_of_steps(self) -> NoReturn:
        """The compiled template calls this once `steps_left` is empty."""
        raise _LimitReached(f"it was still looping after {self.limit:,} steps")

    # These two give what Jinja's would. They only take short cuts in the commonest cases.

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is _Namespace:
            contents = _real_attribute(obj, "_Namespace__attrs")
            if attribute in contents:
                return contents[attribute]
        elif attribute in _SAFE_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(function)
        if kind is BuiltinMethodType:
            is_safe = function.__name__ in _SAFE_ATTRIBUTES.get(type(function.__self__), ())
            if is_safe and kwargs.keys() <= {"_loop_vars"}:
                return function(*args)
        elif kind is Macro or function is _Namespace:
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            if kind is Macro:
                return function(context.eval_ctx, *args, **kwargs)
            return _Namespace(*args, **kwargs)
        return super().call(context, function, *args, **kwargs)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


class _Namespace(Namespace):
    """Holds public names only: Python looks up private ones, and would call what it finds."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        contents = dict(*args, **kwargs)
        for name in contents:
            _require_public(name)
        self._Namespace__attrs = contents

    def __setitem__(self, name: str, value: Any) -> None:
        if name[0] == "_":
            _require_public(name)
        _real_attribute(self, "_Namespace__attrs")[name] = value


def _require_public(name: object) -> None:
    if isinstance(name, str) and name[:1] == "_":
        raise SecurityError(f"a namespace may not hold the private name {name!r}")


class _DictMaker:
    """Stands in for `dict`, so that templates cannot reach the methods that change one."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


_LARGEST_CACHED_TOOL = 1 << 13
_to_plain_json = json.JSONEncoder(ensure_ascii=False).encode


def tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter of transformers, which escapes neither HTML nor other scripts."""
    arguments = (value, ensure_ascii, indent, separators, sort_keys)
    if type(value) is dict and "function" in value:
        # Many chats list the same tool. marshal makes an exact key several times as fast as JSON.
        try:
            key = marshal.dumps(arguments, 2)
        except ValueError:
            return _dump_json(*arguments)
        if len(key) <= _LARGEST_CACHED_TOOL:
            return _dump_marshalled(key)
    return _dump_json(*arguments)


@lru_cache(maxsize=1024)
def _dump_marshalled(arguments: bytes) -> str:
    return _dump_json(*marshal.loads(arguments))


def _dump_json(
    value: Any, ensure_ascii: bool, indent: Any, separators: Any, sort_keys: bool
) -> str:
    if not ensure_ascii and indent is None and separators is None and not sort_keys:
        return _to_plain_json(value)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
