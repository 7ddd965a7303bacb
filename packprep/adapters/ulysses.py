"""A batch as DeepSpeed's Ulysses takes it."""

import sys

from torch import Tensor

from packprep.adapters.supervised import refuse_preferences
from packprep.errors import UsageError
from packprep.parallel.layouts import segment_multiple
from packprep.tensors import BatchTensors, pad_to_multiple, refuse_features


def wraps_attention(name: str) -> bool:
    """Whether Ulysses has put its exchange of tokens around that backend of transformers."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and "ulysses" in modeling.ALL_ATTENTION_FUNCTIONS[name].__module__


def ulysses_inputs(batch: BatchTensors, world_size: int) -> dict[str, Tensor]:
    refuse_features(batch, "Ulysses")
    refuse_preferences("Ulysses", batch.pairs, batch.desirable is not None)
    if wraps_attention("sdpa"):
        raise UsageError(
            "Ulysses discards the mask by which sdpa keeps documents apart. Call "
            'packprep.prepare(model), and give Ulysses core_attn_implementation="packprep".'
        )
    segment_multiple("contiguous", world_size)  # Refuses a size below 1.
    # DeepSpeed cuts every tensor along its second axis, so positions alone mark the boundaries.
    whole = pad_to_multiple(batch, world_size)
    return {name: getattr(whole, name)[None] for name in ("input_ids", "position_ids", "labels")}
