"""The messages about options, output folders and plans name a flag. Each test does as one says."""

import json
import re
import shutil
import signal
from pathlib import Path

import pytest

import packprep
from packprep import PackedLoader
from packprep.formats.manifest import WORK
from tests.building import (
    TINY,
    chatml,
    expected_documents,
    random_texts,
    read_documents,
    read_table,
    stored_bytes,
    turns,
    write_jsonl,
)
from tests.cli.calling import call
from tests.pipeline.documents.test_infilling import save_tokenizer

TEXTS = [f"{n} {text}" for n, text in enumerate(random_texts(12, mean=4))]
LONG = "the row " * 40
TEXT = "text.jsonl --seq-len 64"
CHATS = "chats.jsonl --chat-template chatml.jinja"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command among some small inputs. The words that are always the same are added."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    write_jsonl(Path("text.jsonl"), [{"id": n, "text": text} for n, text in enumerate(TEXTS)])
    write_jsonl(Path("long.jsonl"), ["a", LONG])
    write_jsonl(Path("chats.jsonl"), [{"messages": turns("q", answer)} for answer in ("a", LONG)])
    write_jsonl(Path("ids.jsonl"), [{"input_ids": [5, 6], "labels": [-100, 6]}])
    Path("ids.txt").write_text("3\n")
    Path("r.yaml").write_text(
        f"tokenizer: {TINY}\nengine: hf\nseq_len: 64\nsources: {{a: {{inputs: text.jsonl}}}}\n"
    )
    chatml(tmp_path)

    def run(words):
        words = words.split()
        if words[0] == "build" and "-o" not in words:
            words += ["-o", "out"]
        if "--recipe" not in words:
            words[1:1] = ["--tokenizer", TINY, "--engine", "hf"]
        return call(capsys, *words)

    return run


def fates(folder="out"):
    return {row["fate"] for row in read_table(folder)}


@pytest.mark.parametrize(
    ("base", "mistake", "advice", "mended"),
    [
        ("", "", "Give at least one file", [TEXT, "--recipe r.yaml"]),
        ("text.jsonl", "", "such as --seq-len 4096", ["--seq-len 4096"]),
        (TEXT, "--align 0", "from 1 to 64", ["--align 1", "--align 64"]),
        (TEXT, "--strategy best", "Choose from: optimal, bfd", ["--strategy bfd"]),
        (TEXT, "--work-dir memory://w", "Give a folder on a disk", ["--work-dir w"]),
        (TEXT, "--encoding base64", "such as cp1252", ["--encoding cp1252"]),
        (TEXT, "--template-date 1.1.25", "YYYY-MM-DD", ["--template-date 2025-01-01"]),
        (TEXT, "--field text", "as ROLE=COLUMN", ["--field text=text"]),
        (TEXT, "--template-var a=1 --template-var a=2", "Give it once.", ["--template-var a=1"]),
        (TEXT, "--validation 100%", "or a count", ["--validation 2", "--validation 50%"]),
        (TEXT, "--keep-column input_ids", "Rename it", ["--keep-column id"]),
        (TEXT, "--keep-order", "Add that", ["--keep-order --strategy concat"]),
        (TEXT, "--keep-order", "replace it with --strategy sequential", ["--strategy sequential"]),
        (TEXT, "--exclude none.txt", "an id on each line", ["--exclude ids.txt"]),
        (TEXT, "--skip-seen none.json", "or leave it out", [""]),
        (TEXT, "--max-tokens 1", "Give a larger number", ["--max-tokens 40"]),
        (TEXT, "--where id>99", "Check --where", ["--where id>9"]),
        (
            "long.jsonl --seq-len 64",
            "--exclude ids.txt",
            "or pass --no-strict",
            ["--exclude ids.txt --no-strict", ""],
        ),
        (
            TEXT,
            "--overflow keep-turns",
            "Use --overflow split, keep-start, keep-end, drop or error",
            [f"--overflow {way}" for way in ("split", "keep-start", "keep-end", "drop", "error")],
        ),
        (
            "ids.jsonl",
            "--overflow keep-turns",
            "Use --overflow keep-start, keep-end, drop or error",
            [f"--overflow {way}" for way in ("keep-start", "keep-end", "drop", "error")],
        ),
        ("ids.jsonl", "--strategy concat", "Leave it out", [""]),
    ],
)
def test_a_wrong_option(run, base, mistake, advice, mended):
    refused = run(f"build {base} {mistake}")
    assert refused.status and advice in refused.stderr
    for number, flags in enumerate(mended):
        built = run(f"build {base} {flags} -o out{number}")
        assert built.status == 0, built.stderr
        assert len(packprep.load(f"out{number}"))


@pytest.mark.parametrize(
    ("mistake", "advice", "mended"),
    [
        ("--fim 2", "such as 0.5", "--fim 0.5"),
        ("--fim 1 --seq-len 16", "larger --seq-len", "--fim 1 --seq-len 32"),
        ("--fim 1 --max-doc-len 16", "larger --max-doc-len", "--fim 1 --max-doc-len 32"),
        (
            "--fim 1 --strategy concat",
            "concat would cut the examples of --fim. Leave it",
            "--fim 1",
        ),
    ],
)
def test_fim(run, tmp_path, mistake, advice, mended):
    command = f"build {TEXT} --tokenizer {save_tokenizer(tmp_path)}"
    assert advice in run(f"{command} {mistake}").stderr
    assert run(f"{command} {mended}").status == 0 and fates() <= {"packed", "split"}


