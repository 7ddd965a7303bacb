"""A build whose result would be wrong stops once, with every cause, and each choice then works."""

import json
import logging
import shutil

import pytest

import packprep
from packprep import PackprepError
from packprep.formats.manifest import WORK, read_manifest
from packprep.pipeline.stages.stop import BuildStopped
from tests.building import (
    TINY,
    build,
    build_in_pieces,
    chatml,
    faults_in,
    random_chats,
    random_pairs,
    read_table,
    stored_bytes,
    turns,
    write_jsonl,
)
from tests.cli.calling import call
from tests.pipeline.chat.reference import assistant, user
from tests.pipeline.chat.reference import call as tool_call
from tests.pipeline.documents.marking import trl_template
from tests.test_compatibility import V1

PROSE = "The mill opened in the spring."
CHAT = {"messages": turns("q", "a")}
CALLING = {"messages": [*turns("q", "a", "r"), assistant("", tool_calls=[tool_call("1")])]}
LONG = {"messages": turns("q", "the row " * 60)}


@pytest.fixture
def options(tmp_path):
    return {"chat_template": chatml(tmp_path), "engine": "hf"}


def troubled():
    """200 records, of which some have each of five faults."""
    records = [CHAT | {"id": n, "source": "web"} for n in range(200)]
    faults = {
        (150, 151, 199): CALLING,
        (7, 120): LONG,
        (90,): CHAT | {"persona": PROSE},
        (60, 180): {"messages": [{"role": "user"}, assistant("a")]},
        (30, 130): {"messages": [{"role": "pirate", "content": "q"}]},
    }
    for places, record in faults.items():
        for n in places:
            records[n] = record | {"id": n}
    return records


def stop_of(*arguments, **options):
    with pytest.raises(BuildStopped) as stop:
        build_in_pieces(*arguments, **options)
    return stop.value.args


def test_every_cause_is_counted_over_all_chunks_and_both_sides(tmp_path, options):
    source, out = write_jsonl(tmp_path / "a.jsonl", troubled()), tmp_path / "out"
    lines = stop_of(source, out, **options)
    assert [entry.name for entry in out.iterdir()] == [WORK]
    expected = [
        (31, "'pirate' is not known", 2),
        (61, "where the user's message should be", 2),
        (91, "'persona' holds text that was not read", 1),
        (151, "tool calls dropped by the template", 3),
        (8, "too long for rows of 64 tokens", 2),
    ]
    for line, (number, what, count) in zip(lines[:-1], expected, strict=True):
        assert line.startswith(f"{source}, line {number}: ")
        assert what in line and f"({count} of 200 records" in line
    assert stop_of(source, out, validation="50%", **options) == lines

    stats = build_in_pieces(source, out, on_bad_record="skip", overflow="drop", **options).stats
    assert stats.drop_reasons == {"bad record": 8, "too long": 2} and faults_in(out) == []
    assert stats.notes["skipped as bad records: tool calls dropped by the template"] == 3
    assert "tool calls dropped" in read_table(out)[150]["detail"]


def test_each_flag_settles_only_the_causes_that_it_is_for(tmp_path, options, caplog):
    source, out = write_jsonl(tmp_path / "a.jsonl", troubled()), tmp_path / "out"
    lenient = options | {"strict": False, "on_bad_record": "skip"}
    (line,) = stop_of(source, out, **lenient)
    assert "too long" in line
    stats = build_in_pieces(source, out, seq_len=None, **lenient).stats
    assert stats.drop_reasons == {"bad record": 2}
    assert "3 of 200 documents: tool calls dropped by the template" in caplog.text
    assert f"Pass --seq-len {stats.seq_len} to keep" in line


def test_a_record_that_is_excluded_or_a_copy_stops_nothing(tmp_path, options):
    records = [record | {"id": n} for n, record in enumerate([CHAT, CALLING, LONG, CHAT])]
    (tmp_path / "ids").write_text("1\n2\n")
    _, stats = build(tmp_path, records, exclude=tmp_path / "ids", drop_duplicates=True, **options)
    assert stats["documents"]["packed"] == 1


def test_skipping_is_not_offered_and_does_not_pass_where_nothing_would_be_left(tmp_path, options):
    source = write_jsonl(tmp_path / "a.jsonl", [CALLING] * 2)
    (line,) = stop_of(source, tmp_path / "out", **options)
    assert "--no-strict" in line and "--on-bad-record" not in line
    assert stop_of(source, tmp_path / "out", on_bad_record="skip", **options) == (line,)


def test_a_bad_line_of_text_does_not_hide_what_skipping_would_drop(tmp_path):
    records = ["a", {"text": 1}, {"text": "b", "abstract": PROSE}]
    bad, unread, _ = stop_of(write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "out")
    assert "line 2: field 'text'" in bad and "line 3: the field 'abstract'" in unread


def test_the_command_prints_a_line_for_each_cause_and_no_more(tmp_path, capsys):
    source = write_jsonl(tmp_path / "a\nb.jsonl", [{"text": "a", "x": PROSE, "y": PROSE}])
    result = call(capsys, "build", source, "-o", tmp_path / "o", "--tokenizer", TINY, "--seq-len=8")
    errors = [line for line in result.stderr.splitlines() if "jsonl" in line]
    assert result.status == 1 and [line[:7] for line in errors] == ["error: "] * 2


