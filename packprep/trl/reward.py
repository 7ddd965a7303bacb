"""Reward models."""

from dataclasses import replace
from typing import Any

import torch
import trl

from packprep.errors import UsageError
from packprep.loader.batch import PackedBatch
from packprep.loader.source import RowLayout
from packprep.tensors import PADDING_DOC
from packprep.trl.base import PackedTrainer, require_pairs
from packprep.trl.replay import chosen_first
from packprep.trl.step import Outline, Scores, Step

_MARGIN = "margin"


class RewardTrainer(PackedTrainer, trl.RewardTrainer):
    """`trl.RewardTrainer`, with packprep datasets of pairs. A kept column `margin` is used."""

    def _check_layout(self, layout: RowLayout) -> None:
        require_pairs(self, layout)
        super()._check_layout(layout)
        if any(column.name == _MARGIN and column.per == "token" for column in layout.kept):
            raise UsageError("This dataset has a margin for each token. Give one for each pair.")

    def _outline(self, batch: PackedBatch) -> Outline:
        outline, real = super()._outline(batch), batch.doc_ids != PADDING_DOC
        columns = {_MARGIN: batch.columns[_MARGIN][real]} if _MARGIN in batch.columns else {}
        return replace(outline, lengths=torch.ones_like(outline.lengths), columns=columns)

    def _score(self, model: Any, batch: PackedBatch) -> Scores:
        logits = model(**batch.for_transformers(self.model.config)).logits
        return {"logits": logits[batch.doc_ids != PADDING_DOC, 0]}

    def _padded(self, step: Step) -> tuple[Scores, dict[str, Any]]:
        margins = _MARGIN in step.outlines[0].columns
        inputs = {_MARGIN: step.column(_MARGIN)[::2].float()} if margins else {}
        return {"logits": chosen_first(step.tables()["logits"])}, inputs