def test_two_columns_for_one_role(run):
    write_jsonl(Path("qa.jsonl"), [{"q": "ask ", "a": "one", "b": "two"}])
    command = "build qa.jsonl --field prompt=q --field completion=a"
    assert "join columns with +" in run(f"{command} --field completion=b").stderr
    assert run(f"{command}+b").status == 0
    assert read_documents("out") == expected_documents(["ask one\n\ntwo"])


@pytest.mark.parametrize("align", [1, 7])
@pytest.mark.parametrize("base", [f"{CHATS} --overflow drop", "long.jsonl --overflow keep-end"])
@pytest.mark.parametrize("seq_len", [8, 48])
def test_the_length_that_would_keep_every_document(run, base, align, seq_len):
    command = f"build {base} --align {align} --overwrite"
    longer = re.search(r"(--seq-len \d+) would keep", run(f"{command} --seq-len {seq_len}").stderr)
    assert run(f"{command} {longer[1]}").status == 0 and fates() == {"packed"}


def test_documents_that_only_max_doc_len_has_cut(run):
    command = "build long.jsonl --seq-len 512 --overflow keep-end --overwrite"
    assert "whole without --max-doc-len" in run(f"{command} --max-doc-len 16").stderr
    assert run(command).status == 0 and fates() == {"packed"}


def test_typed_control_tokens(run):
    write_jsonl(Path("typed.jsonl"), ["a<|im_end|>", *TEXTS * 9])
    command = "build typed.jsonl --seq-len 64 --overwrite"
    assert "--special-tokens parse would make them control tokens" in run(command).stderr
    run(f"{command} --special-tokens parse")
    assert read_documents("out")[0][1] == 2


def test_prompts_too_short_to_share(run):
    for length, is_shared in (32, False), (33, True):
        records = [
            {"input_ids": [5] * length + [n] * 9, "labels": [-100] * length + [n] * 9}
            for n in (6, 7)
        ]
        write_jsonl(Path("ids.jsonl"), records)
        built = run("build ids.jsonl --seq-len 128 --share-prefixes --overwrite")
        assert ("Shared prefixes saved 32 tokens" in built.stdout) == is_shared
        assert ("their first 32 of those" in built.stderr) != is_shared


@pytest.mark.parametrize(
    ("name", "is_built", "advice", "moves_it"),
    [
        ("notes.txt", False, "or pass --overwrite to build beside", False),
        ("shard-00000000.arrow", True, "Pass --overwrite to build again", False),
        ("tokenizer.json", True, "Move it away and pass --overwrite", True),
    ],
)
def test_a_file_in_the_output(run, name, is_built, advice, moves_it):
    run(f"build {TEXT} -o clean")
    if is_built:
        shutil.copytree("clean", "out")
    write_jsonl(Path("out", name), ["mine"])
    assert advice in run(f"build {TEXT}").stderr
    if moves_it:
        Path("out", name).rename(name)
    assert run(f"build {TEXT} --overwrite").status == 0
    assert stored_bytes(Path("out")).items() >= stored_bytes(Path("clean")).items()


def test_a_working_folder_that_is_a_link(run):
    for name in "out", "disk":
        Path(name).mkdir()
    Path("out", WORK).symlink_to("../disk")
    flags = re.search("Remove the link, and pass (.*)", run(f"build {TEXT}").stderr)[1]
    Path("out", WORK).unlink()
    assert run(f"build {TEXT} {flags}").status == 0
    assert read_documents("out") == expected_documents(TEXTS)


def test_a_column_that_only_one_dataset_kept(run):
    write_jsonl(Path("more.jsonl"), [{"id": 12, "text": "a"}])
    run(f"build {TEXT} -o a --keep-column id")
    rebuild, join = "build more.jsonl --seq-len 64 -o b --overwrite", "build a b --seq-len 64"
    run(rebuild)
    assert "again from its records, with that --keep-column" in run(join).stderr
    run(f"{rebuild} --keep-column id")
    assert run(join).status == 0
    assert read_documents("out") == expected_documents([*TEXTS, "a"])
    assert all(row.columns["id"].equal(row.doc_ids) for row in packprep.load("out"))


def test_a_file_that_is_named_twice_is_weighed_in_a_mix(run):
    assert "weigh it in packprep.mix" in run(f"build long.jsonl text.jsonl {TEXT}").stderr
    run(f"build {TEXT} -o twice")
    run("build long.jsonl --seq-len 64 -o once")
    twice, once = packprep.load("twice"), packprep.load("once")
    mixed = packprep.mix([twice, once], [2 * len(twice), len(once)])
    shown = sorted(row.input_ids.tolist() for row in PackedLoader(mixed, 1))
    assert shown == sorted(row.input_ids.tolist() for row in [*twice, *twice, *once])


