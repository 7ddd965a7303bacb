import inspect
import re
import subprocess
import sys

import pytest

import packprep
from packprep.cli.main import COMMANDS
from tests.building import TINY, random_texts
from tests.support import ROOT, thorough


def test_the_benchmark_command_takes_any_corpus(tmp_path):
    (tmp_path / "corpus.csv").write_text("body\n" + "\n".join(f'"{t}"' for t in random_texts(50)))
    flags = ["--field", "body", "--tokenizer", TINY, "--slow-tokenizers", TINY, "--peers", "bare"]
    flags += ["--only", "text", "engines", "--repeats", "1", "--peer-repeats", "1"]
    command = [sys.executable, ROOT / "benchmarks/run.py", tmp_path / "corpus.csv", *flags]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"\| packprep \|.* 1\.00 \|\n\| bare loop \| [\d.]+ \|", out)
    assert out.endswith("| yes |\n")


def public_names():
    yield from COMMANDS
    for name in packprep.__all__:
        value = getattr(packprep, name)
        if name != "PackprepError":
            yield f"packprep.{name}"
        if inspect.isclass(value):
            for method_name, method in inspect.getmembers(value, inspect.isfunction):
                if method.__module__.startswith("packprep") and not method_name.startswith("_"):
                    yield f"{name}.{method_name}"


def test_every_command_and_public_name_has_a_case(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from cases import CASES

    assert {name.partition(":")[0] for name in CASES} == set(public_names())


def test_a_case_that_the_baseline_lacks_has_empty_cells(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from interfaces import Timing, table_row
    from measure import Run

    ours = Timing("rows", (10, 1000), [Run(0.002, 0), Run(0.1, 5e6)])
    old = ours._replace(runs=[Run(0.004, 0), Run(3, 9e6)])
    cells = ["`x`", "10, 1,000 rows", "2.00 ms", "100.00 ms", "50.0x for 100x", "5"]
    assert table_row("x", ours) == cells
    assert table_row("x", ours, old) == [*cells, "4.00 ms", "3.00 s", "9", "2.00", "30.00"]
    assert table_row("x", ours, ours._replace(runs=[], failure="no")) == [*cells, *[""] * 5]


@thorough
def test_the_interfaces_are_timed_beside_a_baseline():
    flags = ["--tokenizer", TINY, "--scale", "0.01", "--baseline", ROOT]
    flags += ["--only", "stats", "packprep.pack", "PackedBatch.as_rows"]
    script, corpus = ROOT / "benchmarks/interfaces.py", ROOT / "examples/data/corpus.jsonl"
    out = subprocess.check_output([sys.executable, script, corpus, *flags], text=True)
    names = re.findall(r"^\| `(.*)` .* [\d.]+ \| [\d.]+ \|$", out, re.MULTILINE)
    assert names == ["stats", "stats:html", "packprep.pack", "PackedBatch.as_rows"]


def test_a_peer_that_fails_does_not_stop_the_run(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from measure import median_runs

    works, fails = (
        (lambda _, code=code: ["sh", "-c", code], 2) for code in (":", "echo no; false")
    )
    assert [run.failure for run in median_runs([works, fails, works])] == ["", "no", ""]
    with pytest.raises(subprocess.SubprocessError, match="no"):
        median_runs([fails, works])
