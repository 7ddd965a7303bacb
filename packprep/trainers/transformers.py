"""transformers' `Trainer`."""

from collections.abc import Sequence
from typing import Any

from packprep.adapters.supervised import refuse_preferences
from packprep.adapters.transformers_evaluation import correct_evaluation_loss
from packprep.loader.batch import PackedBatch, collate
from packprep.trainers.resuming import check_resuming_in_every_trainer

# A program names the collator before it makes its Trainer, so these come in time.
check_resuming_in_every_trainer()
correct_evaluation_loss()


def collate_for_transformers(rows: Sequence[PackedBatch], config: Any = None) -> dict[str, Any]:
    """A `data_collator` that joins `rows` for a prepared model, whose `config` may be given."""
    batch = collate(rows)
    refuse_preferences("Trainer", batch.pairs, batch.desirable is not None)
    return batch.for_transformers(config)
