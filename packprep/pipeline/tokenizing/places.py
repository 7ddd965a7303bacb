"""Encodes texts, and finds the tokens at given places in them."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise

import numpy as np

from packprep.pipeline.tokenizing.encoder import Encoder
from packprep.pipeline.tokenizing.reference import Ranges
from packprep.pipeline.tokenizing.tokens import Tokens


@dataclass(frozen=True)
class Located:
    tokens: Tokens
    # For each place asked about, in order: how many of its text's tokens end by it,
    # and how many start before it. They differ where a token lies across the place.
    ended: np.ndarray
    started: np.ndarray


def locate(
    encoder: Encoder, texts: list[str], literals: Sequence[Ranges], places: Sequence[Sequence[int]]
) -> Located:
    """Encodes with control tokens parsed outside `literals`, and finds character places."""
    counts = np.fromiter(map(len, places), np.int64, len(places))
    if encoder.token_bytes is None:
        found = Located(Tokens.join([[]] * len(texts)), *np.zeros((2, counts.sum()), np.int64))
        exact = np.zeros(len(texts), bool)
    else:
        found, exact = _locate_by_bytes(encoder, texts, places, counts, encoder.token_bytes)
    firsts = np.cumsum(counts) - counts
    redone = {}
    for i in np.flatnonzero(~exact | np.fromiter(map(bool, literals), bool)).tolist():
        own = slice(firsts[i], firsts[i] + counts[i])
        redone[i], found.ended[own], found.started[own] = encoder.reference.locate(
            texts[i], literals[i], places[i]
        )
    return Located(found.tokens.replace(redone), found.ended, found.started)


def _locate_by_bytes(
    encoder: Encoder,
    texts: list[str],
    places: Sequence[Sequence[int]],
    counts: np.ndarray,
    sizes: np.ndarray,
) -> tuple[Located, np.ndarray]:
    """fastokens gives no offsets, but token sizes add up to them if the text is unchanged."""
    tokens = encoder.encode(texts, parse=True)
    edges = np.zeros(len(tokens.ids) + 1, np.int64)
    np.cumsum(sizes.take(tokens.ids), out=edges[1:])
    text_bytes, byte_places = list(map(len, texts)), list(places)
    for i, text in enumerate(texts):
        if not text.isascii():
            *byte_places[i], text_bytes[i] = _to_bytes(text, [*places[i], len(text)])
            if not unicodedata.is_normalized("NFC", text):
                text_bytes[i] = -1
    text_edges = edges[tokens.bounds]
    at = np.fromiter(chain.from_iterable(byte_places), np.int64, counts.sum())
    at += np.repeat(text_edges[:-1], counts)
    before = np.repeat(tokens.bounds[:-1], counts)
    ended = np.searchsorted(edges, at, "right") - 1 - before
    started = np.searchsorted(edges, at, "left") - before
    return Located(tokens, ended, started), np.diff(text_edges) == text_bytes


def _to_bytes(text: str, places: list[int]) -> list[int]:
    ordered = sorted({0, *places})
    sizes = (len(text[start:end].encode()) for start, end in pairwise(ordered))
    in_bytes = dict(zip(ordered, accumulate(sizes, initial=0), strict=True))
    return [in_bytes[place] for place in places]
