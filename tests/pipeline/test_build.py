"""A build gives the same bytes however it is run, and knows when its output is up to date."""

import subprocess
import sys

import numpy as np
import pytest

from packprep import PackprepError
from packprep.pipeline.stages.encode import EncodeChunk
from packprep.pipeline.stages.write import WriteShard
from tests.building import (
    EOS,
    TINY,
    build,
    build_in_pieces,
    chatml,
    expected_documents,
    random_chats,
    random_texts,
    read_rows,
    read_segments,
    stored_bytes,
    tiny,
    write_jsonl,
)


def test_bytes_depend_on_neither_workers_nor_engine(tmp_path):
    path = write_jsonl(tmp_path / "data.jsonl", random_texts(200))
    manifest = build_in_pieces(path, tmp_path / "one")
    build_in_pieces(path, tmp_path / "three", workers=3, engine="hf")
    assert len(manifest.shards) > 3
    assert stored_bytes(tmp_path / "one") == stored_bytes(tmp_path / "three")


def test_a_script_without_a_main_guard_builds_in_parallel_without_torch(tmp_path):
    write_jsonl(tmp_path / "data.jsonl", ["the river " * 1000] * 450)
    (tmp_path / "script.py").write_text(
        "import sys, packprep\n"
        "assert 'numpy' not in sys.modules\n"
        f"s = packprep.build('data.jsonl', 'out', tokenizer='{TINY}', seq_len=512, workers=2)\n"
        "print(s['documents']['packed'], {'torch', 'transformers'} & set(sys.modules))\n"
    )
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert printed == "450 set()\n"


def test_row_counts_match_the_rows(tmp_path):
    out, _ = build(tmp_path, random_texts(50))
    lengths = [np.diff(row["cu_seqlens"]) for row in read_rows(out)]
    assert np.load(out / "rows.npy").tolist() == [
        (n.sum(), (n - 1).sum(), len(n), (n**2).sum()) for n in lengths
    ]


@pytest.mark.parametrize("overflow", ["keep-start", "keep-end", "drop"])
def test_long_text_under_other_overflow_policies(tmp_path, overflow, caplog):
    texts = ["the row", "the river " * 20]
    short, long = expected_documents(texts).values()
    out, stats = build(tmp_path, texts, seq_len=8, overflow=overflow)
    kept = {"keep-start": [(0, long[:8], None)], "keep-end": [(len(long) - 8, long[-8:], None)]}
    assert read_segments(out).get(0) == [(0, short, None)]
    assert read_segments(out).get(1) == kept.get(overflow)
    lost = (0, len(long)) if overflow == "drop" else (len(long) - 8, 0)
    assert (stats["tokens"]["truncated"], stats["tokens"]["dropped"]) == lost
    assert f"--seq-len {len(long)} would keep every document" in caplog.text


def test_parsed_eos_is_no_boundary_and_is_not_doubled(tmp_path):
    out, _ = build(tmp_path, ["a<|endoftext|>b<|endoftext|>"], special_tokens="parse")
    a, b = tiny().token_to_id("a"), tiny().token_to_id("b")
    assert read_rows(out)[0]["input_ids"] == [a, EOS, b, EOS]
    assert read_rows(out)[0]["cu_seqlens"] == [0, 4]


def test_repeating_a_finished_build_does_nothing(tmp_path, monkeypatch, caplog):
    texts = random_texts(30)
    out, stats = build(tmp_path, texts)
    stamps = {path: path.stat().st_mtime_ns for path in out.iterdir()}
    for task_type in (EncodeChunk, WriteShard):
        monkeypatch.setattr(task_type, "run", lambda *_: pytest.fail("a task ran again"))
    with caplog.at_level("INFO"):
        assert build(tmp_path, texts)[1] == stats
    assert "already up to date" in caplog.text
    assert stamps == {path: path.stat().st_mtime_ns for path in out.iterdir()}


@pytest.mark.parametrize("what", ["inputs", "options", "tokenizer", "template"])
def test_a_changed_request_is_never_answered_with_the_old_dataset(tmp_path, what):
    tokenizer, template = tmp_path / "t.json", chatml(tmp_path)
    tokenizer.write_text(TINY.read_text())
    chats, options = random_chats(9), dict(tokenizer=tokenizer, chat_template=template, seq_len=512)
    out, _ = build(tmp_path, chats, **options)
    before = stored_bytes(out)
    if what == "inputs":
        chats.reverse()
    if what == "options":
        options["seed"] = 1
    for name, file in (("tokenizer", tokenizer), ("template", template)):
        if what == name:
            file.write_text(file.read_text().replace("im_start", "im_begin"))
    with pytest.raises(PackprepError, match=f"differs in its {what}"):
        build(tmp_path, chats, **options)
    assert stored_bytes(out) == before
    build(tmp_path, chats, overwrite=True, **options)
    assert stored_bytes(out) != before


@pytest.mark.parametrize(
    "old, new, changes",
    [
        (
            {"seq_len": 512},
            {"seq_len": 1024, "seed": 3},
            "--seq-len was 512 and is now 1024; --seed was 0 and is now 3",
        ),
        ({"seq_len": 512}, {"seq_len": None}, "--seq-len was 512 and is now not given"),
        ({"drop_duplicates": True}, {}, "--drop-duplicates was on and is now off"),
        ({}, {"ignore_column": ["a", "b"]}, "--ignore-column was not given and is now a, b"),
        (
            {"template_var": {"think": 0}},
            {"template_var": {"think": "0"}},
            '--template-var was think=0 and is now think="0"',
        ),
    ],
)
def test_the_options_that_differ_are_named_with_both_values(tmp_path, old, new, changes):
    options = {"chat_template": chatml(tmp_path), "seq_len": None}
    build(tmp_path, random_chats(2), **options | old)
    with pytest.raises(PackprepError) as error:
        build(tmp_path, random_chats(2), **options | new)
    assert f"differs in its options ({changes}). Pass --overwrite" in str(error.value)


def test_a_template_variable_of_zero_is_not_taken_for_false(tmp_path):
    options = {"chat_template": chatml(tmp_path), "seq_len": 512}
    build(tmp_path, random_chats(2), template_var={"think": 0}, **options)
    with pytest.raises(PackprepError, match="differs in its options"):
        build(tmp_path, random_chats(2), template_var={"think": False}, **options)
