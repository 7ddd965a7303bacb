"""A language model's loss, with a batch's weights."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from packprep.adapters.transformers_guards import WEIGHTS_KEYWORD, unguarded
from packprep.formats.columns import IGNORE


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
