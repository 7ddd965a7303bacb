"""A language model's loss. It takes a batch's weights, and is refused where it would be wrong."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from packprep.adapters.prepared.heads import has_head
from packprep.adapters.transformers_guards import (
    TRAINS_REJECTED,
    WEIGHTS_KEYWORD,
    GuardedLabels,
    Refusal,
    find_batch_info,
    unguarded,
)
from packprep.formats.columns import IGNORE

_SHOWN_BY_CHANCE = 8
_LEARNS_TO_COPY = (
    "This batch's labels are for next-token prediction, from which a masked language model would "
    "learn to copy its input. Mask the input_ids, and give labels of your own."
)


def refuse_wrong_losses(model: Any) -> None:
    """Where its loss would be wrong, the model gives its logits, and a loss that raises if used."""
    model.register_forward_pre_hook(_withhold_labels, with_kwargs=True)
    model.register_forward_hook(_put_refusal_for_loss, with_kwargs=True)


def _withhold_labels(model: Any, args: tuple, kwargs: dict[str, Any]) -> tuple | None:
    info = find_batch_info([*args, *kwargs.values()])
    # Plain labels are the caller's own, who has then chosen that loss.
    from_batch = isinstance(kwargs.get("labels"), (GuardedLabels, Refusal))
    if info is not None and info.preferences and from_batch:
        return args, kwargs | {"labels": None}
    return None


def _put_refusal_for_loss(model: Any, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
    info = find_batch_info([*args, *kwargs.values()])
    if info is None or not hasattr(output, "loss"):
        return
    if kwargs.get("labels") is None:
        if info.preferences:
            output.loss = Refusal(TRAINS_REJECTED)
    elif has_head(model, "ForMaskedLM") and kwargs.get("input_ids") is not None:
        _refuse_copying(output, unguarded(kwargs["input_ids"]), unguarded(kwargs["labels"]))


def _refuse_copying(output: Any, ids: Tensor, labels: Tensor) -> None:
    """A masked language model must not be shown the answers to all of its targets."""
    targets = (labels != IGNORE).sum()
    # Masking leaves a tenth of its targets as they were, so a few may all be shown by chance.
    copies = (targets > _SHOWN_BY_CHANCE) & ((ids == labels).sum() == targets)
    if torch.compiler.is_compiling():  # A compiled graph cannot branch on values.
        torch._assert_async(~copies, _LEARNS_TO_COPY)
    elif copies:
        output.loss = Refusal(_LEARNS_TO_COPY)


def honour_weights(model: Any) -> None:
    """Any other loss than the usual one stays, and then fails on a batch with weights."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    if model.can_generate() and model.loss_function is ForCausalLMLoss:
        model.loss_function = causal_loss


def causal_loss(logits: Tensor, labels: Any, *args: Any, **kwargs: Any) -> Tensor:
    from transformers.loss.loss_utils import ForCausalLMLoss

    if (weights := kwargs.get(WEIGHTS_KEYWORD)) is None:
        return ForCausalLMLoss(logits, labels, *args, **kwargs)
    if (following := unguarded(kwargs.get("shift_labels"))) is None:
        following = functional.pad(unguarded(labels)[..., 1:], (0, 1), value=IGNORE)
    following = following.flatten().to(logits.device)
    losses = functional.cross_entropy(logits.flatten(0, -2).float(), following, reduction="none")
    count = kwargs.get("num_items_in_batch")
    if count is None:
        count = (following != IGNORE).sum()
    total = (losses * weights.shifted.to(losses.device)).sum()
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)
