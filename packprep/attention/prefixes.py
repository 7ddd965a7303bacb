"""Attention to keys that lie outside a segment. They are gathered, and the kernel stays stock.

    queries   a b c | d e            d and e continue the prefix a b
    keys      a b c | a b d e

The last query lines up with the last key, which flash-attn calls bottom-right.
"""

import torch
from torch import Tensor
from torch.nn import functional


def gather(values: Tensor, places: Tensor) -> Tensor:
    """[T, heads, dim] to [K, heads, dim]."""
    # Kernels leave the gradient of a spare key unwritten, so it goes to a row that is dropped. The
    # gradients of a key that many share are summed in float32.
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    padded = functional.pad(wide, (0, 0, 0, 0, 0, 1))
    return padded.index_select(0, places.to(values.device)).to(values.dtype)
