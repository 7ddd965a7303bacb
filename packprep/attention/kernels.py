"""The fused variable-length kernels: what each can do, and how each is called."""

import inspect
import warnings
from collections.abc import Callable, Container
from dataclasses import dataclass
from importlib import import_module, metadata
from typing import Any

import torch
from torch import Tensor

from packprep.attention.segment_sdpa import AttentionOptions, repeat_heads


@dataclass(frozen=True, kw_only=True)
class Kernel:
    module: str
    function: str = "flash_attn_varlen_func"
    package: str
    capabilities: Container[int]
    max_head_dim: int = 256


# In order of preference.
KERNELS = {
    "flash3": Kernel(module="flash_attn_interface", package="flash-attn 3", capabilities={9}),
    "flash4": Kernel(
        module="flash_attn.cute", package="flash-attn-4", capabilities={9, 10, 11}, max_head_dim=128
    ),
    "flash2": Kernel(module="flash_attn", package="flash-attn", capabilities=range(8, 100)),
    "torch": Kernel(
        module="torch.nn.attention.varlen",
        function="varlen_attn",
        package="torch 2.10 or later",
        capabilities=range(8, 100),
    ),
}

Dims = tuple[int, int]  # The head sizes of the keys and of the values

# Each imported kernel and its parameters' names. A plain dict, as torch.compile must read it.
_loaded: dict[str, tuple[Callable[..., Any] | None, tuple[str, ...]]] = {}


def optional_arguments(options: AttentionOptions) -> dict[str, Any]:
    """Of the arguments that only some kernels take, those that are asked for."""
    own = {"window_size": options.window, "softcap": options.softcap, "dropout_p": options.dropout}
    return {parameter: value for parameter, value in own.items() if value}


def obstacle(
    name: str, device: torch.device, dtype: torch.dtype, dims: Dims, needed: tuple[str, ...]
) -> str | None:
    """Why the kernel cannot serve this call, or None."""
    kernel, capability = KERNELS[name], _capability(device)
    if capability is None:
        return f"it needs a CUDA device, and the tensors are on {device}"
    if capability not in kernel.capabilities:
        return f"it does not run on GPUs of compute capability {capability}"
    if dtype not in (torch.float16, torch.bfloat16):
        return f"it needs float16 or bfloat16, not {dtype}"
    if dims[0] != dims[1] or dims[0] % 8 or dims[0] > kernel.max_head_dim:
        return f"it needs one head size, a multiple of 8 up to {kernel.max_head_dim}, not {dims}"
    if name not in _loaded:
        _loaded[name] = _load(kernel)
    function, parameters = _loaded[name]
    if function is None:
        return f"it needs {kernel.package}, which cannot be imported"
    lacking = [parameter for parameter in needed if parameter not in parameters]
    return f"it has no {lacking[0]} option" if lacking else None


def run_kernel(
    name: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    longest: int,
    options: AttentionOptions,
) -> Tensor:
    """Calls by keyword: the kernels order their arguments differently."""
    function, parameters = _loaded[name]
    assert function is not None
    unbounded = None if name == "flash4" else -1
    left = unbounded if options.window is None else options.window - 1
    window = (left, 0 if options.causal else left)

    if name == "torch":
        extra: dict[str, Any] = {}
        if "enable_gqa" in parameters:
            extra["enable_gqa"] = q.shape[1] != k.shape[1]
        else:
            k, v = repeat_heads(q, k, v)
        if "window_size" in parameters:
            extra.update(window_size=window, scale=options.scale)
        else:
            extra["is_causal"] = options.causal
            q = q if options.scale is None else q * (options.scale * q.shape[-1] ** 0.5)
        return function(
            q, k, v, cu_seq_q=cu_seqlens, cu_seq_k=cu_seqlens, max_q=longest, max_k=longest, **extra
        )

    extra = optional_arguments(options)
    if options.window is not None:
        extra["window_size"] = window
    output = function(
        q,
        k,
        v,
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_k=cu_seqlens,
        max_seqlen_q=longest,
        max_seqlen_k=longest,
        softmax_scale=options.scale,
        causal=options.causal,
        **extra,
    )
    return output[0] if isinstance(output, tuple) else output  # Some add the log-sum-exp.


def _capability(device: torch.device) -> int | None:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else None


def _load(kernel: Kernel) -> tuple[Callable[..., Any] | None, tuple[str, ...]]:
    if kernel is KERNELS["flash4"] and not any(metadata.distributions(name=kernel.package)):
        return None, ()  # flash-attn 2 ships an unfinished module of the same name.
    try:
        # flash-attn-4 alone leaves `flash_attn` importable but empty.
        function = getattr(import_module(kernel.module), kernel.function, None)
    except Exception as error:  # A binary built for another torch fails in many ways.
        absent = isinstance(error, ModuleNotFoundError) and kernel.module.startswith(
            error.name or kernel.module
        )
        if not absent:
            warnings.warn(
                f"{kernel.module} is installed but fails to import ({error}), so it is not used. "
                f"Install a build of {kernel.package} that matches this torch and CUDA.",
                stacklevel=2,
            )
        return None, ()
    return function, () if function is None else tuple(inspect.signature(function).parameters)
