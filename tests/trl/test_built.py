"""A built dataset gives TRL's run on its records. Under rows, a step is TRL's one large batch."""

import datasets
import pytest
import torch
import transformers
import trl
from torch.testing import assert_close

import packprep
from packprep.cli.main import run as run_command
from tests.images.models import Example, vision_model
from tests.images.tiny import real_processor
from tests.support import sweep
from tests.trainers.words import word_tokenizer
from tests.training import docs_of, tiny_model
from tests.trl.comparing import (
    KINDS,
    RUN,
    SETTINGS,
    assert_same_run,
    assert_same_step,
    make_trainer,
    models,
    one_batch_trainer,
    packed,
    packed_trainer,
    records,
    row_trainer,
    run,
    table_of,
    weights,
    whole_step,
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    options = {"SFT": {"align": 2}, "DPO": {"share_prefixes": True}}
    return {kind: packed(folder / kind, records(kind), **options.get(kind, {})) for kind in KINDS}


def compare(kind, dataset, folder, table=None, make=None, evaluates=False, **settings):
    make, table = make or (lambda: models(kind)), datasets.Dataset.from_list(table or records(kind))
    expected = run(make_trainer(trl, kind, table, folder, make(), **RUN | settings), evaluates)
    found = run(packed_trainer(kind, dataset, folder, make(), **RUN | settings), evaluates)
    assert_same_run(found, expected)
    return found, expected


# Samples


@pytest.mark.parametrize("kind", sweep(KINDS, 2))
def test_batch_sizes_count_samples(data, tmp_path, kind):
    found, expected = compare(kind, data[kind], tmp_path, evaluates=True)
    assert len(found["passes"]) < len(expected["passes"])


SAMPLE_SETTINGS = [
    ("DPO", dict(loss_type="aot")),
    ("DPO", dict(precompute_ref_log_probs=True, dataloader_drop_last=True, max_steps=3)),
    ("KTO", dict(precompute_ref_log_probs=True)),
    ("SFT", dict(shuffle_dataset=True, train_sampling_strategy="sequential")),
]


@pytest.mark.parametrize(("kind", "settings"), sweep(SAMPLE_SETTINGS, 4), ids=str)
def test_trl_s_settings_apply_to_the_samples(data, tmp_path, kind, settings):
    compare(kind, data[kind], tmp_path, **{"max_steps": 1} | settings)


def test_neftune_adds_trl_s_noise(tmp_path):
    compare("SFT", packed(tmp_path, records("SFT")), tmp_path, neftune_noise_alpha=5, max_steps=1)


def test_compute_metrics_gets_trl_s_logits(data, tmp_path):
    def metrics(prediction):
        return {"logit": float(prediction.predictions[prediction.label_ids >= 0].mean())}

    def make():
        return models("SFT") | {"compute_metrics": metrics}

    found, _ = compare("SFT", data["SFT"], tmp_path, make=make, evaluates=True, max_steps=1)
    by_rows = row_trainer("SFT", data["SFT"], tmp_path, make(), per_device_eval_batch_size=2)
    by_samples = packed_trainer("SFT", data["SFT"], tmp_path, make())
    assert "eval_logit" in found["logs"][-1]
    assert by_rows.evaluate()["eval_logit"] == pytest.approx(by_samples.evaluate()["eval_logit"])


def test_a_selection_of_rows_trains_the_samples_in_them(data, tmp_path):
    selected = data["DPO"].select([2, 0])
    table = [records("DPO")[doc] for doc in sorted(set(docs_of([selected[0], selected[1]])))]
    assert 2 < len(table) < 11
    compare("DPO", selected, tmp_path, table, max_steps=1, evaluates=True)
    expected = run(one_batch_trainer("DPO", table, tmp_path))
    assert_same_step(
        run(row_trainer("DPO", selected, tmp_path, **whole_step(selected, 1))), expected
    )


def test_a_kept_margin_enters_the_reward_loss(tmp_path):
    table = [pair | {"margin": n / 4} for n, pair in enumerate(records("Reward"))]
    dataset = packed(tmp_path, table, keep_column=["margin"])
    compare("Reward", dataset, tmp_path, table, max_steps=1)
    compare_rows("Reward", dataset, tmp_path, table)


def test_excluded_samples_leave_their_batches_short_or_empty(tmp_path):
    table = [pair | {"id": n} for n, pair in enumerate(records("DPO"))]
    dataset = packprep.PackedArrowDataset(packed(tmp_path, table).path, exclude=[0, 1, 3])
    settings = dict(train_sampling_strategy="sequential", per_device_train_batch_size=2)
    found = run(packed_trainer("DPO", dataset, tmp_path, gradient_accumulation_steps=2, **settings))
    expected = run(one_batch_trainer("DPO", records("DPO")[2:3], tmp_path, learning_rate=0.5))
    assert_close(found["change"], expected["change"], atol=1e-5, rtol=0)


def test_the_saved_model_stops_at_the_dataset_s_eos(data, tmp_path):
    trainer = packed_trainer("SFT", data["SFT"], tmp_path)
    trainer.save_model()
    stops = transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id
    assert data["SFT"].tokenizer().eos_token_id in stops


@pytest.mark.parametrize("family", sweep(["qwen2_5_vl", "gemma3", "smolvlm"], 3))
@pytest.mark.parametrize("batch_unit", sweep(["samples", "rows"], 2))
def test_sft_on_images_takes_the_step_of_each_chat_alone(tmp_path, family, batch_unit):
    example, reference = Example(family, tmp_path), vision_model(family, "eager")
    _, loss = example.one_by_one(reference, range(len(example.chats)))
    loss.backward()
    torch.optim.SGD(reference.parameters(), 1).step()
    # Under samples, TRL takes the mean of the batches' means for a model such as Qwen2.5-VL.
    sizes = whole_step(example.dataset) if batch_unit == "rows" else whole_step(example.chats, 99)
    config = trl.SFTConfig(tmp_path, **SETTINGS | sizes, max_length=None)
    trainer = packprep.trl.SFTTrainer(
        vision_model(family),
        config,
        train_dataset=example.dataset,
        processing_class=real_processor(example.folder),
        batch_unit=batch_unit,
    )
    assert trainer.train().training_loss == pytest.approx(loss.item(), abs=1e-5)
    assert_close(weights(trainer.model), weights(reference), atol=1e-5, rtol=0)


def test_loss_weights_count_as_copies_of_a_record(tmp_path):
    table = [record | {"weight": 1 + n % 2} for n, record in enumerate(records("SFT"))]
    copies = [record for n, record in enumerate(records("SFT")) for _ in range(1 + n % 2)]
    dataset = packed(tmp_path, table, field=["weight=weight"])
    found = run(packed_trainer("SFT", dataset, tmp_path, **whole_step(table)))
    expected = run(one_batch_trainer("SFT", copies, tmp_path))
    # Each loss is a mean over a different number of targets.
    few, many = (sum(len(r["completion"].split()) + 1 for r in rows) for rows in (table, copies))
    assert_close(found["change"] * few / many, expected["change"], atol=1e-5, rtol=0)


# Rows


def compare_rows(kind, dataset, folder, table=None):
    expected = run(one_batch_trainer(kind, table or records(kind), folder), evaluates=True)
    found = run(row_trainer(kind, dataset, folder, **whole_step(dataset)), evaluates=True)
    assert len(found["passes"]) > 1
    assert_same_step(found, expected)


@pytest.mark.parametrize("kind", sweep(KINDS, 2))
def test_under_rows_a_step_is_the_mean_over_all_its_records(data, tmp_path, kind):
    compare_rows(kind, data[kind], tmp_path)


def test_kto_takes_pairs(data, tmp_path):
    unpaired = [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for pair in records("DPO")
        for side in ("chosen", "rejected")
    ]
    compare_rows("KTO", data["DPO"], tmp_path, unpaired)
    found = run(packed_trainer("KTO", data["DPO"], tmp_path, per_device_train_batch_size=11))
    assert_same_step(found, run(one_batch_trainer("KTO", unpaired, tmp_path)))


def test_plain_text_counts_rows_and_its_rates_count_samples(tmp_path):
    texts = [{"text": record["prompt"]} for record in records("SFT")]
    dataset = packed(tmp_path, texts, seq_len=32)
    settings = dict(max_steps=-1, num_train_epochs=1, per_device_train_batch_size=1)
    trainer = packed_trainer("SFT", dataset, tmp_path, per_device_eval_batch_size=1, **settings)
    both = trainer.evaluate({"a": dataset, "b": packprep.mix([dataset], [1])})
    expected = one_batch_trainer("SFT", texts, tmp_path).evaluate()["eval_loss"]
    assert [both["eval_a_loss"], both["eval_b_loss"]] == pytest.approx([expected] * 2)

    metrics = trainer.train().metrics | trainer.evaluate()
    assert trainer.state.global_step == len(dataset) < 11
    for name in ("train", "eval"):
        samples = metrics[f"{name}_samples_per_second"] * metrics[f"{name}_runtime"]
        assert samples == pytest.approx(11, rel=0.05)


@pytest.mark.parametrize("checkpoint", sweep([4, 1, 3], 3))
@pytest.mark.parametrize(("batch_unit", "batch_size"), [("rows", 1), ("samples", 2)])
def test_a_resumed_run_ends_with_the_same_weights(
    data, tmp_path, checkpoint, batch_unit, batch_size
):
    def trainer(folder, batch_unit):
        arguments = models("Reward") | {"batch_unit": batch_unit}
        return packed_trainer("Reward", data["Reward"], tmp_path / folder, arguments, **settings)

    settings = dict(max_steps=5, save_strategy="steps", save_steps=checkpoint, learning_rate=0.1)
    settings |= dict(per_device_train_batch_size=batch_size, gradient_accumulation_steps=2)
    whole, resumed = trainer("a", batch_unit), trainer("b", batch_unit)
    whole.train()
    resumed.train(str(tmp_path / f"a/checkpoint-{checkpoint}"))
    assert torch.equal(weights(resumed.model), weights(whole.model))
    other_unit = trainer("c", "rows" if batch_unit == "samples" else "samples")
    with pytest.raises(packprep.PackprepError, match="batch_unit"):
        other_unit.train(str(tmp_path / f"a/checkpoint-{checkpoint}"))


def test_each_epoch_has_every_row_in_a_new_order(data, tmp_path):
    trainer = row_trainer("KTO", data["DPO"], tmp_path, per_device_train_batch_size=2)
    loader, orders = trainer.get_train_dataloader(), []
    for epoch in (0, 1, 0):
        loader.set_epoch(epoch)
        orders.append(docs_of(rows.batch for rows in loader)[::2])
    assert orders[0] == orders[2] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(11))


