"""A chunk's records, a batch at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from packprep.pipeline.inputs.source import Part, Source
from packprep.pipeline.readers import READERS
from packprep.pipeline.readers.base import BATCH_BYTES


@dataclass
class Batch:
    """Records of one shape, each with its line and the number of its part."""

    source: Source
    values: list[Any] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    parts: list[int] = field(default_factory=list)
    bytes: int = 0


@dataclass
class PartCounts:
    lines: int = 0
    records: int = 0


def read_batches(parts: Sequence[Part], counts: list[PartCounts]) -> Iterator[Batch]:
    """Small files share a batch, since each batch has a fixed cost. Fills in `counts`."""
    batch: Batch | None = None
    seen = 0
    for index, part in enumerate(parts):
        source, done = part.source, 0
        small = part.span.bytes < BATCH_BYTES // 16 and not source.built
        if batch and not (small and batch.source.shape == source.shape):
            yield batch
            batch = None
        reader = READERS[part.span.format]
        span = replace(part.span, spare=source.spare) if reader.columnar else part.span
        for records in reader.read(span, source.wanted, BATCH_BYTES):
            values, lines = records.values, records.lines
            if part.thinning.share < 1:
                kept = [at for at in range(len(values)) if part.thinning.keeps(seen + at)]
                values, lines = [values[at] for at in kept], [lines[at] for at in kept]
            seen += len(records.values)
            batch = batch or Batch(source)
            batch.values += values
            batch.lines += lines
            batch.parts += [index] * len(values)
            batch.bytes += records.bytes_read - done
            counts[index].lines = records.lines_read
            counts[index].records += len(values)
            if not small or done or batch.bytes >= BATCH_BYTES // 4:
                yield batch
                batch = None
            done = records.bytes_read
    if batch:
        yield batch
