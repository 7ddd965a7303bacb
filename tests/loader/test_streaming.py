"""Datasets in object storage: the windowed shuffle, and the cache of their shards."""

import json
import pickle
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import numpy as np
import pytest

from packprep import PackedArrowDataset, PackedLoader, PackprepError, mix
from packprep.storage.paths import Url
from tests.support import write_dataset

SHARDS, ROWS = 18, 18 * 20


@pytest.fixture
def local(tmp_path):
    rows = [[[row, 1, 2], [3, 4]] for row in range(ROWS)]
    return write_dataset(tmp_path / "local", rows, 8, rows_per_shard=ROWS // SHARDS)


def open_with_cache(url, folder, shard_bytes, cached_shards, **options):
    room = cached_shards * shard_bytes
    return PackedArrowDataset(url, cache_dir=folder, cache_bytes=room, **options)


@pytest.fixture
def remote(tmp_path, local, bucket):
    for file in local.iterdir():
        (bucket.url / file.name).upload(file)
    bucket.requests()
    size = (local / "shard-00000000.arrow").stat().st_size
    return partial(open_with_cache, str(bucket.url), tmp_path / "cache", size)


def rows_of(batches):
    return [row for batch in batches for row in batch.input_ids[::5].tolist()]


def downloads(bucket):
    return Counter(p for method, p in bucket.requests() if method == "GET" and "shard-" in p)


def cached(tmp_path):
    return [path for path in (tmp_path / "cache").iterdir() if path.is_file()]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("window", [1, 4, 5, 99])
def test_the_shard_local_shuffle_is_a_new_permutation_in_each_epoch(local, window):
    loader = PackedLoader(PackedArrowDataset(local, shuffle_window=window), 4)
    first, second = rows_of(loader), rows_of(loader)
    assert sorted(first) == sorted(second) == list(range(ROWS)) and first != second
    for start in range(0, ROWS, window * 20):
        rows = np.array(first[start : start + window * 20])
        assert len(set(rows // 20)) == len(rows) // 20
        assert (np.diff(rows) == 1).mean() < 0.4


def test_it_resumes_exactly_and_refuses_another_window(local):
    def loader(window=4):
        return PackedLoader(PackedArrowDataset(local, shuffle_window=window), 4)

    whole = rows_of(loader())
    assert len(whole) == ROWS
    for stop in (1, 20, 33, 89):
        first, second = loader(), loader()
        head = rows_of(islice(first, stop))
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert head + rows_of(second) == whole
    with pytest.raises(PackprepError, match="shuffle_window=4"):
        loader(5).load_state_dict(first.state_dict())


def test_opening_downloads_no_shard_and_streaming_each_once(tmp_path, bucket, remote):
    dataset = remote(3)
    assert not downloads(bucket)
    assert rows_of(pickle.loads(pickle.dumps(dataset))) == list(range(ROWS))
    assert list(downloads(bucket).values()) == [1] * SHARDS and len(cached(tmp_path)) <= 3


def test_the_next_window_is_fetched_before_it_is_needed(tmp_path, remote):
    next(iter(PackedLoader(mix([remote(9, shuffle_window=3)], [1]), 2)))
    wait_for(lambda: sum(path.suffix == ".arrow" for path in cached(tmp_path)) == 6)


def test_a_plan_that_spans_two_passes_fetches_no_wrong_window(remote, bucket, monkeypatch):
    def fetch_at_once(cache, shards):
        for shard in shards:
            cache._prefetch_shard(shard)

    monkeypatch.setattr("packprep.formats.cache.ShardCache.prefetch", fetch_at_once)
    for _ in PackedLoader(mix([remote(9, shuffle_window=3)], [1], rows=2 * ROWS), 20):
        pass
    assert downloads(bucket).total() <= 2 * SHARDS


def test_a_full_shuffle_through_a_small_cache_warns_and_is_still_right(local, remote):
    with pytest.warns(UserWarning, match="shuffle_window=1"):
        streamed = rows_of(islice(PackedLoader(remote(2), 4), 3))
    assert streamed == rows_of(islice(PackedLoader(PackedArrowDataset(local), 4), 3))


@pytest.mark.parametrize("cached_shards", [2, SHARDS])
def test_steps_of_samples_download_a_shard_only_if_all_fit(tmp_path, local, remote, cached_shards):
    loaders = (
        PackedLoader(dataset, samples_per_step=3, shuffle=False)
        for dataset in (PackedArrowDataset(local), remote(cached_shards, shuffle_window=1))
    )
    expected, found = (next(iter(loader)).input_ids.tolist() for loader in loaders)
    assert found == expected == [0, 1, 2, 3, 4, 1, 1, 2]
    assert any(tmp_path.glob("cache/*.arrow")) == (cached_shards == SHARDS)


def test_readers_racing_for_one_slot_all_get_their_rows(tmp_path, remote):
    with ThreadPoolExecutor(4) as threads:
        batches = list(threads.map(lambda row: remote(1)[row], range(0, ROWS, 30)))
    assert rows_of(batches) == list(range(0, ROWS, 30)) and len(cached(tmp_path)) == 1


def test_downloads_that_died_are_redone_and_give_up_their_space(tmp_path, remote):
    remote(2)[0], remote(2)[20]
    for file in cached(tmp_path):
        file.with_suffix(".part").write_bytes(file.read_bytes()[:100])
        file.unlink()
    assert rows_of([remote(2)[0], remote(2)[40]]) == [0, 40]
    assert [file.suffix for file in cached(tmp_path)] == [".arrow"] * 2


def test_a_garbled_download_is_repeated(remote, monkeypatch):
    honest, calls = Url.download, []

    def garble_once(url, file):
        calls.append(url)
        honest(url, file)
        if len(calls) == 1:
            file.write_bytes(file.read_bytes()[::-1])

    monkeypatch.setattr(Url, "download", garble_once)
    assert rows_of([remote(2)[21]]) == [21] and len(calls) == 2


def test_a_damaged_or_missing_shard_is_named_and_not_cached(tmp_path, bucket, remote):
    damaged = bucket.url / "shard-00000001.arrow"
    damaged.write_bytes(damaged.read_bytes()[::-1])
    (bucket.url / "shard-00000002.arrow").unlink()
    with pytest.raises(PackprepError, match=r"00000001\.arrow: the shard is damaged"):
        remote(2)[20]
    with pytest.raises(PackprepError, match=r"00000002\.arrow: the shard is missing"):
        remote(2)[40]
    assert not cached(tmp_path)
