"""transformers' Trainer and the examples take the steps that unpacked documents would give."""

import runpy

import datasets
import pytest
import torch
import transformers
from torch.testing import assert_close

import packprep
from packprep.formats.manifest import vocab_hash
from tests.models.architectures import build
from tests.support import ROOT, segment
from tests.trainers.words import word_tokenizer
from tests.training import (
    flat,
    gradients,
    prepared_model,
    printed_losses,
    random_rows,
    run_script,
    stored,
    tiny_model,
    unpacked_loss,
)

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory' argument")
ROWS = random_rows(8, masked=True, align=4)
# One step of plain SGD at this rate subtracts the gradient itself.
ONE_STEP = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 4,
    "max_steps": 1,
    "optim": "sgd",
    "learning_rate": 1.0,
    "max_grad_norm": 0,
    "use_cpu": True,
}


@pytest.fixture
def tokenizer():
    return word_tokenizer()


@pytest.fixture
def dataset(tmp_path, tokenizer):
    words = vocab_hash(tokenizer.get_vocab())
    return stored(tmp_path / "data", ROWS, 32, rows_per_shard=3, align=4, vocab_hash=words)


@pytest.fixture
def saved_model(tmp_path, tokenizer):
    tiny_model().save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def assert_takes_the_unpacked_step(trainer, reference):
    loss = unpacked_loss(reference, flat(ROWS))
    assert trainer.train().training_loss == pytest.approx(loss.item(), abs=1e-5)
    expected = weights(reference) - gradients(reference, loss)
    assert_close(weights(trainer.model), expected, atol=1e-5, rtol=0)


def make_trainer(dataset, folder, model=None, **arguments):
    return transformers.Trainer(
        model or packprep.prepare(tiny_model()),
        transformers.TrainingArguments(folder, **arguments),
        train_dataset=dataset,
        eval_dataset=dataset,
        data_collator=packprep.collate_for_transformers,
    )


def test_trainer_accumulates_to_the_unpacked_step(dataset, tmp_path):
    assert_takes_the_unpacked_step(make_trainer(dataset, tmp_path, **ONE_STEP), tiny_model())


