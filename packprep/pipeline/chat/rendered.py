"""A text with the ranges of it that are trained."""

from dataclasses import dataclass
from itertools import chain

from packprep.pipeline.chat.template import TextRange, Turns
from packprep.pipeline.chat.turn_finder import UnknownSpans, Verdict, merge
from packprep.pipeline.shapes.example import Chat


@dataclass(slots=True)
class Rendered:
    text: str
    places: list[int]
    """In characters, and flat because a batch's are looked up together: the start and end of each
    trained range, in order; the end of the prompt; the end of each assistant turn."""
    span_count: int
    literals: list[TextRange]
    """Control tokens that came from the record, not from the template."""
    notes: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, text: str, spans: list[TextRange], prompt_end: int, turn_ends: list[int]
    ) -> "Rendered":
        return cls(text, [*chain.from_iterable(spans), prompt_end, *turn_ends], len(spans), [])

    @property
    def spans(self) -> list[TextRange]:
        """Sorted and disjoint. Empty if the sample has nothing to train."""
        return [(self.places[2 * i], self.places[2 * i + 1]) for i in range(self.span_count)]

    @property
    def prompt_end(self) -> int:
        """Where the first trainable turn, or the completion, starts."""
        return self.places[2 * self.span_count]

    @property
    def turn_ends(self) -> list[int]:
        return self.places[2 * self.span_count + 1 :]

    def train_all(self) -> None:
        whole = [0, len(self.text)] if self.text else []
        self.places[: 2 * self.span_count], self.span_count = whole, len(whole) // 2


def choose_turns(text: str, chat: Chat, turns: Turns, verdict: Verdict, train_on: str) -> Rendered:
    flags = zip(chat.messages, chat.trainable, strict=True)
    replies = [trainable for message, trainable in flags if message["role"] == "assistant"]
    trained = [number for number, trainable in enumerate(replies) if trainable]
    if train_on == "last":
        del trained[:-1]
    if verdict.shut_out and train_on != "all" and set(verdict.shut_out) & set(trained):
        raise UnknownSpans(
            "the chat has reasoning, but the template's generation prompt switches thinking "
            "off, so the model would never write it. Switch it on (for most templates, "
            "--template-var enable_thinking=true), or remove the reasoning"
        )
    spans = merge([span for number in trained for span in turns[number]])
    ends = [turn[-1][1] for turn in turns if turn]
    rendered = Rendered.of(text, spans, spans[0][0] if spans else len(text), ends)
    rendered.notes = verdict.notes
    return rendered
