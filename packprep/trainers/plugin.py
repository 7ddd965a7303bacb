"""What the plugins share. Their trainers are built on transformers', and order rows themselves."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch.utils.data import ConcatDataset

from packprep.adapters.prepared.model import find_models
from packprep.adapters.supervised import require_supervised
from packprep.formats.columns import SHARED_PREFIXES, WEIGHTS
from packprep.loader.batch import PackedBatch
from packprep.loader.dataset import PackedArrowDataset
from packprep.trainers.fit import fit_model
from packprep.trainers.resuming import check_resuming
from packprep.trainers.transformers import collate_for_transformers


class JoinedRows(ConcatDataset[PackedBatch]):
    """The rows of some datasets, one after another."""

    datasets: list[Any]
    column_names = None  # Axolotl asks every dataset.

    def __init__(self, trainer: str, paths: Sequence[str]) -> None:
        super().__init__([PackedArrowDataset(path, shared_prefixes=True) for path in paths])
        layouts = [dataset._source.layout for dataset in self.datasets]
        self.features = {name for layout in layouts for name in layout.features}
        for layout in layouts:
            require_supervised(trainer, layout, but=(SHARED_PREFIXES, WEIGHTS))


def attach(trainer: Any, tokenizer: Any) -> None:
    """Prepares the trainer's model, gives it that model's collator, and checks its resuming."""
    parts = (trainer.train_dataset, trainer.eval_dataset)
    fit_model(trainer.model, tokenizer, [own for part in parts if part for own in part.datasets])
    config = find_models(trainer.model)[0].config
    trainer.data_collator = partial(collate_for_transformers, config=config)
    check_resuming(trainer)
