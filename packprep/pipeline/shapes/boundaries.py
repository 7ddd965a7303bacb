"""Recognises, by its numbers, a column with which another packer marked a record's documents.

For 8 tokens in two documents, these all say the same:

    lengths [4, 4]    offsets [0, 4]    spans [[0, 4], [4, 8]]
    positions [0, 1, 2, 3, 0, 1, 2, 3]    document numbers [1, 1, 1, 1, 2, 2, 2, 2]
"""

import re
from typing import Any

import numpy as np

from packprep.pipeline.shapes.structured import decoded_or_same

# With such a name, numbers that merely could be boundaries are taken for them.
_LIKELY = re.compile(r"seq|doc|seg|bound|pack|cu_|eos|eod", re.I)
# These describe or divide one document in other ways.
_OTHER = re.compile(
    r"type|word|mask|label|tag|score|rating|turn|role|message|sentence|step"
    r"|prompt|question|response|answer|assistant",
    re.I,
)


def shows_boundaries(name: str, value: Any, tokens: int) -> bool:
    if isinstance(value := decoded_or_same(value), dict):
        return any(shows_boundaries(f"{name}.{key}", own, tokens) for key, own in value.items())
    if (numbers := _whole_numbers(value)) is None or _OTHER.search(name):
        return False
    # Lists of a fixed size are filled up with 0 or -1.
    real = numbers[: np.flatnonzero(np.r_[True, numbers > 0])[-1]]
    if not len(real) or real.min() < 0:
        return False
    likely = _LIKELY.search(name) is not None
    if len(numbers) == tokens:
        if _are_positions(real) or _are_document_numbers(real, likely):
            return True
        return likely and real.max() > 1 and _are_lengths(real, tokens, False)
    padded = likely and "len" in name.lower()
    return _are_lengths(real, tokens, padded) or (not padded and _are_offsets(real, tokens, likely))


def _whole_numbers(value: Any) -> np.ndarray | None:
    if isinstance(value, list) and value and all(type(own) is list for own in value):
        value = [number for own in value for number in own]
    if isinstance(value, list) and set(map(type, value)) == {int} and max(map(abs, value)) < 2**62:
        value = np.array(value)
    is_whole = isinstance(value, np.ndarray) and value.dtype.kind in "iu"
    return value.astype(np.int64) if is_whole else None


def _are_positions(numbers: np.ndarray) -> bool:
    steps = np.diff(numbers)
    restarts = (numbers[1:] == numbers[0]) & (steps < 0)
    return bool(numbers[0] <= 2 and restarts.any() and (restarts | (steps == 1)).all())


def _are_document_numbers(numbers: np.ndarray, likely: bool) -> bool:
    steps = np.diff(numbers)
    if not ((steps == 0).any() and (steps > 0).any() and (steps >= 0).all()):
        return False
    # 0s and then 1s are as often a mask.
    return likely or bool(numbers[-1] > 1 and steps.max() == 1)


def _are_lengths(numbers: np.ndarray, tokens: int, padded: bool) -> bool:
    fits = numbers.sum() <= tokens if padded else numbers.sum() == tokens
    return bool(len(numbers) > 1 and numbers.min() > 0 and fits)


def _are_offsets(numbers: np.ndarray, tokens: int, likely: bool) -> bool:
    anchored = likely or numbers[0] == 0 or numbers[-1] >= tokens - 1
    cuts = (numbers > 0) & (numbers < tokens - 1)
    return bool(anchored and cuts.any() and (np.diff(numbers) >= 0).all() and numbers[-1] <= tokens)
