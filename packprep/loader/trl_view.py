"""A `datasets.Dataset` that reads rows from the shards when they are asked for."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from packprep.errors import UsageError
from packprep.loader.source import RowSource


def hf_view(dataset: Any, source: RowSource) -> Any:
    try:
        import datasets
    except ModuleNotFoundError as error:
        raise ImportError("to_hf_dataset() needs datasets. Run: pip install datasets") from error
    if source.layout.pairs:
        raise UsageError(
            "SFTTrainer would learn these pairs' rejected answers, and DPOTrainer takes no packed "
            "input. Train on them with PackedLoader and segment_logprobs."
        )
    if source.layout.labelled:
        raise UsageError(
            "SFTTrainer would learn these records' undesirable answers too. "
            "Train on them with PackedLoader, segment_logprobs and batch.desirable."
        )
    # The table holds only row numbers, under the names that trainers keep. Were it the shards
    # themselves, dropping "unused" columns would silently take the boundaries and the mask.
    numbers = pa.array(np.arange(len(source)))
    table = pa.table(dict.fromkeys(("input_ids", "labels", "seq_lengths"), numbers))
    view = datasets.Dataset(table, fingerprint=source.fingerprint)
    return view.with_transform(partial(_read, dataset))


def _read(dataset: Any, columns: dict[str, list[int]]) -> dict[str, list[list[int]]]:
    rows = [dataset[number] for number in next(iter(columns.values()))]
    return {
        "input_ids": [row.input_ids.tolist() for row in rows],
        "labels": [row.labels.tolist() for row in rows],
        "seq_lengths": [row.cu_seqlens.diff().tolist() for row in rows],
    }
