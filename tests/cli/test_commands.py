import contextlib
import inspect
import json
import os
import pty
import subprocess
import sys

import pytest

import packprep
from packprep.cli.build import build as build_command
from tests.building import TINY, random_texts, run_cli, stored_bytes, write_jsonl

BUILD = ("build", "data.jsonl", "-o", "out", "--tokenizer", TINY, "--seq-len", 64)


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "data.jsonl", [*random_texts(30), ""])


def test_build_then_stats():
    built = run_cli(*BUILD)
    assert built.returncode == 0
    assert "1 dropped (1 empty)" in built.stdout and "Tokenizing" not in built.stdout
    assert "Tokenizing" in built.stderr and "warning: 1 of 31 documents" in built.stderr
    assert "\x1b" not in built.stderr

    stats = json.loads(run_cli("stats", "out", "--json").stdout)
    assert stats == packprep.build("data.jsonl", "same", tokenizer=TINY, seq_len=64)
    report = run_cli("stats", "out").stdout
    assert f"{stats['tokens']['packed']:,}" in report and "optimal" in report
    assert "to the longest of 8" in report


def test_every_flag_is_a_keyword_of_build_with_the_same_default():
    flags = dict(inspect.signature(build_command).parameters)
    del flags["context"]
    keywords = inspect.signature(packprep.build).parameters
    assert {n: p.default or None for n, p in flags.items()} == {
        n: p.default or None for n, p in keywords.items()
    }


def test_a_terminal_gets_bars():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "packprep", *map(str, BUILD)]
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while block := terminal.read(4096):
                shown += block
    assert process.returncode == 0 and "━" in shown.decode()


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"data.jsonl": "gone.jsonl"}, 1, "gone.jsonl: no such file"),
        ({TINY: "nobody/nothing"}, 1, "Tokenizer nobody/nothing: no such file or folder"),
        ({"data.jsonl": "fields.jsonl"}, 1, "--field text=COLUMN"),
        ({"data.jsonl": "broken.jsonl"}, 1, "broken.jsonl, line 2: not valid JSON"),
        ({"out": "full"}, 1, "full is not empty"),
        ({"out": "data.jsonl"}, 1, "data.jsonl is a file"),
        ({64: 0}, 2, "--seq-len is 0"),
        ({"data.jsonl": "\x1b[2J[red]"}, 1, r"\x1b[2J[red]: no such file"),
    ],
)
def test_a_mistake_gives_one_message_and_harms_nothing(tmp_path, change, status, message):
    write_jsonl(tmp_path / "fields.jsonl", [{"left": "a", "right": "b"}])
    write_jsonl(tmp_path / "full/mine.jsonl", ["keep me"])
    (tmp_path / "broken.jsonl").write_text('{"text": "a"}\n{"text": \n')
    before, paths = stored_bytes(tmp_path), set(tmp_path.rglob("*"))
    arguments = [change.get(argument, argument) for argument in BUILD]
    result = run_cli(*arguments, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert (result.returncode, result.stdout) == (status, "")
    assert result.stderr.count("error:") == 1 and message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert (stored_bytes(tmp_path), set(tmp_path.rglob("*"))) == (before, paths)


def test_stats_of_something_else():
    result = run_cli("stats", ".")
    assert result.returncode == 1 and "no manifest.json" in result.stderr


def test_help_loads_no_heavy_library():
    code = "import sys, packprep.cli.main; print({'numpy', 'pyarrow', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
