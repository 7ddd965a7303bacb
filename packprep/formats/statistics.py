"""The statistics that a manifest stores, in the order in which `stats --json` prints them."""

from dataclasses import dataclass, field

# These say what became of a record, from the mildest to the worst.
FATES = ("packed", "split", "truncated", "dropped")
# These are the reasons for which a record is dropped on purpose.
DUPLICATE = "duplicate"
EXCLUDED = "excluded"
FILTERED = "filtered"
CAPPED = "capped"
SEEN = "seen"
ON_PURPOSE = frozenset({DUPLICATE, EXCLUDED, FILTERED, CAPPED, SEEN})
# The note on documents of which --skip-seen has left out only some segments. Datasets store it.
PARTLY_SEEN = "seen in part, so they keep only the rest, and count as truncated"


@dataclass(frozen=True, kw_only=True)
class DocumentCounts:
    """Documents by fate: read = packed + dropped. The split and the truncated are packed too."""

    read: int
    packed: int
    split: int
    truncated: int
    dropped: int


@dataclass(frozen=True, kw_only=True)
class TokenCounts:
    """Tokens by fate: input = packed + shared + truncated + dropped."""

    input: int
    packed: int
    # These are not stored, because an earlier segment of the row holds them.
    shared: int = 0
    truncated: int
    dropped: int


@dataclass(frozen=True, kw_only=True)
class StoredTokenCounts(TokenCounts):
    """Adds the counts that are known only once the rows are written."""

    targets: int
    alignment_padding: int
    # These are among the packed tokens. Version 0.1 did not count them.
    in_split_documents: int | None = None


@dataclass(frozen=True, kw_only=True)
class InputTotals:
    """The counts of one input as it was typed: a file, a folder, a glob or a URL."""

    name: str
    documents: DocumentCounts
    tokens: int
    lost_tokens: int


@dataclass(frozen=True, kw_only=True)
class ImageCounts:
    """The stored images. An image that two segments show is two `uses` of one file."""

    files: int
    bytes: int
    uses: int
    tokens: int


@dataclass(frozen=True, kw_only=True)
class ConcatEstimate:
    """What joining the same text and cutting it at each row's end would give, on average."""

    rows: int
    split_documents: int
    tokens_in_split_documents: int


@dataclass(frozen=True)
class Spread:
    """How a count varies from row to row."""

    mean: float
    min: int
    max: int


@dataclass(frozen=True)
class PaddingCost:
    """What the same segments would take if they were padded and not packed.

    Every packed row counts as `seq_len` slots, so a few nearly empty rows may save less than 0.
    """

    slots: int
    compute_saved: float


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """All that a build counted. docs/reference.md explains each entry."""

    rows: int
    seq_len: int
    fill: float
    lower_bound_rows: int
    segments: int
    documents: DocumentCounts
    tokens: StoredTokenCounts
    # These two count documents, by the reason for dropping them and by warning.
    drop_reasons: dict[str, int]
    notes: dict[str, int]
    # This counts records by the column or key that was not read. Version 0.1 did not.
    unread: dict[str, int] = field(default_factory=dict)
    # A document that lies in several rows counts in the row of its first segment.
    documents_per_row: Spread
    segments_per_row: Spread
    # The keys are "mean", "min", "max" and percentiles such as "p50". Only the mean is a float.
    # They are the lengths before any cut.
    document_lengths: dict[str, int | float]
    # The keys are the shares of the documents to keep whole, such as "99%".
    seq_len_to_keep: dict[str, int]
    padding: dict[str, PaddingCost]
    # These are the lengths of the segments in the first rows, which the HTML page draws.
    first_rows: list[list[int]]
    inputs: list[InputTotals] = field(default_factory=list)
    concat: ConcatEstimate | None = None
    images: ImageCounts | None = None
    # Held-out documents are in the validation dataset, and so in none of the counts above.
    held_out: int = 0
    # This many of the ids that --exclude listed belong to no record.
    ids_not_found: int = 0

    @property
    def has_cut_documents(self) -> bool:
        """Whether any document was truncated for its length, and not only by --skip-seen."""
        return self.documents.truncated > self.notes.get(PARTLY_SEEN, 0)


def list_reasons(reasons: dict[str, int]) -> str:
    """Puts counts by reason into words: "3 empty, 1 too long"."""
    return ", ".join(f"{count:,} {reason}" for reason, count in reasons.items())
