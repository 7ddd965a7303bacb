"""The mixins that `pack_steps`, and the plugins for Axolotl and ms-swift, add to a trainer.

    SupervisedPlugin   packs each step, and has the model make logits for its targets alone
    PairsPlugin        scores a padded batch of pairs as one packed pass, with its prompts shared

The trainer's sampler, loss and logging stay its own, so it has the run that it has without them.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from packprep.adapters.guards import find_batch_info
from packprep.formats.columns import IGNORE, SHARED_PREFIXES
from packprep.loader.sample_steps import Document
from packprep.models.prepare import find_models, sharing_limit
from packprep.models.scoring import TargetScores
from packprep.models.targets import TARGETS_KEYWORD, TargetsOnly
from packprep.tensors import token_segments
from packprep.trainers.built import BuiltData, DocumentsAsRows, JoinedDocuments, JoinedRows
from packprep.trainers.collated import ImageFinder, PaddedBatch, read_collated
from packprep.trainers.resuming import check_resuming
from packprep.trainers.steps import (
    DocumentCollator,
    PackedSteps,
    StepSamples,
    pack_passes,
    put_passes_last,
    read_built,
)
from packprep.trainers.transformers import collate_for_transformers, prepare_for_trainer


def pack_steps(trainer: Any) -> None:
    """Makes a `trainer` of transformers pack the padded batches that it collates for a step.

    It prepares the model. The trainer keeps its dataset, and a collator that pads. Its evaluation
    stays padded, and a `compute_loss_func` gets a pass's logits and labels as one row.
    """
    SupervisedPlugin.attach(trainer, takes_images=True)


class Plugin(PackedSteps):
    """What both mixins do. A trainer gets one from `attach`."""

    # The trainer sets these.
    processing_class: Any
    train_dataset: Any
    eval_dataset: Any
    data_collator: Any

    @classmethod
    def attach(cls, trainer: Any, takes_images: bool) -> None:
        """Puts the mixin before the trainer's class, and prepares its models."""
        if not isinstance(trainer, cls):  # A notebook may run the call again.
            trainer.__class__ = type(type(trainer).__name__, (cls, type(trainer)), {})
        trainer._set_up(takes_images)

    def _set_up(self, takes_images: bool) -> None:
        built = [d for d in (self.train_dataset, self.eval_dataset) if isinstance(d, BuiltData)]
        prepare_for_trainer(self.model, self.processing_class, [data.whole for data in built])
        model, _ = find_models(self.model)
        self._config = model.config
        self._images = ImageFinder.of_model(model, self.args.world_size) if takes_images else None
        self._shares_prefixes = sharing_limit(model) == math.inf and not self._keeps_batches_apart
        for data in built:
            documents = data.documents if isinstance(data, DocumentsAsRows) else data
            if isinstance(documents, JoinedDocuments) and not self._shares_prefixes:
                features = documents.layout.features - {SHARED_PREFIXES}
                documents.layout = replace(documents.layout, features=features)
        if isinstance(self.train_dataset, BuiltData):
            check_resuming(self)

    def _scale_noise(self, tokens: int, longest: int) -> None:
        """NEFTune divides by the root of a batch's width, which for a pass is all of its tokens."""
        if self.args.neftune_noise_alpha:
            multiple = getattr(self.data_collator, "pad_to_multiple_of", None) or 1
            width = math.ceil(longest / multiple) * multiple
            alpha = self.args.neftune_noise_alpha * math.sqrt(tokens / width)
            find_models(self.model)[0].get_input_embeddings().neftune_noise_alpha = alpha


