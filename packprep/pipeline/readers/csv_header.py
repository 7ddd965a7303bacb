"""Finds a CSV file's delimiter and header, which may lie below a title."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from itertools import islice

from packprep.pipeline.options import fold
from packprep.pipeline.readers.base import Form, Span, Unreadable
from packprep.pipeline.readers.decoding import spell_out_invalid
from packprep.pipeline.readers.delimited import parse_cells, row_ends

# A header further down than this is not looked for.
_ROWS = 50

# A row's first line, and its cells
_LineAndCells = tuple[int, list[str]]


def find_header(span: Span, head: bytes, format: str, known: Collection[str]) -> Form:
    """`known` holds the column names that mean something to the build."""
    # A title, or the name of a column that is not used, need not be readable.
    head = spell_out_invalid(head)
    delimiters = {"csv": ",;\t|", "tsv": "\t,;|", "raw-tsv": "\t"}[format]
    best: tuple[tuple[int, ...], Form] = ((), span.form)
    for delimiter in delimiters:
        form = replace(span.form, delimiter=delimiter, quoted=format != "raw-tsv")
        if not (rows := _rows(head, replace(form, spaced=True))):
            continue
        line, names = _header(rows, known)
        score = (_knows(names, known), _filled(names), len(names))
        if score > best[0]:
            best = score, replace(form, header=tuple(names), header_line=line)
    return _refine(span, head, best[1], known, delimiters[0]) if best[0] else span.form


def _rows(head: bytes, form: Form) -> list[_LineAndCells]:
    rows, start, line = [], 0, 1
    for end in islice(row_ends(head, form), _ROWS):
        cells = parse_cells(head[start:end], form)
        if not isinstance(cells, Unreadable) and _filled(cells):
            rows.append((line, cells))
        line += head.count(b"\n", start, end)
        start = end
    return rows


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _width(cells: list[str]) -> int:
    """pandas leaves its index column without a name."""
    return _filled(cells) + (not cells[0].strip() and _filled(cells[1:]) == len(cells) - 1 > 1)


def _knows(cells: list[str], known: Collection[str]) -> bool:
    return any(fold(cell) in known for cell in cells)


def _header(rows: list[_LineAndCells], known: Collection[str]) -> _LineAndCells:
    """A title or a note has fewer cells than the table below it."""
    usual = Counter(_width(cells) for _, cells in rows[len(rows) // 2 :]).most_common(1)[0][0]
    widest = 0
    for index, (line, cells) in enumerate(rows):
        filled = _width(cells)
        if _knows(cells, known) and (filled > widest or widest == 1):
            # A title may be a word such as "Text".
            below = next((row for _, row in rows[index + 1 :] if _filled(row) > 1), [])
            if not (filled == 1 < usual <= _filled(below) and _knows(below, known)):
                return line, cells
        if not cells[0].startswith("#"):
            widest = max(widest, filled)
    return next(row for row in rows if _width(row[1]) >= usual)


def _refine(span: Span, head: bytes, form: Form, known: Collection[str], usual: str) -> Form:
    exact = dict(_rows(head, form)).get(form.header_line, [])
    if len(form.header) == 1:
        # With one column, a comma in an unquoted cell can only be text.
        form = replace(form, delimiter="\t" if usual == "\t" else "")
    elif _is_spaced(head, form):
        form = replace(form, spaced=True)
    else:
        form = replace(form, header=tuple(exact or form.header))
    for name, count in Counter(map(fold, form.header)).items():
        if count > 1 and name in known:
            cause = f"the header has {count} columns named {name!r}. Rename all but one."
            raise span.error(cause, form.header_line)
    return form


def _is_spaced(head: bytes, form: Form) -> bool:
    """A space or a quote follows every delimiter. Stray spaces in the header alone do not count."""
    end = max(islice(row_ends(head, replace(form, spaced=True)), _ROWS))
    table = head[:end].split(b"\n", form.header_line - 1)[-1]
    header, _, rows = re.sub(rb'"[^"]*+"', b'"', table).partition(b"\n")
    delimiter = form.delimiter.encode()
    unspaced = re.search(re.escape(delimiter) + rb'[^ "\r\n]', header + b"\n" + rows)
    return not unspaced and all(delimiter + b" " in part for part in (header, rows))
