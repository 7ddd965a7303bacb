"""A record in the one form that rendering takes, whatever shape it came in."""

from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
"""`role`; string `content`, which only a tool call may lack; perhaps `reasoning_content` (also as
`thinking`), `tool_calls` and the record's own keys."""


@dataclass(slots=True)
class Chat:
    messages: list[Message]
    trainable: list[bool]
    """Per message. Only assistant messages are ever trainable."""
    tools: list[dict[str, Any]] | None = None


@dataclass(slots=True)
class Completion:
    prompt: str
    completion: str


@dataclass(slots=True)
class Example:
    sides: tuple[Chat | Completion, ...]
    """One, or chosen and rejected."""
    desirable: bool | None = None
