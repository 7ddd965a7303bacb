"""A sample to its text and trained character ranges."""

import datetime
from dataclasses import dataclass
from typing import Any

import msgspec

from packprep.errors import PackprepError, RecordError, UsageError
from packprep.pipeline.chat.dialect import Dialect
from packprep.pipeline.chat.literals import ControlTokens
from packprep.pipeline.chat.locate import Locator, UnknownSpans, merge
from packprep.pipeline.chat.template import Span, Template
from packprep.pipeline.shapes.sample import Chat, Completion, Sample

TRAIN_ON = ("assistant", "last", "all")
ALL_IGNORED = "--train-on all ignored: only the responses of preference data are trained"
_RESERVED = ("messages", "tools", "add_generation_prompt")
_to_json = msgspec.json.Encoder(enc_hook=str).encode


@dataclass(slots=True)
class Rendered:
    text: str
    spans: list[Span]
    """Trained ranges, sorted and disjoint. Empty if the sample has nothing to train."""
    turn_ends: list[int]
    """Just after each assistant turn, trained or not."""
    prompt_end: int
    """Where the first trained turn, or the completion, starts."""
    literals: list[Span]
    """Control tokens that came from the record, not from the template."""
    add_special_tokens: bool
    notes: tuple[str, ...] = ()


class Renderer:
    """Results depend on the sample alone. Not to be shared between threads."""

    def __init__(
        self,
        templates: dict[str, str],
        special_tokens: dict[str, str],
        control_tokens: list[str],
        variables: dict[str, Any],
        date: datetime.date,
        train_on: str,
    ) -> None:
        if train_on not in TRAIN_ON:
            raise UsageError(f"--train-on {train_on} is not one of {', '.join(TRAIN_ON)}")
        for name in _RESERVED:
            if name in variables:
                raise UsageError(f"--template-var {name} is set for each record; leave it out")
        self._templates = templates
        self._variables = {k: v for k, v in special_tokens.items() if v is not None} | variables
        self._control = ControlTokens(control_tokens)
        self._date = date
        self._train_on = train_on
        self._locators: dict[bool, Locator] = {}

    def render(self, sample: Sample) -> list[Rendered]:
        judged = len(sample.sides) > 1 or sample.desirable is not None
        everything = self._train_on == "all" and not judged
        results = []
        for side in sample.sides:
            if isinstance(side, Chat):
                rendered = self._chat(side, everything)
            else:
                rendered = self._completion(side)
            if everything:
                rendered.spans = merge([(0, len(rendered.text))])
            elif self._train_on == "all":
                rendered.notes += (ALL_IGNORED,)
            results.append(rendered)
        return results

    def _completion(self, side: Completion) -> Rendered:
        text, start = side.prompt + side.completion, len(side.prompt)
        spans = [(start, len(text))] if side.completion else []
        return Rendered(text, spans, [len(text)], start, self._control.find(text), True)

    def _chat(self, chat: Chat, everything: bool) -> Rendered:
        with_tools = chat.tools is not None
        locator = self._locators.get(with_tools) or self._prepare(with_tools)
        try:
            encoded = _to_json((chat.messages, chat.tools))
        except (ValueError, TypeError, RecursionError) as error:
            raise RecordError(f"the chat is not valid text ({error}); correct the record") from None
        size = len(encoded)
        trace = locator.dialect.render(chat.messages, chat.tools, size)
        text = trace.text
        literals: list[Span] = []
        if self._control.occur_in(encoded):
            # Turns are found in the render where no typed token can pass for the template's.
            literals, chat, trace = self._control.separate(locator.dialect, chat, text, size)
        try:
            turns, verdict = locator.locate(trace, chat.messages, chat.tools, size)
        except UnknownSpans:
            if not everything:
                raise
            return Rendered(text, [], [len(text)], 0, literals, False)

        flags = zip(chat.messages, chat.trainable, strict=True)
        replies = [trainable for message, trainable in flags if message["role"] == "assistant"]
        trained = [number for number, trainable in enumerate(replies) if trainable]
        if self._train_on == "last":
            del trained[:-1]
        if verdict.shut_out and not everything and set(verdict.shut_out) & set(trained):
            raise UnknownSpans(
                "the chat has reasoning, but the template's generation prompt switches thinking "
                "off, so the model would never write it. Switch it on (for most templates, "
                "--template-var enable_thinking=true), or remove the reasoning"
            )
        spans = merge([span for number in trained for span in turns[number]])
        ends = [turn[-1][1] for turn in turns if turn]
        start = spans[0][0] if spans else len(text)
        return Rendered(text, spans, ends, start, literals, False, verdict.notes)

    def _prepare(self, with_tools: bool) -> Locator:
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
        self._locators[with_tools] = Locator(Dialect(template, with_tools))
        return self._locators[with_tools]
