"""--skip-seen, against the tokens that a real loader has delivered."""

import json
import random
import warnings
from collections import Counter

import pytest

import packprep
from packprep import PackedArrowDataset, PackedLoader, PackprepError
from tests.building import (
    build_in_pieces,
    chatml,
    faults_in,
    random_chats,
    random_texts,
    read_table,
    write_jsonl,
)
from tests.cli.calling import call
from tests.support import ROOT, sweep

FIXTURES = ROOT / "tests/fixtures"


def build_texts(folder, count=60, seed=0, **options):
    texts = [f"{n} {text}" for n, text in enumerate(random_texts(count, seed, mean=15))]
    texts[3], texts[-1] = "", texts[0]
    records = [{"id": f"d{n}", "text": text} for n, text in enumerate(texts)]
    build_in_pieces(
        write_jsonl(folder.with_suffix(".jsonl"), records), folder, **{"seq_len": 32} | options
    )
    return folder


def tokens_in(batches, source=0):
    """Counts each (doc id, place in the document, token) of one source."""
    found = Counter()
    for batch in batches:
        pieces = batch.input_ids.split(batch.cu_seqlens.diff().tolist())
        columns = (batch.source_ids, batch.doc_ids, batch.doc_offsets)
        for piece, number, doc, offset in zip(pieces, *(c.tolist() for c in columns), strict=True):
            if number == source:
                found.update((doc, offset + n, token) for n, token in enumerate(piece.tolist()))
    return found


def stored_tokens(folder):
    return tokens_in(PackedLoader(PackedArrowDataset(folder), 64))


def run_steps(loader, steps):
    batches, stop = [], loader.step + steps
    for batch in loader:
        batches.append(batch)
        if loader.step == stop:
            break
    return batches


def repack(old, new, state, **options):
    file = new.with_suffix(".json")
    file.write_text(json.dumps(state))
    options = {"seq_len": 128, "tokenizer": None} | options
    manifest = build_in_pieces(old, new, skip_seen=file, **options)
    assert faults_in(new) == []
    return manifest.stats


@pytest.mark.parametrize("case", sweep(range(48), 12))
def test_just_the_tokens_that_were_not_delivered_remain(tmp_path, case):
    rng = random.Random(case)
    old = build_texts(tmp_path / "old", strategy=rng.choice(["optimal", "concat"]))
    dataset = PackedArrowDataset(old, shuffle_window=rng.choice([None, 2]))
    other = PackedArrowDataset(build_texts(tmp_path / "other", 20, seed=1))
    options = rng.choice([dict(rows_per_batch=5), dict(rows_per_batch=3), dict(samples_per_step=4)])
    options |= dict(shuffle=rng.random() < 0.8)
    batches, state = [], None
    for _ in range(rng.randint(1, 3)):  # Each part of the run has another mix and seed.
        mixed = packprep.mix([dataset, other], [rng.randint(2, 3), 1], by="tokens")
        loader = PackedLoader(rng.choice([dataset, mixed]), seed=rng.randrange(3), **options)
        if state:
            loader.load_state_dict(state, allow_changes=True)
        batches += run_steps(loader, 4)
        state = loader.state_dict()

    strategy = rng.choice(["optimal", "concat"])
    stats = repack(old, tmp_path / "new", state, strategy=strategy, seq_len=rng.choice([16, 128]))
    seen, everything = tokens_in(batches), stored_tokens(old)
    assert seen and stored_tokens(tmp_path / "new") == everything - seen
    assert stats.tokens.dropped + stats.tokens.truncated == seen.total()
    whole = {doc for doc, _, _ in seen} - {doc for doc, _, _ in everything - seen}
    assert {
        row["doc_id"] for row in read_table(tmp_path / "new") if row["reason"] == "seen"
    } == whole
    # No later repacking joins the pieces around a gap.
    build_in_pieces(tmp_path / "new", tmp_path / "newer", seq_len=512, tokenizer=None)
    assert stored_tokens(tmp_path / "newer") == everything - seen


