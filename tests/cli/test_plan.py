import json
import math
import re
import signal

import pytest

import packprep
from tests.building import TINY, chatml, random_texts, turns, write_jsonl
from tests.cli.calling import call, flags_of

PLAN = ("plan", "data.jsonl", "--tokenizer", TINY, "--field", "text=body")


@pytest.fixture
def plan(capsys):
    return lambda *flags: call(capsys, *PLAN, *flags)


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    write_jsonl(tmp_path / "data.jsonl", [{"body": text, "b": "b"} for text in random_texts(200)])


def test_flags_reach_the_plan_and_steps_round_up(plan):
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


def test_a_sample_is_marked(plan):
    table = plan("--seq-len", 64, "--strategy", "bfd", "--sample", 0.005).stdout
    row = next(line for line in table.splitlines() if line.startswith("bfd"))
    cells = re.sub(r" ± [\d,]+", "", row).split()
    assert " ± " in row
    assert "from a sample of" in table and all(cell.startswith("~") for cell in cells[2:])


def test_plan_takes_every_flag_of_build_that_changes_the_answer():
    assert flags_of("build") - flags_of("plan") == {"--output", "--overwrite", "--scheduler"}


def test_chat_flags_reach_the_plan(capsys, tmp_path):
    write_jsonl(tmp_path / "chats.jsonl", [{"messages": turns("ask", "say")}])
    template = chatml(tmp_path)
    template.write_text("{{ opening }}" + template.read_text())
    flags = ("--chat-template", template, "--template-var", "opening=a few more tokens")
    flags += ("--engine", "hf", "--workers", 1, "--eos-token", "<|im_end|>", "--seq-len", 64)
    result = call(capsys, "plan", "chats.jsonl", "--tokenizer", TINY, "--json", *flags)
    options = {"chat_template": template, "template_var": {"opening": "a few more tokens"}}
    stats = packprep.build("chats.jsonl", "out", tokenizer=TINY, seq_len=64, **options)
    assert json.loads(result.stdout)["plans"][0]["tokens"]["input"] == stats["tokens"]["input"]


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
def test_a_mistake_is_named(plan, flags, message):
    result = plan(*flags)
    assert result.status == 2 and message in result.stderr
