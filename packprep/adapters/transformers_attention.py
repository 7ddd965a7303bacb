"""`varlen_attention` as a transformers attention backend."""

from typing import Any

import torch
from torch import Tensor

from packprep.adapters.transformers_part import KEYWORD
from packprep.attention.varlen import varlen_attention
from packprep.errors import UsageError
from packprep.parallel.attention import context_parallel_attention

NAME = "packprep"
# Arguments that change what attention computes and that no varlen kernel here takes.
_REFUSED = {
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "position_bias": "a position bias",
    "alibi_slopes": "ALiBi",
    "head_mask": "a head mask",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "output_attentions": "output_attentions",
}


def register_attention() -> None:
    """Makes `attn_implementation="packprep"` available to transformers models.

    Call it before loading one. Its layers then run `varlen_attention` on packed batches.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, UnbuiltPackprepMask)


class UnbuiltPackprepMask:
    """The mask that the model asked for. Some models state their window nowhere else.

    A model that computes attention itself fails on this object. Given None, it would see ahead.
    """

    def __init__(self, **request: Any) -> None:
        self.request = request


def _attend(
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
    cu_seqlens, longest = options.get("cu_seq_lens_q"), options.get("max_length_q")
    if in_model := options.get(KEYWORD):
        in_model.note_attention(getattr(module, "config", None))
        cu_seqlens, longest = in_model.part.batch.cu_seqlens, in_model.part.batch.max_seqlen

    if cu_seqlens is not None and getattr(module, "_is_replica", False):
        raise UsageError(
            "nn.DataParallel, which Trainer uses when one process sees several GPUs, cuts a packed "
            "batch's boundaries apart. Use torchrun, or set CUDA_VISIBLE_DEVICES to one GPU."
        )
    softcap, positions = options.get("softcap"), options.get("position_ids")
    obstacle = _obstacle(query, key, attention_mask, request)
    if obstacle and cu_seqlens is not None:
        raise _refusal(f"a packed batch with {obstacle}")
    if obstacle and softcap:
        raise _refusal(f"soft-capped scores with {obstacle}")
    # Generation and padded batches go to transformers' own backend, so one model serves all. So
    # does a model that keeps its positions to itself, since its mask may know the boundaries.
    if obstacle or (cu_seqlens is None and positions is None and not softcap):
        from transformers import AttentionInterface, AttentionMaskInterface

        mask = AttentionMaskInterface()["sdpa"](**request) if unbuilt else attention_mask
        sdpa = AttentionInterface()["sdpa"]
        return sdpa(module, query, key, value, mask, dropout=dropout, scaling=scaling, **options)

    if cu_seqlens is None:
        cu_seqlens, longest = _boundaries(query, positions), None
    if longest is None:
        longest = int(cu_seqlens.diff().max())
    causal = options.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    how: dict[str, Any] = {
        "causal": causal,
        "scale": scaling,
        "window": _window(options.get("sliding_window"), request, causal, longest),
        "softcap": softcap,
        "dropout": dropout,
    }
    if in_model:
        output = context_parallel_attention(q, k, v, in_model.part, in_model.group, **how)
    else:
        output = varlen_attention(q, k, v, cu_seqlens, longest, **how)
    return output.unflatten(0, (query.shape[0], -1)), None


def _obstacle(query: Tensor, key: Tensor, mask: Any, request: dict[str, Any]) -> str | None:
    """What makes this more than self-attention within segments."""
    if query.shape[2] != key.shape[2]:
        return "cached keys or cross-attention"
    if request.get("use_vmap") or (mask is not None and not request):
        return "a custom mask"
    padding = request.get("attention_mask")
    return None if padding is None or padding.all() else "an attention_mask that hides tokens"


def _boundaries(query: Tensor, positions: Tensor | None) -> Tensor:
    """Without cu_seq_lens, a segment starts with each row and wherever positions fall back."""
    rows, _, tokens, _ = query.shape
    starts = torch.zeros(rows, tokens, dtype=torch.bool, device=query.device)
    starts[:, 0] = True
    if positions is not None and positions.ndim == 2:
        starts[:, 1:] = positions.diff() < 1
    return torch.cat([starts.flatten(), starts[0, :1]]).nonzero().flatten().int()


def _window(stated: Any, request: dict[str, Any], causal: bool, longest: int) -> int | None:
    if stated is not None:
        if not isinstance(stated, int):
            raise _refusal("a lopsided window")
        return stated
    size = request.get("local_size")
    if size is None or longest <= size:
        return None
    if size == getattr(request.get("config"), "attention_chunk_size", None):
        raise _refusal(f"chunked attention over segments longer than {size:,} tokens")
    return size if causal else size + 1


def _refusal(feature: str) -> UsageError:
    return UsageError(
        f"The packprep attention backend cannot honour {feature}. Do without it, or use another "
        'attn_implementation, such as "eager", and confirm that with `packprep check`.'
    )
