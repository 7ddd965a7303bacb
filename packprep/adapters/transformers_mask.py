"""The mask that a model asks for, which is built only for a call that is not packed."""

import sys
from typing import Any

import torch
from torch import Tensor

from packprep.errors import UsageError


class UnbuiltPackprepMask:
    """The mask that the model asked for. Some models state their window nowhere else.

    A model that computes attention itself fails on this object. Given None, it would see ahead.
    """

    ndim = 4  # So that transformers does not take it for a padding mask.

    def __init__(self, **request: Any) -> None:
        self.request = request

    def build(self, **changes: Any) -> Any:
        from transformers.masking_utils import sdpa_mask

        return sdpa_mask(**self.request | changes)

    def __getitem__(self, index: Any) -> Any:
        """Gemma 4 keeps the last queries' rows, which in training are all of them."""
        match index:
            case (_, _, slice(start=int(start)), slice(stop=None)):
                return self.build(allow_is_causal_skip=False)[index] if start else self
        raise TypeError(f"{type(self).__name__} is for the packprep backend alone")


def request_mask(**request: Any) -> Any:
    # With a static cache, `generate` asks for the mask, and the model then asks again with it.
    if isinstance(request.get("attention_mask"), UnbuiltPackprepMask):
        return request["attention_mask"]
    mask = UnbuiltPackprepMask(**request)
    queries = request.get("q_length") or len(request["cache_position"])
    if queries == request["kv_length"]:
        return mask
    return mask.build() if queries == 1 else mask.build(allow_is_causal_skip=False)


def own_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]
) -> tuple[Tensor, None]:
    """transformers' sdpa, or the model's eager attention for what sdpa lacks."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    unbuilt = isinstance(mask, UnbuiltPackprepMask)
    if not options.get("softcap") and options.get("s_aux") is None:
        mask = mask.build() if unbuilt else mask
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    if eager is None or (mask is None and query.shape[2] > 1):
        raise UsageError(
            "The packprep attention backend cannot honour this model's softcap or sinks outside a "
            'packed batch. For such calls, use model.set_attn_implementation("eager").'
        )
    mask = mask.build(allow_is_causal_skip=False) if unbuilt else mask
    if mask is not None and mask.dtype == torch.bool:
        mask = query.new_zeros(mask.shape).masked_fill_(~mask, torch.finfo(query.dtype).min)
    return eager(module, query, key, value, mask, **options)[0], None
