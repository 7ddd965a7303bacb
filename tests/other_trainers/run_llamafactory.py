import pytest
import yaml

from tests.other_trainers.job import ACCUMULATION, RATE, ROWS_PER_BATCH, STEPS, make_job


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
        "per_device_train_batch_size": ROWS_PER_BATCH,
        "gradient_accumulation_steps": ACCUMULATION,
        "num_train_epochs": STEPS,
        "optim": "sgd",
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "use_cpu": True,
        "logging_steps": 1,
        "report_to": "none",
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
    job.run("llamafactory-cli", "train", "config.yaml")
    job.check_checkpoint()
