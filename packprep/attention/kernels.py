"""The fused variable-length kernels: what each can do, how it is loaded, and how it is called.

`fused_attention` also makes up for what the kernels lack: sinks, and unequal head sizes.

To add a kernel that is called as flash-attn or torch is:

1. Put a `FusedKernel` into `KERNELS`. Its place there is its rank under backend="auto".
2. Name it in the docstring of `varlen_attention`, and in the table in docs/models.md.
3. Add it to `NEEDS` in tests/attention/test_varlen.py, which runs it on a GPU, and to `SIGNATURES`
   and `SOURCES` in test_kernels.py beside that. There, `stand_in` imitates a kernel whose name
   starts with "flash" as flash-attn, and any other as torch. A hyphen in a key starts its version.

A kernel with other arguments also needs an `interface`, with a caller in `fused_attention`.
"""

import inspect
import os
import warnings
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from importlib import import_module, metadata
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from packprep.attention.segment_sdpa import AttentionCall, repeat_key_heads, softmax_scale
from packprep.errors import UsageError

# flash-attn 2's backward pass allocates for this many spare tokens in every segment.
_SCRATCH_TOKENS = 128


@dataclass(frozen=True, kw_only=True)
class FusedKernel:
    """Where one kernel is found, and its limits. Its signature shows which options it takes."""

    module: str
    function: str = "flash_attn_varlen_func"
    package: str
    # If this is set, `module` is a repository of prebuilt kernels on the Hugging Face Hub.
    hub_version: int | None = None
    # Its arguments are named as flash-attn's or as torch's.
    interface: Literal["flash", "torch"] = "flash"
    # It runs on GPUs of these major compute capabilities.
    capabilities: Container[int]
    max_head_dim: int = 256
    max_deterministic_head_dim: int = 256
    # It takes these pairs of key and value head sizes as they are. Others are padded to be equal.
    unequal_head_dims: Container[tuple[int, int]] = ()
    # It takes a window, a soft cap and dropout only if its signature has these arguments.
    window_argument: str = "window_size"
    softcap_argument: str = "softcap"
    dropout_argument: str = "dropout_p"
    # This argument makes it return each query's log-sum-exp too, which sinks need.
    lse_argument: str = "return_attn_probs"
    # This value in `window_size` sets no limit on that side.
    unlimited_window: int | None = -1
    # This is false if torch.compile cannot trace it.
    traceable: bool = True
    # This is true if its backward pass allocates for every segment, even an empty one.
    allocates_for_empty: bool = False
    # flash-attn 2's Triton backend writes past the end of its memory for an empty segment.
    fails_on_empty: bool = False


_FLASH2 = FusedKernel(
    module="flash_attn",
    package="flash-attn",
    capabilities=range(8, 100),
    allocates_for_empty=True,
    fails_on_empty=True,
)
_FLASH3 = FusedKernel(
    module="flash_attn_interface",
    package="flash-attn 3",
    capabilities={9},
    max_deterministic_head_dim=192,
)
# The kernels are listed in order of preference.
KERNELS = {
    "flash3": _FLASH3,
    "flash4": FusedKernel(
        module="flash_attn.cute",
        package="flash-attn-4",
        capabilities={9, 10, 11},
        max_head_dim=128,
        unequal_head_dims={(192, 128)},
        lse_argument="return_lse",
        unlimited_window=None,
        traceable=False,
    ),
    "flash2": _FLASH2,
    "torch": FusedKernel(
        module="torch.nn.attention.varlen",
        function="varlen_attn",
        package="torch 2.10 or later",
        interface="torch",
        capabilities=range(8, 100),
        lse_argument="return_aux",
        allocates_for_empty=True,
    ),
    "hub-flash3": replace(_FLASH3, module="kernels-community/flash-attn3", hub_version=2),
    "hub-flash2": replace(_FLASH2, module="kernels-community/flash-attn2", hub_version=4),
}
# The Hub's kernels download code and run it, so they must be asked for by name.
AUTOMATIC = tuple(name for name, kernel in KERNELS.items() if kernel.hub_version is None)


