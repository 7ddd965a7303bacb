"""Reads the parts of a chunk as batches of records, for the encode stage."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from packprep.pipeline.inputs.source import Part, Source
from packprep.pipeline.readers.base import BATCH_BYTES
from packprep.pipeline.readers.registry import READERS
from packprep.pipeline.records.fields import column_values
from packprep.pipeline.runtime.tasks import thread_cached

# One record in this many outlives its batch. See `_keep_memory`.
_ANCHOR_STEP = 512


@dataclass
class InputBatch:
    """Records of one shape, which may come from several parts of the chunk."""

    source: Source
    values: list[Any] = field(default_factory=list)
    bytes: int = 0
    # Each of these has an array for each read.
    _parts: list[np.ndarray] = field(default_factory=list)
    _lines: list[np.ndarray] = field(default_factory=list)

    def add(self, values: list[Any], part: int, lines: Sequence[int]) -> None:
        self.values += values
        self._parts.append(np.full(len(values), part, np.int32))
        if isinstance(lines, range):
            self._lines.append(np.arange(lines.start, lines.stop, lines.step))
        else:
            self._lines.append(np.array(lines, np.int64))

    def parts(self) -> np.ndarray:
        """Returns the number of each record's part."""
        return np.concatenate(self._parts)

    def lines(self) -> np.ndarray:
        """Returns each record's line within its part."""
        return np.concatenate(self._lines)

    def ids(self) -> list[str | None] | None:
        """Returns each record's id, if the records have a column for that."""
        shape = self.source.shape
        if self.source.built or shape is None or "id" not in shape.columns:
            return None
        ids = column_values(self.values, shape.columns["id"])
        return [value if value is None or type(value) is str else str(value) for value in ids]


def read_batches(
    parts: Sequence[Part], part_lines: list[int], part_records: list[int]
) -> Iterator[InputBatch]:
    """Yields a chunk's records, and counts each part's lines and records into the two lists.

    Every batch has a fixed cost, so small files of one shape share a batch.
    """
    batch: InputBatch | None = None
    records_seen = 0
    for number, part in enumerate(parts):
        source = part.source
        is_small = part.span.bytes < BATCH_BYTES // 16 and not source.built
        is_alike = batch and (batch.source.format, batch.source.shape) == (
            source.format,
            source.shape,
        )
        if batch and not (is_small and is_alike):
            yield batch
            batch = None

        reader = READERS[part.span.format]
        span = replace(part.span, spare=source.spare) if reader.columnar else part.span
        if source.shape and source.shape.kind == "tokens":
            names = [name for role, name in source.shape.columns.items() if role != "id"]
            span = replace(span, number_lists=tuple(names))
        bytes_read = 0
        for records in reader.read(span, source.wanted, BATCH_BYTES):
            values, lines = records.values, records.lines
            if not source.built:
                _keep_memory(values)
            if part.thinning.share < 1:
                chosen = [i for i in range(len(values)) if part.thinning.keeps(records_seen + i)]
                values, lines = [values[i] for i in chosen], [lines[i] for i in chosen]
            records_seen += len(records.values)
            part_lines[number] = records.lines_read
            part_records[number] += len(values)

            batch = batch or InputBatch(source)
            batch.add(values, number, lines)
            batch.bytes += records.bytes_read - bytes_read
            # A small file that takes several reads is compressed, and is not small after all.
            has_room = is_small and bytes_read == 0 and batch.bytes < BATCH_BYTES // 4
            if not has_room:
                yield batch
                batch = None
            bytes_read = records.bytes_read
    if batch:
        yield batch


def _keep_memory(records: list[Any]) -> None:
    """Keeps a few of the records until two more batches have been read.

    Python gives a block of its memory back to the system once no object is left in it. Getting
    fresh pages for every batch of tiny records takes as long as parsing them.
    """
    anchors: deque[list[Any]] = thread_cached("anchors", None, lambda: deque(maxlen=2))
    anchors.append(records[_ANCHOR_STEP::_ANCHOR_STEP])
