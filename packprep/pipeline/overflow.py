"""Documents to segments that fit a row. Every token ends up kept, truncated or dropped."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from packprep.pipeline.documents import Documents
from packprep.pipeline.notices import AFTER_CUT, EMPTY, IDENTICAL, NO_TARGETS, TOO_LONG
from packprep.pipeline.options import Options

# The tokens to keep of each side: (start, stop)
Window = list[tuple[int, int]]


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
        outcome = _Cutter(documents, doc, options).cut(policy)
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


class _Cutter:
    """Truncates one document. Both sides of a pair lose the same prompt tokens."""

    def __init__(self, documents: Documents, doc: int, options: Options) -> None:
        self.documents, self.options = documents, options
        self.sequences = range(doc * documents.sides, (doc + 1) * documents.sides)
        self.lengths = [len(documents.tokens[sequence]) for sequence in self.sequences]

    def cut(self, policy: str) -> Window | str:
        """What to keep, or why nothing can be."""
        window = next(filter(self.fits, _WINDOWS[policy](self)), None)
        if window is None:
            return TOO_LONG
        tokens, mask, kept = self.documents.tokens, self.documents.mask, []
        for sequence, (start, stop) in zip(self.sequences, window, strict=True):
            base = tokens.bounds[sequence]
            if mask is not None and not mask[base + start + 1 : base + stop].any():
                return NO_TARGETS + AFTER_CUT
            kept.append(tokens[sequence][start:stop])
        # One side as a prefix of the other is no preference either: only the cut tells them apart.
        shortest = min(map(len, kept))
        if len(kept) == 2 and np.array_equal(kept[0][:shortest], kept[1][:shortest]):
            return IDENTICAL + AFTER_CUT
        return window

    def fits(self, window: Window) -> bool:
        align, sizes = self.options.align, [stop - start for start, stop in window]
        room = sum(-(-size // align) * align for size in sizes)
        return max(sizes) <= self.options.segment_limit and room <= self.options.row_capacity

    def longest(self, window_of: Callable[[int], Window], low: int, high: int) -> Iterator[Window]:
        """The window of the largest size from `low` to `high` that fits, if the smallest does."""
        if low > high:
            return
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.fits(window_of(middle)) else (low, middle - 1)
        yield window_of(low)

    def keep_start(self) -> Iterator[Window]:
        lengths = self.lengths
        return self.longest(lambda size: [(0, min(size, n)) for n in lengths], 1, max(lengths))

    def keep_end(self) -> Iterator[Window]:
        removable = self.lengths[0] - 1
        if len(self.lengths) == 2:
            chosen, rejected = (self.documents.tokens[sequence] for sequence in self.sequences)
            prompt = min(map(self.documents.prompt_length, self.sequences))
            differing = np.flatnonzero(chosen[:prompt] != rejected[:prompt])
            # One shared token stays, to predict the first token of each response from.
            removable = (int(differing[0]) if len(differing) else prompt) - 1
        return self.longest(
            lambda spared: [(removable - spared, n) for n in self.lengths], 0, removable
        )

    def keep_turns(self) -> Iterator[Window]:
        ends = [self.documents.turn_ends(sequence) for sequence in self.sequences]
        for turn in reversed(range(max(map(len, ends)) if all(ends) else 0)):
            yield [(0, side[min(turn, len(side) - 1)]) for side in ends]


_WINDOWS: dict[str, Callable[[_Cutter], Iterator[Window]]] = {
    "drop": lambda cutter: iter(()),
    "error": lambda cutter: iter(()),
    "keep-start": _Cutter.keep_start,
    "keep-end": _Cutter.keep_end,
    "keep-turns": _Cutter.keep_turns,
}
