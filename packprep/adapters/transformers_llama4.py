"""Llama 4's attention: chunks, and a temperature that rises along the sequence."""

from typing import Any

import torch
from torch import Tensor

from packprep.errors import UsageError
from packprep.tensors import Keys


def chunk_size(module: Any) -> int | None:
    """In a chunked layer, a token sees only its own chunk of the segment."""
    config = getattr(module, "config", None)
    size = getattr(config, "attention_chunk_size", None)
    kinds = getattr(config, "layer_types", None)
    return size if size and kinds and kinds[module.layer_idx] == "chunked_attention" else None


def cut_into_chunks(cu_seqlens: Tensor, longest: int, size: int) -> Tensor:
    """With size 4, [0, 6, 9] becomes [0, 4, 6, 9, 9]. Empty segments keep the shape static."""
    steps = size * torch.arange(1, -(-longest // size) + 1, device=cu_seqlens.device)
    ends = torch.minimum(cu_seqlens[:-1, None] + steps, cu_seqlens[1:, None])
    return torch.cat([cu_seqlens[:1], ends.flatten().to(cu_seqlens.dtype)])


def has_temperature(module: Any) -> bool:
    return getattr(module, "attn_temperature_tuning", False) and not module.use_rope


def places_in_segments(cu_seqlens: Tensor, tokens: int, keys: Keys | None) -> Tensor:
    """A shared prefix counts."""
    places = torch.arange(tokens, device=cu_seqlens.device)
    starts = cu_seqlens if keys is None else cu_seqlens[1:] - keys.bounds.diff()
    return places - starts[torch.searchsorted(cu_seqlens, places, right=True) - 1]


def retemper(module: Any, q: Tensor, positions: Tensor, row_length: int | None) -> Tensor:
    """The model scaled each query by its place in the row. Its position is what should count."""
    if row_length is None:
        if len(q) < module.floor_scale:
            return q
        raise UsageError(
            f"Beyond {module.floor_scale:,} tokens this model's attention needs each token's place "
            "in the batch, which is lost on the way here. Use packprep's context parallelism."
        )
    places = torch.arange(len(q), device=q.device) % row_length
    change = _temperature(module, positions.to(q.device)) / _temperature(module, places)
    return (q * change[:, None, None]).to(q.dtype)


def _temperature(module: Any, places: Tensor) -> Tensor:
    return 1 + module.attn_scale * ((places + 1) // module.floor_scale).log1p()
