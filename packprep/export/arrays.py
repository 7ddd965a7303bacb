"""Rows of one shape, for frameworks that have a loader of their own."""

import os
from collections.abc import Iterator

import numpy as np

from packprep.adapters.supervised import require_supervised
from packprep.export.blocks import Block
from packprep.formats.columns import IGNORE
from packprep.formats.segments import ranges, starts_of
from packprep.loader.stored import CACHE_BYTES, StoredRows


class Rows:
    """What `read_rows` returns. It can be pickled for a loader's workers."""

    def __init__(self, source: StoredRows) -> None:
        self._source = source

    @property
    def seq_len(self) -> int:
        return self._source.layout.seq_len

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        row, align = self._source.row_at(index), self._source.layout.align
        block = Block(row, np.array([0, len(row.lengths)]))
        places = ranges(starts_of(row.lengths + -row.lengths % align), row.lengths)
        arrays = {}
        for name in ("input_ids", "labels", "position_ids", "segment_ids"):
            arrays[name] = np.full(self.seq_len, IGNORE if name == "labels" else 0, np.int64)
            arrays[name][places] = getattr(block, name)
        return arrays

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        """Grain resumes only a source with the same text, so it names the rows, not their place."""
        return f"<{len(self)} packprep rows {self._source.fingerprint}>"


def read_rows(
    path: str | os.PathLike[str],
    *,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: int = CACHE_BYTES,
) -> Rows:
    """The built dataset at `path`, with `len` and indexing. It needs no torch.

    A row is a dict of int64 [seq_len] arrays, as one row of `batch.as_rows()`:

        input_ids      a b c d e 0
        labels         - b c - e -      unshifted; - is -100
        position_ids   0 1 2 0 1 0
        segment_ids    1 1 1 2 2 0      0 is padding

    cache_dir, cache_bytes: where a URL's shards are kept, as in `PackedArrowDataset`.
    """
    source = StoredRows(path, None, cache_dir, cache_bytes)
    require_supervised("read_rows", source.layout)
    return Rows(source)
