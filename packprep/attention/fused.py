"""Calls a fused kernel, and makes up for what it lacks: sinks, and unequal head sizes."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from packprep.attention.kernels import KERNELS, deterministic, loaded
from packprep.attention.segment_sdpa import AttentionOptions, repeat_heads

# flash-attn 2's backward pass allocates for this many spare tokens in every segment.
_SCRATCH_TOKENS = 128


def fused_attention(
    name: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    cu_seqlens: Tensor,
    key_bounds: Tensor | None,
    longest: int,
    options: AttentionOptions,
) -> Tensor:
    """`key_bounds` is as in `segment_sdpa`."""
    bounds = [x.to(q.device, torch.int32) for x in (cu_seqlens, key_bounds) if x is not None]
    if _should_drop_empty(name, q, cu_seqlens) and _may_read(bounds[0]):
        bounds = [_without_empty(x, 0 if x.is_inference() else x._version) for x in bounds]
    scale = q.shape[2] ** -0.5 if options.scale is None else options.scale

    def call(q: Tensor, k: Tensor, v: Tensor, lse: bool = False) -> tuple[Tensor, ...]:
        run = _call_torch if name == "torch" else _call_flash
        output = run(name, q, k, v, bounds, longest, scale, options, lse)
        return output if isinstance(output, tuple) else (output,)

    if sinks is not None:
        return _with_sinks(call, q, k, v, sinks, scale)
    dims = (k.shape[2], v.shape[2])
    if dims[0] == dims[1]:
        return call(q, k, v)[0]
    if dims in KERNELS[name].unequal_dims:
        # On Hopper, flash-attn 4's backward pass takes these only without grouped heads.
        return call(q, *repeat_heads(q, k, v))[0]
    q, k, v = (functional.pad(x, (0, max(dims) - x.shape[2])) for x in (q, k, v))
    return call(q, k, v)[0][..., : dims[1]]


def _should_drop_empty(name: str, q: Tensor, cu_seqlens: Tensor) -> bool:
    if KERNELS[name].fails_on_empty:
        return True
    return wastes_memory(name, q, cu_seqlens) and torch.is_grad_enabled()


def wastes_memory(name: str, q: Tensor, cu_seqlens: Tensor) -> bool:
    """Whether the segments, of which static shapes add many empty ones, double the scratch."""
    return KERNELS[name].pays_for_empty and _SCRATCH_TOKENS * len(cu_seqlens) > len(q)


def _may_read(tensor: Tensor) -> bool:
    """A graph that is being recorded must not depend on values."""
    if torch.compiler.is_compiling():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


@lru_cache(2)
def _without_empty(cu_seqlens: Tensor, version: int) -> Tensor:
    """This waits for the GPU, so a batch's layers share one result. Tensors hash by identity."""
    return cu_seqlens.unique_consecutive()


def _with_sinks(call: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float) -> Tensor:
    """A sink is one more score with no value, so it leaves sigmoid(lse - sink) of the output."""
    output, lse = call(q, k, v, lse=True)[:2]
    lse = lse.detach().T
    if torch.is_grad_enabled():
        # The kernels give lse no gradient. The mean score under fixed weights has the same one.
        mean_keys = call(q.detach(), k.detach(), k)[0]
        mean_scores = (q.float() * mean_keys).sum(-1) * scale
        lse = lse + (mean_scores - mean_scores.detach())
    return (output * torch.sigmoid(lse - sinks)[..., None]).to(output.dtype)


def _window(options: AttentionOptions, unbounded: int | None, gathered: bool) -> tuple:
    left = unbounded if options.window is None else options.window - 1
    return left, 0 if options.causal else unbounded if gathered else left


def _call_flash(
    name: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: list[Tensor],
    longest: int,
    scale: float,
    options: AttentionOptions,
    lse: bool,
) -> Any:
    """By keyword: the versions order their arguments differently."""
    extra: dict[str, Any] = {}
    if options.softcap:
        extra["softcap"] = options.softcap
    if options.dropout:
        extra["dropout_p"] = options.dropout
    if options.window is not None:
        extra["window_size"] = _window(options, None if name == "flash4" else -1, len(bounds) == 2)
    if lse:
        extra[KERNELS[name].lse_argument] = True
    return loaded(name)[0](
        q,
        k,
        v,
        cu_seqlens_q=bounds[0],
        cu_seqlens_k=bounds[-1],
        max_seqlen_q=longest,
        max_seqlen_k=longest,
        softmax_scale=scale,
        causal=options.causal,
        deterministic=deterministic(),
        **extra,
    )


def _call_torch(
    name: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: list[Tensor],
    longest: int,
    scale: float,
    options: AttentionOptions,
    lse: bool,
) -> Any:
    function, parameters = loaded(name)
    extra: dict[str, Any] = {}
    if "enable_gqa" in parameters:
        extra["enable_gqa"] = q.shape[1] != k.shape[1]
    else:
        k, v = repeat_heads(q, k, v)
    if "window_size" in parameters:
        extra.update(window_size=_window(options, -1, len(bounds) == 2), scale=scale)
    else:
        extra["is_causal"] = options.causal
        q = q if scale == q.shape[2] ** -0.5 else q * (scale * q.shape[2] ** 0.5)
    if lse:
        from torch.nn.attention.varlen import AuxRequest

        extra["return_aux"] = AuxRequest(lse=True)
    return function(
        q, k, v, cu_seq_q=bounds[0], cu_seq_k=bounds[-1], max_q=longest, max_k=longest, **extra
    )
