"""Fits documents to the length of a row. Every token ends up kept, truncated or dropped.

`--overflow` says what becomes of a document that is too long. With room for four tokens:

    document     a b c d e f
    split        [a b c d] [e f]       only for plain text
    keep-start   [a b c d]
    keep-end         [c d e f]
    keep-turns   [a b c]               if a turn ends at c
    drop, error                        under `error`, stages/stop.py then stops the build

The sequences of a pair or a group must share a row, so they are cut together, or dropped together.
A document that --fim has transformed is split only between its examples.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from packprep.errors import UsageError
from packprep.formats.columns import IMAGE_IDS
from packprep.formats.segments import ranges, starts_of
from packprep.formats.statistics import SEEN
from packprep.images.tokens import shrink_to_whole_images
from packprep.pipeline.documents.document import Documents
from packprep.pipeline.ledger import AFTER_CUT, BAD_RECORD, EMPTY, IDENTICAL, NO_TARGETS, TOO_LONG
from packprep.pipeline.options import Options
from packprep.prefixes.sharing import PrefixFinder, common_start_length

# The start and the stop of the tokens to keep, for each of a document's sequences.
_Windows = list[tuple[int, int]]
_Lengths = TypeVar("_Lengths", int, np.ndarray)


@dataclass(frozen=True, kw_only=True)
class Fitted:
    """The segments of a batch's documents, and what became of each document."""

    # For each segment, in order: its sequence, where it starts within that, and its length.
    sequences: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray
    # For each document, the number of its tokens that are kept.
    kept: np.ndarray
    # For each document, the length of row in which it would stay whole.
    needed_seq_len: np.ndarray
    # For each document, whether it could be trained at some length.
    usable: np.ndarray
    # For each document, whether it is usable but too long.
    overlong: np.ndarray
    # The documents that are dropped, each with its reason.
    dropped: dict[int, str]


def fit_documents(
    documents: Documents, policy: str, options: Options, prefixes: PrefixFinder | None = None
) -> Fitted:
    """Cuts the documents into segments. With `prefixes`, a shared prefix takes room only once."""
    dropped = _useless_documents(documents)
    usable = np.ones(len(documents.records), bool)
    usable[list(dropped)] = False
    lengths = documents.tokens.lengths
    needed = _needed_seq_len(documents, options.align, prefixes)
    longest = documents.per_document(np.maximum, lengths)
    overlong = usable & ((needed > options.row_capacity) | (longest > options.segment_limit))

    starts, kept_lengths = np.zeros_like(lengths), lengths.copy()
    to_cut = [] if policy == "split" else np.flatnonzero(overlong).tolist()
    for doc in to_cut:
        sequences = documents.sequences_of(doc)
        try:
            windows = _cut_document(documents, sequences, policy, options, prefixes)
        except _NothingFits as reason:
            dropped[doc] = str(reason)
            continue
        for sequence, (start, stop) in zip(sequences, windows, strict=True):
            starts[sequence], kept_lengths[sequence] = start, stop - start
    kept_lengths[np.isin(documents.owners, list(dropped))] = 0

    # What is still too long is split. Under `concat` the packer does that, where the rows end.
    is_unlimited = options.strategy == "concat" and options.max_doc_len is None
    limit = 2**62 if is_unlimited else options.segment_limit
    segment_counts = aligned(kept_lengths, limit) // limit
    examples = {
        sequence: found
        for sequence, found in documents.example_lengths.items()
        if kept_lengths[sequence]
    }
    segment_counts[list(examples)] = list(map(len, examples.values()))
    segment_sequences = np.repeat(np.arange(len(lengths)), segment_counts)
    offsets_in_window = ranges(np.zeros_like(segment_counts), segment_counts) * limit
    segment_lengths = np.minimum(kept_lengths[segment_sequences] - offsets_in_window, limit)
    if examples:
        _require_whole_examples(max(map(max, examples.values())), options)
        first_segments = starts_of(segment_counts)
        for sequence, example_lengths in examples.items():
            first = first_segments[sequence]
            segments = slice(first, first + len(example_lengths))
            segment_lengths[segments] = example_lengths
            offsets_in_window[segments] = starts_of(segment_lengths[segments])
    return Fitted(
        sequences=segment_sequences,
        offsets=starts[segment_sequences] + offsets_in_window,
        lengths=segment_lengths,
        kept=documents.per_document(np.add, kept_lengths),
        needed_seq_len=needed,
        usable=usable,
        overlong=overlong,
        dropped=dropped,
    )


