"""Stored rows to a batch: labels, positions and every kind of padding.

    rows          [a b c] [d e]      under --align 4:
    input_ids      a b c 0 d e 0 0
    labels         - b c - - e - -   (- is -100)
    position_ids   0 1 2 0 0 1 0 1
    cu_seqlens     0     3 4   6   8

This runs for each batch, where a NumPy call costs as much as copying a row, so it makes few.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from packprep.errors import PackprepError
from packprep.formats.columns import INPUT_IDS, LOSS_MASK
from packprep.formats.segments import Segments
from packprep.loader.batch import PackedBatch
from packprep.loader.source import RowLayout
from packprep.tensors import IGNORE

# Filler comes in short segments: attention over them is cheap, and any model has their positions.
_FILLER_SEGMENT = 64


class Step(NamedTuple):
    """Totals over all of an optimizer step's batches."""

    targets: int
    segments: int
    world_size: int


def assemble(
    flat: Segments,
    layout: RowLayout,
    static_rows: int | None = None,
    step: Step | None = None,
) -> PackedBatch:
    """No rows give a batch of padding alone. `static_rows` fixes every shape."""
    real_segments = len(flat.lengths)
    if layout.align > 1:
        flat = _align(flat, layout)
    # Filler follows these. The mask stays short of it, since no filler is a target.
    tokens, segments = len(flat.per_token[INPUT_IDS.name]), len(flat.lengths)
    mask = flat.per_token.pop(LOSS_MASK.name, None)
    if static_rows is not None:
        flat = _fill(flat, layout, *_static_shape(layout, static_rows))
    elif not real_segments:
        flat = _fill(flat, layout, _filler_length(layout), 1)
    lengths, per_token, per_segment = flat
    ids = per_token.pop(INPUT_IDS.name)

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
    others = {
        "input_ids": torch.from_numpy(ids),
        "labels": torch.from_numpy(labels),
        "position_ids": torch.from_numpy(positions),
        "cu_seqlens": torch.from_numpy(cu_seqlens.astype(np.int32)),
        "max_seqlen": lengths.item(lengths.argmax()) if static_rows is None else layout.seq_len,
        "num_targets": targets,
        "step_targets": step_targets,
        "step_segments": step_segments,
        "world_size": world_size,
        "align": layout.align,
        "pairs": layout.pairs,
        "static_shapes": static_rows is not None,
        "_per_token": tuple(per_token),
    }
    stored = {name: torch.from_numpy(own) for name, own in (per_token | per_segment).items()}
    return PackedBatch._of(stored, others)


@lru_cache(4)
def _counting(size: int) -> np.ndarray:
    return np.arange(size)


def _align(flat: Segments, layout: RowLayout) -> Segments:
    """Padding follows a segment as a segment of its own, so even two-way attention ignores it."""
    spans = np.empty(2 * len(flat.lengths), np.int64)
    spans[::2], spans[1::2] = flat.lengths, -flat.lengths % layout.align
    (present,) = spans.nonzero()
    lengths, real = spans[present], present % 2 == 0
    tokens = real.repeat(lengths)
    padded = _pad(flat, layout, lengths, len(tokens), tokens, real)
    padded.per_token.setdefault(LOSS_MASK.name, tokens)
    return padded


def _filler_length(layout: RowLayout) -> int:
    return max(min(_FILLER_SEGMENT, layout.seq_len) // layout.align, 1) * layout.align


def _static_shape(layout: RowLayout, rows: int) -> tuple[int, int]:
    """Counts of tokens and segments that any `rows` rows fit into."""
    tokens = rows * (layout.seq_len - layout.seq_len % layout.align)
    segments = rows * layout.max_segments * (1 if layout.align == 1 else 2)
    return tokens, segments + -(-tokens // _filler_length(layout))


def _fill(flat: Segments, layout: RowLayout, tokens: int, segments: int) -> Segments:
    """Adds filler, then empty segments."""
    held, used = len(flat.per_token[INPUT_IDS.name]), len(flat.lengths)
    whole, rest = divmod(tokens - held, piece := _filler_length(layout))
    if whole < 0 or used + whole + bool(rest) > segments:
        raise PackprepError(
            "A row is larger than the dataset's manifest allows. Run `packprep verify` on it."
        )
    lengths = np.zeros(segments, np.int64)
    lengths[:used], lengths[used : used + whole] = flat.lengths, piece
    if rest:
        lengths[used + whole] = rest
    return _pad(flat, layout, lengths, tokens, slice(held), slice(used))


def _pad(
    flat: Segments, layout: RowLayout, lengths: np.ndarray, size: int, tokens: Any, segments: Any
) -> Segments:
    """Puts each column's values at `tokens` or `segments`, and its padding everywhere else."""
    padded = Segments(lengths, {}, {})
    for column in layout.columns:
        if column.name in flat.per_token:
            old, new, count, where = flat.per_token, padded.per_token, size, tokens
        elif column.name in flat.per_segment:
            old, new, count, where = flat.per_segment, padded.per_segment, len(lengths), segments
        else:
            continue
        new[column.name] = values = np.zeros(count, old[column.name].dtype)
        if column.padding:
            values.fill(column.padding)
        values[where] = old[column.name]
    return padded
