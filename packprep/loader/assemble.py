"""Stored rows to a batch: labels, positions and every kind of padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from packprep.errors import PackprepError
from packprep.loader.batch import IGNORE, PADDING_DOC, PackedBatch

# Filler comes in short segments: attention over them is cheap, and any model has their positions.
_FILLER_SEGMENT = 64


class Row(NamedTuple):
    input_ids: np.ndarray
    lengths: np.ndarray
    doc_ids: np.ndarray
    loss_mask: np.ndarray | None
    desirable: np.ndarray | None


class Step(NamedTuple):
    """Totals over all of an optimizer step's batches."""

    targets: int
    segments: int
    world_size: int


@dataclass(frozen=True, kw_only=True)
class RowLayout:
    """What holds for every row of a dataset."""

    seq_len: int
    align: int
    max_segments: int
    pairs: bool
    labelled: bool

    @property
    def filler_segment(self) -> int:
        return max(min(_FILLER_SEGMENT, self.seq_len) // self.align, 1) * self.align

    def static_shape(self, rows: int) -> tuple[int, int]:
        """Counts of tokens and segments that any `rows` rows fit into."""
        tokens = rows * (self.seq_len - self.seq_len % self.align)
        segments = rows * self.max_segments * (1 if self.align == 1 else 2)
        return tokens, segments + -(-tokens // self.filler_segment)


def assemble(
    rows: Sequence[Row], layout: RowLayout, static_rows: int | None = None, step: Step | None = None
) -> PackedBatch:
    """No rows give a batch of padding alone. `static_rows` fixes every shape."""
    flat = _join(rows, layout.labelled)
    real_segments = len(flat.lengths)
    if layout.align > 1:
        flat = _align(flat, layout.align)
    if static_rows is not None:
        flat = _fill(flat, layout, *layout.static_shape(static_rows))
    elif not rows:
        flat = _fill(flat, layout, layout.filler_segment, 1)

    ids, lengths = flat.input_ids, flat.lengths
    cu_seqlens = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=cu_seqlens[1:])
    starts = cu_seqlens[:-1]
    positions = starts.repeat(lengths)
    np.subtract(_counting(1 << len(ids).bit_length())[: len(ids)], positions, out=positions)

    labels = ids.copy()
    if flat.loss_mask is None:
        labels[starts] = IGNORE
        targets = len(ids) - len(lengths)
    else:
        flat.loss_mask[starts[lengths > 0]] = False
        labels[~flat.loss_mask] = IGNORE
        targets = int(np.count_nonzero(flat.loss_mask))

    step = step or Step(targets, real_segments, 1)
    return PackedBatch(
        input_ids=torch.from_numpy(ids),
        labels=torch.from_numpy(labels),
        position_ids=torch.from_numpy(positions),
        cu_seqlens=torch.from_numpy(cu_seqlens.astype(np.int32)),
        max_seqlen=int(lengths.max()) if static_rows is None else layout.seq_len,
        doc_ids=torch.from_numpy(flat.doc_ids),
        desirable=None if flat.desirable is None else torch.from_numpy(flat.desirable),
        num_targets=targets,
        step_targets=step.targets,
        step_segments=step.segments,
        world_size=step.world_size,
        align=layout.align,
        pairs=layout.pairs,
        static_shapes=static_rows is not None,
    )


@lru_cache(4)
def _counting(size: int) -> np.ndarray:
    return np.arange(size)


def _join(rows: Sequence[Row], labelled: bool) -> Row:
    def joined(parts: list, dtype: type) -> np.ndarray:
        return np.concatenate(parts, dtype=dtype) if parts else np.zeros(0, dtype)

    mask = None
    if any(row.loss_mask is not None for row in rows):
        mask = joined([_mask(row) for row in rows], bool)
    return Row(
        joined([row.input_ids for row in rows], np.int64),
        joined([row.lengths for row in rows], np.int64),
        joined([row.doc_ids for row in rows], np.int64),
        mask,
        joined([row.desirable for row in rows], bool) if labelled else None,
    )


def _mask(row: Row) -> np.ndarray:
    return np.ones(len(row.input_ids), bool) if row.loss_mask is None else row.loss_mask


def _align(row: Row, align: int) -> Row:
    """Padding follows a segment as a segment of its own, so even two-way attention ignores it."""
    spans = np.stack([row.lengths, -row.lengths % align], axis=1).ravel()
    real = np.arange(len(spans)) % 2 == 0
    return _spread(row, spans[spans > 0], real[spans > 0])


def _fill(row: Row, layout: RowLayout, tokens: int, segments: int) -> Row:
    used = len(row.lengths)
    missing, piece = tokens - len(row.input_ids), layout.filler_segment
    if missing < 0 or used + -(-missing // piece) > segments:
        raise PackprepError(
            "A row is larger than the dataset's manifest allows. Run `packprep verify` on it."
        )
    filler = np.clip(missing - piece * np.arange(segments - used), 0, piece)
    return _spread(row, np.concatenate([row.lengths, filler]), np.arange(segments) < used)


def _spread(row: Row, lengths: np.ndarray, kept: np.ndarray) -> Row:
    """Lays `row` into the `kept` segments of `lengths`; the others are padding."""

    def spread(values: np.ndarray, where: np.ndarray, padding: int) -> np.ndarray:
        result = np.full(len(where), padding, values.dtype)
        result[where] = values
        return result

    tokens = kept.repeat(lengths)
    return Row(
        spread(row.input_ids, tokens, 0),  # Unlike a pad token, id 0 is in every embedding table.
        lengths,
        spread(row.doc_ids, kept, PADDING_DOC),
        spread(_mask(row), tokens, False),
        None if row.desirable is None else spread(row.desirable, kept, False),
    )
