"""The real segments that a model is checked on."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from packprep.errors import PackprepError, UsageError
from packprep.loader.assemble import assemble
from packprep.loader.batch import PackedBatch
from packprep.loader.source import Row, RowSource

_FEWEST_SEGMENTS, _MOST_SEGMENTS = 4, 16


def row_with_longest_segment(source: RowSource) -> Row:
    # Long segments are in the rows that cost the most attention.
    row_ids = source.row_ids(np.arange(min(len(source), 2**20)), None)
    dearest = row_ids[np.argsort(source.row_counts(row_ids)["squared_lengths"])[-256:]]
    return max(map(source.read_row, sorted(dearest.tolist())), key=lambda row: row.lengths.max())


def sample_batch(source: RowSource, long_row: Row, max_tokens: int, longest: int) -> PackedBatch:
    """Segments of real rows, in their order, cut to fit the budget of tokens."""
    if max_tokens < 2 * _MOST_SEGMENTS:
        raise UsageError(f"max_tokens is {max_tokens}. Give {2 * _MOST_SEGMENTS} or more.")
    pieces: list[Row] = []
    # A dataset of under four segments comes round again.
    for row_id in source.row_ids(np.arange(_FEWEST_SEGMENTS), (0,)).tolist():
        pieces += _segments(source.read_row(row_id))
        if len(pieces) >= _FEWEST_SEGMENTS:
            break
    pieces = pieces[:_MOST_SEGMENTS]
    # Windows, chunks and scaled positions act only on long segments.
    extreme = max(_segments(long_row), key=lambda piece: len(piece.input_ids))
    if len(extreme.input_ids) > max(len(piece.input_ids) for piece in pieces):
        pieces = [*pieces[: _MOST_SEGMENTS - 1], extreme]

    cut = min(longest, max_tokens)
    while sum(min(len(piece.input_ids), cut) for piece in pieces) > max_tokens:
        cut -= 1
    # From the end, where a chat's targets are.
    pieces = [
        piece._replace(
            input_ids=piece.input_ids[-cut:],
            lengths=piece.lengths.clip(max=cut),
            loss_mask=None if piece.loss_mask is None else piece.loss_mask[-cut:],
        )
        for piece in pieces
    ]
    batch = assemble(pieces, replace(source.layout, labelled=False))
    if batch.num_targets == 0:
        raise PackprepError("The sampled rows have no targets, so there is no loss to compare.")
    return batch


def _segments(row: Row) -> Iterator[Row]:
    for number, (start, stop) in enumerate(pairwise([0, *row.lengths.cumsum()])):
        mask = None if row.loss_mask is None else row.loss_mask[start:stop]
        yield Row(
            row.input_ids[start:stop], row.lengths[[number]], row.doc_ids[[number]], mask, None
        )
