import json

from tests.other_trainers.job import SEQ_LEN, make_job
from tests.other_trainers.run_trl import SETTINGS
from tests.support import ROOT


def test_the_example_takes_the_unpacked_steps(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    job = make_job(tmp_path)
    job.export("rows")
    config = json.dumps(SETTINGS | {"weight_decay": 0, "warmup_steps": 0})
    places = (ROOT / "examples/unsloth_sft.py", "export", job.model, job.output)
    job.run("python", *places, "--seq-len", SEQ_LEN, "--config", config)
    job.check_checkpoint()
