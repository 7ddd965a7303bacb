"""Images inside a dataset: stored once, and whole through all that is done to one."""

import json
import random
import shutil
from itertools import compress

import numpy as np
import pytest

import packprep
from packprep.images.store import image_id, write_image_pack
from tests.building import (
    build_in_pieces,
    faults_in,
    read_rows,
    read_segments,
    stored_bytes,
    turns,
    write_jsonl,
)
from tests.cli.calling import call
from tests.images import tiny

PICTURES = [tiny.picture(20 + 3 * n, 40 - 2 * n) for n in range(8)]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A dataset of chats with images, whose original files are then deleted."""
    folder, rng = tmp_path_factory.mktemp("images"), random.Random(0)
    chats = []
    for number in range(60):
        shown = rng.choices(range(len(PICTURES)), k=number % 3)
        messages = turns(f"Look {number} " + "<image> and " * len(shown), f"Answer {number}")
        chats.append(
            {"id": f"c{number}", "messages": messages, "images": [f"{n}.png" for n in shown]}
        )
    source = write_jsonl(folder / "data/chats.jsonl", chats)
    for number, picture in enumerate(PICTURES):
        (folder / f"data/{number}.png").write_bytes(picture)
    options = {"tokenizer": tiny.save_folder("qwen2_vl", folder / "model"), "engine": "hf"}
    build_in_pieces(source, folder / "out", seq_len=256, **options)
    shutil.rmtree(folder / "data")
    return folder / "out"


def stored_images(out):
    found = []
    for index in sorted(out.glob("images-*.npy")):
        data = index.with_suffix(".bin").read_bytes()
        found += [data[start : start + size] for _, start, size in np.load(index).tolist()]
    return found


def shown_images(out):
    return [value for row in read_rows(out) for value in row.get("image_ids", ()) if value > 0]


def test_each_file_is_stored_once_and_counted(built, capsys):
    assert sorted(stored_images(built)) == sorted(PICTURES)
    assert set(shown_images(built)) == set(map(image_id, PICTURES))
    manifest = json.loads((built / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["required_features"]) == (2, ["images"])
    marked = []
    for row in read_rows(built):
        marked += compress(row["loss_mask"], row["image_ids"])
    assert not any(marked)
    counts = {"files": 8, "bytes": sum(map(len, PICTURES)), "uses": 60, "tokens": len(marked)}
    assert json.loads(call(capsys, "stats", built, "--json").stdout)["images"] == counts
    assert faults_in(built) == []
    assert call(capsys, "show", built, "--id", "c2").stdout.count("image") >= 2


def test_verify_finds_a_changed_image(built, tmp_path):
    copy = shutil.copytree(built, tmp_path / "copy")
    (pack,) = copy.glob("images-*.bin")
    pack.write_bytes(pack.read_bytes()[::-1])
    assert any(pack.name in fault for fault in faults_in(copy))
    with pytest.raises(packprep.PackprepError, match="has changed"):
        packprep.build(copy, tmp_path / "again", seq_len=256)


def test_verify_finds_the_damage_that_a_missing_image_points_to(built, tmp_path, monkeypatch):
    def without_first(folder, number, files):
        return write_image_pack(folder, number, list(files)[1:])

    monkeypatch.setattr("packprep.images.store.write_image_pack", without_first)
    build_in_pieces(built, tmp_path / "out", seq_len=256, tokenizer=None)
    with pytest.raises(packprep.PackprepError, match="Run `packprep verify`"):
        list(packprep.PackedArrowDataset(tmp_path / "out"))
    assert any("an image is in no pack" in fault for fault in faults_in(tmp_path / "out"))


def test_repacking_in_a_bucket_keeps_the_images(built, bucket, tmp_path):
    for name, data in stored_bytes(built).items():
        (bucket.url / "old" / name).write_bytes(data)
    packprep.build(str(bucket.url / "old"), str(bucket.url / "new"), seq_len=4096)
    packprep.build(built, tmp_path / "new", seq_len=4096)
    assert read_segments(tmp_path / "new") == read_segments(built)
    local, remote = (
        packprep.PackedArrowDataset(str(root / "new")) for root in (tmp_path, bucket.url)
    )
    first, second = (next(iter(packprep.PackedLoader(dataset, 1))) for dataset in (local, remote))
    assert first.pixels["pixel_values"].equal(second.pixels["pixel_values"])


@pytest.mark.parametrize("overflow", ["keep-start", "keep-end"])
def test_no_cut_falls_inside_an_image_and_what_is_cut_is_not_stored(built, tmp_path, overflow):
    def runs(out):
        """Returns the id and the number of tokens of each image."""
        found = set()
        for row in read_rows(out):
            ids = [*row.get("image_ids", ()), 0]
            for position, value in enumerate(ids):
                assert value != -1 or (ids[position - 1] and position not in row["cu_seqlens"])
                if value > 0:
                    found.add((value, next(n for n in range(1, 999) if ids[position + n] != -1)))
        return found

    for seq_len in (100, 115, 130):
        options = {"seq_len": seq_len, "overflow": overflow, "overwrite": True}
        packprep.build(built, tmp_path / "cut", **options)
        assert runs(tmp_path / "cut") <= runs(built) and faults_in(tmp_path / "cut") == []
        assert set(map(image_id, stored_images(tmp_path / "cut"))) == set(
            shown_images(tmp_path / "cut")
        )
