"""What a packed trainer cannot honour, it refuses. Doing as the message says gives TRL's run."""

from importlib.metadata import PackageNotFoundError
from unittest.mock import Mock

import datasets
import pytest
import trl
from torch.testing import assert_close

import packprep
import packprep.trl
from packprep.errors import UsageError
from tests.building import build, turns, write_jsonl
from tests.images.models import vision_model
from tests.images.tiny import picture, real_processor, save_folder
from tests.trainers.words import word_tokenizer
from tests.training import tiny_model
from tests.trl.comparing import (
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
    whole_step,
)

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}{{ m.content }} <eos> "
    "{% endgeneration %}{% else %}{{ m.content }} t1 {% endif %}{% endfor %}"
)
CHATS = [{"messages": turns(one["prompt"], one["completion"])} for one in records("SFT")]
TEXTS = [{"text": one["prompt"]} for one in records("SFT")]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return {kind: packed(folder / kind, records(kind)) for kind in ("SFT", "DPO", "KTO")}


@pytest.mark.parametrize(
    ("trainer", "kind", "message"),
    [
        ("SFT", "DPO", "Use DPOTrainer"),
        ("SFT", "KTO", "Use KTOTrainer"),
        ("DPO", "SFT", "needs pairs"),
        ("Reward", "KTO", "needs pairs"),
        ("KTO", "SFT", "which answers are desirable"),
    ],
)
def test_a_dataset_of_another_kind_is_refused(data, tmp_path, trainer, kind, message):
    with pytest.raises(UsageError, match=message):
        packed_trainer(trainer, data[kind], tmp_path)


@pytest.mark.parametrize(
    ("table", "settings", "flag", "options"),
    [
        (CHATS, {"assistant_only_loss": True}, "--train-on", {"train_on": "assistant"}),
        (records("SFT"), {"completion_only_loss": False}, "--train-on", {"train_on": "all"}),
        (CHATS, {"chat_template_path": "t.jinja"}, "--chat-template", {"train_on": "all"}),
        (records("SFT"), {"eos_token": "<pad>"}, "--eos-token", {"eos_token": "<pad>"}),
        (TEXTS, {"packing_strategy": "bfd_split"}, "--strategy", {"strategy": "bfd"}),
        (
            [{"body": one["text"]} for one in TEXTS],
            {"dataset_text_field": "body"},
            "--field text=COLUMN",
            {"field": {"text": "body"}},
        ),
        (
            TEXTS,
            {"max_length": 8},
            "--max-doc-len 8 and an --overflow",
            {"max_doc_len": 8, "overflow": "keep-start"},
        ),
        (
            TEXTS,
            {"truncation_mode": "keep_end", "max_length": 8},
            "--overflow",
            {"max_doc_len": 8, "overflow": "keep-end"},
        ),
    ],
)
def test_the_named_flag_takes_the_place_of_a_setting(
    data, tmp_path, monkeypatch, table, settings, flag, options
):
    with pytest.raises(UsageError, match=f"cannot honour {next(iter(settings))}=.*{flag}"):
        packed_trainer("SFT", data["SFT"], tmp_path, **settings)

    monkeypatch.chdir(tmp_path)
    tokenizer = word_tokenizer()
    if table is CHATS:
        tokenizer.chat_template = TEMPLATE
        (tmp_path / "t.jinja").write_text(TEMPLATE)
        options = options | {"chat_template": "t.jinja"}
    given = models("SFT") | {"processing_class": tokenizer}
    expected = run(
        make_trainer(trl, "SFT", datasets.Dataset.from_list(table), tmp_path, given, **settings)
    )
    built, given = packed(tmp_path, table, **options), models("SFT") | {"batch_unit": "samples"}
    found = packed_trainer("SFT", built, tmp_path, given, max_length=settings.get("max_length"))
    assert_same_run(run(found), expected)


