"""The real segments that a model is checked on."""

import numpy as np

from packprep.errors import PackprepError, UsageError
from packprep.formats.segments import take
from packprep.loader.assemble import assemble
from packprep.loader.batch import PackedBatch
from packprep.loader.source import RowSource

_FEWEST_SEGMENTS, _MOST_SEGMENTS = 4, 16


def longest_segment(source: RowSource) -> tuple[int, int]:
    """Its length, and its row."""
    # Long segments are in the rows that cost the most attention.
    row_ids = source.row_ids(np.arange(min(len(source), 2**20)), None)
    dearest = row_ids[np.argsort(source.row_counts(row_ids)["squared_lengths"])[-256:]]
    found = (
        (int(source.read_rows([row])[0].lengths.max()), row) for row in sorted(dearest.tolist())
    )
    return max(found, key=lambda pair: pair[0])


def sample_batch(source: RowSource, long_row: int, max_tokens: int, longest: int) -> PackedBatch:
    """Segments of real rows, in their order, cut to fit the budget of tokens."""
    if max_tokens < 2 * _MOST_SEGMENTS:
        raise UsageError(f"max_tokens is {max_tokens}. Give {2 * _MOST_SEGMENTS} or more.")
    # A dataset of under four segments comes round again.
    row_ids = source.row_ids(np.arange(_FEWEST_SEGMENTS), (0,))
    counts = source.row_counts(row_ids)["segments"].cumsum()
    last = int(np.searchsorted(counts, _FEWEST_SEGMENTS))
    pool = source.read_rows([*row_ids[: last + 1].tolist(), long_row])[0]
    chosen = np.arange(min(counts[last], _MOST_SEGMENTS))
    # Windows, chunks and scaled positions act only on long segments.
    extreme = counts[last] + pool.lengths[counts[last] :].argmax()
    if pool.lengths[extreme] > pool.lengths[chosen].max():
        chosen = np.append(chosen[: _MOST_SEGMENTS - 1], extreme)

    cut = min(longest, max_tokens)
    while pool.lengths[chosen].clip(max=cut).sum() > max_tokens:
        cut -= 1
    # From the end, where a chat's targets are.
    lengths = pool.lengths[chosen].clip(max=cut)
    pieces = take(pool, chosen, pool.lengths.cumsum()[chosen] - lengths, lengths)
    batch = assemble(pieces, source.layout)
    if batch.num_targets == 0:
        raise PackprepError("The sampled rows have no targets, so there is no loss to compare.")
    return batch
