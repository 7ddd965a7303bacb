"""Segments end to end, with their columns: the form in which rows are written and read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from packprep.formats.columns import Column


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


def join(parts: Sequence[Segments], columns: Sequence[Column]) -> Segments:
    """A column that only some of the parts have takes its default in the others."""
    lengths, *tables = zip(*parts, strict=True)
    joined = Segments(np.concatenate(lengths, dtype=np.int64), {}, {})
    for column in columns:
        per_token = column.per == "token"
        pieces = [table.get(column.name) for table in tables[not per_token]]
        if column.default is not None:
            if all(piece is None for piece in pieces):
                continue
            sizes = (own.sum() if per_token else len(own) for own in lengths)
            pieces = [
                np.full(size, column.default, column.dtype) if piece is None else piece
                for piece, size in zip(pieces, sizes, strict=True)
            ]
        (joined.per_token if per_token else joined.per_segment)[column.name] = np.concatenate(
            pieces
        )
    return joined


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """[3, 2, 4] -> [0, 3, 5]"""
    return np.cumsum(lengths) - lengths


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """[7, 2], [3, 2] -> [7, 8, 9, 2, 3]"""
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())