def aligned(lengths: _Lengths, align: int) -> _Lengths:
    """Returns each length rounded up to a multiple of `align`: the room that it takes in a row."""
    return (lengths + (align - 1)) // align * align


def _require_whole_examples(longest: int, options: Options) -> None:
    """Only repacking can fail here, since a build from text makes its examples to fit."""
    if options.cuts_anywhere or longest > options.segment_limit:
        culprit = options.cuts_anywhere or f"a limit of {options.segment_limit:,} tokens"
        fix = "Leave that out" if options.cuts_anywhere else "Keep the input's own length"
        raise UsageError(
            f"The input was built with --fim, and {culprit} would cut its examples. "
            f"{fix}, or build from the original text."
        )


def _useless_documents(documents: Documents) -> dict[int, str]:
    """Returns the documents that are dropped at any length. A later reason replaces an earlier."""
    tokens, lengths = documents.tokens, documents.tokens.lengths
    is_pair = documents.kind == "preference"
    reasons = dict.fromkeys(documents.switched_off, NO_TARGETS)

    def drop(is_useless: np.ndarray, reason: str) -> None:
        reasons.update(dict.fromkeys(np.flatnonzero(is_useless).tolist(), reason))

    if documents.mask is not None:
        starts = tokens.bounds[:-1][lengths > 0]
        is_target = documents.mask.copy()
        is_target[starts] = False  # Nothing predicts a segment's first token.
        has_target = np.zeros(len(lengths), bool)
        has_target[lengths > 0] = np.logical_or.reduceat(is_target, starts)
        # A pair needs a target on both sides, but a group may have an empty completion.
        combine = np.logical_and if is_pair else np.logical_or
        drop(~documents.per_document(combine, has_target), NO_TARGETS)
    longest = documents.per_document(np.maximum, lengths)
    if is_pair:
        equally_long = longest == documents.per_document(np.minimum, lengths)
        for doc in np.flatnonzero(equally_long & (documents.sequence_counts == 2)).tolist():
            chosen, rejected = documents.sequences_of(doc)
            if np.array_equal(tokens[chosen], tokens[rejected]):
                reasons[doc] = IDENTICAL
    drop(longest == 0, EMPTY)
    drop(np.isin(documents.records, list(documents.skipped)), BAD_RECORD)
    return reasons | dict.fromkeys(documents.seen, SEEN)


def _needed_seq_len(documents: Documents, align: int, prefixes: PrefixFinder | None) -> np.ndarray:
    lengths = documents.tokens.lengths
    longest = documents.per_document(np.maximum, aligned(lengths, align))
    if documents.apart:
        return longest
    stored = lengths.copy()
    if prefixes:
        for doc in np.flatnonzero(documents.sequence_counts > 1).tolist():
            sequences = documents.sequences_of(doc)
            links = prefixes.links([documents.span(sequence) for sequence in sequences])
            stored[sequences] -= [link.prefix for link in links]
    return np.maximum(longest, documents.per_document(np.add, aligned(stored, align)))


class _NothingFits(Exception):
    """Nothing of use is left once a document is cut. The message is the reason for dropping it."""


def _cut_document(
    documents: Documents,
    sequences: range,
    policy: str,
    options: Options,
    prefixes: PrefixFinder | None,
) -> _Windows:
    if policy in ("drop", "error"):
        raise _NothingFits(TOO_LONG)
    if not documents.apart or len(sequences) == 1:
        return _Cutter(documents, sequences, options, prefixes).cut(policy)

    # Sequences that need not share a row are cut one by one, and left out if they cannot be.
    windows = []
    reason = TOO_LONG
    for sequence in sequences:
        cutter = _Cutter(documents, [sequence], options, None)
        whole = [(0, len(documents.tokens[sequence]))]
        try:
            windows += whole if cutter.fits(whole) else cutter.cut(policy)
        except _NothingFits as failure:
            windows.append((0, 0))
            reason = str(failure)
    if not any(stop for _, stop in windows):
        raise _NothingFits(reason)
    return windows


