"""What earlier releases stored stays readable, and resumes to the same batches.

A failure here means that a change would break users' datasets or checkpoints. Mend the change,
not the fixtures or the expectations.
"""

import json
import shutil
from itertools import pairwise

import pytest

import packprep
from packprep.formats.documents import read_documents
from tests.cli.calling import call
from tests.support import ROOT

V1 = ROOT / "tests/fixtures/v1"
V2 = ROOT / "tests/fixtures/v2"
V3 = ROOT / "tests/fixtures/v3"
VOCABULARY = json.loads((V1 / "inputs/tokenizer.json").read_text())["model"]["vocab"]
WORDS = {number: word for word, number in VOCABULARY.items()}

# Each row's segments: the doc id, then the words with the targets in capitals.
ROWS = {
    "text": [
        ["4: cover THE BEANS TONIGHT <END>", "6: rain LATER <END>"],
        ["2: mix FLOUR AND WATER AND SALT AND LEAVE"],
        ["1: frost TONIGHT <END>"],
        ["0: the TIDE TURNS TWICE A DAY <END>"],
        ["2: the DOUGH A NIGHT AND BAKE THE BREAD"],
        ["7: salt THE WATER <END>", "2: a DAY LATER <END>"],
    ],
    "chats": [
        ["0: <user> rain tonight <end> <assistant> NO FROST <END>"],
        [
            "1: <user> bread <end> <assistant> BAKE LATER <END> "
            "<user> salt <end> <assistant> YES <END>"
        ],
        [
            "2: <user> the tide <end> <assistant> TURNS TWICE A DAY <END>",
            "3: <user> beans <end> <assistant> YES <END>",
        ],
    ],
    "pairs": [
        [
            "0: <user> frost tonight <end> <assistant> COVER THE BEANS <END>",
            "0: <user> frost tonight <end> <assistant> NO <END>",
        ],
        [
            "2: <user> salt <end> <assistant> YES <END>",
            "2: <user> salt <end> <assistant> NO <END>",
        ],
    ],
    "labelled": [
        [
            "0: <user> frost tonight <end> <assistant> COVER THE BEANS <END>",
            "1: <user> bread <end> <assistant> NO FLOUR <END>",
        ],
        ["2: <user> rain <end> <assistant> LATER <END>"],
    ],
}
# id, length, packed_length, fate, reason
DOCUMENTS = {
    "text": [
        ("tide", 7, 7, "packed", None),
        ("frost", 3, 3, "packed", None),
        ("bread", 20, 20, "split", None),
        ("blank", 0, 0, "dropped", "empty"),
        ("beans", 5, 5, "packed", None),
        (None, 0, 0, "dropped", "bad record"),
        ("rain", 3, 3, "packed", None),
        ("salt", 4, 4, "packed", None),
    ],
    "chats": [
        (None, 8, 8, "packed", None),
        (None, 13, 13, "packed", None),
        (None, 22, 10, "truncated", None),
        (None, 6, 6, "packed", None),
    ],
    "pairs": [
        (None, 16, 16, "packed", None),
        (None, 12, 0, "dropped", "identical sides"),
        (None, 12, 12, "packed", None),
    ],
    "labelled": [(None, length, length, "packed", None) for length in (9, 7, 6)],
}
# How each segment starts, in the rest of the epoch and then the first batch of the next.
RESUMED = {
    "plain": [
        ["7: salt the", "2: a day"],
        ["2: the dough"],
        ["2: mix flour"],
        ["1: frost tonight"],
        ["1: frost tonight"],
    ],
    "windowed": [
        ["2: mix flour"],
        ["4: cover the", "6: rain later"],
        ["7: salt the", "2: a day"],
        ["2: the dough"],
        ["1: frost tonight"],
    ],
    "mix": [
        ["1: frost tonight", "2: <user> the", "3: <user> beans"],
        ["2: the dough", "0: <user> rain"],
        ["4: cover the", "6: rain later", "2: mix flour"],
        ["2: <user> the", "3: <user> beans", "7: salt the", "2: a day"],
    ],
    "mid-step": [["4: cover the", "6: rain later"], ["1: frost tonight"], [], ["0: the tide"]],
}
each_dataset = pytest.mark.parametrize("name", ROWS)


