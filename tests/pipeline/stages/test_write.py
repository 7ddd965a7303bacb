import errno
import os

import numpy as np
import pytest

from packprep import PackprepError
from packprep.pipeline.stages.write import _join_ranges
from tests.building import build, random_texts


@pytest.mark.parametrize("dtype", ["bool", "uint16", "float32"])
def test_ranges_of_every_length_are_copied_whole(dtype):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 2 if dtype == "bool" else 60_000, 700).astype(dtype)
    lengths = rng.permutation(701)
    starts = rng.integers(0, 701 - lengths)
    expected = [values[start:stop] for start, stop in zip(starts, starts + lengths, strict=True)]
    joined = _join_ranges(memoryview(values.tobytes()), starts, lengths, dtype)
    assert np.array_equal(joined, np.concatenate(expected))


def test_a_shard_that_fails_to_reach_the_disk_is_not_published(tmp_path, monkeypatch):
    reported = []

    def fail_once(descriptor):
        shards = tmp_path.glob("out/*/write/*/shard-*")
        if not reported and os.fstat(descriptor).st_ino in {path.stat().st_ino for path in shards}:
            reported.append(descriptor)
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail_once)
    with pytest.raises(PackprepError, match="Input/output error"):
        build(tmp_path, random_texts(20))
    assert not (tmp_path / "out" / "manifest.json").exists()
