"""Several datasets as one, by weight, with nothing rebuilt.

ordering/quotas.py turns the weights into a schedule, and ordering/order.py tells how that picks
each row.
"""

import math
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate, zip_longest
from typing import Any

import numpy as np

from packprep.errors import UsageError
from packprep.formats.columns import DOC_IDS, SHARED_PREFIXES, SOURCE_IDS, Column, wider_dtype
from packprep.formats.manifest import digest
from packprep.formats.mixable import require_mixable
from packprep.formats.row_counts import ROW_DTYPE
from packprep.formats.segments import Segments
from packprep.formats.shard import Shard
from packprep.loader.blanking import blank_segments
from packprep.loader.dataset import PackedDataset, source_of
from packprep.loader.rows import RowLayout, RowSource, StoredRows
from packprep.ordering.order import UNITS
from packprep.ordering.quotas import Weights, parse_weights
from packprep.ordering.shuffle import ShuffleKey, group_indexes

PhaseWeights = Sequence[float] | Mapping[str, float]
MixWeights = PhaseWeights | Mapping[int, PhaseWeights]

# Beyond these a mix is probably not what its weights were meant to give, so it gets a warning.
_MANY_REPEATS = 4
_SHARES_FAR_APART = 0.05


def mix(
    datasets: Iterable[PackedDataset] | Mapping[str, PackedDataset],
    weights: MixWeights | None,
    *,
    by: str = "rows",
    rows: int | None = None,
    max_repeats: float | None = None,
    allow_different_eos: bool = False,
) -> "Mixture":
    """Several `datasets` as one, which goes wherever a dataset goes. Print it to see its shares.

    Under a loader's `samples_per_step`, read "sample" for "row" below.

    Args:
        datasets: A list, or a dict that gives them names. The weights may then go by name too.
        weights: Under [3, 1], the first dataset gives three parts in four. A schedule such as
            {0: [3, 1], 10**9: [1, 1]} changes them from that count of the run on. None gives
            every dataset once.
        by: What the weights and a schedule count: rows, tokens or targets.
        rows: The length of an epoch. By default it is just enough to show every row of every
            dataset, or under a schedule, to do that within the last phase.
        max_repeats: An epoch that would pass over a dataset more often than this is refused.
        allow_different_eos: Says that the model is meant to learn several ends of a document.
    """
    names = []
    if isinstance(datasets, Mapping):
        names, datasets = list(map(str, datasets)), datasets.values()
    datasets = [] if isinstance(datasets, PackedDataset) else list(datasets)
    if not datasets:
        raise UsageError("mix takes a list of one or more datasets.")
    parts = [source_of(dataset, "mix") for dataset in datasets]
    stored = [(str(rows.path), rows.manifest) for rows in _stored_datasets(parts)]
    require_mixable(stored, allow_different_eos)
    asked = parse_weights(names or list(map(_name_of, datasets)), weights, by, rows, max_repeats)
    mixture = Mixture(datasets, MixedRows(parts, asked, names))
    for surprise in mixture._find_surprises():
        warnings.warn(surprise, stacklevel=2)
    return mixture


