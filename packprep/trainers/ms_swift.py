"""A plugin for ms-swift. Importing it makes `swift sft`, `swift pt` and DPO pack their data.

    echo "import packprep.trainers.ms_swift" > plugin.py
    swift sft --external_plugins plugin.py ...

ms-swift has no hook for a trainer or for encoded data, so this replaces two of its methods.
"""

from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from swift.pipelines.train.sft import SwiftSft

from packprep.adapters.guards import find_batch_info, unguard
from packprep.errors import UsageError
from packprep.formats.columns import IGNORE
from packprep.formats.manifest import MANIFEST, WORK
from packprep.models.targets import TARGETS_KEYWORD
from packprep.trainers.built import BuiltData, open_built, pad_pairs
from packprep.trainers.collated import with_labels
from packprep.trainers.plugins import PairsPlugin, Plugin, SupervisedPlugin
from packprep.trainers.serving import make_servable
from packprep.trainers.settings import LengthLimit, refuse_settings
from packprep.weights.loss import WEIGHTS_KEYWORD

# The pipelines that the plugin serves, and the values of `loss_scale` that each has by default.
_DEFAULT_LOSS_SCALES = {
    "SwiftSft": ["default"],
    "SwiftPretrain": ["default", "all"],
    "SwiftRLHF": ["default", "last_round"],
}
_original_prepare_dataset = SwiftSft._prepare_dataset
_original_train = SwiftSft.train


def _prepare_dataset(pipeline: Any) -> list[Any]:
    args = pipeline.args
    pipeline_name = type(pipeline).__name__
    if pipeline_name not in _DEFAULT_LOSS_SCALES or args.task_type != "causal_lm":
        raise UsageError(
            "packprep's plugin is for language models under `swift sft`, `swift pt` and DPO. For "
            "KTO and rewards, use packprep.trl."
        )
    are_built = set(map(_is_built, [*args.dataset, *args.val_dataset]))
    if len(are_built) > 1:
        raise UsageError("packprep has built some of these datasets and not others. Build all.")

    def chosen_value(name: str) -> Any:
        if name == "loss_scale" and args.loss_scale in _DEFAULT_LOSS_SCALES[pipeline_name]:
            return None
        return getattr(args, name, None) or None  # A setting is off if it is false or empty.

    refuse_settings("ms_swift", chosen_value, built=any(are_built))
    if not any(are_built):
        return _original_prepare_dataset(pipeline)
    open_paths = partial(
        open_built,
        limit=LengthLimit("max_length", args.max_length),
        batch_unit=args.model_kwargs.get("batch_unit"),
        pairs=hasattr(args, "rlhf_type"),
    )
    return [open_paths(args.dataset), open_paths(args.val_dataset, evaluation=True)]


def _is_built(path: str) -> bool:
    """ms-swift reads a URL only if it is a file's, and a built dataset is a folder."""
    if "://" in path:
        return not Path(path).suffix
    return (Path(path) / MANIFEST).is_file() or (Path(path) / WORK).is_dir()


def _train(pipeline: Any, trainer: Any) -> Any:
    mixin = _PackedPairs if hasattr(pipeline.args, "rlhf_type") else _PackedSupervised
    mixin.attach(trainer, takes_images=trainer.model_meta.is_multimodal)
    return _original_train(pipeline, trainer)


class _SwiftPlugin(Plugin):
    """What both of ms-swift's trainers need."""

    template: Any

    def _set_up(self, takes_images: bool) -> None:
        super()._set_up(takes_images)
        embed_images = self.template.pre_forward_hook

        def embed_unless_packed(model: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
            """The template's hook would drop the boundaries. A prepared model embeds images too."""
            return None if find_batch_info(args, kwargs) else embed_images(model, args, kwargs)

        self.template.pre_forward_hook = embed_unless_packed
        if isinstance(self.train_dataset, BuiltData):
            # ms-swift saves these two, rather than the trainer's tokenizer and the model's config.
            model = SimpleNamespace(generation_config=self.model.origin_generation_config)
            make_servable(self.train_dataset.whole, self.template.processor, model)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """ms-swift saves no tokenizer with an adapter, and copies some of the model's own files."""
        trainer: Any = super()
        trainer._save(output_dir, state_dict)
        if isinstance(self.train_dataset, BuiltData):
            self.template.processor.save_pretrained(output_dir or self.args.output_dir)


class _PackedSupervised(_SwiftPlugin, SupervisedPlugin):
    target_metrics = ("is_top1",)
    custom_metrics: Any

    @property
    def _balances_experts(self) -> bool:
        return self.model.model_info.is_moe_model and self.args.router_aux_loss_coef > 0

    def _needs_logits(self) -> bool:
        return super()._needs_logits() or self.args.enable_dft_loss

    def prepare_logits_to_keep(self, inputs: dict[str, Any]) -> None:
        """This is ms-swift's way to leave out logits, which would not follow loss weights."""
        if TARGETS_KEYWORD not in inputs and WEIGHTS_KEYWORD not in inputs:
            trainer: Any = super()
            trainer.prepare_logits_to_keep(inputs)

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Logs the accuracy that ms-swift would have taken from the logits."""
        is_dft = self.args.enable_dft_loss and not (self.label_smoother or self.compute_loss_func)
        if is_dft and WEIGHTS_KEYWORD in inputs:  # That loss takes its weights unshifted.
            inputs["loss_scale"] = inputs.pop(WEIGHTS_KEYWORD).values.roll(1)[None]
            inputs["labels"] = unguard(inputs["labels"])
        trainer: Any = super()
        result = trainer.compute_loss(model, inputs, *args, **kwargs)
        request = inputs.get(TARGETS_KEYWORD)
        if request and request.scores is not None:
            metrics = self.custom_metrics["train" if self.model.training else "eval"]
            metrics["token_acc"].update(request.metrics["is_top1"].tolist())
        return result


class _PackedPairs(_SwiftPlugin, PairsPlugin):
    """ms-swift's DPO loss takes two numbers from each token's logits, so it is given just those."""

    def _set_up(self, takes_images: bool) -> None:
        super()._set_up(takes_images)
        self.args.use_logits_to_keep = False
        if isinstance(self.train_dataset, BuiltData):
            self.data_collator = _pad_pairs_with_labels

    def concatenated_forward(self, model: Any, batch: dict[str, Any], **options: Any) -> Any:
        scores = self.score_padded(model, batch, ("mean_logits",))
        both = torch.stack([scores.logprobs, scores.metrics["mean_logits"]], -1)
        output = SimpleNamespace(logits=both.roll(-1, 1), aux_loss=scores.aux_loss)
        trainer: Any = super()
        return trainer.concatenated_forward(lambda **inputs: output, batch, **options)

    def get_per_token_logps(self, logits: Any, labels: Any, **options: Any) -> tuple[Any, Any, Any]:
        return logits[..., 0], logits[..., 1], labels != IGNORE


def _pad_pairs_with_labels(pairs: list[Any]) -> dict[str, Any]:
    return with_labels(pad_pairs(pairs))


SwiftSft._prepare_dataset = _prepare_dataset
SwiftSft.train = _train
