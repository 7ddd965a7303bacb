"""Supervised fine-tuning, and pretraining."""

from dataclasses import replace
from typing import Any

import trl

from packprep.adapters.supervised import refuse_preferences
from packprep.errors import UsageError
from packprep.formats.columns import IGNORE, WEIGHTS
from packprep.loader.batch import PackedBatch
from packprep.loader.source import RowLayout
from packprep.trl.base import PackedTrainer
from packprep.trl.step import Outline, Scores, Step


class SFTTrainer(PackedTrainer, trl.SFTTrainer):
    """`trl.SFTTrainer`, with packprep datasets. It honours their loss weights."""

    def _reject_skip_prepare_without_labels(self, *args: Any) -> None:
        """Packed rows always have labels."""

    def _check_layout(self, layout: RowLayout) -> None:
        refuse_preferences("SFTTrainer", layout.pairs, layout.labelled)
        if WEIGHTS in layout.features and self.args.loss_type != "nll":
            raise UsageError(
                f"loss_type={self.args.loss_type!r} has no place for this dataset's loss weights. "
                'Use "nll", or build the dataset without them.'
            )

    def _outline(self, batch: PackedBatch) -> Outline:
        # The loss does not ask whose target is whose, so a batch can be one row of the table.
        outline = super()._outline(batch)
        return replace(outline, lengths=outline.lengths.sum(0, keepdim=True))

    def _score(self, model: Any, batch: PackedBatch) -> Scores:
        scores = super()._score(model, batch)
        if batch.loss_weights is not None:
            scores["log_probs"] = scores["log_probs"] * batch.loss_weights[batch.labels != IGNORE]
        return scores

    def _padded(self, step: Step) -> tuple[Scores, dict[str, Any]]:
        return step.tables() | {"label_mask": step.mask}, {}
