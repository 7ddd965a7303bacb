"""What the four trainers share.

TRL's losses need only a few numbers for each target, such as its log-probability. The model gives
those for a packed batch, `Step` lays out all of a step's as one padded batch, and TRL's own
`compute_loss` runs on that table. So every mean is over the whole step, however it is divided.

Each batch has a backward pass of its own, while later batches' scores are still 0. Its gradient
is right all the same if the loss is a sum over records. Any other loss first rehearses the step.
"""

import copy
import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import datasets
import torch
from accelerate.utils import is_peft_model
from torch import Tensor
from transformers import Trainer
from trl.trainer.utils import use_adapter

from packprep.errors import UsageError
from packprep.formats.columns import IGNORE, WEIGHTS
from packprep.loader.batch import PackedBatch
from packprep.loader.dataset import source_of
from packprep.loader.source import RowLayout
from packprep.tensors import PADDING_DOC
from packprep.trainers.fit import fit_model
from packprep.trainers.resuming import check_resuming
from packprep.trl import settings
from packprep.trl.epochs import Epochs
from packprep.trl.replay import Alone, Replay
from packprep.trl.step import AUX_LOSS, Outline, Scores, Step, detached

# The reference model's log-probabilities, among a batch's scores
REFERENCE = "reference"
_PER_TARGET = ("log_probs", "entropy", "mean_logits", "is_top1", "log_sum_sq_probs")


