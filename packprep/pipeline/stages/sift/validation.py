"""Which documents `--validation` holds out.

Each document has a key: the hash of its prompt, or of all its tokens if it has none. Documents with
one key stay together. The key gives a rank, and those that rank below a threshold are held out:

    held out before | new ones, by their keys | groups that are too large | trained on before
                             ^ threshold

So a repacked document keeps its side, and a new one joins any stored one that has its key.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from fractions import Fraction

import numpy as np

from packprep.formats.columns import LOSS_MASK
from packprep.pipeline.documents.identity import NO_PROMPT, PROMPT_HASHES
from packprep.pipeline.inputs.source import Source
from packprep.pipeline.stages.encode import Encoded
from packprep.pipeline.stages.encode.files import PROMPTS, RECORD, RECORDS, Chunk
from packprep.storage.paths import Location

# Prompts are counted in this many documents: those with the lowest hashes, whatever their order.
_SAMPLE = 10_000
# A prompt is common if more than this share of the documents have it.
_COMMON_SHARE = 0.1
# So few documents may well be the answers to one real prompt, however small the corpus.
_FEW = 10
# A rank is a tier in its top two bits, above the rest of the key.
_TIER_SIZE = 1 << 62


class Tier(IntEnum):
    HELD_OUT = 0
    NEW = 1
    TOO_LARGE = 2
    TRAINED = 3


@dataclass(frozen=True, kw_only=True)
class Split:
    # For each input
    tiers: list[Tier]
    # The prompts that many documents have, such as a greeting, and how many of the sample those are
    common: dict[int, int] = field(default_factory=dict)
    sampled: int = 0
    # The keys that move a new document to another tier
    too_large: list[int] = field(default_factory=list)
    held_keys: list[int] = field(default_factory=list)
    trained_keys: list[int] = field(default_factory=list)
    threshold: int = 0

    def keys(self, hashes: np.ndarray) -> np.ndarray:
        """A document's first prompt that is not common, or else its rarest.

        A prompt that most documents have tells none of them apart. Only copies then stay together.
        """
        candidates = np.column_stack([hashes["prompts"], hashes["whole"]])
        counts = np.where(candidates == NO_PROMPT, np.inf, 0)
        for prompt, count in self.common.items():
            counts[candidates == np.uint64(prompt)] = count
        counts[:, -1] = max(self.sampled / 2, _FEW)
        return np.asarray(candidates[np.arange(len(hashes)), counts.argmin(axis=1)])

    def ranks(self, keys: np.ndarray, sources: np.ndarray) -> np.ndarray:
        tiers = np.array(self.tiers, np.uint64)[sources]
        new = tiers == Tier.NEW
        for tier, listed in (
            (Tier.TOO_LARGE, self.too_large),
            (Tier.TRAINED, self.trained_keys),
            (Tier.HELD_OUT, self.held_keys),
        ):
            tiers[new & np.isin(keys, np.array(listed, np.uint64))] = tier
        return tiers * np.uint64(_TIER_SIZE) + keys // np.uint64(4)

    def holds_out(self, work: Location, chunk: Chunk, sources: Sequence[int]) -> np.ndarray:
        """For each record of the chunk. `sources` has the input of each of its parts."""
        hashes, inputs, packed = _read(work, chunk, sources)
        return np.asarray(
            packed & (self.ranks(self.keys(hashes), inputs) < np.uint64(self.threshold))
        )


def choose_split(work: Location, encoded: Encoded, sources: list[Source], scale: float) -> Split:
    """`scale` takes a count among these documents, which may be a sample, to one in the corpus."""
    asked = encoded.options.validation
    assert asked is not None
    packed = max(sum(encoded.ledger.kept_lengths.counts.values()), 1)
    if isinstance(asked, str):
        share = Fraction(asked.removesuffix("%")) / 100
        count = max(1, round(share * packed))
    else:
        count = max(1, round(asked / scale))
        share = Fraction(count, packed)

    sides = [source.earlier_split for source in sources]
    earlier_sizes = {side.size for side in sides if side and side.held_out}
    tiers = [
        (Tier.HELD_OUT if side.held_out else Tier.TRAINED) if side and earlier_sizes else Tier.NEW
        for side in sides
    ]
    split = Split(tiers=tiers)
    if LOSS_MASK.name in encoded.dtypes:
        common, sampled = _common_prompts(work, encoded)
        too_large = [prompt for prompt, seen in common.items() if seen > 2 * share * sampled]
        split = replace(split, common=common, sampled=sampled, too_large=too_large)

    has_both = bool(earlier_sizes) and Tier.NEW in tiers
    if has_both:
        split = replace(split, held_keys=_stored_keys(work, encoded, split, Tier.HELD_OUT))

    if earlier_sizes - {asked}:
        # Another size was asked for, so just enough documents change sides to give it.
        threshold = _rank_above(work, encoded, split, count)
    elif isinstance(asked, str):
        threshold = Tier.NEW * _TIER_SIZE + int(share * _TIER_SIZE)
    else:
        threshold = _rank_above(work, encoded, split, count)
        threshold = min(max(threshold, Tier.NEW * _TIER_SIZE), Tier.TRAINED * _TIER_SIZE)
    split = replace(split, threshold=threshold)

    if has_both:
        split = replace(split, trained_keys=_stored_keys(work, encoded, split, Tier.TRAINED))
    return split


def _common_prompts(work: Location, encoded: Encoded) -> tuple[dict[int, int], int]:
    """Copies count once, and dropped records count, so no other option changes the result."""
    sample = np.empty(0, PROMPT_HASHES)
    for hashes, _, _ in _read_all(work, encoded):
        sample = np.concatenate([sample, hashes[hashes["prompts"][:, 0] != NO_PROMPT]])
        sample = sample[np.unique(sample["whole"], return_index=True)[1][:_SAMPLE]]
    prompts, counts = np.unique(sample["prompts"], return_counts=True)
    least = max(_COMMON_SHARE * len(sample), min(_FEW, len(sample) / 2))
    common = (counts > least) & (prompts != NO_PROMPT)
    return dict(zip(prompts[common].tolist(), counts[common].tolist(), strict=True)), len(sample)


def _stored_keys(work: Location, encoded: Encoded, split: Split, tier: Tier) -> list[int]:
    """Of the trained documents, which are many, only those that a new one would be held out by."""
    found: set[int] = set()
    for hashes, sources, packed in _read_all(work, encoded):
        keys = split.keys(hashes[packed & (np.array(split.tiers)[sources] == tier)])
        if tier == Tier.TRAINED:
            new = np.full(len(keys), split.tiers.index(Tier.NEW))
            keys = keys[split.ranks(keys, new) < np.uint64(split.threshold)]
        found.update(keys.tolist())
    return sorted(found)


def _rank_above(work: Location, encoded: Encoded, split: Split, count: int) -> int:
    """The threshold that holds out `count` documents, and any others with the last one's key."""
    lowest = np.empty(0, np.uint64)
    for hashes, sources, packed in _read_all(work, encoded):
        ranks = split.ranks(split.keys(hashes), sources)
        lowest = np.sort(np.append(lowest, ranks[packed]))[:count]
    return min(int(lowest.max(initial=0)) + 1, 2**64 - 1)


def _read_all(work: Location, encoded: Encoded) -> Iterator[tuple[np.ndarray, ...]]:
    for origin in encoded.origins:
        yield _read(work, origin.chunk, [part.source for part in origin.parts])


def _read(work: Location, chunk: Chunk, sources: Sequence[int]) -> tuple[np.ndarray, ...]:
    """Each record's hashes, its input, and whether it is packed."""
    records = np.frombuffer((work / chunk.file(RECORDS)).read_bytes(), RECORD)
    hashes = np.frombuffer((work / chunk.file(PROMPTS)).read_bytes(), PROMPT_HASHES)
    return hashes, np.array(sources)[records["part"]], records["kept"] > 0
