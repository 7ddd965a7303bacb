"""The four trainers. Each says what TRL's loss reads, and how a built dataset is shown to it.

A trainer puts `BuiltDataTrainer` before TRL's class, or `ReferenceTrainer` if its loss has a
reference model. It sets the attributes at the top of `PackedTrainer` in base.py, and supplies
`_check_layout` and `_collate`, which built.py describes. __init__.py then names it.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import trl
from accelerate.utils import gather_object
from torch import Tensor

from packprep.errors import UsageError
from packprep.formats.columns import DESIRABLE, IGNORE, IMAGES, WEIGHTS
from packprep.formats.contents import PREFERENCES, refuse_contents
from packprep.loader.rows import RowLayout
from packprep.tensors import PADDING_DOC
from packprep.trainers.collated import MaskedSequence, PaddedBatch, pad, with_labels
from packprep.trainers.transformers import MODEL_FEATURES, require_pairs
from packprep.trl.base import Step
from packprep.trl.built import MARGIN, BuiltDataTrainer, SequenceColumns
from packprep.trl.loaders import built_dataset_of
from packprep.trl.padded import KL_PREFIX, is_blank, mismatched_batch
from packprep.trl.reference import ReferenceTrainer
from packprep.trl.scores import LOG_PROBS, ModelOutputs, Pass, Scores, StandInModel, score_passes

# DPO's losses that are known to be sums over pairs. The others sort the pairs, or are newer.
_SUMS_OVER_PAIRS = {
    *("apo_down", "apo_zero", "bco_pair", "discopop", "exo_pair", "hinge", "ipo", "nca_pair"),
    *("robust", "sft", "sigmoid", "sigmoid_norm", "sppo_hard", "udpo"),
}
_KTO_LOSS_WITHOUT_KL = "apo_zero_unpaired"
# The names of KTO's tables for its mismatched records.
_KL_POLICY, _KL_REFERENCE = "kl_policy", "kl_reference"
# TRL's loss only passes those records' mask on to the model, so this takes its place to mark them.
_MISMATCHED = object()


class SFTTrainer(BuiltDataTrainer, trl.SFTTrainer):
    """`trl.SFTTrainer`, with each step packed. It honours a built dataset's loss weights."""

    _metric_names = ("entropy", "is_top1")

    def _check_layout(self, layout: RowLayout) -> None:
        refuse_contents("SFTTrainer", layout, but=(*MODEL_FEATURES, WEIGHTS))
        if self.args.loss_type != "nll":
            refuse_contents(f"loss_type={self.args.loss_type!r}", layout, but=MODEL_FEATURES)

    def _reject_skip_prepare_without_labels(self, datasets: dict[str, Any], *args: Any) -> None:
        """Under `skip_prepare_dataset` TRL looks for labels, which a built dataset has."""
        tables = {name: one for name, one in datasets.items() if built_dataset_of(one) is None}
        self._trl._reject_skip_prepare_without_labels(tables, *args)

    def _sample_order(self, count: int) -> Sequence[int] | None:
        return _shuffled(count, self.args.seed) if self.args.shuffle_dataset else None

    def _collate(
        self, sequences: list[MaskedSequence], columns: SequenceColumns, is_rows: bool
    ) -> PaddedBatch:
        if not (is_rows and sequences):
            return with_labels(pad(sequences, blank_rows=1))
        # Rows may hold thousands of sequences, so they go end to end, without padding.
        batch = pad([MaskedSequence(*map(np.concatenate, zip(*sequences, strict=True)))])
        del batch["attention_mask"]
        positions = torch.cat([torch.arange(len(ids)) for ids, _ in sequences])
        return with_labels(batch) | {"position_ids": positions[None]}

    def _loss_terms(self, step: Step) -> int:
        return sum(packed.batch.num_targets for packed in step.passes)

    def _score(self, model: Any, packed: Pass) -> Scores:
        scores, batch = super()._score(model, packed), packed.batch
        if batch.loss_weights is not None:
            weights = batch.loss_weights[batch.labels != IGNORE]
            scores[LOG_PROBS] = scores[LOG_PROBS] * weights.to(scores[LOG_PROBS].device)
        return scores


