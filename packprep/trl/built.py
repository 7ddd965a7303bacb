"""Lets the trainers take built datasets, whose batch sizes count samples or else stored rows.

samples   Trainer's sampler draws documents. Each batch of them is padded for TRL's loss, so the
          run is TRL's on the same records.
rows      `PackedLoader` gives the passes. A rank's whole step is one batch for TRL's loss, and
          is weighted so that the step's loss is the mean over all ranks.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any
from unittest import mock

import datasets
import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor
from torch.utils.data import Subset
from transformers import Trainer

from packprep.errors import UsageError
from packprep.formats.columns import DESIRABLE, IMAGES, LOSS_MASK, SHARED_PREFIXES
from packprep.loader.rows import RowLayout, RowSource
from packprep.tensors import PADDING_DOC, all_columns
from packprep.trainers.collated import MaskedSequence, PaddedBatch, masked_sequences
from packprep.trainers.resuming import check_resuming, data_seed
from packprep.trainers.serving import make_servable
from packprep.trainers.settings import (
    LengthLimit,
    bound_sequence_length,
    describe_refusal,
    refuse_settings,
)
from packprep.trainers.steps import counts_samples, read_built
from packprep.trainers.transformers import prepare_for_trainer
from packprep.trl.base import PackedTrainer, Step
from packprep.trl.loaders import (
    MixSampler,
    RowBatch,
    RowLoader,
    SampleBatch,
    built_dataset_of,
    collate_rows,
    collate_samples,
    list_datasets,
    view_samples,
)
from packprep.trl.padded import SEQUENCE_NUMBER, is_blank, whole_sequences
from packprep.trl.scores import Pass

MARGIN = "margin"
# What a loss may read of each sequence, by the column's name.
SequenceColumns = dict[str, np.ndarray]
_SEQUENCE_COLUMNS = (DESIRABLE.name, MARGIN)
_ALL_EXCLUDED = "Every document of the evaluation dataset is excluded."


@dataclass
class _RowTotals:
    """What the steps of rows add up to, since a training run or an evaluation began."""

    # These two are over all ranks. A loss is the mean of its terms, such as targets or pairs.
    terms: int = 0
    samples: int = 0
    # These two are this rank's: the terms of its latest step, and its summed evaluation loss.
    latest_terms: int = 0
    loss: float = 0.0


class BuiltDataTrainer(PackedTrainer):
    """Adds built datasets, and the setting `batch_unit`, to `PackedTrainer`."""

    _needed_from_trl = (*PackedTrainer._needed_from_trl, "_prepare_dataset")
    # TRL's trainer sets these.
    train_dataset: Any
    eval_dataset: Any
    processing_class: Any
    compute_metrics: Any
    state: Any

    def __init__(self, *args: Any, batch_unit: str | None = None, **kwargs: Any) -> None:
        """`batch_unit` is "samples" or "rows". By default, only plain text counts rows."""
        self._batch_unit = batch_unit
        # Each dataset and its `view_samples` by its id, since making those reads every shard.
        self._views: dict[int, tuple[Any, Any, Any]] = {}
        self._row_totals = _RowTotals()
        super().__init__(*args, **kwargs)

    def _construct(self, arguments: dict[str, Any]) -> None:
        self._given_train_dataset = train_dataset = arguments.get("train_dataset")
        eval_datasets = list_datasets(arguments.get("eval_dataset"))
        built_train_dataset = built_dataset_of(train_dataset)
        if built_train_dataset is not None:
            refuse_settings("trl", lambda name: _chosen_value(arguments, name))
            # TRL insists on a datasets.Dataset, until `_prepare_dataset` gives it the real one.
            stand_in = datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})
            arguments["train_dataset"] = self._stand_in_dataset = stand_in
        elif self._batch_unit is not None and self._batch_unit != "samples":
            raise UsageError(
                f"batch_unit={self._batch_unit!r} needs a dataset that was built. Leave it out, or "
                "give a packprep.PackedArrowDataset."
            )
        super()._construct(arguments)

        if built_train_dataset is not None:
            self.train_dataset = train_dataset
            check_resuming(self)
        for dataset in (train_dataset, *eval_datasets):
            if built_dataset_of(dataset) is not None:
                self._check_dataset(dataset)
        if built_train_dataset is not None:
            make_servable(built_train_dataset, self.processing_class, self.model)

    # What each trainer supplies

    def _check_layout(self, layout: RowLayout) -> None:
        """Refuses a dataset that this trainer would learn wrongly."""
        raise NotImplementedError

    def _collate(
        self, sequences: list[MaskedSequence], columns: SequenceColumns, is_rows: bool
    ) -> PaddedBatch:
        """Returns the batch that TRL's collator would make of these sequences, in this order."""
        raise NotImplementedError

    def _loss_terms(self, step: Step) -> int:
        """Returns how many terms TRL's loss is the mean of, or any multiple of that."""
        return sum(len(packed.sequences) for packed in step.passes)

    def _sample_order(self, count: int) -> Sequence[int] | None:
        """Returns the order in which TRL's preparation would leave the samples, if it is new."""
        return None

    # Checks

    def _counts_rows(self, dataset: Any) -> bool:
        built = built_dataset_of(dataset)
        return built is not None and not counts_samples([built._source], self._batch_unit)

    def _check_dataset(self, dataset: Any) -> None:
        built: Any = built_dataset_of(dataset)
        source = built._source
        self._check_layout(source.layout)
        _check_lengths(self.args, source)
        is_rows = self._counts_rows(dataset)
        if is_rows and self._couples_samples and self.args.gradient_accumulation_steps > 1:
            raise UsageError(
                "This loss compares a step's pairs, so under batch_unit='rows' they must be in one "
                "pass. Set gradient_accumulation_steps=1, or batch_unit='samples'."
            )
        if self.compute_metrics and not _has_logits_by_sample(source, is_rows):
            reason = (
                "The logits of images, groups of answers, and rows of preferences cannot be laid "
                "out by sample. Leave it out, or give the trainer a datasets.Dataset."
            )
            raise UsageError(describe_refusal("compute_metrics", None, reason))
        prepare_for_trainer(self.model, self.processing_class, [built])
        if self._why_never_packed:
            raise UsageError(
                f"A built dataset must be packed, and cannot be, since {self._why_never_packed}. "
                "Give the trainer a datasets.Dataset, which it will then leave padded."
            )

    # Loaders

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if dataset is getattr(self, "_stand_in_dataset", None):
            return self._given_train_dataset
        if built_dataset_of(dataset) is not None:
            return dataset
        return self._trl._prepare_dataset(dataset, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        dataset, args = self.train_dataset, self.args
        built = built_dataset_of(dataset)
        if built is None:
            return self._trl.get_train_dataloader()
        self._row_totals = _RowTotals()
        is_shuffled = args.train_sampling_strategy == "random" or self._sample_order(0) is not None
        if self._counts_rows(dataset) and dataset is built:
            return RowLoader.for_trainer(
                built,
                args,
                rows_per_batch=self._trl_batch_size,
                accumulation_steps=args.gradient_accumulation_steps,
                seed=data_seed(args),
                shuffle=is_shuffled,
                drop_last=args.dataloader_drop_last,
            )
        items, collator = self._items_and_collator(dataset)
        order = self._sample_order(len(items))
        stand_ins = {"train_dataset": items, "data_collator": collator}
        if dataset is built and built._source.parts:
            sampler = MixSampler(len(items), lambda: int(self.state.epoch or 0))
            stand_ins["_get_train_sampler"] = lambda dataset: sampler
        elif order is not None:
            stand_ins["train_dataset"] = Subset(items, order)
        with mock.patch.multiple(self, **stand_ins):
            return self._trl.get_train_dataloader()

    @property
    def _trl_batch_size(self) -> int:
        """This is less than the setting once `auto_find_batch_size` has lowered it."""
        return getattr(self, "_train_batch_size", self.args.train_batch_size)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, RowLoader):
            return replace(dataloader, batches_done=num_batches)
        return self._trl.get_resumed_dataloader(dataloader, num_batches)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        can_skip_rows = hasattr(Trainer, "get_resumed_dataloader")
        if resume_from_checkpoint and self._counts_rows(self.train_dataset) and not can_skip_rows:
            raise UsageError("To resume where batch sizes count rows, install transformers>=5.27.")
        return self._trl.train(resume_from_checkpoint, *args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str):
            dataset = self.eval_dataset[dataset]
        if built_dataset_of(dataset) is None:
            return self._trl.get_eval_dataloader(eval_dataset)
        return self.get_test_dataloader(dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        built = built_dataset_of(test_dataset)
        if built is None:
            return self._trl.get_test_dataloader(test_dataset)
        self._check_dataset(test_dataset)
        is_rows = self._counts_rows(test_dataset)
        if is_rows and test_dataset is built:
            rows = self.args.eval_batch_size
            return RowLoader.for_trainer(built, self.args, rows_per_batch=rows, shuffle=False)
        items, collator = self._items_and_collator(test_dataset)
        if not is_rows and any(stored.exclusion for stored in built._source.datasets):
            items = Subset(items, [n for n in range(len(items)) if len(items[n].starts_item)])
            if not len(items):
                raise UsageError(_ALL_EXCLUDED)
        with mock.patch.object(self, "data_collator", collator):
            return self._trl.get_test_dataloader(items)

    def _items_and_collator(self, dataset: Any) -> tuple[Any, Any]:
        if self._counts_rows(dataset):
            return dataset, collate_rows
        if id(dataset) not in self._views:
            self._views[id(dataset)] = dataset, *view_samples(dataset)
        _, samples, view = self._views[id(dataset)]
        return samples, partial(collate_samples, view, id(dataset))

    # Steps

    def _make_steps(self, batches: list[Any]) -> list[Step] | None:
        if isinstance(batches[0], RowBatch):
            return [self._step_of_rows(batches)]
        if not isinstance(batches[0], SampleBatch):
            return super()._make_steps(batches)
        return list(map(self._step_of_samples, self._group_batches(batches)))

    def _step_of_samples(self, batches: list[SampleBatch]) -> Step:
        _, _, view = self._views[batches[0].dataset_id]
        read = read_built(view, batches)
        samples, sequences = read.samples, masked_sequences(read.samples)
        bounds = np.cumsum([0, *(batch.count_sequences() for batch in batches)])
        padded, numbers = self._pad_for_trl(sequences, samples.per_segment, bounds, is_rows=False)
        samples.per_segment[SEQUENCE_NUMBER] = numbers
        if self._couples_samples:
            samples = replace(samples, starts_item=np.isin(np.arange(len(sequences)), bounds))

        # The models are prepared, so it need not be the user who asks for shared prefixes.
        features = read.layout.features
        if max((len(ids) for ids, _ in sequences), default=1) > self._sharing_limit:
            features -= {SHARED_PREFIXES}
        elif IMAGES not in features and LOSS_MASK.name in samples.per_token:
            features |= {SHARED_PREFIXES}
        read = read._replace(samples=samples).with_layout(features=features)
        passes = self._pack_samples(read, len(batches))
        return replace(self._make_step(padded, passes), gather=_gather_any_shapes)

    def _step_of_rows(self, row_batches: list[RowBatch]) -> Step:
        batches = [rows.batch for rows in row_batches]
        by_batch = list(map(whole_sequences, batches))
        sequences = [sequence for whole in by_batch for sequence in whole]
        columns = {}
        for name in all_columns(batches[0]).keys() & _SEQUENCE_COLUMNS:
            if name not in batches[0]._per_token:
                real = [all_columns(one)[name][one.doc_ids != PADDING_DOC] for one in batches]
                columns[name] = torch.cat(real).numpy()
        padded, numbers = self._pad_for_trl(sequences, columns, [0, len(sequences)], is_rows=True)
        pass_numbers = np.split(numbers, np.cumsum(list(map(len, by_batch)))[:-1])
        step = self._make_step(padded, list(map(Pass, batches, pass_numbers)))

        samples = len(sequences) // 2 if batches[0].pairs else len(sequences)
        terms = self._row_totals.latest_terms = self._loss_terms(step)
        all_terms, all_samples = np.sum(gather_object([(terms, samples)]), axis=0).tolist()
        self._row_totals.terms += all_terms
        self._row_totals.samples += all_samples
        # Trainer divides by the number of batches, and the ranks' gradients are averaged.
        scale = terms / max(all_terms, 1) * len(batches) * self.args.world_size
        inputs: list[PaddedBatch] = [{"input_ids": batch.input_ids[None]} for batch in batches]
        return replace(step, trainer_inputs=inputs, gather=_gather_any_shapes, loss_scale=scale)

    def _pad_for_trl(
        self, sequences: list[MaskedSequence], columns: SequenceColumns, bounds: Any, is_rows: bool
    ) -> tuple[list[PaddedBatch], np.ndarray]:
        """Returns a batch for each range of `bounds`, and each sequence's number in them all."""
        batches, numbers = [], np.arange(len(sequences))
        for start, stop in pairwise(bounds):
            order = np.arange(start, stop)
            if self._takes_pairs:
                order = np.concatenate([order[::2], order[1::2]])
            numbers[order] = np.arange(start, stop)
            values = {name: columns[name][order] for name in _SEQUENCE_COLUMNS if name in columns}
            batches.append(self._collate([sequences[n] for n in order], values, is_rows))
        return batches, numbers

    # Totals under rows

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        output = super().prediction_step(model, inputs, *args, **kwargs)
        if isinstance(inputs, RowBatch) and self._row_totals.latest_terms:
            self._row_totals.loss += output[0].item() * self._row_totals.latest_terms
        return output

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Under rows, the loss is the mean over the whole dataset, at any batch size."""
        trainer: Any = self
        with mock.patch.object(self, "_row_totals", _RowTotals()) as totals:
            output = self._trl.evaluation_loop(dataloader, *args, **kwargs)
        is_wrapped = trainer.model_wrapped is not self.model or trainer.is_fsdp_enabled
        if self.args.world_size > 1 and not is_wrapped:
            # With this mark, a later train() would skip DDP, and each rank would learn alone.
            vars(self.model).pop("_is_accelerate_prepared", None)

        loss_name = f"{kwargs.get('metric_key_prefix', 'eval')}_loss"
        if totals.terms:
            output.metrics[loss_name] = sum(gather_object([totals.loss])) / totals.terms
            return output._replace(num_samples=totals.samples)
        if isinstance(dataloader, RowLoader):
            raise UsageError(_ALL_EXCLUDED)
        return output

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Under rows, Trainer's rate would count those."""
        samples = self._row_totals.samples
        if samples and "train_samples_per_second" in logs:
            logs["train_samples_per_second"] = round(samples / logs["train_runtime"], 3)
        self._trl.log(logs, *args, **kwargs)


def _gather_any_shapes(batch: PaddedBatch, values: Tensor) -> Tensor:
    """Ranks may have different numbers of samples here, and a blank batch adds nothing."""
    mine = [] if is_blank(batch) else [torch.atleast_1d(values.detach()).cpu()]
    return torch.cat(gather_object(mine)).to(values.device)


def _has_logits_by_sample(source: RowSource, is_rows: bool) -> bool:
    layout = source.layout
    manifests = [stored.manifest for stored in source.datasets]
    if is_rows:
        return not (IMAGES in layout.features or layout.pairs or layout.labelled)
    return not (IMAGES in layout.features or any(one.groups or one.each_turn for one in manifests))


def _chosen_value(arguments: dict[str, Any], name: str) -> Any:
    """Returns the constructor's argument, or its config's setting unless that is the default."""
    config = arguments.get("args")
    if name in arguments or config is None:
        return arguments.get(name)
    if name == "split_batches":
        return config.accelerator_config.split_batches or None
    if name == "average_tokens_across_devices":  # It means nothing on one rank.
        return False if config.world_size > 1 and not config.average_tokens_across_devices else None
    value = getattr(config, name, None)
    return None if value == getattr(type(config), name, None) else value


def _check_lengths(config: Any, source: RowSource) -> None:
    """A `max_length` that the user has not chosen gets only a warning."""
    longest = bound_sequence_length(source)
    if config.max_length != type(config).max_length:
        LengthLimit("max_length", config.max_length).refuse_if_below(longest)
    elif config.max_length and longest > config.max_length:
        warnings.warn(
            f"The dataset's sequences may have {longest:,} tokens, and none is cut to TRL's "
            "default max_length. Give max_length=None.",
            stacklevel=1,
        )
