"""The arguments of a prepared transformers model, for a batch or for one rank's part of it.

The boundaries travel inside the guarded ids and positions. A batch also states them under the
names that transformers uses, for the models and patches that read those.
"""

import sys
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from packprep.adapters.guards import (
    TRAINS_REJECTED,
    BatchInfo,
    GuardedInput,
    GuardedLabels,
    RefusedTensor,
)
from packprep.errors import UsageError
from packprep.images.batch import pixel_arguments
from packprep.tensors import BatchTensors, PartTensors, token_segments
from packprep.weights.loss import IGNORES_WEIGHTS, WEIGHTS_KEYWORD, NextTokenWeights

# These models' position tables reserve the rows up to the pad id.
_POSITIONS_AFTER_PAD_ID = {
    "camembert",
    "data2vec-text",
    "roberta",
    "roberta-prelayernorm",
    "xlm-roberta",
    "xlm-roberta-xl",
    "xmod",
}
_IGNORES_SHIFT_LABELS = (
    "This model's loss ignores shift_labels, so it would be wrong on a part. Set labels=None, and "
    "take the cross entropy of the logits with part.shift_labels, without shifting."
)


def batch_inputs(batch: BatchTensors, config: Any) -> dict[str, Any]:
    """A model's keyword arguments for a whole batch."""
    _refuse_accelerate_context_parallelism()
    info = BatchInfo(batch)
    weights = None if batch.loss_weights is None else batch.loss_weights.roll(-1)
    inputs = {
        "input_ids": GuardedInput.wrap(batch.input_ids[None], info),
        **_label_arguments("labels", batch.labels, weights, info),
        "position_ids": GuardedInput.wrap(_model_positions(batch.position_ids, config), info),
        "seq_idx": token_segments(batch)[None],
        "use_cache": False,
    }
    if batch._images is not None:
        inputs |= pixel_arguments(batch._images.processor, batch._images.pixels)
    elif batch._keys is None:
        # These would miss a shared prefix, and a vision tower would take them for its boundaries.
        inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = batch.cu_seqlens
        inputs["max_length_q"] = inputs["max_length_k"] = batch.max_seqlen
    # The model's mean over no targets is NaN. Static batches must all have the same arguments.
    if batch.num_targets == 0 or batch.static_shapes:
        inputs["num_items_in_batch"] = _loss_divisor(batch.num_targets, batch.labels.device)
    return inputs


def part_inputs(part: PartTensors, config: Any, group: Any) -> dict[str, Any]:
    """A model's keyword arguments for a part. `group` holds the batch's other parts."""
    info = BatchInfo(part.batch, part if group is None else replace(part, _group=group))
    return {
        "input_ids": GuardedInput.wrap(part.input_ids[None], info),
        "position_ids": GuardedInput.wrap(_model_positions(part.position_ids, config), info),
        # This only asks for a loss. A model that read it would shift the labels a second time.
        "labels": RefusedTensor(_IGNORES_SHIFT_LABELS),
        **_label_arguments("shift_labels", part.shift_labels, part.shift_weights, info),
        "num_items_in_batch": _loss_divisor(part.num_targets, part.shift_labels.device),
        "use_cache": False,
    }


def first_position(config: Any) -> int:
    """The position that the model gives to a sequence's first token."""
    return config.pad_token_id + 1 if config.model_type in _POSITIONS_AFTER_PAD_ID else 0


def _model_positions(positions: Tensor, config: Any) -> Tensor:
    if config is None:
        return positions[None]
    if "mrope_section" in (getattr(config.get_text_config(), "rope_parameters", None) or {}):
        # Time, height and width follow a first plane, which is the one searched for boundaries.
        return positions.repeat(4, 1, 1)
    first = first_position(config)
    return positions[None] + first if first else positions[None]


def _label_arguments(
    keyword: str, labels: Tensor, next_weights: Tensor | None, info: BatchInfo
) -> dict[str, Any]:
    """The labels and any weights. The labels are guarded where a plain loss would be wrong."""
    if info.holds_preferences:
        return {keyword: GuardedLabels.wrap(labels[None], TRAINS_REJECTED)}
    if next_weights is None:
        return {keyword: labels[None]}
    return {
        keyword: GuardedLabels.wrap(labels[None], IGNORES_WEIGHTS),
        WEIGHTS_KEYWORD: NextTokenWeights(next_weights),
    }


def _loss_divisor(num_targets: int, device: torch.device) -> Tensor:
    """It is a tensor, since torch.compile would compile again for every number."""
    return torch.full((), max(num_targets, 1), device=device)


def _refuse_accelerate_context_parallelism() -> None:
    """That kind drops the mask, and attends causally over the whole row."""
    module = sys.modules.get("accelerate.state")
    if module is None:
        return
    parallelism = module.AcceleratorState._shared_state.get("parallelism_config")
    if parallelism and parallelism.cp_enabled:
        raise UsageError(
            "The context parallelism of Trainer and accelerate (cp_size) would let packed "
            "documents see each other. Leave it off, or use PackedLoader(context_parallel=...)."
        )
