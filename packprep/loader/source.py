"""What a stored dataset and a mix have in common, and all that the loader asks of either."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from packprep.formats.manifest import TokenizerInfo
from packprep.loader.assemble import Row, RowLayout, assemble
from packprep.loader.batch import PackedBatch


class RowSource(Dataset[PackedBatch], ABC):
    """Rows have ids below `stored_rows`. An epoch is `len(self)` positions of an endless stream."""

    layout: RowLayout
    tokenizer: TokenizerInfo | None
    fingerprint: str
    stored_rows: int

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def row_ids(self, positions: np.ndarray, key: tuple[int, ...] | None) -> np.ndarray:
        """The rows at these positions of the stream that `key` shuffles. None is stored order."""

    @abstractmethod
    def row_counts(self, row_ids: np.ndarray) -> np.ndarray:
        """Records of `ROW_DTYPE`."""

    @abstractmethod
    def read_row(self, row_id: int) -> Row: ...

    @abstractmethod
    def prefetch(self, row_ids: np.ndarray) -> None:
        """Says that a loader has come to these rows, so that downloads can run ahead of it."""

    def row_id_at(self, index: int) -> int:
        return index

    def __getitem__(self, index: int) -> PackedBatch:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no row {index:,}: the dataset has {len(self):,} rows.")
        return assemble([self.read_row(self.row_id_at(index % len(self)))], self.layout)

    def __iter__(self) -> Iterator[PackedBatch]:
        return (self[index] for index in range(len(self)))

    def to_hf_dataset(self) -> Any:
        """A `datasets.Dataset` of `input_ids`, `labels` and `seq_lengths`, for TRL's SFTTrainer."""
        from packprep.loader.trl_view import hf_view

        return hf_view(self)
