"""Several datasets as one, by weight, with nothing rebuilt."""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np

from packprep.errors import PackprepError, UsageError
from packprep.formats.row_counts import ROW_DTYPE
from packprep.loader.assemble import Row
from packprep.loader.source import RowSource

_MAX_ROWS = 2**31  # The interleaving multiplies two row counts in 64 bits.


def mix(
    datasets: Sequence[RowSource], weights: Sequence[float], *, rows: int | None = None
) -> "Mixture":
    """Each dataset supplies its weight's share of the rows.

    An epoch has `rows` rows; by default, just enough to show every row of every dataset.
    """
    if not datasets or not all(isinstance(d, RowSource) and len(d) for d in datasets):
        raise UsageError("mix takes a list of PackedArrowDatasets, none of them empty.")
    if len(weights) != len(datasets) or not all(0 <= w < math.inf for w in weights):
        raise UsageError(f"mix needs one weight of 0 or more per dataset, not {list(weights)}.")
    if not any(weights):
        raise UsageError("Every weight is 0. Give at least one dataset a positive weight.")
    _check_compatible(datasets)

    exact = [Fraction(str(float(weight))) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    if rows is None:
        rows = max(math.ceil(len(d) / s) for d, s in zip(datasets, shares, strict=True) if s)
    if not 0 < rows <= _MAX_ROWS:
        raise UsageError(f"An epoch would have {rows:,} rows. Set rows= from 1 to {_MAX_ROWS:,}.")
    ends = [math.floor(rows * share) for share in accumulate(shares)]
    quotas = [stop - start for start, stop in pairwise([0, *ends])]
    if any(share and not quota for share, quota in zip(shares, quotas, strict=True)):
        raise UsageError(f"In {rows:,} rows, some dataset's share is under one row. Raise rows=.")
    return Mixture(list(datasets), quotas)


class Mixture(RowSource):
    """Evenly interleaved. A dataset is reshuffled whenever it runs out, even within an epoch."""

    def __init__(self, datasets: list[RowSource], quotas: list[int]) -> None:
        self.datasets, self._quotas = datasets, quotas
        self._first_ids = [0, *accumulate(dataset.stored_rows for dataset in datasets)]
        self.stored_rows = self._first_ids[-1]
        self.tokenizer = next((d.tokenizer for d in datasets if d.tokenizer), None)
        self.layout = replace(
            datasets[0].layout,
            seq_len=max(dataset.layout.seq_len for dataset in datasets),
            max_segments=max(dataset.layout.max_segments for dataset in datasets),
        )
        identity = repr(([dataset.fingerprint for dataset in datasets], quotas))
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()[:32]

    @property
    def repeats(self) -> list[float]:
        """How many times an epoch passes over each dataset."""
        return [quota / len(d) for d, quota in zip(self.datasets, self._quotas, strict=True)]

    def __len__(self) -> int:
        return sum(self._quotas)

    def __repr__(self) -> str:
        parts = (f"{d!r} x {n:.3g}" for d, n in zip(self.datasets, self.repeats, strict=True))
        return f"<mix of {len(self):,} rows: {', '.join(parts)}>"

    def row_id_at(self, index: int) -> int:
        return int(self.row_ids(np.array([index]), (0,))[0])

    def row_ids(self, positions: np.ndarray, key: tuple[int, ...] | None) -> np.ndarray:
        epochs, places = np.divmod(positions, len(self))
        result, pending = np.empty_like(positions), np.arange(len(positions))
        left = len(self)
        # Each dataset in turn takes `quota` evenly spaced places of those that are left.
        for number, (dataset, quota) in enumerate(zip(self.datasets, self._quotas, strict=True)):
            if quota == 0:
                continue
            before = places * quota // left
            taken = (places + 1) * quota // left > before
            own = epochs[pending[taken]] * quota + before[taken]
            ids = dataset.row_ids(own, None if key is None else (*key, number))
            result[pending[taken]] = ids + self._first_ids[number]
            pending, places, left = pending[~taken], (places - before)[~taken], left - quota
        return result

    def row_counts(self, row_ids: np.ndarray) -> np.ndarray:
        counts = np.empty(len(row_ids), ROW_DTYPE)
        for dataset, (first, stop) in zip(self.datasets, pairwise(self._first_ids), strict=True):
            own = (first <= row_ids) & (row_ids < stop)
            counts[own] = dataset.row_counts(row_ids[own] - first)
        return counts

    def prefetch(self, row_ids: np.ndarray) -> None:
        for dataset, (first, stop) in zip(self.datasets, pairwise(self._first_ids), strict=True):
            dataset.prefetch(row_ids[(first <= row_ids) & (row_ids < stop)] - first)

    def read_row(self, row_id: int) -> Row:
        number = bisect_right(self._first_ids, row_id) - 1
        return self.datasets[number].read_row(row_id - self._first_ids[number])


def _check_compatible(datasets: Sequence[RowSource]) -> None:
    vocabularies = {d.tokenizer.vocab_hash: d.tokenizer.name for d in datasets if d.tokenizer}
    if len(vocabularies) > 1:
        raise PackprepError(
            f"These datasets have different tokenizers ({', '.join(vocabularies.values())}), so "
            "one id would mean different text. Build them all with the same --tokenizer."
        )
    if len({dataset.layout.align for dataset in datasets}) > 1:
        raise PackprepError("These datasets are aligned differently. Build them with one --align.")
    if len({(dataset.layout.pairs, dataset.layout.labelled) for dataset in datasets}) > 1:
        raise PackprepError(
            "Pairs, KTO-labelled rows and plain rows need different losses and cannot share a "
            "batch. Give each kind its own loader."
        )
