"""A batch as a rectangle, for trainers that take rows with segment numbers.

rows           [a b c | d e]    [f g h i]         with a seq_len of 6:
input_ids       a b c d e 0      f g h i 0 0
position_ids    0 1 2 0 1 0      0 1 2 3 0 0
segment_ids     1 1 1 2 2 0      1 1 1 1 0 0
"""

import torch
from torch import Tensor
from torch.nn import functional

from packprep.adapters.supervised import refuse_preferences
from packprep.errors import UsageError
from packprep.formats.columns import IGNORE
from packprep.tensors import PADDING_DOC, BatchTensors, refuse_features, token_segments


def padded_rows(batch: BatchTensors) -> dict[str, Tensor]:
    refuse_features(batch, "as_rows")
    refuse_preferences("A trainer of rows", batch.pairs, batch.desirable is not None)
    if not batch._seq_len:
        raise UsageError("This batch does not know its rows. Take it from a dataset or a loader.")
    device = batch.input_ids.device
    # Each row's first segment, and each real token's segment and row
    firsts = torch.tensor((0, *batch._rows), device=device).cumsum(0)
    real = batch.doc_ids != PADDING_DOC
    (tokens,) = real[token_segments(batch)].nonzero(as_tuple=True)
    segments = token_segments(batch)[tokens].long()
    rows = torch.searchsorted(firsts, segments, right=True) - 1
    places = tokens - batch.cu_seqlens[firsts[rows]]
    before = functional.pad(real.cumsum(0), (1, 0))

    def spread(values: Tensor, padding: int = 0) -> Tensor:
        grid = values.new_full((len(batch._rows), batch._seq_len), padding)
        return grid.index_put_((rows, places), values)

    return {
        "input_ids": spread(batch.input_ids[tokens]),
        "labels": spread(batch.labels[tokens], IGNORE),
        "position_ids": spread(batch.position_ids[tokens]),
        "segment_ids": spread(before[segments] - before[firsts[rows]] + 1),
    }
