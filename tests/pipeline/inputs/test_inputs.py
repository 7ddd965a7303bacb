import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import packprep
from packprep import PackprepError
from tests.building import (
    TINY,
    build_from,
    build_in_pieces,
    expected_documents,
    random_texts,
    read_documents,
    read_table,
    write_jsonl,
)

TEXTS = random_texts(120)


def test_parquet_by_row_group(tmp_path):
    table = pa.table({"n": range(120), "Content": TEXTS, "url": [f"u{i}" for i in range(120)]})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=7)
    build_in_pieces(tmp_path / "a.parquet", tmp_path / "out", field={"id": "url"})
    assert read_documents(tmp_path / "out") == expected_documents(TEXTS)
    places = [(row["line"], row["id"]) for row in read_table(tmp_path / "out")]
    assert places == [(i + 1, f"u{i}") for i in range(120)]


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.json.gz", lambda rs: gzip.compress("\n".join(map(json.dumps, rs)).encode())),
        ("a.jsonl", lambda rs: "\r\n".join(map(json.dumps, rs)).encode("utf-8-sig")),
        ("a.json", lambda rs: json.dumps(rs, indent=1).encode()),
        ("a.json", lambda rs: json.dumps(rs, ensure_ascii=False).encode()),
    ],
)
def test_other_ways_to_save_the_same_records(tmp_path, name, save):
    (tmp_path / name).write_bytes(save([{"text": t, "score": float("nan")} for t in TEXTS]))
    build_from(tmp_path / name, tmp_path / "out")
    assert read_documents(tmp_path / "out") == expected_documents(TEXTS)


@pytest.mark.parametrize("pattern", ["", "/**/*.jsonl", "/**", "/*"])
def test_folders_and_globs_give_data_files_once_and_in_order(tmp_path, pattern):
    write_jsonl(tmp_path / "b/deep/x.jsonl", ["second"])
    write_jsonl(tmp_path / "a.jsonl", ["first"])
    write_jsonl(tmp_path / ".hidden.jsonl", ["no"])
    (tmp_path / "README.txt").write_text("no")
    for _ in range(2):  # The second time, the first output lies inside the input.
        build_from(f"{tmp_path}{pattern}", tmp_path / "out", overwrite=True)
        assert read_documents(tmp_path / "out") == expected_documents(["first", "second"])


def test_files_that_are_passed_over_are_mentioned(tmp_path, caplog):
    write_jsonl(tmp_path / "in/a.jsonl", ["a"])
    write_jsonl(tmp_path / "in/b.jsonl.bak", ["b"])
    assert build_from(tmp_path / "in", tmp_path / "out")["documents"]["read"] == 1
    assert "b.jsonl.bak" in caplog.text


def test_a_line_of_several_megabytes(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["a", "the river " * 300_000, "b"])
    stats = packprep.build(path, tmp_path / "out", tokenizer=TINY, seq_len=4096)
    assert stats["documents"] == dict(read=3, packed=3, split=1, truncated=0, dropped=0)


BAD_LINES = [
    (b'{"text": "cut', "not valid JSON"),
    (b'{"text": "x\\ud800"}', "half of a surrogate pair"),
    (b'{"text": "\xff"}', "not valid UTF-8"),
    (b'{"body": "x"}', "'text' is missing or null .*'body'"),
    (b'{"text": 5}', "holds a number"),
    (b"[" * 100_000, "nested too deeply"),
]


@pytest.mark.parametrize(("line", "cause"), BAD_LINES, ids=range(len(BAD_LINES)))
def test_a_bad_line_is_named_or_skipped(tmp_path, line, cause):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS[:5])
    path.write_bytes(path.read_bytes() + b"\n" + line + b'\n{"text": "last"}\n')
    with pytest.raises(PackprepError, match=f"a.jsonl, line 7: .*{cause}"):
        build_from(path, tmp_path / "out")
    assert not (tmp_path / "out").exists()

    stats = build_from(path, tmp_path / "out", on_bad_record="skip")
    assert stats["drop_reasons"] == {"bad record": 1} and stats["documents"]["read"] == 7
    assert read_documents(tmp_path / "out") == expected_documents([*TEXTS[:5], "", "last"])
    assert read_table(tmp_path / "out")[5]["line"] == 7


def test_the_first_bad_line_is_named_whichever_worker_meets_it(tmp_path):
    records = [{"text": text} for text in TEXTS]
    records[90] = records[110] = {"text": None}
    path = write_jsonl(tmp_path / "a.jsonl", records)
    with pytest.raises(PackprepError, match=r"a\.jsonl, line 91: "):
        build_in_pieces(path, tmp_path / "out", workers=2)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99)[:-9], "cut off or damaged"),
        ("a.parquet", b"PAR1 and no more", "not a whole Parquet file"),
        ("a.json", b'[{"text": "a"},\n{"text": }]', "line 2: not valid JSON"),
        ("a.jsonl", b"", "no readable records"),
        ("a.jsonl", b'{"text": ""}\n', r"every record was dropped \(1 empty\)"),
    ],
    ids=range(5),
)
def test_unusable_files_say_why(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(PackprepError, match=message):
        build_from(tmp_path / name, tmp_path / "out")
    assert not (tmp_path / "out").exists()
