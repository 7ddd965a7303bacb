"""`check` passes sound models, and finds the faults that are planted in others."""

import json
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

import packprep
from packprep.attention import varlen
from packprep.images import model as images
from packprep.models import measure
from packprep.models.loss import causal_loss
from tests.building import build
from tests.cli.calling import call
from tests.images import tiny
from tests.images.models import Example, vision_model
from tests.models import architectures
from tests.models.test_vocabulary import WORDS, dataset_of
from tests.prefixes.test_sharing import random_tree
from tests.support import segment, sweep
from tests.training import prepared_model, stored, tiny_model


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return architectures.sample_dataset(tmp_path_factory.mktemp("rows"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "mistral", "gemma2", "gpt2"])
def test_sound_models_pass(dataset, model_type, dtype):
    model = architectures.build(model_type).to(dtype)
    report = packprep.check_model(model, dataset, max_tokens=architectures.TOKENS)
    assert report and str(report).startswith("PASS") and report.figures["leak"] == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_type", ["bloom", "mamba", *architectures.usable("modernbert")])
def test_a_leaking_model_that_is_not_prepared_fails_and_names_prepare(dataset, model_type, dtype):
    model = architectures.build(model_type).to(dtype)
    report = packprep.check_model(model, dataset, max_tokens=architectures.TOKENS)
    assert not report and "segments see each other. Call packprep.prepare" in str(report)


@pytest.mark.parametrize("model_type", sweep(list(architectures.ARCHITECTURES), 3))
def test_the_table_in_the_docs_is_current(dataset, model_type):
    page = architectures.PAGE.read_text()
    assert f"transformers {transformers.__version__}:" in page, architectures.__doc__
    (row,) = re.findall(rf"^\| .* {model_type}(?:,.*| \|)$", page, re.M)
    assert row.startswith(architectures.verdicts(model_type, dataset))


def test_ignored_positions_and_a_wrong_loss_are_told_apart_from_leaks(dataset):
    model = packprep.prepare(tiny_model("gpt2"))
    model.transformer.register_forward_pre_hook(
        lambda _, a, k: (a, k | {"position_ids": None}), with_kwargs=True
    )
    assert "packing changes the logits" in str(packprep.check_model(model, dataset))

    model = tiny_model()
    mean = model.loss_function
    model.loss_function = lambda labels, **k: mean(labels=labels, **k) * labels.numel()
    assert "own loss does not" in str(packprep.check_model(model, dataset))
    torch.nn.init.constant_(model.lm_head.weight, torch.nan)
    assert "not finite" in str(packprep.check_model(model, dataset))


def test_a_model_that_raises_fails_with_its_error(dataset):
    report = packprep.check_model(architectures.build("mamba2"), dataset)
    assert not report.figures and report.problems[0].startswith("the model raised")
    assert "Call packprep.prepare" in report.problems[1]


def test_a_wrong_gradient_is_found_behind_equal_logits(dataset):
    def also_from_the_left(_, __, x):
        return x + (x.roll(1, 1) - x.roll(1, 1).detach())

    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(also_from_the_left)
    report = packprep.check_model(model, dataset)
    assert report.figures["logit_error"] < 1e-5 and report.figures["leak"] == 0
    assert "the gradients do not" in str(report)
    frozen = packprep.check_model(model.requires_grad_(False), dataset)
    assert frozen and "gradients were not compared" in str(frozen)


@pytest.mark.parametrize(("limit", "runs"), [(0, [2, 2, 2]), (1, [2, 1, 2]), (2**30, [2, 1, 1])])
def test_layers_past_the_limit_of_memory_are_recomputed(dataset, monkeypatch, limit, runs):
    monkeypatch.setattr(measure, "_KEPT_BYTES", limit)
    model, calls = tiny_model(num_hidden_layers=3), []
    for index, layer in enumerate(model.model.layers):
        layer.mlp.register_forward_pre_hook(lambda *_, index=index: calls.append(index))
    report = packprep.check_model(model, dataset, max_tokens=architectures.TOKENS)
    passes = report.figures["segments"] + 1  # The search for a leak has no backward pass.
    assert report and [(calls.count(index) - 1) / passes for index in range(3)] == runs

    for layer in model.model.layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    assert packprep.check_model(model, dataset, max_tokens=architectures.TOKENS)


def test_fewer_tokens_fit_where_memory_ran_out(dataset):
    def run_out(_, inputs):
        if inputs[0].numel() > 64:
            raise torch.OutOfMemoryError

    model = tiny_model()
    model.get_input_embeddings().register_forward_pre_hook(run_out)
    with pytest.raises(packprep.PackprepError, match="Lower --max-tokens"):
        packprep.check_model(model, dataset)
    assert packprep.check_model(model, dataset, max_tokens=48)


def test_the_batch_is_long_enough_for_faults_that_begin_late(tmp_path):
    rows = [[[5, 6, 7, 8] * 50] * 2] * 8
    short, long = (stored(tmp_path / str(length), rows, length) for length in (400, 2000))
    assert packprep.check_model(tiny_model(), long).figures["tokens"] == 2000
    model = architectures.build("llama4_text", floor_scale=1500, attention_chunk_size=8192)
    assert packprep.check_model(model, short, max_tokens=1400)
    assert "packing changes the logits" in str(packprep.check_model(model, short))
    assert packprep.check_model(packprep.prepare(model), short)


