"""Tries a fused kernel against the plain path, before its first use for each kind of call.

A signature proves nothing. flash-attn's Triton backend takes a window and a softcap and ignores
both, and cuDNN lines up a causal mask wrongly where there are more keys than queries.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from torch import Tensor

from packprep.attention.fused import fused_attention
from packprep.attention.kernels import KERNELS, Call
from packprep.attention.segment_sdpa import AttentionOptions, segment_sdpa

# One segment is longer than a kernel's block. The last is empty, as under static shapes.
_CU_SEQLENS = (0, 1, 20, 150, 150)
# The same segments, of which two have a shared prefix.
_CU_SEQLENS_WITH_PREFIXES = (0, 1, 29, 190, 190)
# Both are small enough to change every output.
_WINDOW, _SOFTCAP = 5, 1.0
# As a share of the largest value. bfloat16 rounds by about 0.01, and an ignored option by over 0.3.
_TOLERANCE = 0.05
_RESULTS = ("output", "queries' gradient", "keys' gradient", "values' gradient", "sinks' gradient")


@cache
def find_fault(name: str, call: Call) -> str | None:
    """How the kernel goes wrong on such a call, or None if it agrees with the plain path."""
    # A new thread is free of the caller's no_grad, autocast, checkpointing and compiler.
    with ThreadPoolExecutor(max_workers=1) as thread:
        return thread.submit(_try_kernel, name, call).result()


def _try_kernel(name: str, call: Call) -> str | None:
    if call.device.type == "cuda":
        torch.cuda.set_device(call.device)
    problem = _Problem(call, with_empty=not KERNELS[name].fails_on_empty)
    expected = problem.solve_plainly()
    try:
        found = problem.solve_with(name)
        ignores_dropout = call.dropout and problem.solve_with(name, dropout=0.5)[0].equal(found[0])
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Each kernel refuses what it lacks in a way of its own.
        cause = str(error).strip().partition("\n")[0]
        return f"on a trial it raised {type(error).__name__}: {cause}"

    for what, ours, theirs in zip(_RESULTS, expected, found, strict=False):
        error_share = float((theirs - ours).abs().max() / ours.abs().max())
        if not error_share <= _TOLERANCE:  # A NaN fails too.
            return f"on a trial with {_describe(call)} its {what} was {error_share:.0%} off"
    return "on a trial it ignored dropout" if ignores_dropout else None


def _describe(call: Call) -> str:
    options = {
        "causal attention": call.causal,
        "two-way attention": not call.causal,
        "a window": call.window,
        "softcap": call.softcap,
        "sinks": call.sinks,
        "shared prefixes": call.prefixes,
    }
    return " and ".join(option for option, used in options.items() if used)


class _Problem:
    """Small random inputs with all of a call's options. A solution is the list in `_RESULTS`."""

    def __init__(self, call: Call, with_empty: bool) -> None:
        self.call = call
        used = slice(None) if with_empty else slice(-1)
        self.cu_seqlens = torch.tensor(_CU_SEQLENS[used])
        self.key_bounds = torch.tensor(_CU_SEQLENS_WITH_PREFIXES[used]) if call.prefixes else None
        key_dim, value_dim = call.dims
        self.options = AttentionOptions(
            causal=call.causal,
            scale=1.5 * key_dim**-0.5,  # A kernel that keeps its default scale must fail.
            window=_WINDOW if call.window else None,
            softcap=_SOFTCAP if call.softcap else None,
        )
        queries = _CU_SEQLENS[-1]
        key_bounds = self.cu_seqlens if self.key_bounds is None else self.key_bounds
        keys, self.longest = int(key_bounds[-1]), int(key_bounds.diff().max())
        key_heads = 2
        heads = key_heads * call.heads_per_key
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(call.dtype)

        self.output_gradient = draw(queries, heads, value_dim)
        self.inputs = [
            draw(queries, heads, key_dim),
            draw(keys, key_heads, key_dim),
            draw(keys, key_heads, value_dim),
        ]
        if call.sinks:
            self.inputs.append(draw(heads))

    def solve_plainly(self) -> list[Tensor]:
        inputs = [x.float().requires_grad_() for x in self.inputs]
        sinks = inputs[3] if self.call.sinks else None
        q, k, v = inputs[:3]
        output = segment_sdpa(q, k, v, sinks, self.cu_seqlens, self.key_bounds, self.options)
        return self._with_gradients(output, inputs)

    def solve_with(self, name: str, dropout: float = 0.0) -> list[Tensor]:
        device = self.call.device
        inputs = [x.to(device, copy=True).requires_grad_() for x in self.inputs]
        sinks = inputs[3] if self.call.sinks else None
        q, k, v = inputs[:3]
        options = self.options._replace(dropout=dropout)
        # The run must draw the same random numbers with and without a trial.
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            output = fused_attention(
                name, q, k, v, sinks, self.cu_seqlens, self.key_bounds, self.longest, options
            )
        return self._with_gradients(output, inputs)

    def _with_gradients(self, output: Tensor, inputs: list[Tensor]) -> list[Tensor]:
        gradients = torch.autograd.grad(output, inputs, self.output_gradient.to(output))
        return [x.detach().float().cpu() for x in (output, *gradients)]
