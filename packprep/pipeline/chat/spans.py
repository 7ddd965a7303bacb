"""Chooses the spans of a chat's text that are trained, from among the assistant's turns.

    <user>Hi<eos><assistant>Hello<eos><user>Bye<eos><assistant>Bye<eos>
                            ^^^^^^^^^^                         ^^^^^^^^     by default
                                                               ^^^^^^^^     --train-on last

A record may also switch a message off or give it a weight, and do the same to a part of one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

from packprep.pipeline.chat.contents import Omission, locate_pieces
from packprep.pipeline.chat.probes import AdaptedTemplate, assistant_indexes
from packprep.pipeline.chat.template import TextRange
from packprep.pipeline.chat.turns import ProbeFindings, Turns, UnknownSpans, merge_ranges
from packprep.pipeline.records.example import Chat, MixedWeights


@dataclass(slots=True)
class RenderedText:
    """The text of one sequence, and what must be known of it to mask its tokens."""

    text: str
    # The start and the end of each span, then `prompt_end`, then the `turn_ends`. They lie in one
    # flat list because mask.py looks up the tokens at a whole batch's places at once.
    places: list[int]
    span_count: int
    # The control tokens that were typed in the record, and so are encoded as plain text.
    typed_tokens: Sequence[TextRange] = ()
    notes: tuple[str, ...] = ()
    omissions: tuple[Omission, ...] = ()
    # No token that overlaps one of these is trained, even if it also overlaps a span.
    untrained: tuple[TextRange, ...] = ()
    # The tokens that overlap one of these have its weight. A later range overrides an earlier one.
    weighted: tuple[tuple[TextRange, float], ...] = ()
    images: tuple[TextRange, ...] = ()
    # How many of the chat's messages the text shows, if the chat was divided.
    message_count: int | None = None

    @classmethod
    def from_spans(
        cls, text: str, spans: list[TextRange], prompt_end: int, turn_ends: list[int]
    ) -> "RenderedText":
        return cls(text, [*chain.from_iterable(spans), prompt_end, *turn_ends], len(spans))

    @property
    def spans(self) -> list[TextRange]:
        """The trained ranges, sorted and apart from each other."""
        return [(self.places[2 * n], self.places[2 * n + 1]) for n in range(self.span_count)]

    @spans.setter
    def spans(self, spans: list[TextRange]) -> None:
        self.places[: 2 * self.span_count] = chain.from_iterable(spans)
        self.span_count = len(spans)

    @property
    def prompt_end(self) -> int:
        """Where the first trained turn, or the completion, starts."""
        return self.places[2 * self.span_count]

    @property
    def turn_ends(self) -> list[int]:
        """Where each assistant turn ends, whether it is trained or not."""
        return self.places[2 * self.span_count + 1 :]

    def leave_untrained(self, ranges: Sequence[TextRange]) -> None:
        """Takes these ranges out of the spans."""
        spans = self.spans
        for gap_start, gap_end in ranges:
            remaining = []
            for start, end in spans:
                remaining += [(start, min(end, gap_start)), (max(start, gap_end), end)]
            spans = [(start, end) for start, end in remaining if start < end]
        self.spans = spans
        self.untrained += self._stripped(ranges)

    def train_with_weight(self, ranges: Sequence[TextRange], weight: float) -> None:
        """Adds these ranges to the spans."""
        self.spans = merge_ranges(sorted([*self.spans, *ranges]))
        if weight != 1 or self.weighted:
            self.weighted += tuple((stripped, weight) for stripped in self._stripped(ranges))

    def replace_text(self, text: str, move: Callable[[int], int]) -> None:
        """Takes an edited text. `move` gives the new position for each position in the old one."""

        def moved(old: TextRange) -> TextRange:
            return move(old[0]), move(old[1])

        self.text = text
        self.places = list(map(move, self.places))
        self.typed_tokens = list(map(moved, self.typed_tokens))
        self.untrained = tuple(map(moved, self.untrained))
        self.weighted = tuple((moved(old), weight) for old, weight in self.weighted)

    def _stripped(self, ranges: Sequence[TextRange]) -> tuple[TextRange, ...]:
        """Drops the white space at each range's ends, which often starts the next word's token."""
        stripped = []
        for start, end in ranges:
            text = self.text[start:end]
            if text.strip():
                stripped.append((end - len(text.lstrip()), start + len(text.rstrip())))
        return tuple(stripped)


def choose_spans(
    text: str, chat: Chat, turns: Turns, findings: ProbeFindings, train_on: str
) -> RenderedText:
    """Returns the text with the chosen turns as its spans. `weigh_pieces` may then refine them."""
    chosen = set(_chosen_messages(chat, train_on))
    weights_by_turn = {}
    for turn, index in enumerate(assistant_indexes(chat)):
        mark = chat.trainable[index]
        weight = mark.rest if isinstance(mark, MixedWeights) else mark
        if weight and index in chosen:
            weights_by_turn[turn] = weight
    if train_on != "all" and weights_by_turn.keys() & findings.turns_with_forbidden_reasoning:
        raise UnknownSpans(
            "the chat has reasoning, but the template's generation prompt switches thinking "
            "off, so the model would never write it. Switch it on (for most templates, "
            "--template-var enable_thinking=true, unless the record sets that variable), or "
            "remove the reasoning"
        )

    if findings.ending:
        text += findings.ending
        last_start, _ = turns[-1][-1]
        turns[-1][-1] = (last_start, len(text))
    spans = merge_ranges([span for turn in weights_by_turn for span in turns[turn]])
    prompt_end = spans[0][0] if spans else len(text)
    turn_ends = [ranges[-1][1] for ranges in turns if ranges]
    if train_on == "all":
        spans = merge_ranges([(0, len(text))])
    rendered = RenderedText.from_spans(text, spans, prompt_end, turn_ends)
    rendered.notes = findings.notes
    for turn, weight in weights_by_turn.items():
        if weight != 1 and train_on != "all":
            rendered.weighted += tuple((span, weight) for span in turns[turn])
    return rendered


def weigh_pieces(
    rendered: RenderedText,
    template: AdaptedTemplate,
    chat: Chat,
    text: str,
    chat_bytes: int,
    train_on: str,
) -> None:
    """Trains or leaves out the pieces of messages whose weight differs from their message's."""
    pieces = []
    for index in _chosen_messages(chat, train_on):
        mark = chat.trainable[index]
        if type(mark) is MixedWeights:
            pieces += [(index, piece) for piece in mark.exceptions]
    if not pieces:
        return
    located = locate_pieces(template, chat, text, chat_bytes, pieces)
    for (_, piece), ranges in zip(pieces, located, strict=True):
        if piece.weight:
            rendered.train_with_weight(ranges, piece.weight)
        else:
            rendered.leave_untrained(ranges)


def trained_turns(chat: Chat, train_on: str) -> set[int]:
    """Returns the numbers of the assistant turns that are trained, in whole or in part."""
    chosen = set(_chosen_messages(chat, train_on))
    numbered = enumerate(assistant_indexes(chat))
    return {turn for turn, index in numbered if index in chosen or train_on == "all"}


def _chosen_messages(chat: Chat, train_on: str) -> list[int]:
    """Returns the indexes of the messages that are trained, in whole or in part."""
    chosen = [index for index, trainable in enumerate(chat.trainable) if trainable]
    if train_on == "last":
        return [index for index in chosen if chat.messages[index]["role"] == "assistant"][-1:]
    return chosen
