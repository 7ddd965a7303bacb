"""Packed datasets for transformers' `Trainer`, and for the trainers that are built on it.

A plain Trainer needs only `collate_for_transformers`, and orders the stored rows itself.

Importing this module corrects the evaluation loss and the resuming of every Trainer.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from packprep.errors import UsageError
from packprep.formats.columns import IMAGES, SHARED_PREFIXES, WEIGHTS
from packprep.formats.contents import PREFERENCES, Contents, refuse_contents
from packprep.loader.batch import PackedBatch, collate
from packprep.loader.dataset import PackedDataset
from packprep.models.check import compare_tokenizers
from packprep.models.prepare import prepare, prepared_backend
from packprep.tensors import batch_contents
from packprep.trainers.evaluation import correct_evaluation_loss
from packprep.trainers.resuming import check_resuming_in_every_trainer

# A program names the collator before it makes its Trainer, so these come in time.
check_resuming_in_every_trainer()
correct_evaluation_loss()

# A prepared model deals with these, so no loss needs to know of them.
MODEL_FEATURES = (IMAGES, SHARED_PREFIXES)


def collate_for_transformers(rows: Sequence[PackedBatch], config: Any = None) -> dict[str, Any]:
    """A `data_collator` that joins `rows` for a prepared model, whose `config` may be given.

    Pairs and KTO data are refused, and kept columns are not passed on.
    """
    batch = collate(rows)
    refuse_contents("Trainer", batch_contents(batch), but=(*MODEL_FEATURES, WEIGHTS))
    return batch.for_transformers(config)


def require_pairs(trainer: str, contents: Contents) -> None:
    """Refuses a dataset that a loss over pairs would learn wrongly."""
    if not contents.pairs:
        raise UsageError(
            f"{trainer} needs pairs, and this dataset holds none. Build it from "
            "records with `chosen` and `rejected`."
        )
    refuse_contents(trainer, contents, but=(PREFERENCES, *MODEL_FEATURES))


def prepare_for_trainer(
    model: Any, tokenizer: Any = None, datasets: Iterable[PackedDataset] = ()
) -> None:
    """Prepares the model, keeping any backend that it has. Refuses another tokenizer's ids."""
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # It may be a processor, which has one.
    for dataset in datasets:
        problems, _ = compare_tokenizers(model, dataset._source, tokenizer)
        if problems:
            raise UsageError(f"The model cannot train on this: {problems[0]}")
    # The trainer's tokenizer has been compared, and it need not be the one in the model's folder.
    prepare(model, prepared_backend(model) or "auto", check_tokenizer=False)
