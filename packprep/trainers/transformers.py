"""transformers' `Trainer`."""

from collections.abc import Sequence
from typing import Any

from packprep.adapters.supervised import refuse_preferences
from packprep.loader.batch import PackedBatch, collate


def collate_for_transformers(rows: Sequence[PackedBatch], config: Any = None) -> dict[str, Any]:
    """A `data_collator` that joins `rows`. Some models need their `config` for the positions."""
    batch = collate(rows)
    refuse_preferences("Trainer", batch.pairs, batch.desirable is not None)
    return batch.for_transformers(config)
