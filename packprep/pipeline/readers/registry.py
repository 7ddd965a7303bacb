"""The table of readers, and how a file's name and first bytes tell which one it needs.

To add a format, write a `Reader`, list it in `READERS`, and list its endings in `_ENDINGS`.
`_table_format` must know a binary format, or its files are refused. To let --format name one, add
it to that option's choices in options.py. If it holds records, list it in inputs/folders.py too.
"""

import codecs
import re
from collections.abc import Callable, Collection
from dataclasses import replace

from packprep.errors import PackprepError
from packprep.pipeline.readers import (
    arrow,
    csv,
    dataset,
    json,
    megatron,
    parquet,
    text,
    token_files,
)
from packprep.pipeline.readers.base import HEAD_BYTES, FileForm, Reader, Span
from packprep.pipeline.readers.text_stream import (
    ENCODING_HINT,
    MAGIC_BYTES,
    TextStream,
    compression_of,
    damaged_compression,
    encoding_of_mark,
    is_binary,
    returns_to_line_feeds,
    to_utf8,
)
from packprep.storage.paths import split_query

# Of those that find all their files, the first is taken.
TOKEN_READERS: dict[str, token_files.TokenFileReader] = {
    "megatron": megatron.MegatronReader(),
    "masked datatrove": token_files.DatatroveReader(masked=True),
    "datatrove": token_files.DatatroveReader(),
    "masked olmo": token_files.OlmoReader(masked=True),
    "olmo": token_files.OlmoReader(),
}
READERS: dict[str, Reader] = {
    "jsonl": json.JsonLinesReader(),
    "json": json.JsonArrayReader(),
    "json-objects": json.JsonObjectsReader(),
    "csv": csv.CsvReader(),
    "lines": text.TextLinesReader(),
    "paragraphs": text.ParagraphReader(),
    "files": text.WholeFileReader(),
    "parquet": parquet.ParquetReader(),
    "arrow": arrow.ArrowReader(),
    **TOKEN_READERS,
    # The records of a Python iterable are first copied to a file of JSON Lines.
    "python": json.JsonLinesReader(unit="record"),
    dataset.DATASET_FORMAT: dataset.DatasetReader(with_tokens=True),
    dataset.LENGTHS_FORMAT: dataset.DatasetReader(with_tokens=False),
}
PLAIN_TEXT_FORMATS = ("lines", "paragraphs", "files")
# A file that starts with one of these is a table, whose columns are usually compressed.
TABLE_MAGICS = (parquet.MAGIC, arrow.FILE_MAGIC)

_PROSE_ENDINGS = "md markdown mdx rst adoc org tex html htm xml"
_CODE_ENDINGS = (
    "css scss py pyi pyx c h cc cpp cxx hh hpp cu cuh rs go java kt scala cs fs swift m mm js jsx "
    "mjs ts tsx vue svelte rb php pl pm lua r jl hs ml ex exs erl clj lisp el scm dart zig nim f "
    "f90 asm s v sv vhd sol lean sql sh bash zsh ps1 bat cmake proto toml yaml yml ini"
)
_ENDINGS = {
    "jsonl": "jsonl ndjson jsonlines ldjson",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv tab",
    "parquet": "parquet pq",
    "arrow": "arrow arrows feather ipc",
    "lines": "txt text",
    "files": f"{_PROSE_ENDINGS} {_CODE_ENDINGS}",
}
_FORMAT_OF_ENDING = {ending: format for format in _ENDINGS for ending in _ENDINGS[format].split()}
_COMPRESSED_ENDINGS = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

# No flag reads files with these endings.
_WORKBOOK_ENDINGS = ("xls", "xlsx", "xlsm", "xlsb", "ods")
ARCHIVE_ENDINGS = ("zip", "tar", "tgz", "7z", "rar", "lz4", "avro", "orc", *_WORKBOOK_ENDINGS)
TYPESET_ENDINGS = ("pdf", "doc", "docx", "odt", "rtf", "epub")
_UNPACK = "Unpack or convert it, and give the result in its place."

