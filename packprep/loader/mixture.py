"""Several datasets as one, by weight, with nothing rebuilt."""

import math
import operator
import warnings
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import reduce
from itertools import accumulate, pairwise

import numpy as np

from packprep.errors import PackprepError, UsageError
from packprep.formats.columns import SHARED_PREFIXES, Column, wider
from packprep.formats.manifest import digest
from packprep.formats.row_counts import ROW_DTYPE
from packprep.formats.shard import Shard
from packprep.loader.dataset import PackedDataset, source_of
from packprep.loader.source import RowLayout, RowSource

_MAX_ROWS = 2**31  # The interleaving multiplies two row counts in 64 bits.


def mix(
    datasets: Sequence[PackedDataset], weights: Sequence[float], *, rows: int | None = None
) -> "Mixture":
    """Several datasets as one, which goes wherever a dataset goes.

    `weights` are shares of the rows: under [3, 1], the first dataset gives three rows in four.
    An epoch has `rows` rows; by default, just enough to show every row of every dataset.
    """
    if isinstance(datasets, PackedDataset) or not datasets:
        raise UsageError("mix takes a list of one or more datasets.")
    sources = [source_of(dataset, "mix") for dataset in datasets]
    if len(weights) != len(datasets) or not all(0 <= w < math.inf for w in weights):
        raise UsageError(f"mix needs one weight of 0 or more per dataset, not {list(weights)}.")
    if not any(weights):
        raise UsageError("Every weight is 0. Give at least one dataset a positive weight.")
    _check_compatible(sources)

    exact = [Fraction(str(float(weight))) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    if rows is None:
        rows = max(math.ceil(len(d) / s) for d, s in zip(datasets, shares, strict=True) if s)
    if not 0 < (rows := operator.index(rows)) <= _MAX_ROWS:
        raise UsageError(f"An epoch would have {rows:,} rows. Set rows= from 1 to {_MAX_ROWS:,}.")
    ends = [math.floor(rows * share) for share in accumulate(shares)]
    quotas = [stop - start for start, stop in pairwise([0, *ends])]
    if any(share and not quota for share, quota in zip(shares, quotas, strict=True)):
        raise UsageError(f"In {rows:,} rows, some dataset's share is under one row. Raise rows=.")
    return Mixture(list(datasets), quotas)


class Mixture(PackedDataset):
    """What `mix` returns."""

    def __init__(self, datasets: list[PackedDataset], quotas: list[int]) -> None:
        self._datasets, self._quotas = datasets, quotas
        self._source = _MixedRows([source_of(dataset, "mix") for dataset in datasets], quotas)

    @property
    def repeats(self) -> list[float]:
        """How many times an epoch passes over each dataset."""
        return [quota / len(d) for d, quota in zip(self._datasets, self._quotas, strict=True)]

    def __repr__(self) -> str:
        parts = (f"{d!r} x {n:.3g}" for d, n in zip(self._datasets, self.repeats, strict=True))
        return f"<mix of {len(self):,} rows: {', '.join(parts)}>"


class _MixedRows(RowSource):
    """Evenly interleaved. A source is reshuffled whenever it runs out, even within an epoch."""

    def __init__(self, sources: list[RowSource], quotas: list[int]) -> None:
        self._sources, self._quotas = sources, quotas
        self._first_ids = [0, *accumulate(source.stored_rows for source in sources)]
        self.stored_rows = self._first_ids[-1]
        self.tokenizer = next((source.tokenizer for source in sources if source.tokenizer), None)
        layouts = [source.layout for source in sources]
        self.layout = replace(
            sources[0].layout,
            seq_len=max(source.layout.seq_len for source in sources),
            max_segments=max(source.layout.max_segments for source in sources),
            kept=_common_columns(sources),
            features=frozenset().union(*(layout.features for layout in layouts)),
            processor=next((layout.processor for layout in layouts if layout.processor), None),
            max_row_keys=_max_row_keys(layouts),
        )
        self.fingerprint = digest([[source.fingerprint for source in sources], quotas])

    def __len__(self) -> int:
        return sum(self._quotas)

    def tokenizer_json(self) -> bytes | None:
        return next((source.tokenizer_json() for source in self._sources if source.tokenizer), None)

    def holds_image(self, image: int) -> bool:
        return any(source.holds_image(image) for source in self._sources)

    def read_image(self, image: int) -> bytes:
        # An id is a hash of the file, so any dataset's copy will do.
        holders = (source for source in self._sources if source.holds_image(image))
        return next(holders, self._sources[0]).read_image(image)

    def row_id_at(self, index: int) -> int:
        return int(self.row_ids(np.array([index]), (0,))[0])

    def row_ids(self, positions: np.ndarray, key: tuple[int, ...] | None) -> np.ndarray:
        epochs, places = np.divmod(positions, len(self))
        result, pending = np.empty_like(positions), np.arange(len(positions))
        left = len(self)
        # Each source in turn takes `quota` evenly spaced places of those that are left.
        for number, (source, quota) in enumerate(zip(self._sources, self._quotas, strict=True)):
            if quota == 0:
                continue
            before = places * quota // left
            taken = (places + 1) * quota // left > before
            own = epochs[pending[taken]] * quota + before[taken]
            ids = source.row_ids(own, None if key is None else (*key, number))
            result[pending[taken]] = ids + self._first_ids[number]
            pending, places, left = pending[~taken], (places - before)[~taken], left - quota
        return result

    def row_counts(self, row_ids: np.ndarray) -> np.ndarray:
        counts = np.empty(len(row_ids), ROW_DTYPE)
        for source, (first, stop) in zip(self._sources, pairwise(self._first_ids), strict=True):
            own = (first <= row_ids) & (row_ids < stop)
            counts[own] = source.row_counts(row_ids[own] - first)
        return counts

    def prefetch(self, row_ids: np.ndarray) -> None:
        for source, (first, stop) in zip(self._sources, pairwise(self._first_ids), strict=True):
            source.prefetch(row_ids[(first <= row_ids) & (row_ids < stop)] - first)

    def find_row(self, row_id: int) -> tuple[Shard, int]:
        number = bisect_right(self._first_ids, row_id) - 1
        return self._sources[number].find_row(row_id - self._first_ids[number])


def _max_row_keys(layouts: list[RowLayout]) -> int:
    """In a row without prefixes, the keys are its tokens."""
    if not any(layout.max_row_keys for layout in layouts):
        return 0
    return max(layout.max_row_keys or layout.seq_len for layout in layouts)


def _common_columns(sources: Sequence[RowSource]) -> tuple[Column, ...]:
    """The kept columns, each of a type that holds every dataset's values."""
    each = [{(c.name, c.per): c.dtype for c in source.layout.kept} for source in sources]
    for own in each:
        if odd := own.keys() ^ each[0].keys():
            name, per = min(odd)
            raise PackprepError(
                f"Only some of these datasets have a column {name!r} for each {per}, and no value "
                "could stand in for it. Build them all with the same --keep-column."
            )
    return tuple(Column(*key, reduce(wider, (own[key] for own in each))) for key in each[0])


def _check_compatible(sources: Sequence[RowSource]) -> None:
    vocabularies = {s.tokenizer.vocab_hash: s.tokenizer.name for s in sources if s.tokenizer}
    if len(vocabularies) > 1:
        raise PackprepError(
            f"These datasets have different tokenizers ({', '.join(vocabularies.values())}), so "
            "one id would mean different text. Build them all with the same --tokenizer."
        )
    if len(ends := {s.tokenizer.eos_id for s in sources if s.tokenizer} - {None}) > 1:
        warnings.warn(
            "These datasets end their documents with different EOS tokens "
            f"(ids {', '.join(sorted(map(str, ends)))}). Unless that is meant, build them all "
            "with the same --eos-token.",
            stacklevel=3,
        )
    processors = [source.layout.processor for source in sources if source.layout.processor]
    if any(processor != processors[0] for processor in processors):
        raise PackprepError(
            "These datasets' images were sized by different processors, so one batch cannot hold "
            "them. Build them all with the same --tokenizer and --processor-option."
        )
    if processors and any(SHARED_PREFIXES in source.layout.features for source in sources):
        raise PackprepError(
            "A batch cannot hold both images and shared prefixes. Repack the datasets that share "
            "prefixes without --share-prefixes."
        )
    if len({source.layout.align for source in sources}) > 1:
        raise PackprepError("These datasets are aligned differently. Build them with one --align.")
    if len({(source.layout.pairs, source.layout.labelled) for source in sources}) > 1:
        raise PackprepError(
            "Pairs, KTO-labelled rows and plain rows need different losses and cannot share a "
            "batch. Give each kind its own loader."
        )
