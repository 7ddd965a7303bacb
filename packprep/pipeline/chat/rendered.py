"""A text with the ranges of it that are trained."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

from packprep.pipeline.chat.losses import Loss
from packprep.pipeline.chat.ranges import TextRange, merge, subtract
from packprep.pipeline.chat.template import Turns
from packprep.pipeline.chat.turn_finder import UnknownSpans, Verdict
from packprep.pipeline.shapes.example import Chat, Partly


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
    barred: tuple[TextRange, ...] = ()
    """No token that overlaps one of these is trained, even if it also overlaps a span."""
    images: tuple[TextRange, ...] = ()
    weighted: tuple[tuple[TextRange, float], ...] = ()
    """The trained tokens that overlap a range have its weight. A later range overrides."""
    losses: tuple[Loss, ...] = ()
    message_count: int | None = None
    """How many of the chat's messages the text shows, if the chat was divided."""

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

    def train_only(self, spans: list[TextRange]) -> None:
        self.places[: 2 * self.span_count], self.span_count = chain.from_iterable(spans), len(spans)

    def move(self, text: str, move: Callable[[int], int]) -> None:
        """To an edited text."""
        self.text, self.places = text, list(map(move, self.places))
        self.literals = [(move(start), move(end)) for start, end in self.literals]
        self.barred = tuple((move(start), move(end)) for start, end in self.barred)
        self.weighted = tuple(((move(a), move(b)), weight) for (a, b), weight in self.weighted)

    def leave_out(self, holes: Sequence[TextRange]) -> None:
        self.train_only(subtract(self.spans, holes))
        self.barred += self._without_edges(holes)

    def weigh(self, ranges: Sequence[TextRange], weight: float) -> None:
        self.train_only(merge(sorted([*self.spans, *ranges])))
        if weight != 1 or self.weighted:
            self.weighted += tuple((own, weight) for own in self._without_edges(ranges))

    def _without_edges(self, ranges: Sequence[TextRange]) -> tuple[TextRange, ...]:
        """A space at the edge often starts the token of the next word."""
        texts = ((start, end, self.text[start:end]) for start, end in ranges)
        return tuple((b - len(t.lstrip()), a + len(t.rstrip())) for a, b, t in texts if t.strip())


def chosen_messages(chat: Chat, train_on: str) -> list[int]:
    """The indexes of those that are trained, in whole or in part."""
    chosen = [index for index, trainable in enumerate(chat.trainable) if trainable]
    if train_on == "last":
        return [index for index in chosen if chat.messages[index]["role"] == "assistant"][-1:]
    return chosen


def trained_turns(chat: Chat, train_on: str) -> set[int]:
    """The same for the assistant's, by their numbers among its turns."""
    chosen = set(chosen_messages(chat, train_on))
    replies = (i for i, message in enumerate(chat.messages) if message["role"] == "assistant")
    return {turn for turn, index in enumerate(replies) if index in chosen or train_on == "all"}


def choose_turns(text: str, chat: Chat, turns: Turns, verdict: Verdict, train_on: str) -> Rendered:
    """With the turns that are trained whole, or but for some pieces."""
    chosen = set(chosen_messages(chat, train_on))
    replies = [i for i, message in enumerate(chat.messages) if message["role"] == "assistant"]
    weights = [i in chosen and _weight_of_rest(chat.trainable[i]) for i in replies]
    trained = [number for number, own in enumerate(weights) if own]
    if verdict.shut_out and train_on != "all" and set(verdict.shut_out) & set(trained):
        raise UnknownSpans(
            "the chat has reasoning, but the template's generation prompt switches thinking "
            "off, so the model would never write it. Switch it on (for most templates, "
            "--template-var enable_thinking=true), or remove the reasoning"
        )
    if verdict.ending:
        text += verdict.ending
        *earlier, (start, _) = turns[-1]
        turns[-1] = [*earlier, (start, len(text))]
    spans = merge([span for number in trained for span in turns[number]])
    ends = [turn[-1][1] for turn in turns if turn]
    rendered = Rendered.of(text, spans, spans[0][0] if spans else len(text), ends)
    rendered.notes = verdict.notes
    if train_on == "all":
        rendered.train_only([(0, len(text))] * bool(text))
    else:
        unusual = (number for number in trained if weights[number] != 1)
        rendered.weighted = tuple((span, weights[n]) for n in unusual for span in turns[n])
    return rendered


def _weight_of_rest(mark: float | Partly) -> float:
    return mark.rest if isinstance(mark, Partly) else mark
