"""transformers' `Trainer`."""

from collections.abc import Sequence
from typing import Any

from packprep.errors import UsageError
from packprep.loader.batch import PackedBatch, collate


def collate_for_transformers(rows: Sequence[PackedBatch], config: Any = None) -> dict[str, Any]:
    """A `data_collator` that joins `rows`. Some models need their `config` for the positions."""
    batch = collate(rows)
    if batch.pairs or batch.desirable is not None:
        raise UsageError(
            "Trainer would learn this dataset's rejected or undesirable answers too. Use a "
            "trainer from packprep.trl, or segment_logprobs in a loss of your own."
        )
    return batch.for_transformers(config)
