"""Documents to segments that fit a row. Every token ends up kept, truncated or dropped."""

from dataclasses import dataclass

import numpy as np

from packprep.pipeline.accounting.notices import EMPTY, IDENTICAL, NO_TARGETS
from packprep.pipeline.documents.document import Documents
from packprep.pipeline.documents.truncation import Cutter
from packprep.pipeline.options import Options


@dataclass(frozen=True, kw_only=True)
class Fitted:
    # Per segment, in order: its sequence, where it starts in it, and its length.
    sequences: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray
    # Per document
    kept: np.ndarray
    needed_seq_len: np.ndarray
    overlong: np.ndarray
    usable: np.ndarray
    dropped: dict[int, str]


def aligned(lengths: np.ndarray, align: int) -> np.ndarray:
    return -(-lengths // align) * align


def fit(documents: Documents, policy: str, options: Options) -> Fitted:
    whole = documents.tokens.lengths.reshape(-1, documents.sides)
    needed = aligned(whole, options.align).sum(axis=1)
    dropped = _useless(documents, whole)
    usable = np.ones(len(whole), bool)
    usable[list(dropped)] = False
    too_long = (needed > options.row_capacity) | (whole.max(axis=1) > options.segment_limit)
    overlong = usable & too_long

    starts, lengths = np.zeros_like(whole), whole.copy()
    for doc in np.flatnonzero(overlong).tolist() if policy != "split" else ():
        outcome = Cutter(documents, doc, options).cut(policy)
        if isinstance(outcome, str):
            dropped[doc] = outcome
        else:
            starts[doc] = [start for start, _ in outcome]
            lengths[doc] = [stop - start for start, stop in outcome]
    lengths[list(dropped)] = 0

    # Under concat the packer does the cutting, where rows end.
    uncut = options.strategy == "concat" and options.max_doc_len is None
    limit = 2**62 if uncut else options.segment_limit
    pieces = -(-lengths.ravel() // limit)
    sequences = np.repeat(np.arange(len(pieces)), pieces)
    within = (np.arange(len(sequences)) - (np.cumsum(pieces) - pieces)[sequences]) * limit
    return Fitted(
        sequences=sequences,
        offsets=starts.ravel()[sequences] + within,
        lengths=np.minimum(lengths.ravel()[sequences] - within, limit),
        kept=lengths.sum(axis=1),
        needed_seq_len=needed,
        overlong=overlong,
        usable=usable,
        dropped=dropped,
    )


def _useless(documents: Documents, lengths: np.ndarray) -> dict[int, str]:
    """Documents that could teach nothing at any length."""
    tokens = documents.tokens
    reasons: dict[int, str] = {}
    if documents.mask is not None:
        targets, filled = documents.mask.copy(), lengths.ravel() > 0
        starts, trained = tokens.bounds[:-1][filled], np.zeros(lengths.size, bool)
        targets[starts] = False  # Nothing predicts a segment's first token.
        trained[filled] = np.logical_or.reduceat(targets, starts)
        untrained = ~trained.reshape(lengths.shape).all(axis=1)
        reasons |= dict.fromkeys(np.flatnonzero(untrained).tolist(), NO_TARGETS)
    if documents.sides == 2:
        for doc in np.flatnonzero(lengths[:, 0] == lengths[:, 1]).tolist():
            if np.array_equal(tokens[2 * doc], tokens[2 * doc + 1]):
                reasons[doc] = IDENTICAL
    return reasons | dict.fromkeys(np.flatnonzero(lengths.max(axis=1) == 0).tolist(), EMPTY)
