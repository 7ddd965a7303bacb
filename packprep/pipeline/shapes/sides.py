"""A record's values, by role, to its sides: one chat or completion, or the two of a pair."""

import os
import re
from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.shapes.example import Chat, Completion, Message
from packprep.pipeline.shapes.fields import describe
from packprep.pipeline.shapes.messages import read_messages
from packprep.pipeline.shapes.tools import decode_json, read_tools

_WORD_THEN_SPACE = re.compile(r"\S*\s*")


def make_chats(shape: Shape, values: dict[str, Any]) -> tuple[Chat, ...]:
    columnar = shape.columnar
    if "messages" in values:
        lead = read_messages(values["messages"], columnar)
        if len(values) == 1 and lead.messages and not shape.labelled:
            return (lead,)
    elif "prompt" in values:
        lead = _turns(values, "prompt", columnar)
    else:
        lead = Chat([], [])
        if isinstance(values["chosen"], str):
            raise RecordError(
                "strings with the prompt in both sides cannot be cut into turns; "
                "leave out --kind chat and any system column, or add --field prompt=COLUMN"
            )

    sides: tuple[Chat, ...] = (lead,)
    if "chosen" in values:
        chosen = _turns(values, "chosen", columnar)
        rejected = _turns(values, "rejected", columnar)
        sides = _pair(lead.messages, chosen, rejected, isinstance(values.get("prompt"), str))
    elif "completion" in values:
        sides = (_after(lead.messages, _turns(values, "completion", columnar)),)

    tools = read_tools(values.get("tools"), columnar)
    system = read_string(values, "system")
    judged = shape.labelled or len(sides) == 2
    for side in sides:
        if not side.messages:
            raise RecordError("the chat has no messages; remove the record")
        side.tools = tools
        if values.get("history"):
            history = _read_history(values, columnar)
            side.messages[:0] = history.messages
            side.trainable[:0] = [trained and not judged for trained in history.trainable]
        if system and side.messages[0]["role"] != "system":
            side.messages.insert(0, {"role": "system", "content": system})
            side.trainable.insert(0, False)
        if shape.labelled and "completion" not in values:
            # The label judges the reply to the last user message, not the turns before it.
            roles = [message["role"] for message in side.messages]
            start = max((i for i, role in enumerate(roles) if role == "user"), default=0)
            side.trainable[:start] = [False] * start
    return sides


def _turns(values: dict[str, Any], role: str, columnar: bool) -> Chat:
    if isinstance(values[role], list | dict):
        return read_messages(values[role], columnar)
    if role == "prompt":
        return Chat([{"role": "user", "content": _read_instruction(values)}], [False])
    return Chat([{"role": "assistant", "content": read_string(values, role)}], [True])


def _after(prompt: list[Message], reply: Chat) -> Chat:
    return Chat(prompt + reply.messages, [False] * len(prompt) + reply.trainable)


def _first_question(messages: list[Message]) -> str | None:
    return next((message["content"] for message in messages if message["role"] == "user"), None)


def _pair(prompt: list[Message], chosen: Chat, rejected: Chat, summary: bool) -> tuple[Chat, Chat]:
    """`summary`: the prompt is a string, which sides that are whole chats make redundant."""
    if not chosen.messages or not rejected.messages:
        raise RecordError("one side of the pair has no messages; remove the record")
    whole = chosen.messages[0]["role"] != "assistant"
    if whole and (summary or _first_question(prompt) == _first_question(chosen.messages)):
        prompt = []
    shared = 0
    if not prompt or whole:
        limit = min(len(chosen.messages), len(rejected.messages)) - 1
        while shared < limit and chosen.messages[shared] == rejected.messages[shared]:
            shared += 1
    # The sides may part at a tool's result; the reply then began with the call before it.
    while shared and chosen.messages[shared]["role"] == "tool":
        shared -= 1
    for side in (chosen, rejected):
        if side.messages[shared]["role"] != "assistant":
            raise RecordError(
                f"the sides of the pair part at a {side.messages[shared]['role']} message; "
                "give both the same prompt, followed by an assistant message"
            )
        side.trainable[:shared] = [False] * shared
    return _after(prompt, chosen), _after(prompt, rejected)


def make_completions(shape: Shape, values: dict[str, Any]) -> tuple[Completion, ...]:
    if read_tools(values.get("tools"), False):
        raise RecordError("plain text has no place for tools; use --kind chat")
    replies = [read_string(values, r) for r in ("completion", "chosen", "rejected") if r in values]
    if "prompt" in values:
        prompt = _read_instruction(values)
    else:
        prompt, *replies = _split_shared(*replies)
    earlier = [message.get("content") for message in _read_history(values, False).messages]
    prompt = "\n\n".join(filter(None, [read_string(values, "system"), *earlier, prompt]))
    if shape.instruction and prompt and not prompt[-1].isspace():
        prompt += "\n\n"
    return tuple(Completion(prompt, reply) for reply in replies)


def _split_shared(chosen: str, rejected: str) -> tuple[str, str, str]:
    """The prompt is what both strings start with, back to the end of a whole word."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are not paths)
    partial = _WORD_THEN_SPACE.match(shared[::-1])
    # Scripts without spaces have no word to go back to.
    cut = len(shared) - (partial.end() if partial else 0) or len(shared)
    if cut == 0 and chosen != rejected:
        raise RecordError(
            "chosen and rejected do not start with the same prompt; "
            "name the prompt's column with --field prompt=COLUMN"
        )
    return chosen[:cut], chosen[cut:], rejected[cut:]


def read_string(values: dict[str, Any], role: str) -> str:
    value = values.get(role)
    # Tables write an empty cell as NaN.
    if value is None or value != value:
        return ""
    if not isinstance(value, str) and type(value) not in (int, float):
        raise RecordError(f"the {role} is {describe(value)}; write it as a string")
    return str(value)


def _read_instruction(values: dict[str, Any]) -> str:
    prompt, extra = read_string(values, "prompt"), read_string(values, "input")
    return f"{prompt}\n\n{extra}" if prompt and extra else prompt or extra


def _read_history(values: dict[str, Any], columnar: bool) -> Chat:
    history = values.get("history") or []
    if isinstance(history, str):
        history = decode_json(history, "the history")
    if isinstance(history, list) and not any(isinstance(turn, dict) for turn in history):
        if not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in history):
            raise RecordError("the history must be a list of [prompt, response] pairs; correct it")
        history = [
            {"role": role, "content": content}
            for turn in history
            for role, content in zip(("user", "assistant"), turn, strict=True)
        ]
    return read_messages(history, columnar)
