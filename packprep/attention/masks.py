"""A batch's boundaries in the forms that other attention kernels take."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from packprep.errors import UsageError
from packprep.formats.columns import IMAGES, WEIGHTS
from packprep.tensors import BatchTensors, Keys, refuse_features, token_segments
from packprep.vision.families import FAMILIES

_FLEX_BLOCK = 128


def check_window(window: int | None) -> None:
    if window is not None and window < 1:
        raise UsageError(f"window is {window}. Give 1 or more, or None for no window.")


def check_direction(keys: Keys | None, causal: bool) -> None:
    if keys is not None and not causal:
        raise UsageError(
            "Under two-way attention a prefix depends on what follows it, so it cannot be shared. "
            "Repack the dataset without --share-prefixes."
        )


def check_batch(batch: BatchTensors, causal: bool, window: int | None) -> None:
    """Refuses what the batch's boundaries and prefixes alone cannot express."""
    check_window(window)
    check_direction(batch._keys, causal)
    if batch._images is not None and FAMILIES[batch._images.processor["family"]].two_way:
        refuse_features(batch, "Attention that treats all tokens alike", but=(WEIGHTS,))


def _own_keys(keys: Keys, tokens: int) -> Tensor:
    """bool [S, T]: the tokens of each segment's whole sequence."""
    slots = torch.arange(len(keys.places), device=keys.places.device)
    owners = torch.searchsorted(keys.bounds[1:], slots, right=True)
    table = slots.new_zeros(len(keys.bounds), tokens + 1, dtype=torch.bool)
    table[owners, keys.places] = True
    return table[:-1, :-1]


def sdpa_mask(batch: BatchTensors, causal: bool, window: int | None) -> Tensor:
    check_batch(batch, causal, window)
    segments, positions = token_segments(batch), batch.position_ids
    if batch._keys is not None:
        mask = _own_keys(batch._keys, len(segments))[segments].tril_()
        if window is not None:
            mask &= positions[:, None] - window < positions
        return mask[None, None]
    mask = segments[:, None] == segments
    reach = window or len(segments)
    # In place: comparing positions would take eight times the mask's memory.
    return mask.tril_(0 if causal else reach - 1).triu_(1 - reach)[None, None]


def flex_block_mask(batch: BatchTensors, causal: bool, window: int | None) -> Any:
    """Built from each block's two ends; `create_block_mask` would test all T x T pairs."""
    from torch.nn.attention.flex_attention import BlockMask

    check_batch(batch, causal, window)
    segments = token_segments(batch)
    if batch._keys is None:
        touched, full, visible = _flex_segments(segments, causal, window)
    else:
        touched, full, visible = _flex_prefixes(segments, batch._keys, batch.position_ids, window)
    return BlockMask.from_kv_blocks(
        *_listed(touched & ~full),
        *_listed(full),
        BLOCK_SIZE=_FLEX_BLOCK,
        mask_mod=visible,
        seq_lengths=(len(segments), len(segments)),
    )


def _flex_segments(segments: Tensor, causal: bool, window: int | None) -> tuple:
    """The pairs of blocks in which something is visible, those in which all is, and the rule."""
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

    return touched, full, visible


def _flex_prefixes(segments: Tensor, keys: Keys, positions: Tensor, window: int | None) -> tuple:
    tokens = len(segments)
    reach, own = window or tokens, _own_keys(keys, tokens).contiguous()
    # The last block is filled up with its last token.
    places = torch.arange(tokens + -tokens % _FLEX_BLOCK, device=segments.device)
    blocks = places.clamp(max=tokens - 1).view(-1, _FLEX_BLOCK)
    low, high = segments[blocks[:, 0]], segments[blocks[:, -1]]
    least, most = positions[blocks].aminmax(dim=1)
    held = own[:, blocks]  # [segment, key block, key]
    # How many segments before each have a key in the block
    before = functional.pad(held.any(-1).cumsum(0), (0, 0, 1, 0))
    touched = (before[high + 1] > before[low]) & (least[:, None] - most < reach)
    whole = (low == high) & (blocks[:, -1] - blocks[:, 0] == _FLEX_BLOCK - 1)
    full = whole[:, None] & held.all(-1)[low] & (most[:, None] - least < reach)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        near = positions[query] - positions[key] < reach
        return own[segments[query], key] & (query >= key) & near

    return touched.tril(), full.tril(-1), visible


def xformers_bias(batch: BatchTensors, causal: bool, window: int | None) -> Any:
    check_batch(batch, causal, window)
    refuse_features(batch, "xformers' bias", but=(IMAGES, WEIGHTS))
    cu_seqlens = batch.cu_seqlens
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
