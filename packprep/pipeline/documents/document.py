"""A batch of records after tokenizing: the one type that every kind produces."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from packprep.pipeline.tokenizing.tokens import Tokens


@dataclass(frozen=True, kw_only=True)
class History:
    """What an earlier build recorded of each record."""

    sources: list[str]
    lines: list[int]
    ids: list[str | None]
    lengths: list[int]
    reasons: dict[int, str]
    details: dict[int, str]
    # Per sequence: the tokens that were cut from its start.
    offsets: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Documents:
    """Document d is sequences `d * sides` onward of `tokens`. A pair has two, chosen first."""

    tokens: Tokens
    # Each document's index among the batch's records.
    records: np.ndarray
    sides: int = 1
    # Per token, whether it is to be predicted. None when all are.
    mask: np.ndarray | None = None
    desirable: np.ndarray | None = None
    # For a sequence: the tokens before its response, and the lengths at which a turn is whole.
    prompt_length: Callable[[int], int] = lambda sequence: 0
    turn_ends: Callable[[int], list[int]] = lambda sequence: []
    # Records that gave no document, with the cause.
    unusable: dict[int, str] = field(default_factory=dict)
    # How many documents each remark applies to.
    notes: Counter[str] = field(default_factory=Counter)
    history: History | None = None
