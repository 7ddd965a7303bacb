"""A batch's boundaries in the forms that SDPA, flex attention and xformers take."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from packprep.errors import UsageError
from packprep.formats.columns import IMAGES, WEIGHTS
from packprep.images.families import FAMILIES
from packprep.prefixes.attention import (
    NO_TWO_WAY_ATTENTION,
    dense_prefix_mask,
    flex_prefix_blocks,
    sequence_members,
)
from packprep.tensors import BatchTensors, refuse_features, token_segments

_FLEX_BLOCK = 128


def check_window(window: int | None) -> None:
    """Refuses a window in which a token could not see even itself."""
    if window is not None and window < 1:
        raise UsageError(f"window is {window}. Give 1 or more, or None for no window.")


def check_batch(batch: BatchTensors, causal: bool, window: int | None) -> None:
    """Refuses attention that the batch's boundaries and prefixes alone cannot express."""
    check_window(window)
    if batch._keys is not None and not causal:
        raise UsageError(NO_TWO_WAY_ATTENTION)
    if batch._images is not None and FAMILIES[batch._images.processor["family"]].two_way:
        refuse_features(batch, "Attention that treats all tokens alike", but=(WEIGHTS,))


def sdpa_mask(batch: BatchTensors, causal: bool, window: int | None) -> Tensor:
    """bool [1, 1, T, T], true where a query may see a key."""
    check_batch(batch, causal, window)
    segments = token_segments(batch)
    if batch._keys is not None:
        members = sequence_members(batch._keys.places, batch._keys.bounds, len(segments))
        return dense_prefix_mask(members, segments, batch.position_ids, window)[None, None]
    mask = segments[:, None] == segments
    reach = window or len(segments)
    # This works in place, since comparing positions would take eight times the mask's memory.
    return mask.tril_(0 if causal else reach - 1).triu_(1 - reach)[None, None]


def flex_block_mask(batch: BatchTensors, causal: bool, window: int | None) -> Any:
    """A `BlockMask`, made from each block's two ends. `create_block_mask` would test all pairs."""
    from torch.nn.attention.flex_attention import BlockMask

    check_batch(batch, causal, window)
    segments = token_segments(batch)
    if batch._keys is None:
        some_visible, all_visible, is_visible = _flex_blocks(segments, causal, window)
    else:
        members = sequence_members(batch._keys.places, batch._keys.bounds, len(segments))
        some_visible, all_visible, is_visible = flex_prefix_blocks(
            members, segments, batch.position_ids, window, _FLEX_BLOCK
        )
    return BlockMask.from_kv_blocks(
        *_list_key_blocks(some_visible & ~all_visible),
        *_list_key_blocks(all_visible),
        BLOCK_SIZE=_FLEX_BLOCK,
        mask_mod=is_visible,
        seq_lengths=(len(segments), len(segments)),
    )


def _flex_blocks(
    segments: Tensor, causal: bool, window: int | None
) -> tuple[Tensor, Tensor, Callable[..., Tensor]]:
    """The pairs of blocks in which some key is visible, those in which all are, and the rule."""
    reach = window or len(segments)
    lookahead = 0 if causal else reach - 1
    first = torch.arange(0, len(segments), _FLEX_BLOCK, device=segments.device)
    last = (first + _FLEX_BLOCK - 1).clamp(max=len(segments) - 1)
    first_segment, last_segment = segments[first], segments[last]
    # These say how far a key block's tokens can lie behind a query block's.
    min_distance, max_distance = first[:, None] - last, last[:, None] - first

    overlap = (first_segment[:, None] <= last_segment) & (last_segment[:, None] >= first_segment)
    some_visible = overlap & (min_distance < reach) & (max_distance >= -lookahead)
    in_one_segment = (first_segment == last_segment) & (last - first == _FLEX_BLOCK - 1)
    all_visible = overlap & in_one_segment[:, None] & in_one_segment
    all_visible &= (max_distance < reach) & (min_distance >= -lookahead)

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        visible = segments[query] == segments[key]
        if causal:
            visible = visible & (query >= key)
        if window is not None:
            visible = visible & (query - key < window) & (key - query < window)
        return visible

    return some_visible, all_visible, is_visible


def _list_key_blocks(marked: Tensor) -> tuple[Tensor, Tensor]:
    """For each query block: how many key blocks are marked, and all indices with theirs first."""
    marked = marked[None, None].to(torch.int32)
    indices = marked.argsort(dim=-1, descending=True, stable=True)
    return marked.sum(-1, dtype=torch.int32), indices.to(torch.int32).contiguous()


def xformers_bias(batch: BatchTensors, causal: bool, window: int | None) -> Any:
    """The `attn_bias` of xformers' `memory_efficient_attention`."""
    check_batch(batch, causal, window)
    refuse_features(batch, "xformers' bias", but=(IMAGES, WEIGHTS))
    if window is not None and not causal:
        raise UsageError("xformers has no two-way window within segments. Use varlen_attention.")
    from xformers.ops.fmha.attn_bias import BlockDiagonalMask

    lengths = [length for length in batch.cu_seqlens.diff().tolist() if length]
    bias = BlockDiagonalMask.from_seqlens(lengths, device=batch.cu_seqlens.device)
    if window is not None:
        return bias.make_local_attention(window)
    return bias.make_causal() if causal else bias
