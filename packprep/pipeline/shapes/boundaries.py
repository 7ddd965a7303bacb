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
_LIKELY = re.compile(r"seq|doc|seg|bound|pack|cu_|sample|example|pos|eos|eod", re.I)
# These count or divide one document's tokens in other ways.
_OTHER = re.compile(r"type|word|mask|label|turn|role|prompt|response|message|sentence|step", re.I)


def shows_boundaries(name: str, value: Any, tokens: int) -> bool:
    value = decoded_or_same(value)
    if isinstance(value, dict):
        return any(shows_boundaries(f"{name}.{key}", own, tokens) for key, own in value.items())
    if isinstance(value, list) and value and all(type(own) is list for own in value):
        value = [number for own in value for number in own]
    if isinstance(value, list) and set(map(type, value)) == {int} and max(map(abs, value)) < 2**62:
        value = np.array(value)
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "iu" or not len(value):
        return False
    if _OTHER.search(name):
        return False
    numbers, likely = value.astype(np.int64), bool(_LIKELY.search(name))
    # Lists of a fixed size are filled up with 0 or -1.
    real = numbers[: np.flatnonzero(np.r_[True, numbers > 0])[-1]]
    steps = np.diff(real)
    if not len(real) or real.min() < 0:
        return False
    if len(numbers) == tokens:
        restarts = (real[1:] == real[0]) & (steps < 0)
        if real[0] <= 2 and restarts.any() and (restarts | (steps == 1)).all():
            return True
        # A 0 and then 1s is as often a mask.
        numbered = (steps == 0).any() and (steps > 0).any() and (steps >= 0).all()
        if numbered and (likely or (real[-1] > 1 and steps.max() == 1)):
            return True
        if not likely or real.max() == 1:
            return False
    if (
        len(real) > 1
        and real.min() > 0
        and (real.sum() == tokens or (likely and real.sum() < tokens))
    ):
        return True
    cuts = real[(real > 0) & (real < tokens - 1)]
    anchored = likely or real[0] == 0 or real[-1] >= tokens - 1
    ordered = (steps >= 0).all() and real[-1] <= tokens and len(numbers) < tokens
    return bool(len(cuts) and anchored and ordered and (len(real) > 1 or "len" not in name.lower()))
