"""A part's way through a transformers model, from its arguments to the attention backend."""

from typing import Any

from torch import Tensor

from packprep.adapters.transformers_guards import (
    IGNORES_WEIGHTS,
    TRAINS_REJECTED,
    WEIGHTS_KEYWORD,
    BatchInfo,
    GuardedInput,
    GuardedLabels,
    Refusal,
    Weights,
)
from packprep.adapters.transformers_inputs import model_positions, rescaled_beyond
from packprep.errors import UsageError
from packprep.tensors import BatchTensors, PartTensors

KEYWORD = "packprep_part"
_IGNORES_SHIFT_LABELS = (
    "This model's loss ignores shift_labels, so it would be wrong on a part. Set labels=None, and "
    "take the cross entropy of the logits with part.shift_labels, without shifting."
)


class PartInModel:
    """A keyword that brings a part to each attention layer, and then divides the summed loss.

    A model that drops keywords attends within the rank alone, which gives a plausible loss.
    The division is the one later moment at which that can be noticed.
    """

    def __init__(self, part: PartTensors, group: Any) -> None:
        self.part, self.group, self.attended = part, group, False
        # A tensor, or torch.compile would compile again for each count.
        self.count = part.shift_labels.new_full((), max(part.num_targets, 1))

    def note_attention(self, config: Any) -> None:
        if not self.attended:
            if self.part.world_size > 1:
                _refuse_rescaled_positions(config, self.part.batch)
            self.attended = True

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Tensor:
        """Stands for the count in `loss / in_model`. torch.compile cannot trace __rtruediv__."""
        loss, in_model = args
        if not in_model.attended:
            raise _unattended()
        return function(loss, in_model.count.to(loss.device), **(kwargs or {}))


def part_inputs(part: PartTensors, config: Any, group: Any) -> dict[str, Any]:
    info = BatchInfo(part.batch)
    in_model = PartInModel(part, group)
    inputs: dict[str, Any] = {
        "input_ids": GuardedInput.of(part.input_ids[None], info),
        "position_ids": GuardedInput.of(model_positions(part.position_ids[None], config), info),
        # This only asks for a loss. A model that read it would shift the labels a second time.
        "labels": Refusal(_IGNORES_SHIFT_LABELS),
        "shift_labels": part.shift_labels[None],
        "num_items_in_batch": in_model,
        KEYWORD: in_model,
        "use_cache": False,
    }
    if info.preferences:
        inputs["shift_labels"] = GuardedLabels.of(inputs["shift_labels"], TRAINS_REJECTED)
    elif (weights := part.shift_weights) is not None:
        inputs["shift_labels"] = GuardedLabels.of(inputs["shift_labels"], IGNORES_WEIGHTS)
        inputs[WEIGHTS_KEYWORD] = Weights(weights)
    return inputs


def _refuse_rescaled_positions(config: Any, batch: BatchTensors) -> None:
    limit = rescaled_beyond(config)
    if limit and batch.max_seqlen > limit and batch.cu_seqlens.diff().max() > limit:
        raise UsageError(
            f"Beyond {limit:,} tokens this model's RoPE would take another scale on each rank. "
            f"Build with --max-doc-len {limit}, or use a fixed scale, as yarn."
        )


def _unattended() -> UsageError:
    return UsageError(
        "This model does not pass keywords on to its attention, which so cannot see the other "
        "ranks' tokens. Train it on whole batches, without context parallelism."
    )
