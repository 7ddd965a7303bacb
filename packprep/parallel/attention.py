"""Attention over a batch whose tokens are spread across ranks.

The ranks trade tokens for heads: each gets the whole batch for some of the heads, attends as one
rank would, and sends the outputs home. So every layout, kernel and option works, with even loads.
"""

import math
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from packprep.attention.varlen import check_shapes, compute_dtype, varlen_attention
from packprep.errors import UsageError
from packprep.parallel.groups import has_process_group, process_group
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
    check_shapes(q, k, v, part.cu_seqlens, sinks := options.get("sinks"))
    if len(q) != len(part.input_ids):
        raise UsageError(
            f"q has {len(q)} tokens and the part {len(part.input_ids)}. Pass this rank's tokens."
        )
    batch, ranks, heads = part.batch, part.world_size, q.shape[1]
    if ranks == 1:
        return varlen_attention(q, k, v, batch.cu_seqlens, batch.max_seqlen, **options)
    if not has_process_group():
        raise UsageError(
            f"This part is one of {ranks}, and the other ranks cannot be reached. Call "
            "torch.distributed.init_process_group first."
        )
    group, order = process_group(part, group), part._order.to(q.device)

    by_rank = [x.to(compute_dtype(q)) for x in _heads_by_rank(q, k, v, ranks)]
    # One message for all three: fewer launches, and the backward pass has no order to get wrong.
    received = _Exchange.apply(torch.cat([x.flatten(2) for x in by_rank], 2), group).flatten(0, 1)
    if part.layout != "contiguous":
        received = torch.empty_like(received).index_copy(0, order, received)
    tokens = len(batch.input_ids)
    columns = received[:tokens].split([x.shape[2] * x.shape[3] for x in by_rank], 1)
    q, k, v = (x.unflatten(1, like.shape[2:]) for x, like in zip(columns, by_rank, strict=True))
    if sinks is not None:
        every = functional.pad(sinks, (0, ranks * q.shape[1] - heads))
        options["sinks"] = every.view(ranks, -1)[part.rank]

    output = varlen_attention(q, k, v, batch.cu_seqlens, batch.max_seqlen, **options)
    if part.layout != "contiguous":
        output = output.index_select(0, order)
    elif tokens < len(order):
        output = functional.pad(output, (0, 0, 0, 0, 0, len(order) - tokens))
    output = _Exchange.apply(output.unflatten(0, (ranks, -1)), group)
    return output.transpose(0, 1).flatten(1, 2)[:, :heads]


def _heads_by_rank(q: Tensor, k: Tensor, v: Tensor, ranks: int) -> list[Tensor]:
    """Each as [ranks, N, heads for one rank, dim]."""
    heads, sharing = q.shape[1], q.shape[1] // k.shape[1]
    each = -(-heads // ranks)
    # A key head is repeated only as far as its queries land on different ranks.
    run = math.gcd(each, sharing)
    if run < sharing:
        k, v = (x.repeat_interleave(sharing // run, 1) for x in (k, v))
    if spare := each * ranks - heads:
        q = functional.pad(q, (0, 0, 0, spare))
        k, v = (functional.pad(x, (0, 0, 0, spare // run)) for x in (k, v))
    return [x.unflatten(1, (ranks, -1)).transpose(0, 1) for x in (q, k, v)]


class _Exchange(torch.autograd.Function):
    """Slice r of the first axis goes to rank r. Doing it again undoes it."""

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
