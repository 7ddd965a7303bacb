"""A batch's boundaries in the forms that other attention kernels take."""

from typing import Any

import torch
from torch import Tensor

from packprep.errors import UsageError

_FLEX_BLOCK = 128


def check_window(window: int | None) -> None:
    if window is not None and window < 1:
        raise UsageError(f"window is {window}. Give 1 or more, or None for no window.")


def sdpa_mask(segments: Tensor, causal: bool, window: int | None) -> Tensor:
    check_window(window)
    mask = segments[:, None] == segments
    reach = window or len(segments)
    # In place: comparing positions would take eight times the mask's memory.
    return mask.tril_(0 if causal else reach - 1).triu_(1 - reach)[None, None]


def flex_block_mask(segments: Tensor, causal: bool, window: int | None) -> Any:
    """Built from each block's two ends; `create_block_mask` would test all T x T pairs."""
    from torch.nn.attention.flex_attention import BlockMask

    check_window(window)
    tokens = len(segments)
    reach = window or tokens
    ahead = 0 if causal else reach - 1
    first = torch.arange(0, tokens, _FLEX_BLOCK, device=segments.device)
    last = (first + _FLEX_BLOCK - 1).clamp(max=tokens - 1)
    low, high = segments[first], segments[last]
    # How far a key block's tokens can lie behind a query block's, at least and at most.
    least, most = first[:, None] - last, last[:, None] - first

    touched = (low[:, None] <= high) & (high[:, None] >= low) & (least < reach) & (most >= -ahead)
    whole = (low == high) & (last - first == _FLEX_BLOCK - 1)
    full = whole[:, None] & whole & (low[:, None] == low) & (most < reach) & (least >= -ahead)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        result = segments[query] == segments[key]
        if causal:
            result = result & (query >= key)
        if window is not None:
            result = result & (query - key < window) & (key - query < window)
        return result

    return BlockMask.from_kv_blocks(
        *_listed(touched & ~full),
        *_listed(full),
        BLOCK_SIZE=_FLEX_BLOCK,
        mask_mod=visible,
        seq_lengths=(tokens, tokens),
    )


def xformers_bias(cu_seqlens: Tensor, causal: bool, window: int | None) -> Any:
    check_window(window)
    if window is not None and not causal:
        raise UsageError("xformers has no two-way window within segments. Use varlen_attention.")
    from xformers.ops.fmha.attn_bias import BlockDiagonalMask

    lengths = [length for length in cu_seqlens.diff().tolist() if length]
    bias = BlockDiagonalMask.from_seqlens(lengths, device=cu_seqlens.device)
    if window is not None:
        return bias.make_local_attention(window)
    return bias.make_causal() if causal else bias


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each query block, the number of key blocks marked, and their indices first."""
    marked = blocks[None, None].to(torch.int32)
    indices = marked.argsort(dim=-1, descending=True, stable=True)
    return marked.sum(-1, dtype=torch.int32), indices.to(torch.int32).contiguous()
