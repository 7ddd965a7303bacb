"""The real segments that a model is checked on."""

import numpy as np

from packprep.errors import PackprepError, UsageError
from packprep.formats.segments import Segments, join, take
from packprep.loader.assemble import assemble
from packprep.loader.batch import PackedBatch
from packprep.loader.source import RowSource

_FEWEST_SEGMENTS, _MOST_SEGMENTS = 4, 16


def row_with_longest_segment(source: RowSource) -> Segments:
    # Long segments are in the rows that cost the most attention.
    row_ids = source.row_ids(np.arange(min(len(source), 2**20)), None)
    dearest = row_ids[np.argsort(source.row_counts(row_ids)["squared_lengths"])[-256:]]
    return max(map(source.read_row, sorted(dearest.tolist())), key=lambda row: row.lengths.max())


def sample_batch(
    source: RowSource, long_row: Segments, max_tokens: int, longest: int
) -> PackedBatch:
    """Segments of real rows, in their order, cut to fit the budget of tokens."""
    if max_tokens < 2 * _MOST_SEGMENTS:
        raise UsageError(f"max_tokens is {max_tokens}. Give {2 * _MOST_SEGMENTS} or more.")
    rows: list[Segments] = []
    # A dataset of under four segments comes round again.
    for row_id in source.row_ids(np.arange(_FEWEST_SEGMENTS), (0,)).tolist():
        if sum(len(row.lengths) for row in rows) < _FEWEST_SEGMENTS:
            rows.append(source.read_row(row_id))
    pool = join([*rows, long_row], source.layout.columns)
    usual = len(pool.lengths) - len(long_row.lengths)
    chosen = np.arange(min(usual, _MOST_SEGMENTS))
    # Windows, chunks and scaled positions act only on long segments.
    if long_row.lengths.max() > pool.lengths[chosen].max():
        chosen = np.append(chosen[: _MOST_SEGMENTS - 1], usual + long_row.lengths.argmax())

    cut = min(longest, max_tokens)
    while pool.lengths[chosen].clip(max=cut).sum() > max_tokens:
        cut -= 1
    # From the end, where a chat's targets are.
    lengths = pool.lengths[chosen].clip(max=cut)
    pieces = take(pool, chosen, pool.lengths.cumsum()[chosen] - lengths, lengths)
    batch = assemble([pieces], source.layout)
    if batch.num_targets == 0:
        raise PackprepError("The sampled rows have no targets, so there is no loss to compare.")
    return batch
