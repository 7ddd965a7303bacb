"""`varlen_attention` as a transformers attention backend."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from packprep.adapters.transformers_llama4 import (
    chunk_size,
    cut_into_chunks,
    has_temperature,
    places_in_segments,
    retemper,
)
from packprep.adapters.transformers_mask import UnbuiltPackprepMask, own_attention, request_mask
from packprep.adapters.transformers_part import KEYWORD
from packprep.attention.masks import check_direction
from packprep.attention.varlen import check_shapes, keyed_attention
from packprep.errors import UsageError
from packprep.parallel.attention import context_parallel_attention

NAME = "packprep"
# The attribute in which the modules of a prepared model hold its `Preparation`.
PREPARATION = "_packprep"
# Arguments that change what attention computes and that no varlen kernel here takes.
_REFUSED = {
    "sinks": "attention sinks under the name `sinks`",
    "position_bias": "a position bias",
    "alibi_slopes": "ALiBi",
    "head_mask": "a head mask",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "output_attentions": "output_attentions",
}


def register_attention() -> None:
    """Tells transformers of this backend, to which `prepare` then switches a model."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, request_mask)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [B, heads, T, dim] and gives [B, T, heads, dim]."""
    for name, feature in _REFUSED.items():
        if options.get(name) is not None and options[name] is not False:
            raise _refusal(feature)
    unbuilt = isinstance(attention_mask, UnbuiltPackprepMask)
    request = attention_mask.request if unbuilt else {}
    # DeepSpeed's Ulysses drops the mask, and brings more tokens than the model itself saw.
    local = attention_mask is not None
    cu_seqlens, longest = options.get("cu_seq_lens_q"), options.get("max_length_q")
    positions, preparation = options.get("position_ids"), getattr(module, PREPARATION, None)
    boundaries = None if preparation is None else preparation.boundaries
    keys, two_way = (None, None) if boundaries is None else (boundaries.keys, boundaries.two_way)
    if in_model := options.get(KEYWORD):
        in_model.note_attention(getattr(module, "config", None))
        cu_seqlens, longest = in_model.part.batch.cu_seqlens, in_model.part.batch.max_seqlen
    elif (
        cu_seqlens is None
        and preparation is not None
        and (local or positions is None or keys is not None)
    ):
        positions = None  # The preparation has read them already.
        if boundaries is not None:
            cu_seqlens, longest = boundaries.cu_seqlens, boundaries.longest

    if cu_seqlens is not None and getattr(module, "_is_replica", False):
        raise UsageError(
            "nn.DataParallel, which Trainer uses when one process sees several GPUs, cuts a packed "
            "batch's boundaries apart. Use torchrun, or set CUDA_VISIBLE_DEVICES to one GPU."
        )
    obstacle = _obstacle(query, key, attention_mask, request)
    if obstacle and cu_seqlens is not None:
        raise _refusal(f"a packed batch with {obstacle}")
    # Generation and padded batches go to transformers' own attention, so one model serves all. So
    # does a model that keeps its positions to itself, since its mask may know the boundaries.
    if obstacle or (cu_seqlens is None and positions is None):
        options.update(dropout=dropout, scaling=scaling)
        return own_attention(module, query, key, value, attention_mask, options)

    if cu_seqlens is None:
        cu_seqlens, longest = boundaries_at(_restarts(query, positions)), None
    if longest is None:
        longest = int(cu_seqlens.diff().max())
    causal = options.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    check_direction(keys, causal)
    if has_temperature(module):
        own = (
            in_model.part.position_ids if in_model else places_in_segments(cu_seqlens, len(q), keys)
        )
        q = retemper(module, q, own, query.shape[2] if local else None)
    chunk = chunk_size(module)
    if chunk and longest > chunk:
        if keys is not None:
            raise UsageError(
                f"This model attends in chunks of {chunk:,} tokens, which shared prefixes would "
                f"cross. Build with --seq-len {chunk}, or without --share-prefixes."
            )
        cu_seqlens, longest = cut_into_chunks(cu_seqlens, longest, chunk), chunk
    how: dict[str, Any] = {
        "causal": causal,
        "scale": scaling,
        "window": _window(options.get("sliding_window"), request, causal, longest),
        "softcap": options.get("softcap"),
        "sinks": options.get("s_aux"),
        "dropout": dropout,
        "backend": "auto" if preparation is None else preparation.backend,
    }
    if in_model:
        part = in_model.part
        if chunk:
            part = replace(part, batch=replace(part.batch, cu_seqlens=cu_seqlens))
        output = context_parallel_attention(q, k, v, part, in_model.group, **how)
    else:
        check_shapes(q, k, v, cu_seqlens, how["sinks"])
        output = keyed_attention(q, k, v, cu_seqlens, longest, keys, **how)
    if two_way is not None:
        queries, how["causal"] = two_way.queries.to(q.device), False
        again = keyed_attention(q[queries], k, v, two_way.cu_seqlens, longest, two_way.keys, **how)
        output = output.index_copy(0, queries, again)
    return output.unflatten(0, (query.shape[0], -1)), None


def boundaries_at(restarts: Tensor) -> Tensor:
    """cu_seqlens of rows laid end to end. `restarts` is bool [B, T - 1], for all but token 0."""
    starts = torch.nn.functional.pad(restarts, (1, 0), value=True)
    return torch.cat([starts.flatten(), starts[0, :1]]).nonzero().flatten().int()


def _restarts(query: Tensor, positions: Any) -> Tensor:
    """Without cu_seq_lens, a segment starts wherever positions fall back."""
    rows, _, tokens, _ = query.shape
    if positions.ndim != 2:
        return query.new_zeros(rows, tokens - 1, dtype=torch.bool)
    return (positions.diff() < 1).expand(rows, -1)


def _obstacle(query: Tensor, key: Tensor, mask: Any, request: dict[str, Any]) -> str | None:
    """What makes this more than self-attention within segments."""
    if query.shape[2] != key.shape[2]:
        return "cached keys or cross-attention"
    if request.get("use_vmap") or (mask is not None and not request):
        return "a custom mask"
    padding = request.get("attention_mask")
    return None if padding is None or padding.all() else "an attention_mask that hides tokens"


def _window(stated: Any, request: dict[str, Any], causal: bool, longest: int) -> int | None:
    size = request.get("local_size")
    if stated is not None:
        if not isinstance(stated, int):
            raise _refusal("a lopsided window")
        if causal or size is None:  # Two-way models state their window in different ways.
            return stated
    if size is None or longest <= size:
        return None
    if size == getattr(request.get("config"), "attention_chunk_size", None):
        raise _refusal(f"chunked attention over segments longer than {size:,} tokens")
    return size if causal else size + 1


def _refusal(feature: str) -> UsageError:
    return UsageError(
        f"The packprep attention backend cannot honour {feature}. Do without it, or train on "
        "padded batches."
    )