def test_the_turns_of_a_divided_chat_are_seen_one_by_one(tmp_path):
    path = write_jsonl(tmp_path / "chats.jsonl", random_chats(30))
    options = dict(chat_template=chatml(tmp_path), train_on="each", seq_len=256)
    build_in_pieces(path, tmp_path / "old", **options)
    loader = PackedLoader(PackedArrowDataset(tmp_path / "old"), 2)
    seen = tokens_in(run_steps(loader, 3))
    stats = repack(tmp_path / "old", tmp_path / "new", loader.state_dict(), seq_len=512)
    assert stats.documents.truncated and not stats.has_cut_documents
    assert stored_tokens(tmp_path / "new") == stored_tokens(tmp_path / "old") - seen


@pytest.mark.parametrize("in_mix", [False, True])
@pytest.mark.parametrize("options", [dict(rows_per_batch=4), dict(samples_per_step=3)])
def test_a_run_goes_on_after_a_removal_from_both_sides(tmp_path, in_mix, options):
    old = build_texts(tmp_path / "old", validation=6)
    other = PackedArrowDataset(build_texts(tmp_path / "other", 10, seed=1))

    def open_loader(folder, **exclude):
        dataset = PackedArrowDataset(folder, **exclude)
        mixed = packprep.mix([dataset, other], [5, 1]) if in_mix else dataset
        return PackedLoader(mixed, **options)

    ids = [row["id"] for row in read_table(old)]
    held_out = [row["id"] for row in read_table(old / "validation")]
    loader = open_loader(old, exclude=[ids[10]])
    seen = tokens_in(run_steps(loader, 10))
    state = loader.state_dict()
    (tmp_path / "ids.txt").write_text(f"d0\n{held_out[0]}\n")
    repack(old, tmp_path / "new", state, exclude=tmp_path / "ids.txt", seq_len=32)

    # The last record is a copy of the first.
    gone = {"d0", "d59", ids[10], held_out[0]}
    assert {
        row["id"] for row in read_table(tmp_path / "new") if row["reason"] == "excluded"
    } == gone
    assert [row["id"] for row in read_table(tmp_path / "new/validation")] == held_out[1:]
    resumed = open_loader(tmp_path / "new")
    with warnings.catch_warnings(action="error"):
        resumed.load_state_dict(state, allow_changes=True)
    assert resumed.step == 10
    rest = {key: 1 for key in stored_tokens(old) - seen if ids[key[0]] not in gone}
    assert tokens_in(resumed) == rest

    # A later state has seen more than was left out.
    run_steps(loader, 1)
    with pytest.warns(match="will repeat") if in_mix else pytest.raises(PackprepError):
        open_loader(tmp_path / "new").load_state_dict(loader.state_dict(), allow_changes=True)


def test_the_copies_of_a_document_that_was_seen_whole_or_in_part_are_excluded_too(tmp_path):
    texts = ["a river", "a b c d e f g h " * 8]
    records = [{"id": n, "text": text} for n, text in enumerate([*texts, *texts, "the row"])]
    old = tmp_path / "old"
    build_in_pieces(
        write_jsonl(tmp_path / "a.jsonl", records), old, seq_len=16, strategy="sequential"
    )
    loader = PackedLoader(PackedArrowDataset(old), 2, shuffle=False)
    run_steps(loader, 1)
    (tmp_path / "ids.txt").write_text("0\n1\n")
    repack(old, tmp_path / "new", loader.state_dict(), exclude=tmp_path / "ids.txt")
    assert [row["reason"] for row in read_table(tmp_path / "new")] == [*["excluded"] * 4, None]


