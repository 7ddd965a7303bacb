"""The encode stage's messages name a flag. Each test causes one, and then does as it says."""

import datetime
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, normalizers

import packprep
from packprep import PackprepError
from packprep.pipeline.stages import encode
from packprep.pipeline.tokenize.families import EngineMismatch
from tests.building import (
    TINY,
    build,
    build_from,
    build_in_pieces,
    chatml,
    expected_documents,
    random_texts,
    read_documents,
    read_table,
    turns,
    write_jsonl,
)
from tests.cli.calling import call
from tests.pipeline.documents.test_infilling import restore, save_tokenizer

SHORT = {"messages": turns("q", "a")}
LONG = {"messages": turns("q", "the row " * 60)}
TABLE = {
    "text": ["a", "b", "c"],
    "id": ["x", "y", "z"],
    "n": [1, 2, 2],
    "code": ["1", "007", "007"],
    "ok": [False, True, True],
    "day": [datetime.date(year, 1, 1) for year in (2020, 2030, 2030)],
}


def message_of(function, *arguments, **options):
    with pytest.raises(PackprepError) as error:
        function(*arguments, **options)
    return str(error.value)


@pytest.mark.parametrize(
    ("mistake", "advice", "mended"),
    [
        ("n>1 and ok=true", "Repeat the flag", ["n>1", "ok=true"]),
        ("code!=1,2", "needs quotes too", ['code!="1,2"', 'code!="1"']),
        ("code=007", """write 'code="007"'""", 'code="007"'),
        ("n='2'", "Give --where a number", "n=2"),
        ("ok=yes", "Give --where true or false", "ok=true"),
        ("day>2024", "such as 2024-01-31 or", "day>2024-01-31T09:30"),
        ("m>1", "'n'.*Name one of these", "n>1"),
    ],
)
def test_a_comparison(tmp_path, mistake, advice, mended):
    source, out = tmp_path / "a.parquet", tmp_path / "out"
    pq.write_table(pa.table(TABLE), source)
    assert re.search(advice, message_of(build_from, source, out, where=mistake))
    build_from(source, out, where=mended)
    assert read_documents(out) == expected_documents(["", "b", "c"])


def test_an_empty_cell_is_not_taken_for_a_number(tmp_path):
    records = [{"text": "a", "lang": "en"}, {"text": "b", "lang": float("nan")}]
    assert "Give --where" not in message_of(build, tmp_path, records, where="lang=en")


def test_a_comparison_on_a_built_dataset(tmp_path):
    out, _ = build(tmp_path, [{"text": text, "id": text} for text in "ab"])
    assert "with --exclude" in message_of(build_from, out, tmp_path / "rest", where="id=b")
    (tmp_path / "ids").write_text("a")
    build_from(out, tmp_path / "rest", exclude=tmp_path / "ids")
    assert read_documents(tmp_path / "rest") == expected_documents(["", "b"])


def test_a_bad_line_of_text(tmp_path):
    assert "--on-bad-record skip" in message_of(build, tmp_path, ["a", {"text": 1}])
    out, _ = build(tmp_path, ["a", {"text": 1}], on_bad_record="skip")
    assert read_documents(out) == expected_documents(["a"])


@pytest.mark.parametrize("seq_len", [None, 64, 4096])
def test_a_record_over_max_doc_len(tmp_path, seq_len):
    options = {"chat_template": chatml(tmp_path), "engine": "hf", "seq_len": seq_len}
    message = message_of(build, tmp_path, [SHORT, LONG], max_doc_len=40, **options)
    longer = re.search(r"Pass --seq-len (\d+).*--max-doc-len must go", message)
    assert longer if seq_len == 64 else "Leave --max-doc-len out" in message
    _, stats = build(
        tmp_path, [SHORT, LONG], **options | {"seq_len": int(longer[1])} if longer else options
    )
    assert stats["documents"]["packed"] == 2 and not stats["documents"]["truncated"]


def test_the_stop_says_which_chats_keep_turns_would_drop(tmp_path):
    late = {"messages": SHORT["messages"] + LONG["messages"]}
    early = {"messages": LONG["messages"] + SHORT["messages"]}
    records, options = [LONG, early, late], {"chat_template": chatml(tmp_path), "engine": "hf"}
    message = message_of(build, tmp_path, records, **options)
    assert "first answer does not fit, so it keeps no long single-turn chat" in message
    out, _ = build(tmp_path, records, overflow="keep-turns", **options)
    assert [row["fate"] for row in read_table(out)] == ["dropped", "dropped", "truncated"]


