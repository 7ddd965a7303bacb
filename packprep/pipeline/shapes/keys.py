"""Reads an object by taking its keys. Whatever is left was not read, and is counted as such."""

from dataclasses import dataclass, field
from typing import Any

from packprep.pipeline.shapes.example import Image
from packprep.pipeline.shapes.fields import is_empty
from packprep.pipeline.shapes.forms import Names, plain


@dataclass(slots=True)
class Reading:
    """What is known while one record is read."""

    # Null keys in tools and arguments come from a table's schema.
    columnar: bool
    # Keys of messages that --field gave a role
    named: dict[str, str]
    # Whether parts of text stay apart, as for a processor's template
    keeps_parts: bool = False
    # (name, value) of what was not read, such as ("messages.content.signature", "x")
    unread: list[tuple[str, Any]] = field(default_factory=list)
    # The same for keys of messages that go to the template, which may or may not write them
    passed_on: list[tuple[str, Any]] = field(default_factory=list)
    # Columns that should have held an answer
    unanswered: list[str] = field(default_factory=list)
    # The same for a user's message
    unasked: list[str] = field(default_factory=list)
    # Those that the messages hold
    images: list[Image] = field(default_factory=list)
    # Whether a part only says where an image goes
    wants_images: bool = False


class Keys:
    __slots__ = ("_left", "path")

    def __init__(self, raw: dict[Any, Any], path: str) -> None:
        self.path = path
        self._left: dict[str, tuple[Any, Any]] = {}
        self.add(raw)

    def add(self, raw: dict[Any, Any]) -> None:
        for key, value in raw.items():
            if value is not None:
                name = plain(key)
                while name in self._left:  # `Text` beside `text` must not hide it.
                    name += "_"
                self._left[name] = key, value

    def names(self) -> list[str]:
        return list(self._left)

    def name_of(self, name: str) -> str:
        """As messages call it."""
        return f"{self.path}.{self._left[name][0]}"

    def peek(self, name: str) -> Any:
        return self._left[name][1] if name in self._left else None

    def take(self, names: Names) -> Any:
        """The first of these that is not empty. Others are left only if they say something else."""
        found = None
        for name in names:
            if name in self._left:
                value = self._left[name][1]
                if found is None or is_empty(found):
                    found = value
                if found is value or is_empty(value) or found == value:
                    del self._left[name]
        return found

    def rest(self) -> dict[Any, Any]:
        return dict(self._left.values())

    def leave_to(self, found: list[tuple[str, Any]]) -> None:
        for key, value in self._left.values():
            if not is_empty(value):
                found.append((f"{self.path}.{key}", value))
