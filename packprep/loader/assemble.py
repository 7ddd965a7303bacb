"""Stored rows to a batch: labels, positions and every kind of padding.

    rows          [a b c] [d e]      under --align 4:
    input_ids      a b c 0 d e 0 0
    labels         - b c - - e - -   (- is -100)
    position_ids   0 1 2 0 0 1 0 1
    cu_seqlens     0     3 4   6   8

This runs for each batch, where a NumPy call costs as much as copying a row, so it makes few.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from operator import sub
from typing import Any, NamedTuple

import numpy as np
import torch

from packprep.errors import PackprepError
from packprep.formats.columns import (
    DOC_IDS,
    IGNORE,
    IMAGE_IDS,
    IMAGES,
    INPUT_IDS,
    LOSS_MASK,
    LOSS_WEIGHTS,
    PREFIX_LENGTHS,
    PREFIX_PARENTS,
    SHARED_PREFIXES,
)
from packprep.formats.segments import Segments, ranges
from packprep.loader.batch import PackedBatch
from packprep.loader.source import RowLayout
from packprep.tensors import PADDING, Images, Keys

# Filler comes in short segments: attention over them is cheap, and any model has their positions.
_FILLER_SEGMENT = 64


class Step(NamedTuple):
    """Totals over all of an optimizer step's batches, and what its loss is the mean of."""

    targets: int
    segments: int
    world_size: int
    average: str = "token"
    samples: int = 0  # Under "sample", the segments that have a target


def assemble(
    flat: Segments,
    layout: RowLayout,
    static_rows: int | None = None,
    step: Step | None = None,
    pixels: dict[str, torch.Tensor] | None = None,
    row_segments: Sequence[int] | None = None,
) -> PackedBatch:
    """No rows give a batch of padding alone.

    static_rows: fixes every shape.
    pixels: what the processor made of the rows' images, or of a blank one if they have none.
    row_segments: how many segments each stored row has. By default `flat` is one row.
    """
    real_segments = len(flat.lengths)
    rows = tuple(row_segments or (real_segments,))
    by_sample = step is not None and step.average == "sample"
    if layout.features or by_sample:
        flat = _with_defaults(flat, layout, by_sample)
    if layout.align > 1:
        flat, rows = _align(flat, layout, rows)
    # Filler follows these. The mask stays short of it, since no filler is a target.
    tokens, segments = len(flat.per_token[INPUT_IDS.name]), len(flat.lengths)
    mask = flat.per_token.pop(LOSS_MASK.name, None)
    if static_rows is not None:
        flat = _fill(flat, layout, *_static_shape(layout, static_rows))
        rows += (0,) * (static_rows - len(rows))
    elif not real_segments:
        flat = _fill(flat, layout, _filler_length(layout), 1)
    lengths, per_token, per_segment = flat
    ids = per_token.pop(INPUT_IDS.name)
    if len(lengths) > segments:
        rows = (*rows[:-1], rows[-1] + len(lengths) - segments)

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

    if step is None:
        step = Step(targets, int(np.count_nonzero(per_segment[DOC_IDS.name] >= 0)), 1)
    if by_sample:
        # Each segment's weights come to those of a segment with the step's mean count of targets.
        own = np.diff(np.append(0, np.cumsum(labels != IGNORE))[cu_seqlens])
        scales = step.targets / max(step.samples, 1) / own.clip(min=1)
        weights = per_token[LOSS_WEIGHTS.name] * scales.repeat(lengths)
        per_token[LOSS_WEIGHTS.name] = weights.astype(np.float32)
    others: dict[str, Any] = {
        "input_ids": torch.from_numpy(ids),
        "labels": torch.from_numpy(labels),
        "position_ids": torch.from_numpy(positions),
        "cu_seqlens": torch.from_numpy(cu_seqlens.astype(np.int32)),
        "max_seqlen": lengths.item(lengths.argmax()) if static_rows is None else layout.seq_len,
        "num_targets": targets,
        "step_targets": step.targets,
        "step_segments": step.segments,
        "world_size": step.world_size,
        "align": layout.align,
        "pairs": layout.pairs,
        "static_shapes": static_rows is not None,
        "_per_token": tuple(per_token),
        "_rows": rows,
        "_seq_len": layout.seq_len,
        "_tokenizer": layout.tokenizer,
    }
    if SHARED_PREFIXES in layout.features:
        prefixes, parents = per_segment[PREFIX_LENGTHS.name], per_segment.pop(PREFIX_PARENTS.name)
        positions += prefixes.repeat(lengths)
        others["_keys"] = _find_keys(cu_seqlens, prefixes, parents, layout, static_rows)
        others["max_seqlen"] = max(others["max_seqlen"], int(positions.max()) + 1)
    if IMAGES in layout.features:
        blank = not per_token[IMAGE_IDS.name].any()
        others["_images"] = Images(pixels or {}, layout.processor or {}, blank)
    stored = {name: torch.from_numpy(own) for name, own in (per_token | per_segment).items()}
    return PackedBatch._of(stored, others)