def opened(name, **options):
    return packprep.PackedArrowDataset(V1 / name, **options)


def segments(batch):
    ids, labels = batch.input_ids.tolist(), batch.labels.tolist()
    words = [
        WORDS[i] if to == -100 else WORDS[to].upper() for i, to in zip(ids, labels, strict=True)
    ]
    spans = zip(batch.doc_ids.tolist(), pairwise(batch.cu_seqlens.tolist()), strict=True)
    return [f"{doc}: {' '.join(words[a:b])}" for doc, (a, b) in spans if doc >= 0]


def printed(capsys, *arguments):
    result = call(capsys, *arguments)
    assert result.status == 0
    return result.stdout


@each_dataset
def test_rows_read_as_they_were_written(name):
    assert [segments(row) for row in opened(name)] == ROWS[name]


def test_alignment_pairs_and_labels_are_understood():
    pairs, labelled = opened("pairs"), opened("labelled")
    assert (pairs.seq_len, pairs.vocab_size, pairs.pairs, labelled.pairs) == (24, 28, True, False)
    assert pairs[0].cu_seqlens.tolist() == [0, 9, 12, 19, 20]
    assert [row.desirable.tolist() for row in labelled] == [[True, False], [True]]


@each_dataset
def test_the_row_counts_give_each_step_its_targets(name):
    dataset = opened(name)
    found = [batch.step_targets for batch in packprep.PackedLoader(dataset, 1, shuffle=False)]
    assert found == [sum(map(str.isupper, " ".join(row).split())) for row in ROWS[name]]


@each_dataset
def test_the_documents_table_reads(name):
    rows = list(read_documents(V1 / name, range(100)).values())
    columns = ("id", "length", "packed_length", "fate", "reason")
    assert [tuple(row[column] for column in columns) for row in rows] == DOCUMENTS[name]
    places = [(row["doc_id"], row["source"], row["line"]) for row in rows]
    assert places == [(n, f"inputs/{name}.jsonl", n + 1) for n in range(len(rows))]


@each_dataset
def test_verify_and_stats_run(name, capsys, tmp_path):
    assert printed(capsys, "verify", V1 / name).startswith("OK")
    stats = json.loads(printed(capsys, "stats", V1 / name, "--json"))
    _, lengths, packed, fates, _ = zip(*DOCUMENTS[name], strict=True)
    assert (stats["rows"], stats["documents"]["read"]) == (len(ROWS[name]), len(fates))
    assert (stats["tokens"]["input"], stats["tokens"]["packed"]) == (sum(lengths), sum(packed))
    assert str(sum(packed)) in printed(capsys, "stats", V1 / name)
    printed(capsys, "stats", V1 / name, "--html", tmp_path / "page.html")
    assert f"{name}.jsonl" in (tmp_path / "page.html").read_text()


def test_show_decodes_and_traces(capsys):
    shown = printed(capsys, "show", V1 / "text", "--doc", 2)
    assert "inputs/text.jsonl:3" in shown
    assert shown.index("flour and water") < shown.index("dough a night") < shown.index("day later")
    shown = printed(capsys, "show", V1 / "pairs", "--row", 0)
    assert shown.index("chosen") < shown.index("⟦ cover the beans") < shown.index("rejected")


def test_a_new_build_repacks_an_old_one_and_mixes_with_it(tmp_path):
    old = opened("chats")
    packprep.build(V1 / "chats", tmp_path / "again", seq_len=40, workers=1)
    (row,) = packprep.PackedArrowDataset(tmp_path / "again")
    assert sorted(segments(row)) == [segment for row in ROWS["chats"] for segment in row]
    options = {"tokenizer": V1 / "inputs/tokenizer.json", "eos_token": "<end>", "workers": 1}
    packprep.build([{"text": "no rain"}], tmp_path / "new", seq_len=8, **options)
    assert len(packprep.mix([old, packprep.PackedArrowDataset(tmp_path / "new")], [3, 1])) == 4


def loader_for(state):
    """None is given the saved seed: it comes with the state."""
    text = opened("text", shuffle_window=2 if state == "windowed" else None)
    if state == "mix":
        return packprep.PackedLoader(packprep.mix([text, opened("chats")], [0.6, 0.4]), 2)
    if state == "mid-step":
        options = {"rank": 1, "world_size": 2, "accumulation_steps": 2, "balance": True}
        return packprep.PackedLoader(text, 1, **options)
    return packprep.PackedLoader(text, 1)


