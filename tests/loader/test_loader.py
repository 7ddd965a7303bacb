import shutil
from itertools import islice

import numpy as np
import pytest
import torch
from torch import distributed

import packprep
from packprep import PackedLoader
from packprep.errors import PackprepError, UsageError
from packprep.loader import loader as loader_module
from tests.parallel.processes import in_new_process
from tests.support import segment
from tests.training import (
    docs_of,
    flat,
    labels_of,
    random_rows,
    real_segments,
    stored,
    through_json,
)


def numbered(folder, count):
    """Row i is document i."""
    rows = [[[1] * (2 + i * 7 % 11)] for i in range(count)]
    return stored(folder, rows, 16, rows_per_shard=5)


def ranks(dataset, world_size, rows_per_batch, state=None, **options):
    loaders = [
        PackedLoader(dataset, rows_per_batch, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(through_json(state))
    return loaders


def steps(loaders, limit=None):
    """Each step's batches, from all ranks."""
    size = loaders[0].accumulation_steps
    runs = [list(islice(loader, limit and limit * size)) for loader in loaders]
    assert len({len(run) for run in runs}) == 1
    return [flat(run[at : at + size] for run in runs) for at in range(0, len(runs[0]), size)]


def test_five_rows_on_two_ranks_take_equal_steps(tmp_path):
    loaders = ranks(numbered(tmp_path, 5), 2, 2, shuffle=False)
    assert [len(loader) for loader in loaders] == [2, 2]
    taken = [[batch.doc_ids.tolist() for batch in loader] for loader in loaders]
    assert taken == [[[0, 1], [4]], [[2, 3], [-1]]]


def test_any_split_shows_each_row_once_with_exact_totals(tmp_path, monkeypatch):
    monkeypatch.setattr(loader_module, "_ROWS_PLANNED_AT_ONCE", 10)
    rng = np.random.default_rng(0)
    for case in range(40):
        align = int(rng.choice([1, 4]))
        rows = random_rows(rng.integers(1, 40), seed=case, masked=case % 2, align=align)
        dataset = stored(tmp_path / str(case), rows, 32, rows_per_shard=9, align=align)
        world, size, accumulate = rng.integers(1, 4, 3).tolist()
        balance, static = (rng.random(2) < 0.5).tolist()
        loaders = ranks(
            dataset,
            world,
            size,
            accumulation_steps=accumulate,
            balance=balance,
            static_shapes=static,
        )
        epoch = steps(loaders)
        assert len(epoch) * accumulate == len(loaders[0])
        pieces = flat(rows)
        assert sorted(docs_of(flat(epoch))) == list(range(len(pieces)))
        for step in epoch:
            targets = sum(int((batch.labels != -100).sum()) for batch in step)
            assert sum(batch.num_targets for batch in step) == targets
            for batch in step:
                own = [pieces[doc] for doc in docs_of([batch])]
                assert real_segments(batch) == [piece["ids"] for piece in own]
                assert real_segments(batch, "labels") == [labels_of(piece) for piece in own]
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
    assert [batch.loss_scale for batch in steps(ranks(dataset, 2, 1))[0]] == [2 / 10, 2 / 10]


def test_steps_stay_whole_after_a_peek(tmp_path):
    loader = PackedLoader(stored(tmp_path, random_rows(9), 32), 1, accumulation_steps=2)
    targets, steps = next(iter(loader)).num_targets, 0
    for batch in loader:
        targets += batch.num_targets
        if loader.step_ended:
            assert targets == batch.step_targets
            targets, steps = 0, steps + 1
    assert steps == 5


def test_drop_last_drops_other_rows_each_epoch(tmp_path):
    loaders = ranks(numbered(tmp_path, 23), 2, 3, drop_last=True)
    first, second = (docs_of(flat(steps(loaders))) for _ in range(2))
    assert len(loaders[0]) == 3 and len(set(first)) == len(first) == len(second) == 18
    assert set(first) != set(second)


def test_order_follows_seed_and_epoch_and_leaves_torch_s_generator_alone(tmp_path):
    dataset, before = numbered(tmp_path, 30), torch.get_rng_state()
    loader = PackedLoader(dataset, seed=1)
    first, second = docs_of(loader), docs_of(loader)
    assert loader.epoch == 2 and first != second and first != sorted(first)
    assert docs_of(PackedLoader(dataset, seed=1)) == first
    assert docs_of(PackedLoader(dataset, seed=2)) not in (first, second)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("mixed", [False, True])
def test_resuming_after_any_batch_continues_exactly(tmp_path, drop_last, mixed):
    dataset = numbered(tmp_path / "a", 13)
    if mixed:
        dataset = packprep.mix([dataset, numbered(tmp_path / "b", 3)], [1, 1], rows=13)
    options = {"rank": 1, "world_size": 2, "accumulation_steps": 2, "balance": True}
    loader = PackedLoader(dataset, 1, seed=3, drop_last=drop_last, **options)
    states, taken = [loader.state_dict()], []
    for _ in range(3):
        for batch in loader:
            taken.append(batch.doc_ids.tolist())
            states.append(loader.state_dict())
    assert len(taken) == 3 * (6 if drop_last else 8)
    for done, state in enumerate(states):
        resumed = PackedLoader(dataset, 1, drop_last=drop_last, **options)
        resumed.load_state_dict(through_json(state))
        rest = [b.doc_ids.tolist() for _ in range(resumed.epoch, 3) for b in resumed]
        assert rest == taken[done:]


def interrupted_with_workers(dataset):
    """The documents of an epoch that a new loader finishes, and that the first one does."""
    dataset[0]  # A fork inherits what is mapped.
    loader, resumed = (PackedLoader(dataset, 1, num_workers=workers) for workers in (2, 1))
    head = docs_of(islice(loader, 3))
    resumed.load_state_dict(loader.state_dict())
    return head + docs_of(resumed), head + docs_of(loader)


def test_workers_change_nothing_and_prefetched_batches_do_not_count(tmp_path):
    dataset = numbered(tmp_path, 12)
    expected = docs_of(PackedLoader(dataset, 1))
    assert in_new_process(interrupted_with_workers, dataset) == (expected, expected)


def test_resuming_reads_no_earlier_row(tmp_path):
    loader = PackedLoader(numbered(tmp_path, 20), 5, shuffle=False)
    ahead = PackedLoader(loader.dataset, 5, shuffle=False)
    ahead.skip(4 * 10**6 + 3)
    loader.load_state_dict(ahead.state_dict())
    for name in ("shard-00000001.arrow", "shard-00000002.arrow"):
        (tmp_path / name).unlink()
    assert docs_of(loader) == [15, 16, 17, 18, 19]


@pytest.mark.parametrize("balance", [False, True])
def test_saved_on_four_ranks_and_loaded_on_others(tmp_path, balance):
    dataset = numbered(tmp_path, 45)
    loaders = ranks(dataset, 4, 2, balance=balance)
    steps(loaders)
    head = docs_of(flat(steps(loaders, 2)))
    state = loaders[3].state_dict()
    assert state == loaders[0].state_dict()
    expected = [sorted(docs_of(step)) for step in steps(loaders)]
    for world, size, accumulate in [(2, 4, 1), (2, 2, 2), (1, 1, 8)]:
        resumed = ranks(dataset, world, size, state, accumulation_steps=accumulate)
        assert [sorted(docs_of(step)) for step in steps(resumed)] == expected
    for world, size in [(3, 1), (5, 3), (7, 7)]:
        rest = docs_of(flat(steps(ranks(dataset, world, size, state, balance=balance))))
        assert sorted(head + rest) == list(range(45))


def test_a_state_fits_its_own_data_only_wherever_that_lies(tmp_path):
    loader = PackedLoader(numbered(tmp_path / "a", 12), 2, accumulation_steps=2)
    next(iter(loader))
    state = loader.state_dict()
    moved = packprep.PackedArrowDataset(shutil.copytree(tmp_path / "a", tmp_path / "moved"))
    resumed = PackedLoader(moved, 2, accumulation_steps=2)
    resumed.load_state_dict(state)
    assert docs_of(resumed) == docs_of(loader)

    other = stored(tmp_path / "b", [[[1, 2]]] * 12, 16)
    with pytest.raises(PackprepError, match="another dataset"):
        PackedLoader(other, 2, accumulation_steps=2).load_state_dict(state)
    with pytest.raises(PackprepError, match="Save after the optimizer steps"):
        PackedLoader(moved, 4).load_state_dict(state)
    with pytest.raises(PackprepError, match="damaged"):
        resumed.load_state_dict(state | {"rows": 12})
    with pytest.raises(PackprepError, match="not a state"):
        resumed.load_state_dict({"epoch": 1})


def test_a_loop_that_was_overtaken_stops(tmp_path):
    loader = PackedLoader(numbered(tmp_path, 12), 1)
    state, loop = loader.state_dict(), iter(loader)
    next(loop)
    loader.load_state_dict(state)
    with pytest.raises(UsageError, match="Start a new loop"):
        next(loop)


def test_balancing_gains_what_it_reports(tmp_path):
    rng = np.random.default_rng(0)
    rows = [[[1] * 32] if rng.random() < 0.3 else [[1] * 4] * 8 for _ in range(128)]
    dataset = stored(tmp_path, rows, 32)
    slowest = {}
    for balance in (False, True):
        epoch = steps(ranks(dataset, 4, 4, balance=balance))
        costs = np.array([[int((b.cu_seqlens.diff() ** 2).sum()) for b in step] for step in epoch])
        slowest[balance] = costs.max(1).sum() / costs.mean(1).sum()
    gain = slowest[False] / slowest[True]
    assert gain > 1.1
    assert ranks(dataset, 4, 4)[0].balance_report() == pytest.approx(
        {"unbalanced": slowest[False], "balanced": slowest[True], "gain": gain}
    )


def test_filler_keeps_kto_labels_in_step_and_positions_low(tmp_path):
    dataset = stored(tmp_path, [[segment([1, 2, 3], desirable=True)]], 4096)
    real, filler = PackedLoader(dataset, 1, accumulation_steps=2, static_shapes=True)
    assert real.desirable.tolist() == (real.doc_ids >= 0).tolist()
    assert not filler.desirable.any() and filler.position_ids.max() < 64


def test_mistakes_are_named(tmp_path, monkeypatch):
    dataset = numbered(tmp_path, 3)
    for options, message in [
        ({"rows_per_batch": 0}, "rows_per_batch is 0"),
        ({"rank": 2, "world_size": 2}, "rank is 2"),
        ({"world_size": 2}, "rank is unknown"),
        ({"drop_last": True}, "epoch would be empty"),
    ]:
        with pytest.raises(UsageError, match=message):
            PackedLoader(dataset, **options)
    with pytest.raises(UsageError, match="takes a PackedArrowDataset"):
        PackedLoader(str(tmp_path))
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(UsageError, match="init_process_group"):
        PackedLoader(dataset)


@pytest.mark.parametrize("options", [{}, {"context_parallel": 1}])
def test_a_loader_made_before_the_process_group_is_refused(tmp_path, monkeypatch, options):
    dataset = stored(tmp_path, random_rows(8), 32)
    early, chosen = PackedLoader(dataset, **options), PackedLoader(dataset, rank=0, world_size=1)
    monkeypatch.setattr(distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(distributed, "get_world_size", lambda: 2)
    with pytest.raises(PackprepError, match="init_process_group"):
        next(iter(early))
    assert len(list(chosen)) == 2


def pinned(dataset, workers):
    loader = PackedLoader(dataset, 2, pin_memory=True, num_workers=workers)
    return [batch.labels.is_pinned() for batch in loader]


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_arrive_pinned(tmp_path, workers):
    assert in_new_process(pinned, numbered(tmp_path, 9), workers) == [True] * 5
