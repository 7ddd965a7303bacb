"""A step's scores: they come from packed passes, and are laid out as TRL's padded batches.

A score is a number that the model gives for a target, such as its log-probability. Here p is a
token of a prompt, and has no score:

    pass 0   [p p a b | p e f]            batch 0   . a b      batch 1   d .
    pass 1   [p d | p p c]         ->               . c .                e f

`StandInModel` gives TRL's loss those tables in place of running a model.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from packprep.errors import UsageError
from packprep.formats.columns import IGNORE
from packprep.formats.segments import ranges
from packprep.loader.batch import PackedBatch
from packprep.tensors import PADDING_DOC
from packprep.trainers.collated import PaddedBatch
from packprep.trl.padded import SEQUENCE_NUMBER, target_mask

# Scores by the names that TRL has for them.
Scores = dict[str, Tensor]
LOG_PROBS = "log_probs"
# A mixture of experts gives one balancing loss for a whole pass.
AUX_LOSS = "aux_loss"


@dataclass
class Pass:
    """What the model runs on at once."""

    batch: PackedBatch
    # The real segments' numbers among the step's sequences, counting through all padded batches.
    sequences: np.ndarray
    # NEFTune scales its noise by this shape, which the pass's sequences have when they are padded.
    padded_shape: tuple[int, ...] = ()

    @classmethod
    def of_numbered(cls, batch: PackedBatch) -> "Pass":
        """Takes a batch that has the column `SEQUENCE_NUMBER`."""
        return cls(batch, batch.columns[SEQUENCE_NUMBER][batch.doc_ids != PADDING_DOC].numpy())

    def count_targets(self) -> np.ndarray:
        """Returns each real segment's number of targets."""
        targets_before = functional.pad((self.batch.labels != IGNORE).cumsum(0), (1, 0))
        counts = targets_before[self.batch.cu_seqlens.long()].diff()
        return counts[self.batch.doc_ids != PADDING_DOC].numpy()


class ScoreTable:
    """One model's scores for some padded batches. Those of passes that have not run are 0."""

    def __init__(
        self, batches: list[PaddedBatch], passes: list[Pass], per_sequence: bool = False
    ) -> None:
        """`per_sequence` is for a reward model, which gives one score for each sequence."""
        if per_sequence:
            self.masks = [batch["attention_mask"][:, :1].bool() for batch in batches]
            counts = [np.ones_like(packed.sequences) for packed in passes]
        else:
            self.masks = [target_mask(batch)[:, 1:] for batch in batches]
            counts = [packed.count_targets() for packed in passes]
        # A score is stored as one vector, whose cells go through the batches' masks in order.
        self._batch_bounds = list(accumulate((int(mask.sum()) for mask in self.masks), initial=0))
        self._vectors: Scores = {}

        sizes = np.concatenate(counts)
        order = np.concatenate([packed.sequences for packed in passes]).argsort()
        first_cells = np.empty_like(sizes)
        first_cells[order] = sizes[order].cumsum() - sizes[order]
        cells = torch.from_numpy(ranges(first_cells, sizes))
        self._pass_cells = cells.split([int(count.sum()) for count in counts])
        self._aux_losses: list[Tensor] = []
        self._real_passes = max(sum(len(packed.sequences) > 0 for packed in passes), 1)

    def add(self, pass_number: int, scores: Scores) -> None:
        """Enters a pass's scores. Those of earlier passes lose their gradients."""
        self._vectors = {name: vector.detach() for name, vector in self._vectors.items()}
        self._aux_losses = [loss.detach() for loss in self._aux_losses]
        for name, values in scores.items():
            if name == AUX_LOSS:
                self._aux_losses.append(values)
                continue
            if name not in self._vectors:
                self._vectors[name] = values.new_zeros(self._batch_bounds[-1])
            cells = self._pass_cells[pass_number].to(values.device)
            self._vectors[name] = self._vectors[name].index_put((cells,), values)

    def batches_of(self, pass_number: int) -> list[int]:
        """Returns the numbers of the batches that have a score from that pass."""
        cells = self._pass_cells[pass_number].numpy()
        return np.unique(np.searchsorted(self._batch_bounds[1:], cells, side="right")).tolist()

    def padded(self, batch_number: int) -> Scores:
        """Returns the batch's scores, each in the shape of its mask."""
        cells = slice(*self._batch_bounds[batch_number : batch_number + 2])
        mask = self.masks[batch_number]
        scores = {
            name: vector.new_zeros(mask.shape).masked_scatter(mask.to(vector.device), vector[cells])
            for name, vector in self._vectors.items()
        }
        if self._aux_losses:
            scores[AUX_LOSS] = torch.stack(self._aux_losses).sum() / self._real_passes
        return scores


def score_passes(
    batches: list[PaddedBatch], passes: list[Pass], log_probs: Callable[[Pass], Tensor]
) -> ScoreTable:
    """Returns the table of every pass's `log_probs`."""
    table = ScoreTable(batches, passes)
    for number, packed in enumerate(passes):
        table.add(number, {LOG_PROBS: log_probs(packed)})
    return table


class ModelOutputs(dict):
    """Scores as attributes, as a model's outputs have them."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self:
            raise too_new_error(f"its loss reads the model's `{name}`")
        return self[name]


class StandInModel(nn.Module):
    """Takes a model's place in TRL's loss, and answers each call with `answer(**inputs)`."""

    # TRL switches checkpointing off around a reference model, and so looks for these.
    is_activation_checkpointing = is_gradient_checkpointing = False
    activation_checkpointing_disable = activation_checkpointing_enable = None
    gradient_checkpointing_disable = gradient_checkpointing_enable = None

    def __init__(self, answer: Callable[..., Any], training: bool = False) -> None:
        super().__init__()
        self.forward = answer
        self.training = training


def too_new_error(change: str) -> UsageError:
    """The error for a TRL that works in another way than the versions that packprep knows."""
    return UsageError(
        f"packprep.trl cannot work with this version of TRL, since {change}. Upgrade packprep, or "
        "run: pip install 'trl==1.21.*'"
    )
