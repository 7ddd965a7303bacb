"""An example to its text and trained character ranges."""

import datetime
from functools import cache, cached_property
from typing import Any

from packprep.errors import PackprepError, RecordError, UsageError
from packprep.pipeline.chat.dialect import Dialect
from packprep.pipeline.chat.literals import TypedControls, to_json
from packprep.pipeline.chat.rendered import Rendered, choose_turns
from packprep.pipeline.chat.stencils import Stencils
from packprep.pipeline.chat.template import Template, TextRange
from packprep.pipeline.chat.turn_finder import TurnFinder, UnknownSpans
from packprep.pipeline.shapes.example import Chat, Completion, Example

ALL_IGNORED = "--train-on all ignored: only the responses of preference data are trained"
_RESERVED = ("messages", "tools", "add_generation_prompt")


class Renderer:
    """Results depend on the example alone. Not to be shared between threads."""

    def __init__(
        self,
        templates: dict[str, str],
        special_tokens: dict[str, str],
        control_tokens: list[str],
        variables: dict[str, Any],
        date: datetime.date,
        train_on: str,
    ) -> None:
        for name in _RESERVED:
            if name in variables:
                raise UsageError(f"--template-var {name} is set for each record; leave it out")
        self._templates = templates
        self._variables = {k: v for k, v in special_tokens.items() if v is not None} | variables
        self._control = TypedControls(control_tokens)
        self._date = date
        self._train_on = train_on
        self._finder = cache(self._make_finder)

    def render(self, example: Example) -> list[Rendered]:
        train_on = self._train_on
        if train_on == "all" and (len(example.sides) > 1 or example.desirable is not None):
            train_on = "assistant"
        results = []
        for side in example.sides:
            if not isinstance(side, Chat):
                rendered = self._completion(side)
            elif side.tools is None:
                rendered = self._stencils.render(side, train_on) or self._chat(side, train_on)
            else:
                rendered = self._chat(side, train_on)
            if train_on == "all":
                rendered.train_all()
            elif self._train_on == "all":
                rendered.notes += (ALL_IGNORED,)
            results.append(rendered)
        return results

    def _completion(self, side: Completion) -> Rendered:
        text, start = side.prompt + side.completion, len(side.prompt)
        spans = [(start, len(text))] if side.completion else []
        rendered = Rendered.of(text, spans, start, [len(text)])
        rendered.literals = self._control.find(text)
        return rendered

    def _chat(self, chat: Chat, train_on: str) -> Rendered:
        finder = self._finder(with_tools=chat.tools is not None)
        try:
            encoded = to_json((chat.messages, chat.tools))
        except (ValueError, TypeError, RecursionError) as error:
            raise RecordError(f"the chat is not valid text ({error}); correct the record") from None
        size = len(encoded)
        trace = finder.dialect.render(chat.messages, chat.tools, size)
        text = trace.text
        literals: list[TextRange] = []
        if self._control.occur_in_json(encoded):
            # Turns are found in the render where no typed token can pass for the template's.
            literals, chat, trace = self._control.separate(finder.dialect, chat, text, size)
        try:
            turns, verdict = finder.find_turns(trace, chat.messages, chat.tools, size)
        except UnknownSpans:
            if train_on != "all":
                raise
            rendered = Rendered.of(text, [], 0, [len(text)])
        else:
            rendered = choose_turns(text, chat, turns, verdict, train_on)
        rendered.literals = literals
        return rendered

    @cached_property
    def _stencils(self) -> Stencils:
        return Stencils(self._finder(with_tools=False), self._control)

    def _make_finder(self, with_tools: bool) -> TurnFinder:
        name = "tool_use" if with_tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            others = (
                f" named default (only {', '.join(self._templates)})" if self._templates else ""
            )
            # Not a RecordError: skipping bad records would skip them all.
            raise PackprepError(
                f"these records need a chat template, and the tokenizer has none{others}. "
                "Pass --chat-template FILE, or the tokenizer of the model's chat version. Records "
                "made of strings can be joined as plain text with --kind completion"
            )
        template = Template(self._templates[name], self._variables, self._date)
        return TurnFinder(Dialect(template, with_tools))
