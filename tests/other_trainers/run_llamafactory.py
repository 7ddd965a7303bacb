import pytest
import yaml

from tests.other_trainers.job import TRAINING_ARGUMENTS, make_job


@pytest.mark.parametrize("attention", ["sdpa", "disabled"])
def test_the_printed_settings_take_the_unpacked_steps(tmp_path, attention):
    job = make_job(tmp_path)
    settings = yaml.safe_load(job.export("llamafactory")) | {
        "model_name_or_path": job.model,
        "flash_attn": attention,
        "template": "default",
        "do_train": True,
        "finetuning_type": "full",
        "output_dir": job.output,
        **TRAINING_ARGUMENTS,
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
    job.run("llamafactory-cli", "train", "config.yaml")
    job.check_checkpoint()