class DPOTrainer(ReferenceTrainer, trl.DPOTrainer):
    """`trl.DPOTrainer`, with each step packed."""

    _takes_pairs = True

    @property
    def _metric_names(self) -> tuple[str, ...]:  # type: ignore[override]
        for_wpo = ["log_sum_sq_probs"] if self.args.use_weighting else []
        return ("entropy", "is_top1", "mean_logits", *for_wpo)

    @property
    def _couples_samples(self) -> bool:
        if self.args.use_weighting and "sft" in self.args.loss_type:
            return True  # WPO multiplies the mean "sft" loss by the pairs' mean weight.
        return not _SUMS_OVER_PAIRS.issuperset(self.args.loss_type)

    def _check_layout(self, layout: RowLayout) -> None:
        require_pairs("DPOTrainer", layout)

    def _collate(
        self, sequences: list[MaskedSequence], columns: SequenceColumns, is_rows: bool
    ) -> PaddedBatch:
        return pad(sequences)


class RewardTrainer(BuiltDataTrainer, trl.RewardTrainer):
    """`trl.RewardTrainer`, with each step packed. It uses a built dataset's column `margin`."""

    _takes_pairs = _scores_sequences = True

    def _check_layout(self, layout: RowLayout) -> None:
        require_pairs("RewardTrainer", layout)
        if any(column.name == MARGIN and column.per == "token" for column in layout.kept):
            raise UsageError("This dataset has a margin for each token. Give one for each pair.")

    def _collate(
        self, sequences: list[MaskedSequence], columns: SequenceColumns, is_rows: bool
    ) -> PaddedBatch:
        batch = pad(sequences)
        del batch["completion_mask"]
        if MARGIN in columns and sequences:  # Both sides hold the same margin.
            batch[MARGIN] = torch.from_numpy(columns[MARGIN][: len(sequences) // 2]).float()
        return batch

    def _score(self, model: Any, packed: Pass) -> Scores:
        with self._running(packed) as batch:
            logits = model(**batch.for_transformers(self.model.config)).logits
        return {"logits": logits[batch.doc_ids != PADDING_DOC, 0]}


class KTOTrainer(ReferenceTrainer, trl.KTOTrainer):
    """`trl.KTOTrainer`, with each step packed. A built dataset has labelled records, or pairs.

    Its loss is centred on an estimate of the KL divergence, from prompts with wrong completions.
    Within a batch, each prompt gets the completion of the record before it:

        p0 c0, p1 c1, p2 c2   ->   p0 c2, p1 c0, p2 c1

    That estimate has no gradient, so a step's mismatched records are all scored at its start.
    """

    _metric_names = ("entropy", "mean_logits")

    def _has_mismatches(self, config: Any) -> bool:
        return config.loss_type != _KTO_LOSS_WITHOUT_KL

    def _check_layout(self, layout: RowLayout) -> None:
        if not (layout.labelled or layout.pairs):
            raise UsageError(
                "KTOTrainer needs to know which answers are desirable. Build the dataset from "
                "records with a `label`, or with `chosen` and `rejected`."
            )
        if IMAGES in layout.features and self._has_mismatches(self.args):
            raise UsageError(
                "KTO's KL term needs mismatched records, which packprep cannot make of images. "
                f"Use loss_type={_KTO_LOSS_WITHOUT_KL!r}, which has no such term."
            )
        refuse_contents("KTOTrainer", layout, but=(PREFERENCES, *MODEL_FEATURES))

    def _sample_order(self, count: int) -> Sequence[int] | None:
        return _shuffled(count, self.args.seed)

    def _collate(
        self, sequences: list[MaskedSequence], columns: SequenceColumns, is_rows: bool
    ) -> PaddedBatch:
        batch = pad(sequences)
        # In a pair, the first side is the desirable one.
        batch["label"] = torch.arange(len(batch["input_ids"])) % 2 == 0
        if DESIRABLE.name in columns and sequences:
            batch["label"] = torch.from_numpy(columns[DESIRABLE.name])
        if self._has_mismatches(self.args):
            order = list(range(len(sequences)))
            if is_rows or DESIRABLE.name not in columns:
                # Neighbours there often have the same prompt, and a hash parts them.
                order.sort(key=lambda n: zlib.crc32(sequences[n].ids.astype(np.int64).tobytes()))
            limit = self.args.max_length and max(self.args.max_length, batch["input_ids"].shape[1])
            mismatched = pad(_mismatch(sequences, order, limit))
            batch |= {KL_PREFIX + name: values for name, values in mismatched.items()}
        return batch

    def _why_not_packed(self, batch: PaddedBatch) -> str | None:
        mismatched = mismatched_batch(batch)
        reason = super()._why_not_packed(batch)
        return reason or (super()._why_not_packed(mismatched) if mismatched else None)

    # The KL term

    def _mismatched_passes(self, step: Step) -> list[Pass]:
        if not self._has_mismatches(self.args):
            return []
        # Under rows, one batch holds the records of several passes, so its size is no guide.
        like = step.passes if len(step.passes) > len(step.batches) else None
        return self._pack(list(map(mismatched_batch, step.batches)), like=like)

    def _run_pass(self, model: Any, step: Step, pass_number: int) -> Scores:
        if pass_number or not self._has_mismatches(self.args):
            return super()._run_pass(model, step, pass_number)
        batches, passes = list(map(mismatched_batch, step.batches)), self._mismatched_passes(step)
        tables = step.other_tables
        tables[_KL_POLICY] = score_passes(batches, passes, lambda one: self._log_probs(model, one))
        if self._needs_reference(step):
            tables[_KL_REFERENCE] = score_passes(batches, passes, self._reference_log_probs)
        step.kl_shifts = self._shifts_to_mean_over_ranks(step)
        step.batches = [
            {**batch, f"{KL_PREFIX}attention_mask": _MISMATCHED} for batch in step.batches
        ]
        return super()._run_pass(model, step, pass_number)

    def _shifts_to_mean_over_ranks(self, step: Step) -> list[float]:
        """TRL averages each batch's estimate over the ranks, which meet only in the last pass."""
        if len(step.passes) == 1 or self.args.world_size == 1:
            return [0.0] * len(step.batches)
        estimates = []
        for number, batch in enumerate(step.batches):
            policy = step.other_tables[_KL_POLICY].padded(number)[LOG_PROBS].sum(-1)
            if self._needs_reference(step):
                reference = step.other_tables[_KL_REFERENCE].padded(number)[LOG_PROBS].sum(-1)
            else:
                reference = batch["ref_KL_logps"]
            estimates.append(torch.nan if is_blank(batch) else (policy - reference).mean().item())
        means = torch.tensor(gather_object([estimates])).nanmean(0)
        return (means - torch.tensor(estimates)).nan_to_num().tolist()

    def _stand_ins(self, model: Any, step: Step, batch_number: int) -> dict[str, Any]:
        stand_ins = super()._stand_ins(model, step, batch_number)
        if not self._has_mismatches(self.args):
            return stand_ins
        shifts = {"model": step.kl_shifts[batch_number], "ref_model": 0.0}
        for name, table in (("model", _KL_POLICY), ("ref_model", _KL_REFERENCE)):
            if name in stand_ins:
                sums = step.other_tables[table].padded(batch_number)[LOG_PROBS].sum(-1)
                stand_ins[name] = _also_answering(stand_ins[name], sums + shifts[name])
        return stand_ins


def _also_answering(stand_in: StandInModel, log_probs: Tensor) -> StandInModel:
    """Returns a stand-in that gives each row's `log_probs` for the mismatched records."""

    def answer(**inputs: Any) -> Any:
        if inputs["attention_mask"] is _MISMATCHED:
            return ModelOutputs({LOG_PROBS: log_probs[:, None]})
        return stand_in(**inputs)

    return StandInModel(answer, stand_in.training)


def _shuffled(count: int, seed: int) -> list[int]:
    """The order that `datasets.Dataset.shuffle` gives."""
    return np.random.default_rng(seed).permutation(count).tolist()


def _mismatch(
    sequences: list[MaskedSequence], order: list[int], max_length: int | None
) -> list[MaskedSequence]:
    """Returns each prompt with the completion of the record before it in `order`."""
    donors = {index: order[turn - 1] for turn, index in enumerate(order)}
    prompt_ends = [int(mask.argmax()) if mask.any() else len(mask) for _, mask in sequences]
    mismatched = []
    for index, sequence in enumerate(sequences):
        donor = sequences[donors[index]]
        end, start = prompt_ends[index], prompt_ends[donors[index]]
        ids = np.concatenate([sequence.ids[:end], donor.ids[start:]])
        mask = np.concatenate([sequence.mask[:end], donor.mask[start:]])
        mismatched.append(MaskedSequence(ids[:max_length], mask[:max_length]))
    return mismatched
