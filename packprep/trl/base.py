"""What the four trainers share: TRL's own batches and losses, around packed passes of the model.

TRL prepares, samples and collates as it always does. A step's padded batches are then packed:

    batches   [p p a a]  [q q c .]  [r e]          the largest takes 8 tokens
              [p p b .]  [q q d d]  [r f]
    passes    nothing    [p p a a b r e f]  [q q c d d]

TRL's losses need only a few scores for each target, such as its log-probability. After each pass,
TRL's `compute_loss` runs on a table of the scores so far, for each batch that the pass has added
to. That gives the pass's gradient, since a loss is a sum over samples. After the last pass the
tables are whole, and TRL's loss runs once on every batch, to give the values that are logged.

Losses are normalised as in TRL. Each is the mean over one rank's batch, Trainer divides by the
step's batches, and the ranks' gradients are averaged. SFT's is instead divided by the targets of
the step on all ranks. Only where batch sizes count rows does built.py add a `loss_scale`.

trainers/steps.py tells how the passes take the places of Trainer's batches.
"""

import copy
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count, islice
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from packprep.errors import PackprepError, UsageError
from packprep.formats.columns import INPUT_IDS, LOSS_MASK
from packprep.loader.batch import PackedBatch
from packprep.models.prepare import find_models, sharing_limit
from packprep.models.rotary import unscaled_length
from packprep.tensors import token_segments
from packprep.trainers.collated import ImageFinder, PaddedBatch, unpad
from packprep.trainers.steps import (
    PackedSteps,
    StepSamples,
    pack_passes,
    put_passes_last,
    read_items,
)
from packprep.trainers.transformers import prepare_for_trainer
from packprep.trl.padded import SEQUENCE_NUMBER, is_blank, target_mask, why_not_unpadded
from packprep.trl.scores import (
    AUX_LOSS,
    LOG_PROBS,
    ModelOutputs,
    Pass,
    Scores,
    ScoreTable,
    StandInModel,
    too_new_error,
)

# Under this key, a batch carries its `Step` and the number of the pass to run.
_PASS = "packprep_pass"


@dataclass
class Step:
    """Padded batches, the passes that hold their sequences, and the scores so far."""

    batches: list[PaddedBatch]
    passes: list[Pass]
    policy: ScoreTable
    # Trainer counts these as its batches. Their tokens are what it logs as seen.
    trainer_inputs: list[PaddedBatch]
    # This gathers TRL's metrics over the ranks, where the accelerator's functions would not do.
    gather: Callable[[PaddedBatch, Tensor], Tensor] | None = None
    loss_scale: float = 1.0
    # DPO and KTO keep the reference's scores here, and KTO those of the mismatched records.
    other_tables: dict[str, ScoreTable] = field(default_factory=dict)
    # For each batch, how far KTO's KL estimate over all ranks lies above this rank's.
    kl_shifts: list[float] = field(default_factory=list)


