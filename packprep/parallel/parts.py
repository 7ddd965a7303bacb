"""Cuts a batch into parts, one for each context-parallel rank.

The layout says which tokens a rank holds. Of the segments [a b c d] [e f g h], the first of two
ranks holds:

    contiguous   a b c d      one slice of the batch
    ring         a b e f      one chunk of each segment
    zigzag       a d e h      an early and a late chunk of each segment
"""

import math
import operator
from typing import Any

import torch
from torch import Tensor, distributed

from packprep.errors import UsageError
from packprep.formats.columns import IGNORE, WEIGHTS
from packprep.tensors import (
    PADDING_DOC,
    BatchTensors,
    PartTensors,
    pad_to_multiple,
    refuse_features,
    shifted_labels,
)

_LAYOUTS = ("contiguous", "ring", "zigzag")


def cut_part(batch: BatchTensors, rank: int, world_size: int, layout: str) -> PartTensors:
    """One rank's part of the batch. Labels are shifted before the cut, so that none is lost."""
    refuse_features(batch, "Context parallelism", but=(WEIGHTS,))
    multiple = segment_multiple(layout, world_size)
    check_rank(rank, world_size)

    padded = pad_to_multiple(batch, world_size) if layout == "contiguous" else batch
    part_size = len(padded.input_ids) // world_size
    if layout == "contiguous":
        order = torch.arange(len(padded.input_ids), device=batch.input_ids.device)
        cu_seqlens = (padded.cu_seqlens - rank * part_size).clamp(0, part_size)
        max_seqlen = min(padded.max_seqlen, part_size)
    else:
        bounds = padded_bounds(batch.cu_seqlens, batch.align)
        if (bounds % multiple).any():
            raise alignment_error(layout, world_size, batch.align)
        order = _chunk_order(bounds.long(), layout, world_size)
        cu_seqlens = bounds // world_size
        max_seqlen = math.ceil(batch.max_seqlen / batch.align) * batch.align // world_size
    if not batch.static_shapes:  # Some kernels fail on empty segments.
        cu_seqlens = cu_seqlens.unique_consecutive()
        max_seqlen = int(cu_seqlens.diff().max())

    places = order[rank * part_size : (rank + 1) * part_size]
    segments = torch.searchsorted(padded.cu_seqlens[1:], places, right=True)
    labels = shifted_labels(padded)[places]
    return PartTensors(
        input_ids=padded.input_ids[places],
        position_ids=padded.position_ids[places],
        shift_labels=labels,
        token_doc_ids=segments.masked_fill(padded.doc_ids[segments] == PADDING_DOC, PADDING_DOC),
        cu_seqlens=cu_seqlens,
        max_seqlen=max_seqlen,
        num_targets=int((labels != IGNORE).sum()),
        batch=batch,
        rank=rank,
        world_size=world_size,
        layout=layout,
        _order=order,
    )


def check_rank(rank: int, world_size: int) -> None:
    if not 0 <= operator.index(rank) < world_size:
        raise UsageError(f"rank is {rank}, but must be from 0 to world_size - 1, {world_size - 1}.")


def segment_multiple(layout: str, world_size: int) -> int:
    """How many equal chunks the layout cuts each segment into, its padding included."""
    if layout not in _LAYOUTS:
        raise UsageError(f"There is no layout {layout!r}. Choose from: {', '.join(_LAYOUTS)}.")
    if operator.index(world_size) < 1:
        raise UsageError(f"The context-parallel size is {world_size}. Give 1 or more.")
    return {"contiguous": 1, "ring": world_size, "zigzag": 2 * world_size}[layout]


def alignment_error(layout: str, world_size: int, align: int) -> UsageError:
    """The error for a dataset whose segments the layout cannot cut into equal chunks."""
    multiple = segment_multiple(layout, world_size)
    common = math.lcm(multiple, align)
    aside = f" ({common} also serves what {align} does)" if common != multiple else ""
    return UsageError(
        f"The {layout} layout on {world_size} ranks cuts each segment into {multiple} equal "
        f"chunks, but the dataset is aligned to {align}. Build it with --align {multiple}{aside}, "
        'or use layout="contiguous", which needs no alignment.'
    )


def padded_bounds(cu_seqlens: Tensor, align: int) -> Tensor:
    """The boundaries with each segment's alignment padding joined to it.

    For the sake of static shapes, the boundaries that go become empty segments at the end. With an
    `align` of 4, [0, 3, 4, 8] becomes [0, 4, 8, 8].
    """
    return torch.where(cu_seqlens % align == 0, cu_seqlens, cu_seqlens[-1]).sort().values


def _chunk_order(bounds: Tensor, layout: str, world_size: int) -> Tensor:
    """int64 [T]: the places in the batch of rank 0's tokens, then of rank 1's, and so on."""
    chunks = torch.arange(world_size, device=bounds.device)[:, None]  # Each rank has a row.
    if layout == "zigzag":
        chunks = torch.cat([chunks, 2 * world_size - 1 - chunks], dim=1)
    chunk_size = (bounds.diff() // segment_multiple(layout, world_size))[:, None]
    starts = bounds[:-1, None] + chunks[:, None] * chunk_size  # The axes are rank, segment, chunk.
    sizes = chunk_size.expand_as(starts).flatten()
    new_starts = sizes.cumsum(0) - sizes
    offsets = (starts.flatten() - new_starts).repeat_interleave(sizes)
    return offsets + torch.arange(len(offsets), device=bounds.device)


def has_process_group() -> bool:
    """Whether this process is one of torch.distributed's ranks."""
    return distributed.is_available() and distributed.is_initialized()


def group_of_part(part: PartTensors, group: Any) -> Any:
    """The process group that holds the batch's other parts: `group`, or else the loader's.

    It is checked, since a wrong group would mix unrelated rows without an error.
    """
    group = part._group if group is None else group
    if not has_process_group():
        return group
    rank, group_size = distributed.get_rank(group), distributed.get_world_size(group)
    if (rank, group_size) != (part.rank, part.world_size):
        raise UsageError(
            f"This part is for rank {part.rank} of {part.world_size}, but this process is rank "
            f"{rank} of {group_size} in the group. Pass the context-parallel process group as "
            "`group`, or give PackedLoader a DeviceMesh."
        )
    loaders, processes = part.batch.world_size, distributed.get_world_size()
    if group_size > 1 and loaders * group_size > processes:
        raise UsageError(
            f"This batch's loader deals other rows to each of {loaders} ranks, so the {group_size} "
            f"ranks of this group, of {processes} in all, hold parts of different batches. "
            f"Give PackedLoader context_parallel={group_size}, and it yields the parts."
        )
    return group
