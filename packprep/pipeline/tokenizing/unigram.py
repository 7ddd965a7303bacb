"""The Unigram model's search for the best path, with the reference's arithmetic and tie-breaks.

Unigram text can be cut only between words, so a fifth or more of it is new to the piece table,
and the reference spends nearly all of its time in this search.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

import msgspec
import numpy as np
from tokenizers import Tokenizer

from packprep.pipeline.tokenizing.families import METASPACE
from packprep.pipeline.tokenizing.tokens import Tokens
from packprep.pipeline.tokenizing.trie import Trie

# The normalizer takes tens of bytes a character, so a longer text goes to it in parts.
_PART = 1 << 16
_LETTERS = re.compile(r"[\w!-~]{4}")
_HANGUL_PARTS = range(0x1100, 0x1200)


class Unigram:
    """For texts that hold no added token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        # Its JSON parser can be off in a score's last bit, so these are the scores as it read them.
        model = msgspec.json.decode(tokenizer.model.__getstate__())
        self._scores = np.array([score for _, score in model["vocab"]], np.float64)
        self._unknown = model["unk_id"]
        self._trie = Trie({piece: index for index, (piece, _) in enumerate(model["vocab"])})
        self._normalize = tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
        self._split = tokenizer.pre_tokenizer.pre_tokenize_str
        # Most pieces are white space and a word that normalizing leaves as it is.
        kept = re.escape("".join(filter(self._stays, map(chr, range(0xD800)))))
        self._plain = re.compile(f"([ \t\n\r]{{1,64}})([{kept}]+)").fullmatch
        self._lead = lru_cache(1 << 14)(lambda spaces: self._words(spaces + "a")[:-1])

    def _stays(self, character: str) -> bool:
        """Only marks and the parts of Hangul syllables combine with what comes before them."""
        alone = unicodedata.category(character)[0] in "LNPS" and ord(character) not in _HANGUL_PARTS
        return alone and self._normalize(character) == character != METASPACE

    def encode(self, texts: list[str]) -> Tokens:
        marked = [
            self._lead(plain[1]) + plain[2] if plain else self._words_in_parts(text)
            for text, plain in zip(texts, map(self._plain, texts), strict=True)
        ]
        data = np.frombuffer("".join(marked).encode(), np.uint8)
        first, second, third = METASPACE.encode()
        marks = (data[:-2] == first) & (data[1:-1] == second) & (data[2:] == third)
        edges = np.append(np.flatnonzero(marks), len(data))
        ids, bounds = self._trie.best_paths(data, edges, self._scores, self._unknown)
        return Tokens(ids, bounds[np.cumsum([0, *(text.count(METASPACE) for text in marked)])])

    def _words(self, text: str) -> str:
        """A word starts at each METASPACE: "to  be" -> "▁to▁be"."""
        return "".join([word for word, _ in self._split(self._normalize(text))])

    def _words_in_parts(self, text: str) -> str:
        if len(text) <= _PART:
            return self._words(text)
        first, *rest = (self._words(text[a:b]) for a, b in pairwise([0, *self._stops(text)]))
        return first + "".join(part.removeprefix(METASPACE) for part in rest)

    def _stops(self, text: str) -> Iterator[int]:
        """Places inside a word, with two characters on each side that normalizing leaves alone."""
        at = _PART
        while found := _LETTERS.search(text, at):
            run, at = found[0], found.end()
            if all(self._normalize(part) == part for part in (run, run[:2], run[2:])):
                yield at - 2
                at += _PART
        yield len(text)
