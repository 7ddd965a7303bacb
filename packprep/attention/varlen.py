"""Attention within segments: checks the arguments, picks a backend and runs it.

Under torch.compile, a backend that cannot be traced runs as one operator, of which the compiler
sees only the shapes. The price is that the backward pass runs the forward pass again.
"""

from typing import Any

import torch
from torch import Tensor

from packprep.attention.backends import CallKind, choose_backend
from packprep.attention.cpu_tiles import can_tile, tiled_attention
from packprep.attention.kernels import KERNELS, fused_attention, wastes_memory
from packprep.attention.masks import check_window
from packprep.attention.segment_sdpa import AttentionCall, differentiable_inputs, segment_sdpa
from packprep.errors import UsageError
from packprep.prefixes.attention import gather_keys
from packprep.prefixes.keys import SegmentKeys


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
        keys=None,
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
    keys: SegmentKeys | None,
    backend: str = "auto",
    **options: Any,
) -> Tensor:
    """`varlen_attention`, in which `keys` may say which rows of `k` and `v` each segment sees."""
    dtype = compute_dtype(q)
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    key_bounds = None if keys is None else keys.bounds
    call = AttentionCall(q, k, v, cu_seqlens, longest, key_bounds, **options)
    check_window(call.window)
    name = choose_backend(backend, *_kind_of(call), warn=True)
    if name == "sdpa" and not torch.compiler.is_compiling() and can_tile(call):
        return tiled_attention(call, keys)

    if keys is not None:
        call = call._replace(k=gather_keys(k, keys.places), v=gather_keys(v, keys.places))
    if not torch.compiler.is_compiling() or _can_trace(name, call):
        return _run_backend(name, call)
    if call.dropout:  # The operator's second forward pass would draw another mask.
        return _run_backend_outside_graph(name, call)
    return torch.ops.packprep.attention(name, *call)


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
    v = q if v is None else v
    no_segments = torch.zeros(1)  # The boundaries play no part in the choice.
    call = AttentionCall(
        q, v, v, no_segments, 0, sinks=sinks, window=window, softcap=softcap, dropout=dropout
    )
    return choose_backend("auto", *_kind_of(call), warn=False)


def check_shapes(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, sinks: Tensor | None) -> None:
    """Refuses tensors that are not shaped as `varlen_attention` takes them."""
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


def compute_dtype(q: Tensor) -> torch.dtype:
    """The dtype that attention runs in, which under autocast need not be q's."""
    # Rotary embeddings hand back float32 under autocast, which no fused kernel takes.
    if q.dtype != torch.float64 and torch.is_autocast_enabled(q.device.type):
        return torch.get_autocast_dtype(q.device.type)
    return q.dtype


def _kind_of(call: AttentionCall) -> CallKind:
    q, v = call.q, call.v
    return CallKind(
        device=q.device,
        dtype=compute_dtype(q),
        key_dim=q.shape[-1],
        value_dim=v.shape[-1],
        heads_per_key=q.shape[1] // v.shape[1] if q.ndim == v.ndim == 3 else 1,
        causal=bool(call.causal),
        window=call.window is not None,
        # Under the compiler, only a branch turns a number into a constant.
        softcap=True if call.softcap else False,  # noqa: SIM210
        dropout=True if call.dropout else False,  # noqa: SIM210
        sinks=call.sinks is not None,
        gathered_keys=call.key_bounds is not None,
    )


def _run_backend(name: str, call: AttentionCall) -> Tensor:
    return segment_sdpa(call) if name == "sdpa" else fused_attention(name, call)


_run_backend_outside_graph = torch.compiler.disable(_run_backend)


def _can_trace(name: str, call: AttentionCall) -> bool:
    """The plain loop depends on the values in cu_seqlens, and so does dropping empty segments."""
    if name == "sdpa":
        return False
    kernel = KERNELS[name]
    drops_empty = kernel.interface == "flash" and wastes_memory(kernel, call)
    return kernel.traceable and not drops_empty


# The operator. Its arguments are a backend's name and the fields of an `AttentionCall`.


@torch.no_grad()
def _operator_forward(name: str, *fields: Any) -> Tensor:
    return _run_backend(name, AttentionCall(*fields)).contiguous()


@torch.enable_grad()
def _operator_backward(gradient: Tensor, name: str, *fields: Any) -> list[Tensor]:
    call = AttentionCall(*fields)
    inputs = {
        field: x.detach().requires_grad_() for field, x in differentiable_inputs(call).items()
    }
    output = _run_backend(name, call._replace(**inputs))
    gradients = torch.autograd.grad(output, list(inputs.values()), gradient)
    return [x.contiguous() for x in gradients]


def _shape_of_forward(name: str, q: Tensor, k: Tensor, v: Tensor, *other_fields: Any) -> Tensor:
    return q.new_empty(*q.shape[:2], v.shape[2])


def _shapes_of_backward(gradient: Tensor, name: str, *fields: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in differentiable_inputs(AttentionCall(*fields)).values()]


def _save_call(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.backend, q, k, v, cu_seqlens, ctx.max_seqlen, key_bounds, sinks, *ctx.options = inputs
    ctx.save_for_backward(q, k, v, cu_seqlens, key_bounds, sinks)


def _differentiate(ctx: Any, gradient: Tensor) -> tuple:
    """Returns a gradient or None for each of the operator's arguments."""
    q, k, v, cu_seqlens, key_bounds, sinks = ctx.saved_tensors
    call = AttentionCall(q, k, v, cu_seqlens, ctx.max_seqlen, key_bounds, sinks, *ctx.options)
    gradients = torch.ops.packprep.attention_backward(gradient, ctx.backend, *call)
    by_field = dict(zip(differentiable_inputs(call), gradients, strict=True))
    return None, *(by_field.get(field) for field in call._fields)


_ARGUMENTS = (
    "str name, Tensor q, Tensor k, Tensor v, Tensor cu_seqlens, SymInt max_seqlen, "
    "Tensor? key_bounds, Tensor? sinks, bool causal, float? scale, SymInt? window, float? softcap, "
    "float dropout"
)
_library = torch.library.Library("packprep", "DEF")
_library.define(f"attention({_ARGUMENTS}) -> Tensor")
_library.define(f"attention_backward(Tensor gradient, {_ARGUMENTS}) -> Tensor[]")
_library.impl("attention", _operator_forward, "CompositeExplicitAutograd")
_library.impl("attention_backward", _operator_backward, "CompositeExplicitAutograd")
# Any other entry for autograd would switch it off inside the operator, which needs it.
_library.impl("attention_backward", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_autograd("packprep::attention", _differentiate, setup_context=_save_call)
torch.library.register_fake("packprep::attention", _shape_of_forward)
torch.library.register_fake("packprep::attention_backward", _shapes_of_backward)
