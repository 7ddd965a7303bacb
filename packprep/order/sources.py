"""All that the order needs to know of a dataset or a mix."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from packprep.order.blend import Blend


class Source(Protocol):
    fingerprint: str
    blend: Blend

    @property
    def sources(self) -> "Sequence[Source]":
        """What was mixed. A stored dataset has none."""

    @property
    def datasets(self) -> "Sequence[Dataset]":
        """The stored ones, through all mixes of mixes."""

    def __len__(self) -> int: ...


class Dataset(Source, Protocol):
    @property
    def path(self) -> object: ...

    @property
    def excluded_doc_ids(self) -> np.ndarray: ...

    def exclude_as_well(self, doc_ids: np.ndarray) -> None: ...

    def row_size(self, unit: str) -> float: ...

    def row_ids(self, positions: np.ndarray, key: tuple[int, ...] | None) -> np.ndarray: ...

    def window_edges(self, number: int, key: tuple[int, ...]) -> np.ndarray: ...
