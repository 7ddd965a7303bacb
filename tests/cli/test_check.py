import pytest
import transformers
from tokenizers import Tokenizer, models

import packprep
from tests.building import TINY, build, random_texts, tiny
from tests.cli.calling import call
from tests.training import tiny_model


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return build(tmp_path_factory.mktemp("check"), random_texts(30))[0]


@pytest.fixture
def check(dataset, capsys):
    """Runs the command in this process, since a new one takes seconds to import transformers."""

    def run(*arguments, out=dataset):
        return call(capsys, "check", out, *arguments)

    return run


def save_model(folder, model_type, tokenizer=None):
    tiny_model(model_type, None, vocab_size=tiny().get_vocab_size()).save_pretrained(folder)
    if tokenizer:
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("options", [[], ["--prepare", "--dtype", "bfloat16"]])
def test_a_sound_model_passes_with_figures(check, tmp_path, options):
    status, out, _ = check("--model", save_model(tmp_path, "llama", tiny()), *options)
    assert status == 0 and out.startswith("PASS") and "one by one" in out
    assert ("exported rows" in out) == ("--prepare" not in options)


def test_a_leaking_model_fails_with_a_cause(check, tmp_path):
    status, out, _ = check("--model", save_model(tmp_path, "bloom", tiny()))
    assert status == 1 and out.startswith("FAIL") and "cause: segments see each other" in out


def test_the_advised_length_fits_the_models_positions(check, tmp_path):
    model = tiny_model("gpt2", None, vocab_size=tiny().get_vocab_size(), max_position_embeddings=16)
    model.save_pretrained(tmp_path)
    status, out, _ = check("--model", tmp_path, "--max-tokens", 64)
    assert status == 1 and "Build with --max-doc-len 16." in out
    shorter, _ = build(tmp_path / "shorter", random_texts(30), max_doc_len=16)
    assert check("--model", tmp_path, "--max-tokens", 64, out=shorter)[0] == 0


def test_another_tokenizer_fails(check, tmp_path):
    other = Tokenizer(models.WordLevel({f"word{n}": n for n in range(50)}, "word0"))
    status, out, _ = check("--model", save_model(tmp_path, "llama", other))
    assert status == 1 and "is not the model's" in out and TINY.name in out
    again, _ = build(tmp_path / "again", ["word1"] * 9, tokenizer=tmp_path, eos_token="word2")
    assert check("--model", tmp_path, "--max-tokens", 32, out=again)[0] == 0


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen2"])
def test_a_model_without_a_tokenizer_passes_and_says_so(check, tmp_path, model_type):
    status, out, _ = check("--model", save_model(tmp_path, model_type))
    assert status == 0 and "tokenizers were not compared" in out


def test_mistakes_give_one_message(check, tmp_path):
    status, out, err = check("--model", tmp_path)
    assert (status, out) == (1, "") and "cannot load the model" in err
    status, _, err = check("--model", tmp_path, out=tmp_path / "absent")
    assert status == 1 and "no such folder" in err
    assert check()[0] == check("--model", tmp_path, "--dtype", "int3")[0] == 2


def test_a_refused_flag_is_mended(check, dataset, tmp_path):
    model = ("--model", save_model(tmp_path, "llama"))
    assert "an --attention that it supports" in check(*model, "--attention", "quick")[2]
    assert "from 32" in check(*model, "--max-tokens", 31)[2]
    assert check(*model, "--attention", "eager", "--max-tokens", 32)[1].startswith("PASS")

    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(packprep.PackprepError, match="Give 32 or more"):
        packprep.check_model(loaded, packprep.load(dataset), max_tokens=31)
    assert packprep.check_model(loaded, packprep.load(dataset), max_tokens=32)


def test_the_command_prints_what_the_function_returns(check, dataset, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_model(tmp_path, "mamba", tiny()))
    report = packprep.check_model(model, packprep.PackedArrowDataset(dataset), max_tokens=64)
    assert check("--model", tmp_path, "--max-tokens", 64)[1] == f"{report}\n"


def test_prepare_mends_a_model_or_refuses_it(check, tmp_path):
    folder = save_model(tmp_path / "mamba", "mamba", tiny())
    status, out, _ = check("--model", folder, "--max-tokens", 64)
    assert status == 1 and "--prepare" in out
    assert check("--model", folder, "--max-tokens", 64, "--prepare")[0] == 0
    status, _, err = check("--model", save_model(tmp_path / "bloom", "bloom"), "--prepare")
    assert status == 1 and "cannot be made safe" in err


def test_a_reward_model_is_checked_with_its_own_head(check, tmp_path):
    config = tiny_model(vocab_size=tiny().get_vocab_size(), num_labels=1).config
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    assert "one score for the whole batch" in check("--model", tmp_path)[1]
    assert check("--model", tmp_path, "--max-tokens", 256, "--prepare")[0] == 0