class Mixture(PackedDataset):
    """What `mix` returns: a dataset that can also describe its shares."""

    _source: "MixedRows"

    def __init__(self, datasets: list[PackedDataset], source: "MixedRows") -> None:
        self._datasets = datasets
        self._source = source

    @property
    def names(self) -> list[str]:
        """The sources' names, or else their paths. A batch's `source_ids` index this list."""
        return list(self._source.weights.names)

    @property
    def datasets(self) -> list[PackedDataset]:
        """The datasets that were mixed, in the order of `names`."""
        return list(self._datasets)

    @property
    def repeats(self) -> list[float]:
        """How many times the first epoch passes over each dataset."""
        taken = self._source.schedule.rows_by_part(len(self))
        return [rows / len(dataset) for dataset, rows in zip(self._datasets, taken, strict=True)]

    def __repr__(self) -> str:
        repeated = zip(self._datasets, self.repeats, strict=True)
        parts = ", ".join(f"{dataset!r} x {repeats:.3g}" for dataset, repeats in repeated)
        return f"<mix of {len(self):,} rows: {parts}>"

    def __str__(self) -> str:
        schedule = self._source.schedule
        totals = ", ".join(f"{sum(self._amounts(unit)):,.0f} {unit}" for unit in UNITS)
        lines = [
            f"A mix by {schedule.by}. An epoch has {totals}.",
            "source    rows  tokens targets repeats  dataset",
        ]
        shares_by_unit = [self._shares(unit) for unit in UNITS]
        for index, (name, repeats) in enumerate(zip(self.names, self.repeats, strict=True)):
            cells = "".join(f"{shares[index]:8.1%}" for shares in shares_by_unit)
            lines.append(f"{index:6}{cells}{repeats:8.2f}  {name}")
        if len(schedule.phases) > 1:
            for phase in schedule.phases:
                start = f"From {phase.count:,} {schedule.by} (row {phase.start:,})"
                lines.append(f"{start}: {_percentages(phase.shares, self._source.names)}")
        return "\n".join(lines)

    def _amounts(self, unit: str) -> list[float]:
        row_sizes = [dataset.row_size(unit) for dataset in self._source.datasets]
        return self._source.schedule.amounts_by_part(len(self), row_sizes)

    def _shares(self, unit: str) -> list[float]:
        amounts = self._amounts(unit)
        total = sum(amounts) or 1
        return [amount / total for amount in amounts]

    def _find_surprises(self) -> Iterator[str]:
        schedule, weights = self._source.schedule, self._source.weights
        of_rows, of_tokens = self._shares("rows"), self._shares("tokens")
        if (
            schedule.by == "rows"
            and weights.shares_by_start
            and np.abs(np.subtract(of_rows, of_tokens)).max() > _SHARES_FAR_APART
        ):
            yield (
                f"These datasets' rows differ in length, so shares of {_percentages(of_rows)} in "
                f'rows are {_percentages(of_tokens)} in tokens. To weigh tokens, pass by="tokens".'
            )
        most_repeats = math.ceil(max(self.repeats))
        for name, repeats in zip(self.names, self.repeats, strict=True):
            if repeats > _MANY_REPEATS and weights.max_repeats is None:
                yield (
                    f"An epoch of this mix repeats {name} {repeats:,.1f} times. "
                    "Lower its weight, or shorten the epoch with rows=. If that many are meant, "
                    f"set max_repeats={most_repeats}."
                )
        last = schedule.phases[-1]
        if last.start >= len(self):
            yield (
                f"The phase from {last.count:,} {schedule.by} starts at row {last.start:,}, and an "
                f"epoch has {len(self):,}. Only a run of several epochs will reach it."
            )


def _name_of(dataset: PackedDataset) -> str:
    return str(getattr(dataset, "path", repr(dataset)))


def _percentages(shares: Iterable[float], names: Sequence[str] = ()) -> str:
    named = zip_longest(names, shares, fillvalue="")
    return " / ".join(f"{name} {share:.1%}".lstrip() for name, share in named)