def test_a_long_chat_beside_longer_text(tmp_path):
    options = {"chat_template": chatml(tmp_path), "engine": "hf"}
    chats = write_jsonl(tmp_path / "in" / "a.jsonl", [SHORT, LONG])
    text = write_jsonl(tmp_path / "in" / "b.jsonl", ["the row " * 500])

    def fates(out):
        return [row["fate"] for row in read_table(tmp_path / out)]

    message = message_of(build_in_pieces, tmp_path / "in", tmp_path / "long", **options)
    seq_len = int(re.search(r"Pass --seq-len (\d+)", message)[1])
    build_in_pieces(tmp_path / "in", tmp_path / "long", seq_len=seq_len, **options)
    assert fates("long") == ["packed", "packed", "split"]

    assert "unless you build the text apart" in message
    build_in_pieces(chats, tmp_path / "chats", overflow="drop", **options)
    build_in_pieces(text, tmp_path / "text")
    packprep.build([tmp_path / "chats", tmp_path / "text"], tmp_path / "both", seq_len=64)
    assert fates("both") == ["packed", "dropped", "split"]


@pytest.mark.parametrize("kind", ["text", "fim", "scored"])
def test_every_choice_of_overflow_that_is_named_is_accepted(tmp_path, kind):
    source = write_jsonl(tmp_path / "a.jsonl", ["a", "the row " * 60])
    options = {"tokenizer": save_tokenizer(tmp_path), "fim": 1 if kind == "fim" else None}
    if kind == "scored":
        records = [{"input_ids": [5] * n, "mask": [1] * n, "s": [-0.5] * n} for n in (9, 90)]
        source, _ = build(tmp_path, records, seq_len=90, keep_column="s")
        manifest = json.loads((source / "manifest.json").read_text())
        manifest["kept_columns"][0]["scored_by"] = {"name": "a", "dtype": "b", "checksum": "c"}
        (source / "manifest.json").write_text(json.dumps(manifest))
        options = {}
    message = message_of(build_in_pieces, source, tmp_path / "cut", overflow="error", **options)
    for choice in re.split(", | or ", re.search(r"--overflow (.*)\.", message)[1]):
        stats = build_in_pieces(source, tmp_path / choice, overflow=choice, **options).stats
        assert stats.documents.packed == 2 - (choice == "drop")


@pytest.mark.parametrize("limit", ["seq_len", "max_doc_len"])
def test_fim_without_sentinels_or_room(tmp_path, limit):
    assert "such as <fim_prefix>, <fim_suffix>, <fim_middle>" in message_of(
        build, tmp_path, ["a"], fim=1
    )
    path = save_tokenizer(tmp_path, "starcoder")
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.normalizer = normalizers.NFKC()  # It makes 33 bytes of the character below.
    tokenizer.save(str(path))
    options = {"tokenizer": path, "fim": 1, "engine": "hf"}
    message = message_of(build, tmp_path, ["\ufdfa"], **options, **{limit: 32})
    assert f"larger --{limit.replace('_', '-')}" in message
    out, _ = build(tmp_path, ["\ufdfa"], **options, **{limit: 64})
    assert restore(out, "starcoder")[0] == {0: tokenizer.normalizer.normalize_str("\ufdfa")}


@pytest.mark.parametrize(
    ("mistake", "advice"), [({"seq_len": 40}, "own length"), ({"strategy": "concat"}, "Leave that")]
)
def test_repacking_that_would_cut_examples(tmp_path, mistake, advice):
    out, _ = build(tmp_path, ["the row " * 60], tokenizer=save_tokenizer(tmp_path), fim=1)
    again = tmp_path / "again"
    assert advice in message_of(build_in_pieces, out, again, tokenizer=None, **mistake)
    build_in_pieces(out, again, tokenizer=None)
    assert read_documents(again) == read_documents(out)


def test_a_fast_engine_that_disagrees(tmp_path, monkeypatch, caplog):
    def make_documents(records, source, encoder, conversion, original=encode.make_documents):
        if conversion.family and records[-1]["text"] == "last":
            raise EngineMismatch("it disagrees")
        return original(records, source, encoder, conversion)

    monkeypatch.setattr(encode, "make_documents", make_documents)
    texts = [*random_texts(60), "last"]
    source = write_jsonl(tmp_path / "a.jsonl", texts)
    for engine in ("auto", "hf"):
        build_in_pieces(source, tmp_path / engine, engine=engine)
        assert caplog.text.count("--engine hf goes straight there") == 1
        assert read_documents(tmp_path / engine) == expected_documents(texts)


def test_a_warning_of_a_coming_stop(tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.setattr(encode, "_WORTH_AN_EARLY_WARNING", 0)
    source, template = write_jsonl(tmp_path / "a.jsonl", [LONG, *[SHORT] * 60]), chatml(tmp_path)
    message_of(build_in_pieces, source, tmp_path / "out", chat_template=template, engine="hf")
    command = re.search("`packprep (.*)` shows the choices", caplog.text)[1].split()
    flags = ["--tokenizer", TINY, "--chat-template", template, "--seq-len=64", "--strategy=bfd"]
    result = call(capsys, *command, source, *flags)
    assert result.status == 0 and "--overflow" in result.stderr