@pytest.mark.parametrize(
    ("choice", "reused"),
    [
        ({"strict": False, "overflow": "drop"}, "all"),
        ({"on_bad_record": "skip", "overflow": "drop"}, "some"),
    ],
)
def test_a_large_build_is_not_encoded_again_after_a_stop(
    tmp_path, options, monkeypatch, caplog, choice, reused
):
    monkeypatch.setattr("packprep.pipeline.build._WORTH_RESUMING", 0)
    monkeypatch.setattr("packprep.pipeline.stages.encode._WORTH_AN_EARLY_WARNING", 0)
    source = write_jsonl(tmp_path / "a.jsonl", [CALLING, *[CHAT] * 100, LONG])
    stop_of(source, tmp_path / "out", **options)
    assert "will stop once all input is counted: tool calls dropped" in caplog.text
    with caplog.at_level(logging.INFO):
        build_in_pieces(source, tmp_path / "out", **options, **choice)
    done, total = next(m for m in caplog.messages if m.startswith("Resuming")).split()[1:4:2]
    assert int(total) - int(done) == {"all": 0, "some": 1}[reused] and int(done) > 1
    build_in_pieces(source, tmp_path / "fresh", **options, **choice)
    assert stored_bytes(tmp_path / "out") == stored_bytes(tmp_path / "fresh")


def test_plan_gives_its_figures_and_says_why_a_build_would_stop(tmp_path, capsys):
    source = write_jsonl(tmp_path / "a.jsonl", troubled())
    flags = ["--tokenizer", TINY, "--chat-template", chatml(tmp_path), "--strategy", "bfd"]
    result = call(capsys, "plan", source, *flags, "--seq-len", "64,512", "--json")
    short, long = (plan["drop_reasons"] for plan in json.loads(result.stdout)["plans"])
    assert short == long | {"too long": 2}
    assert "line 151: tool calls dropped by the template (3 of 200" in result.stderr
    assert "too long for --seq-len 64. " in result.stderr


THINKING = [user("q"), assistant("a", reasoning_content="the row " * 9)] * 3


@pytest.mark.parametrize(
    ("records", "more"),
    [
        (random_chats(30), {}),
        (random_chats(30), {"validation": 15, "align": 8}),
        (random_pairs(30), {}),
        (random_pairs(30), {"share_prefixes": True}),
        ([THINKING] * 3, {"share_prefixes": True, "chat_template": trl_template("qwen3")}),
    ],
)
def test_without_a_length_rows_are_just_long_enough(tmp_path, options, records, more):
    options |= more
    out, stats = build(tmp_path, records, seq_len=None, **options)
    before = stored_bytes(out)
    assert "too long" not in stats["drop_reasons"] and faults_in(out) == []
    for seq_len in (None, stats["seq_len"]):  # The output is up to date for both.
        build(tmp_path, records, seq_len=seq_len, **options)
    build(tmp_path, records, seq_len=stats["seq_len"], overwrite=True, **options)
    assert all(before[n] == data for n, data in stored_bytes(out).items() if "manifest" not in n)
    if records[0] is not THINKING:  # Its turns could also lie in different rows.
        with pytest.raises(BuildStopped, match=f"Pass --seq-len {stats['seq_len']} "):
            build(tmp_path, records, seq_len=stats["seq_len"] - 1, overwrite=True, **options)


def test_text_needs_a_length_even_when_it_is_repacked(tmp_path):
    out, _ = build(tmp_path, ["a"])
    for source in (tmp_path / "data.jsonl", out, [{"input_ids": [5, 6]}]):
        with pytest.raises(PackprepError, match="such as --seq-len 4096"):
            packprep.build(source, tmp_path / "again", tokenizer=TINY)


def test_what_an_earlier_build_lost_does_not_stop_its_repacking(tmp_path, options):
    lenient = {"strict": False, "on_bad_record": "skip", "overflow": "drop"}
    out, before = build(tmp_path, troubled(), **lenient, **options)
    for _ in range(2):
        assert packprep.build(out, tmp_path / "again")["documents"] == before["documents"]


@pytest.mark.parametrize(
    ("records", "allowing", "flags"),
    [
        (
            [CHAT, CALLING, LONG],
            {"strict": False, "overflow": "drop"},
            "--no-strict --overflow drop",
        ),
        (["<|im_start|>a"], {"special_tokens": "text"}, "--special-tokens text"),
    ],
)
def test_an_old_dataset_with_a_loss_is_current_only_for_a_command_that_allows_it(
    tmp_path, options, records, allowing, flags
):
    options = options if CHAT in records else {}
    out, _ = build(tmp_path, records, **allowing, **options)
    manifest = json.loads((out / "manifest.json").read_text())
    del manifest["options"]["strict"]  # As 0.2 stored its defaults
    manifest["options"]["overflow"] = None
    (out / "manifest.json").write_text(json.dumps(manifest))
    before = stored_bytes(out)
    with pytest.raises(PackprepError, match=f"Pass {flags} to keep it"):
        build(tmp_path, records, **options)
    build(tmp_path, records, **allowing, **options)
    with pytest.raises(BuildStopped):
        build(tmp_path, records, overwrite=True, **options)
    assert {name: data for name, data in stored_bytes(out).items() if WORK not in name} == before


def test_an_old_dataset_without_one_is_current(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    old = read_manifest(V1 / "text")
    options = {"tokenizer": "inputs/tokenizer.json", "eos_token": "<end>", "on_bad_record": "skip"}
    for strict in (True, False):
        packprep.build("inputs/text.jsonl", "text", seq_len=old.seq_len, strict=strict, **options)
    assert stored_bytes(tmp_path / "v1/text") == stored_bytes(V1 / "text")
