"""Quotas and turns, against exact fractions and a slot-by-slot walk."""

import math
import random
from fractions import Fraction
from itertools import accumulate

import pytest

from packprep.ordering.quotas import parse_weights
from packprep.ordering.shares import SourceSize


def schedule_of(sources, weights):
    names = list(map(str, range(len(sources))))
    return parse_weights(names, weights, "tokens", 1000, None).plan_schedule(sources)


@pytest.mark.parametrize("seed", range(20))
def test_quotas_are_those_of_exact_fractions(seed):
    rng = random.Random(seed)
    rows = rng.choice([1, 7])
    # With every source twice, the middle falls exactly on a row.
    sources = [SourceSize(rows, rng.randint(7, 40), 1) for _ in range(rng.randint(1, 6))] * 2
    weights = [1, *(rng.randint(0, 3) for _ in sources[2::2])] * 2
    exact = [w / Fraction(s.row_size("tokens")) for w, s in zip(weights, sources, strict=True)]
    shares = [weight / sum(exact) for weight in exact]
    total = min(math.lcm(*(share.denominator for share in shares)), 2**31)
    (phase,) = schedule_of(sources, weights).phases
    assert list(accumulate(phase.quotas)) == [int(total * end) for end in accumulate(shares)]


@pytest.mark.parametrize("seed", range(20))
def test_each_position_draws_on_the_dataset_whose_count_rises_there(seed):
    rng = random.Random(seed)
    sources = [SourceSize(1, rng.randint(1, 4), 1) for _ in range(5)]
    phases = {
        count: rng.sample([1, *(rng.randint(0, 3) for _ in range(4))], 5)
        for count in (0, 50, 51, 52, 200)
    }
    schedule = schedule_of(sources, phases)
    start = rng.choice([0, 10, 10**12])
    numbers, draws = schedule.find_draws(start, start + 150)
    counts = schedule.rows_by_dataset(start)
    for number, draw in zip(numbers, draws, strict=True):
        assert draw == counts[number]
        counts[number] += 1
        assert counts == schedule.rows_by_dataset(sum(counts))
