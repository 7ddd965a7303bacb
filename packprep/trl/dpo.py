"""Direct preference optimisation."""

from typing import Any

import trl

from packprep.loader.source import RowLayout
from packprep.trl.base import PackedTrainer, require_pairs
from packprep.trl.replay import chosen_first, completions
from packprep.trl.step import Scores, Step

# Known to be sums over pairs. The others sort the pairs, or are newer than this list.
_SUMS = {
    *("apo_down", "apo_zero", "bco_pair", "discopop", "exo_pair", "hinge", "ipo", "nca_pair"),
    *("robust", "sft", "sigmoid", "sigmoid_norm", "sppo_hard", "udpo"),
}


class DPOTrainer(PackedTrainer, trl.DPOTrainer):
    """`trl.DPOTrainer`, with packprep datasets of pairs."""

    _has_reference = True

    def _check_layout(self, layout: RowLayout) -> None:
        require_pairs(self, layout)
        super()._check_layout(layout)

    def _couples_records(self) -> bool:
        # Under WPO, the mean "sft" loss is multiplied by the pairs' mean weight.
        return not set(self.loss_types) <= _SUMS - ({"sft"} if self.use_weighting else set())

    def _padded(self, step: Step) -> tuple[Scores, dict[str, Any]]:
        tables = {name: chosen_first(table) for name, table in step.tables().items()}
        return tables, completions(chosen_first(step.mask).char())
