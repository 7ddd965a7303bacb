"""A record's values, by role, to the sides that go through the template: a chat, pair or group."""

from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.shapes.content import is_setting
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.shapes.example import Chat, Message
from packprep.pipeline.shapes.forms import ARGUMENTS
from packprep.pipeline.shapes.keys import Keys, Reading
from packprep.pipeline.shapes.messages import is_message, read_messages
from packprep.pipeline.shapes.structured import decoded_or_same
from packprep.pipeline.shapes.tools import read_tools
from packprep.pipeline.shapes.values import Values


def make_chats(shape: Shape, values: Values, reading: Reading) -> tuple[Chat, ...]:
    if len(values) == 1 and type(values.get("messages")) is list and not shape.labelled:
        # The usual record, which has nothing else
        chat = read_messages(values["messages"], reading, values.columns["messages"])
        if chat.messages:
            values.clear()
            return (chat,)
    tools = read_tools(values.pop("tools"), reading.columnar) if "tools" in values else None
    summary = isinstance(values.get("prompt"), str)
    if "messages" in values:
        lead = _turns(values, "messages", reading, tools)
    elif "prompt" in values:
        lead = _turns(values, "prompt", reading, tools)
    else:
        lead = Chat([], [])
        if isinstance(values["chosen"], str):
            raise RecordError(
                "strings with the prompt in both sides cannot be cut into turns; "
                "leave out --kind chat and any system column, or add --field prompt=COLUMN"
            )

    sides: tuple[Chat, ...] = (lead,)
    if "chosen" in values:
        chosen, rejected = (_turns(values, role, reading, tools) for role in ("chosen", "rejected"))
        prompt, needless = _prompt_before(lead.messages, chosen, summary)
        if needless:
            reading.unread.append(
                (values.columns.get("prompt") or values.columns["messages"], needless)
            )
        sides = _pair(prompt, chosen, rejected)
    elif "completion" in values or shape.grouped:
        holders = values.take_completions() if shape.grouped else [values]
        prompt = lead.messages
        if "messages" in values.columns and shape.grouped and _ends_in_answer(prompt):
            # The completions take the place of the chat's own answer.
            reading.unread.append((values.columns["messages"], prompt[-1:]))
            prompt = prompt[:-1]
        replies = (_turns(own, "completion", reading, tools) for own in holders)
        sides = tuple(_after(prompt, _without(prompt, reply)) for reply in replies)
    elif shape.labelled:
        # The label judges the reply to the last user message, not the turns before it.
        start = _reply_start(lead.messages)
        lead.trainable[:start] = [False] * start

    history, system = values.take_history(reading), values.take_system(reading)
    if shape.labelled or shape.grouped or len(sides) == 2:
        history.trainable = [False] * len(history.messages)
    for side in sides:
        if not side.messages:
            raise RecordError("the chat has no messages; remove the record")
        side.tools = tools or side.tools or lead.tools
        start = int(side.messages[0]["role"] == "system")
        side.messages[start:start], side.trainable[start:start] = (
            history.messages,
            history.trainable,
        )
        if system and side.messages[0]["role"] != "system":
            side.messages.insert(0, {"role": "system", "content": system})
            side.trainable.insert(0, False)
        elif system and side.messages[0]["content"] != system:
            reading.unread.append((values.columns["system"], system))
    _add_reasoning(values, sides[0])
    return sides


def _turns(values: Values, role: str, reading: Reading, tools: Any) -> Chat:
    value, path = values[role], values.columns[role]
    if tools and role not in ("messages", "prompt") and _are_calls(decoded_or_same(value), tools):
        value = {"role": "assistant", "tool_calls": value}
    if role == "messages" or isinstance(value, list | dict):
        del values[role]
        if type(value) is not dict or "messages" not in value or is_message(value):
            return read_messages(value, reading, path)
        keys = Keys(value, path)
        chat = read_messages(keys.take(("messages",)), reading, f"{path}.messages")
        chat.tools = None if tools else read_tools(keys.take(("tools",)), reading.columnar)
        keys.leave_to(reading.unread)
        return chat
    if role == "prompt":
        question = values.take_instruction()
        if not question.strip():
            reading.unasked.append(path)
        return Chat([{"role": "user", "content": question}], [False])
    text = values.take_text(role)
    if missing := role == "completion" and not text.strip():
        reading.unanswered.append(path)
    return Chat([{"role": "assistant", "content": text}], [not missing])


def _are_calls(value: Any, tools: list[dict[str, Any]]) -> bool:
    """As in xLAM, whose answers are [{"name": "tide", "arguments": {...}}]"""
    known = [tool["function"].get("name") for tool in tools if type(tool.get("function")) is dict]
    return (
        isinstance(value, list)
        and bool(value)
        and all(type(c) is dict and c.get("name") in known and c.keys() & ARGUMENTS for c in value)
    )


def _add_reasoning(values: Values, chat: Chat) -> None:
    """A record's reasoning is its last answer's, unless that has its own."""
    reasoning, last = values.get("reasoning"), chat.messages[-1]
    if isinstance(reasoning, str) and not is_setting(reasoning) and last["role"] == "assistant":
        own = "reasoning_content" in last or "</think>" in last.get("content", "")
        if not own:
            last["thinking"] = last["reasoning_content"] = values.pop("reasoning")


def _after(prompt: list[Message], reply: Chat) -> Chat:
    return Chat(prompt + reply.messages, [False] * len(prompt) + reply.trainable, reply.tools)


def _without(prompt: list[Message], reply: Chat) -> Chat:
    """A reply may be the whole chat, or the chat without its system prompt."""
    for start in range(len(prompt)):
        size = len(prompt) - start
        if prompt[start]["role"] != "assistant" and prompt[start:] == reply.messages[:size]:
            return Chat(reply.messages[size:], reply.trainable[size:], reply.tools)
    return reply


def _ends_in_answer(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] == "assistant"


def _first_question(messages: list[Message]) -> str | None:
    return next((message["content"] for message in messages if message["role"] == "user"), None)


def _reply_start(messages: list[Message]) -> int:
    return max(
        (i + 1 for i, message in enumerate(messages) if message["role"] == "user"), default=0
    )


def _prompt_before(
    prompt: list[Message], chosen: Chat, summary: bool
) -> tuple[list[Message], list[Message]]:
    """What of the prompt the sides lack, and what they replace. A `summary` is a string."""
    messages = chosen.messages
    if not messages or messages[0]["role"] == "assistant":
        return prompt, []
    for start in range(len(prompt)):
        if prompt[start:] == messages[: len(prompt) - start]:
            return prompt[:start], []
    if summary or _first_question(prompt) == _first_question(messages):
        return [], [message for message in prompt if message not in messages]
    return prompt, []


def _pair(prompt: list[Message], chosen: Chat, rejected: Chat) -> tuple[Chat, Chat]:
    if not chosen.messages or not rejected.messages:
        raise RecordError("one side of the pair has no messages; remove the record")
    if not prompt and not _reply_start(rejected.messages):
        # As in ms-swift, it takes the place of the last reply.
        rejected = _after(chosen.messages[: _reply_start(chosen.messages)], rejected)
    shared = 0
    if not prompt or chosen.messages[0]["role"] != "assistant":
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
