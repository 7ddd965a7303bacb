"""Attention within segments, on the best kernel that can serve the call."""

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor

from packprep.attention.kernels import AUTOMATIC, KERNELS, Call, obstacle, on_gpu
from packprep.attention.masks import check_window
from packprep.attention.opaque import attend
from packprep.attention.prefixes import gather
from packprep.attention.segment_sdpa import AttentionOptions
from packprep.attention.trial import find_fault
from packprep.errors import UsageError
from packprep.tensors import Keys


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
    sinks: Tensor | None = None,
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
    sinks: [q's heads], for each head one more score in every softmax, which has no value.
    dropout: the share of attention weights that is dropped. Pass 0 outside training.
    backend: flash2, flash3, flash4, hub-flash2, hub-flash3, torch or sdpa; or auto, for the best
        that is installed and can serve the call.
    """
    check_shapes(q, k, v, cu_seqlens, sinks)
    return keyed_attention(
        q,
        k,
        v,
        cu_seqlens,
        max_seqlen,
        None,
        causal=causal,
        scale=scale,
        window=window,
        softcap=softcap,
        sinks=sinks,
        dropout=dropout,
        backend=backend,
    )


def keyed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    longest: int,
    keys: Keys | None,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    backend: str = "auto",
) -> Tensor:
    """`varlen_attention`, in which each segment of `q` may have its own `keys` in `k` and `v`."""
    check_window(window)
    dtype = compute_dtype(q)
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if keys is not None:
        k, v = gather(k, keys.places), gather(v, keys.places)
    options = AttentionOptions(causal, scale, window, softcap or None, dropout)
    name = _choose_aloud(backend, *_describe_call(q, v, options, sinks, prefixes=keys is not None))
    inputs = [q, k, v] if sinks is None else [q, k, v, sinks]
    key_bounds = None if keys is None else keys.bounds
    return attend(name, inputs, cu_seqlens, key_bounds, longest, options)


def attention_backend(
    q: Tensor,
    *,
    v: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
) -> str:
    """The name of the backend that `varlen_attention` picks for the same arguments.

    Of `q`, only the device, the dtype and the heads matter. Give `v` if it has other heads.
    `window`, `softcap`, `sinks` and `dropout` rule out the kernels that lack them.
    """
    options = AttentionOptions(window=window, softcap=softcap or None, dropout=dropout)
    return _choose(
        "auto", *_describe_call(q, q if v is None else v, options, sinks, prefixes=False)
    )


def _describe_call(
    q: Tensor, v: Tensor, options: AttentionOptions, sinks: Tensor | None, prefixes: bool
) -> Call:
    return Call(
        device=q.device,
        dtype=compute_dtype(q),
        dims=(q.shape[-1], v.shape[-1]),
        heads_per_key=q.shape[1] // v.shape[1] if q.ndim == v.ndim == 3 else 1,
        causal=bool(options.causal),
        window=options.window is not None,
        softcap=options.softcap is not None,
        # Under the compiler, only a branch turns a number into a constant.
        dropout=True if options.dropout else False,  # noqa: SIM210
        sinks=sinks is not None,
        prefixes=prefixes,
    )


def check_backend(backend: str) -> None:
    if backend not in (names := ["auto", *sorted(KERNELS), "sdpa"]):
        raise UsageError(
            f"There is no attention backend {backend!r}. Choose from: {', '.join(names)}."
        )


def _why_not(name: str, call: Call) -> str | None:
    return obstacle(name, call) or find_fault(name, call)


@torch.compiler.assume_constant_result
def _choose(backend: str, *fields: Any) -> str:
    call = Call(*fields)  # The compiler cannot pass a named tuple whole.
    if backend == "auto":
        return next((name for name in AUTOMATIC if not _why_not(name, call)), "sdpa")
    check_backend(backend)
    if backend != "sdpa" and (reason := _why_not(backend, call)):
        raise UsageError(f"The {backend} backend cannot run: {reason}. Use backend='auto'.")
    return backend


@torch.compiler.assume_constant_result
def _choose_aloud(backend: str, *fields: Any) -> str:
    name, call = _choose(backend, *fields), Call(*fields)
    if name == "sdpa" and backend == "auto" and on_gpu(call.device):
        reasons = {kernel: _why_not(kernel, call) for kernel in AUTOMATIC}
        distinct = {reason: kernel for kernel, reason in reasons.items()}
        _warn_of_the_loop("; ".join(f"{kernel}: {reason}" for reason, kernel in distinct.items()))
    return name


@cache
def _warn_of_the_loop(reasons: str) -> None:
    warnings.warn(
        f"No fused kernel can serve this attention ({reasons}), so it runs one segment at a time, "
        "which is exact but slow on a GPU. To accept that, pass backend='sdpa'.",
        stacklevel=4,
    )


def compute_dtype(q: Tensor) -> torch.dtype:
    # Rotary embeddings hand back float32 under autocast, which no fused kernel takes.
    if q.dtype != torch.float64 and torch.is_autocast_enabled(q.device.type):
        return torch.get_autocast_dtype(q.device.type)
    return q.dtype


def check_shapes(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, sinks: Tensor | None) -> None:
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
    if sinks is not None and sinks.shape != q.shape[1:2]:
        raise UsageError(f"sinks are {tuple(sinks.shape)}. Give one for each of q's heads.")
