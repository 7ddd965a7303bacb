"""The TRL that another trainer pins. Each way in is right, or raises."""

import datasets
import pytest
import trl

import packprep
from packprep.errors import UsageError
from tests.other_trainers.job import TRAINING_ARGUMENTS, make_job
from tests.trainers.words import word_tokenizer
from tests.training import tiny_model

SETTINGS = {
    **TRAINING_ARGUMENTS,
    "bf16": False,
}
UNPREPARED = {"dataset_kwargs": {"skip_prepare_dataset": True}, "max_length": None}


def train(job, model, args, train_dataset):
    trainer = trl.SFTTrainer(
        model, args, train_dataset=train_dataset, processing_class=word_tokenizer()
    )
    trainer.train()
    job.check(trainer.model, trainer.state.log_history)


def train_on_view(folder, model, **settings):
    job = make_job(folder)
    view = packprep.PackedArrowDataset(job.data).to_hf_dataset()
    train(job, model, trl.SFTConfig(job.output, **SETTINGS | settings), view)


@pytest.mark.parametrize("prepare", [packprep.prepare, lambda model: model])
def test_the_view(tmp_path, prepare):
    train_on_view(tmp_path, prepare(tiny_model()), padding_free=True, **UNPREPARED)


@pytest.mark.parametrize("settings", [UNPREPARED, {}, {"packing": True}])
def test_the_view_with_settings_that_would_leak(tmp_path, settings):
    with pytest.raises((UsageError, ValueError), match=r"padding_free=True|with_transform"):
        train_on_view(tmp_path, packprep.prepare(tiny_model()), **settings)


def test_exported_rows_with_the_printed_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    job = make_job(tmp_path)
    code = job.export("rows").replace("SFTConfig(", "SFTConfig(output, **settings,")
    names = {"datasets": datasets, "trl": trl, "output": job.output, "settings": SETTINGS}
    exec(code, names)
    train(job, tiny_model(), names["args"], names["train_dataset"])


def test_our_trainers_name_the_versions_that_they_need():
    with pytest.raises(ImportError, match="needs a newer trl"):
        import packprep.trl  # noqa: F401
