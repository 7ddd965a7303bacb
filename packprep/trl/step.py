"""An optimizer step's scores, from every batch on every rank, laid out as TRL's one padded batch.

batch 0   [p p a b | p p c]          a  b
batch 1   [p d | p e f]        ->    c  0       p is a prompt's token, and has no score
                                     d  0
                                     e  f
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor

# What the model said of one batch, by name. Each is flat, with a value for each cell of the table.
Scores = dict[str, Tensor]
# The exception: an expert balancing loss is one value for the batch.
AUX_LOSS = "aux_loss"


@dataclass(frozen=True)
class Outline:
    """What is known of a batch before the model has run."""

    # How many scores each of its rows of the table has
    lengths: Tensor
    # As TRL counts them: without padding, and with every prefix written out.
    tokens: int
    # A value for each row, such as KTO's label
    columns: dict[str, Tensor] = field(default_factory=dict)
    # For KTO, which recombines them: each row's ids and mask, and the most that it may have
    sequences: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    seq_len: int = 0


class Step:
    """Every rank makes one at the same time, with the same number of batches."""

    def __init__(self, own: list[Outline], rank: int, device: torch.device) -> None:
        self.outlines: list[Outline] = gather_object(own)
        self.own = range(rank * len(own), (rank + 1) * len(own))
        self.device = device
        self.scores: list[Scores] = [{} for _ in self.outlines]
        self.kl = 0.0  # KTO's estimate
        self.tokens = sum(outline.tokens for outline in self.outlines)
        lengths = torch.cat([outline.lengths for outline in self.outlines]).to(device)
        width = max([1, *lengths.tolist()])
        self.mask = torch.arange(width, device=device) < lengths[:, None]

    def share(self) -> None:
        """Gives every rank all scores so far. This rank's own keep their graph."""
        own = slice(self.own.start, self.own.stop)
        kept = self.scores[own]
        self.scores = gather_object([detached(scores, "cpu") for scores in kept])
        self.scores[own] = kept

    def column(self, name: str) -> Tensor:
        return torch.cat([outline.columns[name] for outline in self.outlines]).to(self.device)

    def tables(self) -> Scores:
        """Each score as [rows, width]. Those of a batch that has not run are 0."""
        known = {name: own for scores in self.scores for name, own in scores.items()}
        return {name: self._table(name, example.dtype) for name, example in known.items()}

    def _table(self, name: str, dtype: torch.dtype) -> Tensor:
        pieces = []
        for outline, scores in zip(self.outlines, self.scores, strict=True):
            if name in scores:
                pieces.append(scores[name].to(self.device))
            else:
                count = bool(outline.tokens) if name == AUX_LOSS else outline.lengths.sum()
                pieces.append(torch.zeros(int(count), dtype=dtype, device=self.device))
        values = torch.cat(pieces)
        if name == AUX_LOSS:
            return values.mean()
        return values.new_zeros(self.mask.shape).masked_scatter(self.mask, values)


def detached(scores: Scores, device: torch.device | str | None = None) -> Scores:
    return {name: own.detach().to(device) for name, own in scores.items()}
