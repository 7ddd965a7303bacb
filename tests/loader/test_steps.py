"""How a step's rows are divided among ranks and batches, and what its totals are."""

from itertools import islice

import numpy as np
import pytest

from packprep import PackedLoader, mix
from packprep.errors import UsageError
from packprep.loader import steps
from packprep.loader.steps import split_by_cost
from tests.loader.runs import all_ranks, next_step, numbered, sources_and_docs, take_steps
from tests.support import segment
from tests.training import docs_of, flat, labels_of, random_rows, real_segments, stored

pytestmark = pytest.mark.filterwarnings("ignore:(These datasets|An epoch of)")


def test_five_rows_on_two_ranks_take_equal_steps(tmp_path):
    loaders = all_ranks(numbered(tmp_path, 5), 2, 2, shuffle=False)
    assert [len(loader) for loader in loaders] == [2, 2]
    taken = [[batch.doc_ids.tolist() for batch in loader] for loader in loaders]
    assert taken == [[[0, 1], [4]], [[2, 3], [-1]]]


def test_a_new_loop_does_not_begin_with_the_largest_plan(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "_ROWS_PLANNED_AT_ONCE", 4)
    mixed = mix([numbered(tmp_path, 20)] * 30, None)
    loader, planned = PackedLoader(mixed, 2), []
    list(islice(loader, 100))
    count = mixed._source.row_counts
    monkeypatch.setattr(mixed._source, "row_counts", lambda r: planned.append(len(r)) or count(r))
    next(iter(loader))
    assert planned == [4]


def test_any_split_shows_each_row_once_with_exact_totals(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "_ROWS_PLANNED_AT_ONCE", 10)
    rng = np.random.default_rng(0)
    for case in range(40):
        align = int(rng.choice([1, 4]))
        rows = random_rows(rng.integers(1, 40), seed=case, masked=case % 2, align=align)
        dataset = stored(tmp_path / str(case), rows, 32, rows_per_shard=9, align=align)
        world, size, accumulate = rng.integers(1, 4, 3).tolist()
        balance, static = (rng.random(2) < 0.5).tolist()
        loaders = all_ranks(
            dataset,
            world,
            size,
            accumulation_steps=accumulate,
            balance=balance,
            static_shapes=static,
        )
        epoch = take_steps(loaders)
        assert len(epoch) * accumulate == len(loaders[0])
        pieces = flat(rows)
        assert sorted(docs_of(flat(epoch))) == list(range(len(pieces)))
        for step in epoch:
            targets = sum(int((batch.labels != -100).sum()) for batch in step)
            assert sum(batch.num_targets for batch in step) == targets
            for batch in step:
                expected = [pieces[doc] for doc in docs_of([batch])]
                assert real_segments(batch) == [piece["ids"] for piece in expected]
                assert real_segments(batch, "labels") == [labels_of(piece) for piece in expected]
                assert (batch.step_targets, batch.step_segments) == (targets, len(docs_of(step)))
                assert batch.cu_seqlens[-1] == len(batch.input_ids) > 0
                assert batch.position_ids.max() < batch.max_seqlen <= 32
                assert len(batch.input_ids) % align == 0
                assert static or batch.cu_seqlens.diff().min() > 0
        shapes = {(len(b.input_ids), len(b.cu_seqlens), b.max_seqlen) for b in flat(epoch)}
        assert len(shapes) == 1 or not static


def test_one_and_nine_targets_are_each_divided_by_ten(tmp_path):
    dataset = stored(tmp_path, [[[1, 2]], [list(range(10))]], 16)
    accumulated = list(PackedLoader(dataset, 1, accumulation_steps=2))
    assert sorted(batch.num_targets for batch in accumulated) == [1, 9]
    assert [batch.loss_scale for batch in accumulated] == [1 / 10, 1 / 10]
    assert [batch.loss_scale for batch in take_steps(all_ranks(dataset, 2, 1))[0]] == [
        2 / 10,
        2 / 10,
    ]


def test_drop_last_drops_other_rows_each_epoch(tmp_path):
    loaders = all_ranks(numbered(tmp_path, 23), 2, 3, drop_last=True)
    first, second = (docs_of(flat(take_steps(loaders))) for _ in range(2))
    assert len(loaders[0]) == 3 and len(set(first)) == len(first) == len(second) == 18
    assert set(first) != set(second)


def test_balancing_gains_what_it_reports(tmp_path):
    rng = np.random.default_rng(0)
    rows = [[[1] * 32] if rng.random() < 0.3 else [[1] * 4] * 8 for _ in range(128)]
    dataset = stored(tmp_path, rows, 32)
    slowest = {}
    for balance in (False, True):
        epoch = take_steps(all_ranks(dataset, 4, 4, balance=balance))
        costs = np.array([[int((b.cu_seqlens.diff() ** 2).sum()) for b in step] for step in epoch])
        slowest[balance] = costs.max(1).sum() / costs.mean(1).sum()
    gain = slowest[False] / slowest[True]
    assert gain > 1.1
    assert all_ranks(dataset, 4, 4)[0].balance_report() == pytest.approx(
        {"unbalanced": slowest[False], "balanced": slowest[True], "gain": gain}
    )


def test_the_dearest_row_gets_the_cheapest_company():
    hands = split_by_cost(np.array([30, 100, 30, 1, 30, 1]), 2)
    assert hands == [[1, 3, 5], [0, 2, 4]]


@pytest.mark.parametrize("masked", [False, True])
def test_under_average_sample_each_segment_with_a_target_weighs_the_same(tmp_path, masked):
    idle = segment([5, 6, 7], [1, 0, 0]) if masked else segment([5])
    rows = [[*row, idle] for row in random_rows(11, masked=masked)]
    half = stored(tmp_path / "half", rows[:5], 40, rows_per_shard=2)
    dataset = mix([half, stored(tmp_path / "rest", rows[5:], 40, rows_per_shard=4)], [5, 6])
    loaders = all_ranks(dataset, 2, 2, accumulation_steps=2, average="sample")
    for _ in range(2):
        shares = []
        for batch in next_step(loaders):
            weights = batch.loss_weights * (batch.labels != -100) / batch.step_targets
            shares += [
                float(part.sum()) for part in weights.split(batch.cu_seqlens.diff().tolist())
            ]
        shares = [share for share in shares if share]
        assert shares == pytest.approx([1 / len(shares)] * len(shares))
    with pytest.raises(UsageError, match="average is 'row'"):
        PackedLoader(dataset, average="row")


def test_documents_are_named_in_full_before_their_step_is_reached(sources):
    loaders = all_ranks(mix(sources[:2], [1, 1]), 2, 2)
    documents = loaders[1].documents_at(1000)
    for loader in loaders:
        loader.skip(1000)
    assert documents == [
        {"source_id": n, "doc_id": doc, "id": f"d{doc}", "source": f"{n}.jsonl", "line": doc + 1}
        for n, doc in sources_and_docs(next_step(loaders))
    ]
