"""A batch of records after tokenizing, and the conversion that made them.

A document is one or more sequences of tokens. A text has one, and a pair has two:

    tokens            [a b c] [d e] [d f g]
    sequence_counts   [  1  ] [     2     ]

Records, documents and sequences are each numbered from 0 within the batch.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from packprep.formats.columns import COLUMNS, LOSS_MASK, Column
from packprep.formats.manifest import TokenizerInfo
from packprep.formats.segments import starts_of
from packprep.pipeline.ledger import Problems
from packprep.pipeline.options import Options
from packprep.pipeline.tokenize.tokens import Tokens


@dataclass(frozen=True, kw_only=True)
class History:
    """What an earlier build recorded of each record, for a repacked dataset to keep."""

    sources: list[str]
    lines: np.ndarray
    ids: list[str | None]
    lengths: np.ndarray
    reasons: dict[int, str]
    details: dict[int, str]


@dataclass(frozen=True, kw_only=True)
class Documents:
    """The documents of one batch of records, and what became of the records that gave none."""

    kind: str
    tokens: Tokens
    # For each document, the index of its record and the number of its sequences.
    records: np.ndarray
    sequence_counts: np.ndarray
    # Each column has a value for each token, or for each sequence if it is stored per segment.
    # images.py and infilling.py add tokens, and must lengthen each per-token column to match.
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    # Whether a document's sequences may lie in different rows, as those of a divided chat may.
    apart: bool = False
    history: History | None = None
    # For each document of plain text, that text, if --fim may need it.
    texts: list[str] = field(default_factory=list)
    # For each sequence that --fim has transformed, the lengths of its examples.
    example_lengths: dict[int, list[int]] = field(default_factory=dict)

    # These are functions because few builds ask for them, or only for a few documents.
    # For a sequence, the number of tokens before its response.
    prompt_length: Callable[[int], int] = lambda sequence: 0
    # For a sequence, the lengths at which it ends with a whole turn.
    turn_ends: Callable[[int], list[int]] = lambda sequence: []
    # For a document, the ids of its prompt, tokenized without what follows.
    prompt_ids: Callable[[int], np.ndarray] | None = None
    # For an id in the column `image_ids`, the image's file.
    read_image: Callable[[int], bytes] = lambda image_id: b""

    # The records that gave no document, each with the cause.
    unusable: dict[int, str] = field(default_factory=dict)
    # The records that gave no document because of --where.
    filtered: list[int] = field(default_factory=list)
    problems: Problems = field(default_factory=dict)
    # The records that gave a document, but are dropped for one of their problems.
    skipped: dict[int, str] = field(default_factory=dict)
    # The documents whose records are marked as not to be trained.
    switched_off: list[int] = field(default_factory=list)
    # The documents that --skip-seen leaves out whole.
    seen: list[int] = field(default_factory=list)
    # How many documents each remark applies to.
    notes: Counter[str] = field(default_factory=Counter)
    # How many documents left each column or key unread.
    unread: Counter[str] = field(default_factory=Counter)

    @property
    def mask(self) -> np.ndarray | None:
        """For each token, whether it is trained. It is None if all are."""
        return self.columns.get(LOSS_MASK.name)

    @cached_property
    def first_sequences(self) -> np.ndarray:
        """For each document, its first sequence."""
        return starts_of(self.sequence_counts)

    @cached_property
    def owners(self) -> np.ndarray:
        """For each sequence, its document."""
        return np.repeat(np.arange(len(self.records)), self.sequence_counts)

    def span(self, sequence: int, start: int = 0, stop: int | None = None) -> slice:
        """Returns where a sequence's tokens from `start` to `stop` lie among the batch's."""
        first, last = self.tokens.bounds[sequence : sequence + 2].tolist()
        return slice(first + start, last if stop is None else first + stop)

    def sequences_of(self, doc: int) -> range:
        """Returns the numbers of a document's sequences."""
        first = self.first_sequences[doc]
        return range(first, first + self.sequence_counts[doc])

    def per_document(self, combine: np.ufunc, per_sequence: np.ndarray) -> np.ndarray:
        """Combines the values of each document's sequences: with np.add, into their sum."""
        if len(per_sequence) == len(self.records):  # Each document has one sequence.
            return per_sequence
        return combine.reduceat(per_sequence, self.first_sequences)


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """All that turns a record into a document. It is frozen, to be fingerprinted and sent."""

    options: Options
    # The columns that --keep-column adds.
    kept: tuple[Column, ...] = ()
    # None if the input is token ids, and nothing says which tokenizer made them.
    tokenizer: TokenizerInfo | None = None
    # The tokenizer's family, if a fast engine is to be used.
    family: str | None = None
    # Tokens such as `eos_token`, by the names under which a template sees them.
    named_tokens: dict[str, str] = field(default_factory=dict)
    # The tokens that mark the parts of an example, under --fim.
    sentinels: tuple[str, ...] = ()
    templates: dict[str, str] = field(default_factory=dict)
    # Whether prompts are found by the mask, because some input has nothing else to show them.
    prompts_by_mask: bool = False
    # Whether copies of earlier or of excluded records are dropped.
    drops_copies: bool = False
    # The description of the processor. Without one, a record with images is refused, and told why.
    processor: dict[str, Any] | None = None
    why_no_images: str = (
        "The file's first records have none, so the build is for text. "
        "Pass --image-root DIR, such as the file's folder, to read them."
    )

    @property
    def columns(self) -> list[Column]:
        """All the columns that documents may have."""
        return [*COLUMNS, *self.kept]

    @property
    def tokenizer_file(self) -> str:
        """The name of the tokenizer's file among the shared working files."""
        digest = self.tokenizer.hash.partition(":")[2] if self.tokenizer else None
        return f"tokenizer-{digest}.json"
