"""The arguments under which a transformers model keeps segments apart."""

import sys
from typing import Any

import torch
from torch import Tensor

from packprep.adapters.transformers_guards import (
    IGNORES_WEIGHTS,
    TRAINS_REJECTED,
    WEIGHTS_KEYWORD,
    BatchInfo,
    GuardedInput,
    GuardedLabels,
    Weights,
)
from packprep.errors import UsageError
from packprep.formats.columns import IMAGES, WEIGHTS
from packprep.tensors import BatchTensors, refuse_features, token_segments
from packprep.vision.families import FAMILIES

# Their position tables reserve the rows up to the pad id.
_POSITIONS_AFTER_PAD_ID = frozenset(
    {"roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "camembert", "xmod"}
    | {"data2vec-text"}
)


def model_inputs(batch: BatchTensors, config: Any) -> dict[str, Any]:
    refuse_accelerate_context_parallelism()
    info = BatchInfo(batch)
    inputs: dict[str, Any] = {
        "input_ids": GuardedInput.of(batch.input_ids[None], info),
        "labels": batch.labels[None],
        "position_ids": GuardedInput.of(model_positions(batch.position_ids[None], config), info),
        "seq_idx": token_segments(batch)[None],
        "use_cache": False,
    }
    if batch._keys is None and batch._images is None:
        inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = batch.cu_seqlens
        inputs["max_length_q"] = inputs["max_length_k"] = batch.max_seqlen
    if batch._images is not None:
        refuse_features(batch, "A model with images", but=(IMAGES, WEIGHTS))
        inputs |= model_pixels(batch._images.processor, batch._images.pixels)
    if info.preferences:
        inputs["labels"] = GuardedLabels.of(inputs["labels"], TRAINS_REJECTED)
    elif batch.loss_weights is not None:
        inputs["labels"] = GuardedLabels.of(inputs["labels"], IGNORES_WEIGHTS)
        inputs[WEIGHTS_KEYWORD] = Weights(batch.loss_weights.roll(-1))
    # The model's own mean over no targets is NaN. Static batches must all have the same keys.
    if batch.num_targets == 0 or batch.static_shapes:
        count = max(batch.num_targets, 1)
        inputs["num_items_in_batch"] = torch.full((), count, device=batch.labels.device)
    return inputs


def model_pixels(processor: dict[str, Any], pixels: dict[str, Tensor]) -> dict[str, Tensor]:
    """To a model that takes images by sample, the whole batch is one."""
    by_sample = FAMILIES[processor["family"]].per_sample
    return {name: own[None] if by_sample else own for name, own in pixels.items()}


def model_positions(positions: Tensor, config: Any) -> Tensor:
    if config is None:
        return positions
    if first := first_position(config):
        return positions + first
    if "mrope_section" in (getattr(config.get_text_config(), "rope_parameters", None) or {}):
        # Time, height and width follow a first plane, which is the one searched for boundaries.
        return positions.repeat(4, 1, 1)
    return positions


def first_position(config: Any) -> int:
    return config.pad_token_id + 1 if config.model_type in _POSITIONS_AFTER_PAD_ID else 0


def rescaled_beyond(config: Any) -> int | None:
    """The length past which the model's RoPE scales by the largest position in sight, if any."""
    rope = getattr(config, "rope_parameters", None) or {}
    for own in (rope, *rope.values()):  # Some models have a set for each type of layer.
        kind = own.get("rope_type") if isinstance(own, dict) else None
        if kind == "dynamic":
            return config.max_position_embeddings
        if kind == "longrope":
            return own.get("original_max_position_embeddings", config.max_position_embeddings)
    return None


def refuse_accelerate_context_parallelism() -> None:
    """It drops the mask, and attends causally over the whole row."""
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    parallelism = state and state._shared_state.get("parallelism_config")
    if parallelism and parallelism.cp_enabled:
        raise UsageError(
            "The context parallelism of Trainer and accelerate (cp_size) would let packed "
            "documents see each other. Leave it off, or use PackedLoader(context_parallel=...)."
        )
