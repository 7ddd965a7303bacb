"""Attention to a shared prefix, which lies outside the segments that continue it.

Each segment's keys are gathered, so the kernels stay as they are. Here d and e continue a b:

    tokens    a b c | d e
    keys      a b c | a b d e
    places    0 1 2 | 0 1 3 4        where each key lies among the tokens
    bounds    0       3       7      where each segment's keys end

The last query lines up with the last key, which flash-attn calls bottom-right. Under static shapes,
`places` runs on past the last bound, with the number of tokens as its value.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

# These messages say what a model cannot do with shared prefixes.
_STOP_SHARING = (
    "without --share-prefixes in the build, and without shared_prefixes=True or "
    "share_prefixes=True in your program."
)
NO_TWO_WAY_ATTENTION = (
    "Under two-way attention a prefix depends on what follows it, so it cannot be shared. "
    "Train " + _STOP_SHARING
)
NO_CHUNKED_ATTENTION = (
    "This model attends in chunks of {tokens:,} tokens, which shared prefixes would cross. "
    "Build with --seq-len {tokens}, or train " + _STOP_SHARING
)
NO_RESCALED_ROPE = (
    "Beyond {tokens:,} tokens this model's RoPE takes another scale, so sequences cannot share a "
    "prefix. Build with --seq-len {tokens}, or train " + _STOP_SHARING
)


def gather_keys(keys: Tensor, places: Tensor) -> Tensor:
    """Takes keys or values of [tokens, heads, dim], and returns those at `places`."""
    # The gradients of a key that many segments share are summed in float32.
    wide = keys.to(torch.promote_types(keys.dtype, torch.float32))
    # Kernels leave the gradient of a spare key unwritten, so it goes to a row that is dropped.
    padded = functional.pad(wide, (0, 0, 0, 0, 0, 1))
    return padded.index_select(0, places.to(keys.device)).to(keys.dtype)


def sequence_members(places: Tensor, bounds: Tensor, num_tokens: int) -> Tensor:
    """bool [segments, tokens]: which tokens make up each segment's sequence, prefix included."""
    keys = torch.arange(len(places), device=places.device)
    key_segments = torch.searchsorted(bounds[1:], keys, right=True)
    # The last row and the last column take the spare keys of static shapes.
    members = keys.new_zeros(len(bounds), num_tokens + 1, dtype=torch.bool)
    members[key_segments, places] = True
    return members[:-1, :-1].contiguous()


def dense_prefix_mask(
    members: Tensor, segments: Tensor, positions: Tensor, window: int | None
) -> Tensor:
    """bool [tokens, tokens]: which keys each query sees. `segments` has each token's segment."""
    mask = members[segments].tril_()
    if window is not None:
        mask &= positions[:, None] - window < positions
    return mask


def flex_prefix_blocks(
    members: Tensor, segments: Tensor, positions: Tensor, window: int | None, block_size: int
) -> tuple[Tensor, Tensor, Callable[..., Tensor]]:
    """That mask for flex attention.

    Returns the pairs of a query block and a key block in which some key may be visible, those in
    which all are, and the rule for a single query and key.
    """
    num_tokens = len(segments)
    reach = window or num_tokens
    # The last block is filled up with its last token.
    padding = -num_tokens % block_size
    places = torch.arange(num_tokens + padding, device=segments.device)
    blocks = places.clamp(max=num_tokens - 1).view(-1, block_size)
    first_segment, last_segment = segments[blocks[:, 0]], segments[blocks[:, -1]]
    min_position, max_position = positions[blocks].aminmax(dim=1)
    members_by_block = members[:, blocks]  # The axes are segment, key block and key.

    # Row s counts the segments before s that have a key in each block.
    segments_before = functional.pad(members_by_block.any(-1).cumsum(0), (0, 0, 1, 0))
    has_keys = segments_before[last_segment + 1] > segments_before[first_segment]
    some_visible = has_keys & (min_position[:, None] - max_position < reach)

    is_complete = blocks[:, -1] - blocks[:, 0] == block_size - 1
    in_one_segment = is_complete & (first_segment == last_segment)
    all_visible = in_one_segment[:, None] & members_by_block.all(-1)[first_segment]
    all_visible &= max_position[:, None] - min_position < reach

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_near = positions[query] - positions[key] < reach
        return members[segments[query], key] & (query >= key) & is_near

    return some_visible.tril(), all_visible.tril(-1), is_visible
