"""What every trainer does before its first step."""

from collections.abc import Iterable
from typing import Any

from packprep.adapters.prepared.model import find_models, prepare
from packprep.adapters.transformers_attention import PREPARATION
from packprep.check.fit import compare_tokenizers
from packprep.errors import UsageError
from packprep.loader.dataset import PackedDataset


def fit_model(model: Any, tokenizer: Any, datasets: Iterable[PackedDataset]) -> None:
    """Prepares the model, keeping any backend that it has. Refuses another tokenizer's ids."""
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A processor holds one.
    for dataset in datasets:
        if problems := compare_tokenizers(model, dataset._source, tokenizer)[0]:
            raise UsageError(f"The model cannot train on this: {problems[0]}")
    earlier = getattr(find_models(model)[1], PREPARATION, None)
    # The trainer's tokenizer has been compared, and it need not be the one in the model's folder.
    prepare(model, earlier.backend if earlier else "auto", check_tokenizer=False)
