"""Text comes out as Python's codecs give it, or the user is told to name the encoding."""

import gzip
import json
import random

import numpy as np
import pytest

from packprep import PackprepError
from packprep.pipeline.readers.base import Unreadable
from tests.pipeline.readers.reading import as_csv, as_jsonl, chunks_of, read, save, texts

MARK = "\ufeff"
WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
LINES = ["plain", "café €", "上 一 雨", "🙂 мир", f"a{MARK}b"]
NUMBERED = list(enumerate(LINES, 1))
TEXT = "\n".join(LINES) + "\n"


@pytest.mark.parametrize("given", [None, "cp1252", "utf-16"])
@pytest.mark.parametrize("codec", ["utf-8", *WIDE])
def test_a_mark_names_the_codec(tmp_path, codec, given):
    path = save(tmp_path / "a.txt", (MARK + TEXT).encode(codec))
    assert read(path, encoding=given) == read(path, 9, 3, encoding=given) == NUMBERED


@pytest.mark.parametrize("codec", ["cp1252", "shift_jis", "gb18030", "iso2022_jp", "cp037", *WIDE])
def test_a_named_codec_wherever_the_file_is_cut(tmp_path, codec):
    data = ("雨" + TEXT * 9).encode(codec, "replace")
    path = save(tmp_path / "a.txt", data)
    expected = list(enumerate(data.decode(codec).splitlines(), 1))
    assert read(path, encoding=codec) == read(path, 9, 3, encoding=codec) == expected


@pytest.mark.parametrize("codec", WIDE[:2])
def test_utf16_without_a_mark_that_starts_in_latin_1(tmp_path, codec):
    assert read(save(tmp_path / "a.txt", TEXT.encode(codec))) == NUMBERED
    assert read(tmp_path / "a.txt", encoding="cp1252") == NUMBERED
    assert texts(save(tmp_path / "a.json", '[{"text":"雨"}]'.encode(codec))) == ["雨"]


@pytest.mark.parametrize("codec", WIDE[:2])
@pytest.mark.parametrize(
    "line",
    # The first two start with a zero on the side of the other byte order.
    [
        "一个下雨的早晨",
        "\u3000\u3000雨が降る",
        "雨が降る",
        "Привет мир",
        "สวัสดี ครับ",
        "नमस्ते दुनिया",
    ],
    ids=range(6),
)
def test_other_utf16_without_a_mark_is_asked_for(tmp_path, codec, line):
    path = save(tmp_path / "a.txt", (f"{line}\n" * 9).encode(codec))
    with pytest.raises(PackprepError, match=rf"a\.txt: .*--encoding .*{codec}"):
        read(path, on_bad_record="skip")
    assert texts(path, encoding=codec) == [line] * 9


@pytest.mark.parametrize("at", range(4))
def test_a_stray_zero_does_not_make_utf16(tmp_path, at):
    line = "some words"[:at] + "\0" + "some words"[at:]
    assert texts(save(tmp_path / "a.txt", f"{line}\nmore \0\nand\0\n" + TEXT))[0] == line


def test_binary_files_that_start_like_utf16_are_passed_over(tmp_path, caplog):
    rng = random.Random(0)
    files = [
        *(start + rng.randbytes(2000) for start in (b"\0asm", b"a\0bc")),
        b"\0\1\0\0\0\x0a\0\x80\0\3\0 OS/2",
        *(np.array([72, 32, 900, 7, 10] * 9, kind).tobytes() for kind in ("<u2", ">u2")),
        np.arange(32, 99, dtype="<i4").tobytes(),
    ]
    for number, data in enumerate(files):
        save(tmp_path / f"{number}.dat", data)
    save(tmp_path / "a.py", "x = 1\n".encode("utf-16-le"))
    assert texts(tmp_path, format="files") == ["x = 1\n"]
    assert f"{len(files)} binary file(s) were not read" in caplog.text


def test_a_run_of_zeros_in_json_lines_costs_its_line(tmp_path):
    path = save(tmp_path / "a.jsonl", '{"text": "a"}\n' + "\0" * 99 + '\n{"text": "b"}\n')
    first, (line, bad), last = read(path)
    assert (first, line, last) == ((1, "a"), 2, (3, "b")) and "not valid JSON" in bad.cause


