"""A batch as a rectangle, for trainers that take rows with segment numbers.

rows           [a b c | d e]    [f g h i]         with a seq_len of 6:
input_ids       a b c d e 0      f g h i 0 0
position_ids    0 1 2 0 1 0      0 1 2 3 0 0
segment_ids     1 1 1 2 2 0      1 1 1 1 0 0
"""

from itertools import accumulate, count, pairwise

import numpy as np
import torch
from torch import Tensor

from packprep.errors import UsageError
from packprep.formats.columns import IGNORE
from packprep.formats.contents import refuse_contents
from packprep.tensors import PADDING_DOC, BatchTensors, batch_contents

_NAMES = ("input_ids", "labels", "position_ids", "segment_ids")
# What each of those holds where there is no real token.
_PADDING = np.array([[0], [IGNORE], [0], [0]])


def padded_rows(batch: BatchTensors) -> dict[str, Tensor]:
    """The ids, labels, positions and segment numbers, each as [rows, seq_len]."""
    refuse_contents("as_rows", batch_contents(batch))
    if not batch._seq_len:
        raise UsageError("This batch does not know its rows. Take it from a dataset or a loader.")
    # This runs for every batch, and a call to NumPy costs a fraction of one to torch.
    bounds = batch.cu_seqlens.numpy(force=True)
    row_bounds = list(accumulate(batch._rows, initial=0))
    numbers = _number_segments(batch.doc_ids.tolist(), row_bounds)
    segment_ids = np.array(numbers, np.int64).repeat(bounds[1:] - bounds[:-1])
    columns = [batch.input_ids, batch.labels, batch.position_ids]

    rows, seq_len = len(batch._rows), batch._seq_len
    if all(numbers) and len(segment_ids) == rows * seq_len:
        # Most rows are full, and copying them would take as long as loading them did.
        rectangles = [values.view(rows, seq_len) for values in columns]
        rectangles.append(torch.from_numpy(segment_ids.reshape(rows, seq_len)))
    else:
        arrays = [*(values.numpy(force=True) for values in columns), segment_ids]
        padded = _pad_rows(arrays, bounds.take(row_bounds).tolist(), seq_len)
        if not all(numbers):
            np.copyto(padded, _PADDING[:, None], where=padded[-1] == 0)
        rectangles = list(map(torch.from_numpy, padded))
    if not batch.input_ids.is_cpu:
        rectangles = [values.to(batch.input_ids.device) for values in rectangles]
    return dict(zip(_NAMES, rectangles, strict=True))


def _number_segments(doc_ids: list[int], row_bounds: list[int]) -> list[int]:
    """Counts the real segments of each row from 1. Padding gets 0."""
    numbers = []
    for first, last in pairwise(row_bounds):
        counter = count(1)
        numbers += [0 if doc == PADDING_DOC else next(counter) for doc in doc_ids[first:last]]
    return numbers


def _pad_rows(columns: list[np.ndarray], bounds: list[int], seq_len: int) -> np.ndarray:
    """Returns [columns, rows, seq_len]. Row r has the tokens `bounds[r]:bounds[r + 1]`."""
    padded = np.empty((len(columns), len(bounds) - 1, seq_len), np.int64)
    for row, (start, stop) in enumerate(pairwise(bounds)):
        tokens = min(stop - start, seq_len)  # Filler may run on past the last row's end.
        for index, values in enumerate(columns):
            padded[index, row, :tokens] = values[start : start + tokens]
        padded[:, row, tokens:] = _PADDING
    return padded
