"""What a loader state of version 1 was saved for.

Of a mix, such a state has only a hash of its datasets and quotas. To go on under other weights,
the old quotas are needed. So the weights and lengths that people write are tried against the hash,
which can fail to find them, but cannot find wrong ones.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import chain, combinations, islice, pairwise
from typing import Any

from packprep.errors import PackprepError
from packprep.formats.manifest import digest
from packprep.order.blend import Blend, Phase
from packprep.order.sources import Dataset, Source
from packprep.order.weights import divide, rows_to_show

_TRIES = 600_000  # A few seconds
_ROUND_ROWS = sorted(
    {n * 10**e for n in range(1, 100) for e in range(8)} | {2**e for e in range(31)}
)


def find_saved_source(fingerprint: str, source: Source) -> tuple[Blend, Sequence[Dataset]]:
    for own in _nested(source):
        if own.fingerprint == fingerprint:
            return own.blend, own.datasets
    if not source.sources:
        raise PackprepError(
            "This state was saved for another dataset, or for a mix. A dataset that was built "
            "again with other records or options is another one. Resume on the old one, and add "
            "new data as a dataset of its own, in a mix."
        )
    for members, quotas in _likely_mixes(source):
        if digest([[own.fingerprint for own in members], quotas]) == fingerprint:
            datasets = [dataset for own in members for dataset in own.datasets]
            return blend_of_quotas(members, quotas), datasets
    raise PackprepError(
        "This state was saved for another dataset, or by the first release for another mix, whose "
        "weights it does not record. Load it into a loader of that mix, and take that loader's "
        "state_dict(), which does. Then load that here, with allow_changes=True."
    )


def blend_of_quotas(sources: Sequence[Source], quotas: Sequence[int]) -> Blend:
    """A mix of the first release, which had each source's rows in an epoch and nothing else."""
    shares = tuple(quota / sum(quotas) for quota in quotas)
    phase = Phase(start=0, quotas=tuple(quotas), count=0, shares=shares)
    return Blend(rows=sum(quotas), parts=tuple(own.blend for own in sources), phases=(phase,))


def _nested(source: Source) -> Iterator[Source]:
    yield source
    for own in source.sources:
        yield from _nested(own)


def _likely_mixes(mix: Source) -> Iterator[tuple[list[Source], list[int]]]:
    """The old datasets are all of these, or all but the last few, or all but one."""
    count = len(mix.sources)
    choices = [tuple(range(stop)) for stop in range(count, 0, -1)]
    choices += [own for own in combinations(range(count), count - 1) if own and own not in choices]
    present = [Fraction(share).limit_denominator(10**6) for share in mix.blend.phases[0].shares]
    for stated_rows in ([None, len(mix)], _ROUND_ROWS):
        for chosen in choices:
            members = [mix.sources[n] for n in chosen]
            lengths, kept = list(map(len, members)), [present[n] for n in chosen]
            tries = (
                (members, divide(rows or rows_to_show(lengths, weights), weights))
                for weights in chain([kept] if any(kept) else [], _simple_weights(len(chosen)))
                for rows in stated_rows
            )
            yield from islice(tries, _TRIES // 2 // len(choices))


def _simple_weights(count: int) -> Iterator[Sequence[Any]]:
    """Small ratios, then percentages, then thousandths."""
    for total in (*range(1, 11), 20, *range(11, 20), 100, 1000):
        for cuts in combinations(range(1, total), count - 1):
            yield [stop - start for start, stop in pairwise((0, *cuts, total))]