class _Cutter:
    """Truncates sequences that must share a row. They all lose the same prompt tokens."""

    def __init__(
        self,
        documents: Documents,
        sequences: Sequence[int],
        options: Options,
        prefixes: PrefixFinder | None,
    ) -> None:
        self._documents = documents
        self._sequences = sequences
        self._options = options
        self._prefixes = prefixes
        self._lengths = [len(documents.tokens[sequence]) for sequence in sequences]

    def cut(self, policy: str) -> _Windows:
        """Returns the most that fits, provided that there is still something to learn from it."""
        documents = self._documents
        policies = {
            "keep-start": self._keep_start,
            "keep-end": self._keep_end,
            "keep-turns": self._keep_turns,
        }
        windows = policies[policy]()
        image_ids = documents.columns.get(IMAGE_IDS.name)
        if image_ids is not None:
            windows = [
                shrink_to_whole_images(image_ids[documents.span(sequence)], *window)
                for sequence, window in zip(self._sequences, windows, strict=True)
            ]

        spans, mask = self._spans(windows), documents.mask
        if mask is not None:
            # A group's empty completion had no target to lose.
            had_target = [mask[documents.span(sequence)][1:].any() for sequence in self._sequences]
            if not any(had_target) or had_target != [mask[span][1:].any() for span in spans]:
                raise _NothingFits(NO_TARGETS + AFTER_CUT)
        if documents.kind == "preference" and len(spans) == 2:
            # If one side is the start of the other, only the cut tells them apart.
            chosen, rejected = (documents.tokens.ids[span] for span in spans)
            if common_start_length(chosen, rejected) == min(len(chosen), len(rejected)):
                raise _NothingFits(IDENTICAL + AFTER_CUT)
        return windows

    def fits(self, windows: _Windows) -> bool:
        """Tells whether these tokens of the sequences fit into one row."""
        sizes = [stop - start for start, stop in windows]
        if max(sizes) > self._options.segment_limit:
            return False
        if self._prefixes:
            links = self._prefixes.links(self._spans(windows))
            sizes = [size - link.prefix for size, link in zip(sizes, links, strict=True)]
        room = sum(aligned(size, self._options.align) for size in sizes)
        return room <= self._options.row_capacity

    def _keep_start(self) -> _Windows:
        def first_tokens(count: int) -> _Windows:
            return [(0, min(count, length)) for length in self._lengths]

        return self._largest_that_fits(first_tokens, 1, max(self._lengths))

    def _keep_end(self) -> _Windows:
        removable = self._lengths[0] - 1
        if len(self._sequences) > 1:
            # Only the common prompt may go, and one token of it stays to predict the answers from.
            prompt_length = min(map(self._documents.prompt_length, self._sequences))
            first, *others = (self._documents.tokens[s][:prompt_length] for s in self._sequences)
            removable = min(common_start_length(first, other) for other in others) - 1

        def last_tokens(spared: int) -> _Windows:
            return [(removable - spared, length) for length in self._lengths]

        return self._largest_that_fits(last_tokens, 0, removable)

    def _keep_turns(self) -> _Windows:
        turn_ends = [self._documents.turn_ends(sequence) for sequence in self._sequences]
        if all(turn_ends):
            for turn in reversed(range(max(map(len, turn_ends)))):
                windows = [(0, ends[min(turn, len(ends) - 1)]) for ends in turn_ends]
                if self.fits(windows):
                    return windows
        raise _NothingFits(TOO_LONG)

    def _largest_that_fits(
        self, windows_of: Callable[[int], _Windows], low: int, high: int
    ) -> _Windows:
        """Finds by bisection the largest size from `low` to `high` whose windows fit."""
        while low < high:
            middle = (low + high + 1) // 2
            if self.fits(windows_of(middle)):
                low = middle
            else:
                high = middle - 1
        if low > high or not self.fits(windows_of(low)):
            raise _NothingFits(TOO_LONG)
        return windows_of(low)

    def _spans(self, windows: _Windows) -> list[slice]:
        pairs = zip(self._sequences, windows, strict=True)
        return [self._documents.span(sequence, *window) for sequence, window in pairs]
