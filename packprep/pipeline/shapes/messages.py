"""Messages in any dialect (OpenAI, ShareGPT, typed parts) to the one that templates read."""

import json
from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.options import fold
from packprep.pipeline.shapes.example import Chat, Message
from packprep.pipeline.shapes.fields import describe
from packprep.pipeline.shapes.tools import read_calls

_SPEAKERS = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
}
_ROLES = {name: role for role, names in _SPEAKERS.items() for name in names}
_CALLERS = ("function_call", "tool_call")
_REASONING = ("reasoning_content", "thinking", "reasoning")
_WEIGHTS = ("weight", "loss_weight")
_KNOWN = {"role", "from", "content", "value", "text", "tool_calls", "function_call"}
_KNOWN |= {*_REASONING, *_WEIGHTS}
_TEXT_PARTS = ("text", "input_text", "output_text")
MEDIA = frozenset(("image", "images", "image_url", "audio", "audios", "video", "videos"))


def refuse_media(what: str) -> RecordError:
    return RecordError(
        f"the chat holds {what}, and only text can be packed; "
        "remove the media, or leave such records out with --on-bad-record skip"
    )


def read_messages(value: Any, columnar: bool) -> Chat:
    if isinstance(value, dict):
        value = [value]
    elif not isinstance(value, list):
        raise RecordError(
            f"the messages are {describe(value)}; write a list of objects with role and content"
        )
    messages, trainable = [], []
    for raw in value:
        if type(raw) is dict and len(raw) == 2:
            # Nearly every message is just a known speaker and a string.
            speaker = raw.get("role") or raw.get("from")
            content = raw.get("content") or raw.get("value")
            if type(content) is str and type(speaker) is str and speaker in _ROLES:
                role = _ROLES[speaker]
                messages.append({"role": role, "content": content})
                trainable.append(role == "assistant")
                continue
        try:
            message, trained = _read_message(raw, columnar)
        except RecordError as error:
            raise RecordError(f"message {len(messages) + 1}: {error}") from None
        messages.append(message)
        trainable.append(trained)
    return Chat(messages, trainable)


def _read_message(raw: Any, columnar: bool) -> tuple[Message, bool]:
    if not isinstance(raw, dict):
        raise RecordError(f"it is {describe(raw)}; write an object with role and content")
    given, extras = {}, {}
    for key, value in raw.items():
        if value is not None:
            name = key if key in _KNOWN else fold(key)
            if name in _KNOWN:
                given[name] = value
            elif name not in MEDIA:
                extras[key] = value
            elif value:
                raise refuse_media(repr(key))

    speaker = given.get("role", given.get("from"))
    name = fold(speaker)
    role = "assistant" if name in _CALLERS else _ROLES.get(name)
    if role is None:
        found = "it has no role" if speaker is None else f"the role {speaker!r} is not known"
        raise RecordError(f"{found}; use system, user, assistant or tool")

    content = given.get("content", given.get("value", given.get("text")))
    reasoning = next((given[key] for key in _REASONING if given.get(key)), "")
    if not isinstance(reasoning, str):
        raise RecordError(f"its reasoning is {describe(reasoning)}; write it as a string")
    listed = given.get("tool_calls") or given.get("function_call")
    calls = read_calls(listed, columnar) if listed else []
    if name in _CALLERS and content:
        content, calls = None, calls + read_calls(content, columnar)
    elif content is None:
        if extras and not (calls or reasoning or role == "tool"):
            raise RecordError(f"it has no content, only {', '.join(extras)}; name the text content")
        # Some templates write an empty text block for empty content, and none for absent.
        content = None if calls else ""
    elif role == "tool" and not isinstance(content, str) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list | dict):
        content, thoughts, more = _read_parts(content, columnar)
        reasoning, calls = reasoning + thoughts, calls + more
        content = None if calls and not content else content
    elif type(content) in (int, float):
        content = str(content)
    elif not isinstance(content, str):
        raise RecordError(f"its content is {describe(content)}; write a string or typed parts")

    message = {"role": role} | ({} if content is None else {"content": content}) | extras
    if role != "assistant":
        if calls:
            raise RecordError(f"a {role} message has tool calls; give them to the assistant")
        return message, False
    if reasoning:
        # Templates disagree on the name; transformers fills these two as well.
        message |= dict.fromkeys(("thinking", "reasoning_content"), reasoning)
        if "reasoning" in given:
            message["reasoning"] = reasoning
    if calls:
        message["tool_calls"] = calls
    weight = next((given[key] for key in _WEIGHTS if key in given), 1)
    if weight not in (0, 1):
        raise RecordError(f"its weight is {weight!r}, but a token is trained or not; use 0 or 1")
    return message, weight == 1


def _is_parts(content: Any) -> bool:
    """Tells typed parts from a tool's own JSON result."""
    kinds = (*_TEXT_PARTS, "input_image", "input_audio", *MEDIA)
    return isinstance(content, list) and any(
        isinstance(part, dict) and part.get("type") in kinds for part in content
    )


def _read_parts(parts: Any, columnar: bool) -> tuple[str, str, list[dict[str, Any]]]:
    text, reasoning, calls = "", "", []
    for part in parts if isinstance(parts, list) else [parts]:
        if isinstance(part, str):
            text += part
            continue
        if not isinstance(part, dict):
            raise RecordError(f"a content part is {describe(part)}; write an object with a type")
        kind = fold(part.get("type") or next((key for key in part if key in MEDIA), "text"))
        keys = ("text", "value", kind, "content")
        value = next((part[key] for key in keys if part.get(key) is not None), None)
        if kind in (*_CALLERS, "tool_use"):
            calls += read_calls(value or part, columnar)
        elif any(word in kind for word in ("image", "audio", "video", "file", "document")):
            raise refuse_media(f"a part of type {kind!r}")
        elif kind not in (*_TEXT_PARTS, *_REASONING):
            raise RecordError(
                f"the content part type {kind!r} is not known; use text, reasoning or tool_call"
            )
        elif not isinstance(value, str):
            raise RecordError(f"a {kind} part's text is {describe(value)}; write it as a string")
        elif kind in _REASONING:
            reasoning += value
        else:
            text += value
    return text, reasoning, calls
