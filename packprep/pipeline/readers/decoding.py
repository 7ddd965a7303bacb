r"""Bytes to text, for every reader. A file is cut into records as UTF-8, and each is decoded alone.

    b"\xef\xbb\xbfcaf\xc3\xa9" -> "café"        b"caf\xe9" -> a bad record

A byte order mark may start any record, since `cat` leaves one for each file. Elsewhere it is text.
"""

import codecs
import json
import re
from collections.abc import Iterable, Iterator

from packprep.errors import PackprepError
from packprep.pipeline.readers import limits
from packprep.pipeline.readers.base import Unreadable
from packprep.pipeline.readers.endings import format_by_name

_MARK = codecs.BOM_UTF8
# Begins a pattern that finds records before they are decoded.
RECORD_START = rb"(?:%b)*+" % _MARK
_ARCHIVE = re.compile(rb"(?s)PK\x03\x04|7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18|.{257}ustar(  )?\0")
_PEEK = 4096
_NOT_TEXT = re.compile("[\x01-\x08\x0e-\x19\udfff]")
# A lone zero, or a few that pad a field, is text. These are not: UTF-16 read as UTF-8, and the
# zeros that a crash or an unfinished download leaves.
_ZEROS = re.compile(r"(?m)(?:^|[^\0])\0[^\0]\0(?!\0)|\0{16}|^\0+\r?$")
# The flag would garble every file that is already right.
_ONLY_IF_ALL = "--encoding is for inputs that all have one encoding"

# An error stays one, as invalid UTF-8, until `decode` refuses its record. Python's own handlers
# lose the error, or raise on damaged UTF-16 and so take the later records with it.
_DEFER = "packprep.defer"
codecs.register_error(_DEFER, lambda error: ("\udfff", error.end))


class Binary(PackprepError):
    """The file is neither text nor a table. In a folder of source files that is no fault."""


def codec_of(name: str, head: bytes, given: str | None) -> str:
    """A file's mark outranks `given`, which is --encoding. `head` is its start, decompressed."""
    if _ARCHIVE.match(head):
        raise Binary(f"{name}: an archive or a workbook. Unpack it, or save it as CSV.")
    found, usual = json.detect_encoding(head), given or "utf-8"
    if found == "utf-8-sig":
        return "utf-8"
    if found in ("utf-16", "utf-32"):
        # These codecs keep the mark, whose bytes count where a file is cut into chunks.
        return f"{found}-le" if head.startswith(b"\xff") else f"{found}-be"
    text, size = _peek(head, usual), min(len(head), _PEEK)
    if "\0" not in text:
        return usual
    # Fixed-width exports leave a few zeros in text. Hindi in UTF-16 has few too, but is half tabs.
    zeros, breaks = text.count("\0"), len(re.findall(r"[\t-\r]", text))
    if zeros < size / 8 and zeros + breaks < size / 2 and not _NOT_TEXT.search(text):
        return usual
    # The four bytes that name UTF-16 also fit binary data, which decodes to control characters,
    # and text of the other byte order, which decodes to no space, line end or opening bracket.
    text = _peek(head, found) if found.startswith("utf-16") else ""
    if "\0" not in text and not _NOT_TEXT.search(text) and re.search(r"[ \r\n]|^[\[{]", text):
        return found
    if format_by_name(name) in ("jsonl", "json") and re.match(rb"\s*[\[{][^\0]", head):
        return usual  # Its damaged records are bad records.
    raise Binary(
        f"{name}: binary data in no format that packprep reads. If it is text, save it as UTF-8. "
        f"{_ONLY_IF_ALL}, such as utf-16-le or utf-16-be."
    )


def _peek(head: bytes, codec: str) -> str:
    return codecs.getincrementaldecoder(codec)(_DEFER).decode(head[:_PEEK])


def to_utf8(pieces: Iterable[bytes], codec: str) -> Iterator[bytes]:
    if codec == "utf-8":
        return iter(pieces)
    texts = codecs.iterdecode(pieces, codec, _DEFER)
    return (text.encode(errors="surrogatepass") for text in texts)


def head_as_utf8(head: bytes, codec: str) -> bytes:
    return b"".join(to_utf8([head], codec)).removeprefix(_MARK)


def not_blank(lines: list[bytes]) -> list[bool]:
    return [not (line.removeprefix(_MARK) or b" ").isspace() for line in lines]


def spell_out_invalid(data: bytes) -> bytes:
    r"""For names, never for documents: the byte 0xe9 becomes the four characters `\xe9`."""
    return data.decode(errors="backslashreplace").encode()


def decode(record: bytes | bytearray) -> str | Unreadable:
    if len(record) > limits.RECORD_BYTES:
        return limits.TOO_LARGE
    try:
        return record.decode().lstrip("\ufeff")
    except UnicodeDecodeError as error:
        bad = error.object[error.start : error.start + 2]
    if record.startswith(limits.LONG_LINE):
        return limits.TOO_LARGE
    if b"\xed\xa0" <= bad <= b"\xed\xbf":
        return Unreadable("a character is not valid in the file's encoding. Check --encoding.")
    return Unreadable(
        f"byte 0x{bad[0]:02x} is not valid UTF-8. If this whole file has another encoding, "
        f"convert it, as in `iconv -f cp1252 -t utf-8 OLD > NEW`. {_ONLY_IF_ALL}."
    )


def decode_text(record: bytes | bytearray) -> str | Unreadable:
    """For the formats in which no parser would notice binary data."""
    text = decode(record)
    if isinstance(text, str) and 0 in record and (_ZEROS.search(text) or _NOT_TEXT.search(text)):
        return Unreadable(
            "it holds zero bytes, as binary data, UTF-16 and the end of a damaged file do. "
            "Remove that part, or convert it to the encoding that the file starts in."
        )
    return text
