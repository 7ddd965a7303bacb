"""The fused variable-length kernels: where each is found, and what it can do."""

import inspect
import os
import warnings
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from importlib import import_module, metadata
from typing import Any, NamedTuple

import torch

from packprep.errors import UsageError

Dims = tuple[int, int]  # The head sizes of the keys and of the values


class Call(NamedTuple):
    """All about an attention call that decides which kernels can serve it."""

    device: torch.device
    dtype: torch.dtype
    dims: Dims
    heads_per_key: int
    # Whether the call uses each of these
    causal: bool
    window: bool
    softcap: bool
    dropout: bool
    sinks: bool
    prefixes: bool


@dataclass(frozen=True, kw_only=True)
class Kernel:
    module: str
    function: str = "flash_attn_varlen_func"
    package: str
    capabilities: Container[int]
    max_head_dim: int = 256
    max_deterministic_head_dim: int = 256
    # Unequal head sizes that it takes as they are. Others are padded to the larger.
    unequal_dims: Container[Dims] = ()
    # The argument that makes it return each query's log-sum-exp too, which sinks need.
    lse_argument: str = "return_attn_probs"
    # Whether its backward pass allocates for every segment, even an empty one.
    pays_for_empty: bool = False
    # flash-attn 2's Triton backend writes past the end of its memory for an empty segment.
    fails_on_empty: bool = False
    # Given this, `module` is a repository of prebuilt kernels on the Hugging Face Hub.
    hub_version: int | None = None


_FLASH2 = Kernel(
    module="flash_attn",
    package="flash-attn",
    capabilities=range(8, 100),
    pays_for_empty=True,
    fails_on_empty=True,
)
_FLASH3 = Kernel(
    module="flash_attn_interface",
    package="flash-attn 3",
    capabilities={9},
    max_deterministic_head_dim=192,
)
# In order of preference.
KERNELS = {
    "flash3": _FLASH3,
    "flash4": Kernel(
        module="flash_attn.cute",
        package="flash-attn-4",
        capabilities={9, 10, 11},
        max_head_dim=128,
        unequal_dims={(192, 128)},
        lse_argument="return_lse",
    ),
    "flash2": _FLASH2,
    "torch": Kernel(
        module="torch.nn.attention.varlen",
        function="varlen_attn",
        package="torch 2.10 or later",
        capabilities=range(8, 100),
        lse_argument="return_aux",
        pays_for_empty=True,
    ),
    "hub-flash3": replace(_FLASH3, module="kernels-community/flash-attn3", hub_version=2),
    "hub-flash2": replace(_FLASH2, module="kernels-community/flash-attn2", hub_version=4),
}
# The others download code and run it, so they must be asked for by name.
AUTOMATIC = tuple(name for name, kernel in KERNELS.items() if kernel.hub_version is None)

# Each imported kernel and its parameters' names. A plain dict, as torch.compile must read it.
_loaded: dict[str, tuple[Callable[..., Any] | None, tuple[str, ...]]] = {}


def loaded(name: str) -> tuple[Callable[..., Any], tuple[str, ...]]:
    """The function and its parameters, once `obstacle` has found none."""
    function, parameters = _loaded[name]
    assert function is not None
    return function, parameters


def deterministic() -> bool:
    """transformers' `full_determinism` sets both."""
    asked = os.environ.get("FLASH_ATTENTION_DETERMINISTIC") == "1"
    return asked or torch.are_deterministic_algorithms_enabled()


def obstacle(name: str, call: Call) -> str | None:
    """Why the kernel is known not to serve this call, or None. It must still pass its trial."""
    kernel, capability = KERNELS[name], _capability(call.device)
    device, dtype, dims = call.device, call.dtype, call.dims
    if capability is None:
        return f"it needs a CUDA device, and the tensors are on {device}"
    if capability not in kernel.capabilities:
        return f"it does not run on GPUs of compute capability {capability}"
    if dtype not in (torch.float16, torch.bfloat16):
        return f"it needs float16 or bfloat16, not {dtype}"
    most = min(kernel.max_head_dim, kernel.max_deterministic_head_dim if deterministic() else 256)
    if dims not in kernel.unequal_dims and (max(dims) % 8 or max(dims) > most):
        return f"it needs a head size that is a multiple of 8 up to {most}, not {max(dims)}"
    exclusive = [option for option in ("dropout", "sinks", "softcap") if getattr(call, option)]
    if len(exclusive) > 1:
        return f"it cannot combine {exclusive[0]} with {exclusive[1]}"
    if call.sinks and dims[0] != dims[1]:
        return "it cannot combine sinks with unequal head sizes"
    if name not in _loaded:
        function = _download(kernel) if kernel.hub_version else _import(kernel)
        _loaded[name] = function, tuple(inspect.signature(function).parameters if function else ())
    function, parameters = _loaded[name]
    if function is None:
        return f"it needs {kernel.package}, which cannot be imported"
    arguments = {
        "window_size": call.window,
        "softcap": call.softcap,
        "dropout_p": call.dropout,
        kernel.lse_argument: call.sinks,
    }
    lacking = [name for name, needed in arguments.items() if needed and name not in parameters]
    return f"it has no {lacking[0]} option" if lacking else None


def on_gpu(device: torch.device) -> bool:
    return _capability(device) is not None


def _capability(device: torch.device) -> int | None:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else None


def _import(kernel: Kernel) -> Callable[..., Any] | None:
    if kernel is KERNELS["flash4"] and not any(metadata.distributions(name=kernel.package)):
        return None  # flash-attn 2 ships an unfinished module of the same name.
    try:
        # flash-attn-4 alone leaves `flash_attn` importable but empty.
        return getattr(import_module(kernel.module), kernel.function, None)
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
        return None


def _download(kernel: Kernel) -> Callable[..., Any]:
    try:
        module = import_module("kernels").get_kernel(kernel.module, version=kernel.hub_version)
        return getattr(module, kernel.function)
    except Exception as error:  # No package, no network, or no build for this torch.
        raise UsageError(
            f"{kernel.module} cannot be loaded ({type(error).__name__}: {error}). It needs "
            "`pip install kernels`, the Hub, and a build for this torch. Or use backend='auto'."
        ) from error
