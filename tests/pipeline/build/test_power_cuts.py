"""A power cut loses the bytes that had not been synced, but may keep their files' names."""

import os
from pathlib import Path

import pytest

from packprep.formats.manifest import WORK
from packprep.pipeline.build import job
from packprep.pipeline.build.output import Output
from packprep.pipeline.runtime.pool import Pool
from packprep.pipeline.stages.encode.task import Encode
from tests.building import build_in_pieces, random_texts, stored_bytes, write_jsonl


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "data.jsonl", random_texts(90))


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_first_build_syncs_every_file_before_a_manifest_appears(
    tmp_path, source, monkeypatch, elsewhere
):
    out, synced, published, replace = tmp_path / "out", set(), [], Path.replace

    def watched_replace(path, target):
        if WORK not in str(target):
            assert path.stat().st_ino in synced, target
            if target.name == "manifest.json":
                assert target.parent.stat().st_ino in synced
            synced.discard(target.parent.stat().st_ino)
            published.append(target)
        return replace(path, target)

    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(Path, "replace", watched_replace)
    build_in_pieces(source, out, validation=5, work_dir=tmp_path / "work" if elsewhere else None)
    assert sorted(published) == sorted(path for path in out.rglob("*") if path.is_file())
    assert out.stat().st_ino in synced


@pytest.mark.parametrize(
    ("stopped_in", "pattern", "encoded_again"),
    [
        ((job, "sift"), "encode/*/column0*", "one"),
        ((job, "sift"), "encode/*/receipt.json", "one"),
        ((job, "pack_all"), "encode/*/column0*", "all"),
        ((Output, "publish"), "write/*/shard-*", "all"),
    ],
)
def test_a_resumed_build_uses_no_damaged_working_file(
    tmp_path, source, monkeypatch, stopped_in, pattern, encoded_again
):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("packprep.pipeline.stages.run.Pool", lambda *_, **__: Pool(0))
    out, encoded, run = tmp_path / "out", [], Encode.run
    monkeypatch.setattr(Encode, "run", lambda *arguments: encoded.append(1) or run(*arguments))
    build_in_pieces(source, tmp_path / "clean")
    chunks = len(encoded)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*stopped_in, interrupt)
        build_in_pieces(source, out)
    file = min((out / WORK).glob(pattern))
    file.write_bytes(bytes(file.stat().st_size))

    encoded.clear()
    build_in_pieces(source, out)
    assert stored_bytes(out) == stored_bytes(tmp_path / "clean")
    assert chunks > 1 and len(encoded) == {"one": 1, "all": chunks}[encoded_again]
