"""A record's values by role."""

from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.shapes.blocks import text_of
from packprep.pipeline.shapes.example import Chat
from packprep.pipeline.shapes.fields import as_text, describe, is_empty
from packprep.pipeline.shapes.forms import CONTENT, SPEAKER
from packprep.pipeline.shapes.keys import Keys, Reading
from packprep.pipeline.shapes.messages import is_message, read_messages
from packprep.pipeline.shapes.structured import decode, decoded_or_same
from packprep.pipeline.shapes.survey import form_of


class Values(dict[str, Any]):
    """Each is taken out as it is used, so what remains was not read."""

    __slots__ = ("columns",)
    # The column that each came from
    columns: dict[str, str]

    def take_text(self, role: str) -> str:
        value = self.pop(role, None)
        if isinstance(value, str):
            return value
        if is_empty(value):
            return ""
        if type(value) not in (int, float):
            raise RecordError(f"the {role} is {describe(value)}; write it as a string")
        return str(value)

    def take_instruction(self) -> str:
        prompt, extra = self.take_text("prompt"), as_text(self.pop("input", ""))
        return f"{prompt}\n\n{extra}" if prompt and extra else prompt or extra

    def take_completions(self) -> "list[Values]":
        """Each as if it were a record's only one."""
        listed, taken = self.pop("completions"), []
        if not isinstance(listed, list) or not listed:
            found = "an empty list" if listed == [] else describe(listed)
            raise RecordError(f"the completions are {found}; give a list of one or more")
        for completion in listed:
            taken.append(own := Values(completion=completion))
            own.columns = {"completion": self.columns["completions"]}
        return taken

    def take_system(self, reading: Reading) -> str:
        """A string, blocks, or a message of its own."""
        value = decoded_or_same(self.get("system"))
        if form_of(value) not in ("blocks", "messages"):
            return self.take_text("system")
        del self["system"]
        path, texts = self.columns["system"], []
        for item in value if isinstance(value, list) else [value]:
            if item is value or is_message(item):
                keys = Keys(item, path)
                keys.take(SPEAKER)
                item = keys.take(CONTENT)
                keys.leave_to(reading.unread)
            blocks = item if isinstance(item, list) else [item]
            texts += [text_of(block, reading, path) for block in blocks]
        return "\n".join(texts)

    def take_history(self, reading: Reading) -> Chat:
        history = self.pop("history", [])
        if isinstance(history, str):
            history = decode(history, "the history") or []
        if isinstance(history, list) and not any(isinstance(turn, dict) for turn in history):
            if not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in history):
                raise RecordError(
                    "the history must be a list of [prompt, response] pairs; correct it"
                )
            history = [
                {"role": role, "content": content}
                for turn in history
                for role, content in zip(("user", "assistant"), turn, strict=True)
            ]
        return read_messages(history, reading, self.columns.get("history", ""))