class PackedTrainer:
    """Comes before one of TRL's trainers, among a class's bases."""

    loss_is_scaled_for_ga = True
    _has_reference = False
    # Set by TRL's trainer
    args: Any
    model: Any
    model_wrapped: Any
    ref_model: Any
    is_fsdp_enabled: bool
    processing_class: Any
    accelerator: Any
    _metrics: dict[str, dict[str, list]]
    _train_batch_size: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        initialize: Any = super().__init__
        given = inspect.signature(initialize).bind(*args, **kwargs).arguments
        settings.check_arguments(given)
        train: Any = given.get("train_dataset")
        held_out = given.get("eval_dataset")
        every = [train, *(held_out.values() if isinstance(held_out, dict) else [held_out])]
        layouts = [self._layout(own) for own in every if own is train or own is not None]
        # TRL insists on its own kind of dataset, but only until its constructor ends.
        stand_in = datasets.Dataset.from_dict({"input_ids": [[0]]})
        given["train_dataset"] = stand_in
        given["eval_dataset"] = None if held_out is None else stand_in
        initialize(**given)
        self.train_dataset, self.eval_dataset = train, held_out
        settings.check_parallelism(self)
        check_resuming(self)
        for layout in layouts:
            self._check_layout(layout)
        settings.check_lengths(self.args, train)
        fit_model(self.model, self.processing_class, [own for own in every if own is not None])
        if (reference := getattr(self, "ref_model", None)) is not None:
            fit_model(reference, None, ())

    # What a trainer supplies

    def _check_layout(self, layout: RowLayout) -> None:
        """Refuses a dataset that this trainer would learn wrongly."""
        if WEIGHTS in layout.features:
            raise UsageError(
                f"{type(self).__name__}'s loss has no place for this dataset's loss weights. "
                "Build it without them."
            )

    def _outline(self, batch: PackedBatch) -> Outline:
        real = batch.doc_ids != PADDING_DOC
        bounds = batch.cu_seqlens.long()
        targets = torch.nn.functional.pad((batch.labels != IGNORE).cumsum(0), (1, 0))[bounds].diff()
        tokens = batch.position_ids[bounds[1:][real] - 1] + 1
        return Outline(targets[real], int(tokens.sum()))

    def _score(self, model: Any, batch: PackedBatch) -> Scores:
        balanced = getattr(self, "aux_loss_enabled", False)
        outputs = self._forward(model, batch, **{"output_router_logits": True} if balanced else {})
        targets = outputs.label_mask
        scores = {name: outputs[name][targets] for name in _PER_TARGET if name in outputs}
        if balanced:  # A batch of padding has none.
            scores[AUX_LOSS] = outputs.aux_loss[None][: int((batch.doc_ids != PADDING_DOC).any())]
        return scores

    def _couples_records(self) -> bool:
        """Whether one record's gradient depends on another's scores."""
        return False

    def _begin(self, model: Any, step: Step) -> None:
        """Runs on every rank, before the step's loss is first computed."""

    def _padded(self, step: Step) -> tuple[Scores, dict[str, Any]]:
        """The outputs and inputs of the padded batch that TRL's loss is to see."""
        raise NotImplementedError

    # Data

    def _layout(self, dataset: Any) -> RowLayout:
        return source_of(dataset, f"packprep's {type(self).__name__}").layout

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return dataset

    def _shuffles(self) -> bool:
        return self.args.train_sampling_strategy == "random"

    def _epochs(self, dataset: Any, **options: Any) -> Epochs:
        args = self.args
        options |= {
            "rank": args.process_index,
            "world_size": args.world_size,
            "num_workers": args.dataloader_num_workers,
            "prefetch_factor": args.dataloader_prefetch_factor or 2,
            "pin_memory": args.dataloader_pin_memory and args.device.type == "cuda",
        }
        return Epochs(dataset, options)

    def get_train_dataloader(self) -> Epochs:
        args = self.args
        return self._epochs(
            self.train_dataset,
            rows_per_batch=self._train_batch_size,
            accumulation_steps=args.gradient_accumulation_steps,
            seed=args.seed if args.data_seed is None else args.data_seed,
            shuffle=self._shuffles(),
            drop_last=args.dataloader_drop_last,
        )

    def get_resumed_dataloader(self, dataloader: Epochs, num_batches: int) -> Epochs:
        return replace(dataloader, batches_done=num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Epochs:
        if eval_dataset is None or isinstance(eval_dataset, str):
            own: Any = self.eval_dataset
            eval_dataset = own if eval_dataset is None else own[eval_dataset]
        self._check_layout(self._layout(eval_dataset))
        settings.check_lengths(self.args, eval_dataset)
        return self._epochs(eval_dataset, rows_per_batch=self.args.eval_batch_size, shuffle=False)

    def get_test_dataloader(self, test_dataset: Any) -> None:
        raise UsageError("A packed trainer makes no predictions. Use evaluate(), or the model.")

    # Training

    def get_batch_samples(
        self, epoch_iterator: Iterator[dict[str, Any]], num_batches: int, device: torch.device
    ) -> tuple[list[dict[str, Any]], None]:
        samples = [next(epoch_iterator) for _ in range(num_batches)]
        batches = [sample["batch"] for sample in samples]
        step = Step(list(map(self._outline, batches)), self.args.process_index, device)
        shared = {"step": step, "batches": batches}
        return [own | shared | {"index": n} for n, own in zip(step.own, samples, strict=True)], None

    def compute_loss(self, model: Any, inputs: dict[str, Any], **unused: Any) -> Tensor:
        """Its gradient is this batch's share. Its value is 0, or for a step's last the step's."""
        step, index = inputs["step"], inputs["index"]
        if index == step.own[0]:
            self._begin(model, step)
            if self._couples_records() and len(step.own) > 1:
                with torch.no_grad():
                    for number, batch in zip(step.own, inputs["batches"], strict=True):
                        step.scores[number] = self._all_scores(model, batch, {})
                step.share()
        step.scores[index] = scores = self._all_scores(model, inputs["batch"], step.scores[index])
        if last := index == step.own[-1]:
            step.share()
        if step.tokens:
            loss = self._trl_loss(step, log=last)
        else:  # Every document was excluded.
            loss = torch.stack([own.sum() for own in scores.values() if own.requires_grad]).sum()
        step.scores[index] = detached(scores)
        # The ranks' gradients will be averaged, and it is their sum that is wanted.
        return (loss - loss.detach()) * self.args.world_size + (loss.detach() if last else 0)

    def _all_scores(self, model: Any, batch: PackedBatch, rehearsed: Scores) -> Scores:
        batch = batch.to(self.args.device, non_blocking=True)
        if self._has_reference and not rehearsed:
            rehearsed = {REFERENCE: self._reference_log_probs(batch)}
        return rehearsed | self._score(model, batch)

    def _forward(self, model: Any, batch: PackedBatch, **options: Any) -> Any:
        inputs = replace(batch, loss_weights=None).for_transformers(self.model.config)
        inputs["labels"] = batch.labels[None]  # The head scores rejected answers too.
        return model(**inputs, **options, fused_lm_head=True)

    @torch.no_grad()
    def _reference_log_probs(self, batch: PackedBatch) -> Tensor:
        model = self.ref_model
        adapters: Any = nullcontext()
        if model is None and is_peft_model(self.model):
            model, inner = self.model, self.accelerator.unwrap_model(self.model)
            adapters = use_adapter(inner, "ref" if "ref" in inner.peft_config else None)
        with adapters:
            outputs = self._forward(model, batch)
        return outputs.log_probs[outputs.label_mask]

    def _trl_loss(self, step: Step, log: bool) -> Tensor:
        outputs, inputs = self._padded(step)
        # TRL reads this mask only to count tokens.
        inputs["attention_mask"] = torch.tensor([step.tokens], device=step.device)
        view: Any = copy.copy(self)
        view.accelerator = Alone(step.device)
        view.model = Replay(outputs, self.model.training)
        if self._has_reference:
            view.ref_model = Replay({"log_probs": outputs[REFERENCE]})
        if not log:
            view._metrics = defaultdict(lambda: defaultdict(list))
        trl_trainer: Any = super(PackedTrainer, view)
        loss = trl_trainer.compute_loss(view.model, inputs)
        if log:
            self._total_train_tokens = view._total_train_tokens
        return loss

    # Evaluation, which takes the whole dataset as one step

    def evaluation_loop(
        self, dataloader: Epochs, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> Any:
        self._evaluated: list[tuple[Any, Outline, Scores]] = []
        loop: Any = Trainer.evaluation_loop
        output = loop(self, dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        if (
            self.args.world_size > 1
            and self.model_wrapped is self.model
            and not self.is_fsdp_enabled
        ):
            # With this mark, a later train() would skip DDP, and each rank would learn alone.
            vars(self.model).pop("_is_accelerate_prepared", None)
        (model, *_), outlines, scores = zip(*self._evaluated, strict=True)
        self._evaluated = []
        step = Step(list(outlines), self.args.process_index, torch.device("cpu"))
        step.scores[step.own.start : step.own.stop] = scores
        step.share()
        if not step.tokens:
            raise UsageError("Every document of the evaluation dataset is excluded.")
        self._begin(model, step)
        output.metrics[f"{metric_key_prefix}_loss"] = self._trl_loss(step, log=True).item()
        return output

    @torch.no_grad()
    def prediction_step(
        self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> tuple[None, None, None]:
        scores = self._all_scores(model, inputs["batch"], {})
        self._evaluated.append((model, self._outline(inputs["batch"]), detached(scores, "cpu")))
        return None, None, None


def require_pairs(trainer: object, layout: RowLayout) -> None:
    if not layout.pairs:
        raise UsageError(
            f"{type(trainer).__name__} needs pairs, and this dataset holds none. Build it from "
            "records with `chosen` and `rejected`."
        )
