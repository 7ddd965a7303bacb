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
            if isinstance(value, int):
                setattr(self, name, getattr(self, name) + value)
            else:
                getattr(self, name).update(value)


@dataclass(kw_only=True)
class Ledger(_Sum):
    """Of documents, as the encode stage counts them."""

    input_tokens: int = 0
    truncated_tokens: int = 0
    dropped_tokens: int = 0
    drop_reasons: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    # Records by the column or key that was not read
    unread: Counter[str] = field(default_factory=Counter)
    document_lengths: Histogram = field(default_factory=Histogram)
    # The seq_len that each document needs to stay whole
    needed_lengths: Histogram = field(default_factory=Histogram)
    segment_lengths: Histogram = field(default_factory=Histogram)
    # What the packer sees, in units of the alignment
    item_lengths: Histogram = field(default_factory=Histogram)

    def token_counts(self) -> TokenCounts:
        truncated, dropped = self.truncated_tokens, self.dropped_tokens
        packed = self.input_tokens - truncated - dropped
        return TokenCounts(
            input=self.input_tokens, packed=packed, truncated=truncated, dropped=dropped
        )


@dataclass(kw_only=True)
class RowLedger(_Sum):
    """Of rows, as the pack stage counts them."""

    rows: int = 0
    alignment_padding: int = 0
    items_per_row: Histogram = field(default_factory=Histogram)
    segments_per_row: Histogram = field(default_factory=Histogram)


def document_counts(fates: Counter[str]) -> DocumentCounts:
    lost = {fate: fates[fate] for fate in ("split", "truncated", "dropped")}
    return DocumentCounts(read=fates.total(), packed=fates.total() - fates["dropped"], **lost)
