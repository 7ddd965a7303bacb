"""What version 0.2.0 stored stays readable. If this fails, mend the change and not the fixture."""

import json
import shutil

import pytest

import packprep
from tests.support import ROOT
from tests.test_compatibility import V1, printed, segments

V2 = ROOT / "tests/fixtures/v2"
FEATURES = {"weights": "loss_weights", "prefixes": "shared_prefixes", "images": "images"}


def test_weights_lie_at_their_targets():
    (row,) = packprep.PackedArrowDataset(V2 / "weights")
    assert segments(row)[1] == "1: <user> beans <end> <assistant> NO <END>"
    assert row.loss_weights[row.labels != -100].tolist() == [0.5, 0.5, 0.5, 1, 1, 2, 2]


def test_a_group_shares_its_prompt(tmp_path):
    (row,) = packprep.PackedArrowDataset(V2 / "prefixes", shared_prefixes=True)
    assert segments(row)[1:3] == ["0: <assistant> NO <END>", "0: <assistant> RAIN LATER <END>"]
    assert row.position_ids.tolist() == [*range(9), *range(4, 7), *range(4, 8), *range(6)]
    assert row.columns["reward"].tolist() == [1, 0, 0.5, 1]
    packprep.build(V2 / "prefixes", tmp_path, seq_len=64)
    (whole,) = packprep.PackedArrowDataset(tmp_path)
    assert "0: <user> frost tonight <end> <assistant> RAIN LATER <END>" in segments(whole)


def test_an_image_becomes_its_pixels():
    (row,) = packprep.PackedArrowDataset(V2 / "images")
    assert row.input_ids[:12].tolist() == [1, 7, *[9] * 8, 8, 90]
    assert row.pixels["image_grid_thw"].tolist() == [[1, 4, 8]]
    # Pure red, under CLIP's means and deviations
    channels = row.pixels["pixel_values"].view(32, 3, -1).mean((0, 2))
    assert channels.tolist() == pytest.approx([1.9303, -1.7521, -1.4802], abs=1e-3)


@pytest.mark.parametrize("name", FEATURES)
def test_the_commands_read_it(name, capsys):
    manifest = json.loads((V2 / name / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["required_features"]) == (2, [FEATURES[name]])
    assert printed(capsys, "verify", V2 / name).startswith("OK")
    assert json.loads(printed(capsys, "stats", V2 / name, "--json"))["documents"]["read"] == 2
    assert f"inputs/{name}.jsonl:2" in printed(capsys, "show", V2 / name, "--doc", 1)


def test_the_first_version_s_build_is_still_up_to_date(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    before = (V1 / "labelled/manifest.json").read_text()
    flags = ["--tokenizer", "inputs/tokenizer.json", "--eos-token", "<end>"]
    flags += ["--chat-template", "inputs/template.jinja"]
    flags += ["--seq-len", json.loads(before)["options"]["seq_len"]]
    printed(capsys, "build", "inputs/labelled.jsonl", "-o", "labelled", *flags)
    assert (tmp_path / "v1/labelled/manifest.json").read_text() == before
