"""The real segments that a model is checked on."""

import numpy as np

from packprep.errors import PackprepError, UsageError
from packprep.formats.columns import IMAGE_IDS, IMAGES, PREFIX_LENGTHS, SHARED_PREFIXES
from packprep.formats.segments import Segments, ranges, starts_of, take
from packprep.loader.assemble import assemble
from packprep.loader.batch import PackedBatch
from packprep.loader.source import RowSource

_FEWEST_OTHERS, _FEWEST_TOKENS = 3, 32
_SEARCHED_ROWS = 10_000


def longest_segment(source: RowSource) -> tuple[int, int]:
    """Its length with any prefix, and its row."""
    # Long segments are in the rows that cost the most attention.
    row_ids = source.row_ids(np.arange(min(len(source), 2**20)), None)
    dearest = row_ids[np.argsort(source.row_counts(row_ids)["squared_lengths"])[-256:]]
    lengths = {row: _whole_lengths(*source.read_rows([row])) for row in sorted(dearest.tolist())}
    row = max(lengths, key=lambda row: lengths[row].max())
    return int(lengths[row].max()), row


def _whole_lengths(segments: Segments) -> np.ndarray:
    return segments.lengths + segments.per_segment.get(PREFIX_LENGTHS.name, 0)


def sample_batch(source: RowSource, long_row: int, max_tokens: int, longest: int) -> PackedBatch:
    if max_tokens < _FEWEST_TOKENS:
        raise UsageError(f"max_tokens is {max_tokens}. Give {_FEWEST_TOKENS} or more.")
    if source.layout.features & {IMAGES, SHARED_PREFIXES}:
        pieces = _whole_segments(source, long_row, max_tokens)
    else:
        pieces = _cut_segments(source, long_row, max_tokens, longest)
    batch = assemble(pieces, source.layout, pixels=source.make_pixels(pieces))
    if batch.num_targets == 0:
        raise PackprepError("The sampled rows have no targets, so there is no loss to compare.")
    return batch


def _whole_segments(source: RowSource, long_row: int, max_tokens: int) -> Segments:
    """The first segments of some rows. A cut would split an image, or take away a prefix."""
    others = source.row_ids(np.arange(min(max(len(source), _FEWEST_OTHERS), _SEARCHED_ROWS)), (0,))
    rows: list[int] = []
    counts: list[int] = []
    tokens = 0
    for row in (long_row, *others.tolist()):
        (own,) = source.read_rows([row])
        (special,) = _has_image_or_prefix(own).nonzero()
        if not len(special):
            continue
        # Three segments are needed whatever the budget.
        fitting = int(np.searchsorted(own.lengths.cumsum(), max_tokens - tokens, side="right"))
        count = max(fitting, special[0] + 1 if sum(counts) < _FEWEST_OTHERS else 0)
        if not count:
            break
        rows, counts, tokens = [*rows, row], [*counts, count], tokens + own.lengths[:count].sum()
    if not rows:
        raise PackprepError(
            f"None of {len(others):,} rows has an image or a shared prefix. Check the model on a "
            "dataset in which they are common."
        )
    ((pool, sizes),) = source.read_batches(rows)
    chosen = ranges(starts_of(np.array(sizes)), np.array(counts))
    return take(pool, chosen, starts_of(pool.lengths)[chosen], pool.lengths[chosen])


def _has_image_or_prefix(segments: Segments) -> np.ndarray:
    if (images := segments.per_token.get(IMAGE_IDS.name)) is None:
        return _whole_lengths(segments) > segments.lengths
    return np.maximum.reduceat(images, starts_of(segments.lengths)) > 0


def _cut_segments(source: RowSource, long_row: int, max_tokens: int, longest: int) -> Segments:
    """Segments of real rows, then the longest one, cut to fit the budget of tokens."""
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
    return take(pool, chosen, pool.lengths.cumsum()[chosen] - lengths, lengths)
