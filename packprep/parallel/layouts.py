"""Which of a batch's tokens each context-parallel rank holds."""

import math
import operator

import torch
from torch import Tensor

from packprep.errors import UsageError

# The chunks of each segment that one rank holds. Contiguous cuts the batch, not its segments.
_CHUNKS_PER_RANK = {"contiguous": 0, "ring": 1, "zigzag": 2}


def segment_multiple(layout: str, world_size: int) -> int:
    """What the layout needs each padded segment's length to be a multiple of."""
    if layout not in _CHUNKS_PER_RANK:
        names = ", ".join(_CHUNKS_PER_RANK)
        raise UsageError(f"There is no layout {layout!r}. Choose from: {names}.")
    if operator.index(world_size) < 1:
        raise UsageError(f"The context-parallel size is {world_size}. Give 1 or more.")
    return _CHUNKS_PER_RANK[layout] * world_size or 1


def misaligned(layout: str, world_size: int, align: int) -> UsageError:
    multiple = segment_multiple(layout, world_size)
    also = math.lcm(multiple, align)
    both = f" ({also} also serves what {align} does)" if also != multiple else ""
    return UsageError(
        f"The {layout} layout on {world_size} ranks cuts each segment into {multiple} equal "
        f"chunks, but the dataset is aligned to {align}. Build it with --align {multiple}{both}, "
        'or use layout="contiguous", which needs no alignment.'
    )


def padded_bounds(cu_seqlens: Tensor, align: int) -> Tensor:
    """Boundaries with each segment's alignment padding joined to it.

    The number of entries stays, for static shapes: those that go become empty segments at the end.
    """
    return torch.where(cu_seqlens % align == 0, cu_seqlens, cu_seqlens[-1]).sort().values


def chunk_order(bounds: Tensor, layout: str, world_size: int) -> Tensor:
    """int64 [T]: the places in the batch of rank 0's tokens, then of rank 1's, and so on."""
    bounds = bounds.long()
    ranks = torch.arange(world_size, device=bounds.device)
    held = torch.stack([ranks, 2 * world_size - 1 - ranks], 1)[:, None, : _CHUNKS_PER_RANK[layout]]
    size = (bounds.diff() // segment_multiple(layout, world_size))[:, None]
    starts = bounds[:-1, None] + held * size  # [rank, segment, chunk]
    sizes = size.expand_as(starts).flatten()
    moves = (starts.flatten() - (sizes.cumsum(0) - sizes)).repeat_interleave(sizes)
    return moves + torch.arange(len(moves), device=bounds.device)
