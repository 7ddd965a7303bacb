"""CSV and TSV. Every cell is text, so `007` and `NA` stay as they are."""

import csv
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any

from packprep.pipeline.readers import limits
from packprep.pipeline.readers.base import Form, Parsed, Unreadable, choose_cut
from packprep.pipeline.readers.decoding import RECORD_START, decode_text
from packprep.pipeline.readers.streams import Stream, block_reader

# Spreadsheets stop at 16,384 columns.
_MOST_CELLS = 100_000
# Stands in where there is no delimiter: decoded UTF-8 cannot hold it.
_NEVER = "\udfff"
_JOINED = Unreadable(
    "a quote joins lines that each look like a row. If quotes are ordinary text in this file, "
    "pass --format raw-tsv; if the cell does span lines, pass --format tsv."
)


@lru_cache
def _row_pattern(form: Form) -> re.Pattern[bytes]:
    """A row up to its line end. The csv module cannot tell where in the bytes that is."""
    delimiter = re.escape(form.delimiter.encode())
    cell = rb"[^%b\n]*+" % delimiter
    if form.quoted:
        opening = rb' *+"' if form.spaced else b'"'
        cell = rb'(?:%b(?:[^"]++|"")*+"|(?!%b))%b' % (opening, opening, cell)
    row = rb"%b(?:%b%b)*+" % (cell, delimiter, cell) if delimiter else cell
    return re.compile(RECORD_START + row + rb"(?:\n|\Z)")


def row_ends(data: bytes | bytearray, form: Form) -> Iterator[int]:
    """Stops short of the end at a quote that is not closed."""
    at, match = 0, _row_pattern(form).match
    while at < len(data) and (row := match(data, at)):
        at = row.end()
        yield at


def _cut(data: bytearray, size: int, form: Form) -> int:
    return choose_cut((end for end in row_ends(data, form) if end < len(data)), size)


def parse_cells(row: bytes, form: Form) -> list[str] | Unreadable:
    if isinstance(text := decode_text(row), Unreadable):
        return text
    text = text.removesuffix("\n").rstrip("\r")
    delimiter = form.delimiter or _NEVER
    if len(text) > limits.JSON_VALUES and _bare_delimiters(text, delimiter, form) > _MOST_CELLS:
        return Unreadable(f"the row has over {_MOST_CELLS:,} cells, the limit. Check --format.")
    if not (form.quoted and '"' in text):
        cells = text.split(delimiter)
        return [cell.lstrip(" ") for cell in cells] if form.spaced else cells
    if form.newline == "\r\n":
        text = text.replace("\r\n", "\n")
    if len(text) > csv.field_size_limit():
        csv.field_size_limit(limits.RECORD_BYTES)
    try:
        rows = csv.reader([text], delimiter=delimiter, skipinitialspace=form.spaced, strict=True)
        return next(rows)
    except csv.Error:
        return Unreadable(f"text follows a cell's closing quote. {_quote_advice(form)}")


def _bare_delimiters(text: str, delimiter: str, form: Form) -> int:
    count = quotes = 0
    for start in range(0, len(text), 1 << 20):
        parts = text[start : start + (1 << 20)].split('"' if form.quoted else _NEVER)
        count += "".join(parts[quotes % 2 :: 2]).count(delimiter)
        quotes += len(parts) - 1
    return count


def _quote_advice(form: Form) -> str:
    if form.delimiter == "\t":
        return "If quotes are ordinary text in this file, pass --format raw-tsv."
    return "Put the whole cell in quotes, and double each quote inside it."


def _record(cells: list[str], form: Form) -> Any:
    width = len(form.header)
    if any(cells[width:]) or (len(cells) < width and any(form.header[len(cells) :])):
        return Unreadable(
            f"the row has {len(cells):,} cell(s) and the header has {width:,}. Give it all its "
            f"cells, and quote those that hold {form.delimiter!r} or a line break."
        )
    return dict(zip(_keys(form.header), cells, strict=False))


@lru_cache
def _keys(header: tuple[str, ...]) -> list[str]:
    """A column without a name of its own goes by its number, or it would hide another."""
    names = enumerate(header)
    return [n if n.strip() and header.index(n) == i else f"column {i + 1}" for i, n in names]


def _joins_rows(row: bytes, form: Form) -> bool:
    """Whether each line of a row that spans several looks like a row itself."""
    lines = row.strip(b"\r\n").split(b"\n")
    tabs = len(form.header) - 1
    return len(lines) > 1 and all(line.count(b"\t") == tabs and line[:1].strip() for line in lines)


def _parse(stream: Stream, block: bytes) -> Parsed:
    span, form = stream.span, stream.span.form
    edges = [0, *row_ends(block, form)]
    *row_lines, next_line = stream.count_lines(block, edges)
    if edges[-1] < len(block):
        cause = f"a quote is never closed, or the file is cut off. {_quote_advice(form)}"
        raise span.error(cause, next_line)
    # Files that were joined by `cat` repeat it.
    header = list(form.header) if len(form.header) > 1 else None
    values, lines = [], []
    for (start, end), line in zip(pairwise(edges), row_lines, strict=True):
        cells = parse_cells(block[start:end], form)
        if span.lines_before + line <= form.header_line or cells == header:
            continue
        if form.quotes_unsure and _joins_rows(block[start:end], form):
            cells = _JOINED
        if isinstance(cells, Unreadable) or any(map(str.strip, cells)):
            values.append(cells if isinstance(cells, Unreadable) else _record(cells, form))
            lines.append(line)
    return values, lines


DELIMITED = block_reader(_cut, _parse)
