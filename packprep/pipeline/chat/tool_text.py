"""Chats that spell out in text what a template would write for tools. Each is written once."""

import json
import re
from dataclasses import replace
from typing import Any

from packprep.pipeline.chat.template import Template
from packprep.pipeline.shapes.example import Chat
from packprep.pipeline.shapes.forms import OWN_TOOLS
from packprep.pipeline.shapes.tools import read_tools

_RESULT = re.compile(r"\s*<tool_response>\n?(.*?)\n?</tool_response>\s*", re.DOTALL)


def without_repeats(chat: Chat, template: Template) -> Chat:
    """As in Hermes, whose system prompt lists the tools, and whose results carry their tags."""
    first = chat.messages[0]
    system = first["content"] if first["role"] == "system" else ""
    if "<tools>" in system and all(_is_listed(t.get("function"), system) for t in chat.tools or ()):
        chat = replace(chat, tools=None)
    tagged = [m["role"] == "tool" and "<tool_response>" in m["content"] for m in chat.messages]
    if not (any(tagged) and "<tool_response>" in template.source):
        return chat
    own = Chat([], [], chat.tools)
    for message, trainable, has_tags in zip(chat.messages, chat.trainable, tagged, strict=True):
        if has_tags and not trainable and not _RESULT.sub("", message["content"]):
            results = [message | {"content": text} for text in _RESULT.findall(message["content"])]
        else:
            results = [message]
        own.messages += results
        own.trainable += [trainable] * len(results)
    return own


def _is_listed(function: Any, system: str) -> bool:
    if not isinstance(function, dict):
        return False
    texts = [str(function.get(key) or "") for key in ("name", "description")]
    return all(text in system or json.dumps(text)[1:-1] in system for text in texts)


def with_listed_tools(chat: Chat, text: str) -> Chat | None:
    """OLMo lists the tools in a message. If its render `text` lacks them, they go the usual way."""
    for index, message in enumerate(chat.messages if chat.tools is None else ()):
        if (listed := message.get(OWN_TOOLS)) and not (isinstance(listed, str) and listed in text):
            messages = chat.messages.copy()
            messages[index] = {key: value for key, value in message.items() if key != OWN_TOOLS}
            return Chat(messages, chat.trainable, read_tools(listed, False))
    return None
