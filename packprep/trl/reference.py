"""The reference model's log-probabilities, which DPO and KTO compare the policy's with.

A pass takes them from the first of these that it has:

    the column `ref_logprobs`   of a built dataset, as `packprep score` writes it
    precomputed scores          of a built dataset, under `precompute_ref_log_probs`
    a model                     `ref_model`, or under PEFT the policy without its adapter

A `ref_model` or `sync_ref_model` that the user gives takes the column's place.

For its own datasets, TRL keeps what is precomputed, and its loss then asks for nothing.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any
from unittest import mock

import numpy as np
import torch
import xxhash
from accelerate.utils import gather_object, is_peft_model
from torch import Tensor
from trl.models import prepare_deepspeed
from trl.trainer.utils import use_adapter

from packprep.errors import UsageError
from packprep.formats.columns import IGNORE, REFERENCE_COLUMN, Column
from packprep.models.scoring import score_targets
from packprep.tensors import PADDING_DOC
from packprep.trainers.settings import describe_refusal
from packprep.trl.base import Step
from packprep.trl.built import BuiltDataTrainer
from packprep.trl.loaders import built_dataset_of, list_datasets
from packprep.trl.padded import whole_sequences
from packprep.trl.scores import (
    LOG_PROBS,
    ModelOutputs,
    Pass,
    Scores,
    ScoreTable,
    StandInModel,
    score_passes,
)

REFERENCE = "reference"
# One model's log-probabilities differ by less than this on average, in bfloat16 and in float32.
_MOST_ROUNDING = 0.1


class ReferenceTrainer(BuiltDataTrainer):
    """Adds the reference's scores to each step."""

    _needed_from_trl = (*BuiltDataTrainer._needed_from_trl, "_precompute_ref_logps")
    # TRL's trainer sets these.
    ref_model: Any
    precompute_ref_logps: bool
    is_deepspeed_enabled: bool

    def _construct(self, arguments: dict[str, Any]) -> None:
        # Each sequence's precomputed log-probabilities, by `_sequence_keys`.
        self._precomputed: dict[int, Tensor] = {}
        config, dataset = arguments.get("args"), arguments.get("train_dataset")
        is_synced = config is not None and config.sync_ref_model
        self._reads_column = arguments.get("ref_model") is None and not is_synced
        column = self._find_column(dataset)
        if config is None or config.precompute_ref_log_probs or not column:
            super()._construct(arguments)
        else:
            # TRL loads no reference model if it is to precompute. That then fills in what the
            # column lacks: KTO's mismatched records, and any evaluation set that was not scored.
            can_precompute = not (self._counts_rows(dataset) and self._has_mismatches(config))
            with mock.patch.object(config, "precompute_ref_log_probs", can_precompute):
                super()._construct(arguments)
            self.precompute_ref_logps = False
            if not can_precompute:
                self._require_column_of(self.ref_model or self.model)
        if column and self.args.process_index == 0:
            origin = f", scored by {column.scored_by}" if column.scored_by else ""
            notice = f"packprep: the reference is the dataset's column {column.name}{origin}."
            print(notice, file=sys.stderr)

    def _has_mismatches(self, config: Any) -> bool:
        """Whether the reference must also score records that the dataset does not hold."""
        return False

    def _find_column(self, dataset: Any) -> Column | None:
        """Returns the dataset's column of the reference's scores, if that is to be read."""
        built = built_dataset_of(dataset)
        kept = built._source.layout.kept if built is not None and self._reads_column else ()
        found = (one for one in kept if one.name == REFERENCE_COLUMN and one.per == "token")
        return next(found, None)

    @property
    def _models(self) -> list[Any]:
        return [self.model] if self.ref_model is None else [self.model, self.ref_model]

    # A step

    def _needs_reference(self, step: Step) -> bool:
        """Otherwise the step's batches hold the scores that TRL has precomputed."""
        has_scores = any(name.startswith("ref_") for name in step.batches[0])
        return not (has_scores and (self.precompute_ref_logps or not self._has_reference_model))

    @property
    def _has_reference_model(self) -> bool:
        return self.ref_model is not None or is_peft_model(self.model)

    def _run_pass(self, model: Any, step: Step, pass_number: int) -> Scores:
        scores = super()._run_pass(model, step, pass_number)
        if self._needs_reference(step):
            if pass_number == 0:
                self._start_reference(step)
            log_probs = self._reference_log_probs(step.passes[pass_number])
            step.other_tables[REFERENCE].add(pass_number, {LOG_PROBS: log_probs})
        return scores

    def _start_reference(self, step: Step) -> None:
        step.other_tables[REFERENCE] = ScoreTable(step.batches, step.passes)

    def _stand_ins(self, model: Any, step: Step, batch_number: int) -> dict[str, Any]:
        stand_ins = super()._stand_ins(model, step, batch_number)
        stand_ins["precompute_ref_logps"] = not self._needs_reference(step)
        if self._needs_reference(step):
            outputs = ModelOutputs(step.other_tables[REFERENCE].padded(batch_number))
            stand_ins["ref_model"] = StandInModel(lambda **inputs: outputs)
        return stand_ins

    def _reference_log_probs(self, packed: Pass) -> Tensor:
        batch = packed.batch
        if self._reads_column and REFERENCE_COLUMN in batch._per_token:
            return batch.columns[REFERENCE_COLUMN][batch.labels != IGNORE].to(self.args.device)
        if self._precomputed:
            found: list[Any] = [self._precomputed.get(key) for key in _sequence_keys(packed)]
            if all(values is not None for values in found):
                return torch.cat([torch.zeros(0), *found]).to(self.args.device)
        if not self._has_reference_model:
            raise UsageError(
                "The trainer has no reference model, and these records were not scored in advance. "
                "Give their dataset as eval_dataset when you make the trainer, or give a ref_model."
            )
        return self._run_reference(packed, self.ref_model or self.model)

    def _run_reference(self, packed: Pass, model: Any) -> Tensor:
        adapter: Any = nullcontext()
        if self.ref_model is None and is_peft_model(self.model):
            policy = self.accelerator.unwrap_model(self.model)
            adapter = use_adapter(policy, "ref" if "ref" in policy.peft_config else None)
        with adapter:
            return self._log_probs(model, packed)

    @torch.no_grad()
    def _log_probs(self, model: Any, packed: Pass) -> Tensor:
        with self._running(packed) as batch, self.accelerator.autocast():
            return score_targets(model, batch).logprobs

    # Precomputing

    def compute_ref_log_probs(self, model: Any, inputs: Any) -> Any:
        """TRL calls this on each batch of its own dataset, and switches the adapter itself."""

        def answer(input_ids: Tensor, attention_mask: Tensor, labels: Tensor, **rest: Any) -> Any:
            batch = {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}
            passes = self._pack([batch])
            table = score_passes([batch], passes, lambda packed: self._log_probs(model, packed))
            return ModelOutputs(table.padded(0))

        can_pack = self._can_pack([inputs])
        return self._trl.compute_ref_log_probs(StandInModel(answer) if can_pack else model, inputs)

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        built = built_dataset_of(dataset)
        if built is None:
            return self._trl._precompute_ref_logps(dataset, name, batch_size)
        has_column, has_mismatches = self._find_column(dataset), self._has_mismatches(self.args)
        is_training = dataset is self._given_train_dataset and name == "train"
        is_all_scored = all(map(self._find_column, list_datasets(self.eval_dataset)))
        if has_column and not has_mismatches and (is_all_scored or not is_training):
            return dataset
        self._check_dataset(dataset)
        if is_training and self._counts_rows(dataset) and has_mismatches:
            reason = "Later epochs bring other records. Leave it out, or set batch_unit='samples'."
            raise UsageError(describe_refusal("precompute_ref_log_probs", True, reason))

        with mock.patch.object(self.args, "dataloader_drop_last", False):
            loader = (
                self.get_train_dataloader() if is_training else self.get_test_dataloader(dataset)
            )
        if is_training and dataset is built and built._source.parts:
            loader = self._batches_of_all_epochs(loader)
        model = self.ref_model or self.model
        if self.ref_model is None and self.is_deepspeed_enabled:
            model = prepare_deepspeed(model, self.accelerator)
        if has_column and is_training:
            self._require_column_of(model)
        if has_column and not has_mismatches:
            return dataset
        scored: dict[int, Tensor] = {}
        for batch in loader:
            steps: Any = self._make_steps([batch])
            passes = [] if has_column else steps[0].passes
            for packed in [*passes, *self._mismatched_passes(steps[0])]:
                log_probs = self._run_reference(packed, model).cpu()
                by_sequence = map(torch.clone, log_probs.split(packed.count_targets().tolist()))
                scored |= zip(_sequence_keys(packed), by_sequence, strict=True)
        for of_rank in gather_object([scored]):
            self._precomputed |= of_rank
        return dataset

    def _batches_of_all_epochs(self, loader: Any) -> Iterator[Any]:
        """A mix draws other records in each epoch."""
        epochs = self.args.num_train_epochs
        if self.args.max_steps > 0:
            batches = len(self.get_train_dataloader())
            epochs = self.args.max_steps / max(batches // self.args.gradient_accumulation_steps, 1)
        for epoch in range(math.ceil(epochs)):
            loader.set_epoch(epoch)
            with mock.patch.object(self.state, "epoch", epoch):
                yield from loader

    def _require_column_of(self, model: Any) -> None:
        """What the column lacks must come from the model that scored the rest."""
        with mock.patch.object(self.args, "dataloader_drop_last", False):
            steps: Any = self._make_steps([next(iter(self.get_train_dataloader()))])
        packed = steps[0].passes[0]
        gaps = self._run_reference(packed, model) - self._reference_log_probs(packed)
        if self._largest_over_ranks(gaps.abs().mean().item() > _MOST_ROUNDING):
            raise UsageError(
                f"The column {REFERENCE_COLUMN} is not this model's, so the model cannot be the "
                "reference for what was not scored: KTO's KL term, or an evaluation set. Give the "
                "model that scored the dataset as ref_model, or for DPO score that set too."
            )

    def _mismatched_passes(self, step: Step) -> list[Pass]:
        """KTO's passes of mismatched records."""
        return []


def _sequence_keys(packed: Pass) -> list[int]:
    """Returns a hash of each real segment's ids and targets, and of its document if need be."""
    batch = packed.batch
    doc_ids = batch.doc_ids[batch.doc_ids != PADDING_DOC].tolist()
    keys = []
    for (ids, mask), doc_id in zip(whole_sequences(batch), doc_ids, strict=True):
        # Two records may have the same ids and different images.
        seed = doc_id if batch.image_ids is not None else 0
        keys.append(xxhash.xxh3_128_intdigest(np.where(mask, -1 - ids, ids).tobytes(), seed))
    return keys
