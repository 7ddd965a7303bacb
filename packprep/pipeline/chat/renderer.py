"""An example to its text and trained character ranges."""

import datetime
import json
import re
from functools import cache, lru_cache, partial
from typing import Any

from packprep.errors import PackprepError, RecordError, UsageError
from packprep.pipeline.chat.chats import Chats, encode
from packprep.pipeline.chat.literals import TypedControls
from packprep.pipeline.chat.rendered import Rendered
from packprep.pipeline.chat.sequences import as_few_as_keep_every_turn, one_for_each_turn
from packprep.pipeline.chat.template import Template
from packprep.pipeline.shapes.example import Chat, Completion, Example

ALL_IGNORED = "--train-on all ignored: only the responses of preference data are trained"
_RESERVED = ("messages", "tools", "add_generation_prompt")
# The generation prompt may have opened it.
_EMPTY_THINKING = re.compile(r"(?:[<\[][\w:]*think[>\]])?\s*[<\[]/[\w:]*think[>\]]\n*", re.I)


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
        empty_thinking: str = "train",
        images: bool = False,
    ) -> None:
        for name in _RESERVED:
            if name in variables:
                raise UsageError(f"--template-var {name} is set for each record; leave it out")
        self._sources = templates
        self._variables = {k: v for k, v in special_tokens.items() if v is not None} | variables
        self._control = TypedControls(control_tokens)
        self._date = date
        self._train_on = train_on
        self._empty_thinking = empty_thinking
        self._images = images
        self._template = cache(self._compile)
        # By the JSON of a record's own variables
        self._chats = lru_cache(maxsize=64)(self._make_chats)

    def render(self, example: Example) -> list[Rendered]:
        train_on = self._train_on
        if train_on == "all" and (example.paired or example.desirable is not None):
            train_on = "assistant"
        results = []
        for side in example.sides:
            if isinstance(side, Chat):
                results += self._sequences(example, side, train_on)
            else:
                results.append(self._completion(side, train_on))
        if self._train_on != train_on:
            results[0].notes += (ALL_IGNORED,)
        return results

    def _sequences(self, example: Example, chat: Chat, train_on: str) -> list[Rendered]:
        variables = self._own_variables(example.variables, chat) if example.variables else "{}"
        chats = self._chats(variables)
        if train_on == "each":
            sequences = one_for_each_turn(chat, partial(chats.render, train_on=train_on))
        else:
            whole = chats.render(chat, train_on)
            sequences = [whole]
            # Under `all` a further sequence would train the history again.
            if whole.losses and train_on != "all" and not example.judged_whole:
                render = partial(chats.render, train_on=train_on)
                sequences = as_few_as_keep_every_turn(chat, whole, render)
        if self._empty_thinking == "context" and train_on != "all":
            for rendered in sequences:
                starts = (start for start, _ in rendered.spans)
                blocks = (_EMPTY_THINKING.match(rendered.text, start) for start in starts)
                rendered.leave_out([block.span() for block in blocks if block])
        return sequences

    def reads(self, name: str, chat: Chat) -> bool:
        """Whether the chat's template mentions this variable or key."""
        return name not in _RESERVED and name in self._template(chat.tools is not None).names

    def _completion(self, side: Completion, train_on: str) -> Rendered:
        text, start = side.prompt + side.completion, len(side.prompt)
        first = 0 if train_on == "all" else start
        rendered = Rendered.of(text, [(first, len(text))] * (first < len(text)), start, [len(text)])
        if side.untrained and train_on != "all":
            rendered.leave_out(side.untrained)
        rendered.literals = self._control.find(text)
        return rendered

    def _own_variables(self, variables: dict[str, Any], chat: Chat) -> str:
        own = {name: value for name, value in variables.items() if self.reads(name, chat)}
        if self._control.occur_in_json(encoded := encode(own)):
            raise RecordError(
                "its variables for the template hold a control token, which cannot be kept as "
                "text; remove the token, or use --special-tokens parse"
            )
        return encoded.decode()

    def _make_chats(self, variables: str) -> Chats:
        own = json.loads(variables)
        return Chats(
            lambda tools: self._template(tools).with_variables(own), self._control, self._images
        )

    def _compile(self, with_tools: bool) -> Template:
        name = "tool_use" if with_tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            others = f" named default (only {', '.join(self._sources)})" if self._sources else ""
            # Not a RecordError: skipping bad records would skip them all.
            raise PackprepError(
                f"these records need a chat template, and the tokenizer has none{others}. "
                "Pass --chat-template FILE, or the tokenizer of the model's chat version. Records "
                "made of strings can be joined as plain text with --kind completion"
            )
        return Template(self._sources[name], self._variables, self._date)
