import contextlib
import inspect
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants as hub_constants

import packprep
from packprep.cli.main import COMMANDS
from tests.building import TINY, random_texts, run_cli, stored_bytes, write_jsonl
from tests.cli.calling import call, flags_of
from tests.support import ROOT

DATASET = ROOT / "tests/fixtures/v3/chats"
BUILD = ("build", "data.jsonl", "-o", "out", "--tokenizer", TINY, "--seq-len", 64)


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "data.jsonl", [*random_texts(30), ""])


def test_a_build_prints_its_summary_and_progress_apart_and_stats_reports_it(capsys):
    built = run_cli(*BUILD)
    assert built.returncode == 0
    assert "1 dropped (1 empty)" in built.stdout and "Tokenizing" not in built.stdout
    assert "Tokenizing" in built.stderr and "warning: 1 of 31 documents" in built.stderr
    assert "\x1b" not in built.stderr

    stats = json.loads(call(capsys, "stats", "out", "--json").stdout)
    assert stats == packprep.build("data.jsonl", "same", tokenizer=TINY, seq_len=64)
    report = call(capsys, "stats", "out").stdout
    assert f"{stats['tokens']['packed']:,}" in report and "optimal" in report
    assert "to the longest of 8" in report


@pytest.mark.parametrize(
    "words", ["stats --html page.html", "show --doc 0", "verify", "export -o rows --to rows"]
)
def test_the_quick_commands_work_with_pandas_hidden(words):
    command, *flags = words.split()
    result = run_cli(command, DATASET, *flags)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_flags_are_the_keywords_of_build():
    keywords = inspect.signature(packprep.build).parameters.keys() - {"inputs"}
    flags = {"--" + name.replace("_", "-") for name in keywords}
    assert flags_of("build") == flags | {"--no-strict", "--recipe"}


def test_flags_may_stand_between_inputs(capsys):
    write_jsonl(Path("more.jsonl"), ["one more"])
    assert "from 31 documents" in call(capsys, *BUILD, "more.jsonl").stdout


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(capsys, command):
    assert f"    {command} " in call(capsys, "--help").stdout
    result = call(capsys, command, "--help")
    assert result.status == 0 and result.stdout.startswith(f"usage: packprep {command} ")


@pytest.mark.parametrize(
    "words", ["", "bild", "build a", "stats out --js", "show out", "show out --row 0 --doc 0"]
)
def test_wrong_usage_exits_with_2(capsys, words):
    result = call(capsys, *words.split())
    assert (result.status, result.stdout) == (2, "") and "usage: packprep" in result.stderr


def test_a_closed_pipe_gives_no_traceback():
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "packprep", "stats", DATASET]
    result = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE, check=False)
    os.close(write_end)
    assert (result.returncode, result.stderr) == (1, b"")


def in_shell(redirection, *arguments):
    command = [sys.executable, "-m", "packprep", *map(str, arguments)]
    script = ["sh", "-c", f'exec "$@" {redirection}', "sh", *command]
    return subprocess.run(script, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    "words", [["stats", DATASET, "--json"], ["show", DATASET, "--row", 0], ["--help"]]
)
def test_results_that_cannot_be_written_give_one_message(words):
    result = in_shell(">/dev/full", *words)
    message = "error: standard output: No space left on device. Send it somewhere else.\n"
    assert (result.returncode, result.stderr) == (1, message)


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_progress_that_cannot_be_written_changes_nothing(redirection):
    result = in_shell(redirection, *BUILD)
    assert result.returncode == 0 and "from 30 documents" in result.stdout
    assert "Tokenizing" not in result.stdout
    assert in_shell(redirection, "stats", "absent").returncode == 1


@pytest.mark.parametrize("words", [["stats", "out"], []])
def test_usage_errors_keep_text_as_text(capsys, words):
    result = call(capsys, *words, "--a\x1b[2J\x07")
    assert result.status == 2 and r"--a\x1b[2J\x07" in result.stderr and "\x1b" not in result.stderr


def test_a_terminal_gets_bars():
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "packprep", *map(str, BUILD)]
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(terminal)
        shown = b""
        with os.fdopen(screen, "rb", buffering=0) as output, contextlib.suppress(OSError):
            while data := output.read(4096):
                shown += data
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
def test_a_mistake_gives_one_message_and_harms_nothing(
    tmp_path, capsys, monkeypatch, change, status, message
):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", True)
    write_jsonl(tmp_path / "fields.jsonl", [{"left": "a", "right": "b"}])
    write_jsonl(tmp_path / "full/mine.jsonl", ["keep me"])
    (tmp_path / "broken.jsonl").write_text('{"text": "a"}\n{"text": \n')
    before, paths = stored_bytes(tmp_path), set(tmp_path.rglob("*"))
    arguments = [change.get(argument, argument) for argument in BUILD]
    result = call(capsys, *arguments)
    assert (result.status, result.stdout) == (status, "")
    assert result.stderr.count("error:") == 1 and message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert (stored_bytes(tmp_path), set(tmp_path.rglob("*"))) == (before, paths)


def test_stats_refuses_a_folder_that_is_no_dataset(capsys):
    result = call(capsys, "stats", ".")
    assert result.status == 1 and "no manifest.json" in result.stderr


@pytest.mark.parametrize("words", [[], ["build"]])
def test_help_loads_no_heavy_library(words):
    command = [sys.executable, "-X", "importtime", "-m", "packprep", *words, "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "argparse" in loaded and not loaded & {"numpy", "pyarrow", "rich", "msgspec"}
