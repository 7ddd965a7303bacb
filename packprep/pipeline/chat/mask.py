"""Tokenizes rendered texts, and turns their spans of characters into a mask of tokens.

    text     Say: the row
    span          ^^^^^^^
    tokens   [Say] [:] [ the] [ row]
    mask       0    0     1      1

Each text is tokenized whole, as it would be at inference, so a token may lie across the edge of a
span. Such a token is trained, unless it overlaps text that the record marks as untrained.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from packprep.formats.segments import ranges, starts_of
from packprep.pipeline.chat.spans import RenderedText
from packprep.pipeline.chat.template import TextRange
from packprep.pipeline.tokenize.encoder import Encoder, encode_with_places
from packprep.pipeline.tokenize.tokens import TokenPlaces, Tokens


@dataclass(frozen=True)
class MaskedTokens:
    """A batch's tokens, with a value of `mask` and perhaps of `weights` for each."""

    tokens: Tokens
    mask: np.ndarray
    weights: np.ndarray | None
    # Where each image lies among all the tokens.
    images: list[slice]
    # These two are as in `Documents`.
    prompt_length: Callable[[int], int]
    turn_ends: Callable[[int], list[int]]


def mask_tokens(
    texts: list[RenderedText],
    encoder: Encoder,
    add_bos: bool,
    add_eos: bool,
    already_ended: np.ndarray | None = None,
) -> MaskedTokens:
    """Tokenizes the texts and masks them.

    `add_bos` adds what the tokenizer puts before a text, unless the text starts with that.
    `add_eos` adds what it puts after one, and an EOS unless the text has `already_ended`.
    """
    places = list(map(_places_of, texts))
    encoded = encode_with_places(
        encoder, [text.text for text in texts], [text.typed_tokens for text in texts], places
    )
    gets_bos = (encoded.tokens.lengths > 0) & add_bos
    bos_counts = encoder.leads(encoded.tokens, gets_bos)
    if add_eos:
        tokens = encoder.frame(encoded.tokens, gets_bos, already_ended)
    else:
        tokens = encoder.lead(encoded.tokens, bos_counts)
    finder = _TokenFinder(places, encoded, first_tokens=tokens.bounds[:-1] + bos_counts)

    span_counts = np.fromiter((text.span_count for text in texts), np.int64, len(texts))
    starts, stops = finder.tokens_of_spans(span_counts)
    if add_eos:
        # The EOS is trained if the span before it is.
        ends_text = np.fromiter((end == len(t.text) for t in texts for _, end in t.spans), bool)
        stops[ends_text] = tokens.bounds[1:].repeat(span_counts)[ends_text]
    mask = _mask_of_runs(starts, stops, len(tokens.ids))

    weights = np.ones(len(mask), np.float32) if any(text.weighted for text in texts) else None
    images: list[slice] = []
    for index, text in enumerate(texts):
        if not (text.untrained or text.weighted or text.images):
            continue
        tokens_of = finder.in_text(index).overlapping
        for untrained in text.untrained:
            mask[tokens_of(untrained)] = False
        if weights is not None:
            for weighted, weight in text.weighted:
                weights[tokens_of(weighted)] = weight
        images += map(tokens_of, text.images)

    def prompt_length(index: int) -> int:
        first_after_prompt = finder.in_text(index).starts[texts[index].prompt_end]
        return int(first_after_prompt - tokens.bounds[index])

    def turn_ends(index: int) -> list[int]:
        if add_eos:
            return []  # A completion has no turns.
        found = finder.in_text(index)
        return [int(found.stops[end] - tokens.bounds[index]) for end in texts[index].turn_ends]

    return MaskedTokens(tokens, mask, weights, images, prompt_length, turn_ends)


def _places_of(text: RenderedText) -> list[int]:
    """Returns each offset in the text at which its tokens must be known. Its spans' come first."""
    if not (text.untrained or text.weighted or text.images):
        return text.places
    weighted = [text_range for text_range, _ in text.weighted]
    return [*text.places, *chain(*text.untrained, *weighted, *text.images)]


class _TokensByPlace(NamedTuple):
    """For each place in one text, the token at which a range would start, or stop."""

    starts: dict[int, int]
    stops: dict[int, int]

    def overlapping(self, text_range: TextRange) -> slice:
        start, end = text_range
        return slice(self.starts[start], self.stops[end])


class _TokenFinder:
    """Finds the tokens that overlap a range of characters, as indexes into the whole batch's.

    A place is a character offset. Both ends of a range must be among the `places` of its text.
    """

    def __init__(
        self, places: list[list[int]], encoded: TokenPlaces, first_tokens: np.ndarray
    ) -> None:
        self._places = places
        place_counts = np.fromiter(map(len, places), np.int64, len(places))
        self._first_places = starts_of(place_counts)
        # For each place of the batch: the first token of a range that starts there, and the token
        # after the last of a range that ends there.
        self._starts = first_tokens.repeat(place_counts) + encoded.ended
        self._stops = first_tokens.repeat(place_counts) + encoded.started

    def tokens_of_spans(self, span_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns where the tokens start and stop, for all spans of all texts at once."""
        start_places, end_places = ranges(self._first_places, 2 * span_counts).reshape(-1, 2).T
        return self._starts[start_places], self._stops[end_places]

    def in_text(self, index: int) -> _TokensByPlace:
        """Returns the tokens at the places of one text."""
        places, first = self._places[index], self._first_places[index]
        return _TokensByPlace(
            starts=dict(zip(places, self._starts[first:], strict=False)),
            stops=dict(zip(places, self._stops[first:], strict=False)),
        )


def _mask_of_runs(starts: np.ndarray, stops: np.ndarray, size: int) -> np.ndarray:
    """Returns a mask that is true from each start to its stop: [1], [3], 4 -> [0, 1, 1, 0]."""
    edges = np.r_[0, np.stack([starts, stops], axis=1).ravel(), size]
    # Two spans may share a token, which would make the edges step back.
    edges = np.maximum.accumulate(edges)
    is_trained = np.arange(len(edges) - 1) % 2 == 1
    return np.repeat(is_trained, np.diff(edges))
