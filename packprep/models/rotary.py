"""Dynamic RoPE and LongRoPE, which scale by the largest position in a call.

Past the model's limit, one long segment would rescale all the others. LongRoPE is therefore run on
one segment at a time, and what cannot be separated in that way is refused.
"""

from functools import partial
from typing import Any

import torch
from torch import nn

from packprep.errors import UsageError
from packprep.models.hooks import Preparation
from packprep.prefixes.attention import NO_RESCALED_ROPE


def separate_rope_scales(text: Any, preparation: Preparation) -> None:
    """Adds a hook to the model's rotary embeddings, if they scale by length."""
    limit = unscaled_length(text.config)
    if not limit:
        return
    for module in text.modules():
        if type(module).__name__.endswith("RotaryEmbedding"):
            hook = partial(_embed_by_segment, preparation, limit)
            module.register_forward_hook(hook, with_kwargs=True)


def unscaled_length(config: Any) -> int | None:
    """The length past which the model's RoPE takes another scale, or None if it never does."""
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):  # Some models have a set for each type of layer.
        rope_type = parameters.get("rope_type") if isinstance(parameters, dict) else None
        if rope_type == "dynamic":
            return config.max_position_embeddings
        if rope_type == "longrope":
            default = config.max_position_embeddings
            return parameters.get("original_max_position_embeddings", default)
    return None


def _embed_by_segment(
    preparation: Preparation, limit: int, rotary: nn.Module, args: tuple, kwargs: dict, output: Any
) -> Any:
    """The cosines and sines that the segments would have alone, or None to keep `output`."""
    boundaries = preparation.boundaries
    if boundaries is None or boundaries.max_seqlen <= limit:
        return None
    # Under static shapes, `max_seqlen` is only a bound.
    bounds = boundaries.cu_seqlens if boundaries.keys is None else boundaries.keys.bounds
    if bounds.diff().max() <= limit:
        return None
    way_out = f"Build with --max-doc-len {limit}, or use a fixed scale, as yarn."
    if boundaries.part is not None and boundaries.part.world_size > 1:
        raise UsageError(
            f"Beyond {limit:,} tokens this model's RoPE would take another scale on each rank. "
            f"{way_out}"
        )
    # A model may have a dict here, with a RoPE for each type of layer.
    rope_type = rotary.rope_type
    if "dynamic" in (rope_type.values() if isinstance(rope_type, dict) else [rope_type]):
        # It remembers earlier calls, so no order of the segments would be right.
        raise UsageError(
            f"Beyond {limit:,} tokens this model's dynamic RoPE would rescale the whole batch. "
            f"{way_out}"
        )
    if boundaries.keys is not None:
        raise UsageError(NO_RESCALED_ROPE.format(tokens=limit))

    arguments = dict(zip(("x", "position_ids", "layer_type"), args, strict=False)) | kwargs
    hidden = arguments.pop("x")
    positions = arguments.pop("position_ids").expand(len(hidden), -1).reshape(1, -1)
    lengths = boundaries.cu_seqlens.unique_consecutive().diff().tolist()
    outputs = [rotary.forward(hidden, piece, **arguments) for piece in positions.split(lengths, 1)]
    return tuple(
        torch.cat(pieces, 1).view(*hidden.shape[:2], -1) for pieces in zip(*outputs, strict=True)
    )
