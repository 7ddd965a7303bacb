"""The values of a record, by role, to one chat or to the two of a pair."""

from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.shapes.example import Chat, Message
from packprep.pipeline.shapes.messages import read_messages
from packprep.pipeline.shapes.tools import read_tools
from packprep.pipeline.shapes.values import read_history, read_instruction, read_string


def make_chats(shape: Shape, values: dict[str, Any]) -> tuple[Chat, ...]:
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
    system = read_string(values, "system")
    judged = shape.labelled or len(sides) == 2
    for side in sides:
        if not side.messages:
            raise RecordError("the chat has no messages; remove the record")
        side.tools = tools
        if values.get("history"):
            history = read_history(values, columnar)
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


def _turns(values: dict[str, Any], role: str, speaker: str, columnar: bool) -> Chat:
    if isinstance(values[role], list | dict):
        return read_messages(values[role], columnar)
    content = read_instruction(values) if role == "prompt" else read_string(values, role)
    return Chat([{"role": speaker, "content": content}], [speaker == "assistant"])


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
