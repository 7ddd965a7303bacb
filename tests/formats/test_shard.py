from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from packprep import PackprepError
from packprep.formats.checksums import Checksums
from packprep.formats.columns import dataset_columns
from packprep.formats.manifest import read_manifest
from packprep.formats.row_counts import RowCounts
from packprep.formats.shard import copy_rows, map_shard
from tests.support import segment, write_dataset

ROWS = [
    [segment([1, 2, 3], [1, 0, 1], doc=7), segment([4, 5], [1, 1], doc=2, offset=8)],
    [segment([6, 7, 8, 9], [0, 0, 1, 1], doc=0)],
]


@pytest.fixture
def folder(tmp_path):
    return write_dataset(tmp_path, ROWS, 8)


def test_plain_pyarrow_reads_the_documented_columns(folder):
    table = pa.ipc.open_stream(pa.memory_map(str(next(folder.glob("shard-*"))))).read_all()
    assert table.to_pydict() == {
        "input_ids": [[1, 2, 3, 4, 5], [6, 7, 8, 9]],
        "cu_seqlens": [[0, 3, 5], [0, 4]],
        "doc_ids": [[7, 2], [0]],
        "doc_offsets": [[0, 8], [0]],
        "loss_mask": [[True, False, True, True, True], [False, False, True, True]],
    }
    types = [str(field.type.value_type) for field in table.schema]
    assert types == ["uint16", "int32", "int64", "int64", "bool"]


def test_datasets_opens_a_shard(folder):
    import datasets

    assert datasets.Dataset.from_file(str(next(folder.glob("shard-*"))))[1]["cu_seqlens"] == [0, 4]


def test_reading_gives_back_the_arrays(folder):
    shard = map_shard(folder, read_manifest(folder).shards[0], dataset_columns(False))
    lengths, per_token, per_segment = shard.take(np.array([2, 1]))
    assert lengths.tolist() == [4, 2] and per_segment["doc_offsets"].tolist() == [0, 8]
    assert per_token["input_ids"].tolist() == [6, 7, 8, 9, 4, 5]
    assert per_token["loss_mask"].tolist() == [False, False, True, True, True, True]


def test_a_segment_s_first_token_is_no_target(folder):
    counts = RowCounts(Checksums(folder, read_manifest(folder)))
    assert counts.take(np.arange(2)).tolist() == [(5, 2, 2, 13), (4, 2, 1, 16)]


def test_a_cut_shard_is_named(folder):
    info = read_manifest(folder).shards[0]
    path = folder / info.name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(PackprepError, match=f"{info.name}: the shard is damaged"):
        map_shard(folder, info, dataset_columns(False))


def test_rows_keep_their_booleans_in_any_order_and_company(tmp_path):
    random = np.random.default_rng(0)
    masks = [(random.random(length) < 0.5).tolist() for length in random.integers(1, 30, 150)]
    rows = [[segment([1] * len(mask), mask, desirable=mask[0])] for mask in masks]
    write_dataset(tmp_path, rows, 32)
    columns = dataset_columns(True)
    shard = map_shard(tmp_path, read_manifest(tmp_path).shards[0], columns)
    shard = replace(shard, checksums=shard.compute_checksums().tolist())
    order = random.integers(0, len(rows), 200).tolist()
    (copy,), _ = copy_rows([(shard, row) for row in order], columns, 32, [len(order)])
    assert copy.per_token["loss_mask"].tolist() == [bit for row in order for bit in masks[row]]
    assert copy.per_segment["desirable"].tolist() == [masks[row][0] for row in order]
