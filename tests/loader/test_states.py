"""A saved state that is damaged, and one that is loaded after a takedown."""

import json
import random
import warnings
from itertools import islice

import numpy as np
import pytest
import torch

from packprep import PackedArrowDataset, PackedLoader, PackprepError, mix
from tests.loader.runs import all_ranks, next_step, sources_and_docs, write_named
from tests.support import ROOT, sweep
from tests.training import docs_of, random_rows, through_json

pytestmark = pytest.mark.filterwarnings("ignore:(These datasets|An epoch of|The phase from)")
FIXTURES = ROOT / "tests/fixtures"
JUNK = [None, "", "x", "7", -1, 0, 1, 3, 0.5, 10**30, float("nan"), float("inf"), True, [], {}, [1]]


def damage(value, rng):
    """A copy with one part replaced, removed, cut short or changed by one bit."""
    if isinstance(value, dict | list) and value and rng.random() < 0.95:
        copy = value.copy()
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        key = "dataset" if "dataset" in value and rng.random() < 0.5 else key
        if rng.random() < 0.1:
            del copy[key]
        else:
            copy[key] = damage(value[key], rng)
        return copy
    if isinstance(value, str) and value and rng.random() < 0.9:
        if value[0] in "[{" and rng.random() < 0.7:
            return json.dumps(damage(json.loads(value), rng))
        at = rng.randrange(len(value))
        flipped = chr(ord(value[at]) ^ 1 << rng.randrange(7)) + value[at + 1 :]
        return value[:at] + rng.choice([flipped, flipped, ""])
    if type(value) is int and rng.random() < 0.4:
        return value ^ 1 << rng.randrange(4)
    return rng.choice(JUNK)


def text_and_chats(**options):
    text = PackedArrowDataset(FIXTURES / "v1/text", **options)
    return [PackedArrowDataset(FIXTURES / "v1/chats"), text]


def scheduled(**options):
    return mix(text_and_chats(**options), {0: [1, 1], 100: [1, 3]}, by="tokens")


def resumed(dataset, state, allow_changes):
    loader = PackedLoader(dataset, 1)
    with warnings.catch_warnings(action="ignore"):
        loader.load_state_dict(state, allow_changes)
    documents = [loader.documents_at(loader.step)]
    return documents + [sources_and_docs([next(iter(loader))]) for _ in range(4)]


def old_state(name):
    saved = json.loads((FIXTURES / name).read_text())
    return saved.get("state", saved)


@pytest.mark.parametrize("allow_changes", [False, True])
def test_a_damaged_state_is_refused_or_resumes_as_if_it_were_whole(allow_changes):
    loader = PackedLoader(scheduled(exclude=["frost"]), 1)
    loader.load_state_dict(old_state("v2/runs/changed.json"))
    state, dataset, rng = through_json(loader.state_dict()), scheduled(), random.Random(0)
    expected, refused, cases = resumed(dataset, state, allow_changes), 0, sweep(range(8000), 20)
    for _ in cases:
        damaged = damage(state, rng)
        try:
            assert resumed(dataset, damaged, allow_changes) == expected, damaged
        except PackprepError as error:
            assert any(cause in str(error) for cause in ("damaged: ", "not a state", "newer"))
            refused += 1
    assert refused > 0.9 * len(cases)


@pytest.mark.parametrize("allow_changes", [False, True])
@pytest.mark.parametrize("name", ["v1/states/plain.json", "v2/runs/changed.json"])
def test_a_damaged_state_of_an_earlier_release_raises_no_other_error(name, allow_changes):
    """These have no checksum, so a value that is changed to another possible one may pass."""
    dataset = text_and_chats()[1] if name.startswith("v1") else scheduled()
    state, rng, refused, cases = old_state(name), random.Random(0), 0, sweep(range(6000), 40)
    for _ in cases:
        damaged = damage(state, rng)
        try:
            resumed(dataset, damaged, allow_changes)
        except PackprepError:
            refused += 1
    assert refused > 0.6 * len(cases)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"epoch": "x"}, "epoch cannot be 'x'"),
        ({"world_size": 0}, "world_size cannot be 0"),
        ({"shuffle": "false"}, "shuffle is 'false'"),
        ({"seed": 9}, "two values of seed"),
        ({"rows_per_batch": 2}, "two values of step_rows"),
        ({"batches": 1}, "more batches than a step has"),
    ],
)
def test_the_cause_is_named(change, cause):
    with pytest.raises(PackprepError, match=f"damaged: .*{cause}"):
        resumed(scheduled(), old_state("v2/runs/changed.json") | change, False)


def test_numbers_that_a_checkpoint_gives_back_in_other_types_are_no_damage():
    (loader,) = all_ranks(scheduled(), 1, 1, old_state("v2/runs/changed.json"))
    state = loader.state_dict()
    others = {"rows": torch.tensor(4), "seed": np.int64(8), "shuffle": np.True_, "epoch": 0.0}
    assert resumed(scheduled(), state | others, False) == resumed(scheduled(), state, False)


@pytest.fixture
def folders(tmp_path):
    return [
        write_named(tmp_path / str(n), random_rows(20, seed=n), 32, rows_per_shard=6)
        for n in (0, 1)
    ]


def without(folder, docs):
    return PackedArrowDataset(folder, exclude=[f"d{doc}" for doc in docs])


@pytest.mark.parametrize("allow_changes", [False, True])
@pytest.mark.parametrize("listed_now", [[], [1, 5, 9, 20, 30], [20, 30]])
def test_excluded_documents_never_come_back(folders, listed_now, allow_changes):
    first = PackedLoader(without(folders[0], [1, 5, 9]), 4)
    docs_of(islice(first, 1))
    state = first.state_dict()
    reference = all_ranks(without(folders[0], [1, 5, 9, *listed_now]), 2, 2)
    next_step(reference)
    loaders = all_ranks(without(folders[0], listed_now), 2, 2, state, allow_changes)
    for _ in range(9):  # To the end of the next epoch, and through a new checkpoint at each step
        found, expected = next_step(loaders), next_step(reference)
        assert docs_of(found) == docs_of(expected) and not {1, 5, 9} & {*docs_of(found)}
        assert found[0].step_targets == sum(batch.num_targets for batch in found)
        loaders = all_ranks(without(folders[0], []), 2, 2, loaders[0].state_dict())


def test_each_dataset_of_a_mix_keeps_its_exclusions_even_while_it_is_away(folders):
    a, b = folders
    loader = PackedLoader(mix([without(a, [1]), without(b, [2]), without(a, [3])], [1, 1, 1]))
    (away,) = all_ranks(without(b, []), 1, 4, loader.state_dict(), True)
    again = mix([without(folder, []) for folder in (b, a, a)], [1, 1, 1])
    (back,) = all_ranks(again, 1, 4, away.state_dict(), True)
    missing = {(n, doc) for n in range(3) for doc in range(9)} - {*sources_and_docs(back)}
    assert missing == {(0, 2), (1, 1), (2, 3)}
