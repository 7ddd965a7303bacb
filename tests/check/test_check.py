from types import SimpleNamespace

import pytest
import torch
import transformers

import packprep
from tests.adapters.prepared.test_vocabulary import WORDS, dataset_of
from tests.check import architectures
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
@pytest.mark.parametrize(
    ("model_type", "cause"),
    [("bloom", "takes no boundaries"), ("mamba", "recurrent")]
    + [(name, "packprep.prepare") for name in architectures.usable("modernbert")],
)
def test_leaking_models_fail_with_their_cause(dataset, model_type, cause, dtype):
    model = architectures.build(model_type).to(dtype)
    report = packprep.check_model(model, dataset, max_tokens=architectures.TOKENS)
    assert not report and "segments see each other" in str(report) and cause in str(report)


@pytest.mark.parametrize("model_type", sweep(list(architectures.ARCHITECTURES), 3))
def test_the_table_in_the_docs_is_current(dataset, model_type):
    page = architectures.PAGE.read_text()
    assert f"transformers {transformers.__version__}:" in page, architectures.__doc__
    assert architectures.table_row(model_type, dataset) in page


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
    assert "has 10 embeddings" in str(packprep.check_model(tiny_model(vocab_size=10), dataset))
    learned = packprep.check_model(tiny_model("gpt2", max_position_embeddings=8), dataset)
    rotary = packprep.check_model(tiny_model(max_position_embeddings=8), dataset)
    assert not learned and rotary
    assert "--max-doc-len 8" in str(learned) and "--max-doc-len 8" in str(rotary)


def test_another_tokenizer_is_noticed_but_extra_tokens_are_not_a_fault(tmp_path):
    dataset = dataset_of(tmp_path)
    vocab = {word: number for number, word in enumerate(WORDS)}

    def check(theirs):
        tokenizer = SimpleNamespace(get_vocab=lambda: theirs)
        return packprep.check_model(tiny_model(), dataset, tokenizer=tokenizer)

    assert check(vocab) and check(vocab | {"<pad>": 50})
    swapped = check(vocab | {"w2": 1, "w1": 2})
    assert not swapped and "id 1 is 'w1' in the data and 'w2' to the model" in str(swapped)
