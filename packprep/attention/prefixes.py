"""Attention to keys that lie outside a segment. They are gathered, and the kernel stays stock.

    queries   a b c | d e            d and e continue the prefix a b
    keys      a b c | a b d e

The last query lines up with the last key, which flash-attn calls bottom-right.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from packprep.attention.fused import fused_attention
from packprep.attention.kernels import Dims
from packprep.attention.segment_sdpa import AttentionOptions


def gather(values: Tensor, places: Tensor) -> Tensor:
    """[T, heads, dim] to [K, heads, dim]."""
    # Kernels leave the gradient of a spare key unwritten, so it goes to a row that is dropped. The
    # gradients of a key that many share are summed in float32.
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    padded = functional.pad(wide, (0, 0, 0, 0, 0, 1))
    return padded.index_select(0, places.to(values.device)).to(values.dtype)


@cache
def aligns_last_tokens(name: str, device: torch.device, dtype: torch.dtype, dims: Dims) -> bool:
    """Tries it, since a kernel that lines up the first tokens, as cuDNN does, raises no error."""
    queries, keys = 256, 384
    shapes = ((queries, dims[0]), (keys, dims[0]), (keys, dims[1]))
    q, k, v = (torch.zeros(n, 1, dim, device=device, dtype=dtype) for n, dim in shapes)
    v[1:] = 1
    cu_seqlens, key_bounds = torch.tensor([[0, queries], [0, keys]])
    with torch.no_grad():
        output = fused_attention(
            name, q, k, v, None, cu_seqlens, key_bounds, keys, AttentionOptions()
        )
    return bool(output[0, 0, 0] > 0.5)
