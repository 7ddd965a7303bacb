import re
import subprocess
import sys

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
