"""One context-parallel rank's share of a batch."""

import operator

import torch

from packprep.errors import UsageError
from packprep.formats.columns import IGNORE, WEIGHTS
from packprep.parallel.layouts import chunk_order, misaligned, padded_bounds, segment_multiple
from packprep.tensors import (
    PADDING_DOC,
    BatchTensors,
    PartTensors,
    pad_to_multiple,
    refuse_features,
    shifted_labels,
)


def cut_part(batch: BatchTensors, rank: int, world_size: int, layout: str) -> PartTensors:
    refuse_features(batch, "Context parallelism", but=(WEIGHTS,))
    multiple = segment_multiple(layout, world_size)
    if not 0 <= operator.index(rank) < world_size:
        raise UsageError(f"rank is {rank}, but must be from 0 to world_size - 1, {world_size - 1}.")
    if layout == "contiguous":
        whole = pad_to_multiple(batch, world_size)
        tokens = len(whole.input_ids) // world_size
        order = torch.arange(len(whole.input_ids), device=batch.input_ids.device)
        bounds = (whole.cu_seqlens - rank * tokens).clamp(0, tokens)
        most = min(whole.max_seqlen, tokens)
    else:
        whole, tokens = batch, len(batch.input_ids) // world_size
        bounds = padded_bounds(batch.cu_seqlens, batch.align)
        if (bounds % multiple).any():
            raise misaligned(layout, world_size, batch.align)
        order, bounds = chunk_order(bounds, layout, world_size), bounds // world_size
        most = (batch.max_seqlen + -batch.max_seqlen % batch.align) // world_size
    if not batch.static_shapes:  # Some kernels fail on empty segments.
        bounds = bounds.unique_consecutive()
        most = int(bounds.diff().max())

    own = order[rank * tokens : (rank + 1) * tokens]
    segments = torch.searchsorted(whole.cu_seqlens[1:], own, right=True)
    labels = shifted_labels(whole)[own]
    return PartTensors(
        input_ids=whole.input_ids[own],
        position_ids=whole.position_ids[own],
        shift_labels=labels,
        token_doc_ids=segments.masked_fill(whole.doc_ids[segments] == PADDING_DOC, PADDING_DOC),
        cu_seqlens=bounds,
        max_seqlen=most,
        num_targets=int((labels != IGNORE).sum()),
        batch=batch,
        rank=rank,
        world_size=world_size,
        layout=layout,
        _order=order,
    )
