"""Takes a chat apart into its outline and its words, and makes a chat of blanks from an outline.

    {"role": "assistant", "content": "<think>\\nHm.\\n</think>No."}
    -> the outline "<think>\\n_\\n</think>_", and the texts "Hm." and "No."

Chats with the same outline differ only in what blanks can stand for. An outline is a string with
gaps, the type of a value that is left out whole, or a tuple: a type, then what it is made of.
"""

import marshal
from collections.abc import Iterator
from itertools import count
from typing import Any

from packprep.pipeline.chat.blanks import Assumptions, BlankValue, Peek
from packprep.pipeline.shapes.example import Chat, Message
from packprep.pipeline.shapes.forms import OWN_TOOLS, PYTHON_CALLS

# Each takes the next text, and only the first shows it. Valid text holds neither.
_GAP, _HIDDEN = "\ud800", "\ud801"
_OPEN, _CLOSE = "<think>", "</think>"
_LONGEST_EDGE = 4


class Outline:
    """Tools and the arguments of calls are left out whole, unless they are to be `spelled` out.

    Then the tools stay as they are, and only each argument's value is left out.
    """

    __slots__ = ("_spelled", "key", "texts", "values")

    def __init__(self, chat: Chat, spelled: bool) -> None:
        self._spelled = spelled
        self.texts: list[str] = []
        self.values: list[Any] = []
        messages: list[Any] = []
        for message in chat.messages:
            content = message.get("content")
            # Nearly every message. Looking for one character is many times quicker.
            if content and len(message) == 2 and not ("<" in content and _CLOSE in content):
                messages.append(message["role"])
                self.texts.append(content)
            else:
                messages.append(self._message(message))
        tools = chat.tools and (_exactly if spelled else self._listed)(chat.tools)
        self.key = (tools, *messages)

    def _listed(self, tools: list[dict[str, Any]]) -> tuple[Any, ...]:
        return list, *map(self._value, tools)

    def _message(self, message: Message) -> tuple[Any, ...]:
        parts: list[Any] = [dict]
        for key, value in message.items():
            if key == "role":
                parts += key, value
            elif key == "tool_calls" and type(value) is list:
                parts += key, (list, *map(self._call, value))
            elif type(value) is not str or key in (OWN_TOOLS, PYTHON_CALLS):
                raise Peek
            else:
                parts += key, value and self._text(value)
        return tuple(parts)

    def _call(self, call: dict[str, Any]) -> tuple[Any, ...]:
        """As `read_call` makes it."""
        lead = ("id", self._value(call["id"])) if "id" in call else ()
        name, arguments = self._value(call["function"]["name"]), call["function"]["arguments"]
        if self._spelled:
            own = (part for key, value in arguments.items() for part in (key, self._value(value)))
            if not all(type(key) is str for key in arguments):
                raise Peek
            outline = (dict, *own)
        else:
            outline = self._value(arguments)
        function = (dict, "name", name, "arguments", outline)
        return dict, *lead, "type", "function", "function", function

    def _value(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            self.texts += [value] * bool(value)
            return value and _GAP
        if value and kind in (dict, list, int, float):
            self.values.append(value)
            return kind
        return _exactly(value)

    def _text(self, text: str) -> str:
        """Templates strip white space and act on the tags of reasoning, so those are outline."""
        if not (text[0].isspace() or text[-1].isspace() or _CLOSE in text):
            self.texts.append(text)
            return _GAP
        self.texts.append(text)  # A control token may lie across its parts.
        before, close, after = text.partition(_CLOSE)
        opening = _OPEN * before.startswith(_OPEN)
        thought = self._stripped(before[len(opening) :])
        return _HIDDEN + opening + thought + close + self._stripped(after)

    def _stripped(self, text: str) -> str:
        start = min(len(text) - len(text.lstrip()), _LONGEST_EDGE)
        stop = max(len(text.rstrip()), len(text) - _LONGEST_EDGE, start)
        self.texts += [text[start:stop]] * (start < stop)
        return text[:start] + _GAP * (start < stop) + text[stop:]

    def with_blanks(self, chat: Chat, assumed: Assumptions) -> Chat:
        """Blanks are numbered as the `texts` are, and blank values as the `values`."""
        tools, *messages = self.key
        plain = [(dict, "role", m, "content", _GAP) if type(m) is str else m for m in messages]
        numbers = count(), count()
        made = [
            _build(outline, assumed, *numbers) for outline in [*plain, tools or _exactly(tools)]
        ]
        return Chat(made[:-1], chat.trainable, made[-1])


def _exactly(value: Any) -> bytes:
    """Tells 0 from False and 0.0, and is several times as quick as JSON."""
    try:
        return marshal.dumps(value, 2)
    except ValueError:
        raise Peek from None


def _build(outline: Any, assumed: Assumptions, texts: Iterator[int], values: Iterator[int]) -> Any:
    if isinstance(outline, bytes):
        return marshal.loads(outline)
    if isinstance(outline, type):
        return BlankValue(next(values), outline, assumed)
    if isinstance(outline, str):
        if outline.startswith(_HIDDEN):
            next(texts)
        first, *rest = outline.removeprefix(_HIDDEN).split(_GAP)
        blanks = (assumed.blank(next(texts)).outline + part for part in rest)
        return assumed.text(first + "".join(blanks))
    kind, *parts = outline
    if kind is list:
        return [_build(part, assumed, texts, values) for part in parts]
    built = (_build(part, assumed, texts, values) for part in parts[1::2])
    return dict(zip(parts[::2], built, strict=True))
