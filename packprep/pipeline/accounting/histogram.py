"""Counts of whole numbers: small enough for a receipt, and mergeable."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Histogram:
    counts: dict[int, int] = field(default_factory=dict)

    def add(self, values: np.ndarray) -> None:
        distinct, counts = np.unique(values, return_counts=True)
        self.update(Histogram(dict(zip(distinct.tolist(), counts.tolist(), strict=True))))

    def update(self, other: "Histogram") -> None:
        for value, count in other.counts.items():
            self.counts[value] = self.counts.get(value, 0) + count

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """The values in order, and their counts."""
        values, counts = np.array(sorted(self.counts.items()), np.int64).reshape(-1, 2).T.copy()
        return values, counts

    def percentile(self, percent: int) -> int:
        """The least value that this share of the entries do not exceed."""
        values, counts = self.arrays()
        rank = max(1, -(-int(counts.sum()) * percent // 100))
        return int(values[np.searchsorted(np.cumsum(counts), rank)]) if len(values) else 0

    def mean(self) -> float:
        values, counts = self.arrays()
        return int(values @ counts) / max(1, int(counts.sum()))
