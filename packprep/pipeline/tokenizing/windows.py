"""Encodes a huge text in overlapping windows, since tokenizers needs over 100 bytes a character.

Two windows are joined only where both give the same tokens for a long stretch. For BPE that
proves the result: a token sequence is the encoding exactly if each adjacent pair is. Other models
are also joined only between two words of the pre-tokenizer, which they encode independently.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from tokenizers import Tokenizer

WINDOW = 1 << 19
_TRIES = 4


@dataclass(frozen=True)
class _Window:
    # One row for each token: id, start, end
    tokens: np.ndarray
    opens_word: np.ndarray
    stop: int


def encode_in_windows(tokenizer: Tokenizer, text: str) -> tuple[np.ndarray, np.ndarray]:
    """The ids and the character offsets that encoding `text` whole would give."""
    tokens = np.concatenate(list(_stretches(tokenizer, text)))
    return tokens[:, 0], tokens[:, 1:]


def ids_in_windows(tokenizer: Tokenizer, text: str) -> np.ndarray:
    return np.concatenate([tokens[:, 0].copy() for tokens in _stretches(tokenizer, text)])


def _stretches(tokenizer: Tokenizer, text: str) -> Iterator[np.ndarray]:
    anywhere = type(tokenizer.model).__name__ == "BPE"
    start, first, window = 0, 0, _encode(tokenizer, text, 0, WINDOW)
    while window.stop < len(text):
        overlap = WINDOW // 16
        for candidate in _starts(window, overlap):
            following = _encode(tokenizer, text, candidate, WINDOW)
            if seam := _seam(window, following, window.stop - overlap // 2, overlap // 8, anywhere):
                yield window.tokens[first : seam[0]]
                start, first, window = candidate, seam[1], following
                break
        else:
            window = _encode(tokenizer, text, start, 2 * (window.stop - start))
    yield window.tokens[first:]


def _encode(tokenizer: Tokenizer, text: str, start: int, size: int) -> _Window:
    encoding = tokenizer.encode(text[start : start + size], add_special_tokens=False)
    tokens = np.empty((len(encoding), 3), np.uint32)
    tokens[:, 0] = encoding.ids
    tokens[:, 1:] = np.array(encoding.offsets, np.uint32).reshape(-1, 2) + start
    return _Window(tokens, np.diff(np.array(encoding.word_ids), prepend=-1) != 0, start + size)


def _starts(window: _Window, overlap: int) -> list[int]:
    """Where the next window might fall into step: at words if there are any, else at tokens."""
    starts = window.tokens[:, 1].astype(np.int64)
    near = (starts >= window.stop - overlap) & (starts < window.stop - overlap * 3 // 4)
    chosen = starts[near & window.opens_word]
    return list(np.unique(chosen if len(chosen) else starts[near])[:_TRIES].tolist())


def _seam(
    left: _Window, right: _Window, middle: int, reach: int, anywhere: bool
) -> tuple[int, int] | None:
    """A token's index in both windows, if they agree all around it."""
    edges = [middle - reach, middle + reach]
    (a, a_stop), (b, b_stop) = (np.searchsorted(w.tokens[:, 1], edges) for w in (left, right))
    if a_stop - a < 2 or not np.array_equal(left.tokens[a:a_stop], right.tokens[b:b_stop]):
        return None
    safe = (left.opens_word[a + 1 : a_stop] & right.opens_word[b + 1 : b_stop]) | anywhere
    step = 1 + int(safe.argmax())
    return (int(a) + step, int(b) + step) if safe.any() else None
