"""Exact attention one segment at a time: for any device and dtype, and the tests' yardstick."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from packprep.errors import UsageError

# Where a mask or scores must be written out, this many queries are taken at once.
_QUERY_BLOCK = 256


class AttentionOptions(NamedTuple):
    causal: bool = True
    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0


def segment_sdpa(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, options: AttentionOptions
) -> Tensor:
    if not torch.compiler.is_compiling():
        return _attend(q, k, v, cu_seqlens, options)
    if options.dropout:  # The opaque op's backward pass would draw another dropout mask.
        return _attend_outside_graph(q, k, v, cu_seqlens, options)
    return _opaque(
        q, k, v, cu_seqlens, options.causal, options.scale, options.window, options.softcap
    )


def repeat_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    group = q.shape[1] // k.shape[1]
    return (k, v) if group == 1 else (k.repeat_interleave(group, 1), v.repeat_interleave(group, 1))


def _attend(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, options: AttentionOptions
) -> Tensor:
    bounds = cu_seqlens.tolist()
    lengths = [stop - start for start, stop in pairwise(bounds) if stop != start]
    if bounds[0] != 0 or bounds[-1] != len(q) or min(lengths) < 0:
        raise UsageError(
            f"cu_seqlens must rise from 0 to the number of tokens, {len(q)}; it runs from "
            f"{bounds[0]} to {bounds[-1]}. Give any padding a segment of its own."
        )
    # One split, not a slice per segment: each slice's gradient would be as large as the batch.
    parts = [x.split(lengths) for x in (q, *repeat_heads(q, k, v))]
    outputs = []
    for segment in zip(*parts, strict=True):
        query, key, value = (x.transpose(0, 1)[None] for x in segment)
        outputs.append(_attend_segment(query, key, value, options)[0].transpose(0, 1))
    return torch.cat(outputs)


_attend_outside_graph = torch.compiler.disable(_attend)


def _attend_segment(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
    length = q.shape[2]
    reach = min(options.window or length, length)
    if reach == length and options.softcap is None:
        return functional.scaled_dot_product_attention(
            q, k, v, is_causal=options.causal, scale=options.scale, dropout_p=options.dropout
        )
    ahead = 0 if options.causal else reach - 1
    positions = torch.arange(length, device=q.device)
    outputs = []
    for start in range(0, length, _QUERY_BLOCK):
        queries = slice(start, start + _QUERY_BLOCK)
        keys = slice(max(start - reach + 1, 0), queries.stop + ahead)
        behind = positions[queries, None] - positions[keys]
        visible = (behind < reach) & (behind >= -ahead)
        outputs.append(_masked(q[:, :, queries], k[:, :, keys], v[:, :, keys], visible, options))
    return torch.cat(outputs, dim=2)


def _masked(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, options: AttentionOptions) -> Tensor:
    if options.softcap is None:
        return functional.scaled_dot_product_attention(
            q, k, v, attn_mask=visible, scale=options.scale, dropout_p=options.dropout
        )
    scale = q.shape[-1] ** -0.5 if options.scale is None else options.scale
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32))
    scores = torch.tanh(scores * (scale / options.softcap)) * options.softcap
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return functional.dropout(weights, options.dropout).to(v.dtype) @ v


# The loop depends on the values in cu_seqlens. Behind an op, torch.compile sees only shapes.
@torch.library.custom_op("packprep::segment_sdpa", mutates_args=())
def _opaque(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    return _attend(
        q, k, v, cu_seqlens, AttentionOptions(causal, scale, window, softcap)
    ).contiguous()


@torch.library.custom_op("packprep::segment_sdpa_backward", mutates_args=())
def _opaque_backward(
    grad: Tensor,
    inputs: list[Tensor],
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
) -> list[Tensor]:
    *qkv, cu_seqlens = inputs
    options = AttentionOptions(causal, scale, window, softcap)
    pull_back = torch.func.vjp(lambda q, k, v: _attend(q, k, v, cu_seqlens, options), *qkv)[1]
    return [gradient.contiguous() for gradient in pull_back(grad)]


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _backward(ctx: Any, grad: Tensor) -> tuple:
    return *_opaque_backward(grad, list(ctx.saved_tensors), *ctx.options), *[None] * 5


_opaque.register_fake(lambda q, k, v, *_: q.new_empty(*q.shape[:2], v.shape[2]))
_opaque_backward.register_fake(lambda _, inputs, *__: [x.new_empty(x.shape) for x in inputs[:3]])
_opaque.register_autograd(_backward, setup_context=_save)
