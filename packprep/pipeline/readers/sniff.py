"""Tells from a file's first bytes and its name which reader it needs, and how it was saved."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from packprep.pipeline.readers import compression
from packprep.pipeline.readers.arrow import FILE_MAGIC, STREAM_MAGIC
from packprep.pipeline.readers.base import Form, Span, Unreadable
from packprep.pipeline.readers.csv_header import find_header
from packprep.pipeline.readers.decoding import Binary, codec_of, head_as_utf8
from packprep.pipeline.readers.endings import TEXT_FORMATS, format_by_name, is_compressed_name
from packprep.pipeline.readers.json_array import record_ends
from packprep.pipeline.readers.json_records import Malformed, parse_json
from packprep.pipeline.readers.streams import HEAD_BYTES, Stream, damaged, from_old_mac

_POINTER = b"version https://git-lfs."
_TABLES = ("csv", "tsv", "raw-tsv")
_LONG_HEAD = 4 << 20


def sniff(
    span: Span, head: bytes, format: str, encoding: str | None, known: Collection[str]
) -> Span:
    """`span` with its format and form. `head` is the start of the stored file."""
    form = Form(compression=compression.compression_of(head))
    if form.compression:
        head = bytes(Stream(replace(span, form=form)).head(HEAD_BYTES))
    elif len(head) < compression.MAGIC_BYTES and is_compressed_name(span.name):
        raise damaged(span, f"it has only {len(head)} bytes")
    named = format_by_name(span.name)
    if format != "files" and (table := _table_format(head, named)):
        return replace(span, format=table, form=form)

    encoding = codec_of(span.name, head, encoding)
    head = head_as_utf8(head, encoding)
    if head.startswith(_POINTER):
        raise Binary(f"{span.name}: a Git LFS pointer, not the data. Run `git lfs pull`.")
    newline = _newline(head, (named if format == "auto" else format) in _TABLES)
    form = Form(compression=form.compression, encoding=encoding, newline=newline)
    span = span if form == span.form else replace(span, form=form)
    if newline == "\r":
        head = b"".join(from_old_mac([head]))

    chosen = format if format != "auto" else _guess(span, head, named)
    if chosen in _TABLES:
        form = find_header(span, head, chosen, known)
        unsure = format == "auto" and form.delimiter == "\t" and len(form.header) > 1
        return replace(span, format="csv", form=replace(form, quotes_unsure=unsure))
    if chosen == "json" or (chosen == "jsonl" and format == "auto"):
        chosen = _json_layout(span, head, chosen == "jsonl", format == "json")
    return span if chosen == span.format else replace(span, format=chosen)


def _table_format(head: bytes, named: str | None) -> str | None:
    if head.startswith(b"PAR1") and (named not in TEXT_FORMATS or b"\0" in head):
        return "parquet"
    if head.startswith((FILE_MAGIC + b"\0\0", STREAM_MAGIC)):
        return "arrow"
    return named if named in ("parquet", "arrow") and not head.startswith(_POINTER) else None


def _newline(head: bytes, table: bool) -> str:
    first = re.search(rb"\r*+\n|\r++(?!\Z)", head[: head.find(b"\n") + 1 or None])
    if first is None or first[0].endswith(b"\n"):
        # Only if every line end is CRLF can those inside cells be taken for converted ones.
        return "\r\n" if table and first and head.count(b"\r\n") == head.count(b"\n") else "\n"
    # Excel for Mac ends rows with a return, and lines within a cell with a line feed.
    return "\r" if table or b"\n" not in head else "\n"


def _guess(span: Span, head: bytes, named: str | None) -> str:
    start = head.lstrip()
    if named == "lines" and isinstance(parse_json(start.partition(b"\n")[0]), dict):
        raise span.error(
            "the name says text, but the first line is a JSON object. "
            "Pass --format jsonl to read its fields, or --format lines to keep it as text."
        )
    if named:
        return named
    if not start or start.startswith((b"{", b"[")):
        return "jsonl"
    raise span.error(
        "its name and content do not tell the format. Pass --format csv or tsv for a table, "
        "or --format lines, paragraphs or files for plain text with a document in each."
    )


def _json_layout(span: Span, head: bytes, named_lines: bool, forced: bool) -> str:
    """A record a line ("jsonl"), one array ("json") or indented objects ("json-objects")."""
    head = head.lstrip()
    if not head.startswith((b"{", b"[")):
        return "jsonl"
    if head.startswith(b"{") and forced:
        return "json-objects"
    if head.startswith(b"[") and not head.partition(b"\n")[2].strip():
        head = b"[" + Stream(span).head(_LONG_HEAD).partition(b"[")[2]
    first, _, rest = head.partition(b"\n")
    first, rest = first.strip(), rest.strip()
    if named_lines and first != b"[" and _starts_with_line_record(rest):
        return "jsonl"  # Whatever is wrong with its first line
    if head.startswith(b"["):
        if not rest:
            return "jsonl" if named_lines and _is_one_record(parse_json(first)) else "json"
        if not isinstance(parse_json(first), Unreadable):
            return "jsonl" if not forced else "json"
        continued = first.endswith((b",", b"{")) or first == b"[" or rest.startswith((b",", b"]"))
        return "json" if continued or not named_lines else "jsonl"
    if not isinstance(parse_json(first), Unreadable):
        return "jsonl"
    spread = first == b"{" or (rest and not named_lines and not rest.startswith(b"{"))
    return "json-objects" if spread or _starts_with_object(head) else "jsonl"


def _starts_with_line_record(text: bytes) -> bool:
    line, _, rest = text.partition(b"\n")
    return isinstance(parse_json(line), dict) and not rest.lstrip().startswith((b"]", b","))


def _is_one_record(value: Any) -> bool:
    """A list of token ids or of messages, rather than of records."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, int) or (isinstance(first, dict) and bool({"role", "from"} & {*first}))


def _starts_with_object(head: bytes) -> bool:
    """One that spans lines, or that another follows on its line."""
    end = next(record_ends(head, array=False), 0)
    # Only the syntax matters here, so a faulty character must not hide it.
    first, rest = re.sub(rb"[\x80-\xff]", b"?", head[:end]), head[end:].lstrip(b" ")
    return not isinstance(parse_json(first), Malformed) and (b"\n" in first or rest[:1] == b"{")
