"""A record of a known shape to a sample."""

import os
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.shapes.columns import WHOLE_RECORD, describe, fold, getter, might_hold
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.shapes.messages import MEDIA, read_messages, refuse_media
from packprep.pipeline.shapes.roles import BODY_ROLES, ROLES
from packprep.pipeline.shapes.sample import Chat, Completion, Message, Sample
from packprep.pipeline.shapes.survey import as_label
from packprep.pipeline.shapes.tools import decode_json, read_tools

_WORD_THEN_SPACE = re.compile(r"\S*\s*")
_MEDIA_COLUMNS = MEDIA | {name.title() for name in MEDIA} | {name.upper() for name in MEDIA}


def parse(shape: Shape, record: Any) -> Sample:
    """Raises RecordError for a record that does not have the shape, or that holds media."""
    keys = tuple(record) if isinstance(record, dict) else None
    getters, media = _where_to_look(tuple(shape.columns.items()), keys)
    for key in media:
        if record[key]:
            raise refuse_media(f"the field {key!r}")
    values = {}
    for role, get in getters:
        value = values[role] = get(record)
        if value is None and role in BODY_ROLES:
            raise RecordError(
                f"the field {shape.columns[role]!r} is missing or null; "
                f"add it, or name another with --field {role}=COLUMN"
            )
        if isinstance(value, str) and (role == "messages" or role in shape.encoded):
            values[role] = decode_json(value, f"the field {shape.columns[role]!r}")
    if shape.prompt_repeated:
        prompt = _string(values, "prompt")
        for role in ("chosen", "rejected"):
            values[role] = _string(values, role).removeprefix(prompt)

    sides: tuple[Chat | Completion, ...]
    try:
        sides = (
            _chats(shape, values) if shape.templated else _completions(values, shape.instruction)
        )
    except RecursionError:
        raise RecordError("the record is nested too deeply; flatten its tools or calls") from None
    if not shape.labelled:
        if isinstance(values.get("label"), bool):
            raise RecordError(
                "this record has a label, but the first records of the file have none; "
                "label them all, or ignore labels with --field label=none"
            )
        return Sample(sides)
    desirable = as_label(values.get("label"))
    if desirable is None:
        raise RecordError(
            f"the label in {shape.columns['label']!r} is {values.get('label')!r}; use true or false"
        )
    return Sample(sides, desirable)


@lru_cache(maxsize=256)
def _where_to_look(
    columns: tuple[tuple[str, str], ...], keys: tuple[Any, ...] | None
) -> tuple[list[tuple[str, Callable[[Any], Any]]], list[str]]:
    """For records with these keys: a getter for each role that counts, and the keys of media."""
    getters = []
    for role, column in sorted(columns, key=lambda pair: ROLES.index(pair[0])):
        absent = keys is not None and column != WHOLE_RECORD and not might_hold(keys, fold(column))
        if role in BODY_ROLES or not (absent or role == "id"):
            getters.append((role, getter(column)))
    return getters, [key for key in keys or () if key in _MEDIA_COLUMNS]


def _string(values: dict[str, Any], role: str) -> str:
    value = values.get(role)
    # Tables write an empty cell as NaN.
    if value is None or value != value:
        return ""
    if not isinstance(value, str) and type(value) not in (int, float):
        raise RecordError(f"the {role} is {describe(value)}; write it as a string")
    return str(value)


def _instruction(values: dict[str, Any]) -> str:
    prompt, extra = _string(values, "prompt"), _string(values, "input")
    return f"{prompt}\n\n{extra}" if prompt and extra else prompt or extra


def _history(values: dict[str, Any], columnar: bool) -> Chat:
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


def _completions(values: dict[str, Any], instruction: bool) -> tuple[Completion, ...]:
    if read_tools(values.get("tools"), False):
        raise RecordError("plain text has no place for tools; use --kind chat")
    replies = [_string(values, r) for r in ("completion", "chosen", "rejected") if r in values]
    if "prompt" in values:
        prompt = _instruction(values)
    else:
        prompt, *replies = _split_shared(*replies)
    earlier = [message.get("content") for message in _history(values, False).messages]
    prompt = "\n\n".join(filter(None, [_string(values, "system"), *earlier, prompt]))
    if instruction and prompt and not prompt[-1].isspace():
        prompt += "\n\n"
    return tuple(Completion(prompt, reply) for reply in replies)


def _turns(values: dict[str, Any], role: str, speaker: str, columnar: bool) -> Chat:
    if isinstance(values[role], list | dict):
        return read_messages(values[role], columnar)
    content = _instruction(values) if role == "prompt" else _string(values, role)
    return Chat([{"role": speaker, "content": content}], [speaker == "assistant"])


def _chats(shape: Shape, values: dict[str, Any]) -> tuple[Chat, ...]:
    columnar = shape.columnar
    if "messages" in values:
        lead = read_messages(values["messages"], columnar)
        if len(values) == 1 and lead.messages and not shape.labelled:
            return (lead,)
    elif "prompt" in values:
        lead = _turns(values, "prompt", "user", columnar)
    else:
        lead = Chat([], [])
        if isinstance(values["chosen"], str):
            raise RecordError(
                "strings with the prompt in both sides cannot be cut into turns; "
                "leave out --kind chat and any system column, or add --field prompt=COLUMN"
            )

    sides: tuple[Chat, ...] = (lead,)
    if "chosen" in values:
        chosen, rejected = (
            _turns(values, r, "assistant", columnar) for r in ("chosen", "rejected")
        )
        sides = _pair(lead.messages, chosen, rejected, isinstance(values.get("prompt"), str))
    elif "completion" in values:
        sides = (_after(lead.messages, _turns(values, "completion", "assistant", columnar)),)

    tools = read_tools(values.get("tools"), columnar)
    system = _string(values, "system")
    judged = shape.labelled or len(sides) == 2
    for side in sides:
        if not side.messages:
            raise RecordError("the chat has no messages; remove the record")
        side.tools = tools
        if values.get("history"):
            history = _history(values, columnar)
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
