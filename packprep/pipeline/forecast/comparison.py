"""A forecast's result, in the order in which `plan --json` prints it."""

from dataclasses import dataclass

from packprep.formats.statistics import DocumentCounts, TokenCounts


@dataclass(frozen=True, kw_only=True)
class Margins:
    """With 95% confidence, the whole corpus gives figures within this much of a sample's."""

    rows: int
    input_tokens: int
    lost_tokens: int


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
    held_out: int
    margins: Margins | None


@dataclass(frozen=True)
class SampleSize:
    share: float
    documents: int


@dataclass(frozen=True)
class Comparison:
    # None if all of the input was read.
    sample: SampleSize | None
    plans: list[Outcome]
    # Exact copies that --drop-duplicates would drop. None if they were not counted.
    duplicates: int | None
    # The first strategy at each length, if --share-prefixes was not given and could be
    with_shared_prefixes: list[Outcome]