def test_what_is_to_be_left_out_or_given_as_none(data, tmp_path, monkeypatch):
    def trainer(dataset=data["SFT"], arguments=(), **settings):
        return packed_trainer("SFT", dataset, tmp_path, models("SFT") | dict(arguments), **settings)

    for mistake, message in [
        ({"label_smoothing_factor": 0.1}, "label_smoothing_factor=0.1"),
        ({"train_sampling_strategy": "group_by_length"}, "train_sampling_strategy="),
        ({"accelerator_config": {"split_batches": True}}, "split_batches=True"),
        ({"arguments": {"data_collator": print}}, "honour data_collator"),
        ({"arguments": {"compute_loss_func": print}}, "honour compute_loss_func"),
        ({"arguments": {"batch_unit": "rows"}, "dataset": table_of("SFT")}, "was built"),
    ]:
        with pytest.raises(UsageError, match=f"{message}.* Leave it out"):
            trainer(**mistake)
    with pytest.raises(UsageError, match=r"honour formatting_func.*before the build"):
        trainer(arguments={"formatting_func": print})
    with pytest.raises(UsageError, match="Give 'samples' or 'rows'"):
        trainer(arguments={"batch_unit": "row"})
    monkeypatch.setattr(trl.SFTConfig, "max_length", 8)
    with pytest.warns(UserWarning, match="Give max_length=None"):
        trainer(max_length=8)

    expected = run(make_trainer(trl, "SFT", table_of("SFT"), tmp_path, max_length=None))
    assert_same_run(run(trainer(arguments={"batch_unit": "samples"}, max_length=None)), expected)


def test_a_subclass_s_loss_needs_a_table(data, tmp_path):
    def with_own_loss(library):
        class SFTTrainer(library.SFTTrainer):
            def compute_loss(self, model, inputs, **options):
                return model(inputs["input_ids"], labels=inputs["labels"]).loss

        return Mock(SFTTrainer=SFTTrainer)

    def trainer(library, dataset):
        sizes = whole_step(records("SFT"))
        return make_trainer(with_own_loss(library), "SFT", dataset, tmp_path, **sizes)

    with pytest.raises(
        UsageError, match=r"a loss of its own\. Give the trainer a datasets.Dataset"
    ):
        trainer(packprep.trl, data["SFT"])
    with pytest.warns(UserWarning, match="has a loss of its own"):
        found = run(trainer(packprep.trl, table_of("SFT")))
    assert_same_run(found, run(trainer(trl, table_of("SFT"))))


def test_a_model_without_experts_trains_without_a_balancing_loss(tmp_path):
    def trainer(library, **settings):
        model = tiny_model(output_router_logits=False, router_aux_loss_coef=0.1)
        return make_trainer(library, "SFT", table_of("SFT"), tmp_path, {"model": model}, **settings)

    with pytest.raises(UsageError, match="Set router_aux_loss_coef=0"):
        trainer(packprep.trl).train()
    assert_same_run(*(run(trainer(one, router_aux_loss_coef=0)) for one in (packprep.trl, trl)))


