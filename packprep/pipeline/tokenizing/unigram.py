"""The Unigram model's search for the best path, with the reference's arithmetic and tie-breaks.

Unigram text can be cut only between words, so a fifth or more of it is new to the piece table,
and the reference spends nearly all of its time in this search.
"""

import re
from collections.abc import Iterator

import msgspec
import numpy as np
from tokenizers import Tokenizer

from packprep.jit import kernel
from packprep.pipeline.tokenizing.allowlist import METASPACE
from packprep.pipeline.tokenizing.cuts import PRINTED
from packprep.pipeline.tokenizing.piece_table import flatten
from packprep.pipeline.tokenizing.tokens import Tokens

_UNKNOWN_PENALTY = 10.0
_SPREAD = 0x9E3779B1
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
        data, edges = flatten([piece.encode() for piece, _ in model["vocab"]])
        self._longest = int(np.diff(edges).max(initial=4))
        size = 1 << (2 * len(data)).bit_length()
        self._steps, self._ids = np.zeros(size, np.int64), np.full(size, -1, np.int32)
        _fill_trie(data, edges, self._steps, self._ids)
        self._normalize = tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
        self._split = tokenizer.pre_tokenizer.pre_tokenize_str
        kept = "".join(c for c in PRINTED if self._normalize(c) == c)
        self._plain = re.compile(f"([ \t\n\r]{{1,64}})([{re.escape(kept)}]+)").fullmatch
        self._leads: dict[str, list[bytes]] = {}

    def encode(self, texts: list[str]) -> Tokens:
        data, word_edges, edges = self._words_of(texts)
        back = np.zeros(len(data) + 1, np.min_scalar_type(self._longest))
        best = np.zeros(1 << self._longest.bit_length(), np.float64)
        model = self._steps, self._ids, self._scores, self._unknown
        ids, bounds = _best_paths(data, word_edges, *model, best, back)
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


@kernel
def _child(steps: np.ndarray, node: int, byte: int) -> tuple[int, int]:
    """A node is the slot of the step that leads to it. Returns that slot, or a free one."""
    step, mask = (node + 2) * 256 + byte, len(steps) - 1
    slot = (step * _SPREAD >> 12) & mask
    while steps[slot] and steps[slot] != step:
        slot = (slot + 1) & mask
    return slot, step


@kernel
def _fill_trie(data: np.ndarray, edges: np.ndarray, steps: np.ndarray, ids: np.ndarray) -> None:
    for token in range(len(edges) - 1):
        node = -1
        for byte in data[edges[token] : edges[token + 1]]:
            node, step = _child(steps, node, byte)
            steps[node] = step
        if node >= 0:
            ids[node] = token


@kernel
def _best_paths(
    data: np.ndarray,
    edges: np.ndarray,
    steps: np.ndarray,
    ids: np.ndarray,
    scores: np.ndarray,
    unknown: int,
    best: np.ndarray,
    back: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """For the best path to each byte, `back` gets the size of its last token.

    One word can be a whole document, so the paths' scores go round in `best`.
    """
    found, bounds, done = np.empty(len(data), np.uint32), np.zeros_like(edges), 0
    unknown_score, ring = scores.min() - _UNKNOWN_PENALTY, len(best) - 1
    for word in range(len(edges) - 1):
        start, stop = edges[word], edges[word + 1]
        at, best[start & ring] = start, 0.0
        while at < stop:
            following = at + 1 + (data[at] >= 0xC0) + (data[at] >= 0xE0) + (data[at] >= 0xF0)
            node = -1
            for end in range(at + 1, stop + 1):
                if node >= 0 and steps[node] == 0:
                    node = -2  # No token goes on like this, but the character may not be over.
                if node == -2 and end > following:
                    break
                if node > -2:
                    node = _child(steps, node, data[end - 1])[0]
                token = ids[node] if node >= 0 else -1
                if token >= 0 or end == following:
                    score = best[at & ring] + (scores[token] if token >= 0 else unknown_score)
                    if back[end] == 0 or score > best[end & ring]:
                        best[end & ring], back[end] = score, end - at
            at = following

        first = done
        while at > start:
            end, at, node = at, at - np.int64(back[at]), -1
            for byte in data[at:end]:
                node = _child(steps, node, byte)[0]
                if steps[node] == 0:
                    break
            token = ids[node] if ids[node] >= 0 else unknown
            if done == first or not token == unknown == found[done - 1]:
                found[done] = token
                done += 1
        for index in range((done - first) // 2):
            left, right = first + index, done - 1 - index
            found[left], found[right] = found[right], found[left]
        bounds[word + 1] = done
    return found[:done], bounds
