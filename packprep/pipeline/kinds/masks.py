"""Encodes rendered texts, and turns their trained ranges of characters into a mask of tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING

import numpy as np

from packprep.formats.segments import ranges
from packprep.pipeline.tokenizing.encoder import Encoder
from packprep.pipeline.tokenizing.places import encode_with_places
from packprep.pipeline.tokenizing.tokens import Tokens

if TYPE_CHECKING:
    from packprep.pipeline.chat.rendered import Rendered


@dataclass(frozen=True)
class Masked:
    tokens: Tokens
    mask: np.ndarray
    # As in `Documents`
    prompt_length: Callable[[int], int]
    turn_ends: Callable[[int], list[int]]
    # Where each image starts and stops among all the tokens
    images: Sequence[tuple[int, int]] = ()
    weights: np.ndarray | None = None


def mask_tokens(
    rendered: list["Rendered"],
    encoder: Encoder,
    framed: bool,
    led: bool = False,
    ended: np.ndarray | None = None,
) -> Masked:
    """Plain text is `framed` by the tokenizer's special tokens and an EOS, unless it has `ended`.

    A processor's text is `led` by those that go before it, unless the template wrote them.
    """
    marked = [i for i, r in enumerate(rendered) if r.barred or r.images or r.weighted]
    places = [r.places for r in rendered]
    for i in marked:
        weighted = (own for own, _ in rendered[i].weighted)
        places[i] = [*places[i], *chain(*rendered[i].barred, *weighted, *rendered[i].images)]
    found = encode_with_places(
        encoder, [r.text for r in rendered], [r.literals for r in rendered], places
    )
    which = (found.tokens.lengths > 0) & (framed or led)
    lead = encoder.leads(found.tokens, which)
    tokens = (
        encoder.frame(found.tokens, which, ended) if framed else encoder.lead(found.tokens, lead)
    )

    spans = np.fromiter((r.span_count for r in rendered), np.int64, len(rendered))
    firsts = np.cumsum([0, *map(len, places)])
    owner = np.repeat(np.arange(len(rendered)), spans)
    opening = firsts[owner] + 2 * ranges(np.zeros_like(spans), spans)
    # A token that overlaps a span is trained.
    base = tokens.bounds[:-1] + lead
    starts, stops = base[owner] + found.ended[opening], base[owner] + found.started[opening + 1]
    if framed:  # So is the EOS after a span that ends the text.
        ends = np.fromiter((end == len(r.text) for r in rendered for _, end in r.spans), bool)
        stops[ends] = tokens.bounds[1:][owner[ends]]
    mask = _mask(starts, stops, len(tokens.ids))
    images: list[tuple[int, int]] = []
    weights = np.ones(len(mask), np.float32) if any(rendered[i].weighted for i in marked) else None
    for i in marked:
        own = range(firsts[i] + len(rendered[i].places), firsts[i + 1], 2)
        overlaps = ((base[i] + found.ended[at], base[i] + found.started[at + 1]) for at in own)
        for start, stop in islice(overlaps, len(rendered[i].barred)):
            mask[start:stop] = False
        for (_, weight), (start, stop) in zip(rendered[i].weighted, overlaps, strict=False):
            assert weights is not None
            weights[start:stop] = weight
        images += overlaps

    prompts, counts = firsts[:-1] + 2 * spans, [len(r.places) for r in rendered]

    def turn_ends(i: int) -> list[int]:
        ends = lead[i] + found.started[prompts[i] + 1 : firsts[i] + counts[i]]
        return [] if framed else ends.tolist()

    def prompt_length(i: int) -> int:
        return int(lead[i] + found.ended[prompts[i]])

    return Masked(tokens, mask, prompt_length, turn_ends, images, weights)


def _mask(starts: np.ndarray, stops: np.ndarray, size: int) -> np.ndarray:
    # Two spans may share a token, which would make the edges step back.
    edges = np.maximum.accumulate(np.r_[0, np.stack([starts, stops], axis=1).ravel(), size])
    return np.repeat(np.arange(len(edges) - 1) % 2 == 1, np.diff(edges))
