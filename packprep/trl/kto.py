"""KTO, on records with a label or on pairs.

Its loss is centred on an estimate of the KL divergence, from prompts with the wrong completions.
TRL gives each prompt the completion of the record before it. So does this, over the whole step:

    p0 c0, p1 c1, p2 c2   ->   p0 c2, p1 c0, p2 c1
"""

import zlib
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import trl
from accelerate.utils import gather_object
from torch import Tensor

from packprep.errors import UsageError
from packprep.formats.columns import DOC_IDS, DOC_OFFSETS, IGNORE, IMAGES, INPUT_IDS, LOSS_MASK
from packprep.formats.segments import Segments
from packprep.loader.assemble import assemble
from packprep.loader.batch import PackedBatch
from packprep.loader.source import RowLayout
from packprep.tensors import PADDING_DOC, sequence_places
from packprep.trl.base import PackedTrainer
from packprep.trl.replay import completions
from packprep.trl.step import Outline, Scores, Step

# Ids, and whether each is a target
Sequence = tuple[np.ndarray, np.ndarray]
_WITHOUT_KL = "apo_zero_unpaired"


class KTOTrainer(PackedTrainer, trl.KTOTrainer):
    """`trl.KTOTrainer`, with packprep datasets of labelled records, or of pairs."""

    _has_reference = True

    def __init__(
        self, model: Any, ref_model: Any = None, args: Any = None, *rest: Any, **kwargs: Any
    ) -> None:
        if args is None:
            super().__init__(model, ref_model, args, *rest, **kwargs)
            return
        # For its KL term TRL demands batches of two or more, but here a row holds many records.
        loss_type, args.loss_type = args.loss_type, _WITHOUT_KL
        try:
            super().__init__(model, ref_model, args, *rest, **kwargs)
        finally:
            args.loss_type = loss_type
        self.loss_type, self.calculate_KL = loss_type, loss_type != _WITHOUT_KL

    def get_train_dataloader(self) -> Any:
        args, layout = self.args, self._layout(self.train_dataset)
        self._check_layout(layout)
        rows = self._train_batch_size * args.gradient_accumulation_steps * args.world_size
        if self.calculate_KL and rows == 1:
            raise UsageError(
                "KTO's KL term needs two records a step, and a row may hold only one. Raise "
                "per_device_train_batch_size or gradient_accumulation_steps."
            )
        return super().get_train_dataloader()

    def _check_layout(self, layout: RowLayout) -> None:
        if not (layout.labelled or layout.pairs):
            raise UsageError(
                "KTOTrainer needs to know which answers are desirable. Build the dataset from "
                "records with a `label`, or with `chosen` and `rejected`."
            )
        if IMAGES in layout.features and self.calculate_KL:
            raise UsageError(
                "KTO's KL term needs mismatched records, which packprep cannot make of images. "
                f"Use loss_type={_WITHOUT_KL!r}, which has no such term."
            )
        super()._check_layout(layout)

    def _shuffles(self) -> bool:
        return True  # TRL's default is "sequential", but over a dataset that it has shuffled.

    def _outline(self, batch: PackedBatch) -> Outline:
        outline = super()._outline(batch)
        if batch.desirable is None:
            labels = torch.arange(len(outline.lengths)) % 2 == 0
        else:
            labels = batch.desirable[batch.doc_ids != PADDING_DOC]
        sequences = _whole_sequences(batch) if self.calculate_KL else []
        return replace(
            outline, columns={"label": labels}, sequences=sequences, seq_len=batch._seq_len
        )

    @torch.no_grad()
    def _begin(self, model: Any, step: Step) -> None:
        if not self.calculate_KL:
            return
        seq_len = max(outline.seq_len for outline in step.outlines)
        wrong = mismatched([own for outline in step.outlines for own in outline.sequences], seq_len)
        starts = [0, *accumulate(len(outline.sequences) for outline in step.outlines)]
        ratio = 0.0
        for index in step.own:  # As many calls on each rank, which sharded models need.
            batch = _batch_of(wrong[starts[index] : starts[index + 1]], seq_len).to(
                self.args.device
            )
            reference, outputs = self._reference_log_probs(batch), self._forward(model, batch)
            ratio += (outputs.log_probs[outputs.label_mask] - reference).sum().item()
        step.kl = sum(gather_object([ratio])) / max(len(wrong), 1)

    def _padded(self, step: Step) -> tuple[Scores, dict[str, Any]]:
        inputs = completions(step.mask.char()) | {"label": step.column("label")}
        return step.tables(), inputs | {"kl": torch.tensor([step.kl], device=step.device)}

    def _compute_kl_logps(self, model: Any, batch: dict[str, Any]) -> Tensor:
        """TRL takes the mean of the policy's less the reference's, and that is known already."""
        return batch["kl"] * (model is self.model)


def mismatched(sequences: list[Sequence], seq_len: int) -> list[Sequence]:
    """Each prompt with another's completion, cut to `seq_len`."""
    # Neighbours in a row often share their prompt. A hash parts them, wherever they were packed.
    order = sorted(range(len(sequences)), key=lambda n: zlib.crc32(sequences[n][0].tobytes()))
    donors = dict(zip(order, order[-1:] + order[:-1], strict=True))
    starts = [int(mask.argmax()) if mask.any() else len(mask) for _, mask in sequences]

    def joined(own: int, part: int) -> np.ndarray:
        prompt, other = sequences[own][part][: starts[own]], donors[own]
        return np.concatenate([prompt, sequences[other][part][starts[other] :]])[:seq_len]

    return [(joined(n, 0), joined(n, 1)) for n in range(len(sequences))]


def _whole_sequences(batch: PackedBatch) -> list[Sequence]:
    """Those of the real segments, each with its prefix."""
    masks = (batch.labels != IGNORE).split(batch.cu_seqlens.diff().tolist())
    return [
        (batch.input_ids[places].numpy(), np.pad(mask.numpy(), (len(places) - len(mask), 0)))
        for places, mask, doc in zip(sequence_places(batch), masks, batch.doc_ids, strict=True)
        if doc != PADDING_DOC
    ]


def _batch_of(sequences: list[Sequence], seq_len: int) -> PackedBatch:
    ids, masks = zip(*sequences, (np.zeros(0, np.int64), np.zeros(0, bool)), strict=True)
    lengths = np.array([len(own) for own, _ in sequences], np.int64)
    per_token = {INPUT_IDS.name: np.concatenate(ids), LOSS_MASK.name: np.concatenate(masks)}
    per_segment = {name: np.zeros_like(lengths) for name in (DOC_IDS.name, DOC_OFFSETS.name)}
    layout = RowLayout(seq_len=seq_len, align=1, max_segments=1, pairs=False, labelled=False)
    return assemble(Segments(lengths, per_token, per_segment), layout)
