"""What went in and what became of it. Each task keeps a ledger, and the driver adds them up."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

from packprep.formats.statistics import DocumentCounts, TokenCounts
from packprep.pipeline.accounting.histogram import Histogram

# Keys may be data, such as words with their counts. Unread ones beyond these are counted together.
MOST_NAMES = 100
OTHER_NAMES = "(others)"


class _Sum:
    def update(self, other: Self) -> None:
        for name, value in vars(other).items():
            if name.startswith("most_"):
                setattr(self, name, max(getattr(self, name), value))
            elif isinstance(value, int):
                setattr(self, name, getattr(self, name) + value)
            else:
                getattr(self, name).update(value)


@dataclass(kw_only=True)
class Ledger(_Sum):
    """Of documents, as the encode stage counts them."""

    input_tokens: int = 0
    truncated_tokens: int = 0
    dropped_tokens: int = 0
    # Those that became several sequences, which may lie in different rows
    divided_chats: int = 0
    # The shortest row that holds each item, and each sequence with its prefix written out
    most_room: int = 0
    drop_reasons: Counter[str] = field(default_factory=Counter)
    # Records by what could stop the build: a `Problem`, or that they are bad or too long
    problems: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    # Records by the column or key that was not read
    unread: Counter[str] = field(default_factory=Counter)
    document_lengths: Histogram = field(default_factory=Histogram)
    kept_lengths: Histogram = field(default_factory=Histogram)
    # The seq_len that each document needs to stay whole
    needed_lengths: Histogram = field(default_factory=Histogram)
    segment_lengths: Histogram = field(default_factory=Histogram)
    # The least room that each item takes, in units of the alignment
    item_lengths: Histogram = field(default_factory=Histogram)

    def token_counts(self, shared: int) -> TokenCounts:
        truncated, dropped = self.truncated_tokens, self.dropped_tokens
        return TokenCounts(
            input=self.input_tokens,
            packed=self.input_tokens - shared - truncated - dropped,
            shared=shared,
            truncated=truncated,
            dropped=dropped,
        )


@dataclass(kw_only=True)
class RowLedger(_Sum):
    """Of rows, as the pack stage counts them."""

    rows: int = 0
    alignment_padding: int = 0
    shared_tokens: int = 0
    # Of any one row: its tokens with every prefix written out
    most_keys: int = 0
    documents_per_row: Histogram = field(default_factory=Histogram)
    segments_per_row: Histogram = field(default_factory=Histogram)


@dataclass(kw_only=True)
class FateLedger(_Sum):
    """Of one input's records, as the table of documents lists them."""

    fates: Counter[str] = field(default_factory=Counter)
    input_tokens: int = 0
    kept_tokens: int = 0
    # Those of the kept tokens that lie in split documents
    split_tokens: int = 0


def total_of(inputs: dict[str, FateLedger]) -> FateLedger:
    total = FateLedger()
    for own in inputs.values():
        total.update(own)
    return total


def document_counts(fates: Counter[str]) -> DocumentCounts:
    lost = {fate: fates[fate] for fate in ("split", "truncated", "dropped")}
    return DocumentCounts(read=fates.total(), packed=fates.total() - fates["dropped"], **lost)
