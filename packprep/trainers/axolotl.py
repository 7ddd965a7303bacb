"""A plugin for Axolotl, which packs the datasets that its YAML file lists. In that file:

plugins: [packprep.trainers.axolotl.PackprepPlugin]
datasets: [{path: out, type: packprep}]      # only for a dataset that packprep has built
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, Literal

import datasets
from axolotl.common.datasets import TrainDatasetMeta
from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from packprep.errors import UsageError
from packprep.formats.columns import IGNORE
from packprep.models.prepare import find_models
from packprep.trainers.built import BuiltData, JoinedRows, open_built, pad_pairs
from packprep.trainers.plugins import PairsPlugin, SupervisedPlugin
from packprep.trainers.serving import make_servable
from packprep.trainers.settings import LengthLimit, refuse_settings

_TYPE = "packprep"


class PackprepSettings(BaseModel):
    """What the plugin adds to the YAML file."""

    batch_unit: Literal["samples", "rows"] | None = None


class PackprepPlugin(BasePlugin):
    """Axolotl calls these methods, in this order."""

    # Built pairs wait here, since the DPO trainer's constructor takes only a datasets.Dataset.
    _pairs: tuple[Any, Any] | None = None

    def get_input_args(self) -> str:
        return f"{__name__}.{PackprepSettings.__name__}"

    def load_datasets(self, cfg: Any, preprocess: bool = False) -> Any:
        """Opens built datasets. Given None, Axolotl loads its own."""
        entries = [*(cfg.datasets or ()), *(cfg.test_datasets or ())]
        are_built = {entry.get("type") == _TYPE for entry in entries}
        if len(are_built) > 1:
            raise UsageError(f"Some datasets have `type: {_TYPE}` and some do not. Build them all.")

        def chosen_value(name: str) -> Any:
            """A setting lies at the top of the file or in an entry, and is off if false."""
            values = [settings.get(name) for settings in (cfg, *entries)]
            value = next(filter(None, values), None)
            return getattr(value, "value", value)  # Some are members of an Enum.

        refuse_settings("axolotl", chosen_value, built=any(are_built))
        if not any(are_built):
            return None

        def open_entries(entries: Any, limit: str, evaluation: bool) -> Any:
            paths = [entry["path"] for entry in entries or ()]
            length = LengthLimit(limit, cfg[limit])
            return open_built(paths, length, cfg.batch_unit, bool(cfg.rl), evaluation)

        test_limit = "eval_sequence_len" if cfg.eval_sequence_len else "sequence_len"
        train = open_entries(cfg.datasets, "sequence_len", evaluation=False)
        test = open_entries(cfg.test_datasets, test_limit, evaluation=True)
        steps = math.ceil(len(train or ()) * cfg.num_epochs / cfg.batch_size)
        if cfg.rl:
            self._pairs = train, test
            pair = {"prompt": ["a"], "chosen": ["b"], "rejected": ["c"]}
            train = datasets.Dataset.from_dict(pair)
            test = train if test else None
        return TrainDatasetMeta(train, test, min(steps, cfg.max_steps or steps))

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        """Makes the trainer pack."""
        strategy = getattr(trainer.data_collator, "processing_strategy", None)
        if self._pairs:
            trainer.train_dataset, trainer.eval_dataset = self._pairs
        built = trainer.train_dataset if isinstance(trainer.train_dataset, BuiltData) else None
        has_built_images = built and built.whole._source.layout.processor
        mixin = _PackedPairs if cfg.rl else SupervisedPlugin
        mixin.attach(trainer, takes_images=bool(cfg.processor_type or has_built_images))
        if built:
            make_servable(built.whole, trainer.processing_class, trainer.model)
        if built and strategy:  # Axolotl saves this processor beside the trainer's tokenizer.
            make_servable(built.whole, strategy.processor, trainer.model)
        if isinstance(built, JoinedRows):
            _average_over_step(trainer)


def _average_over_step(trainer: Any) -> None:
    """Axolotl may average the means of batches or ranks, so a token's weight would follow its row.

    These are the defaults of transformers, which give the mean over the step's targets.
    """
    model = find_models(trainer.model)[0]
    takes_keywords = inspect.getfullargspec(inspect.unwrap(model.forward)).varkw is not None
    trainer.model_accepts_loss_kwargs = getattr(model, "accepts_loss_kwargs", takes_keywords)
    trainer.args.average_tokens_across_devices = True


class _PackedPairs(PairsPlugin):
    """Takes the place of the chunked head that TRL's DPO loss calls under `use_liger_kernel`.

    That loss logs no `logits/chosen`, `logits/rejected` or `mean_token_accuracy`.
    """

    def _set_up(self, takes_images: bool) -> None:
        super()._set_up(takes_images)
        self.use_liger_kernel = True
        if isinstance(self.train_dataset, BuiltData):
            self.data_collator = pad_pairs

    def _forward_redirection(
        self, wrapped: Any, unwrapped: Any, function: Callable[..., Any], _: Any, *args: Any
    ) -> Any:
        """TRL's head goes around DDP and FSDP. This one calls the model through them."""
        return function(wrapped, *args)

    def _get_per_token_logps_and_entropies(
        self, model: Any, model_kwargs: dict[str, Any], input_ids: Any, completion_mask: Any
    ) -> tuple[Any, Any, Any]:
        labels = input_ids.where(completion_mask.bool(), IGNORE)
        scores = self.score_padded(model, model_kwargs | {"labels": labels}, ("entropy",))
        return scores.logprobs[:, 1:], scores.metrics["entropy"][:, 1:], scores
