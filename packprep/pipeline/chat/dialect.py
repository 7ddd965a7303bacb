"""Gives a template its messages in the form that it can read, learned from probes."""

import json
from contextlib import suppress
from typing import Any

from packprep.pipeline.chat import probes
from packprep.pipeline.chat.blanks import written
from packprep.pipeline.chat.probes import ANSWER, CALL, CALLS, REPLY, RESULT, RESULTS, USER
from packprep.pipeline.chat.template import Template, TemplateFailure, Tools, Trace
from packprep.pipeline.shapes.example import Message
from packprep.pipeline.shapes.images import OWN, PART_BREAK, STAND_IN

_to_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


class Dialect:
    """Changes a message only where the usual form makes the template fail or lose text."""

    def __init__(self, template: Template, with_tools: bool) -> None:
        self.template = template
        self._with_tools = with_tools
        self.typed_parts = self.string_arguments = self.needs_content = False
        self.environment = False

        plain = self.probe((USER, REPLY))
        if plain.last(ANSWER) not in plain.text:
            self.typed_parts = True
            self.typed_parts = plain.last(ANSWER) in self.probe((USER, REPLY)).text

        calling = (USER, CALL, RESULT, REPLY)
        called = self.probe(calling)
        argument = called.last(CALLS)
        if not called.text or f"{{'on': '{argument}'}}" in called.text:
            self.string_arguments = True
            self.string_arguments = f'{{"on": "{argument}"}}' in self.probe(calling).text

        if "environment" in template.names and called.last(RESULTS) not in called.text:
            self.environment = True  # OLMo's name for the role of tools

        with_content = self.probe(calling).text
        without = self.probe((USER, CALL._replace(content=None), RESULT, REPLY)).text
        self.needs_content = not without or without.count("None") > with_content.count("None")

    def adapt(self, messages: list[Message]) -> list[Message]:
        if self.typed_parts or self.string_arguments or self.needs_content or self.environment:
            return [self._adapt(message) for message in messages]
        return messages

    def render(self, messages: list[Message], tools: Tools, size: int, cue: bool = False) -> Trace:
        return self.template.render(self.adapt(messages), tools, size, cue)

    def probe(self, structure: probes.Structure, cue: bool = False) -> probes.Probe:
        probe = probes.make_probe(structure, self._with_tools)
        with suppress(TemplateFailure):
            probe.trace = self.render(probe.messages, probe.tools, probe.size, cue)
        return probe

    def _adapt(self, message: Message) -> Message:
        if self.environment and message["role"] == "tool":
            message = message | {"role": "environment"}
        if self.needs_content and "content" not in message:
            message = message | {"content": ""}
        if self.typed_parts and "content" in message:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if self.string_arguments and "tool_calls" in message:
            message = message | {"tool_calls": list(map(_stringified, message["tool_calls"]))}
        return message


class ImageDialect(Dialect):
    """Gives a processor's template a message with images as the parts that it expects."""

    def adapt(self, messages: list[Message]) -> list[Message]:
        return [
            adapted | {"content": _parts(own["content"])}
            if OWN in own.get("content", "")
            else adapted
            for own, adapted in zip(messages, super().adapt(messages), strict=True)
        ]


def _parts(content: str) -> list[dict[str, str]]:
    parts = []
    for number, between in enumerate(STAND_IN.split(content)):
        if number % 2:
            parts.append({"type": "image"})
        else:
            parts += [{"type": "text", "text": own} for own in between.split(PART_BREAK) if own]
    return parts


def _stringified(call: dict[str, Any]) -> dict[str, Any]:
    arguments = written(_to_json, call["function"]["arguments"])
    return call | {"function": call["function"] | {"arguments": arguments}}
