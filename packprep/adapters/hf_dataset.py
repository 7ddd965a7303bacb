"""A `datasets.Dataset` that reads rows from the shards when they are asked for."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from packprep.adapters.transformers_inputs import refuse_accelerate_context_parallelism


def hf_view(dataset: Any, fingerprint: str) -> Any:
    try:
        import datasets
    except ModuleNotFoundError as error:
        raise ImportError("to_hf_dataset() needs datasets. Run: pip install datasets") from error
    from packprep.adapters.hf_view import COLUMNS, PackedView

    table = pa.table(dict.fromkeys(COLUMNS, pa.array(np.arange(len(dataset)))))
    numbers = datasets.Dataset(table, fingerprint=fingerprint)
    return PackedView(numbers.with_transform(partial(_read, dataset)))


def _read(dataset: Any, columns: dict[str, list[int]]) -> dict[str, list[list[int]]]:
    refuse_accelerate_context_parallelism()
    rows = [dataset[number] for number in next(iter(columns.values()))]
    return {
        "input_ids": [row.input_ids.tolist() for row in rows],
        "labels": [row.labels.tolist() for row in rows],
        "seq_lengths": [row.cu_seqlens.diff().tolist() for row in rows],
    }
