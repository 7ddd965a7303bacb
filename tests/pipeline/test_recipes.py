"""A recipe, from its file to its mix: against ordinary builds, and `mix` called by hand."""

import json
import runpy
import subprocess
from collections import Counter
from contextlib import chdir
from functools import partial

import pytest

import packprep
from packprep import PackedLoader, PackprepError
from packprep.errors import UsageError
from packprep.pipeline.recipes.file import read_recipe
from packprep.pipeline.runtime import executors
from tests.building import (
    TINY,
    chatml,
    random_chats,
    random_texts,
    read_documents,
    read_table,
    stored_bytes,
    write_jsonl,
)
from tests.cli.calling import call
from tests.loader.runs import sources_and_docs
from tests.support import ROOT

RECIPE = f"""
tokenizer: {TINY}
seq_len: 64
sources:
  web: {{inputs: [web.jsonl], keep_column: [score], validation: 5}}
  code: {{inputs: code.jsonl, field: {{text: content}}, seq_len: 128}}
mix:
  by: tokens
  phases:
    0: {{web: 1}}
    1e3: {{web: 1, code: 3}}
  max_repeats: 9
"""


@pytest.fixture
def folder(tmp_path):
    texts = enumerate(random_texts(60, mean=8))
    write_jsonl(
        tmp_path / "web.jsonl", [{"id": f"w{n}", "text": t, "score": n + 0.5} for n, t in texts]
    )
    texts = enumerate(random_texts(40, seed=1, mean=8))
    write_jsonl(tmp_path / "code.jsonl", [{"id": f"c{n}", "content": t} for n, t in texts])
    return tmp_path


@pytest.fixture
def build(folder, capsys):
    def build(text=RECIPE, *flags):
        (folder / "r.yaml").write_text(text)
        return call(capsys, "build", "--recipe", folder / "r.yaml", "-o", folder / "out", *flags)

    return build


def test_sources_are_ordinary_datasets_and_load_gives_their_mix(folder, build):
    assert build().status == 0
    with chdir(folder):
        build_alone = partial(packprep.build, tokenizer=TINY)
        build_alone("web.jsonl", "web", seq_len=64, keep_column=["score"], validation=5)
        build_alone("code.jsonl", "code", seq_len=128, field={"text": "content"})
    for name in ("web", "code"):
        assert stored_bytes(folder / "out" / name) == stored_bytes(folder / name)

    mixed = packprep.load(folder / "out")
    parts = [packprep.load(folder / name) for name in mixed.names]
    by_hand = packprep.mix(parts, {0: [1, 0], 1000: [1, 3]}, by="tokens")
    assert mixed.names == ["web", "code"] and "web 25.0% / code 75.0%" in str(mixed)
    for ours, theirs in zip(PackedLoader(mixed), PackedLoader(by_hand), strict=True):
        assert ours.input_ids.equal(theirs.input_ids)
    loader = PackedLoader(mixed)
    named = {
        (d["source_name"], d["id"][0]) for step in range(12) for d in loader.documents_at(step)
    }
    assert named == {("web", "w"), ("code", "c")}


@pytest.mark.parametrize("steps", [dict(rows_per_batch=1), {}, dict(samples_per_step=3)])
def test_a_column_of_only_one_source_is_in_every_batch(folder, build, steps):
    build()
    ids = [record["id"] for record in read_table(folder / "out/web")]
    sources = set()
    for batch in PackedLoader(packprep.load(folder / "out"), **steps):
        columns = (batch.source_ids, batch.doc_ids, batch.columns["score"])
        for source, doc, score in zip(*(column.tolist() for column in columns), strict=True):
            assert score == (0 if source else int(ids[doc][1:]) + 0.5)
            sources.add(source)
    assert sources == {0, 1}


def test_only_what_changed_is_built_again_from_any_folder(folder, build):
    build()

    def stamps():
        return [
            (folder / f"out/{name}/manifest.json").stat().st_mtime_ns for name in ("web", "code")
        ]

    web, code = stamps()
    with chdir(folder / "out"):
        assert build(RECIPE.replace("code: 3", "code: 2")).stderr.count("already up to date") == 2
    assert stamps() == [web, code] and "code 66.7%" in str(packprep.load(folder / "out"))
    assert "differs in its options" in build(RECIPE.replace("128", "96")).stderr
    assert stamps()[0] == web and packprep.load(folder / "out").seq_len == 96

    packprep.build(
        folder / "web.jsonl", folder / "out/code", tokenizer=TINY, seq_len=64, overwrite=True
    )
    with pytest.raises(PackprepError, match="a later build has replaced it"):
        packprep.load(folder / "out")


