"""Exact attention one segment at a time: for any device and dtype, and the tests' yardstick."""

from contextlib import nullcontext
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from packprep.errors import UsageError

# Where a mask or scores must be written out, this many queries are taken at once.
_QUERY_BLOCK = 256
# cuDNN is left out. It plans anew for each length, and on an H100 under torch 2.11 it gave wrong
# gradients with a mask.
_GPU_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class AttentionOptions(NamedTuple):
    causal: bool = True
    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0


def segment_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    cu_seqlens: Tensor,
    key_bounds: Tensor | None,
    options: AttentionOptions,
) -> Tensor:
    """`key_bounds` is for gathered keys. A window then limits only how far back a query sees."""
    bounds = cu_seqlens.tolist()
    lengths = _lengths(bounds)
    if bounds[0] != 0 or bounds[-1] != len(q) or min(lengths) < 0:
        raise UsageError(
            f"cu_seqlens must rise from 0 to the number of tokens, {len(q)}; it runs from "
            f"{bounds[0]} to {bounds[-1]}. Give any padding a segment of its own."
        )
    # One split, not a slice per segment: each slice's gradient would be as large as the batch.
    sizes = lengths if key_bounds is None else _lengths(key_bounds.tolist())
    parts = [x.split([*sizes, len(k) - sum(sizes)])[:-1] for x in repeat_heads(q, k, v)]
    outputs = []
    with sdpa_kernel(_GPU_KERNELS) if q.is_cuda else nullcontext():
        for segment in zip(q.split(lengths), *parts, strict=True):
            query, key, value = (x.transpose(0, 1)[None] for x in segment)
            output = _attend_segment(query, key, value, sinks, options, key_bounds is not None)
            outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _lengths(bounds: list[int]) -> list[int]:
    return [stop - start for start, stop in pairwise(bounds) if stop != start]


def repeat_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    group = q.shape[1] // k.shape[1]
    return (k, v) if group == 1 else (k.repeat_interleave(group, 1), v.repeat_interleave(group, 1))


def _attend_segment(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, options: AttentionOptions, gathered: bool
) -> Tensor:
    length, prefix = k.shape[2], k.shape[2] - q.shape[2]
    reach = min(options.window or length, length)
    # With more keys than queries, `is_causal` would line up the first ones.
    needs_mask = reach < length or (prefix and options.causal)
    if not needs_mask and options.softcap is None and sinks is None:
        return functional.scaled_dot_product_attention(
            q, k, v, is_causal=options.causal, scale=options.scale, dropout_p=options.dropout
        )
    ahead = 0 if options.causal else length if gathered else reach - 1
    positions = torch.arange(length, device=q.device)
    outputs = []
    blocks = zip(range(prefix, length, _QUERY_BLOCK), q.split(_QUERY_BLOCK, 2), strict=True)
    for start, block in blocks:
        queries = slice(start, start + _QUERY_BLOCK)
        keys = slice(max(start - reach + 1, 0), queries.stop + ahead)
        behind = positions[queries, None] - positions[keys]
        visible = (behind < reach) & (behind >= -ahead)
        outputs.append(_masked(block, k[:, :, keys], v[:, :, keys], sinks, visible, options))
    return torch.cat(outputs, dim=2)


def _masked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    visible: Tensor,
    options: AttentionOptions,
) -> Tensor:
    if options.softcap is None and sinks is None:
        return functional.scaled_dot_product_attention(
            q, k, v, attn_mask=visible, scale=options.scale, dropout_p=options.dropout
        )
    scale = q.shape[-1] ** -0.5 if options.scale is None else options.scale
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * scale
    if options.softcap is not None:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    weights = scores.softmax(-1)
    if sinks is not None:
        weights = weights * torch.sigmoid(scores.logsumexp(-1, True) - sinks[:, None, None])
    return functional.dropout(weights, options.dropout).to(v.dtype) @ v
