import json
import random

import pytest

import packprep
from packprep import PackprepError
from tests.building import (
    TINY,
    build,
    build_in_pieces,
    chatml,
    expected_documents,
    faults_in,
    random_texts,
    read_documents,
    read_rows,
    read_table,
    stored_bytes,
    turns,
    write_jsonl,
)
from tests.cli.calling import call
from tests.vision import tiny as vision

# Copies are looked for in several shares of the hashes.
PIECES = {"group_segments": 50, "block_chunks": 4}


def with_copies(count=300):
    texts = random.Random(0).choices(random_texts(count // 2), k=count)
    return [{"id": f"r{n}", "text": text} for n, text in enumerate(texts)]


def ids_in(out):
    return [row["id"] for row in read_table(out) if row["fate"] != "dropped"]


def test_the_first_of_exact_copies_is_kept(tmp_path, capsys):
    records = with_copies()
    source, out = write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "out"
    stats = build_in_pieces(source, out, drop_duplicates=True, sizes=PIECES).stats
    texts = [record["text"] for record in records]
    firsts = [text if texts.index(text) == n else "" for n, text in enumerate(texts)]
    assert read_documents(out) == expected_documents(firsts)
    assert stats.drop_reasons == {"duplicate": firsts.count("")}
    assert faults_in(out) == []
    flags = ["plan", source, "--tokenizer", TINY, "--seq-len", 64]
    assert f"Exact copies: {firsts.count('')} documents" in call(capsys, *flags).stdout
    forecast = json.loads(call(capsys, *flags, "--drop-duplicates", "--json").stdout)
    assert forecast["plans"][0]["tokens"]["packed"] == stats.tokens.packed


def test_the_same_tokens_with_another_mask_or_reward_are_no_copies(tmp_path):
    first = {"input_ids": [1, 2, 3], "labels": [-100, 2, 3], "reward": 1}
    records = [first, first | {"labels": [-100, -100, 3]}, first | {"reward": 0.5}, first]
    out, _ = build(tmp_path, records, drop_duplicates=True, keep_column="reward")
    assert [row["reason"] for row in read_table(out)] == [None, None, None, "duplicate"]


@pytest.mark.parametrize("validation", ["20%", 25])
def test_copies_never_fall_on_both_sides(tmp_path, validation, capsys):
    records = with_copies()
    source, out = write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "out"
    stats = build_in_pieces(source, out, validation=validation, sizes=PIECES).stats
    sides = [read_table(out), read_table(out / "validation")]
    assert sorted(row["line"] for side in sides for row in side) == list(range(1, 301))
    texts = [[records[row["line"] - 1]["text"] for row in side] for side in sides]
    assert not set(texts[0]) & set(texts[1])
    assert read_documents(out) == expected_documents(texts[0])
    assert read_documents(out / "validation") == expected_documents(texts[1])
    assert 25 <= stats.held_out == len(texts[1]) <= (30 if validation == 25 else 100)
    assert call(capsys, "verify", out).stdout.count("OK") == 2


def test_under_a_share_a_document_keeps_its_side_whatever_the_corpus_or_seed(tmp_path):
    records = with_copies(400)
    small, _ = build(tmp_path / "small", records[:150], validation="30%")
    large, _ = build(tmp_path / "large", records[::-1], validation=0.3, seq_len=128)
    other, _ = build(tmp_path / "other", records[:150], validation="30%", seed=1)
    held = [set(ids_in(out / "validation")) for out in (small, large, other)]
    assert held[0] == held[1] & {record["id"] for record in records[:150]}
    assert held[0] == held[2]


def test_answers_to_one_prompt_stay_together(tmp_path):
    prompts = [f"question {n}" for n in range(30)] * 4
    answers = random_texts(len(prompts), mean=4)
    chats = [{"messages": turns(p, f"{a}.")} for p, a in zip(prompts, answers, strict=True)]
    options = {"chat_template": chatml(tmp_path), "seq_len": 256, "validation": "40%"}
    out, _ = build(tmp_path, chats, **options)
    sides = [{prompts[row["line"] - 1] for row in read_table(o)} for o in (out, out / "validation")]
    assert all(sides) and not sides[0] & sides[1]


@pytest.mark.parametrize("kind", ["completions", "turns", "images"])
def test_documents_keep_their_sides_when_they_are_repacked(tmp_path, kind):
    options = {"tokenizer": vision.save_folder("llava", tmp_path / "model"), "engine": "hf"}
    options["strict"] = False  # LLaVA's template ends no answer.
    (tmp_path / "a.png").write_bytes(vision.picture(20, 20))
    records = [
        {"id": n, "prompt": f"question {n}:", "completion": "b"}
        if kind == "completions"
        else {"id": n, "messages": turns(f"question {n}", "b", "more", "c")}
        for n in range(30)
    ]
    if kind == "images":
        records = [record | {"image": "a.png"} for record in records]
    elif kind == "turns":
        options |= {"train_on": "each", "chat_template": chatml(tmp_path)}
    split = {"validation": "40%", "seq_len": 256}
    out, _ = build(tmp_path, records, **options, **split)
    packprep.build([out, out / "validation"], tmp_path / "again", **split)
    assert ids_in(tmp_path / "again/validation") == ids_in(out / "validation")


def test_a_record_and_its_stored_copy_fall_on_one_side(tmp_path):
    """The prompt's last space is a part of the answer's first token."""
    records = [{"id": n, "prompt": f"question {n} ", "completion": "the row"} for n in range(30)]
    out, _ = build(tmp_path, records, engine="hf")
    options = {"tokenizer": TINY, "engine": "hf", "seq_len": 64, "validation": "40%"}
    packprep.build([out, tmp_path / "data.jsonl"], tmp_path / "both", strict=False, **options)
    assert not set(ids_in(tmp_path / "both")) & set(ids_in(tmp_path / "both/validation"))


def test_a_count_is_exact_and_an_impossible_one_is_refused(tmp_path):
    texts = [f"text {n}" for n in range(40)]
    assert build(tmp_path / "a", texts, validation=7)[1]["documents"]["packed"] == 33
    with pytest.raises(PackprepError, match="takes all 40 documents"):
        build(tmp_path / "b", texts, validation=40)
    with pytest.raises(PackprepError, match="takes none of the 40"):
        build(tmp_path / "c", [*texts, ""], validation="0.001%")


def test_the_two_datasets_are_replaced_together(tmp_path):
    out, _ = build(tmp_path, with_copies(), validation="20%")
    before = stored_bytes(out)
    build(tmp_path, with_copies(), validation="20%")
    assert stored_bytes(out) == before
    repacked = packprep.build(out, tmp_path / "longer", seq_len=128)
    assert repacked["documents"]["read"] == len(read_table(out))
    assert build(tmp_path, with_copies(), overwrite=True)[1]["documents"]["packed"] == 300
    assert not (out / "validation").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_listed_ids_are_dropped_when_building_and_repacking(tmp_path, caplog, encoding):
    listed = tmp_path / "ids.txt"
    listed.write_bytes("r3\r\n\r\n r17 \r\nr3\r\nunknown".encode(encoding))
    records = [{"id": f"r{n}", "text": f"row {n}"} for n in range(40)]
    out, stats = build(tmp_path / "a", records, exclude=listed)
    assert ids_in(out) == [f"r{n}" for n in range(40) if n not in (3, 17)]
    assert (stats["drop_reasons"], stats["ids_not_found"]) == ({"excluded": 2}, 1)
    assert "1 of 3 ids are in no record ('unknown')" in caplog.text
    whole, _ = build(tmp_path / "b", records)
    packprep.build(whole, tmp_path / "repacked", seq_len=64, exclude=listed)
    assert read_rows(tmp_path / "repacked") == read_rows(out)


def test_another_list_is_another_dataset(tmp_path):
    (tmp_path / "ids.txt").write_text("r1")
    build(tmp_path, with_copies(40), exclude=tmp_path / "ids.txt")
    (tmp_path / "ids.txt").write_text("r2")
    with pytest.raises(PackprepError, match="differs in its excluded"):
        build(tmp_path, with_copies(40), exclude=tmp_path / "ids.txt")


def test_a_copy_of_an_excluded_record_does_not_take_its_place(tmp_path):
    (tmp_path / "ids.txt").write_text("a")
    records = [{"id": "a", "text": "one"}, {"id": "b", "text": "one"}, {"id": "c", "text": "two"}]
    out, _ = build(tmp_path, records, exclude=tmp_path / "ids.txt", drop_duplicates=True)
    assert [row["reason"] for row in read_table(out)] == ["excluded", "duplicate", None]


COPIES = [{"id": "a", "text": "one"}, {"id": "b", "text": "one"}, {"id": " c", "text": "two"}]


def test_every_copy_of_an_excluded_record_is_dropped(tmp_path):
    records, out = with_copies(), tmp_path / "out"
    (ids := tmp_path / "ids.txt").write_text("\n".join(f"r{n}" for n in range(0, 300, 20)))
    build_in_pieces(write_jsonl(tmp_path / "a.jsonl", records), out, exclude=ids, sizes=PIECES)
    unwanted = {record["text"] for record in records[::20]}
    assert ids_in(out) == [record["id"] for record in records if record["text"] not in unwanted]
    assert len(ids_in(out)) < 300 - 20 and faults_in(out) == []


@pytest.mark.parametrize("column", ["weight", "score"])
def test_other_columns_make_no_duplicate_but_do_not_save_an_excluded_text(tmp_path, column):
    (ids := tmp_path / "ids.txt").write_text("0")
    records = [{"id": n, "text": "ab"[n // 2], column: n + 1} for n in range(4)]
    read = {"field": {"weight": "weight"}} if column == "weight" else {"keep_column": ["score"]}
    out, _ = build(tmp_path, records, exclude=ids, drop_duplicates=True, **read)
    assert [row["reason"] for row in read_table(out)] == ["excluded", "excluded", None, None]


def test_an_id_that_was_dropped_as_a_copy_excludes_its_original(tmp_path):
    (ids := tmp_path / "ids.txt").write_text("b")
    out, _ = build(tmp_path, COPIES, drop_duplicates=True, engine="hf")
    options = {"tokenizer": TINY, "engine": "hf", "seq_len": 64, "drop_duplicates": True}
    for number, source in enumerate([tmp_path / "data.jsonl", out]):
        packprep.build(source, tmp_path / str(number), exclude=ids, strict=True, **options)
        assert ids_in(tmp_path / str(number)) == [" c"]
    with pytest.raises(packprep.PackprepError, match="'b', are of exact copies"):
        packprep.PackedArrowDataset(out, exclude=["b\n", "\n", "c\n"])
    (row,) = packprep.PackedArrowDataset(out, exclude=["a\n", "\n", "c\n"])
    assert row.doc_ids.tolist() == [-1, -1]


def test_a_copy_whose_original_cannot_be_told_stops_the_repacking(tmp_path):
    records = [{"id": name, "text": "the row " * 9} for name in "ab"] + COPIES[2:]
    out, _ = build(tmp_path, records, drop_duplicates=True, seq_len=4, overflow="keep-start")
    (ids := tmp_path / "ids.txt").write_text("b")
    options = {"seq_len": 64, "exclude": ids, "strict": True}
    with pytest.raises(PackprepError, match=r"such as 'b', as copies.*List the ids of those"):
        packprep.build(out, tmp_path / "new", **options)
    ids.write_text("a")
    packprep.build(out, tmp_path / "new", **options)
    assert ids_in(tmp_path / "new") == [" c"]


def test_a_list_that_matches_no_record_stops_the_build(tmp_path):
    (ids := tmp_path / "ids.txt").write_text("a")
    records = [{"url": name, "text": f"page {name}"} for name in "ab"]
    with pytest.raises(PackprepError, match=r"no record has any of the 1 ids.*--field id="):
        build(tmp_path, records, exclude=ids, strict=True)
    out, _ = build(tmp_path, records, exclude=ids, strict=True, field={"id": "url"})
    assert ids_in(out) == ["b"]
    assert build(tmp_path / "b", records, exclude=ids, strict=False)[1]["ids_not_found"] == 1


def test_object_storage_gives_the_same_two_datasets(tmp_path, bucket):
    source = write_jsonl(tmp_path / "a.jsonl", with_copies(60))
    options = {"validation": "30%", "drop_duplicates": True, "sizes": {"min_chunk_bytes": 3000}}
    build_in_pieces(source, tmp_path / "out", **options)
    build_in_pieces(source, bucket.url / "out", **options)
    remote = {f.text.partition("/out/")[2]: f.read_bytes() for f in (bucket.url / "out").files()}
    assert remote == stored_bytes(tmp_path / "out")


def test_show_finds_a_record_by_its_id_in_the_one_shard_that_holds_it(tmp_path, capsys):
    records, out = with_copies(), tmp_path / "out"
    records[7]["text"] = "the needle"
    shards = build_in_pieces(write_jsonl(tmp_path / "a.jsonl", records), out).shards
    [row] = read_table(out)[7]["rows"]
    assert 7 in read_rows(out)[row]["doc_ids"] and len(shards) > 3
    for shard in shards:
        if not 0 <= row < shard.rows:
            (out / shard.name).unlink()
        row -= shard.rows
    assert "needle" in call(capsys, "show", out, "--id", "r7").stdout
    assert "no record has the id 'r999'" in call(capsys, "show", out, "--id", "r999").stderr


def test_stats_give_each_input_as_typed_and_the_tokens_in_split_documents(tmp_path, capsys):
    texts = random_texts(90)
    for n in range(3):
        write_jsonl(tmp_path / f"web/{n}.jsonl", texts[20 * n :][:20])
    inputs = [str(tmp_path / "web"), str(write_jsonl(tmp_path / "books.jsonl", texts[60:]))]
    stats = packprep.build(inputs, tmp_path / "out", tokenizer=TINY, seq_len=64)
    lengths = list(map(len, expected_documents(texts).values()))
    assert [(own["name"], own["documents"]["read"], own["tokens"]) for own in stats["inputs"]] == [
        (inputs[0], 60, sum(lengths[:60])),
        (inputs[1], 30, sum(lengths[60:])),
    ]
    assert stats["tokens"]["in_split_documents"] == sum(n for n in lengths if n > 64) > 0
    assert stats["documents_per_row"]["mean"] == 90 / stats["rows"]
    concat = packprep.build(inputs, tmp_path / "c", tokenizer=TINY, seq_len=64, strategy="concat")
    assert stats["concat"]["rows"] == concat["rows"]
    assert abs(stats["concat"]["split_documents"] - concat["documents"]["split"]) < 10
    report = call(capsys, "stats", tmp_path / "out", "--html", tmp_path / "a.html").stdout
    assert all(word in report for word in (*inputs, "Against concat"))
    assert "By input" in (tmp_path / "a.html").read_text()


def test_spaces_around_ids_and_the_kind_of_line_break_do_not_matter(tmp_path):
    (tmp_path / "ids.txt").write_bytes(b"a\r b \r\nc\n")
    records = [{"id": name, "text": f"row {name}"} for name in ("a", "b", " c ", "d", None)]
    out, _ = build(tmp_path, records, exclude=tmp_path / "ids.txt", engine="hf")
    assert [own["reason"] for own in read_table(out)] == ["excluded"] * 3 + [None] * 2
