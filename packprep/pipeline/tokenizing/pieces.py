"""Words repeat, so this engine cuts text into pieces and encodes each distinct piece once.

"to be, to be" is cut into "to", " be", ",", " to" and " be", and the last is only looked up.

The few pieces that hold an added token, or that get a space put before them for starting a text,
go to the reference. The rest go to the family's quickest model, which need know of neither.
"""

import re
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import msgspec
import numpy as np
from tokenizers.pre_tokenizers import Digits

from packprep.pipeline.tokenizing.controls import Controls
from packprep.pipeline.tokenizing.cuts import START, find_cuts
from packprep.pipeline.tokenizing.engine import EngineMismatch
from packprep.pipeline.tokenizing.families import (
    DIGITS_THEN_BYTES,
    METASPACE,
    adds_prefix,
    without_prefix,
)
from packprep.pipeline.tokenizing.fast import FastEngine
from packprep.pipeline.tokenizing.piece_table import PieceTable, as_text
from packprep.pipeline.tokenizing.reference import Reference
from packprep.pipeline.tokenizing.tokens import Tokens
from packprep.pipeline.tokenizing.unigram import Unigram
from packprep.pipeline.tokenizing.wordpiece import WordPiece

_Encoding = Callable[[list[str]], Tokens]
# Stands for the text before a piece. No vocabulary has it, so it merges with nothing.
_EARLIER_TEXT = "\U0010fffe"
_BETWEEN = "\ud800"
_LONGEST_KEPT = 256


def _numerals() -> str:
    """What the reference takes for digits, and all of the higher planes, for a pattern's set."""
    text = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x10000)]))
    # With letters around each, only a digit is a word of one character.
    words = Digits(individual_digits=True).pre_tokenize_str("a" + "aa".join(text) + "a")
    return "".join(word for word, _ in words if len(word) == 1) + "\U00010000-\U0010ffff"


class PieceEngine:
    def __init__(self, family: str, json: str, reference: Reference) -> None:
        self._family, self._json, self._reference = family, json, reference
        self._table = cache(self._make_table)
        self._kept_place = lru_cache(maxsize=1 << 17)(self._place)

    def encode(self, texts: list[str], parse: bool) -> Tokens:
        return self._table(parse).encode(texts).tokens

    def encode_with_places(
        self, texts: list[str], owners: np.ndarray, places: np.ndarray
    ) -> tuple[Tokens, np.ndarray, np.ndarray]:
        """As the reference's. A place is a byte of the text that its owner names."""
        found = self._table(True).encode(texts)
        at = found.text_starts[owners] + 1 + places
        index = found.starts.searchsorted(at, "right") - 1
        counts = np.tile(found.firsts[index] - found.tokens.bounds[owners], (2, 1))
        inside = np.flatnonzero(found.starts[index] < at)
        spans = found.starts[index[inside]], at[inside], found.starts[index[inside] + 1]
        within = [
            (self._kept_place if stop - start < _LONGEST_KEPT else self._place)(
                found.data[start:stop], place - start
            )
            for start, place, stop in zip(*(own.tolist() for own in spans), strict=True)
        ]
        counts[:, inside] += np.array(within, np.int64).reshape(-1, 2).T
        return found.tokens, counts[0], counts[1]

    def _place(self, piece: bytes, place: int) -> tuple[int, int]:
        """How many of the piece's tokens end by that byte, and how many start before it."""
        text, others = self._in_context(as_text(piece))
        characters = len(text) - len(as_text(piece[place:]))
        _, ended, started = self._reference.encode_with_places(text, (), [characters])
        return int(ended[0]) - others, int(started[0]) - others

    def _make_table(self, parse: bool) -> PieceTable:
        reference, spec = self._reference, msgspec.json.decode(self._json)
        model = self._model(spec, parse)  # First, since fastokens loads beside the rest.
        prefixed = self._family == "sentencepiece" and adds_prefix(spec)
        self._earlier = _EARLIER_TEXT * prefixed
        self._earlier_tokens = len(reference.encode([self._earlier], parse).ids)
        cuts = find_cuts(self._family, spec, reference, parse, prefixed)
        active = reference.active(parse)
        # A normalized token matches whichever way its spaces are written.
        space = " " if any(token.normalized for token in active) else METASPACE
        special = Controls([START, *(t.content.replace(METASPACE, space) for t in active)])
        # Without the step for digits, fastokens is several times as quick.
        pattern = special.pattern.pattern + (
            f"|[{_numerals()}]" if self._family == "digits" else ""
        )
        learn = partial(self._learn, model, re.compile(pattern), space, parse)
        return PieceTable(cuts, learn)

    def _model(self, spec: dict[str, Any], parse: bool) -> _Encoding:
        if self._family == "unigram":
            return Unigram(self._reference.tokenizer(parse)).encode
        if self._family == "wordpiece":
            return WordPiece(self._reference.tokenizer(parse)).encode
        if self._family == "digits":
            spec = spec | {"pre_tokenizer": DIGITS_THEN_BYTES[-1] | {"trim_offsets": False}}
        else:
            spec = without_prefix(spec)
        json = msgspec.json.encode(spec | {"added_tokens": []}).decode()
        return partial(self._by_fastokens, FastEngine(json, self._by_reference), parse)

    def _by_fastokens(self, engine: FastEngine, parse: bool, pieces: list[str]) -> Tokens:
        try:
            return engine.loaded().encode(pieces, parse)
        except EngineMismatch:
            return self._by_reference(pieces, parse)

    def _learn(
        self, model: _Encoding, special: re.Pattern[str], space: str, parse: bool, pieces: list[str]
    ) -> Tokens:
        joined, index, at, chosen = _BETWEEN.join(pieces).replace(METASPACE, space), 0, 0, {}
        for found in special.finditer(joined):
            index, at = index + joined.count(_BETWEEN, at, found.start()), found.start()
            chosen[index] = pieces[index]
        apart = self._by_reference(list(chosen.values()), parse)
        for index in chosen:
            pieces[index] = ""
        return model(pieces).replace({index: apart[n] for n, index in enumerate(chosen)})

    def _by_reference(self, pieces: list[str], parse: bool) -> Tokens:
        contexts = list(map(self._in_context, pieces))
        tokens = self._reference.encode([text for text, _ in contexts], parse)
        return Tokens.join([tokens[n][others:] for n, (_, others) in enumerate(contexts)])

    def _in_context(self, piece: str) -> tuple[str, int]:
        """A text that ends with the piece's tokens, and how many others come before them."""
        if piece.startswith(START):
            return piece[1:], 0
        return self._earlier + piece, self._earlier_tokens
