import re
import subprocess
import sys

import pytest

from tests.building import TINY, random_texts
from tests.support import ROOT


def test_the_benchmark_command_takes_any_corpus(tmp_path):
    (tmp_path / "corpus.csv").write_text("body\n" + "\n".join(f'"{t}"' for t in random_texts(50)))
    flags = ["--field", "body", "--tokenizer", TINY, "--slow-tokenizers", TINY, "--peers", "bare"]
    flags += ["--only", "text", "engines", "--repeats", "1", "--peer-repeats", "1"]
    command = [sys.executable, ROOT / "benchmarks/run.py", tmp_path / "corpus.csv", *flags]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"\| packprep \|.* 1\.00 \|\n\| bare loop \| [\d.]+ \|", out)
    assert out.endswith("| yes |\n")


def test_a_peer_that_fails_does_not_stop_the_run(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from measure import median_runs

    works, fails = (
        (lambda _, code=code: ["sh", "-c", code], 2) for code in (":", "echo no; false")
    )
    assert [run.failure for run in median_runs([works, fails, works])] == ["", "no", ""]
    with pytest.raises(subprocess.SubprocessError, match="no"):
        median_runs([fails, works])
