"""The counts of what went into a build, and of what became of it.

    input tokens = packed + shared + truncated + dropped

Each task keeps a ledger of its part of the work and returns it in its receipt. The driver adds the
ledgers up, and summary.py turns the totals into the manifest's statistics.
"""

import math
import operator
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Self

import numpy as np

from packprep.formats.statistics import DocumentCounts, TokenCounts
from packprep.pipeline.options import Options

# The reasons for dropping a record. Datasets store these words, so they can never change.
BAD_RECORD = "bad record"
EMPTY = "empty"
TOO_LONG = "too long"
NO_TARGETS = "no targets"
IDENTICAL = "identical sides"
AFTER_CUT = " after truncation"
# A longer row would have saved a record that was dropped for one of these reasons.
LENGTH_REASONS = frozenset({TOO_LONG, NO_TARGETS + AFTER_CUT, IDENTICAL + AFTER_CUT})

# The key of this note among a ledger's `notes`, which datasets store too.
TYPED_CONTROLS = "control tokens typed in the content"
# The `detail` of a document that --fim has transformed. Repacking finds such documents by it.
INFILLED = "fill-in-the-middle"

# A record's keys may be data, such as words with their counts. So only this many unread keys are
# counted by name, and the rest are counted together.
MOST_NAMES = 100
OTHER_NAMES = "(others)"


@dataclass(frozen=True)
class Problem:
    """Something that would make a record lose content or train wrongly.

    Tasks only list their records' problems. A strict build stops once all input is encoded, so
    that one message has every cause: see stages/stop.py.
    """

    what: str
    # The choices that settle it, as a sentence without its full stop
    fix: str = ""
    # This replaces `fix` if only some of the records have the problem, and that needs other flags.
    fix_if_sparse: str = ""
    # The record is sound, but could be meant in two ways. Skipping it would settle nothing.
    ambiguous: bool = False


# For each problem, the indexes of the records of a batch that have it
Problems = dict[Problem, list[int]]


@dataclass
class Histogram:
    """Counts how often each whole number occurs. It is small enough for a receipt."""

    counts: dict[int, int] = field(default_factory=dict)

    def add(self, values: np.ndarray) -> None:
        distinct, counts = np.unique(values, return_counts=True)
        self.update(Histogram(dict(zip(distinct.tolist(), counts.tolist(), strict=True))))

    def update(self, other: "Histogram") -> None:
        if not self.counts:
            self.counts = other.counts.copy()
            return
        for value, count in other.counts.items():
            self.counts[value] = self.counts.get(value, 0) + count

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the distinct values in rising order, and their counts."""
        values = sorted(self.counts)
        counts = [self.counts[value] for value in values]
        return np.array(values, np.int64), np.array(counts, np.int64)

    def total(self) -> int:
        """Returns the number of entries."""
        return sum(self.counts.values())

    def percentile(self, percent: int) -> int:
        """Returns the least value that this share of the entries do not exceed."""
        if not self.counts:
            return 0
        values, counts = self.arrays()
        rank = max(1, math.ceil(self.total() * percent / 100))
        return int(values[np.searchsorted(np.cumsum(counts), rank)])

    def mean(self) -> float:
        values, counts = self.arrays()
        return int(values @ counts) / max(1, self.total())


@dataclass
class _Additive:
    """A dataclass of counts to which another of its type can be added."""

    def update(self, other: Self) -> None:
        """Numbers are added, unless their field names another way to `combine` them."""
        for entry in fields(self):
            current, added = getattr(self, entry.name), getattr(other, entry.name)
            if isinstance(current, int):
                combine = entry.metadata.get("combine", operator.add)
                setattr(self, entry.name, combine(current, added))
            else:
                current.update(added)

    @classmethod
    def sum(cls, ledgers: Iterable[Self]) -> Self:
        total = cls()
        for ledger in ledgers:
            total.update(ledger)
        return total


@dataclass(kw_only=True)
class Ledger(_Additive):
    """What the encode stage counts of records, and of the segments that they became."""

    input_tokens: int = 0
    truncated_tokens: int = 0
    dropped_tokens: int = 0
    drop_reasons: Counter[str] = field(default_factory=Counter)
    # These count the records at which the build may stop. `problems` goes by `Problem.what`.
    bad_records: int = 0
    too_long_records: int = 0
    problems: Counter[str] = field(default_factory=Counter)
    # These count records by a remark on them, and by a column or key that was not read.
    notes: Counter[str] = field(default_factory=Counter)
    unread: Counter[str] = field(default_factory=Counter)
    # Chats that became several sequences, which may lie in different rows
    divided_chats: int = 0
    # The tokens that were encoded and the targets among them, whatever became of them
    encoded_tokens: int = 0
    encoded_targets: int = 0

    document_lengths: Histogram = field(default_factory=Histogram)
    kept_lengths: Histogram = field(default_factory=Histogram)
    # The seq_len that each document needs to stay whole
    needed_lengths: Histogram = field(default_factory=Histogram)
    segment_lengths: Histogram = field(default_factory=Histogram)
    # The least room that each item can take in a row, in units of the alignment
    item_sizes: Histogram = field(default_factory=Histogram)
    # The shortest row that holds every item, and every sequence with its prefix written out
    min_seq_len: int = field(default=0, metadata={"combine": max})

    @property
    def target_share(self) -> float:
        return self.encoded_targets / max(self.encoded_tokens, 1)

    def token_counts(self, shared: int) -> TokenCounts:
        """Returns where the tokens went, given the number that rows did not have to repeat."""
        return TokenCounts(
            input=self.input_tokens,
            packed=self.input_tokens - shared - self.truncated_tokens - self.dropped_tokens,
            shared=shared,
            truncated=self.truncated_tokens,
            dropped=self.dropped_tokens,
        )

    def forbidden_findings(self, options: Options) -> list[str]:
        """Names what was found in the records that these options do not allow."""
        findings = []
        if self.bad_records and options.on_bad_record == "error":
            findings.append(BAD_RECORD)
        if self.too_long_records and options.stops_at_long_records:
            findings.append(TOO_LONG)
        if options.strict:
            findings.extend(self.problems)
        return findings


@dataclass(kw_only=True)
class RowLedger(_Additive):
    """What the pack stage counts of rows."""

    rows: int = 0
    alignment_padding: int = 0
    shared_tokens: int = 0
    # The most tokens that any one row would have with its shared prefixes written out
    max_row_keys: int = field(default=0, metadata={"combine": max})
    documents_per_row: Histogram = field(default_factory=Histogram)
    segments_per_row: Histogram = field(default_factory=Histogram)


@dataclass(kw_only=True)
class InputLedger(_Additive):
    """What documents.parquet says of the records of one input."""

    fates: Counter[str] = field(default_factory=Counter)
    input_tokens: int = 0
    kept_tokens: int = 0
    tokens_in_split_documents: int = 0

    def document_counts(self) -> DocumentCounts:
        return DocumentCounts(
            read=self.fates.total(),
            packed=self.fates.total() - self.fates["dropped"],
            split=self.fates["split"],
            truncated=self.fates["truncated"],
            dropped=self.fates["dropped"],
        )
