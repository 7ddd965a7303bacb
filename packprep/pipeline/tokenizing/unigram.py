"""The Unigram model's search for the best path, with the reference's arithmetic and tie-breaks.

Unigram text can be cut only between words, so a fifth or more of it is new to the piece table,
and the reference spends nearly all of its time in this search.
"""

import re
from collections.abc import Iterator

import msgspec
import numpy as np
from tokenizers import Tokenizer

from packprep.pipeline.tokenizing.cuts import PRINTED
from packprep.pipeline.tokenizing.families import METASPACE
from packprep.pipeline.tokenizing.tokens import Tokens
from packprep.pipeline.tokenizing.trie import Trie, flatten

# The normalizer takes tens of bytes a character, so a longer text goes to it in parts.
_PART = 1 << 16
_LETTERS = re.compile(r"[\w!-~]{4}")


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
        kept = "".join(c for c in PRINTED if self._normalize(c) == c)
        self._plain = re.compile(f"([ \t\n\r]{{1,64}})([{re.escape(kept)}]+)").fullmatch
        self._leads: dict[str, list[bytes]] = {}

    def encode(self, texts: list[str]) -> Tokens:
        data, word_edges, edges = self._words_of(texts)
        ids, bounds = self._trie.best_paths(data, word_edges, self._scores, self._unknown)
        return Tokens(ids, bounds[edges])

    def _words_of(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray, list[int]]:
        """The words' bytes and edges, and the number of each text's first word."""
        words, edges = [], [0]
        for text in texts:
            if plain := self._plain(text):
                # Most pieces are white space and an ASCII word, which normalizing leaves as it is.
                words += self._leads.get(plain[1]) or self._lead(plain[1])
                words[-1] += plain[2].encode()
            elif len(text) > _PART:
                words += self._words_in_parts(text)
            else:
                words += self._words(text)
            edges.append(len(words))
        return *flatten(words), edges

    def _words(self, text: str) -> list[bytes]:
        return [word.encode() for word, _ in self._split(self._normalize(text))]

    def _words_in_parts(self, text: str) -> Iterator[bytes]:
        start, begun = 0, list[bytes]()
        for stop in self._stops(text):
            for index, word in enumerate(self._words(text[start:stop])):
                if start and not index:
                    word = word.removeprefix(METASPACE.encode())
                elif begun:
                    yield b"".join(begun)
                    begun = []
                begun.append(word)
            start = stop
        yield b"".join(begun)

    def _stops(self, text: str) -> Iterator[int]:
        """Places inside a word, with two characters on each side that normalizing leaves alone."""
        at = _PART
        while found := _LETTERS.search(text, at):
            run, at = found[0], found.end()
            if all(self._normalize(part) == part for part in (run, run[:2], run[2:])):
                yield at - 2
                at += _PART
        yield len(text)

    def _lead(self, spaces: str) -> list[bytes]:
        if len(self._leads) > 1 << 14:
            self._leads.clear()
        *words, last = self._words(spaces + "a")
        self._leads[spaces] = [*words, last.removesuffix(b"a")]
        return self._leads[spaces]