class MixedRows(RowSource):
    """The rows of a mix. It passes each question on to the stored dataset that has the row."""

    def __init__(self, parts: list[RowSource], weights: Weights, names: list[str]) -> None:
        self.parts = parts
        self.names = names
        self.weights = weights
        self.schedule = schedule = weights.plan_schedule(parts)
        self.layout = _join_layouts([part.layout for part in parts])
        self._phase_layouts: dict[range, RowLayout] = {}
        self._datasets = _stored_datasets(parts)
        self.first_ids = [0, *accumulate(map(len, self._datasets[:-1]))]
        self._prefetching = [n for n, dataset in enumerate(self._datasets) if dataset.prefetches]
        self._source_ids = np.array([path[0] for path in schedule.paths], np.int64)

        phases = schedule.phases
        order: list[Any] = [schedule.rows, [(phase.start, phase.quotas) for phase in phases]]
        if len(phases) == 1 and sum(phases[0].quotas) == schedule.rows:
            order = list(phases[0].quotas)  # The states of 0.1 identify a mix by this.
        self.fingerprint = digest([[part.fingerprint for part in parts], order])

    @property
    def datasets(self) -> list[StoredRows]:
        return self._datasets

    def row_ids(self, draws: np.ndarray, key: ShuffleKey | None) -> np.ndarray:
        # A draw from the mix is a position in its schedule.
        runs = np.split(draws, np.flatnonzero(np.diff(draws) != 1) + 1)
        found = [self.schedule.find_draws(run.item(0), run.item(-1) + 1) for run in runs]
        numbers, dataset_draws = map(np.concatenate, zip(*found, strict=True))
        row_ids = np.empty_like(draws)
        for number, indexes in group_indexes(numbers):
            dataset_key = None if key is None else (*key, *self.schedule.paths[number])
            rows = self._datasets[number].row_ids(dataset_draws[indexes], dataset_key)
            row_ids[indexes] = self.first_ids[number] + rows
        return row_ids

    def layout_between(self, start: int, stop: int) -> RowLayout:
        return self._layout_of(self.schedule.phases_between(start, stop))

    @property
    def phase_seq_lens(self) -> list[int]:
        numbers = range(len(self.schedule.phases))
        return [self._layout_of(range(number, number + 1)).seq_len for number in numbers]

    def _layout_of(self, phases: range) -> RowLayout:
        """Its sizes are those of the parts that these phases draw on. Its columns are the mix's."""
        if phases not in self._phase_layouts:
            quotas = zip(*(self.schedule.phases[number].quotas for number in phases), strict=True)
            drawn = [
                part.layout for part, taken in zip(self.parts, quotas, strict=True) if any(taken)
            ]
            self._phase_layouts[phases] = _with_sizes_of(self.layout, drawn)
        return self._phase_layouts[phases]

    def _row_id_at(self, index: int) -> int:
        """Indexing shows one fixed epoch, which is the first under a seed of 0."""
        return int(self.row_ids(np.array([index]), (0,))[0])

    def row_counts(self, row_ids: np.ndarray) -> np.ndarray:
        return self._ask_datasets(StoredRows.row_counts, row_ids, ROW_DTYPE)

    def row_samples(self, row_ids: np.ndarray) -> np.ndarray:
        return self._ask_datasets(StoredRows.row_samples, row_ids, np.int64)

    def _ask_datasets(self, ask: Callable[..., Any], row_ids: np.ndarray, dtype: Any) -> np.ndarray:
        answers = np.empty(len(row_ids), dtype)
        for number, indexes in group_indexes(np.searchsorted(self.first_ids, row_ids, "right") - 1):
            rows = row_ids[indexes] - self.first_ids[number]
            # Assigning to `answers[indexes]` would copy records field by field.
            answers.put(indexes, ask(self._datasets[number], rows))
        return answers

    def prefetch(self, row_ids: np.ndarray) -> None:
        for number in self._prefetching:
            dataset, rows = self._datasets[number], row_ids - self.first_ids[number]
            dataset.prefetch(rows[(rows >= 0) & (rows < len(dataset))])

    def _find_shards(self, row_ids: list[int]) -> list[tuple[Shard, int]]:
        return [
            self._datasets[number].shards.find_row(row_id - self.first_ids[number])
            for row_id, number in zip(row_ids, self._dataset_numbers(row_ids), strict=True)
        ]

    def _recheck_row(self, row_id: int) -> None:
        (number,) = self._dataset_numbers([row_id])
        self._datasets[number].shards.recheck_row(row_id - self.first_ids[number])

    def _amend(self, rows: Segments, row_ids: list[int], row_segments: list[int]) -> None:
        """Adds each segment's source, and turns each dataset's excluded documents into padding."""
        row_datasets = self._dataset_numbers(row_ids)
        segment_datasets = np.array(row_datasets, np.int64).repeat(row_segments)
        source_ids = self._source_ids[segment_datasets]
        rows.per_segment[SOURCE_IDS] = source_ids
        for number in set(row_datasets):
            exclusion = self._datasets[number].exclusion
            if exclusion:
                listed = exclusion.excludes(rows.per_segment[DOC_IDS.name])
                excluded = listed & (segment_datasets == number)
                blank_segments(rows, excluded, self.layout.columns)
                source_ids[excluded] = -1

    def _dataset_numbers(self, row_ids: list[int]) -> list[int]:
        return [bisect_right(self.first_ids, row_id) - 1 for row_id in row_ids]


def _stored_datasets(parts: Sequence[RowSource]) -> list[StoredRows]:
    return [dataset for part in parts for dataset in part.datasets]


def _join_layouts(layouts: Sequence[RowLayout]) -> RowLayout:
    """Returns a layout that holds for the rows of all of these."""
    joined = replace(
        layouts[0],
        kept=_join_kept_columns(layouts),
        features=frozenset().union(*(layout.features for layout in layouts)),
        processor=next((layout.processor for layout in layouts if layout.processor), None),
        tokenizer=next((layout.tokenizer for layout in layouts if layout.tokenizer), None),
    )
    return _with_sizes_of(joined, layouts)


def _with_sizes_of(joined: RowLayout, layouts: Sequence[RowLayout]) -> RowLayout:
    # A row without shared prefixes has as many keys as tokens.
    max_row_keys = max(layout.max_row_keys or layout.seq_len for layout in layouts)
    return replace(
        joined,
        seq_len=max(layout.seq_len for layout in layouts),
        max_segments=max(layout.max_segments for layout in layouts),
        max_row_keys=max_row_keys if SHARED_PREFIXES in joined.features else 0,
    )


def _join_kept_columns(layouts: Sequence[RowLayout]) -> tuple[Column, ...]:
    """Returns the kept columns, each with a type that holds every dataset's values."""
    by_name: dict[str, list[Column]] = {}
    for layout in layouts:
        for column in layout.kept:
            by_name.setdefault(column.name, []).append(column)
    joined = []
    for columns in by_name.values():
        dtype = reduce(wider_dtype, [column.dtype for column in columns])
        # A dataset that lacks the column gives 0, as padding does.
        is_in_all = sum(column.default is None for column in columns) == len(layouts)
        joined.append(replace(columns[0], dtype=dtype, default=None if is_in_all else 0))
    return tuple(joined)
