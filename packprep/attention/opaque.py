"""Attention as one operator, of which torch.compile sees only the shapes.

The loop over segments depends on the values in cu_seqlens, and so does dropping empty segments.
flash-attn 4 cannot be traced at all. The price is that the backward pass runs the forward again.
"""

from typing import Any

import torch
from torch import Tensor

from packprep.attention.fused import fused_attention, wastes_memory
from packprep.attention.segment_sdpa import AttentionOptions, segment_sdpa


def attend(
    name: str,
    inputs: list[Tensor],
    cu_seqlens: Tensor,
    key_bounds: Tensor | None,
    longest: int,
    options: AttentionOptions,
) -> Tensor:
    """`inputs` are q, k, v and perhaps the sinks."""
    if not torch.compiler.is_compiling():
        return _attend(name, inputs, cu_seqlens, key_bounds, longest, options)
    reads_boundaries = name == "sdpa" or (
        "flash" in name and wastes_memory(name, inputs[0], cu_seqlens)
    )
    if options.dropout:  # A second forward pass would draw another mask.
        run = _attend_outside_graph if reads_boundaries else _attend
        return run(name, inputs, cu_seqlens, key_bounds, longest, options)
    if reads_boundaries or name == "flash4":
        causal, scale, window, softcap, _ = options
        return torch.ops.packprep.attention(
            inputs, cu_seqlens, key_bounds, name, longest, causal, scale, window, softcap
        )
    return _attend(name, inputs, cu_seqlens, key_bounds, longest, options)


def _attend(
    name: str,
    inputs: list[Tensor],
    cu_seqlens: Tensor,
    key_bounds: Tensor | None,
    longest: int,
    options: AttentionOptions,
) -> Tensor:
    q, k, v = inputs[:3]
    sinks = inputs[3] if len(inputs) == 4 else None
    if name == "sdpa":
        return segment_sdpa(q, k, v, sinks, cu_seqlens, key_bounds, options)
    return fused_attention(name, q, k, v, sinks, cu_seqlens, key_bounds, longest, options)


_attend_outside_graph = torch.compiler.disable(_attend)


def _forward(
    inputs: list[Tensor],
    cu_seqlens: Tensor,
    key_bounds: Tensor | None,
    name: str,
    longest: int,
    *options: Any,
) -> Tensor:
    output = _attend(name, inputs, cu_seqlens, key_bounds, longest, AttentionOptions(*options))
    return output.contiguous()


def _backward(grad: Tensor, inputs: list[Tensor], *rest: Any) -> list[Tensor]:
    with torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in inputs]
        output = _forward(inputs, *rest)
    return [gradient.contiguous() for gradient in torch.autograd.grad(output, inputs, grad)]


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[0], *inputs[1:3])
    ctx.rest = inputs[3:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple:
    *inputs, cu_seqlens, key_bounds = ctx.saved_tensors
    gradients = torch.ops.packprep.attention_backward(
        grad, inputs, cu_seqlens, key_bounds, *ctx.rest
    )
    return gradients, None, None, *[None] * len(ctx.rest)


_ARGUMENTS = (
    "Tensor[] inputs, Tensor cu_seqlens, Tensor? key_bounds, str name, SymInt longest, "
    "bool causal, float? scale, SymInt? window, float? softcap"
)
_library = torch.library.Library("packprep", "DEF")
_library.define(f"attention({_ARGUMENTS}) -> Tensor")
_library.define(f"attention_backward(Tensor grad, {_ARGUMENTS}) -> Tensor[]")
_library.impl("attention", torch.no_grad()(_forward), "CompositeExplicitAutograd")
_library.impl("attention_backward", _backward, "CompositeExplicitAutograd")
# Any other entry for autograd would switch it off inside the operator.
_library.impl("attention_backward", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_autograd("packprep::attention", _differentiate, setup_context=_save)
torch.library.register_fake(
    "packprep::attention", lambda x, *_: x[0].new_empty(*x[0].shape[:2], x[2].shape[2])
)
torch.library.register_fake(
    "packprep::attention_backward", lambda _, inputs, *__: [x.new_empty(x.shape) for x in inputs]
)
