"""Segments end to end, with their columns: the form in which rows are written and read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Segments(NamedTuple):
    """lengths [3, 2], per_token {"input_ids": [a, b, c, d, e]}, per_segment {"doc_ids": [7, 2]}"""

    lengths: np.ndarray
    per_token: dict[str, np.ndarray]
    per_segment: dict[str, np.ndarray]


def take(source: Any, indexes: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> Segments:
    """Copies segments of `source`, a shard or `Segments`: of each, `length` tokens from `start`."""
    runs = [slice(0, 0), *map(slice, starts.tolist(), (starts + lengths).tolist())]
    return Segments(
        lengths,
        {name: np.concatenate([own[r] for r in runs]) for name, own in source.per_token.items()},
        {name: own[:][indexes] for name, own in source.per_segment.items()},
    )


def join(parts: Sequence[Segments]) -> Segments:
    """Of parts that have the same columns."""
    lengths, *tables = zip(*parts, strict=True)
    columns = ({name: np.concatenate([t[name] for t in own]) for name in own[0]} for own in tables)
    return Segments(np.concatenate(lengths, dtype=np.int64), *columns)


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """[3, 2, 4] -> [0, 3, 5]"""
    return np.cumsum(lengths) - lengths


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """[7, 2], [3, 2] -> [7, 8, 9, 2, 3]"""
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())
