"""Documents to segments that fit a row. Every token ends up kept, truncated or dropped."""

from dataclasses import dataclass

import numpy as np

from packprep.formats.segments import ranges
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
    whole = documents.tokens.lengths
    needed = documents.per_document(np.add, aligned(whole, options.align))
    dropped = _useless(documents)
    usable = np.ones(len(needed), bool)
    usable[list(dropped)] = False
    longest = documents.per_document(np.maximum, whole)
    too_long = (needed > options.row_capacity) | (longest > options.segment_limit)
    overlong = usable & too_long

    starts, lengths = np.zeros_like(whole), whole.copy()
    for doc in np.flatnonzero(overlong).tolist() if policy != "split" else ():
        outcome = Cutter(documents, doc, options).cut(policy)
        if isinstance(outcome, str):
            dropped[doc] = outcome
        else:
            for sequence, (start, stop) in zip(documents.sequences_of(doc), outcome, strict=True):
                starts[sequence], lengths[sequence] = start, stop - start
    lengths[np.isin(documents.owners, list(dropped))] = 0

    # Under concat the packer does the cutting, where rows end.
    uncut = options.strategy == "concat" and options.max_doc_len is None
    limit = 2**62 if uncut else options.segment_limit
    pieces = -(-lengths // limit)
    sequences = np.repeat(np.arange(len(pieces)), pieces)
    within = ranges(np.zeros_like(pieces), pieces) * limit
    return Fitted(
        sequences=sequences,
        offsets=starts[sequences] + within,
        lengths=np.minimum(lengths[sequences] - within, limit),
        kept=documents.per_document(np.add, lengths),
        needed_seq_len=needed,
        overlong=overlong,
        usable=usable,
        dropped=dropped,
    )


def _useless(documents: Documents) -> dict[int, str]:
    """Documents that could teach nothing at any length."""
    tokens, lengths = documents.tokens, documents.tokens.lengths
    reasons = dict.fromkeys(documents.switched_off, NO_TARGETS)
    if documents.mask is not None:
        targets, filled = documents.mask.copy(), lengths > 0
        starts, trained = tokens.bounds[:-1][filled], np.zeros(len(lengths), bool)
        targets[starts] = False  # Nothing predicts a segment's first token.
        trained[filled] = np.logical_or.reduceat(targets, starts)
        untrained = ~documents.per_document(np.logical_and, trained)
        reasons |= dict.fromkeys(np.flatnonzero(untrained).tolist(), NO_TARGETS)
    longest, shortest = (documents.per_document(end, lengths) for end in (np.maximum, np.minimum))
    for doc in np.flatnonzero((documents.sequence_counts > 1) & (longest == shortest)).tolist():
        first, *others = (tokens[sequence] for sequence in documents.sequences_of(doc))
        if all(np.array_equal(first, other) for other in others):
            reasons[doc] = IDENTICAL
    return reasons | dict.fromkeys(np.flatnonzero(longest == 0).tolist(), EMPTY)
