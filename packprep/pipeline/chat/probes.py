"""Learns how a template behaves from probes: made-up chats in which every field is a unique word.

The probe (USER, REPLY) may come out as <user>zq0qz<eos><assistant>zq1qz<eos>. That shows where the
template puts each field, and which fields it drops.

The first thing to learn is the form in which the template reads its messages. `AdaptedTemplate`
gives them to it in that form, so that the rest of the package knows only one.
"""

import copy
import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from packprep.images.placement import PART_BREAK, RESERVED_CHARACTER, STAND_IN
from packprep.pipeline.chat.blanks import write_value
from packprep.pipeline.chat.template import ChatTemplate, TemplateFailure, TemplateOutput
from packprep.pipeline.records.example import Chat, Message
from packprep.pipeline.records.forms import MESSAGE_TOOLS_KEY
from packprep.pipeline.records.tools import read_tools

# What a field of a chat can hold, in the words that warnings use.
ANSWER = "assistant text"
REASONING = "reasoning"
CALLS = "tool calls"
RESULTS = "tool results"
_CONTENT_BY_ROLE = {"user": "user messages", "tool": RESULTS}

PROBE_WORD = re.compile(r"zq\d+qz")


class MessageTraits(NamedTuple):
    """What a template's branches usually depend on: all of a message but its words."""

    role: str
    # False if the content is empty, and None if the message has no such key.
    has_content: bool | None = True
    has_reasoning: bool = False
    # Whether the content holds reasoning between <think> tags.
    has_inline_reasoning: bool = False
    call_count: int = 0


ChatTraits = tuple[MessageTraits, ...]

USER = MessageTraits("user")
REPLY = MessageTraits("assistant")
REASONED_REPLY = MessageTraits("assistant", has_reasoning=True)
CALL = MessageTraits("assistant", has_content=False, call_count=1)
RESULT = MessageTraits("tool")

# Looking a named tuple up is several times as quick as making one.
_cached_traits = lru_cache(maxsize=1024)(MessageTraits)


def traits_of(chat: Chat) -> ChatTraits:
    """Returns what a probe must have in common with this chat to be treated like it."""
    traits = []
    for message in chat.messages:
        role, content = message["role"], message.get("content")
        has_inline = role == "assistant" and content is not None and "</think>" in content
        if content and len(message) == 2 and not has_inline:
            traits.append(_cached_traits(role))  # Nearly every message is just a role and a text.
            continue
        has_content = None if content is None else bool(content)
        has_reasoning = "reasoning_content" in message
        call_count = len(message["tool_calls"]) if "tool_calls" in message else 0
        traits.append(_cached_traits(role, has_content, has_reasoning, has_inline, call_count))
    return tuple(traits)


def assistant_indexes(chat: Chat) -> list[int]:
    """Returns the index of each assistant message. A turn's number is its place in this list."""
    return [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]


class ProbeWord(NamedTuple):
    """The unique word that fills one field of a probe."""

    text: str
    # What the field holds, such as ANSWER.
    field: str
    # The number of the assistant turn that it belongs to, if it belongs to one.
    turn: int | None


@dataclass
class Probe:
    """A made-up chat, and what the template wrote for it."""

    chat: Chat
    words: list[ProbeWord]
    # None if the template failed.
    output: TemplateOutput | None = None

    @property
    def text(self) -> str:
        return self.output.text if self.output else ""

    @property
    def chat_bytes(self) -> int:
        return 100 * len(self.words)

    def last_word(self, field: str) -> str:
        """Returns the word of the last such field."""
        return [word.text for word in self.words if word.field == field][-1]

    def reply_text(self, turn: int) -> str:
        """Returns what the watched loop wrote for that assistant turn, if anything."""
        if not (self.output and self.output.replies):
            return ""
        start, end = self.output.replies[turn]
        return self.text[start:end]

    def text_around(self, field: str, turn: int = -1) -> tuple[str, str] | None:
        """Returns the turn's text before and after the last such field, if it is written there."""
        before, word, after = self.reply_text(turn).partition(self.last_word(field))
        return (before, after) if word else None