# Loading

# This holds each kernel's function, or None if it is absent, and the names of its parameters. It is
# a plain dict, and no functools cache, because torch.compile must read it.
_loaded: dict[str, tuple[Any, tuple[str, ...]]] = {}


def load_kernel(name: str) -> tuple[str, ...] | None:
    """Imports the kernel once. Returns the names of its parameters, or None if it is absent."""
    if name not in _loaded:
        kernel = KERNELS[name]
        function = _download(kernel) if kernel.hub_version else _import(kernel)
        parameters = () if function is None else tuple(inspect.signature(function).parameters)
        _loaded[name] = function, parameters
    function, parameters = _loaded[name]
    return None if function is None else parameters


def _import(kernel: FusedKernel) -> Callable[..., Any] | None:
    if kernel is KERNELS["flash4"] and not any(metadata.distributions(name=kernel.package)):
        return None  # flash-attn 2 ships an unfinished module of the same name.
    try:
        # flash-attn-4 alone leaves `flash_attn` importable but empty.
        return getattr(import_module(kernel.module), kernel.function, None)
    except Exception as error:  # A binary that was built for another torch fails in many ways.
        if isinstance(error, ModuleNotFoundError) and kernel.module.startswith(error.name or ""):
            return None
        warnings.warn(
            f"{kernel.module} is installed but fails to import ({error}), so it is not used. "
            f"Install a build of {kernel.package} that matches this torch and CUDA.",
            stacklevel=2,
        )
        return None


def _download(kernel: FusedKernel) -> Callable[..., Any]:
    try:
        module = import_module("kernels").get_kernel(kernel.module, version=kernel.hub_version)
        return getattr(module, kernel.function)
    except Exception as error:  # There may be no package, no network, or no build for this torch.
        raise UsageError(
            f"{kernel.module} cannot be loaded ({type(error).__name__}: {error}). It needs "
            "`pip install kernels`, the Hub, and a build for this torch. Or use backend='auto'."
        ) from error


# Calling


def fused_attention(name: str, call: AttentionCall) -> Tensor:
    """Runs the call on a kernel that `load_kernel` has found."""
    kernel = KERNELS[name]
    call_kernel = {"flash": _call_flash, "torch": _call_torch}[kernel.interface]
    attend = partial(call_kernel, name, call, _bounds_for(kernel, call))
    if call.sinks is not None:
        return _attend_with_sinks(attend, call)

    q, k, v = call.q, call.k, call.v
    key_dim, value_dim = k.shape[2], v.shape[2]
    if key_dim == value_dim:
        return attend(q, k, v)
    if (key_dim, value_dim) in kernel.unequal_head_dims:
        # On Hopper, flash-attn 4's backward pass takes these only without grouped heads.
        return attend(q, *repeat_key_heads(q, k, v))
    q, k, v = (functional.pad(x, (0, max(key_dim, value_dim) - x.shape[2])) for x in (q, k, v))
    return attend(q, k, v)[..., :value_dim]


def wants_determinism() -> bool:
    """Whether torch or flash-attn was asked for it. transformers' `full_determinism` asks both."""
    asked = os.environ.get("FLASH_ATTENTION_DETERMINISTIC") == "1"
    return asked or torch.are_deterministic_algorithms_enabled()


def wastes_memory(kernel: FusedKernel, call: AttentionCall) -> bool:
    """Whether the segments, of which static shapes add many empty ones, double its scratch."""
    return kernel.allocates_for_empty and _SCRATCH_TOKENS * len(call.cu_seqlens) > len(call.q)


def _bounds_for(kernel: FusedKernel, call: AttentionCall) -> tuple[Tensor, Tensor]:
    """The queries' and the keys' boundaries, without empty segments where those would do harm."""
    drop_empty = kernel.fails_on_empty or (wastes_memory(kernel, call) and torch.is_grad_enabled())

    def convert(bounds: Tensor) -> Tensor:
        bounds = bounds.to(call.q.device, torch.int32)
        if not drop_empty or _is_recording_graph(bounds):
            return bounds
        return _drop_empty(bounds, version=0 if bounds.is_inference() else bounds._version)

    query_bounds = convert(call.cu_seqlens)
    return query_bounds, query_bounds if call.key_bounds is None else convert(call.key_bounds)


