"""A vocabulary as a tree of bytes, and the searches of Unigram and WordPiece in it."""

import numpy as np

from packprep.jit import kernel

_UNKNOWN_PENALTY = 10.0
_SPREAD = 0x9E3779B1
_ROOT = -1
# In WordPiece's input, a space ends a word and a line break ends a text.
_WORD_END, _TEXT_END = b" \n"


class Trie:
    def __init__(self, vocab: dict[str, int]) -> None:
        tokens = list(map(str.encode, vocab))
        data, edges = np.frombuffer(b"".join(tokens), np.uint8), np.cumsum([0, *map(len, tokens)])
        self._longest = int(np.diff(edges).max(initial=4))
        size = 1 << (2 * len(data)).bit_length()
        self._steps, self._ids = np.zeros(size, np.int64), np.full(size, -1, np.int32)
        _fill(data, edges, np.fromiter(vocab.values(), np.int32), self._steps, self._ids)

    def best_paths(
        self, data: np.ndarray, edges: np.ndarray, scores: np.ndarray, unknown: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Unigram's ids for the words between the edges, and where each word's start."""
        back = np.zeros(len(data) + 1, np.min_scalar_type(self._longest))
        best = np.zeros(1 << self._longest.bit_length(), np.float64)
        return _best_paths(data, edges, self._steps, self._ids, scores, unknown, best, back)

    def longest_first(
        self, data: np.ndarray, texts: int, prefix: str, longest: int, unknown: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """WordPiece's ids, and where each text's start. `prefix` marks tokens inside a word."""
        marks = np.frombuffer(prefix.encode(), np.uint8)
        return _longest_first(data, texts, self._steps, self._ids, marks, longest, unknown)


@kernel
def _child(steps: np.ndarray, node: int, byte: int) -> tuple[int, int]:
    """A node is the slot of the step that leads to it. Returns that slot, or a free one."""
    step, mask = (node + 2) * 256 + byte, len(steps) - 1
    slot = (step * _SPREAD >> 12) & mask
    while steps[slot] and steps[slot] != step:
        slot = (slot + 1) & mask
    return slot, step


@kernel
def _fill(
    data: np.ndarray, edges: np.ndarray, tokens: np.ndarray, steps: np.ndarray, ids: np.ndarray
) -> None:
    for token in range(len(edges) - 1):
        node = -1
        for byte in data[edges[token] : edges[token + 1]]:
            node, step = _child(steps, node, byte)
            steps[node] = step
        if node >= 0:
            ids[node] = tokens[token]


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


@kernel
def _longest_first(
    data: np.ndarray,
    texts: int,
    steps: np.ndarray,
    ids: np.ndarray,
    prefix: np.ndarray,
    longest: int,
    unknown: int,
) -> tuple[np.ndarray, np.ndarray]:
    inside, goes_on = _ROOT, True
    for byte in prefix:
        inside = _child(steps, inside, byte)[0]
        goes_on &= steps[inside] != 0
    found, bounds = np.empty(len(data), np.uint32), np.zeros(texts + 1, np.int64)
    start = characters = done = text = 0
    for stop in range(len(data)):
        if data[stop] != _WORD_END and data[stop] != _TEXT_END:
            characters += data[stop] & 0xC0 != 0x80
            continue
        at, first, token = start, done, 0 if characters <= longest else -1
        while at < stop and token >= 0:
            node, token = _ROOT if at == start else inside, -1
            for end in range(at, stop if at == start or goes_on else at):
                node = _child(steps, node, data[end])[0]
                if steps[node] == 0:
                    break
                if ids[node] >= 0:
                    token, at = ids[node], end + 1
            found[done] = token
            done += 1
        if token < 0:
            found[first], done = unknown, first + 1
        if data[stop] == _TEXT_END:
            text += 1
            bounds[text] = done
        start, characters = stop + 1, 0
    return found[:done], bounds
