"""One compiled chat template, and what a render of it shows."""

import copy
import datetime
from dataclasses import dataclass
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context

from packprep.errors import RecordError, UsageError
from packprep.pipeline.chat.compiler import CLOSE, LOOP_END, instrument
from packprep.pipeline.chat.ranges import TextRange
from packprep.pipeline.chat.sandbox import PastLimit, Sandbox
from packprep.pipeline.shapes.example import Message

Turns = list[list[TextRange]]
"""For each assistant message, trainable or not, the ranges that the model would write."""
Tools = list[dict[str, Any]] | None


class TemplateFailure(RecordError):
    """The template raised an error on this chat."""


class TemplateRunaway(TemplateFailure):
    """It failed only at its limit, which takes long to reach."""


@dataclass(slots=True)
class Trace:
    text: str
    replies: list[TextRange]
    """What the watched loop wrote in each pass over an assistant message."""
    loop_end: int | None
    tagged: list[TextRange]
    """What the generation blocks wrote."""


class Template:
    def __init__(self, source: str, variables: dict[str, Any], date: datetime.date) -> None:
        self.source = source
        self.sandbox = Sandbox(date)
        try:
            tree = self.sandbox.parse(source)
            self.names = _names_in(tree)
            self.loops = instrument(tree)
            tree.set_environment(self.sandbox)
            self._code = self.sandbox.compile(tree)
            self._run = self.sandbox.load(self._code)
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            line = (
                f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            )
            raise UsageError(
                f"the chat template is not valid Jinja{line}: {error}. "
                "Correct it, or pass another with --chat-template FILE"
            ) from None
        self.eos: str = variables.get("eos_token") or ""
        self._variables = {**self.sandbox.globals, "documents": None, **variables}

    def copy_into(self, sandbox: Sandbox) -> "Template":
        """The same template in another sandbox, without compiling it again."""
        twin = copy.copy(self)
        twin.sandbox, twin._run = sandbox, sandbox.load(self._code)
        sandbox.watched = self.sandbox.watched
        return twin

    def with_variables(self, variables: dict[str, Any]) -> "Template":
        twin = self.copy_into(Sandbox(self.sandbox.date))
        twin._variables = self._variables | variables
        return twin

    def render(self, messages: list[Message], tools: Tools, size: int, cue: bool = False) -> Trace:
        """`size` is the chat's in bytes, for the limits. `cue` adds the generation prompt."""
        self.sandbox.set_limits(size, len(messages))
        limit = self.sandbox.limit
        variables = self._variables.copy()
        variables["messages"] = messages
        variables["tools"] = tools
        variables["add_generation_prompt"] = cue
        pieces, replies, tagged = [], [], []
        at = opened = 0
        reply = loop_end = None
        try:
            for piece in self._run(Context(self.sandbox, variables, None, {})):
                if isinstance(piece, str):
                    pieces.append(piece)
                    at += len(piece)
                    if at > limit:
                        self.sandbox.too_long()
                elif type(piece) is tuple or piece == LOOP_END:
                    if reply is not None:
                        replies.append((reply, at))
                    if piece == LOOP_END:
                        reply, loop_end = None, at
                    else:
                        reply = at if _is_reply(piece[0], messages) else None
                elif piece != CLOSE:
                    opened = at
                elif at > opened:
                    tagged.append((opened, at))
        except MemoryError:
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            failure = TemplateRunaway if isinstance(error, PastLimit) else TemplateFailure
            raise failure(
                f"the chat template failed on this chat: {str(error) or type(error).__name__}. "
                "Change the record, or pass another template with --chat-template FILE"
            ) from None
        return Trace("".join(pieces), replies, loop_end, tagged)


def _names_in(tree: nodes.Template) -> set[str]:
    """Every variable and key that the template could read by name."""
    variables = {node.name for node in tree.find_all(nodes.Name)}
    attributes = {node.attr for node in tree.find_all(nodes.Getattr)}
    return variables | attributes | {str(node.value) for node in tree.find_all(nodes.Const)}


def _is_reply(item: Any, messages: list[Message]) -> bool:
    """Loops run over the messages, over copies that the template made, or over their indices."""
    if type(item) is int and 0 <= item < len(messages):
        item = messages[item]
    return type(item) is dict and item.get("role") == "assistant"
