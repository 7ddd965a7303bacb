"""The statistics that a manifest stores, in the order in which `stats --json` prints them."""

from dataclasses import dataclass, field

# The reasons for which a record is dropped on purpose
DUPLICATE, EXCLUDED = "duplicate", "excluded"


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
    """input = packed + shared + truncated + dropped"""

    input: int
    packed: int
    # Not stored, because an earlier segment of the row holds them
    shared: int = 0
    truncated: int
    dropped: int


@dataclass(frozen=True, kw_only=True)
class StoredTokenCounts(TokenCounts):
    targets: int
    alignment_padding: int
    # Among the packed. The first release did not count them.
    in_split_documents: int | None = None


@dataclass(frozen=True, kw_only=True)
class InputTotals:
    """Of one input as it was typed: a file, a folder, a glob or a URL."""

    name: str
    documents: DocumentCounts
    tokens: int
    lost_tokens: int


@dataclass(frozen=True, kw_only=True)
class ImageCounts:
    """An image that two segments show is two `uses` of one file."""

    files: int
    bytes: int
    uses: int
    tokens: int


@dataclass(frozen=True, kw_only=True)
class Concatenated:
    """What joining the same text and cutting it at each row's end would give, on average."""

    rows: int
    split_documents: int
    tokens_in_split_documents: int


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
    # A document that lies in several rows counts in that of its first segment.
    documents_per_row: Spread
    segments_per_row: Spread
    # The mean, and percentiles such as "p50"
    document_lengths: dict[str, float]
    # By the share of documents to keep whole, such as "99%"
    seq_len_to_keep: dict[str, int]
    padding: dict[str, Padded]
    first_rows: list[list[int]]
    inputs: list[InputTotals] = field(default_factory=list)
    concat: Concatenated | None = None
    images: ImageCounts | None = None
    # Documents that are in the validation dataset, and so in none of these counts
    held_out: int = 0
    # Of those that --exclude listed
    ids_not_found: int = 0