@lru_cache(4)
def _counting(size: int) -> np.ndarray:
    return np.arange(size)


def _with_defaults(flat: Segments, layout: RowLayout, weighted: bool) -> Segments:
    """All of a dataset's batches have its features, so what refuses one does so at the first."""
    lengths, per_token, per_segment = flat.lengths, dict(flat.per_token), dict(flat.per_segment)
    for column in (*layout.columns, *[LOSS_WEIGHTS] * weighted):
        own, size = (
            (per_token, lengths.sum()) if column.per == "token" else (per_segment, len(lengths))
        )
        if column.feature and column.name not in own:
            own[column.name] = np.full(size, column.default, column.dtype)
    return Segments(lengths, per_token, per_segment)


def _find_keys(
    cu_seqlens: np.ndarray,
    prefixes: np.ndarray,
    parents: np.ndarray,
    layout: RowLayout,
    static_rows: int | None,
) -> Keys:
    sizes = np.diff(cu_seqlens) + prefixes
    bounds = np.append(0, sizes.cumsum())
    places = ranges(cu_seqlens[:-1] - prefixes, sizes.clip(min=0))  # Right, but for the prefixes
    # Parents are counted among the stored segments, without the padding that aligns them.
    (stored,) = (cu_seqlens[:-1] % layout.align == 0).nonzero()
    for number in prefixes[stored].nonzero()[0].tolist():
        child = stored[number]
        length, back = prefixes[child], parents[child]
        if not (0 < back <= number and 0 < length <= sizes[parent := stored[number - back]]):
            raise PackprepError("A row's shared prefixes are damaged. Run `packprep verify` on it.")
        places[bounds[child] :][:length] = places[bounds[parent] :][:length]
    if static_rows is not None:
        tokens = cu_seqlens[-1]
        spare = tokens + static_rows * layout.max_row_keys - len(places)
        if spare < 0:
            raise _too_large()
        places = np.pad(places, (0, spare), constant_values=tokens)
    return Keys(torch.from_numpy(places), torch.from_numpy(bounds.astype(np.int32)))


def _align(
    flat: Segments, layout: RowLayout, rows: tuple[int, ...]
) -> tuple[Segments, tuple[int, ...]]:
    """Padding follows a segment as a segment of its own, so even two-way attention ignores it."""
    spans = np.empty(2 * len(flat.lengths), np.int64)
    spans[::2], spans[1::2] = flat.lengths, -flat.lengths % layout.align
    (present,) = spans.nonzero()
    lengths, real = spans[present], present % 2 == 0
    tokens = real.repeat(lengths)
    padded = _pad(flat, lengths, len(tokens), tokens, real)
    padded.per_token.setdefault(LOSS_MASK.name, tokens)
    ends = present.searchsorted([2 * end for end in accumulate(rows, initial=0)]).tolist()
    return padded, tuple(map(sub, ends[1:], ends))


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
        raise _too_large()
    lengths = np.zeros(segments, np.int64)
    lengths[:used], lengths[used : used + whole] = flat.lengths, piece
    if rest:
        lengths[used + whole] = rest
    return _pad(flat, lengths, tokens, slice(held), slice(used))


def _pad(flat: Segments, lengths: np.ndarray, size: int, tokens: Any, segments: Any) -> Segments:
    """Puts each column's values at `tokens` or `segments`, and its padding everywhere else."""
    padded = Segments(lengths, {}, {})
    for old, new, count, where in (
        (flat.per_token, padded.per_token, size, tokens),
        (flat.per_segment, padded.per_segment, len(lengths), segments),
    ):
        for name, own in old.items():
            new[name] = values = np.zeros(count, own.dtype)
            if padding := PADDING.get(name):
                values.fill(padding)
            values[where] = own
    return padded


def _too_large() -> PackprepError:
    return PackprepError(
        "A row is larger than the dataset's manifest allows. Run `packprep verify` on it."
    )