@pytest.mark.parametrize("window", [None, 1])
def test_a_state_of_the_first_release(tmp_path, window):
    state = json.loads(
        (FIXTURES / f"v1/states/{'windowed' if window else 'plain'}.json").read_text()
    )
    if window:
        window = int(state["dataset"].rpartition("window")[2])
    old, state = FIXTURES / "v1/text", state | {"epoch": 0}
    loader = PackedLoader(PackedArrowDataset(old, shuffle_window=window), 1)
    loader.load_state_dict(state)
    repack(old, tmp_path / "new", state)
    assert stored_tokens(tmp_path / "new") == tokens_in(loader) != stored_tokens(old)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mix", "first release"),
        ("mid-step", "between a step"),
    ],
)
def test_a_state_that_cannot_tell_what_remains_is_refused(tmp_path, name, message):
    state = json.loads((FIXTURES / f"v1/states/{name}.json").read_text())
    with pytest.raises(PackprepError, match=message):
        repack(FIXTURES / "v1/text", tmp_path / "new", state)


def test_commands_tell_of_what_was_seen_and_notice_another_state(tmp_path, capsys):
    old, file = build_texts(tmp_path / "old"), tmp_path / "state.json"
    loader = PackedLoader(PackedArrowDataset(old))
    run_steps(loader, 9)
    file.write_text(json.dumps(loader.state_dict()))
    flags = [old, "--seq-len", 64, "--skip-seen", file]
    built = call(capsys, "build", *flags, "-o", tmp_path / "new")
    assert " seen)." in built.stdout and "seen in part" in built.stderr
    assert "were not read" not in built.stderr
    assert "would keep" not in built.stderr and "original files" not in built.stderr
    plan = json.loads(call(capsys, "plan", *flags, "--json").stdout)["plans"][0]
    assert plan["rows"] == len(PackedArrowDataset(tmp_path / "new"))
    export = ("export", tmp_path / "new", "-o", tmp_path / "bin", "--to")
    assert "has left gaps" in call(capsys, *export, "megatron").stderr
    assert call(capsys, *export, "megatron-bridge").status == 0

    assert "up to date" in call(capsys, "build", *flags, "-o", tmp_path / "new").stderr
    run_steps(loader, 1)
    file.write_text(json.dumps(loader.state_dict()))
    assert "differs in its seen" in call(capsys, "build", *flags, "-o", tmp_path / "new").stderr
    file.write_bytes(b"PK\x03\x04\xff")
    assert "json.dumps" in call(capsys, "build", *flags, "-o", tmp_path / "other").stderr


@pytest.mark.parametrize("options", [dict(rows_per_batch=4), dict(samples_per_step=3)])
def test_a_dataset_past_its_first_pass_stays_whole_but_for_what_the_run_excluded(tmp_path, options):
    old = build_texts(tmp_path / "old", 10)
    loader = PackedLoader(PackedArrowDataset(old, exclude=["d1"]), **options)
    list(loader)
    run_steps(loader, 1)
    repack(old, tmp_path / "new", loader.state_dict())
    resumed = PackedLoader(PackedArrowDataset(tmp_path / "new"), **options)
    resumed.load_state_dict(loader.state_dict(), allow_changes=True)
    assert resumed.step == loader.step
    assert tokens_in(resumed) == {key: 1 for key in stored_tokens(old) if key[0] != 1}


def test_a_state_of_version_2_after_a_new_mix_and_seed(tmp_path):
    case = json.loads((FIXTURES / "v2/runs/changed.json").read_text())
    old = FIXTURES / "v1/text"
    datasets = [PackedArrowDataset(FIXTURES / "v1/chats"), PackedArrowDataset(old)]
    loader = PackedLoader(packprep.mix(datasets, {0: [1, 1], 100: [1, 3]}, by="tokens"), 1)
    loader.load_state_dict(case["state"])
    repack(old, tmp_path / "new", case["state"])
    rest = Counter()
    for batch in loader:  # The pass ends where a token comes again that has been seen.
        tokens = tokens_in([batch], source=1)
        if tokens.keys() - (stored_tokens(tmp_path / "new") - rest).keys():
            break
        rest += tokens
    assert rest == stored_tokens(tmp_path / "new") != stored_tokens(old)
