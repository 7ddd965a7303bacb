"""Reads the value of each role that chats and plain text have in common, however it is written.

    system    "Be brief."  or  [{"type": "text", "text": "Be brief."}]   ->  "Be brief."
    history   [["Hi", "Hello"]]  or  a list of messages                  ->  a chat

parse.py builds on this file, and is the better one to read first.
"""

from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.records import forms
from packprep.pipeline.records.example import Chat, Example
from packprep.pipeline.records.fields import (
    UnreadKeys,
    as_label,
    as_text,
    decode_structure,
    decoded_or_same,
    describe_type,
    is_empty,
)
from packprep.pipeline.records.messages import MessageParser
from packprep.pipeline.records.shapes import Shape
from packprep.pipeline.records.survey import value_type
from packprep.pipeline.records.tools import without_nulls
from packprep.weights.marks import read_switch


class RoleValues:
    """The values of one record, and the example that is made of them."""

    __slots__ = ("_parser", "_shape", "columns", "example", "values")

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        # Both are by role. A value is removed once it is used, and its column's name stays.
        self.values: dict[str, Any] = {}
        self.columns: dict[str, str] = {}
        self.example = Example((), None, None, shape.kind == "preference", shape.grouped)
        self._parser = MessageParser(shape, self.example)

    def _take_text(self, role: str) -> str:
        return as_string(self.values.pop(role, None), role)

    def _take_prompt_text(self) -> str:
        prompt = self._take_text("prompt")
        addition = as_text(self.values.pop("input")) if "input" in self.values else ""
        return f"{prompt}\n\n{addition}" if prompt and addition else prompt or addition

    def _take_completions(self) -> list[Any]:
        completions = self.values.pop("completions")
        if not isinstance(completions, list) or not completions:
            found = "an empty list" if completions == [] else describe_type(completions)
            raise RecordError(f"the completions are {found}; give a list of one or more")
        return completions

    def _remove_repeated_prompt(self) -> None:
        prompt = as_string(self.values.get("prompt"), "prompt")
        if "completions" in self.values:
            texts = [as_string(answer, "completion") for answer in self._take_completions()]
            self.values["completions"] = [text.removeprefix(prompt) for text in texts]
        else:
            for role in ("chosen", "rejected"):
                self.values[role] = self._take_text(role).removeprefix(prompt)

    def _take_system(self) -> str:
        """The system prompt may be a string, a list of parts, or messages."""
        if "system" not in self.values:
            return ""
        value = decoded_or_same(self.values["system"])
        if value_type(value) not in ("parts", "messages"):
            return self._take_text("system")
        del self.values["system"]
        column = self.columns["system"]
        texts = []
        for item in value if isinstance(value, list) else [value]:
            if item is value or forms.is_message(item):
                keys = UnreadKeys(item, column)
                keys.take(forms.SPEAKER_KEYS)
                item = keys.take(forms.CONTENT_KEYS)
                self.example.unread += keys.leftovers()
            parts = item if isinstance(item, list) else [item]
            texts += [self._parser.read_text(part, column) for part in parts]
        return "\n".join(texts)

    def _take_history(self) -> Chat:
        """The history may be messages, or pairs of a prompt and its response."""
        if "history" not in self.values:
            return Chat([], [])
        history = self.values.pop("history")
        if isinstance(history, str):
            history = decode_structure(history, "the history") or []
        if isinstance(history, list) and not any(isinstance(entry, dict) for entry in history):
            if not all(isinstance(entry, list | tuple) and len(entry) == 2 for entry in history):
                raise RecordError(
                    "the history must be a list of [prompt, response] pairs; correct it"
                )
            pairs, history = history, []
            for prompt, response in pairs:
                history.append({"role": "user", "content": prompt})
                history.append({"role": "assistant", "content": response})
        return self._parser.read_chat(history, self.columns["history"])

    def _take_label(self) -> bool | None:
        if not self._shape.labelled:
            if isinstance(self.values.get("label"), bool):
                raise RecordError(
                    "this record has a label, but the first records of the file have none; "
                    "label them all, or ignore labels with --field label=none"
                )
            return None
        label = self.values.pop("label", None)
        desirable = as_label(label)
        if desirable is None:
            raise RecordError(
                f"the label in {self._shape.columns['label']!r} is {label!r}; use true or false"
            )
        return desirable

    def _take_variables(self) -> dict[str, Any] | None:
        listed = self.values.pop("template_vars", {})
        if isinstance(listed, str):
            listed = decode_structure(listed, "the template's variables") or {}
        elif self._shape.columnar:
            listed = without_nulls(listed)
        if not isinstance(listed, dict):
            raise RecordError(
                f"the template's variables are {describe_type(listed)}; write an object"
            )
        # Tools among the variables were read as the role `tools`.
        variables = {name: value for name, value in listed.items() if name != "tools"}
        for name, value in variables.items():
            self.example.passed_on.append((f"{self.columns['template_vars']}.{name}", value))
        if "enable_thinking" in self.values:
            column = self.columns["enable_thinking"]
            is_enabled = read_switch(self.values.pop("enable_thinking"), column)
            variables.setdefault("enable_thinking", is_enabled)
            self.example.passed_on.append(("enable_thinking", is_enabled))
        return variables or None


def as_string(value: Any, role: str) -> str:
    """The text of a role's value, which may also be a number or empty."""
    if isinstance(value, str):
        return value
    if is_empty(value):
        return ""
    if type(value) not in (int, float):
        raise RecordError(f"the {role} is {describe_type(value)}; write it as a string")
    return str(value)
