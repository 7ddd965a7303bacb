"""One speaker's turn while it is put together, perhaps from several messages and blocks."""

from dataclasses import dataclass, field
from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.shapes.example import Message, Partly, Piece

TEXT, THOUGHT = "content", "reasoning_content"


@dataclass(slots=True)
class Turn:
    role: str
    # The weight of what has no mark of its own: the calls, and the template's text around all
    trained: float
    texts: dict[str, str] = field(default_factory=dict)
    pieces: list[Piece] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    # The record's own keys
    extras: dict[str, Any] = field(default_factory=dict)
    # Its form has a message for each part of a turn, so a neighbour may belong to the same turn.
    fragment: bool = False
    # As in `Reading`
    keeps_parts: bool = False

    def add(self, key: str, text: str, weight: float) -> None:
        before = self.texts.get(key, "")
        self.texts[key] = before + text
        if text:
            self.pieces.append(Piece(key, len(before), len(before) + len(text), weight))

    def add_calls(self, calls: list[dict[str, Any]], weight: float) -> None:
        """A template writes a turn's calls as one, so one that is untrained switches off all."""
        if self.calls and self.trained and weight and weight != self.trained:
            raise RecordError("the calls of one turn differ in weight; give them all the same")
        self.trained = weight if self.trained or not self.calls else False
        self.calls += calls

    def is_blank(self) -> bool:
        return not (self.calls or any(map(str.strip, self.texts.values())))

    def is_continued_by(self, other: "Turn") -> bool:
        """A turn is reasoning, then text, then calls."""
        if not (self.role == other.role == "assistant" and (self.fragment or other.fragment)):
            return False
        return not (other.pieces and (self.calls or self.texts.get(TEXT)))

    def extend(self, other: "Turn") -> None:
        for key, start, end, weight in other.pieces:
            self.add(key, other.texts[key][start:end], weight)
        self.add_calls(other.calls, other.trained)
        self.extras |= other.extras
        self.fragment = other.fragment

    def message(self) -> Message:
        message: Message = {"role": self.role}
        # Some templates write an empty text block for empty content, and none for absent.
        if TEXT in self.texts or not self.calls:
            message[TEXT] = self.texts.get(TEXT, "")
        message |= self.extras
        if reasoning := self.texts.get(THOUGHT):
            # Templates disagree on the name; transformers fills these two as well.
            message["thinking"] = message[THOUGHT] = reasoning
            if "reasoning" in message:
                message["reasoning"] = reasoning
        if self.calls:
            message["tool_calls"] = self.calls
        return message

    def trainable(self) -> float | Partly:
        rest = self.role == "assistant" and self.trained
        if not (exceptions := tuple(piece for piece in self.pieces if piece.weight != rest)):
            return rest
        # With all of its text marked off, a turn would train only its end.
        if rest and not self.calls and not any(piece.weight for piece in self.pieces):
            return False
        return Partly(rest, exceptions)
