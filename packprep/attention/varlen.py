"""Attention within segments, on the best kernel that can serve the call."""

import torch
from torch import Tensor

from packprep.attention.kernels import KERNELS, Dims, obstacle, optional_arguments, run_kernel
from packprep.attention.masks import check_window
from packprep.attention.segment_sdpa import AttentionOptions, segment_sdpa
from packprep.errors import UsageError


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    backend: str = "auto",
) -> Tensor:
    """Each token attends within its own segment. Returns [T, q's heads, v's dim].

    q, k, v: [T, heads, dim], with no batch axis. `k` and `v` may have fewer heads than `q`.
    cu_seqlens, max_seqlen: 0 and then the end of each segment, up to T; the longest's length.
    causal: whether a token sees only itself and earlier ones.
    scale: multiplies the scores; by default, dim ** -0.5.
    window: a token sees only those fewer than this many places from it.
    softcap: each score becomes softcap * tanh(score / softcap).
    dropout: the share of attention weights that is dropped. Pass 0 outside training.
    backend: flash2, flash3, flash4, torch or sdpa; or auto, for the best that can serve the call.
    """
    check_shapes(q, k, v, cu_seqlens)
    check_window(window)
    dtype = compute_dtype(q)
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    options = AttentionOptions(causal, scale, window, softcap or None, dropout)
    dims = (k.shape[2], v.shape[2])
    name = _choose(backend, q.device, dtype, dims, tuple(optional_arguments(options)))
    if name == "sdpa":
        return segment_sdpa(q, k, v, cu_seqlens, options)
    return run_kernel(name, q, k, v, cu_seqlens.to(q.device, torch.int32), max_seqlen, options)


def attention_backend(
    q: Tensor, *, window: int | None = None, softcap: float | None = None, dropout: float = 0.0
) -> str:
    """The name of the backend that `varlen_attention` picks for the same arguments.

    Of `q`, only the device, the dtype and the head size matter. `window`, `softcap` and `dropout`
    rule out the kernels that lack them.
    """
    needed = optional_arguments(AttentionOptions(window=window, softcap=softcap, dropout=dropout))
    return _choose("auto", q.device, compute_dtype(q), (q.shape[-1], q.shape[-1]), tuple(needed))


@torch.compiler.assume_constant_result
def _choose(
    backend: str, device: torch.device, dtype: torch.dtype, dims: Dims, needed: tuple[str, ...]
) -> str:
    if backend == "auto":
        usable = (name for name in KERNELS if not obstacle(name, device, dtype, dims, needed))
        return next(usable, "sdpa")
    if backend != "sdpa":
        if backend not in KERNELS:
            names = ", ".join(["auto", *sorted(KERNELS), "sdpa"])
            raise UsageError(f"There is no attention backend {backend!r}. Choose from: {names}.")
        if reason := obstacle(backend, device, dtype, dims, needed):
            raise UsageError(f"The {backend} backend cannot run: {reason}. Use backend='auto'.")
    return backend


def compute_dtype(q: Tensor) -> torch.dtype:
    # Rotary embeddings hand back float32 under autocast, which no fused kernel takes.
    if q.dtype != torch.float64 and torch.is_autocast_enabled(q.device.type):
        return torch.get_autocast_dtype(q.device.type)
    return q.dtype


def check_shapes(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> None:
    if not (
        q.ndim == k.ndim == v.ndim == 3
        and k.shape[:2] == v.shape[:2]
        and q.shape[0] == k.shape[0] > 0
        and q.shape[2] == k.shape[2]
        and q.shape[1] % k.shape[1] == 0
    ):
        raise UsageError(
            f"q, k and v are {[tuple(x.shape) for x in (q, k, v)]}. Each must be [tokens, heads, "
            "dim], with no batch axis, and q's heads a multiple of those of k and v."
        )
    if cu_seqlens.ndim != 1 or len(cu_seqlens) < 2 or cu_seqlens.is_floating_point():
        raise UsageError("cu_seqlens must be 1-D integers: 0, then the end of each segment.")
