"""Reads the values of a record, by role, that chats and completions have in common."""

from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.shapes.example import Chat
from packprep.pipeline.shapes.fields import describe
from packprep.pipeline.shapes.messages import read_messages
from packprep.pipeline.shapes.tools import decode_json


def read_string(values: dict[str, Any], role: str) -> str:
    value = values.get(role)
    # Tables write an empty cell as NaN.
    if value is None or value != value:
        return ""
    if not isinstance(value, str) and type(value) not in (int, float):
        raise RecordError(f"the {role} is {describe(value)}; write it as a string")
    return str(value)


def read_instruction(values: dict[str, Any]) -> str:
    prompt, extra = read_string(values, "prompt"), read_string(values, "input")
    return f"{prompt}\n\n{extra}" if prompt and extra else prompt or extra


def read_history(values: dict[str, Any], columnar: bool) -> Chat:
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