def test_kto_takes_built_images_under_a_loss_without_the_kl_term(tmp_path):
    def trainer(library, dataset, **settings):
        given = {name: vision_model("smolvlm") for name in ("model", "ref_model")}
        given["processing_class"] = real_processor(folder)
        return make_trainer(library, "KTO", dataset, tmp_path, given, max_length=None, **settings)

    folder, image = save_folder("smolvlm", tmp_path / "model"), tmp_path / "a.png"
    image.write_bytes(picture(16, 16))
    chats = [turns("What?", "Red"), turns("Is it?", "No")]
    table = [
        {"prompt": chat[:1], "completion": chat[1:], "label": n == 0, "images": [str(image)]}
        for n, chat in enumerate(chats)
    ]
    source = write_jsonl(tmp_path / "data.jsonl", table)
    packprep.build(source, tmp_path / "out", tokenizer=folder, engine="hf", workers=1)
    built, mended = (
        packprep.PackedArrowDataset(tmp_path / "out"),
        {"loss_type": "apo_zero_unpaired"},
    )
    with pytest.raises(UsageError, match="Use loss_type='apo_zero_unpaired'"):
        trainer(packprep.trl, built)
    table = datasets.Dataset.from_list(table).cast_column("images", datasets.List(datasets.Image()))
    found, expected = (
        run(trainer(packprep.trl, built, **mended)),
        run(trainer(trl, table, **mended)),
    )
    assert_close(found["change"], expected["change"], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "settings", "taker"),
    [("SFT", {"loss_type": "dft"}, "loss_type='dft'"), ("KTO", {}, "KTOTrainer")],
)
def test_loss_weights_that_the_loss_would_ignore_are_refused(tmp_path, kind, settings, taker):
    table = [record | {"weight": 2} for record in records(kind)]
    dataset = packed(tmp_path, table, field=["weight=weight"])
    with pytest.raises(UsageError, match=f"{taker} has no place for loss weights"):
        packed_trainer(kind, dataset, tmp_path, **settings)


def _count_predictions(prediction):
    return {"n": len(prediction.predictions)}


@pytest.mark.parametrize(
    ("kind", "arguments", "settings", "advice"),
    [
        ("DPO", {}, {"loss_type": "aot", "gradient_accumulation_steps": 2}, "batch_unit='samples'"),
        ("KTO", {}, {"precompute_ref_log_probs": True}, "batch_unit='samples'"),
        ("DPO", {"compute_metrics": _count_predictions}, {}, "a datasets.Dataset"),
    ],
)
def test_what_needs_samples_is_refused_under_rows(
    data, tmp_path, kind, arguments, settings, advice
):
    def trainer(library, dataset, **unit):
        given = models(kind) | arguments | unit
        return make_trainer(library, kind, dataset, tmp_path, given, **settings)

    with pytest.raises(UsageError, match=advice):
        trainer(packprep.trl, data[kind], batch_unit="rows")
    mended = data[kind] if "batch_unit" in advice else table_of(kind)
    found = run(trainer(packprep.trl, mended, batch_unit="samples"), evaluates=bool(arguments))
    assert_same_run(found, run(trainer(trl, table_of(kind)), evaluates=bool(arguments)))


def test_a_loss_that_compares_pairs_takes_rows_in_one_pass(data, tmp_path):
    def trainer(**sizes):
        return row_trainer("DPO", data["DPO"], tmp_path, loss_type="aot", **sizes)

    with pytest.raises(UsageError, match="Set gradient_accumulation_steps=1"):
        trainer(gradient_accumulation_steps=2)
    expected = run(one_batch_trainer("DPO", records("DPO"), tmp_path, loss_type="aot"))
    assert_same_step(run(trainer(per_device_train_batch_size=len(data["DPO"]))), expected)


def test_a_trl_that_lacks_a_method_is_named(tmp_path, monkeypatch):
    monkeypatch.delattr("trl.DPOTrainer._precompute_ref_logps")
    with pytest.raises(UsageError, match=r"version of TRL, since .* no `_precompute_ref_logps`"):
        packed_trainer("DPO", table_of("DPO"), tmp_path)


def test_the_ids_of_another_tokenizer_are_refused(tmp_path):
    out, _ = build(tmp_path, ["the river"], workers=1)
    with pytest.raises(UsageError, match="is not the model's"):
        packed_trainer("SFT", packprep.PackedArrowDataset(out), tmp_path)


@pytest.mark.parametrize(
    ("found", "message"), [(PackageNotFoundError, "needs trl"), ("1.15.0", "needs a newer trl")]
)
def test_a_missing_or_old_trl_is_sent_to_the_extra(monkeypatch, found, message):
    monkeypatch.setattr("importlib.metadata.version", Mock(side_effect=[found]))
    with pytest.raises(ImportError, match=rf"{message}.*'packprep\[trl\]'"):
        packprep.trl._require_versions()