class PackedTrainer(PackedSteps):
    """A mixin that comes before one of TRL's trainers, among a class's bases."""

    # What TRL's loss reads for each target, beside its log-probability.
    _metric_names: tuple[str, ...] = ()
    # Whether a batch has all its chosen sequences, and then all its rejected ones.
    _takes_pairs = False
    _scores_sequences = False
    # TRL promises to keep none of these, so their absence is reported.
    _needed_from_trl: tuple[str, ...] = ("_metrics",)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._construct(inspect.signature(self._trl.__init__).bind(*args, **kwargs).arguments)
        for name in self._needed_from_trl:
            if name not in vars(self) and not hasattr(self._trl, name):
                raise too_new_error(f"its trainer has no `{name}`")

    def _construct(self, arguments: dict[str, Any]) -> None:
        self._trl.__init__(**arguments)
        self._why_never_packed  # noqa: B018  This prepares the models, before they are wrapped.

    @property
    def _trl(self) -> Any:
        """This trainer with TRL's own methods."""
        return super()

    # Deciding what can be packed

    @property
    def _models(self) -> list[Any]:
        return [self.model]

    @cached_property
    def _why_never_packed(self) -> str | None:
        """Prepares the models, or says why this trainer can pack nothing."""
        trainer: Any = self
        if getattr(self, "_is_vision_dataset", False) and not self._images:
            return "packprep does not know this model's images"
        if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
            return "tensor, context or sequence parallelism is on"
        if self.args.label_smoothing_factor or callable(trainer.compute_loss_func):
            return "the loss needs all of the logits"
        subclasses = type(self).__mro__[: type(self).__mro__.index(PackedTrainer)]
        if any({"compute_loss", "_compute_loss"} & vars(cls).keys() for cls in subclasses):
            return f"{type(self).__name__} has a loss of its own"
        try:
            for model in self._models:
                prepare_for_trainer(model)
        except UsageError as error:
            return str(error).partition(". ")[0]
        return None

    @cached_property
    def _images(self) -> ImageFinder | None:
        """This finds the images of TRL's batches, if its dataset has some."""
        if getattr(self, "_is_vision_dataset", False):
            with suppress(PackprepError):  # The model's folder need not describe its processor.
                return ImageFinder.of_model(find_models(self.model)[0], self.args.world_size)
        return None

    def _can_pack(self, batches: list[PaddedBatch]) -> bool:
        """All ranks get one answer. If that is no, TRL runs these batches itself."""
        reasons = (self._why_never_packed or self._why_not_packed(batch) for batch in batches)
        reason = next(filter(None, reasons), None)
        if reason:
            warnings.warn(f"packprep runs TRL's padded batches, since {reason}.", stacklevel=1)
        return not self._largest_over_ranks(reason is not None)

    def _why_not_packed(self, batch: PaddedBatch) -> str | None:
        reason = why_not_unpadded(batch, self._images.outputs if self._images else ())
        if not reason and batch["input_ids"].shape[1] > self._rope_limit:
            return "at this length the model's RoPE takes its scale from the padded batch"
        return reason

    @cached_property
    def _rope_limit(self) -> float:
        configs = [find_models(model)[1].config for model in self._models]
        return min(unscaled_length(config) or float("inf") for config in configs)

    @cached_property
    def _sharing_limit(self) -> float:
        """The longest sequence with which the models can share prefixes."""
        return 0 if self._keeps_batches_apart else min(map(sharing_limit, self._models))

    @property
    def _couples_samples(self) -> bool:
        """Whether one sample's gradient depends on the scores of others in its batch."""
        return False

    # Packing a step

    def _make_steps(self, batches: list[Any]) -> list[Step] | None:
        """Returns None for batches that TRL must run. Otherwise they usually make one step."""
        if not self._can_pack(batches):
            return None
        groups = self._group_batches(batches)
        return [self._make_step(group, self._pack(group, self._takes_pairs)) for group in groups]

    def _group_batches(self, batches: list[Any]) -> list[list[Any]]:
        """Returns the groups of batches that may share passes."""
        return [[batch] for batch in batches] if self._keeps_batches_apart else [batches]

    def _make_step(self, batches: list[PaddedBatch], passes: list[Pass]) -> Step:
        batches = [self._trl._prepare_inputs(dict(batch)) for batch in batches]
        return Step(batches, passes, ScoreTable(batches, passes, self._scores_sequences), batches)

    def _pack(
        self, batches: list[PaddedBatch], pairs: bool = False, like: list[Pass] | None = None
    ) -> list[Pass]:
        """Packs the batches' sequences into passes as large as the largest batch, or of `like`."""
        stay_whole = (self._keeps_batches_apart or self._couples_samples) and not like
        items: list[list[dict[str, Any]]] = []
        numbers = count()
        for batch in batches:
            samples = [
                self._without_tail(sample) | {SEQUENCE_NUMBER: next(numbers)}
                for sample in unpad(batch, loss_mask=target_mask(batch))
            ]
            half = len(samples) // 2
            if stay_whole:
                items.append(samples)
            elif pairs:
                items += map(list, zip(samples[:half], samples[half:], strict=True))
            else:
                items += ([sample] for sample in samples)

        # A sequence without a target is all tail, and needs no pass.
        items = [[sample for sample in item if len(sample[INPUT_IDS.name])] for item in items]
        longest = max((len(sample[INPUT_IDS.name]) for item in items for sample in item), default=0)
        step = read_items([list(filter(None, items))], longest <= self._sharing_limit)
        if self._images:
            rows = step.samples.per_segment.get(SEQUENCE_NUMBER, ())
            step = self._images.add_to(step, batches, rows)
        if like:
            size = max(longest, *(len(packed.batch.input_ids) for packed in like))
            return self._pack_samples(step.with_layout(seq_len=size), len(like))
        size = max(batch["input_ids"].numel() for batch in batches)
        passes = self._pack_samples(step.with_layout(seq_len=size), len(batches))
        if self._keeps_batches_apart and len(passes[0].sequences):
            passes[0].padded_shape = tuple(batches[0]["input_ids"].shape)
        return passes

    def _without_tail(self, sample: dict[str, np.ndarray]) -> dict[str, Any]:
        """Returns it up to its last target, unless later tokens bear on the loss."""
        if self._keeps_batches_apart or self._scores_sequences:
            return sample
        end = len(np.trim_zeros(sample[LOSS_MASK.name], "b"))
        return {name: values[:end] for name, values in sample.items()}

    def _pack_samples(self, step: StepSamples, most_passes: int) -> list[Pass]:
        # A step without any sequence lacks the column.
        step.samples.per_segment.setdefault(SEQUENCE_NUMBER, np.zeros(0, np.int64))
        return list(map(Pass.of_numbered, pack_passes(step, most_passes, self._largest_over_ranks)))

    # Trainer's methods

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[PaddedBatch], Any]:
        """Trainer calls this once a step, on every rank."""
        batches = list(islice(epoch_iterator, num_batches))
        steps = self._make_steps(batches) if batches else None
        if steps is not None:
            batches = []
            for step in steps:
                passes = [{_PASS: (step, number)} for number in range(len(step.passes))]
                batches += put_passes_last(step.trainer_inputs, passes)
        # TRL's own method counts the step's targets.
        return self._trl.get_batch_samples(iter(batches), num_batches, device)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        steps = self._make_steps([inputs])
        if steps is not None:
            (step,) = steps
            inputs = {**step.batches[0], _PASS: (step, 0)}
        return self._trl.prediction_step(model, inputs, *args, **kwargs)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, **options: Any
    ) -> Any:
        """Its gradient is one pass's share. Its value is the step's loss for the last, else 0."""
        options["return_outputs"] = return_outputs
        if _PASS not in inputs:
            return self._trl.compute_loss(model, inputs, **options)
        step, pass_number = inputs[_PASS]
        scores = self._run_pass(model, step, pass_number)
        if not self.model.training:
            return self._run_trl_loss(model, step, 0, True, options)

        # Even a pass without targets must have a backward pass, in which the ranks meet.
        loss = sum(values.sum() * 0 for values in scores.values() if values.requires_grad)
        is_last = pass_number == len(step.passes) - 1
        for number in range(len(step.batches)) if is_last else step.policy.batches_of(pass_number):
            batch_loss = self._run_trl_loss(model, step, number, is_last, options)
            if not is_blank(step.batches[number]):
                loss = loss + batch_loss
        scaled: Any = loss * step.loss_scale
        if not is_last:
            scaled.detach().zero_()
        return scaled

    # Running the model

    def _run_pass(self, model: Any, step: Step, pass_number: int) -> Scores:
        """Enters the pass's scores in the step's tables, and returns those of the policy."""
        scores = self._score(model, step.passes[pass_number])
        step.policy.add(pass_number, scores)
        return scores

    def _score(self, model: Any, packed: Pass) -> Scores:
        with self._running(packed) as batch:
            targets = self._score_pass(model, batch, self._metric_names)
        scores = {LOG_PROBS: targets.logprobs, **targets.metrics}
        if "is_top1" in scores:
            scores["is_top1"] = scores["is_top1"].bool()
        if self._balances_experts:
            if targets.aux_loss is None:
                raise UsageError("This model gives no balancing loss. Set router_aux_loss_coef=0.")
            aux_loss = torch.as_tensor(targets.aux_loss).to(targets.logprobs)
            scores[AUX_LOSS] = aux_loss * bool(len(packed.sequences))
        return scores

    @contextmanager
    def _running(self, packed: Pass) -> Iterator[PackedBatch]:
        """Gives the pass's batch on the device, and lets NEFTune see it as a padded one."""
        batch = packed.batch.to(self.args.device, non_blocking=True)
        with ExitStack() as hooks:
            if self.args.neftune_noise_alpha:
                embeddings = find_models(self.model)[0].get_input_embeddings()
                before, after = _padding_hooks(batch, packed.padded_shape)
                hooks.enter_context(embeddings.register_forward_hook(before, prepend=True))
                hooks.enter_context(embeddings.register_forward_hook(after))
            yield batch

    # Running TRL's loss

    def _stand_ins(self, model: Any, step: Step, batch_number: int) -> dict[str, Any]:
        """Returns what takes the place of the trainer's attributes while TRL's loss runs."""
        outputs = ModelOutputs(step.policy.padded(batch_number))
        if not self._scores_sequences:
            outputs["label_mask"] = step.policy.masks[batch_number]

        def answer(fused_lm_head: bool = self._scores_sequences, **inputs: Any) -> Any:
            # For `compute_metrics`, TRL asks a language model for all its logits in a second call.
            return outputs if fused_lm_head else model(**inputs)

        return {"model": StandInModel(answer, self.model.training)}

    def _run_trl_loss(
        self, model: Any, step: Step, batch_number: int, logs: bool, options: dict[str, Any]
    ) -> Any:
        """Unless it `logs`, the loss runs on a copy of the trainer, and meets no other rank."""
        batch = step.batches[batch_number]
        stand_ins = self._stand_ins(model, step, batch_number)
        trainer = self
        if logs and step.gather and not self._largest_over_ranks(not is_blank(batch)):
            logs = False
        if not logs:
            trainer = copy.copy(self)
            vars(trainer)["_metrics"] = defaultdict(lambda: defaultdict(list))
            stand_ins["accelerator"] = _Gathering(self.accelerator, lambda values: values)
        elif step.gather:
            stand_ins["accelerator"] = _Gathering(self.accelerator, partial(step.gather, batch))
        with mock.patch.multiple(trainer, **stand_ins):
            return trainer._trl.compute_loss(trainer.model, dict(batch), **options)


class _Gathering:
    """An accelerator that gathers with another function."""

    def __init__(self, accelerator: Any, gather: Callable[[Tensor], Tensor]) -> None:
        self._accelerator = accelerator
        self.gather = self.gather_for_metrics = gather

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)


def _padding_hooks(batch: PackedBatch, shape: tuple[int, ...]) -> tuple[Callable, Callable]:
    """Returns a hook that pads the batch's embeddings to `shape`, and one that undoes that."""
    rows, width = shape or (len(batch.doc_ids), batch.max_seqlen)
    places = torch.arange(len(batch.input_ids), device=batch.input_ids.device)
    if rows * width != len(places):
        places = token_segments(batch).long() * width + batch.position_ids

    def pad(module: Any, args: tuple, embedded: Tensor) -> Tensor:
        padded = embedded.new_zeros(rows * width, embedded.shape[-1])
        return padded.index_copy(0, places, embedded[0]).view(rows, width, -1)

    return pad, lambda module, args, padded: padded.flatten(0, 1)[places][None]
