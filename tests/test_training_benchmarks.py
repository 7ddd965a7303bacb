"""The benchmarks run and count correctly. No timing is judged."""

import json
import re
from importlib.util import find_spec

import pytest
import torch

import packprep
from tests.parallel.processes import in_new_process
from tests.support import thorough
from tests.training import random_rows, run_script, stored, tiny_model
from tests.trl.comparing import packed, records


def test_the_training_benchmark_counts_real_tokens_and_padding(tmp_path, capsys):
    stored(tmp_path, [[[1] * 9, *[[2] * 3] * 3], [[3] * 3] * 4], 20, align=2)
    tiny_model().config.save_pretrained(tmp_path / "model")
    run_script("benchmarks/training.py", tmp_path, "--model", tmp_path / "model", "--layers", 1)
    out = capsys.readouterr().out
    assert "30 tokens; padding makes that 2.40 x" in out
    assert re.findall(r"same (\w+), (\d) a step: (.+?) +1 steps", out) == [
        ("tokens", "2", "packprep"),
        ("tokens", "2", "TRL, sdpa"),
        ("tokens", "2", "TRL, prepared"),
        ("slots", "4", "packprep"),
    ]


def test_the_dpo_benchmark_gives_each_trainer_the_same_tokens(tmp_path, capsys):
    packed(tmp_path, records("DPO"))
    packed(tmp_path / "shared", records("DPO"), share_prefixes=True)
    tiny_model().config.save_pretrained(tmp_path / "tokenizer")
    arguments = (tmp_path / "out", tmp_path / "shared/out", "--model", tmp_path / "tokenizer")
    tokens = sum(len(row.input_ids) for row in packprep.PackedArrowDataset(tmp_path / "out"))
    for name in ("padded", "packed", "shared"):
        run_script("benchmarks/dpo.py", *arguments, "--layers", 1, "--only", name)
        assert json.loads(capsys.readouterr().out.splitlines()[-1])["tokens"] == tokens


@thorough
def test_the_loader_benchmark_compares_with_trl(tmp_path, capfd):
    stored(tmp_path, random_rows(8, masked=True), 32)
    in_new_process(run_script, "benchmarks/loader.py", tmp_path, "--seconds", 0, "--rounds", 1)
    out = capfd.readouterr().out
    assert re.search(r"TRL.* \| [\d.]+ \| 1\.0 \|", out)
    assert re.search(r"`PackedLoader` \| [\d.]+ \| [\d.]+ \|", out)
    assert bool(re.search(r"LitData.*not installed", out)) == (find_spec("litdata") is None)


def test_the_recurrent_benchmark_counts_the_padding_of_its_groups(tmp_path, capsys):
    stored(tmp_path, [[[1] * length for length in (9, 8, 6, 5, 4, 2, 1)]], 35)
    run_script("benchmarks/recurrent.py", tmp_path, "--family", "lfm2")
    out = capsys.readouterr().out
    assert "35 tokens; padded, 1.80 x; grouped, 1.03 x" in out and "| lfm2 |" in out


def test_the_kernel_benchmark_passes_a_right_kernel_and_fails_a_wrong_one(capsys, monkeypatch):
    arguments = ("benchmarks/attention.py", "--tokens", 300, "--case", "sinks, window")
    run_script(*arguments)
    assert re.search(r"\| sinks, window \| sdpa \| \d.\de-0\d \|", capsys.readouterr().out)

    def forgets_the_window(q, window=None, **others):
        return right(q, window=window if q.dtype == torch.float32 else None, **others)

    right = packprep.varlen_attention
    monkeypatch.setattr(packprep, "varlen_attention", forgets_the_window)
    with pytest.raises(SystemExit, match="failed"):
        run_script(*arguments)