def saved(state):
    return json.loads((V1 / "states" / f"{state}.json").read_text())


@pytest.mark.parametrize("state", RESUMED)
def test_a_saved_state_resumes_to_the_same_batches(state):
    loader = loader_for(state)
    loader.load_state_dict(saved(state))
    batches = [*loader, next(iter(loader))]
    starts = [[" ".join(s.lower().split()[:3]) for s in segments(batch)] for batch in batches]
    assert starts == RESUMED[state]


def test_later_versions_are_refused_and_later_entries_passed_over(tmp_path):
    loader = loader_for("plain")
    loader.load_state_dict(saved("plain") | {"later": 1})
    rewritten = {"version": 1, "dataset": saved("plain")["dataset"]}
    assert loader.state_dict() | rewritten == saved("plain")
    with pytest.raises(packprep.PackprepError, match=r"version 4.*Upgrade packprep"):
        loader.load_state_dict({"version": 4})

    path = shutil.copytree(V1 / "text", tmp_path / "text") / "manifest.json"
    manifest = json.loads(path.read_text())
    for entry in (manifest, manifest["shards"][0], manifest["files"][0], manifest["tokenizer"]):
        entry["later"] = 1
    path.write_text(json.dumps(manifest))
    assert [segments(row) for row in packprep.PackedArrowDataset(path.parent)] == ROWS["text"]
    path.write_text(json.dumps({"format_version": 3}))
    with pytest.raises(packprep.PackprepError, match=r"version 3.*Upgrade packprep"):
        packprep.PackedArrowDataset(path.parent)


@pytest.mark.parametrize(
    ("name", "path", "options"),
    [
        ("between-steps", V1 / "text", {"samples_per_step": 4, "max_tokens": 10}),
        ("within-step", V1 / "text", {"samples_per_step": 4, "max_tokens": 10}),
        ("within-shared-step", V2 / "prefixes", {"samples_per_step": 4, "max_tokens": 16}),
        ("recipe", V3 / "recipe", {"max_tokens": 24}),
    ],
)
def test_a_state_of_samples_or_of_a_recipe_resumes_to_the_same_batches(name, path, options):
    run = json.loads((V3 / "runs" / f"{name}.json").read_text())
    loader = packprep.PackedLoader(packprep.load(path, shared_prefixes=True), **options)
    loader.load_state_dict(run["state"])
    assert loader.step_ended != name.startswith("within")
    found = [
        {
            "doc_ids": batch.doc_ids.tolist(),
            "input_ids": batch.input_ids.tolist(),
            "step_targets": batch.step_targets,
            "step_ended": loader.step_ended,
        }
        for _ in range(2)
        for batch in loader
    ]
    assert found == run["after"]


def test_a_recipes_folder_opens_whole(capsys):
    assert "OK" in printed(capsys, "verify", V3 / "recipe")
    assert "Phase 2, from 20 tokens (row 3)" in printed(capsys, "stats", V3 / "recipe")
    mixed, held_out = packprep.load(V3 / "recipe"), packprep.load(V3 / "recipe", validation=True)
    assert mixed.names == ["text", "chats"]
    assert [sum(len(row.input_ids) for row in source) for source in mixed.datasets] == [39, 49]
    assert [segments(row) for row in held_out] == [["0: frost TONIGHT <END>"]]


def test_a_scored_dataset_opens_whole(capsys):
    assert printed(capsys, "verify", V3 / "scored").startswith("OK")
    assert "ref_logprobs, by tiny-llama in float32" in printed(capsys, "stats", V3 / "scored")
    scored, plain = (packprep.collate(list(packprep.load(V3 / n))) for n in ("scored", "chats"))
    assert segments(scored) == segments(plain)
    assert scored.columns["score"].equal(plain.columns["score"])
    logprobs = scored.columns["ref_logprobs"]
    assert (logprobs < 0).equal(scored.labels != -100)
    assert logprobs[4:7].tolist() == pytest.approx([-2.6874, -1.7166, -2.8198], abs=1e-4)
