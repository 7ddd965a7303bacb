"""The TRL that another trainer pins. Each way in is right, or raises."""

import datasets
import pytest
import trl

from tests.other_trainers.job import TRAINING_ARGUMENTS, make_job
from tests.trainers.words import word_tokenizer
from tests.training import tiny_model

SETTINGS = {
    **TRAINING_ARGUMENTS,
    "bf16": False,
}


def train(job, model, args, train_dataset):
    trainer = trl.SFTTrainer(
        model, args, train_dataset=train_dataset, processing_class=word_tokenizer()
    )
    trainer.train()
    job.check(trainer.model, trainer.state.log_history)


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
