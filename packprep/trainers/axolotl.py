"""A plugin for Axolotl. In its YAML file:

plugins: [packprep.trainers.axolotl.PackprepPlugin]
datasets: [{path: out, type: packprep}]
"""

import inspect
import math
from typing import Any

from axolotl.common.datasets import TrainDatasetMeta
from axolotl.integrations.base import BasePlugin

from packprep.adapters.prepared.model import find_models
from packprep.errors import UsageError
from packprep.trainers.plugin import JoinedRows, attach
from packprep.trainers.refusals import CUTS_ROWS, NEFTUNE, PACKED, refuse_settings

_TYPE = "packprep"
_SUPERVISED = "The plugin is for supervised training; see packprep.trl."
_REFUSED = {
    **dict.fromkeys(("sample_packing", "batch_flattening", "group_by_length"), PACKED),
    **dict.fromkeys(("pretraining_dataset", "streaming"), "List the data under `datasets`."),
    **dict.fromkeys(("rl", "reward_model", "process_reward_model", "orpo_alpha"), _SUPERVISED),
    "val_set_size": "Build with --validation, and list that folder under `test_datasets`.",
    "train_on_inputs": "Build with --train-on all.",
    "neftune_noise_alpha": NEFTUNE,
    "fix_untrained_tokens": "It reads only datasets of its own.",
}


class PackprepPlugin(BasePlugin):
    """Batch sizes count rows. Without a dataset of its type, it does nothing."""

    def load_datasets(self, cfg: Any, preprocess: bool = False) -> Any:
        listed = [*(cfg.datasets or ()), *(cfg.test_datasets or ())]
        if not any(entry["type"] == _TYPE for entry in listed):
            return None
        if not all(entry["type"] == _TYPE for entry in listed):
            raise UsageError(f"Some datasets have `type: {_TYPE}` and some do not. Pack them all.")
        refused = [(name, why) for name, why in _REFUSED.items() if cfg.get(name)]
        if (cfg.context_parallel_size or 1) > 1:
            refused.append(("context_parallel_size", CUTS_ROWS))
        for name in ("shards", "shards_idx", "preprocess_shards"):
            if any(entry.get(name) for entry in listed):
                refused.append((name, "A packed dataset is read whole."))
        refuse_settings("Axolotl", refused)
        train, test = (
            JoinedRows("Axolotl", [entry["path"] for entry in entries]) if entries else None
            for entries in (cfg.datasets, cfg.test_datasets)
        )
        steps = math.ceil(len(train or ()) * cfg.num_epochs / cfg.batch_size)
        return TrainDatasetMeta(train, test, min(steps, cfg.max_steps or steps))

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        if not isinstance(trainer.train_dataset, JoinedRows):
            return
        attach(trainer, trainer.processing_class)
        trainer.train_data_collator = trainer.eval_data_collator = trainer.data_collator
        # Axolotl averages the batches' means, so a token's weight would depend on its row. These
        # are transformers' own defaults, which give the mean over the step's targets.
        model = find_models(trainer.model)[0]
        takes_count = inspect.getfullargspec(inspect.unwrap(model.forward)).varkw is not None
        trainer.model_accepts_loss_kwargs = getattr(model, "accepts_loss_kwargs", takes_count)
        trainer.args.average_tokens_across_devices = True
