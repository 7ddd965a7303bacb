"""Renders chats under one set of the template's variables."""

from collections.abc import Callable
from functools import cache
from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.chat.dialect import Dialect, ImageDialect
from packprep.pipeline.chat.literals import TypedControls, to_json
from packprep.pipeline.chat.losses import find_losses
from packprep.pipeline.chat.pieces import locate
from packprep.pipeline.chat.ranges import TextRange
from packprep.pipeline.chat.rendered import Rendered, choose_turns, chosen_messages, trained_turns
from packprep.pipeline.chat.stencils import Stencils
from packprep.pipeline.chat.template import Template
from packprep.pipeline.chat.tool_text import with_listed_tools, without_repeats
from packprep.pipeline.chat.turn_finder import TurnFinder, UnknownSpans
from packprep.pipeline.shapes.example import Chat, Partly


def encode(value: Any) -> bytes:
    try:
        return to_json(value)
    except (ValueError, TypeError, RecursionError) as error:
        raise RecordError(f"the chat is not valid text ({error}); correct the record") from None


class Chats:
    def __init__(
        self, template: Callable[[bool], Template], control: TypedControls, images: bool
    ) -> None:
        """`template` gives the one for chats with tools, or without."""
        self._control, self._fills_in = control, not images
        dialect = ImageDialect if images else Dialect
        self._finder = cache(lambda tools: TurnFinder(dialect(template(tools), tools)))
        self._stencils = cache(lambda tools: Stencils(self._finder(tools), control))

    def render(self, chat: Chat, train_on: str) -> Rendered:
        stencils = self._fills_in and self._stencils(chat.tools is not None)
        if stencils and (filled := stencils.render(chat, train_on)):
            return filled
        template = self._finder(chat.tools is not None).dialect.template
        return self._run_template(without_repeats(chat, template), train_on)

    def _run_template(self, chat: Chat, train_on: str) -> Rendered:
        finder = self._finder(chat.tools is not None)
        size = len(encoded := encode((chat.messages, chat.tools)))
        trace = finder.dialect.render(chat.messages, chat.tools, size)
        text = trace.text
        if with_tools := with_listed_tools(chat, text):
            return self._run_template(with_tools, train_on)
        literals: list[TextRange] = []
        if self._control.occur_in_json(encoded):
            # Turns are found in the render where no typed token can pass for the template's.
            literals, chat, trace = self._control.separate(finder.dialect, chat, text, size)
        try:
            turns, verdict = finder.find_turns(trace, chat.messages, chat.tools, size)
        except UnknownSpans:
            if train_on != "all":
                raise
            rendered = Rendered.of(text, [(0, len(text))] * bool(text), 0, [len(text)])
        else:
            rendered = choose_turns(text, chat, turns, verdict, train_on)
            if train_on != "all":
                _apply_exceptions(rendered, finder.dialect, chat, trace.text, size, train_on)
            trained = trained_turns(chat, train_on)
            rendered.losses, emptied = find_losses(trace.text, chat, verdict, trained)
            if emptied:  # Training these would teach the model to say nothing.
                rendered.leave_out([span for number in emptied for span in turns[number]])
        rendered.literals = literals
        return rendered


def _apply_exceptions(
    rendered: Rendered, dialect: Dialect, chat: Chat, text: str, size: int, train_on: str
) -> None:
    """For the messages whose pieces differ in weight."""
    marked = [(i, chat.trainable[i]) for i in chosen_messages(chat, train_on)]
    pieces = [(i, piece) for i, own in marked if type(own) is Partly for piece in own.exceptions]
    if not pieces:
        return
    for (_, piece), ranges in zip(pieces, locate(dialect, chat, pieces, text, size), strict=True):
        if piece.weight:
            rendered.weigh(ranges, piece.weight)
        else:
            rendered.leave_out(ranges)
