"""Dynamic RoPE and LongRoPE, under which one long segment would rescale all the others."""

from functools import partial
from typing import Any

import torch
from torch import nn

from packprep.adapters.prepared.boundaries import Preparation
from packprep.adapters.transformers_inputs import rescaled_beyond
from packprep.errors import UsageError


def separate_rotary(text: Any, preparation: Preparation) -> None:
    if limit := rescaled_beyond(text.config):
        for module in text.modules():
            if type(module).__name__.endswith("RotaryEmbedding"):
                hook = partial(_by_segment, preparation, limit)
                module.register_forward_hook(hook, with_kwargs=True)


def _by_segment(
    preparation: Preparation, limit: int, rotary: nn.Module, args: tuple, kwargs: dict, output: Any
) -> Any:
    boundaries = preparation.boundaries
    if boundaries is None or boundaries.longest <= limit:
        return None
    if "dynamic" in str(rotary.rope_type):  # It remembers earlier calls, so no order is right.
        raise UsageError(
            f"Beyond {limit:,} tokens this model's dynamic RoPE would rescale the whole batch. "
            f"Build with --max-doc-len {limit}, or use a fixed scale, as yarn."
        )
    if boundaries.keys is not None:
        raise UsageError(
            f"Beyond {limit:,} tokens this model's RoPE takes another scale, so sequences cannot "
            f"share a prefix. Build with --seq-len {limit}, or without --share-prefixes."
        )
    given = dict(zip(("x", "position_ids", "layer_type"), args, strict=False)) | kwargs
    x, positions = given.pop("x"), given.pop("position_ids")
    lengths = boundaries.cu_seqlens.unique_consecutive().diff().tolist()
    flat = positions.expand(len(x), -1).reshape(1, -1)
    each = [rotary.forward(x, own, **given) for own in flat.split(lengths, 1)]
    return tuple(torch.cat(own, 1).view(*x.shape[:2], -1) for own in zip(*each, strict=True))
