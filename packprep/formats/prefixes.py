"""A segment may start with tokens that an earlier segment of its row holds, and store the rest.

    sequences        [a b c d] [a b c e f] [a b c e g]
    input_ids        [a b c d] [e f]       [g]
    prefix_lengths    0         3           4
    prefix_parents    0         1           1           how many segments back

A prefix is the start of the parent's whole sequence, which may have a prefix too. The first token
that a segment stores is never a target, so no target is predicted from another segment.
"""

import numpy as np

from packprep.formats.columns import LOSS_MASK, LOSS_WEIGHTS, PREFIX_LENGTHS, PREFIX_PARENTS
from packprep.formats.segments import Segments, ranges, starts_of, take
from packprep.formats.shard import Shard


def take_whole(shard: Shard, indexes: np.ndarray) -> Segments:
    """Copies these segments with their prefixes written out, as if nothing were shared."""
    if PREFIX_LENGTHS.name not in shard.per_segment:
        return shard.take(indexes)
    prefixes, parents = (shard.per_segment[c.name] for c in (PREFIX_LENGTHS, PREFIX_PARENTS))
    stored = shard.locate(indexes)[1]
    runs: list[tuple[int, int]] = []
    for index, length in zip(indexes.tolist(), stored.tolist(), strict=True):
        path, missing = [(index, length)], int(prefixes[index])
        while missing > 0 and 0 < parents[index] <= index:
            index -= int(parents[index])
            if missing > prefixes[index]:
                path.append((index, missing - int(prefixes[index])))
                missing = int(prefixes[index])
        runs += reversed(path)
    holders, lengths = np.array(runs, np.int64).reshape(-1, 2).T
    _, per_token, per_segment = take(shard, indexes, shard.locate(holders)[0], lengths)
    del per_segment[PREFIX_PARENTS.name]
    shared = per_segment.pop(PREFIX_LENGTHS.name).astype(np.int64)
    # The parent may train on these tokens. This sequence only reads them.
    inherited = ranges(starts_of(shared + stored), shared)
    for column, untrained in ((LOSS_MASK, False), (LOSS_WEIGHTS, 1)):
        if column.name in per_token:
            per_token[column.name][inherited] = untrained
    return Segments(shared + stored, per_token, per_segment)
