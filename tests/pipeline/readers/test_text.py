"""Plain text is read by lines, paragraphs or files, and a book is not cut into lines unasked."""

import json
import re
import textwrap
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packprep import PackprepError
from packprep.pipeline.readers.base import Span
from packprep.pipeline.readers.registry import READERS
from packprep.pipeline.readers.text_stream import TextStream
from tests.pipeline.readers.fuzzing import SIZES, quick
from tests.pipeline.readers.reading import read, save, texts
from tests.support import shared

PARAGRAPH = (
    "The tide turns twice a day, and the harbour empties a little later each time. Boats that "
    "were afloat at breakfast lie on their sides by noon. Nobody in the village owns a clock, "
    "since the mud tells the hour well enough for anything that they have to do."
)
SENTENCES = re.split(r"(?<=\.) ", PARAGRAPH)
CHINESE = "潮水每天涨落两次，港口每次都晚一点变空。早上还浮着的船到中午就侧躺在泥里了。" * 9


def test_a_document_is_a_line_a_paragraph_or_the_file(tmp_path):
    path = save(tmp_path / "a.txt", "\ufeff\r\none\r\n  two\r\n \r\n\r\nNA\x00 three")
    assert read(path) == [(2, "one"), (3, "  two"), (6, "NA\x00 three")]
    assert read(path, format="paragraphs") == [(2, "one\n  two"), (6, "NA\x00 three")]
    assert read(path, format="files") == [(1, "\none\n  two\n \n\nNA\x00 three")]


@quick
@given(st.text("ab \n", min_size=1, max_size=60), SIZES, st.integers(1, 9))
def test_paragraphs_are_the_same_wherever_the_file_is_cut(tmp_path, text, chunk, batch):
    expected = []
    in_paragraph = False
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip() and in_paragraph:
            expected[-1] = (expected[-1][0], f"{expected[-1][1]}\n{line}")
        elif line.strip():
            expected.append((number, line))
        in_paragraph = bool(line.strip())
    path = save(tmp_path / "a.txt", text)
    assert read(path, 1 + chunk // 20, batch, format="paragraphs") == expected


@pytest.mark.parametrize(
    ("book", "message"),
    [
        ("\r\n\r\n".join([textwrap.fill(PARAGRAPH, 72).replace("\n", "\r\n")] * 3), "wrapped"),
        (textwrap.fill(" ".join([PARAGRAPH] * 3), 40), "wrapped"),
        (textwrap.fill(CHINESE, 35), "wrapped"),
        (textwrap.fill(PARAGRAPH.title().replace(".", "") * 3, 60), "wrapped"),
        (textwrap.fill(CHINESE, 18), "wrapped"),
        (textwrap.fill(" ".join([PARAGRAPH] * 3), 72).replace("\n", "\n\n"), "wrapped"),
        ("\n".join([textwrap.fill(PARAGRAPH.upper(), 72)] * 3), "wrapped"),
        ("\n\n".join(["\n".join(SENTENCES)] * 6), "blocks of several lines"),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_book_needs_a_format(tmp_path, book, message, encoding):
    path = save(tmp_path / "book.txt", book.encode(encoding))
    with pytest.raises(PackprepError, match=f"book.txt .*{message}.*--format files"):
        texts(path, strict=True)
    assert texts(path, strict=True, format="files") == [book.replace("\r", "")]
    assert texts(path, strict=True, format="lines") == texts(path, strict=False)


@pytest.mark.parametrize(
    "lines",
    [
        SENTENCES * 9,
        [sentence.upper() for sentence in SENTENCES] * 9,
        "\n\n".join(SENTENCES * 9).split("\n"),
        re.findall(".+?。", CHINESE),
        [PARAGRAPH, ""] * 9,
        [f"record number {n} of the corpus of rivers" for n in range(50)],
        [*SENTENCES * 9, "", *SENTENCES * 9, "", "The end"],
    ],
    ids=range(7),
)
def test_documents_on_lines_need_none(tmp_path, lines):
    path = save(tmp_path / "a.txt", "\n".join(lines))
    assert texts(path, strict=True) == list(filter(None, lines))


@pytest.mark.parametrize(("files", "between"), [(2, "\n\n"), (10, "\n")])
def test_a_folder_of_articles_needs_a_format(tmp_path, files, between):
    for number in range(files):
        save(tmp_path / f"{number}.txt", between.join([PARAGRAPH] * 3))
    with pytest.raises(PackprepError, match="look like a document each"):
        texts(tmp_path, strict=True)
    assert len(texts(tmp_path, strict=True, format="files")) == files


def test_real_text_needs_a_format_only_once_it_is_wrapped(tmp_path):
    articles = texts(shared("text/wiki_demo.txt"), strict=True)
    assert len(articles) == 30 and len(texts(shared("text"), strict=True)) == 340
    with shared("sft/gsm8k_test.jsonl").open() as records:
        questions = [json.loads(record)["question"] for record in records]
    assert texts(save(tmp_path / "a.txt", "\n".join(questions)), strict=True) == questions
    with pytest.raises(PackprepError, match="wrapped"):
        texts(save(tmp_path / "a.txt", textwrap.fill(articles[0])), strict=True)


@pytest.mark.parametrize(
    ("format", "pieces"),
    [
        ("lines", ["a", "\n", "\r\n", "\r", " ", "\ufeff", "\x0b", "\x1c", "\u2028"]),
        ("jsonl", ['{"a":1}\n', '{"a":1}\r\n', "{}", '{"a":\n', "}", "\n", " ", "\ufeff"]),
    ],
)
def test_a_block_is_parsed_as_its_lines_would_be(monkeypatch, format, pieces):
    def parse(block):
        stream = TextStream(Span(path="a", format=format, bytes=len(block)))
        values, lines = READERS[format].parse(stream, block)
        return values, list(lines), stream.lines_read

    blocks = ["".join(some).encode() for some in product(pieces, repeat=4)]
    at_once = list(map(parse, blocks))
    monkeypatch.setattr(type(READERS[format]), "parse_at_once", lambda *_: None)
    assert at_once == list(map(parse, blocks))
