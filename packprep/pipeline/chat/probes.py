"""Made-up chats whose every field is a unique word, which shows where a template puts it.

The structure (USER, REPLY) may come out as <user>zq0qz<eos><assistant>zq1qz<eos>.
"""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from packprep.pipeline.chat.template import Tools, Trace
from packprep.pipeline.shapes.example import Message


class Skeleton(NamedTuple):
    """A message without its words: what a template's branches usually depend on."""

    role: str
    content: bool | None = True
    """False if empty, None if absent."""
    reasoning: bool = False
    inline_reasoning: bool = False
    calls: int = 0


SYSTEM, USER, REPLY, RESULT = (Skeleton(role) for role in ("system", "user", "assistant", "tool"))
CALL = Skeleton("assistant", content=False, calls=1)
THOUGHT = Skeleton("assistant", reasoning=True)

Structure = tuple[Any, ...]
"""Per message, a Skeleton or a plain tuple equal to one."""

_PLAIN = {plain.role: plain for plain in (SYSTEM, USER, REPLY, RESULT)}


def structure_of(messages: list[Message]) -> Structure:
    skeletons: list[Any] = []
    for message in messages:
        role, content = message["role"], message.get("content")
        inline = role == "assistant" and content is not None and "</think>" in content
        if content and not inline and len(message) == 2 and role in _PLAIN:
            skeletons.append(_PLAIN[role])
        else:
            filled = None if content is None else bool(content)
            calls = len(message.get("tool_calls", ()))
            skeletons.append((role, filled, "reasoning_content" in message, inline, calls))
    return tuple(skeletons)


class Word(NamedTuple):
    text: str
    what: str
    """The kind of field, as notes name it."""
    reply: int | None
    """Which assistant turn it belongs to, if any."""


REASONING, CALLS, RESULTS, ANSWER = "reasoning", "tool calls", "tool results", "assistant text"
_OTHERS = {"user": "user messages", "tool": RESULTS}
WORD = re.compile(r"zq\d+qz")


@dataclass
class Probe:
    messages: list[Message]
    tools: Tools
    words: list[Word]
    trace: Trace | None = None
    """Its render, unless the template failed on it."""

    @property
    def text(self) -> str:
        return self.trace.text if self.trace else ""

    @property
    def size(self) -> int:
        return 100 * len(self.words)

    def last(self, what: str) -> str:
        return [word.text for word in self.words if word.what == what][-1]

    def reply(self, number: int) -> str:
        """What the message loop wrote for that assistant turn, if anything."""
        replies = self.trace.replies if self.trace else []
        return self.text[slice(*replies[number])] if replies else ""

    def around(self, what: str, reply: int = -1) -> tuple[str, str] | None:
        """That turn's text before and after the last `what`, if it is there."""
        before, word, after = self.reply(reply).partition(self.last(what))
        return (before, after) if word else None


def make_probe(structure: Structure, with_tools: bool) -> Probe:
    words: list[Word] = []

    def word(what: str, reply: int | None = None) -> str:
        words.append(Word(f"zq{len(words)}qz", what, reply))
        return words[-1].text

    messages: list[Message] = []
    waiting: list[str] = []
    reply = -1
    for role, content, reasoning, inline, calls in structure:
        message: Message = {"role": role}
        messages.append(message)
        if role != "assistant":
            message["content"] = word(_OTHERS.get(role, "system prompts")) if content else ""
            if role == "tool":
                message |= {"name": "act", "tool_call_id": waiting.pop(0) if waiting else "0" * 9}
            continue
        reply += 1
        if reasoning:
            message["thinking"] = message["reasoning_content"] = word(REASONING, reply)
        if content is not None:
            thought = f"<think>\n{word(REASONING, reply)}\n</think>\n\n" if inline else ""
            message["content"] = thought + word(ANSWER, reply) if content else ""
        # Mistral's templates insist on ids of nine characters.
        waiting = [f"{len(words) + number:09}" for number in range(calls)]
        for call_id in waiting:
            function = {"name": "act", "arguments": {"on": word(CALLS, reply)}}
            call = {"id": call_id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)

    tools = None
    if with_tools:
        properties = {"on": {"type": "string", "description": "what"}}
        parameters = {"type": "object", "properties": properties, "required": ["on"]}
        about = {"name": "act", "description": word("tool definitions"), "parameters": parameters}
        tools = [{"type": "function", "function": about}]
    return Probe(messages, tools, words)