def test_validation_sets_of_two_sizes(run):
    run(f"build {TEXT} -o a --validation 2")
    run("build long.jsonl --seq-len 64 -o b --validation 1")
    command = "build a b --seq-len 64 --exclude ids.txt"
    assert "Give --validation" in run(command).stderr
    assert "Held out 3 documents" in run(f"{command} --validation 3").stdout


@pytest.mark.parametrize(
    ("base", "mistake", "advice", "mended"),
    [
        ("text.jsonl", "", "as 2048,4096,8192", "--seq-len 2048,4096,8192"),
        ("text.jsonl", "--seq-len 2k", "as 2048,4096,8192", "--seq-len 2048,4096,8192"),
        (TEXT, "--sample 0", "megabytes above 0", "--sample 1"),
        (TEXT, "--work-dir ids.txt", "--work-dir says where", "--work-dir w"),
        (f"{TEXT} --drop-duplicates", "--sample 0.0002", "Leave --sample out", ""),
        (f"{CHATS} --seq-len 64", "", "those of --overflow drop", "--overflow drop"),
        ("--recipe r.yaml", "--batch-size 2", "beside --recipe. Leave it out", ""),
    ],
)
def test_a_plan(run, base, mistake, advice, mended):
    assert advice in run(f"plan {base} {mistake}").stderr
    planned = run(f"plan {base} {mended}")
    assert planned.status == 0 and "warning" not in planned.stderr


@pytest.mark.parametrize(
    ("base", "megabytes", "advice"),
    [
        (TEXT, "0.00000001", "holds no record. Give a larger --sample"),
        (f"{TEXT} --max-tokens 20", "0.0001", "nothing of the sample. Give a larger --sample"),
    ],
)
def test_a_larger_sample(run, base, megabytes, advice):
    assert advice in run(f"plan {base} --sample {megabytes}").stderr
    planned = run(f"plan {base} --sample 1 --strategy optimal --json")
    run(f"build {base}")
    (plan,) = json.loads(planned.stdout)["plans"]
    assert plan["tokens"]["packed"] == sum(map(len, read_documents("out").values()))


def test_the_copies_that_a_plan_finds(run):
    write_jsonl(Path("text.jsonl"), [*TEXTS, *TEXTS[:2]])
    assert "2 documents. --drop-duplicates leaves them out" in run(f"plan {TEXT}").stdout
    run(f"build {TEXT} --drop-duplicates")
    assert read_documents("out") == expected_documents(TEXTS)


def test_a_recipe_s_flags_and_folder(run):
    command = "build --recipe r.yaml"
    assert "Set seq_len in r.yaml" in run(f"{command} --seq-len 32").stderr
    Path("r.yaml").write_text(Path("r.yaml").read_text().replace("seq_len: 64", "seq_len: 32"))
    write_jsonl(Path("out/notes.txt"), ["mine"])
    assert "pass --overwrite to build there" in run(command).stderr
    assert run(f"{command} --overwrite").status == 0 and Path("out/notes.txt").exists()

    run(f"build {TEXT} -o out/a --overwrite")
    with pytest.raises(packprep.PackprepError, match="Run `packprep build --recipe` to its end"):
        packprep.load("out")
    assert run(command).status == 0 and packprep.load("out").seq_len == 32


def test_an_input_beside_a_recipe(run):
    assert "Put it in r.yaml" in run("build long.jsonl --recipe r.yaml").stderr
    recipe = Path("r.yaml").read_text()
    Path("r.yaml").write_text(recipe.replace("text.jsonl", "[text.jsonl, long.jsonl]"))
    assert run("build --recipe r.yaml").status == 0
    assert read_documents("out/a") == expected_documents([*TEXTS, "a", LONG])


def test_a_damaged_record_of_a_recipe(run):
    command, record = "build --recipe r.yaml", Path("out/recipe.json")
    run(command)
    intact = stored_bytes(Path("out"))
    record.write_text("{")
    with pytest.raises(packprep.PackprepError, match="move it away and build the recipe again"):
        packprep.load("out")
    assert "again with --overwrite" in run(command).stderr
    record.rename("damaged.json")
    assert run(f"{command} --overwrite").status == 0
    assert stored_bytes(Path("out")) == intact and len(packprep.load("out"))


def test_a_state_to_skip(run):
    run(f"build {TEXT} -o old")
    run("build long.jsonl --seq-len 64 -o other")
    loader = PackedLoader(packprep.load("old"), 1)
    loader.skip(1)
    flags = "--seq-len 64 --skip-seen state.json"
    Path("state.json").write_text(str(loader.state_dict()))
    assert "json.dumps(loader.state_dict())" in run(f"build old {flags}").stderr
    Path("state.json").write_text(json.dumps(loader.state_dict()))
    assert "Give the very dataset" in run(f"build other {flags}").stderr
    assert run(f"build old {flags}").status == 0
    seen = {document["doc_id"] for document in loader.documents_at(0)}
    assert read_documents("out").keys() == set(range(len(TEXTS))) - seen
