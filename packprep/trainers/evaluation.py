"""Makes the evaluation loss of transformers' `Trainer` the mean over all targets.

Trainer averages the batches' means. Packed batches differ in their numbers of targets, so that
figure would follow the batch size. A collator has no hook for this, so the method is wrapped. On
batches that packprep did not make, the wrapper changes nothing.
"""

from functools import cache, wraps
from typing import Any
from unittest import mock

import torch

from packprep.adapters.guards import BatchInfo, find_batch_info
from packprep.formats.columns import IGNORE


@cache
def correct_evaluation_loss() -> None:
    """Wraps `Trainer.evaluation_loop`, once. This imports Trainer, which takes seconds."""
    from transformers import Trainer

    evaluation_loop = Trainer.evaluation_loop

    @wraps(evaluation_loop)
    def counting_loop(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        totals = _EvaluationTotals(trainer)
        with mock.patch.object(trainer, "prediction_step", totals.prediction_step):
            output = evaluation_loop(trainer, *args, **kwargs)
        if totals.saw_packed_batch:
            prefix = kwargs.get("metric_key_prefix", "eval")
            output.metrics[f"{prefix}_loss"] = totals.mean_over_ranks()
        return output

    Trainer.evaluation_loop = counting_loop


class _EvaluationTotals:
    """Adds up one evaluation's losses and targets."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.original_step = trainer.prediction_step
        self.saw_packed_batch = False
        self.summed_loss = 0.0
        self.num_targets = 0

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        info = find_batch_info((), inputs) if isinstance(inputs, dict) else None
        if info is None or inputs.get("labels") is None:
            return self.original_step(model, inputs, *args, **kwargs)
        self.saw_packed_batch = True
        labels = inputs["labels"].clone()
        labels[:, self._end_of_new_rows(info) :] = IGNORE
        num_targets = int((labels != IGNORE).sum())
        # If this setting were on, the loss would be divided by the targets of all ranks.
        with mock.patch.object(self.trainer.args, "average_tokens_across_devices", False):
            output = self.original_step(model, inputs | {"labels": labels}, *args, **kwargs)
        if num_targets:
            self.summed_loss += output[0].item() * num_targets
            self.num_targets += num_targets
        return output

    def _end_of_new_rows(self, info: BatchInfo) -> int:
        """accelerate fills up the ranks' last batches with rows that were evaluated before."""
        accelerator = self.trainer.accelerator
        num_rows = len(info.segments_per_row)
        # `gather_for_metrics` leaves out the repeated rows, so its result counts the new ones.
        placeholders = torch.zeros(num_rows, device=accelerator.device)
        new_on_all_ranks = len(accelerator.gather_for_metrics(placeholders))
        new_here = max(new_on_all_ranks - accelerator.process_index * num_rows, 0)
        return int(info.cu_seqlens[sum(info.segments_per_row[:new_here])])

    def mean_over_ranks(self) -> float:
        accelerator = self.trainer.accelerator
        totals = torch.tensor([self.summed_loss, self.num_targets], device=accelerator.device)
        summed_loss, num_targets = accelerator.reduce(totals, "sum")
        return float(summed_loss / num_targets)
