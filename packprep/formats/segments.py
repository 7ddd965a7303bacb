"""Segments end to end, with their columns: the form in which rows are written and read.

    lengths        [3, 2]
    per_token      {"input_ids": [a, b, c, d, e]}
    per_segment    {"doc_ids": [7, 2]}

The first three tokens are a segment of document 7, and the other two a segment of document 2.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Segments(NamedTuple):
    """Some segments' lengths, and their values in each column."""

    lengths: np.ndarray
    per_token: dict[str, np.ndarray]
    per_segment: dict[str, np.ndarray]


def take_segments(
    source: Any, indexes: np.ndarray, starts: np.ndarray, lengths: np.ndarray
) -> Segments:
    """Copies from a `Shard` or `Segments`: the segments `indexes`, and these runs of tokens."""
    # The empty run gives the result its type even when there is no other.
    runs = [slice(0, 0), *map(slice, starts.tolist(), (starts + lengths).tolist())]
    per_token = {
        name: np.concatenate([values[run] for run in runs])
        for name, values in source.per_token.items()
    }
    # A shard's booleans become an array only when they are sliced.
    per_segment = {name: values[:][indexes] for name, values in source.per_segment.items()}
    return Segments(lengths, per_token, per_segment)


def join_segments(parts: Sequence[Segments]) -> Segments:
    """Puts parts that have the same columns end to end."""

    def join_columns(tables: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}

    return Segments(
        np.concatenate([part.lengths for part in parts], dtype=np.int64),
        join_columns([part.per_token for part in parts]),
        join_columns([part.per_segment for part in parts]),
    )


def join_entries(pieces: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Copies structured arrays end to end as plain bytes. NumPy would copy them field by field."""
    as_bytes = [piece.view(np.uint8) for piece in pieces]
    return np.concatenate([np.empty(0, np.uint8), *as_bytes]).view(dtype)


def sorted_distinct(numbers: np.ndarray) -> np.ndarray:
    """`np.unique` for numbers from 0 up. That one hashes them, and takes many times as long."""
    ordered = np.sort(numbers)
    return ordered[np.diff(ordered, prepend=-1) != 0]


def aligned(lengths: np.ndarray, align: int) -> np.ndarray:
    """The lengths rounded up to multiples of `align`: the slots that they take in a batch."""
    return (lengths + align - 1) // align * align


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Where runs of these lengths start, end to end: [3, 2, 4] gives [0, 3, 5]."""
    return np.cumsum(lengths) - lengths


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Several ranges end to end: starts [7, 2] and lengths [3, 2] give [7, 8, 9, 2, 3]."""
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())
