"""The rows of a mix: those of its stored datasets, numbered one dataset after another."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np

from packprep.errors import PackprepError
from packprep.formats.columns import DOC_IDS, SOURCE_IDS, Column, wider
from packprep.formats.exclusion import blank_segments
from packprep.formats.manifest import digest
from packprep.formats.row_counts import ROW_DTYPE
from packprep.formats.segments import Segments
from packprep.formats.shard import Shard
from packprep.loader.source import RowLayout, RowSource
from packprep.loader.stored import StoredRows
from packprep.order.blend import Blend


class MixedRows(RowSource):
    """Evenly interleaved. A dataset is reshuffled whenever it runs out, even within an epoch."""

    def __init__(self, sources: "list[StoredRows | MixedRows]", blend: Blend) -> None:
        self.sources, self.blend = sources, blend
        self.datasets: list[StoredRows] = [own for source in sources for own in source.datasets]
        self.first_ids = [0, *accumulate(dataset.stored_rows for dataset in self.datasets)]
        self.stored_rows = self.first_ids[-1]
        self.tokenizer = next((source.tokenizer for source in sources if source.tokenizer), None)
        layouts = [source.layout for source in sources]
        self.layout = replace(
            layouts[0],
            seq_len=max(layout.seq_len for layout in layouts),
            max_segments=max(layout.max_segments for layout in layouts),
            kept=_common_columns(sources),
            features=frozenset().union(*(layout.features for layout in layouts)),
            processor=next((layout.processor for layout in layouts if layout.processor), None),
            max_row_keys=_max_row_keys(layouts),
            tokenizer=next((layout.tokenizer for layout in layouts if layout.tokenizer), None),
        )
        order: list[Any] = [blend.rows, [(phase.start, phase.quotas) for phase in blend.phases]]
        if len(blend.phases) == 1 and sum(blend.phases[0].quotas) == blend.rows:
            order = list(blend.phases[0].quotas)  # As the first release's states have it
        self.fingerprint = digest([[source.fingerprint for source in sources], order])
        self._source_ids = np.array([path[0] for path in blend.paths], np.int64)

    def read_image(self, image: int) -> bytes:
        # An id is a hash of the file, so any dataset's copy will do.
        holders = (dataset for dataset in self.datasets if image in dataset.images)
        return next(holders, self.datasets[0]).read_image(image)

    def row_id_at(self, index: int) -> int:
        return int(self.row_ids(np.array([index]), (0,))[0])

    def row_ids(self, positions: np.ndarray, key: tuple[int, ...] | None) -> np.ndarray:
        ids = np.empty_like(positions)
        for number, own, draws in self.blend.draws(positions):
            its_key = None if key is None else (*key, *self.blend.paths[number])
            ids[own] = self.datasets[number].row_ids(draws, its_key) + self.first_ids[number]
        return ids

    def row_counts(self, row_ids: np.ndarray) -> np.ndarray:
        return self._ask_each(StoredRows.row_counts, row_ids, ROW_DTYPE)

    def row_samples(self, row_ids: np.ndarray) -> np.ndarray:
        return self._ask_each(StoredRows.row_samples, row_ids, np.int64)

    def _ask_each(self, ask: Callable[..., Any], row_ids: np.ndarray, dtype: Any) -> np.ndarray:
        answers = np.empty(len(row_ids), dtype)
        numbers = np.searchsorted(self.first_ids, row_ids, "right") - 1
        for number in np.unique(numbers).tolist():
            own = numbers == number
            answers[own] = ask(self.datasets[number], row_ids[own] - self.first_ids[number])
        return answers

    def prefetch(self, row_ids: np.ndarray) -> None:
        for dataset, first in zip(self.datasets, self.first_ids, strict=False):
            if dataset.prefetches:
                own = row_ids - first
                dataset.prefetch(own[(own >= 0) & (own < dataset.stored_rows)])

    def find_row(self, row_id: int) -> tuple[Shard, int]:
        number = bisect_right(self.first_ids, row_id) - 1
        return self.datasets[number].find_row(row_id - self.first_ids[number])

    def recheck_row(self, row_id: int) -> None:
        number = bisect_right(self.first_ids, row_id) - 1
        self.datasets[number].recheck_row(row_id - self.first_ids[number])

    def _amend(self, rows: Segments, row_ids: list[int], row_segments: list[int]) -> None:
        of_rows = [bisect_right(self.first_ids, row_id) - 1 for row_id in row_ids]
        numbers = np.array(of_rows, np.int64).repeat(row_segments)
        rows.per_segment[SOURCE_IDS] = source_ids = self._source_ids[numbers]
        for number in set(of_rows):
            if exclusion := self.datasets[number].exclusion:
                excluded = (numbers == number) & exclusion.holds(rows.per_segment[DOC_IDS.name])
                blank_segments(rows, excluded, self.layout.columns)
                source_ids[excluded] = -1


Source = StoredRows | MixedRows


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
