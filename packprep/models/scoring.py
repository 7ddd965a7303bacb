"""`loss` and `token_logprobs`, which run a prepared model with logits for the targets alone."""

from typing import Any, NamedTuple

from torch import Tensor

from packprep.adapters.transformers import batch_inputs, part_inputs
from packprep.errors import UsageError
from packprep.formats.columns import IGNORE
from packprep.models.prepare import find_models, run_hooks_under_peft
from packprep.models.targets import TARGETS_KEYWORD, TargetsOnly
from packprep.tensors import BatchTensors, PartTensors, shifted_labels


def loss(model: Any, batch: BatchTensors | PartTensors, *, group: Any = None) -> Tensor:
    """The value of `model(**batch.for_transformers(model.config)).loss`, in less time and memory.

    model: a prepared language model, with any wrappers such as DDP, FSDP or torch.compile.
        Every rank must call this, even one whose batch has no target.
    batch: a batch or a context-parallel part, on the model's device.
    group: for a part, as in its `for_transformers`.
    """
    return model(**_model_inputs(model, batch, group), **{TARGETS_KEYWORD: TargetsOnly()}).loss


def token_logprobs(model: Any, batch: BatchTensors | PartTensors, *, group: Any = None) -> Tensor:
    """[T]: each target's log-probability, in step with `labels`, and 0 where there is no target.

    `model`, `batch` and `group` are as in `loss`. A part's result is in step with `shift_labels`.
    Loss weights do not enter a log-probability.
    """
    logprobs = score_targets(model, batch, group=group).logprobs
    labels = batch.shift_labels if isinstance(batch, PartTensors) else batch.labels
    is_target = (labels != IGNORE).to(logprobs.device)
    return logprobs.new_zeros(len(labels)).masked_scatter(is_target, logprobs)


class TargetScores(NamedTuple):
    """A value for each target, in the batch's order. The metrics have no gradients."""

    logprobs: Tensor
    metrics: dict[str, Tensor]
    # This is the experts' balancing loss for the whole batch, if the model gave one.
    aux_loss: Tensor | None


def score_targets(
    model: Any,
    batch: BatchTensors | PartTensors,
    metrics: tuple[str, ...] = (),
    group: Any = None,
    **model_options: Any,
) -> TargetScores:
    """What a trainer needs of the targets. `metrics` are names from `logprobs.METRICS`."""
    next_labels = batch.shift_labels if isinstance(batch, PartTensors) else shifted_labels(batch)
    request = TargetsOnly(metrics, next_labels)
    inputs = _model_inputs(model, batch, group) | {"labels": None, TARGETS_KEYWORD: request}
    output = model(**inputs | model_options)
    logprobs = request.logprobs(output)
    return TargetScores(logprobs, request.metrics, getattr(output, "aux_loss", None))


def _model_inputs(model: Any, batch: BatchTensors | PartTensors, group: Any) -> dict[str, Any]:
    top, _ = find_models(model)
    run_hooks_under_peft(model)  # PEFT may have come after `prepare`.
    if not top.can_generate():
        raise UsageError(
            f"{type(top).__name__} does not predict next tokens. Load a causal language model, or "
            "call model(**batch.for_transformers(model.config))."
        )
    if isinstance(batch, PartTensors):
        return part_inputs(batch, top.config, group)
    if not isinstance(batch, BatchTensors):
        raise UsageError(
            f"The batch is a {type(batch).__name__}. Give it as the loader does, without "
            "for_transformers."
        )
    return batch_inputs(batch, top.config)
