import inspect
import json
import math
import signal

import pytest
from typer.testing import CliRunner

import packprep
from packprep.cli.build import build as build_command
from packprep.cli.main import app
from packprep.cli.plan import plan as plan_command
from packprep.errors import UsageError
from tests.building import TINY, random_texts, write_jsonl

PLAN = ("plan", "data.jsonl", "--tokenizer", TINY, "--field", "text=body")


def plan(*flags):
    return CliRunner().invoke(app, list(map(str, PLAN + flags)), catch_exceptions=False)


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    write_jsonl(tmp_path / "data.jsonl", [{"body": text, "b": "b"} for text in random_texts(200)])


def test_flags_reach_the_plan_and_steps_round_up():
    flags = ("--align", 8, "--overflow", "drop", "--strategy", "bfd", "--batch-size", 7)
    result = plan("--seq-len", "64,128", *flags, "--json")
    plans = json.loads(result.stdout)["plans"]
    assert [entry["seq_len"] for entry in plans] == [64, 128]
    options = {"field": "text=body", "align": 8, "overflow": "drop", "strategy": "bfd"}
    stats = packprep.build("data.jsonl", "out", tokenizer=TINY, seq_len=128, **options)
    assert (plans[1]["rows"], plans[1]["documents"]) == (stats["rows"], stats["documents"])
    assert plans[1]["steps"] == math.ceil(stats["rows"] / 7)

    table = plan("--seq-len", 128, *flags).stdout
    cells = next(line for line in table.splitlines() if line.startswith("bfd")).split()
    assert (cells[2], cells[4]) == (str(stats["rows"]), f"{stats['tokens']['dropped']:,}")
    assert cells[-1] == str(plans[1]["steps"]) and "~" not in table


def test_a_sample_is_marked():
    table = plan("--seq-len", 64, "--strategy", "bfd", "--sample", 0.005).stdout
    cells = next(line for line in table.splitlines() if line.startswith("bfd")).split()
    assert "from a sample of" in table and all(cell.startswith("~") for cell in cells[2:])


def test_plan_takes_every_flag_of_build_that_changes_the_answer():
    theirs, ours = (inspect.signature(f).parameters.keys() for f in (build_command, plan_command))
    assert theirs - ours == {"context", "output", "overwrite", "scheduler"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--seq-len", "4k"), "--seq-len is '4k'"),
        (("--seq-len", "64,0"), "--seq-len is 0"),
        (("--seq-len", 64, "--strategy", "bfd,best"), "--strategy is 'best'"),
        (("--seq-len", 64, "--sample", 0), "--sample is 0"),
        (("--seq-len", 64, "--batch-size", 0), "--batch-size is 0"),
    ],
)
def test_a_mistake_is_named(flags, message):
    with pytest.raises(UsageError, match=message):
        plan(*flags)
