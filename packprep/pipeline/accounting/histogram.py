"""Counts of whole numbers: small enough for a receipt, and mergeable."""

from collections import Counter

import numpy as np


class Histogram:
    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def add(self, values: np.ndarray) -> None:
        self.merge([array.tolist() for array in np.unique(values, return_counts=True)])

    def merge(self, columns: list[list[int]]) -> None:
        self._counts.update(dict(zip(*columns, strict=True)))

    def columns(self) -> list[list[int]]:
        """The values in order, and their counts."""
        values = sorted(self._counts)
        return [values, [self._counts[value] for value in values]]

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        values, counts = self.columns()
        return np.array(values, np.int64), np.array(counts, np.int64)

    def percentile(self, percent: int) -> int:
        """The least value that this share of the entries do not exceed."""
        values, counts = self.arrays()
        rank = max(1, -(-int(counts.sum()) * percent // 100))
        return int(values[np.searchsorted(np.cumsum(counts), rank)]) if len(values) else 0

    def mean(self) -> float:
        values, counts = self.arrays()
        return int(values @ counts) / max(1, int(counts.sum()))
