"""A batch of records after tokenizing: the one type that every kind produces.

A document is one or more sequences of tokens, which will share a row. Text has one, a pair two.

    tokens            [a b c] [d e] [d f g]
    sequence_counts   [  1  ] [     2     ]
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from packprep.formats.columns import LOSS_MASK
from packprep.formats.segments import starts_of
from packprep.pipeline.accounting.problems import Problems
from packprep.pipeline.tokenizing.tokens import Tokens


@dataclass(frozen=True, kw_only=True)
class History:
    """What an earlier build recorded of each record."""

    sources: list[str]
    lines: np.ndarray
    ids: list[str | None]
    lengths: np.ndarray
    reasons: dict[int, str]
    details: dict[int, str]


@dataclass(frozen=True, kw_only=True)
class Documents:
    kind: str
    tokens: Tokens
    # Per document: its index among the batch's records, and how many sequences it has.
    records: np.ndarray
    sequence_counts: np.ndarray
    # By name: a value for each token, or for each sequence if the column is per segment.
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    # For a sequence: the tokens before its response, and the lengths at which a turn is whole.
    prompt_length: Callable[[int], int] = lambda sequence: 0
    turn_ends: Callable[[int], list[int]] = lambda sequence: []
    # For a document: the ids of its prompt, encoded without what follows
    prompt_ids: Callable[[int], np.ndarray] | None = None
    # The file of an image that the column `image_ids` names
    read_image: Callable[[int], bytes] = lambda image: b""
    # Whether a document's sequences may lie in different rows, as the turns of a chat may
    apart: bool = False
    # Records that gave no document, with the cause.
    unusable: dict[int, str] = field(default_factory=dict)
    problems: Problems = field(default_factory=dict)
    # Records that gave a document, but are dropped for what it lost, with the cause
    skipped: dict[int, str] = field(default_factory=dict)
    # How many documents each remark applies to.
    notes: Counter[str] = field(default_factory=Counter)
    # How many documents left each column or key unread.
    unread: Counter[str] = field(default_factory=Counter)
    # Documents whose records are marked as not to be trained
    switched_off: list[int] = field(default_factory=list)
    history: History | None = None

    @property
    def mask(self) -> np.ndarray | None:
        """Per token, whether it is to be predicted. None when all are."""
        return self.columns.get(LOSS_MASK.name)

    @cached_property
    def first_sequences(self) -> np.ndarray:
        return starts_of(self.sequence_counts)

    @cached_property
    def owners(self) -> np.ndarray:
        """Each sequence's document."""
        return np.repeat(np.arange(len(self.records)), self.sequence_counts)

    def span(self, sequence: int, start: int = 0, stop: int | None = None) -> slice:
        """Where those of the sequence's tokens lie among all the batch's."""
        first, last = self.tokens.bounds[sequence : sequence + 2].tolist()
        return slice(first + start, last if stop is None else first + stop)

    def sequences_of(self, doc: int) -> range:
        first = self.first_sequences[doc]
        return range(first, first + self.sequence_counts[doc])

    def per_document(self, combine: np.ufunc, per_sequence: np.ndarray) -> np.ndarray:
        """With np.add, a sum over each document's sequences."""
        return combine.reduceat(per_sequence, self.first_sequences)
