"""Attention over a batch whose tokens are spread across ranks.

The ranks trade tokens for heads: each gets the whole batch for some of the heads, attends as one
rank would, and sends the outputs home. So every layout, kernel and option works, with even loads.
Ranks beyond the number of query heads get heads of zeros, and so do no useful work.
"""

import math
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from packprep.attention.varlen import check_shapes, compute_dtype, varlen_attention
from packprep.errors import UsageError
from packprep.parallel.parts import group_of_part, has_process_group
from packprep.tensors import PartTensors


def context_parallel_attention(
    q: Tensor, k: Tensor, v: Tensor, part: PartTensors, group: Any = None, **options: Any
) -> Tensor:
    """This rank's rows of `varlen_attention` over the whole batch: [N, q's heads, v's dim].

    Every rank of the group must call it with its part of the same batch, and run the backward pass.

    q, k, v: [N, heads, dim], for the N tokens of `part`, which a loader or `batch.shard` gives.
    group: the ranks' process group; by default that of the loader's mesh, or else all ranks.
    options: those of `varlen_attention`.
    """
    if not isinstance(part, PartTensors):
        raise UsageError("context_parallel_attention takes a part, which `batch.shard` gives.")
    sinks = options.get("sinks")
    check_shapes(q, k, v, part.cu_seqlens, sinks)
    if len(q) != len(part.input_ids):
        raise UsageError(
            f"q has {len(q)} tokens and the part {len(part.input_ids)}. Pass this rank's tokens."
        )
    batch, num_heads = part.batch, q.shape[1]
    if part.world_size == 1:
        return varlen_attention(q, k, v, batch.cu_seqlens, batch.max_seqlen, **options)
    if not has_process_group():
        raise UsageError(
            f"This part is one of {part.world_size}, and the other ranks cannot be reached. Call "
            "torch.distributed.init_process_group first."
        )
    group = group_of_part(part, group)
    order = part._order.to(q.device)

    q, k, v = _gather_tokens(_deal_heads(q, k, v, part.world_size), part, order, group)
    if sinks is not None:
        padded_sinks = functional.pad(sinks, (0, part.world_size * q.shape[1] - num_heads))
        options["sinks"] = padded_sinks.view(part.world_size, -1)[part.rank]
    output = varlen_attention(q, k, v, batch.cu_seqlens, batch.max_seqlen, **options)
    return _gather_heads(output, part, order, group)[:, :num_heads]


def _deal_heads(q: Tensor, k: Tensor, v: Tensor, world_size: int) -> list[Tensor]:
    """Returns each as [ranks, N, heads for one rank, dim], with heads of zeros to fill up."""
    num_heads = q.shape[1]
    heads_per_key = num_heads // k.shape[1]
    heads_per_rank = (num_heads + world_size - 1) // world_size
    # A key head is repeated only as far as its queries land on different ranks.
    heads_per_copy = math.gcd(heads_per_rank, heads_per_key)
    if heads_per_copy < heads_per_key:
        k, v = (x.repeat_interleave(heads_per_key // heads_per_copy, 1) for x in (k, v))
    spare_heads = heads_per_rank * world_size - num_heads
    if spare_heads:
        q = functional.pad(q, (0, 0, 0, spare_heads))
        k, v = (functional.pad(x, (0, 0, 0, spare_heads // heads_per_copy)) for x in (k, v))
    dtype = compute_dtype(q)
    return [x.unflatten(1, (world_size, -1)).transpose(0, 1).to(dtype) for x in (q, k, v)]


def _gather_tokens(
    dealt: list[Tensor], part: PartTensors, order: Tensor, group: Any
) -> list[Tensor]:
    """Returns q, k and v for all tokens in the batch's order, with this rank's heads."""
    # One message for all three means fewer launches, and no order for autograd to get wrong.
    message = torch.cat([x.flatten(2) for x in dealt], dim=2)
    received = _AllToAll.apply(message, group).flatten(0, 1)
    if part.layout != "contiguous":
        received = torch.empty_like(received).index_copy(0, order, received)
    widths = [x.shape[2] * x.shape[3] for x in dealt]
    pieces = received[: len(part.batch.input_ids)].split(widths, dim=1)
    return [piece.unflatten(1, x.shape[2:]) for piece, x in zip(pieces, dealt, strict=True)]


def _gather_heads(output: Tensor, part: PartTensors, order: Tensor, group: Any) -> Tensor:
    """Returns the output for this rank's tokens, with all heads."""
    if part.layout != "contiguous":
        output = output.index_select(0, order)
    elif len(output) < len(order):
        output = functional.pad(output, (0, 0, 0, 0, 0, len(order) - len(output)))
    received = _AllToAll.apply(output.unflatten(0, (part.world_size, -1)), group)
    return received.transpose(0, 1).flatten(1, 2)


class _AllToAll(torch.autograd.Function):
    """Sends slice r of the first axis to rank r. Doing it again undoes it."""

    @staticmethod
    def forward(ctx: Any, sent: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _all_to_all(sent, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_to_all(gradient, ctx.group), None


def _all_to_all(sent: Tensor, group: Any) -> Tensor:
    sent = sent.contiguous()
    received = torch.empty_like(sent)
    distributed.all_to_all_single(received, sent, group=group)
    return received