def _is_recording_graph(tensor: Tensor) -> bool:
    """Whether the compiler or CUDA is recording a graph, which must not depend on values."""
    if torch.compiler.is_compiling():
        return True
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


@lru_cache(2)
def _drop_empty(bounds: Tensor, version: int) -> Tensor:
    """This waits for the GPU, so a batch's layers share one result.

    Tensors hash by identity, and `version` tells whether one has been changed in place.
    """
    return bounds.unique_consecutive()


def _attend_with_sinks(attend: Callable[..., Any], call: AttentionCall) -> Tensor:
    """A sink is one more score that has no value, so it leaves sigmoid(lse - sink) of an output."""
    q, k, v = call.q, call.k, call.v
    output, lse = attend(q, k, v, with_lse=True)[:2]
    lse = lse.detach().T
    if torch.is_grad_enabled():
        # The kernels give lse no gradient. The mean score under fixed weights has the same one.
        mean_keys = attend(q.detach(), k.detach(), k)
        mean_scores = (q.float() * mean_keys).sum(-1) * softmax_scale(call)
        lse = lse + (mean_scores - mean_scores.detach())
    return (output * torch.sigmoid(lse - call.sinks)[..., None]).to(output.dtype)


def _window_size(kernel: FusedKernel, call: AttentionCall) -> tuple[int | None, int | None]:
    """How many tokens a query sees behind it, and how many ahead of it."""
    behind = kernel.unlimited_window if call.window is None else call.window - 1
    if call.causal:
        return behind, 0
    return behind, behind if call.key_bounds is None else kernel.unlimited_window


def _call_flash(
    name: str,
    call: AttentionCall,
    bounds: tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    with_lse: bool = False,
) -> Any:
    """Passes everything by keyword, since the order differs between versions of flash-attn."""
    function, _ = _loaded[name]
    kernel = KERNELS[name]
    options: dict[str, Any] = {}
    if call.softcap:
        options[kernel.softcap_argument] = call.softcap
    if call.dropout:
        options[kernel.dropout_argument] = call.dropout
    if call.window is not None:
        options[kernel.window_argument] = _window_size(kernel, call)
    if with_lse:
        options[kernel.lse_argument] = True
    output = function(
        q,
        k,
        v,
        cu_seqlens_q=bounds[0],
        cu_seqlens_k=bounds[1],
        max_seqlen_q=call.max_seqlen,
        max_seqlen_k=call.max_seqlen,
        softmax_scale=softmax_scale(call),
        causal=call.causal,
        deterministic=wants_determinism(),
        **options,
    )
    # Some versions return a pair even when the log-sum-exp was not asked for.
    return output[0] if isinstance(output, tuple) and not with_lse else output


def _call_torch(
    name: str,
    call: AttentionCall,
    bounds: tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    with_lse: bool = False,
) -> Any:
    function, parameters = _loaded[name]
    scale = softmax_scale(call)
    options: dict[str, Any] = {"max_q": call.max_seqlen, "max_k": call.max_seqlen}
    if "enable_gqa" in parameters:
        options["enable_gqa"] = q.shape[1] != k.shape[1]
    else:
        k, v = repeat_key_heads(q, k, v)
    if "window_size" in parameters:
        options.update(window_size=_window_size(KERNELS[name], call), scale=scale)
    else:
        # torch 2.10 takes no scale, so the queries make up for its default.
        options["is_causal"] = call.causal
        if scale != q.shape[2] ** -0.5:
            q = q * (scale * q.shape[2] ** 0.5)
    if with_lse:
        from torch.nn.attention.varlen import AuxRequest

        options["return_aux"] = AuxRequest(lse=True)
    return function(q, k, v, cu_seq_q=bounds[0], cu_seq_k=bounds[1], **options)