# These are the starts of zip, 7z, rar, lz4 and tar files. A workbook is a zip file.
_ARCHIVE = re.compile(rb"(?s)PK\x03\x04|7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18|.{257}ustar(  )?\0")
_LFS_POINTER = b"version https://git-lfs."


class BinaryFileError(PackprepError):
    """The file is neither text nor a table. In a folder of source files that is no fault."""


def detect_format(
    file: Span, head: bytes, requested: str, encoding: str | None, known_names: Collection[str]
) -> Span:
    """`file` with the format and the form that it has.

    `head` is the start of the stored file. `requested` and `encoding` are the values of --format
    and --encoding, and `known_names` are the column names by which a CSV header is recognised.
    """
    compression = compression_of(head)
    if compression:
        file = replace(file, form=FileForm(compression=compression))
        head = bytes(TextStream(file).head(HEAD_BYTES))
    elif len(head) < MAGIC_BYTES and has_compressed_ending(file.name):
        raise damaged_compression(file, f"it has only {len(head)} bytes")

    named = format_by_name(file.name)
    table_format = _table_format(head, named)
    if table_format and requested != "files":
        return replace(file, format=table_format)

    encoding = _text_encoding(file, head, encoding or "utf-8")
    head = b"".join(to_utf8([head], encoding)).removeprefix(codecs.BOM_UTF8)
    if head.startswith(_LFS_POINTER):
        raise BinaryFileError(f"{file.name}: a Git LFS pointer, not the data. Run `git lfs pull`.")
    format = named if requested == "auto" else requested
    newline = _detect_newline(head, is_csv=format in csv.DELIMITERS)
    if newline == "\r":
        head = b"".join(returns_to_line_feeds([head]))
    form = FileForm(compression=compression, encoding=encoding, newline=newline)
    # `replace` is slow enough to count in a folder of 100,000 files, so it is spared if it can be.
    if form != file.form:
        file = replace(file, form=form)

    if requested == "auto" or format is None:
        format = _text_format(file, head, named)
    if format in csv.DELIMITERS:
        form = csv.find_header(file, head, format, known_names)
        is_guessed = requested == "auto" and form.delimiter == "\t" and len(form.header) > 1
        return replace(file, format="csv", form=replace(form, quoting_is_guessed=is_guessed))
    if format == "json" or (format == "jsonl" and requested == "auto"):
        format = json.detect_layout(
            file, head, expects_lines=format == "jsonl", forced=requested == "json"
        )
    return file if format == file.format else replace(file, format=format)


def _table_format(head: bytes, named: str | None) -> str | None:
    # A text may start with Parquet's four letters too, but it holds no zeros.
    if head.startswith(parquet.MAGIC) and (named not in PLAIN_TEXT_FORMATS or b"\0" in head):
        return "parquet"
    if head.startswith((arrow.FILE_MAGIC + b"\0\0", arrow.STREAM_MAGIC)):
        return "arrow"
    # A file that only has a table's name goes to that reader, which says what is wrong with it.
    if named in ("parquet", "arrow") and not head.startswith(_LFS_POINTER):
        return named
    return None


def _text_encoding(file: Span, head: bytes, default: str) -> str:
    """The encoding that a byte order mark names, or else `default` if the file is text in that."""
    if _ARCHIVE.match(head):
        fix = how_to_convert(file.name) or _UNPACK
        raise BinaryFileError(f"{file.name}: an archive, a workbook or the like. {fix}")
    marked = encoding_of_mark(head)
    if marked or not is_binary(head, default):
        return marked or default
    # In a file that starts as JSON, zeros only spoil the records that they lie in.
    if format_by_name(file.name) in ("jsonl", "json") and re.match(rb"\s*[\[{][^\0]", head):
        return default
    fix = how_to_convert(file.name) or (
        f"If it is text, save it as UTF-8. {ENCODING_HINT}, such as utf-16-le or utf-16-be."
    )
    raise BinaryFileError(f"{file.name}: binary data in no format that packprep reads. {fix}")