def test_a_leak_as_faint_as_rounding_is_found_in_bfloat16(dataset):
    model = tiny_model().bfloat16()
    model.model.norm.register_forward_hook(lambda _, __, x: x + 0.02 * x.roll(1, 1))
    report = packprep.check_model(model, dataset)
    assert report.figures["logit_error"] < report.figures["tolerance"]
    assert "segments see each other" in str(report)


def test_the_model_is_left_as_it_was(dataset):
    model = prepared_model(attention_dropout=0.5).train()
    model.lm_head.eval()
    assert packprep.check_model(model, dataset)
    assert model.training and not model.lm_head.training
    assert model.config._attn_implementation == "packprep"
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not any("forward" in vars(module) for module in model.modules())


def test_one_long_masked_document_is_enough_to_find_a_leak(tmp_path):
    piece = segment(list(range(60)) * 5, [0] * 297 + [1] * 3)
    dataset = stored(tmp_path, [[piece]], 512, align=8)
    report = packprep.check_model(tiny_model(), dataset, max_tokens=100)
    assert report and (report.figures["segments"], report.figures["tokens"]) == (4, 100)
    leaking = packprep.check_model(tiny_model("bloom", "eager"), dataset, max_tokens=100)
    assert not leaking and "segments see each other" in str(leaking)


def test_check_reaches_the_longest_segment_and_the_rarest_id(tmp_path):
    rows = [[[1, 2, 3]] * 4 for _ in range(200)]
    long = stored(tmp_path / "long", [*rows, [[4, 5] * 20]], 64)
    assert packprep.check_model(tiny_model(), long, max_tokens=100).figures["segments"] == 20 + 1
    rare = stored(tmp_path / "rare", [*rows, [[1, 50_000]]], 64)
    assert "token id 50,000" in str(packprep.check_model(tiny_model(), rare))


def test_ids_and_lengths_beyond_the_model_are_found(dataset):
    small = tiny_model(vocab_size=10)
    assert "has 10 embeddings" in str(packprep.check_model(small, dataset))
    small.resize_token_embeddings(dataset.vocab_size, mean_resizing=False)
    assert packprep.check_model(small, dataset, max_tokens=64)
    learned = packprep.check_model(tiny_model("gpt2", max_position_embeddings=8), dataset)
    rotary = packprep.check_model(tiny_model(max_position_embeddings=8), dataset)
    assert not learned and rotary
    assert "--max-doc-len 8" in str(learned) and "--max-doc-len 8" in str(rotary)


def test_another_tokenizer_is_noticed_but_extra_tokens_are_not_a_fault(tmp_path):
    dataset = dataset_of(tmp_path)
    vocab = {word: number for number, word in enumerate(WORDS)}

    def check(model_vocab):
        tokenizer = SimpleNamespace(get_vocab=lambda: model_vocab)
        return packprep.check_model(tiny_model(), dataset, tokenizer=tokenizer)

    assert check(vocab) and check(vocab | {"<pad>": 50})
    swapped = check(vocab | {"w2": 1, "w1": 2})
    assert not swapped and "id 1 is 'w1' in the data and 'w2' to the model" in str(swapped)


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
    monkeypatch.setattr(images, "find_two_way_images", lambda *_: None)
    status, out, _ = call(capsys, *arguments, "--prepare")
    assert status == 1 and "makes other pixel_values" in out and "changes the logits" in out

    monkeypatch.undo()
    assert "Build again with the model's own name or folder as --tokenizer" in out
    options = {"tokenizer": example.folder, "seq_len": 400, "engine": "hf", "overwrite": True}
    packprep.build(tmp_path / "data/chats.jsonl", example.dataset.path, **options)
    status, out, _ = call(capsys, *arguments, "--prepare")
    assert status == 0 and "Note" not in out, out


def test_shared_prefixes_and_weights_are_checked(tmp_path, capsys, monkeypatch):
    records = random_tree(20, seed=0)
    for record in records:
        record["loss_weights"] = [max(label, 0) / 4 for label in record.pop("labels")]
    out, _ = build(tmp_path, records, share_prefixes=True, seq_len=400, align=4, tokenizer=None)
    tiny_model().save_pretrained(tmp_path / "model")
    arguments = ("check", out, "--model", tmp_path / "model", "--max-tokens", 400)
    assert "has shared prefixes and loss weights, which" in call(capsys, *arguments)[1]
    assert call(capsys, *arguments, "--prepare")[0] == 0

    dataset, model = packprep.PackedArrowDataset(out, shared_prefixes=True), tiny_model()
    packprep.prepare(model).loss_function = lambda *args, **kwargs: 2 * causal_loss(*args, **kwargs)
    assert "own loss does not" in str(packprep.check_model(model, dataset, max_tokens=32))
    attend = varlen.tiled_attention
    monkeypatch.setattr(
        varlen, "tiled_attention", lambda call, keys: attend(call._replace(k=call.k.detach()), keys)
    )
    report = packprep.check_model(packprep.prepare(tiny_model()), dataset, max_tokens=32)
    assert "gradients do not" in str(report)
