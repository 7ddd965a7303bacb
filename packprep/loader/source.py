"""Stored rows, and all that the loader asks of a dataset or a mix to get them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from packprep.formats.columns import Column, dataset_columns
from packprep.formats.manifest import TokenizerInfo
from packprep.formats.rows import copy_rows
from packprep.formats.segments import Segments
from packprep.formats.shard import Shard


@dataclass(frozen=True, kw_only=True)
class RowLayout:
    """What holds for every row of a dataset."""

    seq_len: int
    align: int
    max_segments: int
    pairs: bool
    labelled: bool
    kept: tuple[Column, ...] = ()

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        return dataset_columns(self.labelled, self.kept)


class RowSource(ABC):
    """Rows have ids below `stored_rows`. An epoch is `len(self)` positions of an endless stream."""

    layout: RowLayout
    tokenizer: TokenizerInfo | None
    fingerprint: str
    stored_rows: int

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def row_id_at(self, index: int) -> int:
        """The row that indexing gives."""

    @abstractmethod
    def row_ids(self, positions: np.ndarray, key: tuple[int, ...] | None) -> np.ndarray:
        """The rows at these positions of the stream that `key` shuffles. None is stored order."""

    @abstractmethod
    def row_counts(self, row_ids: np.ndarray) -> np.ndarray:
        """Records of `ROW_DTYPE`."""

    @abstractmethod
    def find_row(self, row_id: int) -> tuple[Shard, int]:
        """A shard that holds the row, and its number there."""

    @abstractmethod
    def prefetch(self, row_ids: np.ndarray) -> None:
        """Says that a loader has come to these rows, so that downloads can run ahead of it."""

    @abstractmethod
    def tokenizer_json(self) -> bytes | None:
        """The stored file of `tokenizer`."""

    def read_rows(self, *batches: list[int]) -> list[Segments]:
        """For each list of row ids, a copy of those rows end to end."""
        rows = [self.find_row(row_id) for row_ids in batches for row_id in row_ids]
        for shard in {shard for shard, _ in rows}:
            shard.require_unchanged()
        return copy_rows(rows, self.layout.columns, self.layout.seq_len, list(map(len, batches)))