def test_trainer_takes_that_step_with_a_prepared_recurrent_model(dataset, tmp_path):
    arguments = ONE_STEP | {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    model = packprep.prepare(build("mamba"))
    trainer = make_trainer(dataset, tmp_path, model, gradient_checkpointing=True, **arguments)
    assert_takes_the_unpacked_step(trainer, build("mamba"))


def test_trainer_evaluates_and_trains_a_mix_with_default_arguments(dataset, tmp_path):
    trainer = make_trainer(packprep.mix([dataset], [1]), tmp_path)
    before = trainer.evaluate()["eval_loss"]
    assert before == pytest.approx(unpacked_loss(tiny_model(), flat(ROWS)).item(), abs=1e-4)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before


def evaluation_losses(path, folder):
    dataset = packprep.PackedArrowDataset(path)
    sizes = [{"per_device_eval_batch_size": size, "use_cpu": True} for size in (1, 3, 5)]
    return [make_trainer(dataset, folder, **size).evaluate()["eval_loss"] for size in sizes]


def test_the_evaluation_loss_is_the_mean_over_all_targets(dataset, tmp_path):
    truth = unpacked_loss(tiny_model(), flat(ROWS)).item()
    mean_of_means = sum(unpacked_loss(tiny_model(), row).item() for row in ROWS) / len(ROWS)
    assert abs(mean_of_means - truth) > 0.01
    assert evaluation_losses(dataset.path, tmp_path) == pytest.approx([truth] * 3, abs=1e-5)


def test_an_evaluation_of_other_batches_is_left_as_trainer_has_it(tmp_path):
    assert packprep.collate_for_transformers
    rows = [{"input_ids": ids, "labels": ids} for ids in ([3, 4], [5, 6, 7, 8, 9])]
    model, arguments = (
        tiny_model(),
        transformers.TrainingArguments(tmp_path, per_device_eval_batch_size=1),
    )
    means = [unpacked_loss(model, [segment(row["labels"])]).item() for row in rows]
    loss = transformers.Trainer(model, arguments).evaluate(rows)["eval_loss"]
    assert loss == pytest.approx(sum(means) / 2, abs=1e-5)


def test_trainer_resumes_to_the_same_weights(dataset, tmp_path):
    arguments = ONE_STEP | {"gradient_accumulation_steps": 2, "max_steps": 6, "save_steps": 3}
    whole, resumed = (make_trainer(dataset, tmp_path / name, **arguments) for name in "ab")
    whole.train()
    resumed.train(str(tmp_path / "a" / "checkpoint-3"))
    assert torch.equal(weights(resumed.model), weights(whole.model))


@pytest.mark.parametrize("name", ["transformers_trainer", "trl_sft"])
def test_the_trainer_examples_lower_the_loss(name, dataset, saved_model, tmp_path, monkeypatch):
    if name == "trl_sft":  # These rows are stored without a tokenizer's files.
        monkeypatch.setattr("packprep.trl.built.make_servable", lambda *_: None)
    run_script(f"examples/{name}.py", dataset.path, saved_model, tmp_path / "run")
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run")
    assert unpacked_loss(trained, flat(ROWS)) < unpacked_loss(tiny_model(), flat(ROWS)) - 0.01


PAIRS = [([5, 6, 7], [8, 9], [10]), ([11], [12], [13, 14, 15]), ([16, 17], [18, 19, 20], [21, 22])]


@pytest.fixture
def pairs(tmp_path, tokenizer):
    def sides(doc):
        prompt, *answers = PAIRS[doc]
        masks = ([0] * len(prompt) + [1] * (len(answer) + 1) for answer in answers)
        return [segment([*prompt, *a, 63], m, doc) for a, m in zip(answers, masks, strict=True)]

    rows = [sides(0) + sides(1), sides(2)]
    words = vocab_hash(tokenizer.get_vocab())
    return stored(tmp_path / "pairs", rows, 32, kind="preference", align=4, vocab_hash=words)


def test_packed_dpo_loss_and_gradients_equal_trl_s(pairs, tokenizer, tmp_path):
    import trl

    texts = [["".join(f" t{n}" for n in ids) + " " for ids in pair] for pair in PAIRS]
    table = [dict(zip(("prompt", "chosen", "rejected"), text, strict=True)) for text in texts]
    trainer = trl.DPOTrainer(
        tiny_model(),
        tiny_model(initializer_range=0.5),
        trl.DPOConfig(tmp_path, bf16=False, use_cpu=True),
        train_dataset=datasets.Dataset.from_list(table),
        processing_class=tokenizer,
    )
    expected = trainer.compute_loss(
        trainer.model, trainer.data_collator(list(trainer.train_dataset))
    )

    dpo_loss = runpy.run_path(str(ROOT / "examples/dpo.py"))["dpo_loss"]
    policy, reference = prepared_model(), prepared_model(initializer_range=0.5)
    batches = packprep.PackedLoader(pairs, 1, accumulation_steps=3, static_shapes=True)
    loss = sum(dpo_loss(policy, reference, batch) for batch in batches)
    assert abs(loss - 0.6931) > 0.01  # The value for any two equal models.
    assert_close(loss, expected, atol=1e-5, rtol=0)
    assert_close(gradients(policy, loss), gradients(trainer.model, expected), atol=1e-5, rtol=0)


def test_the_dpo_example_learns(pairs, saved_model, tmp_path, capsys):
    options = ("--epochs", 5, "--rate", 0.01, "--output", tmp_path / "tuned")
    run_script("examples/dpo.py", pairs.path, saved_model, *options)
    losses = printed_losses(capsys.readouterr().out)
    assert losses[0] == pytest.approx(0.6931, abs=1e-3) and losses[-1] < 0.4
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert not torch.equal(weights(saved), weights(tiny_model()))
