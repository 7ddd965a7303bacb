import os
import pickle
import shutil
from weakref import WeakValueDictionary

import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader

import packprep
from packprep.errors import PackprepError, UsageError
from packprep.loader import stored as stored_module
from tests.support import segment, write_dataset
from tests.training import flat, labels_of, random_rows, real_segments, stored


def test_no_label_or_position_crosses_a_boundary(tmp_path):
    batch = stored(tmp_path, [[[5, 6, 7], [8, 9]]], 8)[0]
    assert batch.input_ids.tolist() == [5, 6, 7, 8, 9]
    assert batch.labels.tolist() == [-100, 6, 7, -100, 9]
    assert batch.position_ids.tolist() == [0, 1, 2, 0, 1]
    assert batch.cu_seqlens.tolist() == [0, 3, 5]
    assert (batch.max_seqlen, batch.num_targets, batch.desirable) == (3, 3, None)
    assert batch.cu_seqlens.dtype == torch.int32
    for tensor in (batch.input_ids, batch.labels, batch.position_ids, batch.doc_ids):
        assert tensor.dtype == torch.int64


def test_an_eos_that_is_also_the_pad_id_is_trained_and_ends_no_segment(tmp_path):
    batch = stored(tmp_path, [[[5, 0, 6, 7, 0]]], 8, align=4, eos_id=0, pad_id=0)[0]
    assert batch.labels.tolist() == [-100, 0, 6, 7, 0, -100, -100, -100]
    assert batch.cu_seqlens.tolist() == [0, 5, 8]


def test_padding_between_chosen_and_rejected_joins_neither(tmp_path):
    pair = [segment([1, 2, 3], [0, 0, 1], doc=7), segment([1, 2, 4, 5], [0, 0, 1, 1], doc=7)]
    batch = stored(tmp_path, [pair], 8, align=4, kind="preference")[0]
    assert batch.cu_seqlens.tolist() == [0, 3, 4, 8]
    assert batch.doc_ids.tolist() == [7, -1, 7]
    assert batch.labels.tolist() == [-100, -100, 3, -100, -100, -100, 4, 5]


def test_desirable_labels_follow_their_segments(tmp_path):
    rows = [
        [segment([1, 2], desirable=False), segment([3, 4, 5], desirable=True)],
        [segment([6, 7], desirable=True)],
    ]
    batch = packprep.collate(list(stored(tmp_path / "kto", rows, 8, align=2)))
    assert batch.doc_ids.tolist() == [0, 1, -1, 2]
    assert batch.desirable.tolist() == [False, True, False, True]
    with pytest.raises(UsageError, match="desirable"):
        packprep.collate([batch, stored(tmp_path / "text", [[[1, 2]]], 8)[0]])


@pytest.mark.parametrize("align", [1, 4])
@pytest.mark.parametrize("masked", [False, True])
def test_any_rows_collate_to_what_was_stored(tmp_path, masked, align):
    rows = random_rows(50, masked=masked, align=align)
    dataset = stored(tmp_path, rows, 32, rows_per_shard=7, align=align)
    assert len(dataset) == 50
    for picks in np.random.default_rng(0).integers(-50, 50, (30, 3)):
        batch = packprep.collate([dataset[i] for i in picks])
        pieces = flat(rows[i] for i in picks)
        assert real_segments(batch) == [p["ids"] for p in pieces]
        assert real_segments(batch, "labels") == [labels_of(p) for p in pieces]
        assert real_segments(batch, "position_ids") == [list(range(len(p["ids"]))) for p in pieces]
        assert batch.doc_ids[batch.doc_ids >= 0].tolist() == [p["doc"] for p in pieces]
        assert batch.num_targets == (batch.labels != -100).sum()
        assert batch.num_targets == sum(t != -100 for p in pieces for t in labels_of(p))
        assert batch.cu_seqlens[-1] == len(batch.input_ids)
        assert batch.cu_seqlens.diff().min() > 0
        assert batch.cu_seqlens.diff().max() == batch.max_seqlen
        assert not (batch.cu_seqlens[:-1][batch.doc_ids >= 0] % align).any()


def test_wide_ids_survive_and_a_changed_batch_leaves_the_dataset_alone(tmp_path):
    dataset = stored(tmp_path, [[segment([70_000, 2**31 + 5], [1, 1])]], 4)
    dataset[0].input_ids.zero_()
    dataset[0].doc_ids.fill_(9)
    assert dataset[0].input_ids.tolist() == [70_000, 2**31 + 5]
    assert dataset[0].doc_ids.tolist() == [0]


