"""Plain text, with a document on each line, in each paragraph, or in each file.

A `.txt` file is read by lines unless the user says otherwise. That would cut a book into scraps, so
`why_lines_are_no_documents` looks for layouts in which a line is only a part of a document.
"""

import re
import string
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Generator, Sequence
from itertools import chain, compress, count, pairwise
from typing import Any

from packprep.pipeline.readers.base import HEAD_BYTES, MAX_RECORD_BYTES, Reader, Records, Span
from packprep.pipeline.readers.text_stream import (
    RECORD_START,
    BlockReader,
    LineReader,
    ParsedLines,
    TextStream,
    choose_cut,
    decode,
    decode_refusing_binary,
)

_BLANK_LINE = re.compile(rb"\n[ \t\r]*+\n")
# A paragraph is a run of lines that are not blank, without the last one's line feed.
_PARAGRAPH = re.compile(rb"(?m)^%b[ \t\r]*+[^\n]++(?:\n[ \t\r]*+[^\n]++)*+" % RECORD_START)

_SENTENCE_END = re.compile(r"[.!?…。！？؟।][\"'”’»)\]」]*$")
_SENTENCE_END_WITHIN = re.compile(r"[^\W\d][.!?؟।][\"'”’»)]* +\S|[。！？].")
# No one wraps text at a width outside these. A Chinese or Japanese character takes two columns.
_WRAP_WIDTHS = range(20, 201)
_WRAP_WIDTHS_IN_IDEOGRAPHS = range(10, 201)
# Fewer lines or paragraphs than this show no layout.
_ENOUGH_FOR_A_LAYOUT = 5
# This many small files are documents, and not the shards of a corpus.
_MANY_FILES = 10
# Of a corpus with more files than this, an even sample is looked at.
_MAX_FILES_CHECKED = 500


class TextLinesReader(LineReader):
    """Reads each line that is not blank as a document."""

    def parse_lines(self, lines: list[bytes]) -> list[Any]:
        # Looking for zeros in each line would double the time that short lines take.
        decode_line = decode_refusing_binary if 0 in b"".join(lines) else decode
        return [
            {"text": text.removesuffix("\n").removesuffix("\r")} if isinstance(text, str) else text
            for text in map(decode_line, lines)
        ]

    def parse_at_once(self, span: Span, block: bytes, first_line: int) -> ParsedLines | None:
        text = decode(block)
        if not isinstance(text, str) or 0 in block:
            return None
        if block.startswith(BOM_UTF8) or "\ufeff" in text:
            return None
        lines = text.removesuffix("\n").removesuffix("\r").replace("\r\n", "\n").split("\n")
        filled = [line.lstrip(string.whitespace) for line in lines]
        records = [{"text": line} for line in compress(lines, filled)]
        return ParsedLines(records, list(compress(count(first_line), filled)), len(lines))


class ParagraphReader(BlockReader):
    """Reads the lines up to each blank one as a document."""

    def find_cut(self, stream: TextStream, text: bytearray, size: int) -> int:
        return choose_cut((blank.end() for blank in _BLANK_LINE.finditer(text)), size)

    def parse(self, stream: TextStream, block: bytes) -> tuple[list[Any], list[int]]:
        paragraphs = list(_PARAGRAPH.finditer(block))
        records = [_make_record(paragraph[0].removesuffix(b"\r")) for paragraph in paragraphs]
        return records, stream.count_lines(block, (paragraph.start() for paragraph in paragraphs))


class WholeFileReader(Reader):
    """Reads a file as one document."""

    def read(
        self, span: Span, columns: Sequence[str] | None, batch_bytes: int
    ) -> Generator[Records]:
        # One byte past the limit is enough to have a file refused.
        record = _make_record(TextStream(span).head(MAX_RECORD_BYTES + 1))
        yield Records(values=[record], lines=[1], lines_read=1, bytes_read=span.bytes)


def _make_record(data: bytes | bytearray) -> Any:
    text = decode_refusing_binary(data)
    return {"text": text.replace("\r\n", "\n")} if isinstance(text, str) else text


def why_lines_are_no_documents(files: list[Span]) -> str | None:
    """A sentence that says why these files should not be read by lines, if their starts show it."""
    checked = files[:: len(files) // _MAX_FILES_CHECKED + 1]
    files_of_paragraphs = 0
    small_files = 0
    for file in checked:
        text = TextStream(file).head(HEAD_BYTES).decode(errors="replace")
        paragraphs = [paragraph.split("\n") for paragraph in re.split(r"\n\s*\n", text.strip())]
        lines = list(chain.from_iterable(paragraphs))
        # The second test finds double-spaced text, which has a blank line after every line.
        if _is_wrapped(paragraphs) or (len(paragraphs) > 1 and _is_wrapped([lines])):
            return f"{file.name} is wrapped text, whose lines end in mid-sentence."
        multiline = sum(len(paragraph) > 1 for paragraph in paragraphs)
        if multiline >= max(_ENOUGH_FOR_A_LAYOUT, len(paragraphs) / 3):
            return f"{file.name} has blocks of several lines, between blank lines."
        if len(paragraphs) >= 3:
            files_of_paragraphs += 1
        if file.bytes < HEAD_BYTES and len(lines) > 1:
            small_files += 1

    half = len(checked) / 2
    if files_of_paragraphs > max(half, 1) or (small_files > half and len(files) >= _MANY_FILES):
        return (
            f"The {len(files):,} text files, such as {files[0].name}, look like a document each, "
            "which its lines would cut into pieces."
        )
    return None


def _is_wrapped(paragraphs: list[list[str]]) -> bool:
    """Whether many lines fill one width, and their sentence goes on in the next line."""
    pairs: list[tuple[str, str]] = []
    for lines in paragraphs:
        pairs += [(line.rstrip(), next_line.strip()) for line, next_line in pairwise(lines)]
    if len(pairs) < _ENOUGH_FOR_A_LAYOUT:
        return False
    lengths = sorted(len(line) for line, _ in pairs)
    width = lengths[len(lengths) * 9 // 10]
    has_ideographs = any("。" in line for line, _ in pairs)
    if width not in (_WRAP_WIDTHS_IN_IDEOGRAPHS if has_ideographs else _WRAP_WIDTHS):
        return False
    unfinished = [(line, next_line) for line, next_line in pairs if not _SENTENCE_END.search(line)]

    # The first test finds prose, however it was wrapped. A capital starts a new sentence, unless
    # the whole line is in capitals. Lists of names or ids may fill a width, but have no sentences.
    running_on = sum(
        len(line) >= 0.75 * width and (next_line.isupper() or not next_line[:1].isupper())
        for line, next_line in unfinished
    )
    with_sentence_end = sum(bool(_SENTENCE_END_WITHIN.search(line)) for line, _ in pairs)
    if running_on >= 0.35 * len(pairs) and with_sentence_end >= 0.05 * len(pairs):
        return True

    # The second finds any words that a program wrapped, since the next word never fits the line.
    # Lines that are made to a pattern are full too, but they share a first word or a length.
    next_words = [next_line.partition(" ")[0] for _, next_line in unfinished]
    full = sum(
        " " in line and len(line) + 1 + len(word) > lengths[-1]
        for (line, _), word in zip(unfinished, next_words, strict=True)
    )
    most_alike = max([*Counter(next_words).values(), *Counter(lengths).values()])
    return full >= 0.75 * len(pairs) and most_alike < 0.6 * len(pairs)
