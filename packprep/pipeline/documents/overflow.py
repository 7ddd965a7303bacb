"""Documents to segments that fit a row. Every token ends up kept, truncated or dropped."""

from dataclasses import dataclass

import numpy as np

from packprep.formats.segments import ranges
from packprep.pipeline.accounting.notices import BAD_RECORD, EMPTY, IDENTICAL, NO_TARGETS, TOO_LONG
from packprep.pipeline.documents.document import Documents
from packprep.pipeline.documents.sharing import Sharing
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


def fit(
    documents: Documents, policy: str, options: Options, sharing: Sharing | None = None
) -> Fitted:
    whole = documents.tokens.lengths
    needed = _needed(documents, options, sharing)
    dropped = _useless(documents)
    skipped = np.flatnonzero(np.isin(documents.records, list(documents.skipped)))
    dropped |= dict.fromkeys(skipped.tolist(), BAD_RECORD)
    usable = np.ones(len(needed), bool)
    usable[list(dropped)] = False
    longest = documents.per_document(np.maximum, whole)
    too_long = (needed > options.row_capacity) | (longest > options.segment_limit)
    overlong = usable & too_long

    starts, lengths = np.zeros_like(whole), whole.copy()
    for doc in np.flatnonzero(overlong).tolist() if policy != "split" else ():
        own = documents.sequences_of(doc)
        if documents.apart and len(own) > 1:
            outcome = _cut_each(documents, own, policy, options)
        else:
            outcome = Cutter(documents, own, options, sharing).cut(policy)
        if isinstance(outcome, str):
            dropped[doc] = outcome
        else:
            for sequence, (start, stop) in zip(own, outcome, strict=True):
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


def _needed(documents: Documents, options: Options, sharing: Sharing | None) -> np.ndarray:
    """The length of row in which each document stays whole."""
    whole = documents.tokens.lengths
    longest = documents.per_document(np.maximum, aligned(whole, options.align))
    if documents.apart:
        return longest
    stored = whole.copy()
    if sharing:
        for doc in np.flatnonzero(documents.sequence_counts > 1).tolist():
            own = documents.sequences_of(doc)
            stored[own] -= [link.prefix for link in sharing.links([*map(documents.span, own)])]
    return np.maximum(longest, documents.per_document(np.add, aligned(stored, options.align)))


def _cut_each(
    documents: Documents, sequences: range, policy: str, options: Options
) -> list[tuple[int, int]] | str:
    """Sequences that need not share a row are cut one by one, and left out if they cannot be."""
    if policy in ("drop", "error"):
        return TOO_LONG
    windows, reason = [], TOO_LONG
    for sequence in sequences:
        whole = [(0, len(documents.tokens[sequence]))]
        cutter = Cutter(documents, [sequence], options, None)
        outcome = whole if cutter.fits(whole) else cutter.cut(policy)
        reason = outcome if isinstance(outcome, str) else reason
        windows += [(0, 0)] if isinstance(outcome, str) else outcome
    return windows if any(stop for _, stop in windows) else reason


def _useless(documents: Documents) -> dict[int, str]:
    """Documents that could teach nothing at any length."""
    tokens, lengths = documents.tokens, documents.tokens.lengths
    reasons = dict.fromkeys(documents.switched_off, NO_TARGETS)
    if documents.mask is not None:
        targets, filled = documents.mask.copy(), lengths > 0
        starts, trained = tokens.bounds[:-1][filled], np.zeros(len(lengths), bool)
        targets[starts] = False  # Nothing predicts a segment's first token.
        trained[filled] = np.logical_or.reduceat(targets, starts)
        # A pair needs both sides. A group may have an empty completion.
        enough = np.logical_and if documents.kind == "preference" else np.logical_or
        untrained = ~documents.per_document(enough, trained)
        reasons |= dict.fromkeys(np.flatnonzero(untrained).tolist(), NO_TARGETS)
    longest, shortest = (documents.per_document(end, lengths) for end in (np.maximum, np.minimum))
    alike = (documents.sequence_counts == 2) & (longest == shortest)
    for doc in np.flatnonzero(alike).tolist() if documents.kind == "preference" else ():
        chosen, rejected = documents.sequences_of(doc)
        if np.array_equal(tokens[chosen], tokens[rejected]):
            reasons[doc] = IDENTICAL
    return reasons | dict.fromkeys(np.flatnonzero(longest == 0).tolist(), EMPTY)
