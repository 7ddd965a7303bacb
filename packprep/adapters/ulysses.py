"""A batch as DeepSpeed's Ulysses takes it."""

from torch import Tensor

from packprep.parallel.layouts import segment_multiple
from packprep.tensors import BatchTensors, pad_to_multiple, refuse_features


def ulysses_inputs(batch: BatchTensors, world_size: int) -> dict[str, Tensor]:
    refuse_features(batch, "Ulysses")
    segment_multiple("contiguous", world_size)  # Refuses a size below 1.
    # DeepSpeed cuts every tensor along its second axis, so positions alone mark the boundaries.
    whole = pad_to_multiple(batch, world_size)
    return {name: getattr(whole, name)[None] for name in ("input_ids", "position_ids", "labels")}
