"""`check` on datasets with images, shared prefixes and weights, with faults that it must find."""

import json

import pytest

import packprep
from packprep.adapters.prepared import boundaries, loss
from packprep.attention import varlen
from tests.building import build
from tests.cli.calling import call
from tests.pipeline.build.test_sharing import random_tree
from tests.training import tiny_model
from tests.vision import tiny
from tests.vision.models import Example, vision_model


def saved(family, folder, **options):
    example = Example(family, folder, **options)
    vision_model(family).save_pretrained(example.folder)
    return example


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_passes_with_its_own_processor(family, tmp_path, capsys):
    options = {"processor_option": {"max_pixels": 400}} if family == "qwen2_vl" else {}
    example = saved(family, tmp_path, **options)
    arguments = ("check", example.dataset.path, "--model", example.folder, "--max-tokens", 200)
    status, out, _ = call(capsys, *arguments, "--prepare")
    assert status == 0 and "Note" not in out, out


def test_faults_with_images_are_named(tmp_path, capsys, monkeypatch):
    example = saved("gemma3", tmp_path)
    arguments = ("check", example.dataset.path, "--model", example.folder, "--max-tokens", 32)
    assert "has images, which only a prepared model" in call(capsys, *arguments)[1]
    file = example.folder / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"image_mean": [0.1] * 3}))
    monkeypatch.setattr(boundaries, "fit_images", lambda *_: None)  # No two-way attention
    status, out, _ = call(capsys, *arguments, "--prepare")
    assert status == 1 and "makes other pixel_values" in out and "changes the logits" in out


def test_shared_prefixes_and_weights_are_checked(tmp_path, capsys, monkeypatch):
    records = random_tree(20, seed=0)
    for own in records:
        own["loss_weights"] = [max(label, 0) / 4 for label in own.pop("labels")]
    out, _ = build(tmp_path, records, share_prefixes=True, seq_len=400, align=4, tokenizer=None)
    tiny_model().save_pretrained(tmp_path / "model")
    arguments = ("check", out, "--model", tmp_path / "model", "--max-tokens", 400)
    assert "has shared prefixes and loss weights, which" in call(capsys, *arguments)[1]
    assert call(capsys, *arguments, "--prepare")[0] == 0

    dataset, model = packprep.PackedArrowDataset(out, shared_prefixes=True), tiny_model()
    packprep.prepare(model).loss_function = lambda *args, **own: 2 * loss.causal_loss(*args, **own)
    assert "own loss does not" in str(packprep.check_model(model, dataset, max_tokens=32))
    gather = varlen.gather
    monkeypatch.setattr(varlen, "gather", lambda values, places: gather(values.detach(), places))
    report = packprep.check_model(packprep.prepare(tiny_model()), dataset, max_tokens=32)
    assert "gradients do not" in str(report)
