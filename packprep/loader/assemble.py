"""Stored rows to a batch: labels, positions and every kind of padding.

This runs for each batch, where a NumPy call costs as much as copying a row, so it makes few.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from packprep.errors import PackprepError
from packprep.loader.batch import PackedBatch
from packprep.loader.source import Row, RowLayout
from packprep.tensors import IGNORE, PADDING_DOC

# Unlike a pad token, id 0 is in every embedding table.
_PADDING_ID = 0
# Filler comes in short segments: attention over them is cheap, and any model has their positions.
_FILLER_SEGMENT = 64
_NOTHING = np.zeros(0, np.int64)
_NO_ROW = Row(_NOTHING, _NOTHING, _NOTHING, None, _NOTHING.astype(bool))


class Step(NamedTuple):
    """Totals over all of an optimizer step's batches."""

    targets: int
    segments: int
    world_size: int


def assemble(
    rows: Sequence[Row], layout: RowLayout, static_rows: int | None = None, step: Step | None = None
) -> PackedBatch:
    """No rows give a batch of padding alone. `static_rows` fixes every shape."""
    flat = _join(rows or [_NO_ROW], layout.labelled)
    real_segments = len(flat.lengths)
    if layout.align > 1:
        flat = _align(flat, layout.align)
    # Filler follows these.
    tokens, segments = len(flat.input_ids), len(flat.lengths)
    if static_rows is not None:
        flat = _fill(flat, layout, *_static_shape(layout, static_rows))
    elif not rows:
        flat = _fill(flat, layout, _filler_length(layout), 1)
    ids, lengths, doc_ids, mask, desirable = flat

    cu_seqlens = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=cu_seqlens[1:])
    positions = cu_seqlens[:-1].repeat(lengths)
    np.subtract(_counting(1 << len(ids).bit_length())[: len(ids)], positions, positions)

    # Widened last, since all work on the stored width moves a quarter of the bytes.
    ids, labels = ids.astype(np.int64), ids.astype(np.int64)
    starts = cu_seqlens[:segments]
    if tokens < len(labels):
        labels[tokens:] = IGNORE
    if mask is None:
        labels[starts] = IGNORE
        targets = tokens - segments
    else:
        mask[starts] = False
        labels[:tokens][~mask] = IGNORE
        targets = int(np.count_nonzero(mask))

    step_targets, step_segments, world_size = step or (targets, real_segments, 1)
    return PackedBatch(
        input_ids=torch.from_numpy(ids),
        labels=torch.from_numpy(labels),
        position_ids=torch.from_numpy(positions),
        cu_seqlens=torch.from_numpy(cu_seqlens.astype(np.int32)),
        max_seqlen=lengths.item(lengths.argmax()) if static_rows is None else layout.seq_len,
        doc_ids=torch.from_numpy(doc_ids),
        desirable=None if desirable is None else torch.from_numpy(desirable),
        num_targets=targets,
        step_targets=step_targets,
        step_segments=step_segments,
        world_size=world_size,
        align=layout.align,
        pairs=layout.pairs,
        static_shapes=static_rows is not None,
    )


@lru_cache(4)
def _counting(size: int) -> np.ndarray:
    return np.arange(size)


def _join(rows: Sequence[Row], labelled: bool) -> Row:
    ids, lengths, doc_ids, masks, desirable = zip(*rows, strict=True)
    masked = any(mask is not None for mask in masks)
    return Row(
        np.concatenate(ids),
        np.concatenate(lengths, dtype=np.int64),
        np.concatenate(doc_ids),
        np.concatenate([_mask(row) for row in rows]) if masked else None,
        np.concatenate(desirable) if labelled else None,
    )


def _mask(row: Row) -> np.ndarray:
    return np.ones(len(row.input_ids), bool) if row.loss_mask is None else row.loss_mask


def _align(row: Row, align: int) -> Row:
    """Padding follows a segment as a segment of its own, so even two-way attention ignores it."""
    spans = np.empty(2 * len(row.lengths), np.int64)
    spans[::2], spans[1::2] = row.lengths, -row.lengths % align
    (present,) = spans.nonzero()
    lengths, real = spans[present], present % 2 == 0
    tokens = real.repeat(lengths)
    return Row(
        _spread(row.input_ids, tokens, _PADDING_ID),
        lengths,
        _spread(row.doc_ids, real, PADDING_DOC),
        tokens if row.loss_mask is None else _spread(row.loss_mask, tokens, False),
        None if row.desirable is None else _spread(row.desirable, real, False),
    )


def _spread(values: np.ndarray, where: np.ndarray, padding: int) -> np.ndarray:
    result = np.full(len(where), padding, values.dtype)
    result[where] = values
    return result


def _filler_length(layout: RowLayout) -> int:
    return max(min(_FILLER_SEGMENT, layout.seq_len) // layout.align, 1) * layout.align


def _static_shape(layout: RowLayout, rows: int) -> tuple[int, int]:
    """Counts of tokens and segments that any `rows` rows fit into."""
    tokens = rows * (layout.seq_len - layout.seq_len % layout.align)
    segments = rows * layout.max_segments * (1 if layout.align == 1 else 2)
    return tokens, segments + -(-tokens // _filler_length(layout))


def _fill(row: Row, layout: RowLayout, tokens: int, segments: int) -> Row:
    """Adds filler, then empty segments. The mask is left short: no filler is a target."""
    used, piece = len(row.lengths), _filler_length(layout)
    whole, rest = divmod(tokens - len(row.input_ids), piece)
    if whole < 0 or used + whole + bool(rest) > segments:
        raise PackprepError(
            "A row is larger than the dataset's manifest allows. Run `packprep verify` on it."
        )
    lengths = _extend(row.lengths, segments, 0)
    lengths[used : used + whole] = piece
    if rest:
        lengths[used + whole] = rest
    return Row(
        _extend(row.input_ids, tokens, _PADDING_ID),
        lengths,
        _extend(row.doc_ids, segments, PADDING_DOC),
        row.loss_mask,
        None if row.desirable is None else _extend(row.desirable, segments, False),
    )


def _extend(values: np.ndarray, size: int, padding: int) -> np.ndarray:
    if len(values) == size:
        return values
    result = np.empty(size, values.dtype)
    result[: len(values)], result[len(values) :] = values, padding
    return result