class SupervisedPlugin(Plugin):
    """For a trainer whose loss is over next tokens. It evaluates its own data unpacked."""

    # The names from `logprobs.METRICS` that the trainer would take from the logits.
    target_metrics: tuple[str, ...] = ()
    # The trainer sets these.
    model_accepts_loss_kwargs: bool
    compute_loss_func: Any
    compute_metrics: Any
    label_smoother: Any
    _get_num_items_in_batch: Any

    def _set_up(self, takes_images: bool) -> None:
        super()._set_up(takes_images)
        if isinstance(self.train_dataset, BuiltData):
            self.data_collator = partial(_collate_built, self.train_dataset, self._config)

    @property
    def _balances_experts(self) -> bool:
        return bool(getattr(self._config.get_text_config(), "output_router_logits", False))

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[dict[str, Any]], Any]:
        """Trainer calls this once a step, on every rank."""
        batches = list(islice(epoch_iterator, num_batches))
        if not batches or isinstance(self.train_dataset, JoinedRows):
            return batches, self._get_num_items_in_batch(batches, device)
        if self._sums_over_step():
            passes = pack_passes(self._read_step(batches), len(batches), self._largest_over_ranks)
        else:
            passes = [pack_passes(self._read_step([batch]))[0] for batch in batches]
        inputs = [batch.to(device).for_transformers(self._config) for batch in passes]
        # Trainer counts the ids of every batch, even of an idle one.
        empty = [{"input_ids": torch.zeros(1, 0, dtype=torch.long)}] * len(batches)
        return put_passes_last(empty, inputs), self._get_num_items_in_batch(inputs, device)

    def _sums_over_step(self) -> bool:
        """If the trainer averages its batches' losses instead, each batch must remain one pass."""
        by_token = self.model_accepts_loss_kwargs and self.label_smoother is None
        return by_token and not self._keeps_batches_apart

    def _read_step(self, batches: list[Any]) -> StepSamples:
        if isinstance(self.train_dataset, JoinedDocuments):
            return read_built(self.train_dataset, batches)
        return read_collated(batches, self._images, self._shares_prefixes)

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Trainer calls this on each batch, in training and in evaluation."""
        info = find_batch_info((), inputs)
        if info:
            self._scale_noise(inputs["input_ids"].numel(), info.max_seqlen)
        if info and not self._needs_logits():
            inputs = inputs | {TARGETS_KEYWORD: TargetsOnly(self.target_metrics)}
        trainer: Any = super()
        return trainer._prepare_inputs(inputs)

    def _needs_logits(self) -> bool:
        for_metrics = self.compute_metrics and not self.model.training
        return bool(self.compute_loss_func or self.label_smoother or for_metrics)


def _collate_built(train_dataset: Any, config: Any, items: list[Any]) -> Any:
    """A trainer has one collator, for its documents in training and its rows in evaluation."""
    if isinstance(items[0], Document):
        return DocumentCollator(train_dataset)(items)
    return collate_for_transformers(items, config)


class PairsPlugin(Plugin):
    """For a DPO trainer. It averages its batches' losses, so each batch remains one pass."""

    ref_model: Any

    def _set_up(self, takes_images: bool) -> None:
        super()._set_up(takes_images)
        if self.ref_model is not None:
            prepare_for_trainer(self.ref_model)

    def score_padded(
        self, model: Any, batch: PaddedBatch, metrics: tuple[str, ...]
    ) -> TargetScores:
        """Each result is [rows, length], in step with the batch's labels, and 0 off its targets."""
        labels = batch["labels"]
        (packed,) = pack_passes(read_collated([batch], self._images, self._shares_prefixes))
        packed = packed.to(labels.device)
        self._scale_noise(len(packed.input_ids), packed.max_seqlen)
        scores = self._score_pass(model, packed, metrics)

        # The pass has the rows in another order, and nothing predicts a row's first token.
        target_rows = packed.doc_ids[token_segments(packed)][packed.labels != IGNORE]
        row_order = target_rows.argsort(stable=True)
        is_target = (labels != IGNORE) & (batch["attention_mask"].cumsum(1) > 1)

        def padded(values: Tensor) -> Tensor:
            return values.new_zeros(labels.shape).masked_scatter(is_target, values[row_order])

        by_name = {name: padded(values) for name, values in scores.metrics.items()}
        return TargetScores(padded(scores.logprobs), by_name, scores.aux_loss)