def _make_probe(traits: ChatTraits, with_tools: bool) -> Probe:
    words: list[ProbeWord] = []
    messages: list[Message] = []
    unanswered_ids: list[str] = []
    turn = 0
    for message_traits in traits:
        call_id = unanswered_ids.pop(0) if message_traits.role == "tool" and unanswered_ids else ""
        message, new_words = _probe_message(message_traits, len(words), turn, call_id)
        messages.append(message)
        words += new_words
        if message_traits.role == "assistant":
            turn += 1
            unanswered_ids = [call["id"] for call in message.get("tool_calls", ())]

    tools = None
    if with_tools:
        properties = {"on": {"type": "string", "description": "what"}}
        parameters = {"type": "object", "properties": properties, "required": ["on"]}
        words.append(ProbeWord(f"zq{len(words)}qz", "tool definitions", None))
        function = {"name": "act", "description": words[-1].text, "parameters": parameters}
        tools = [{"type": "function", "function": function}]
    return Probe(Chat(messages, [], tools), words)


@lru_cache(maxsize=8192)
def _probe_message(
    traits: MessageTraits, words_before: int, turns_before: int, answered_id: str
) -> tuple[Message, list[ProbeWord]]:
    """Returns one message and its words. Long probes share most of these, so none may change."""
    words: list[ProbeWord] = []

    def new_word(field: str) -> str:
        turn = turns_before if traits.role == "assistant" else None
        words.append(ProbeWord(f"zq{words_before + len(words)}qz", field, turn))
        return words[-1].text

    message: Message = {"role": traits.role}
    if traits.role != "assistant":
        field = _CONTENT_BY_ROLE.get(traits.role, "system prompts")
        message["content"] = new_word(field) if traits.has_content else ""
        if traits.role == "tool":
            message |= {"name": "act", "tool_call_id": answered_id or "0" * 9}
        return message, words

    if traits.has_reasoning:
        message["thinking"] = message["reasoning_content"] = new_word(REASONING)
    if traits.has_inline_reasoning:
        message["content"] = f"<think>\n{new_word(REASONING)}\n</think>\n\n{new_word(ANSWER)}"
    elif traits.has_content is not None:
        message["content"] = new_word(ANSWER) if traits.has_content else ""
    for _ in range(traits.call_count):
        # Mistral's templates insist on ids of nine characters.
        call_id = f"{words_before + len(words):09}"
        function = {"name": "act", "arguments": {"on": new_word(CALLS)}}
        call = {"id": call_id, "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(call)
    return message, words


class AdaptedTemplate:
    """A template that takes messages in packprep's form, whichever form it was written for.

    A message is changed only where the usual form makes the template fail or lose text.
    """

    def __init__(self, jinja: ChatTemplate, with_tools: bool, with_images: bool) -> None:
        self.jinja = jinja
        self._with_tools = with_tools
        self._with_images = with_images
        self._wants_parts = False
        self._wants_json_arguments = False
        self._wants_environment_role = False
        self._wants_content = False
        self._learn_form()

    def _learn_form(self) -> None:
        """Switches a change on to try it, and leaves it on only if a probe then comes out right."""
        answering = self.probe((USER, REPLY))
        answer = answering.last_word(ANSWER)
        if answer not in answering.text:
            self._wants_parts = True
            self._wants_parts = answer in self.probe((USER, REPLY)).text

        tool_use = (USER, CALL, RESULT, REPLY)
        calling = self.probe(tool_use)
        arguments = {"on": calling.last_word(CALLS)}
        if not calling.text or str(arguments) in calling.text:
            self._wants_json_arguments = True
            self._wants_json_arguments = json.dumps(arguments) in self.probe(tool_use).text

        # This is OLMo's name for the role of tools.
        if "environment" in self.jinja.names and calling.last_word(RESULTS) not in calling.text:
            self._wants_environment_role = True

        # For a call without content, some templates fail and some write "None".
        with_content = self.probe(tool_use).text
        without = self.probe((USER, CALL._replace(has_content=None), RESULT, REPLY)).text
        self._wants_content = not without or without.count("None") > with_content.count("None")

    def with_variables(self, variables: dict[str, Any]) -> "AdaptedTemplate":
        """Returns a copy that has these variables, and takes messages in the same form."""
        template = copy.copy(self)
        template.jinja = self.jinja.with_variables(variables)
        return template

    def render(
        self, chat: Chat, chat_bytes: int, generation_prompt: bool = False
    ) -> TemplateOutput:
        """Runs the template on the adapted chat."""
        messages = self.adapt(chat.messages)
        return self.jinja.render(messages, chat.tools, chat_bytes, generation_prompt)

    def probe(self, traits: ChatTraits, generation_prompt: bool = False) -> Probe:
        """Makes up a chat with these traits, and runs the template on it."""
        probe = _make_probe(traits, self._with_tools)
        with suppress(TemplateFailure):
            probe.output = self.render(probe.chat, probe.chat_bytes, generation_prompt)
        return probe

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Returns the messages in the form that the template reads."""
        if (
            self._with_images
            or self._wants_parts
            or self._wants_json_arguments
            or self._wants_environment_role
            or self._wants_content
        ):
            return [self._adapt_message(message) for message in messages]
        return messages

    def _adapt_message(self, message: Message) -> Message:
        if self._wants_environment_role and message["role"] == "tool":
            message = message | {"role": "environment"}
        if self._wants_content and "content" not in message:
            message = message | {"content": ""}
        if self._with_images and RESERVED_CHARACTER in message.get("content", ""):
            message = message | {"content": _text_and_image_parts(message["content"])}
        elif self._wants_parts and "content" in message:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if self._wants_json_arguments and "tool_calls" in message:
            calls = [_with_json_arguments(call) for call in message["tool_calls"]]
            message = message | {"tool_calls": calls}
        return message


def _text_and_image_parts(content: str) -> list[dict[str, str]]:
    """Splits a content at its stand-ins, into the parts that a processor's template reads."""
    parts = []
    # The pattern captures a stand-in's number, so every second item is a text.
    for number, between_images in enumerate(STAND_IN.split(content)[::2]):
        if number > 0:
            parts.append({"type": "image"})
        texts = between_images.split(PART_BREAK)
        parts += [{"type": "text", "text": text} for text in texts if text]
    return parts


_arguments_to_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = write_value(_arguments_to_json, call["function"]["arguments"])
    return call | {"function": call["function"] | {"arguments": arguments}}


# Some records spell out in their text what a template would write for tools. It must appear once.

_TAGGED_RESULT = re.compile(r"\s*<tool_response>\n?(.*?)\n?</tool_response>\s*", re.DOTALL)


def without_repeated_tool_text(chat: Chat, template: ChatTemplate) -> Chat:
    """Removes what the template would write a second time. If nothing is, returns the same chat.

    In the Hermes format, the system prompt lists the tools, and each result carries its tags.
    """
    first = chat.messages[0]
    system = first["content"] if first["role"] == "system" else ""
    if "<tools>" in system and all(_is_listed(tool, system) for tool in chat.tools or ()):
        chat = replace(chat, tools=None)
    if "<tool_response>" not in template.source or not any(map(_has_result_tags, chat.messages)):
        return chat

    untagged = Chat([], [], chat.tools)
    for message, trainable in zip(chat.messages, chat.trainable, strict=True):
        contents = []
        if _has_result_tags(message) and not trainable:
            contents = _TAGGED_RESULT.findall(message["content"])
        if contents and not _TAGGED_RESULT.sub("", message["content"]):
            untagged.messages += [message | {"content": content} for content in contents]
            untagged.trainable += [trainable] * len(contents)
        else:
            untagged.messages.append(message)
            untagged.trainable.append(trainable)
    return untagged


def _has_result_tags(message: Message) -> bool:
    return message["role"] == "tool" and "<tool_response>" in message["content"]


def _is_listed(tool: dict[str, Any], system: str) -> bool:
    function = tool.get("function")
    if not isinstance(function, dict):
        return False
    texts = [str(function.get(key) or "") for key in ("name", "description")]
    return all(text in system or json.dumps(text)[1:-1] in system for text in texts)


def with_tools_from_message(chat: Chat, text: str) -> Chat | None:
    """Makes the tools that a message lists the chat's tools, if its `text` does not show them.

    OLMo's records list their tools in a message, where only OLMo's templates look for them.
    Returns None if there are none to move.
    """
    if chat.tools is not None:
        return None
    for index, message in enumerate(chat.messages):
        listed = message.get(MESSAGE_TOOLS_KEY)
        if listed and not (isinstance(listed, str) and listed in text):
            messages = chat.messages.copy()
            messages[index] = {
                key: value for key, value in message.items() if key != MESSAGE_TOOLS_KEY
            }
            return Chat(messages, chat.trainable, read_tools(listed, False))
    return None
