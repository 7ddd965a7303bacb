"""Gives a template its messages in the form that it can read, learned from probes."""

import json

from packprep.pipeline.chat.probes import (
    ANSWER,
    CALL,
    CALLS,
    REPLY,
    RESULT,
    USER,
    Probe,
    make_probe,
)
from packprep.pipeline.chat.template import Template, TemplateFailure, Tools, Trace
from packprep.pipeline.shapes.example import Message


class Dialect:
    """Changes a message only where the usual form makes the template fail or lose text."""

    def __init__(self, template: Template, with_tools: bool) -> None:
        self.template = template
        self.with_tools = with_tools
        self.typed_parts = self.string_arguments = self.needs_content = False

        plain = make_probe((USER, REPLY), with_tools)
        if plain.last(ANSWER) not in self._text(plain):
            self.typed_parts = True
            self.typed_parts = plain.last(ANSWER) in self._text(plain)

        calling = make_probe((USER, CALL, RESULT, REPLY), with_tools)
        argument = calling.last(CALLS)
        text = self._text(calling)
        if not text or f"{{'on': '{argument}'}}" in text:
            self.string_arguments = True
            self.string_arguments = f'{{"on": "{argument}"}}' in self._text(calling)

        with_content = self._text(calling)
        del calling.messages[1]["content"]
        without = self._text(calling)
        self.needs_content = not without or without.count("None") > with_content.count("None")

    def adapt(self, messages: list[Message]) -> list[Message]:
        if self.typed_parts or self.string_arguments or self.needs_content:
            return [self._adapt(message) for message in messages]
        return messages

    def render(self, messages: list[Message], tools: Tools, size: int, cue: bool = False) -> Trace:
        return self.template.render(self.adapt(messages), tools, size, cue)

    def attempt(self, probe: Probe, cue: bool = False) -> Trace | None:
        try:
            return self.render(probe.messages, probe.tools, probe.size, cue)
        except TemplateFailure:
            return None

    def _text(self, probe: Probe) -> str:
        trace = self.attempt(probe)
        return trace.text if trace else ""

    def _adapt(self, message: Message) -> Message:
        if self.needs_content and "content" not in message:
            message = message | {"content": ""}
        if self.typed_parts and "content" in message:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if self.string_arguments and "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                arguments = json.dumps(
                    call["function"]["arguments"], ensure_ascii=False, default=str
                )
                calls.append(call | {"function": call["function"] | {"arguments": arguments}})
            message = message | {"tool_calls": calls}
        return message
