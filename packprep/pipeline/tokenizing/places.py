"""Encodes texts, and finds the tokens at given places in them.

In "Say| hel|lo", one token has ended by place 5, and two have started before it.
"""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, compress
from typing import TYPE_CHECKING, cast

import numpy as np

from packprep.formats.segments import starts_of
from packprep.pipeline.tokenizing.encoder import Encoder
from packprep.pipeline.tokenizing.reference import Ranges
from packprep.pipeline.tokenizing.tokens import Tokens

if TYPE_CHECKING:
    from packprep.pipeline.tokenizing.pieces import PieceEngine

_BLOCK = 1 << 14


@dataclass(frozen=True)
class TokenPlaces:
    tokens: Tokens
    # For each place asked about, in order: how many of its text's tokens end by it,
    # and how many start before it. They differ where a token lies across the place.
    ended: np.ndarray
    started: np.ndarray


def encode_with_places(
    encoder: Encoder, texts: list[str], literals: Sequence[Ranges], places: Sequence[Sequence[int]]
) -> TokenPlaces:
    """Encodes with control tokens parsed outside `literals`, and finds character places."""
    counts = np.fromiter(map(len, places), np.int64, len(places))
    if encoder.family == "bytes":
        found, exact = _places_by_bytes(encoder, texts, places, counts)
    elif encoder.family in ("digits", "sentencepiece", "wordpiece"):
        found, exact = _places_by_pieces(encoder, texts, places, counts), np.ones(len(texts), bool)
    else:
        # A Unigram's normalizer shifts the offsets of a whole text if it drops the first character.
        found = TokenPlaces(Tokens.join([[]] * len(texts)), *np.zeros((2, counts.sum()), np.int64))
        exact = np.zeros(len(texts), bool)
    firsts = starts_of(counts)
    redone = {}
    for i in np.flatnonzero(~exact | np.fromiter(map(bool, literals), bool)).tolist():
        own = slice(firsts[i], firsts[i] + counts[i])
        redone[i], found.ended[own], found.started[own] = encoder.reference.encode_with_places(
            texts[i], literals[i], places[i]
        )
    return TokenPlaces(found.tokens.replace(redone), found.ended, found.started)


def _places_by_pieces(
    encoder: Encoder, texts: list[str], places: Sequence[Sequence[int]], counts: np.ndarray
) -> TokenPlaces:
    owners, (at, _) = np.repeat(np.arange(len(texts)), counts), _to_bytes(texts, places, counts)
    found = TokenPlaces(*cast("PieceEngine", encoder.engine).encode_with_places(texts, owners, at))
    encoder.checker.check(texts, found.tokens, parse=True)
    return found


def _places_by_bytes(
    encoder: Encoder, texts: list[str], places: Sequence[Sequence[int]], counts: np.ndarray
) -> tuple[TokenPlaces, np.ndarray]:
    """fastokens gives no offsets, but token sizes add up to them if the text is unchanged."""
    tokens = encoder.encode(texts, parse=True)
    edges = _token_edges(tokens.ids, encoder.reference.token_bytes)
    text_edges = edges[tokens.bounds]

    at, text_bytes = _to_bytes(texts, places, counts)
    at += np.repeat(text_edges[:-1], counts)
    before = np.repeat(tokens.bounds[:-1], counts)
    last_edge = np.searchsorted(edges, at, "right") - 1
    ended = last_edge - before
    started = ended + (edges[last_edge] < at)
    normal = np.array([unicodedata.is_normalized("NFC", text) for text in texts], bool)
    return TokenPlaces(tokens, ended, started), normal & (np.diff(text_edges) == text_bytes)


def _token_edges(ids: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    edges = np.empty(len(ids) + 1, np.int64)
    edges[0] = 0
    # A block at a time, which stays in the cache and is three times as quick.
    for start in range(0, len(ids), _BLOCK):
        block = sizes.take(ids[start : start + _BLOCK])
        block[0] += edges[start]
        block.cumsum(out=edges[start + 1 : start + 1 + _BLOCK])
    return edges


def _to_bytes(
    texts: list[str], places: Sequence[Sequence[int]], counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each place as an offset into its text's UTF-8, and each text's size."""
    at = np.fromiter(chain.from_iterable(places), np.int64, counts.sum())
    sizes = np.fromiter(map(len, texts), np.int64, len(texts))
    wide = ~np.fromiter(map(str.isascii, texts), bool, len(texts))
    data = np.frombuffer(b"".join(map(str.encode, compress(texts, wide.tolist()))), np.int8)
    # For each byte that continues a character: how many characters have begun by then.
    begun = np.flatnonzero(data < -64)
    begun -= np.arange(len(begun))
    bounds = np.cumsum(np.insert(sizes * wide, 0, 0))
    extra = np.searchsorted(begun, bounds, "right")
    owner = np.repeat(np.arange(len(texts)), counts)
    at += wide[owner] * (np.searchsorted(begun, bounds[owner] + at, "right") - extra[owner])
    return at, sizes + np.diff(extra)