def _detect_newline(head: bytes, is_csv: bool) -> str:
    line, line_feed, _ = head.partition(b"\n")
    first_end = re.search(rb"\r*+\n|\r++(?!\Z)", line + line_feed)
    if first_end is None:
        return "\n"
    if first_end[0].endswith(b"\r"):
        # Excel for Mac ends rows with a return, and the lines within a cell with a line feed.
        return "\r" if is_csv or not line_feed else "\n"
    # Only if every line end is CRLF can those inside cells be taken for converted ones.
    return "\r\n" if is_csv and head.count(b"\r\n") == head.count(b"\n") else "\n"


def _text_format(file: Span, head: bytes, named: str | None) -> str:
    """The format of a text file for which no --format was passed."""
    head = head.lstrip()
    if named == "lines" and isinstance(json.parse_record(head.partition(b"\n")[0]), dict):
        raise file.error(
            "the name says text, but the first line is a JSON object. "
            "Pass --format jsonl to read its fields, or --format lines to keep it as text."
        )
    if named:
        return named
    conversion = how_to_convert(file.name)
    if conversion:
        raise file.error(f"packprep does not read this format. {conversion}")
    if not head or head.startswith((b"{", b"[")):
        return "jsonl"
    raise file.error(
        "its name and content do not tell the format. Pass --format csv or tsv for a table, "
        "or --format lines, paragraphs or files for plain text with a document in each."
    )


# What a name says


def token_format(path: str, exists: Callable[[str], bool]) -> str | None:
    """The format of a token file, if the path is one and its index lies beside it."""
    for format, reader in TOKEN_READERS.items():
        if path.endswith(reader.ending):
            companions = reader.companions(path)
            if path not in companions and all(map(exists, companions)):
                return format
    return None


def companions_of(path: str, format: str) -> list[str]:
    """The other files that are read with this one. Only a token file has any."""
    return TOKEN_READERS[format].companions(path) if format in TOKEN_READERS else []


def format_by_name(name: str) -> str | None:
    """The format that a path's or a URL's ending suggests: "a.NDJSON.gz" -> "jsonl"."""
    return _FORMAT_OF_ENDING.get(ending_of(name))


def how_to_convert(name: str) -> str | None:
    """What to do with a file whose ending says that it cannot be read as it is."""
    ending = ending_of(name)
    if ending in _WORKBOOK_ENDINGS:
        return "Save each sheet as CSV UTF-8, and give those files in its place."
    if ending in TYPESET_ENDINGS:
        return "Convert it to text, and give that in its place."
    return _UNPACK if ending in ARCHIVE_ENDINGS else None


def ending_of(name: str) -> str:
    """The ending below any compression, in lower case: "a.CSV.gz" -> "csv", and "a" -> ""."""
    _, dot, ending = uncompressed_name(name).rpartition("/")[2].rpartition(".")
    return ending.lower() if dot else ""


def uncompressed_name(name: str) -> str:
    """The name without the ending of its compression, and without a URL's query."""
    name = split_query(name)[0]
    return name.rpartition(".")[0] if has_compressed_ending(name) else name


def has_compressed_ending(name: str) -> bool:
    """Whether the name ends like a compressed file's."""
    return split_query(name)[0].lower().endswith(_COMPRESSED_ENDINGS)


def is_prose(name: str) -> bool:
    """Whether the name is that of marked-up text, such as Markdown or HTML."""
    return ending_of(name) in _PROSE_ENDINGS.split()


def is_code(name: str) -> bool:
    """Whether the name is that of a program's source or configuration."""
    return format_by_name(name) == "files" and not is_prose(name)
