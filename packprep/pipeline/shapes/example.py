"""A record in the one form that rendering takes, whatever shape it came in."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Message = dict[str, Any]
"""`role`; string `content`, which only a tool call may lack; perhaps `reasoning_content` (also as
`thinking`), `tool_calls` and the record's own keys."""
Image = bytes | str
"""A file, or its path."""


class Piece(NamedTuple):
    """Characters of a message's `content` or `reasoning_content`."""

    key: str
    start: int
    end: int
    weight: float


@dataclass(frozen=True)
class Partly:
    """A message whose pieces differ in weight."""

    # The weight of all but the exceptions
    rest: float
    exceptions: tuple[Piece, ...]


@dataclass(slots=True)
class Chat:
    messages: list[Message]
    trainable: list[float | Partly]
    """Each message's weight, mostly False or True. Only an assistant's is trained whole."""
    tools: list[dict[str, Any]] | None = None


@dataclass(slots=True)
class Completion:
    prompt: str
    completion: str
    # Ranges of the two joined, of which no token may be trained
    untrained: Sequence[tuple[int, int]] = ()


@dataclass(slots=True)
class Example:
    sides: tuple[Chat | Completion, ...]
    """One; chosen and rejected; or a group's completions."""
    desirable: bool | None = None
    # The record's own, for the template
    variables: dict[str, Any] | None = None
    # As in `Reading`
    unread: Sequence[tuple[str, Any]] = field(default=(), compare=False)
    passed_on: Sequence[tuple[str, Any]] = field(default=(), compare=False)
    # Columns that should have held an answer, or a user's message
    unanswered: Sequence[str] = field(default=(), compare=False)
    unasked: Sequence[str] = field(default=(), compare=False)
    # Those that the messages hold, by their stand-ins' numbers; and those still to be given a place
    images: Sequence[Image] = ()
    listed_images: Sequence[Image] = ()
    notes: Sequence[str] = ()
    paired: bool = False
    grouped: bool = False

    @property
    def judged_whole(self) -> bool:
        """Whether each side has one label or reward, and so must stay one sequence."""
        return self.paired or self.grouped or self.desirable is not None