@pytest.mark.parametrize(
    ("codec", "bad", "cause"),
    [
        ("utf-8", b"\xe9", "byte 0xe9 is not valid UTF-8"),
        ("cp1252", b"\x81", "not valid in the file's encoding"),
        ("shift_jis", b"\xff", "not valid in the file's encoding"),
        ("utf-16-le", b"\x3d\xd8", "not valid in the file's encoding"),
        ("utf-32-be", b"\0\x11\0\0", "not valid in the file's encoding"),
    ],
)
@pytest.mark.parametrize(
    ("name", "text", "lines"),
    [
        ("a.txt", "a\nb?\nc\n", [1, 2, 3]),
        ("a.jsonl", as_jsonl({"text": text} for text in ("a", "b?", "c")), [1, 2, 3]),
        ("a.json", json.dumps([{"text": text} for text in ("a", "b?", "c")], indent=1), [2, 5, 8]),
        ("a.csv", "n,text\n1,a\n2,b?\n3,c\n", [2, 3, 4]),
    ],
    ids=["txt", "jsonl", "json", "csv"],
)
def test_undecodable_bytes_cost_their_record(tmp_path, codec, bad, cause, name, text, lines):
    path = save(tmp_path / name, bad.join(part.encode(codec) for part in text.split("?")))
    for sizes in [(), (9, 3)]:
        found, (first, middle, last) = zip(*read(path, *sizes, encoding=codec), strict=True)
        assert (list(found), first, last) == (lines, "a", "c")
        assert cause in middle.cause and "--encoding" in middle.cause


def test_utf16_that_is_cut_off_costs_its_last_line(tmp_path):
    *good, (line, bad) = read(save(tmp_path / "a.txt", TEXT.encode("utf-16")[:-3]))
    assert good == NUMBERED[:-1] and line == len(LINES) and isinstance(bad, Unreadable)


def test_undecodable_bytes_in_the_first_record_do_not_change_the_layout(tmp_path):
    run_on = save(tmp_path / "a.json", b'{"text": "\xe9"}{"text": "b"}')
    bad, good = texts(run_on, on_bad_record="skip")
    assert "0xe9" in bad.cause and good == "b"
    broken = save(tmp_path / "a.jsonl", b'{"text": "\xe9\nx"}\n{"text": "b"}\n')
    assert [line for line, _ in read(broken, on_bad_record="skip")] == [1, 2, 3]


def test_a_title_or_an_unused_name_need_not_be_readable(tmp_path):
    path = save(tmp_path / "a.csv", "Résumé\nGröße,text\n1,a\n".encode("cp1252"))
    assert read(path) == [(3, "a")]
    assert read(path, role=r"Gr\xf6\xdfe") == [(3, "1")]


# A mark within a record is text, even at the start of a line.
VALUES = ["a", f"b\n{MARK}c"]
ROWS = [{"two\nlines": "1", "text": value} for value in VALUES]


@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le"])
@pytest.mark.parametrize(
    ("name", "text", "format"),
    [
        ("a.jsonl", "  \r\n" + as_jsonl(ROWS), "auto"),
        ("a.json", "\n" + "".join(json.dumps(row, indent=1) for row in ROWS), "auto"),
        ("a.csv", as_csv(ROWS), "auto"),
        ("a.txt", "\n" + "\n\n".join(VALUES) + "\n\n", "paragraphs"),
    ],
    ids=["jsonl", "objects", "csv", "paragraphs"],
)
def test_joined_files_read_as_if_they_had_no_marks(tmp_path, codec, name, text, format):
    clean = read(save(tmp_path / name, text * 9), format=format)
    assert [value for _, value in clean] == VALUES * 9
    path = save(tmp_path / name, ((MARK + text) * 9).encode(codec))
    assert read(path, format=format) == read(path, 40, 9, format=format) == clean


@pytest.mark.parametrize("format", ["lines", "paragraphs", "files"])
def test_a_file_that_was_marked_twice(tmp_path, format):
    assert texts(save(tmp_path / "a.txt", (MARK + "a").encode("utf-16")), format=format) == ["a"]


@pytest.mark.parametrize("codec", ["utf-8", *WIDE])
def test_a_mark_counts_where_a_file_is_cut(tmp_path, codec):
    """Chunks decide the order of the shards' rows, so they may not move between releases."""
    path = save(tmp_path / "a.txt.gz", gzip.compress((MARK + "a\n" * 99).encode(codec)))
    ((first, *_), *_) = chunks_of(path, tmp_path, 8)
    assert first.span.bytes == len(f"{MARK}a\na\na\n".encode())