@pytest.mark.parametrize("precomputes", sweep([False, True], 2))
def test_a_mix_draws_on_in_each_epoch_and_resumes_there(data, tmp_path, precomputes):
    def trainer(folder):
        mixed = packprep.mix([data["DPO"], other], [1, 1], rows=9)
        settings = dict(max_steps=-1, num_train_epochs=2, per_device_train_batch_size=3)
        settings |= dict(precompute_ref_log_probs=precomputes, save_strategy="steps", save_steps=4)
        given = {"model": tiny_model()} if precomputes else models("DPO")
        return packed_trainer(
            "DPO", mixed, tmp_path / folder, given | {"eval_dataset": None}, **settings
        )

    other = packed(tmp_path, records("DPO", 22)[11:], share_prefixes=True)
    whole, resumed, epochs = trainer("a"), trainer("b"), [[], []]
    make_steps = whole._make_steps

    def note_samples(batches):
        epochs[int(whole.state.epoch)] += [
            tuple(one.sequences.per_token["input_ids"]) for one in batches[0].documents
        ]
        return make_steps(batches)

    whole._make_steps = note_samples
    whole.train()
    assert len({*epochs[0], *epochs[1]}) == 18
    assert (whole.state.global_step, whole.state.epoch) == (6, 2)
    resumed.train(str(tmp_path / "a/checkpoint-4"))
    assert torch.equal(weights(resumed.model), weights(whole.model))


