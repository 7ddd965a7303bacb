"""Stored rows, and all that the loader asks of a dataset or a mix to get them."""

import operator
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from packprep.formats.columns import IMAGE_IDS, Column, dataset_columns
from packprep.formats.manifest import TokenizerInfo
from packprep.formats.rows import DamagedRow, copy_rows
from packprep.formats.segments import Segments
from packprep.formats.shard import Shard
from packprep.formats.tokenizer import StoredTokenizer
from packprep.order.blend import Blend

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class RowLayout:
    """What holds for every row of a dataset."""

    seq_len: int
    align: int
    max_segments: int
    pairs: bool
    labelled: bool
    kept: tuple[Column, ...] = ()
    # As in the manifest
    features: frozenset[str] = frozenset()
    processor: dict[str, Any] | None = field(default=None, hash=False)
    max_row_keys: int = 0
    tokenizer: StoredTokenizer | None = None

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        return dataset_columns(self.labelled, self.kept, self.features)


class RowSource(ABC):
    """Rows have ids below `stored_rows`. An epoch is `len(self)` positions of an endless stream."""

    layout: RowLayout
    tokenizer: TokenizerInfo | None
    blend: Blend
    stored_rows: int
    # Of the rows and their order. It does not change with `exclude`.
    fingerprint: str

    def __len__(self) -> int:
        return self.blend.rows

    @abstractmethod
    def row_id_at(self, index: int) -> int:
        """The row that indexing gives."""

    @abstractmethod
    def row_ids(self, positions: np.ndarray, key: tuple[int, ...] | None) -> np.ndarray:
        """The rows at these positions of the stream that `key` shuffles. None is stored order."""

    @abstractmethod
    def row_counts(self, row_ids: np.ndarray) -> np.ndarray:
        """Records of `ROW_DTYPE`. Excluded documents count as neither targets nor segments."""

    @abstractmethod
    def row_samples(self, row_ids: np.ndarray) -> np.ndarray:
        """How many of each row's segments have a target."""

    @abstractmethod
    def find_row(self, row_id: int) -> tuple[Shard, int]:
        """A shard that holds the row, and its number there."""

    @abstractmethod
    def recheck_row(self, row_id: int) -> None:
        """Checks all of the shard of a row that failed its check, and raises if it is damaged."""

    @abstractmethod
    def prefetch(self, row_ids: np.ndarray) -> None:
        """Says that a loader has come to these rows, so that downloads can run ahead of it."""

    @abstractmethod
    def _amend(self, rows: Segments, row_ids: list[int], row_segments: list[int]) -> None:
        """Changes a copy of these rows wherever a batch differs from what is stored."""

    @abstractmethod
    def read_image(self, image: int) -> bytes: ...

    def make_pixels(self, rows: Segments) -> "dict[str, Tensor] | None":
        """The processor's outputs for these rows' images. None where the dataset has no images."""
        if (processor := self.layout.processor) is None:
            return None
        import torch  # Only here, since read_rows must work without it.

        from packprep.vision.pixels import blank_pixels, make_pixels

        ids = rows.per_token.get(IMAGE_IDS.name, np.zeros(0))
        files = [self.read_image(image) for image in ids[ids > 0].tolist()]
        # A rank whose vision tower did not run would leave the others waiting for its gradients.
        made = make_pixels(processor, files) if files else blank_pixels(processor)
        return {name: torch.from_numpy(own) for name, own in made.items()}

    def row_at(self, index: int) -> Segments:
        """A copy of the row that indexing gives."""
        index, rows = operator.index(index), len(self)
        if not -rows <= index < rows:
            raise IndexError(f"There is no row {index:,}: the dataset has {rows:,} rows.")
        return self.read_rows([self.row_id_at(index % rows)])[0]

    def read_rows(self, *batches: list[int]) -> list[Segments]:
        """For each list of row ids, a copy of those rows end to end."""
        return [rows for rows, _ in self.read_batches(*batches)]

    def read_batches(self, *batches: list[int]) -> list[tuple[Segments, list[int]]]:
        """As `read_rows`, each with the number of segments in each of its rows."""
        copies, counts = self._copy_checked(batches)
        read, at = [], 0
        for copy, row_ids in zip(copies, batches, strict=True):
            own = counts[at : (at := at + len(row_ids))]
            self._amend(copy, row_ids, own)
            read.append((copy, own))
        return read

    def _copy_checked(self, batches: tuple[list[int], ...]) -> tuple[list[Segments], list[int]]:
        """The fault may lie in a stored checksum or a cached copy, so a row has a second chance."""
        row_ids, sizes = list(chain(*batches)), list(map(len, batches))
        rechecked = set()
        while True:
            rows = list(map(self.find_row, row_ids))
            try:
                return copy_rows(rows, self.layout.columns, self.layout.seq_len, sizes)
            except DamagedRow as error:
                if error.index in rechecked:
                    raise
                index = error.index
            rechecked.add(index)
            self.recheck_row(row_ids[index])