def test_mistakes_are_named(tmp_path):
    with pytest.raises(PackprepError, match="no such folder"):
        packprep.PackedArrowDataset(tmp_path / "absent")
    dataset = stored(tmp_path, [[[1, 2]]], 4)
    with pytest.raises(IndexError, match="has 1 rows"):
        dataset[1]
    with pytest.raises(UsageError, match="one or more rows"):
        packprep.collate([])
    with pytest.raises(TypeError):
        dataset[0].to(torch.bfloat16)


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("cu_seqlens", [0, 2, 3, 9, 0, 2]),
        ("cu_seqlens", [0, 2, 3, 4, 0, 2]),
        ("cu_seqlens", [1, 2, 3, 5, 0, 2]),
        ("cu_seqlens", [0, 3, 2, 5, 0, 2]),
        ("cu_seqlens", [0, 2, 2, 5, 0, 2]),
        ("cu_seqlens", [0, 2 * 10**9, -2 * 10**9, 5, 0, 2]),
        ("input_ids", [0, 900, 7]),
        ("input_ids", [0, -3, 7]),
        ("doc_ids", [0, 900, 4]),
        ("doc_ids", [0, 0, 4]),
    ],
)
def test_damaged_boundaries_never_reach_a_kernel(tmp_path, field, values):
    write_dataset(tmp_path / "b", [[[1, 2], [3], [4, 5]], [[6, 7]]], 8)
    file = next((tmp_path / "b").glob("shard-*"))
    data = bytearray(file.read_bytes())
    whole = pa.py_buffer(data)
    column = pa.ipc.open_stream(whole).read_next_batch()[field]
    # Of cu_seqlens the values, and of the other columns the offsets of the rows.
    at = (column.values if field == "cu_seqlens" else column).buffers()[1].address - whole.address
    np.frombuffer(data, np.int32, len(values), at)[:] = values
    file.write_bytes(data)
    with pytest.raises(PackprepError, match=r"shard-0+\.arrow.*damaged"):
        packprep.PackedArrowDataset(tmp_path / "b")[0]


def test_a_dataset_that_is_rebuilt_while_open_is_not_read_on(tmp_path):
    dataset = stored(tmp_path / "a", random_rows(8), 32, rows_per_shard=4)
    dataset[0]
    shutil.copy(shutil.copy(tmp_path / "a/manifest.json", tmp_path), tmp_path / "a")
    assert len(list(packprep.PackedLoader(dataset, 1))) == 8
    write_dataset(tmp_path / "a", random_rows(8)[::-1], 32, rows_per_shard=4)
    with pytest.raises(PackprepError, match="rebuilt"):
        list(packprep.PackedLoader(dataset, 1))


def same_sized(folder, first):
    """Two of these differ in their tokens, but in no file's size."""
    return stored(folder, [[[first + row] * 3000] for row in range(200)], 3000, rows_per_shard=50)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("how", ["copy", "copy with times", "shards alone", "move"])
def test_another_dataset_put_there_in_mid_epoch_is_not_trained(tmp_path, how, shuffle):
    ours, other = tmp_path / "ours", tmp_path / "other"
    same_sized(other, 1000)
    batches = iter(packprep.PackedLoader(same_sized(ours, 0), 1, shuffle=shuffle))
    next(batches)
    if how == "move":
        ours.rename(tmp_path / "old"), other.rename(ours)
    for file in other.glob("shard-*" if how == "shards alone" else "*"):
        (shutil.copy2 if how == "copy with times" else shutil.copy)(file, ours)
    with pytest.raises(PackprepError, match="ours was rebuilt or removed while in use"):
        for batch in batches:
            assert batch.input_ids.max() < 1000


def test_a_mapped_shard_that_is_cut_gives_an_error_and_no_signal(tmp_path):
    dataset = same_sized(tmp_path, 0)
    dataset[0]
    os.truncate(tmp_path / "shard-00000000.arrow", 100)
    with pytest.raises(PackprepError, match=r"shard-0+\.arrow: the shard is damaged"):
        dataset[49]


def test_changed_row_counts_are_noticed(tmp_path):
    dataset = same_sized(tmp_path, 0)
    np.save(tmp_path / "rows.npy", np.zeros_like(np.load(tmp_path / "rows.npy")))
    with pytest.raises(PackprepError, match=r"rows\.npy has changed"):
        next(iter(packprep.PackedLoader(dataset, 1)))


