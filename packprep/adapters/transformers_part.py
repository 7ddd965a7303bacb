"""A part's way through a transformers model, from its arguments to the attention backend."""

from typing import Any

from torch import Tensor

from packprep.adapters.transformers_guards import WEIGHTS_KEYWORD, Tripwire, Weights, guarded
from packprep.adapters.transformers_inputs import model_positions, rescaled_beyond
from packprep.errors import UsageError
from packprep.tensors import BatchTensors, PartTensors

KEYWORD = "packprep_part"
# Layers that carry state along the sequence, which would start afresh on each rank.
_RECURRENT = ("linear_attention", "mamba", "conv", "recurrent", "hybrid")


class PartInModel:
    """A keyword that brings a part to each attention layer, and then divides the summed loss.

    Another backend ignores it and attends within the rank alone, which gives a plausible loss.
    The division is the one later moment at which that can be noticed.
    """

    def __init__(self, part: PartTensors, group: Any) -> None:
        self.part, self.group, self.attended = part, group, False
        # A tensor, or torch.compile would compile again for each count.
        self.count = part.shift_labels.new_full((), max(part.num_targets, 1))

    def note_attention(self, config: Any) -> None:
        if not self.attended:
            _refuse_recurrent_layers(config)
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


class _LossRequest(Tripwire):
    """Stands for `labels`, which only asks for a loss where the model takes `shift_labels`.

    A model with a loss of its own would shift a part's labels again, and learn the wrong tokens.
    """

    def error(self) -> UsageError:
        return UsageError(
            "This model's loss ignores shift_labels, so it would be wrong on a part. Set "
            "labels=None, and take the cross entropy of the logits with part.shift_labels, without "
            "shifting."
        )


def part_inputs(part: PartTensors, config: Any, group: Any) -> dict[str, Any]:
    if config is not None and config.get_text_config()._attn_implementation != "packprep":
        raise _unattended()
    in_model = PartInModel(part, group)
    inputs: dict[str, Any] = {
        "input_ids": part.input_ids[None],
        "position_ids": model_positions(part.position_ids[None], config),
        "labels": _LossRequest(),
        "shift_labels": part.shift_labels[None],
        "num_items_in_batch": in_model,
        KEYWORD: in_model,
        "use_cache": False,
    }
    if (weights := part.shift_weights) is not None:
        inputs["shift_labels"] = guarded(inputs["shift_labels"])
        inputs[WEIGHTS_KEYWORD] = Weights(weights)
    return inputs


def _refuse_recurrent_layers(config: Any) -> None:
    for attribute in ("layer_types", "layers_block_type"):
        for kind in getattr(config, attribute, None) or ():
            if any(word in kind for word in _RECURRENT):
                raise UsageError(
                    f"This model's {kind} layers would not see the tokens on other ranks. "
                    "Train it on whole batches, without context parallelism."
                )


def _refuse_rescaled_positions(config: Any, batch: BatchTensors) -> None:
    limit = rescaled_beyond(config)
    if limit and batch.max_seqlen > limit and batch.cu_seqlens.diff().max() > limit:
        raise UsageError(
            f"Beyond {limit:,} tokens this model's RoPE would take another scale on each rank. "
            f"Build with --max-doc-len {limit}, or use a fixed scale, as yarn."
        )


def _unattended() -> UsageError:
    return UsageError(
        "This model's attention does not see the other ranks' tokens, so its loss would be wrong. "
        'Call packprep.prepare(model), or load it with attn_implementation="packprep". If you '
        "have, the model does not pass keywords on to its attention and cannot take parts."
    )
