"""Per-segment log-probabilities: what preference losses are made from."""

import torch
from torch import Tensor
from torch.nn import functional

from packprep.errors import UsageError
from packprep.formats.columns import IGNORE
from packprep.loader.batch import PackedBatch
from packprep.tensors import shifted_labels, token_segments


def segment_logprobs(logits: Tensor, batch: PackedBatch) -> Tensor:
    """[S]: the summed log-probability of each segment's targets; 0 for padding.

    `logits` are the model's for `batch`, unshifted: [T, vocabulary] or [1, T, vocabulary].
    Loss weights do not enter a log-probability.
    """
    tokens = len(batch.labels)
    if logits.shape[:-1] not in ((tokens,), (1, tokens)):
        raise UsageError(
            f"logits are {tuple(logits.shape)}, but the batch has {tokens} tokens. "
            "Pass the model's whole output for this batch, unshifted."
        )
    logits = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    following = shifted_labels(batch).to(logits.device)
    losses = functional.cross_entropy(logits, following, ignore_index=IGNORE, reduction="none")
    segments = token_segments(batch).to(logits.device)
    return losses.new_zeros(len(batch.doc_ids)).index_add(0, segments, -losses)