def test_the_same_bytes_written_again_are_read_on(tmp_path):
    batches = iter(packprep.PackedLoader(same_sized(tmp_path, 0), 1, shuffle=False))
    first = next(batches)
    same_sized(tmp_path, 0)
    assert [batch.input_ids[0] for batch in (first, *batches)] == list(range(200))


def test_an_epoch_opens_each_of_many_shards_once(tmp_path, monkeypatch):
    opened, read_shard = [], stored_module.read_shard
    monkeypatch.setattr(stored_module, "read_shard", lambda *a: opened.append(a) or read_shard(*a))
    dataset = stored(tmp_path, [[[1, 2]]] * 2200, 2, rows_per_shard=2)
    assert len(list(packprep.PackedLoader(dataset, 100))) == 22 and len(opened) == 1100


@pytest.mark.parametrize("limit", ["MAX_MAPPED_SHARDS", "MAX_MAPPED_BYTES"])
def test_mappings_and_descriptors_are_bounded_over_all_datasets(tmp_path, monkeypatch, limit):
    process, rows = psutil.Process(), [[[row, 1]] for row in range(20)]
    monkeypatch.setattr(stored_module, "_in_use", WeakValueDictionary())
    datasets = [stored(tmp_path / name, rows, 2, rows_per_shard=1) for name in "ab"]
    size = (tmp_path / "a/shard-00000000.arrow").stat().st_size
    monkeypatch.setattr(stored_module, limit, 4 * size if limit.endswith("BYTES") else 4)
    descriptors = process.num_fds()
    assert [row.input_ids[0] for d in datasets for row in d] == [*range(20)] * 2
    assert process.num_fds() <= descriptors
    assert sum(str(tmp_path) in mapping.path for mapping in process.memory_maps()) == 4


@pytest.mark.parametrize("labelled", [False, True])
def test_rows_of_shards_that_are_no_longer_mapped_are_the_same(tmp_path, monkeypatch, labelled):
    rows = random_rows(60, masked=labelled)
    for number, piece in enumerate(flat(rows) if labelled else ()):
        piece["desirable"] = number % 3 == 0
    write_dataset(tmp_path, rows, 32, rows_per_shard=12)

    def epoch():
        loader = packprep.PackedLoader(packprep.PackedArrowDataset(tmp_path), 3)
        names = ["input_ids", "labels", "cu_seqlens", "doc_ids", *["desirable"] * labelled]
        return [getattr(batch, name).tolist() for batch in loader for name in names]

    expected, opened, read_shard = epoch(), [], stored_module.read_shard
    monkeypatch.setattr(stored_module, "read_shard", lambda *a: opened.append(a) or read_shard(*a))
    monkeypatch.setattr(stored_module, "_in_use", WeakValueDictionary())
    monkeypatch.setattr(stored_module, "MAX_MAPPED_SHARDS", 1)
    assert epoch() == expected and len(opened) < 25


def test_a_cut_is_noticed_in_a_shard_that_is_no_longer_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_module, "MAX_MAPPED_SHARDS", 1)
    dataset = same_sized(tmp_path, 0)
    dataset[0], dataset[50]
    os.truncate(tmp_path / "shard-00000000.arrow", 2000)
    with pytest.raises(PackprepError, match=r"shard-0+\.arrow: the shard is damaged"):
        dataset[49]


def test_a_used_dataset_pickles_without_its_tokens(tmp_path):
    dataset = stored(tmp_path, [[np.arange(50_000)]], 50_000)
    assert len(dataset[0].input_ids) == 50_000
    assert len(pickle.dumps(dataset)) < 5_000


def test_a_spawned_worker_delivers_the_stored_rows(tmp_path):
    """test_loader.py and test_streaming.py have forked ones."""
    rows = random_rows(9)
    dataset = stored(tmp_path, rows, 32, rows_per_shard=2)
    dataset[0]  # What is mapped must stay behind.
    loader = DataLoader(
        dataset, 2, collate_fn=packprep.collate, num_workers=1, multiprocessing_context="spawn"
    )
    assert flat(map(real_segments, loader)) == [piece["ids"] for piece in flat(rows)]


@pytest.mark.gpu
def test_batches_pin_and_move(tmp_path):
    dataset = stored(tmp_path, random_rows(2), 32)
    batch = next(iter(DataLoader(dataset, 2, collate_fn=packprep.collate, pin_memory=True)))
    assert batch.input_ids.is_pinned() and batch.cu_seqlens.is_pinned()
    moved = batch.to("cuda", non_blocking=True)
    assert moved.cu_seqlens.is_cuda and moved.labels.tolist() == batch.labels.tolist()