def test_a_built_dataset_needs_no_preparing(data, tmp_path):
    skip = {"skip_prepare_dataset": True}
    assert packed_trainer("SFT", data["SFT"], tmp_path, dataset_kwargs=skip).evaluate()["eval_loss"]


# A column of the reference's scores


@pytest.fixture(scope="module")
def scored(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored")
    tiny_model().save_pretrained(folder / "model")
    word_tokenizer().save_pretrained(folder / "model")
    for kind in ("DPO", "KTO"):
        command = ["score", data[kind].path, "-o", folder / kind, "--model", folder / "model"]
        assert not run_command(list(map(str, command)))
    return lambda kind: packprep.PackedArrowDataset(folder / kind, shared_prefixes=True)


@pytest.mark.parametrize("kind", sweep(["DPO", "KTO"], 2))
def test_a_scored_dataset_needs_no_reference_model(scored, tmp_path, kind, capsys):
    table = datasets.Dataset.from_list(records(kind))
    both = {"model": tiny_model(), "ref_model": tiny_model()}
    both["eval_dataset"] = {"built": table, "table": table}
    expected = run(make_trainer(trl, kind, table, tmp_path, both, **RUN), evaluates=True)
    given = {"model": tiny_model(), "eval_dataset": {"built": scored(kind), "table": table}}
    trainer = packed_trainer(kind, scored(kind), tmp_path, given, **RUN)
    assert f"scored by {scored(kind).path.removesuffix(kind)}model" in capsys.readouterr().err
    assert trainer.ref_model is None and not trainer.args.precompute_ref_log_probs
    # In the first step the two models are one, so rounding decides which answer wins.
    assert_same_run(run(trainer, evaluates=True), expected, but=("accuracies",))


def test_the_column_may_be_another_model_s_unless_something_was_not_scored(data, scored, tmp_path):
    def other():
        return {"model": tiny_model(initializer_range=0.3)}

    both = other() | {"ref_model": tiny_model()}
    expected = run(one_batch_trainer("DPO", records("DPO"), tmp_path, both))
    found = run(row_trainer("DPO", scored("DPO"), tmp_path, other(), **whole_step(scored("DPO"))))
    assert_same_step(found, expected)
    tiny_model(initializer_range=0.3).save_pretrained(tmp_path / "other")
    for trainer, kind, given in [
        (packed_trainer, "KTO", other()),
        (row_trainer, "KTO", {"model": str(tmp_path / "other")}),
        (packed_trainer, "DPO", other() | {"eval_dataset": data["DPO"]}),
    ]:
        with pytest.raises(packprep.PackprepError, match="is not this model's"):
            trainer(kind, scored(kind), tmp_path, given)

    # These are the message's two ways out.
    for kind, given in [("KTO", {"ref_model": tiny_model()}), ("DPO", {})]:
        both, table = other() | {"ref_model": tiny_model()}, table_of(kind)
        expected = run(make_trainer(trl, kind, table, tmp_path, both), evaluates=True)
        found = run(packed_trainer(kind, scored(kind), tmp_path, other() | given), evaluates=True)
        assert_same_run(found, expected)


def test_an_unscored_evaluation_set_that_comes_late_needs_a_reference(data, scored, tmp_path):
    def late_loss(library, dataset, late, **given):
        given = {"model": tiny_model(), "eval_dataset": None} | given
        trainer = make_trainer(library, "DPO", dataset, tmp_path, given)
        trainer.train()
        return trainer.evaluate(late)["eval_loss"]

    with pytest.raises(packprep.PackprepError, match=r"as eval_dataset .* or give a ref_model"):
        late_loss(packprep.trl, scored("DPO"), data["DPO"])
    expected = late_loss(trl, table_of("DPO"), table_of("DPO"), ref_model=tiny_model())
    for mended in ({"eval_dataset": data["DPO"]}, {"ref_model": tiny_model()}):
        found = late_loss(packprep.trl, scored("DPO"), data["DPO"], **mended)
        assert found == pytest.approx(expected, abs=1e-5)