@pytest.mark.parametrize(
    ("old", "new"),
    [('"code": 3', '"code": 8'), ('"1000"', '"1900"'), ('"tokens"', '"rows"'), ("checksum", "sum")],
)
def test_a_damaged_mix_is_refused_and_can_be_built_again(folder, build, old, new):
    build()
    file = folder / "out/recipe.json"
    whole = file.read_text()
    file.write_text(whole.replace(old, new))
    with pytest.raises(PackprepError, match=r"damaged.*checksum.*move it away.*--overwrite"):
        packprep.load(folder / "out")
    file.unlink()
    assert build(RECIPE, "--overwrite").status == 0 and file.read_text() == whole


def test_all_sources_share_one_pool(folder, build, monkeypatch):
    started, counts = [], iter([1, 2])
    worker = executors.new_worker
    monkeypatch.setattr(executors, "new_worker", lambda: started.append(1) or worker())
    monkeypatch.setattr("packprep.pipeline.stages.run._count_workers", lambda *_: next(counts, 0))
    assert build().status == 0 and len(started) == 1
    in_pool = stored_bytes(folder / "out")
    assert build(RECIPE, "--overwrite").status == 0 and stored_bytes(folder / "out") == in_pool


def test_plan_and_stats_give_what_the_loader_delivers(folder, build, capsys):
    build()
    stats = json.loads(
        call(capsys, "stats", folder / "out", "--json", "--html", folder / "p.html").stdout
    )
    plan = json.loads(call(capsys, "plan", "--recipe", folder / "r.yaml", "--json").stdout)
    mixed = packprep.load(folder / "out")
    sources = [mixed.names[batch.source_ids[0]] for batch in PackedLoader(mixed, 1)]
    switch = stats["mix"]["phases"][1]["first_row"]
    for figures in (stats["mix"], plan["mix"]):
        assert list(figures["repeats"].values()) == pytest.approx(mixed.repeats)
        for phase, delivered in zip(
            figures["phases"], (sources[:switch], sources[switch:]), strict=True
        ):
            assert Counter({n: s["rows"] for n, s in phase["sources"].items()}) == Counter(
                delivered
            )
        assert phase["sources"]["code"]["share"] == pytest.approx(0.75, abs=0.01)

    page = (folder / "p.html").read_text()
    assert "Phase 2, from 1,000 tokens" in page and 'id="code-ledger"' in page
    assert "Phase 2, from 1,000 tokens" in call(capsys, "stats", folder / "out").stdout
    assert "web: Validation OK" in call(capsys, "verify", folder / "out").stdout
    (folder / "out/code/shard-00000000.arrow").write_bytes(b"cut")
    assert call(capsys, "verify", folder / "out").status == 1


def test_too_many_repeats_and_unmixable_sources_leave_nothing_to_load(folder, build, capsys):
    refused = build(RECIPE.replace("1e3", "1e5"))
    assert refused.status and "would repeat web" in refused.stderr
    planned = call(capsys, "plan", "--recipe", folder / "r.yaml")
    assert planned.status == 0 and "A build would stop" in planned.stderr
    assert "aligned differently" in build(RECIPE.replace("128", "128, align: 4")).stderr
    with pytest.raises(PackprepError, match="has not finished"):
        packprep.load(folder / "out")


def test_a_folder_that_is_no_recipe_s_and_flags_that_change_bytes_are_refused(folder, build):
    write_jsonl(folder / "out/notes.jsonl", ["mine"])
    assert "no recipe has built" in build().stderr
    assert "--seed cannot stand beside --recipe" in build(RECIPE, "--seed", 1).stderr


def test_one_list_of_ids_serves_all_sources_and_both_sides(folder, build):
    (folder / "ids.txt").write_text("nobody\n")
    assert "no record has any" in build(RECIPE + "exclude: ids.txt").stderr
    (folder / "ids.txt").write_text("c3\nnobody\n")
    built = build(RECIPE + "exclude: ids.txt")
    assert built.status == 0 and built.stderr.count("--exclude") == 1
    assert "1 of 2 ids are in no record ('nobody')" in built.stderr
    assert read_table(folder / "out/code")[3]["reason"] == "excluded"

    def delivered(**options):
        loader = PackedLoader(packprep.load(folder / "out", **options), 1000)
        return {document["id"] for document in loader.documents_at(0)}

    held_out = delivered(validation=True)
    unwanted = {"c4", min(held_out)}
    assert len(held_out) == 5 and delivered() - delivered(exclude=unwanted) == {"c4"}
    assert delivered(validation=True, exclude=unwanted) == held_out - unwanted


