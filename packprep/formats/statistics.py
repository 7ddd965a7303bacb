"""The statistics that a manifest stores, in the order in which `stats --json` prints them."""

from dataclasses import dataclass, field

# The notes that tell of a loss hold one of these.
DROPPED = "dropped by the template"
NOT_READ = "was not read"


@dataclass(frozen=True, kw_only=True)
class DocumentCounts:
    """read = packed + dropped. The split and the truncated are among the packed."""

    read: int
    packed: int
    split: int
    truncated: int
    dropped: int


@dataclass(frozen=True, kw_only=True)
class TokenCounts:
    """input = packed + truncated + dropped"""

    input: int
    packed: int
    truncated: int
    dropped: int


@dataclass(frozen=True, kw_only=True)
class StoredTokenCounts(TokenCounts):
    targets: int
    alignment_padding: int


@dataclass(frozen=True)
class Spread:
    mean: float
    min: int
    max: int


@dataclass(frozen=True)
class Padded:
    """What the same segments would take if they were padded and not packed."""

    slots: int
    compute_saved: float


def tells_of_loss(note: str) -> bool:
    return DROPPED in note or NOT_READ in note


def list_reasons(reasons: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in reasons.items())


@dataclass(frozen=True, kw_only=True)
class Statistics:
    rows: int
    seq_len: int
    fill: float
    lower_bound_rows: int
    segments: int
    documents: DocumentCounts
    tokens: StoredTokenCounts
    # Documents by reason, and by warning
    drop_reasons: dict[str, int]
    notes: dict[str, int]
    # Records by the column or key that was not read. The first release did not count them.
    unread: dict[str, int] = field(default_factory=dict)
    documents_per_row: Spread
    segments_per_row: Spread
    # The mean, and percentiles such as "p50"
    document_lengths: dict[str, float]
    # By the share of documents to keep whole, such as "99%"
    seq_len_to_keep: dict[str, int]
    padding: dict[str, Padded]
    first_rows: list[list[int]]
