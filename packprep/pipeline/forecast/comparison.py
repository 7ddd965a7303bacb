"""A forecast's result, in the order in which `plan --json` prints it."""

from dataclasses import dataclass

from packprep.formats.statistics import DocumentCounts, TokenCounts


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What a build at one length, with one strategy, would give."""

    seq_len: int
    strategy: str
    rows: int
    fill: float
    documents: DocumentCounts
    tokens: TokenCounts
    drop_reasons: dict[str, int]
    steps: int | None


@dataclass(frozen=True)
class SampleSize:
    share: float
    documents: int


@dataclass(frozen=True)
class Comparison:
    # None if all of the input was read.
    sample: SampleSize | None
    plans: list[Outcome]