def test_a_blend_without_weights_gives_every_sample_once(folder, build, capsys):
    write_jsonl(folder / "a.jsonl", random_chats(9))
    write_jsonl(folder / "b.jsonl", random_chats(20, seed=1))
    top = f"tokenizer: {TINY}\nchat_template: {chatml(folder).name}\n"
    text = top + "sources: {a: {inputs: a.jsonl}, b: {inputs: b.jsonl, share_prefixes: true}}\n"
    assert build(text).status == 0
    loader = PackedLoader(packprep.load(folder / "out", shared_prefixes=True), samples_per_step=4)
    samples = [
        (d["source_name"], d["doc_id"]) for step in range(8) for d in loader.documents_at(step)
    ]
    assert sorted(samples) == [("a", n) for n in range(9)] + [("b", n) for n in range(20)]

    build(text + "mix: {by: targets, weights: {a: 1, b: 1}}")
    planned = json.loads(call(capsys, "plan", "--recipe", folder / "r.yaml", "--json").stdout)
    for name, stats in json.loads(call(capsys, "stats", folder / "out", "--json").stdout)[
        "sources"
    ].items():
        (plan,) = planned["sources"][name]["plans"]
        assert (plan["seq_len"], plan["rows"]) == (stats["seq_len"], stats["rows"])
        assert plan["targets"] == stats["tokens"]["targets"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seq_len: 64", "seq-len: 64", "line 3: .* 'seq-len' .* nearest is 'seq_len'"),
        ("keep_column", "keep_columns", "line 5: .* nearest is 'keep_column'"),
        ("max_repeats", "max_repeat", "line 12: .* nearest is 'max_repeats'"),
        ("code: 3", "cod: 3", "line 11: There is no source 'cod' .* 'code'"),
        ("code: 3", "code: 3%", "line 11: The weight of code"),
        (", code: 3", "", "line 9: code has no weight"),
        ("0: {web: 1}", "5: {web: 1}", "line 9: .* one of them is 0"),
        ("by: tokens", "by: words", "line 8: by is 'words'"),
        ("by: tokens", "rows: many", "line 8: rows cannot be 'many'"),
        ("seq_len: 128", "seq_len: long", "line 6: .* whole number"),
        ("seq_len: 128", "strict: 'false'", "line 6: .* true or false"),
        ("seq_len: 128", "keep_order: true", "line 6: .* concat"),
        ("seq_len: 128", "workers: 2", "line 6: All sources share workers"),
        ("  code: {i", "  web: {i", "line 6: web is given twice"),
        ("0: {web: 1}", "1000: {web: 1}", "line 11: 1e3 is given twice"),
        ("  code: {i", "  2024: {i", "line 6: .* Put quotes"),
        ("seq_len: 128", "weight: 3", "line 6: weight belongs under mix"),
        ("  code: {i", "  ../code: {i", "line 6: .* cannot name a folder"),
        ("inputs: code.jsonl, ", "", "line 6: code has no inputs"),
        ("sources:", "\tsources:", "line 4: this is not YAML"),
        (": 64", ": !!python/name:os.getcwd", "line 3: this is not YAML"),
    ],
)
def test_a_mistake_gets_its_line(tmp_path, old, new, message):
    (tmp_path / "r.yaml").write_text(RECIPE.replace(old, new))
    with pytest.raises(UsageError, match=message):
        read_recipe(str(tmp_path / "r.yaml"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_values_are_read_as_people_write_them(tmp_path, encoding):
    text = """\ufeff
        max_tokens: 25e+8
        template_date: 2025-03-01
        sources:
          a: &a {inputs: a, config: 2024}
          b: {<<: *a, inputs: [b], max_tokens: null}
    """
    (tmp_path / "r.yaml").write_text(text, encoding, newline="\r\n")
    a, b = read_recipe(str(tmp_path / "r.yaml")).sources.values()
    assert b.inputs == ["b"] and b.keywords == {"template_date": "2025-03-01", "config": "2024"}
    assert a.keywords == b.keywords | {"max_tokens": 2_500_000_000}


def test_the_example_accounts_for_every_document(tmp_path, capsys, monkeypatch):
    def run_here(command, check):
        assert call(capsys, *command[3:]).status == 0

    monkeypatch.setattr(subprocess, "run", run_here)
    main = runpy.run_path(str(ROOT / "examples/pretrain.py"))["main"]
    records, fates, trained = main([str(tmp_path / "run"), "--documents", "120"])
    assert {name: counts.total() for name, counts in fates.items()} == records
    total = sum(fates.values(), Counter())
    assert total.keys() == {"trained once", "left over", "filtered", "held out", "excluded"}
    assert total["excluded"] == 3 and total["filtered"] == 30 and "books-1" not in trained
    assert fates["books"] == {"trained once": 14, "excluded": 1}


@pytest.mark.parametrize("steps", [9, 14])
def test_a_continued_recipe_counts_the_repeats_that_remain(folder, build, capsys, steps):
    mix = "mix: {by: tokens, max_repeats: 1.2, phases: {0: {web: 1}, 700: {code: 1}}}"
    build(RECIPE.partition("mix:")[0] + mix)
    loader = PackedLoader(packprep.load(folder / "out"), 1)
    loader.skip(steps)
    (folder / "state.json").write_text(json.dumps(loader.state_dict()))
    sources = "{web: {inputs: out/web, seq_len: 64}, code: {inputs: out/code, seq_len: 128}}"
    (folder / "rest.yaml").write_text(f"skip_seen: state.json\nsources: {sources}\n{mix}")
    built = call(capsys, "build", "--recipe", folder / "rest.yaml", "-o", folder / "rest")
    assert built.status == 0, built.stderr

    figures = json.loads(call(capsys, "stats", folder / "rest", "--json").stdout)["mix"]
    rest = packprep.load(folder / "rest")
    resumed = PackedLoader(rest, 1)
    resumed.load_state_dict(loader.state_dict(), allow_changes=True)
    rows = Counter(int(batch.source_ids[0]) for batch in resumed)
    delivered = [rows[number] / len(dataset) for number, dataset in enumerate(rest.datasets)]
    assert list(figures["repeats"].values()) == delivered and figures["rows"] == rows.total()


def test_a_rest_that_would_repeat_is_kept_whole_as_the_warning_says(folder, build, capsys):
    def build_rest(code_options):
        sources = f"{{web: {{inputs: out/web}}, code: {{inputs: out/code, {code_options}}}}}"
        mix = "{weights: {web: 1, code: 1}, max_repeats: 9}"
        recipe = f"seq_len: 64\nskip_seen: state.json\nsources: {sources}\nmix: {mix}"
        (folder / "rest.yaml").write_text(recipe)
        return call(capsys, "build", "--recipe", folder / "rest.yaml", "-o", folder / "rest")

    build(RECIPE.partition("mix:")[0].replace("128", "64") + "mix: {weights: {web: 1, code: 1}}")
    loader = PackedLoader(packprep.load(folder / "out", exclude=["c3"]), 1)
    loader.skip(4 * len(packprep.load(folder / "out/code")) // 3)
    (folder / "state.json").write_text(json.dumps(loader.state_dict()))
    assert "with skip_seen: null, and exclude there any ids" in build_rest("").stderr

    (folder / "ids.txt").write_text("c3")
    built = build_rest("skip_seen: null, exclude: ids.txt")
    assert built.status == 0 and "yet to see" not in built.stderr, built.stderr
    whole = read_documents(folder / "out/code")
    assert read_documents(folder / "rest/code") == {n: ids for n, ids in whole.items() if n != 3}
    resumed = PackedLoader(packprep.load(folder / "rest"), 1)
    with pytest.warns(UserWarning, match=r"start at their first row: \S*code\."):
        resumed.load_state_dict(loader.state_dict(), allow_changes=True)
    web = {doc for source, doc in sources_and_docs(resumed) if source == 0}
    assert web == read_documents(folder / "rest/web").keys()


def test_a_new_source_does_not_replace_a_dataset_of_its_name(folder, build):
    build()
    packprep.build(folder / "web.jsonl", folder / "out/mine", tokenizer=TINY, seq_len=32)
    before = stored_bytes(folder / "out/mine")
    assert "holds mine, which no recipe" in build(RECIPE.replace("code:", "mine:")).stderr
    assert stored_bytes(folder / "out/mine") == before
    assert "lies in the output" in build(RECIPE.replace("[web.jsonl]", "[out/web]")).stderr


def test_a_wrong_path_is_found_before_any_source_is_built(folder, build):
    assert "cod.jsonl: no such file" in build(RECIPE.replace("code.jsonl", "cod.jsonl")).stderr
    assert not (folder / "out").exists()


def test_an_output_within_an_input_folder_is_not_read(folder, build):
    (folder / "code.jsonl").unlink()
    sources = "sources: {a: {inputs: .}, b: {inputs: '**/*.json*'}}"
    assert build(RECIPE.partition("sources:")[0] + sources).status == 0
    assert [len(read_table(folder / "out" / name)) for name in "ab"] == [60, 60]


def test_no_zeros_stand_in_for_a_reference_model(folder, build):
    web = folder / "web.jsonl"
    web.write_text(web.read_text().replace('"score"', '"ref_logprobs"'))
    assert "Only some of these" in build(RECIPE.replace("[score]", "[ref_logprobs]")).stderr
