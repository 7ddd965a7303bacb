"""The real segments that a model is checked on."""

import numpy as np

from packprep.errors import PackprepError, UsageError
from packprep.formats.segments import take
from packprep.loader.assemble import assemble
from packprep.loader.batch import PackedBatch
from packprep.loader.source import RowSource

_FEWEST_OTHERS, _FEWEST_TOKENS = 3, 32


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
    """Segments of real rows, then the longest one, cut to fit the budget of tokens."""
    if max_tokens < _FEWEST_TOKENS:
        raise UsageError(f"max_tokens is {max_tokens}. Give {_FEWEST_TOKENS} or more.")
    # A dataset of very few rows comes round again.
    row_ids = source.row_ids(np.arange(max(min(len(source), max_tokens), _FEWEST_OTHERS)), (0,))
    counts = source.row_counts(row_ids)
    rows = max(int(np.searchsorted(counts["tokens"].cumsum(), max_tokens)) + 1, _FEWEST_OTHERS)
    pool = source.read_rows([*row_ids[:rows].tolist(), long_row])[0]
    others = int(counts["segments"][:rows].sum())
    # Windows, chunks and scaled positions act only on long segments.
    extreme = others + pool.lengths[others:].argmax()
    cut = min(longest, max_tokens // 2)
    room = max_tokens - min(pool.lengths[extreme], cut)
    fitting = np.searchsorted(pool.lengths[:others].clip(max=cut).cumsum(), room, side="right")
    chosen = np.append(np.arange(max(int(fitting), _FEWEST_OTHERS)), extreme)

    while pool.lengths[chosen].clip(max=cut).sum() > max_tokens:
        cut -= 1
    # From the end, where a chat's targets are.
    lengths = pool.lengths[chosen].clip(max=cut)
    pieces = take(pool, chosen, pool.lengths.cumsum()[chosen] - lengths, lengths)
    batch = assemble(pieces, source.layout)
    if batch.num_targets == 0:
        raise PackprepError("The sampled rows have no targets, so there is no loss to compare.")
    return batch
