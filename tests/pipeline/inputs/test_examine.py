"""A file or a record that cannot be used, or not as its user means, is named with the cause."""

import gzip

import pytest

from packprep import PackprepError
from tests.building import (
    build_from,
    build_in_pieces,
    expected_documents,
    random_texts,
    read_documents,
    read_table,
    write_jsonl,
)
from tests.pipeline.readers.reading import save, texts

TEXTS = random_texts(120)
BAD_LINES = [
    (b'{"text": "cut', "not valid JSON"),
    (b'{"text": "x\\ud800"}', "half of a surrogate pair"),
    (b'{"text": "\xff"}', "not valid UTF-8"),
    (b'{"body": "x"}', "'text' is missing or null .*'body'"),
    (b'{"text": 5}', "is a number"),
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


def test_the_advice_for_one_file_in_another_encoding_spares_the_others(tmp_path):
    save(tmp_path / "in/a.txt", "naïve")
    odd = save(tmp_path / "in/b.txt", "café".encode("cp1252"))
    with pytest.raises(PackprepError, match=r"b\.txt, line 1: .*iconv -f cp1252 -t utf-8") as error:
        build_from(tmp_path / "in", tmp_path / "out")
    assert "--encoding is for inputs that all have one encoding" in str(error.value)
    save(odd, odd.read_text("cp1252"))
    assert texts(tmp_path / "in") == ["naïve", "café"]


LONG = "A line of text that is a document and goes on for a while."


@pytest.mark.parametrize(
    ("lines", "message"),
    [([LONG] * 3, "was taken as the header"), ([LONG] * 9 + ["text", LONG], "the lines above it")],
)
def test_a_column_without_a_header_stops_until_it_has_one(tmp_path, lines, message):
    with pytest.raises(PackprepError, match=f"{message}.*make `text` the file's first line"):
        texts(save(tmp_path / "a.csv", "\n".join(lines)), strict=True)
    assert texts(save(tmp_path / "a.csv", "\n".join(["text", *lines])), strict=True) == lines


@pytest.mark.parametrize("head", ["Review Text", "My corpus\nMade in May\n\ntext"])
def test_a_columns_name_or_title_is_no_document(tmp_path, head):
    assert texts(save(tmp_path / "a.csv", f"{head}\n{LONG}"), strict=True) == [LONG]
