"""JSON in its three layouts: a record on each line, one array, and objects one after another.

No file is parsed whole. Where records may span lines, the brackets and commas outside strings tell
where each one ends, and the file is cut there:

    [{"a": 1}|, {"a": 2}|]          {"a": 1}|{"a": 2}|
"""

import gc
import json
import re
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np

from packprep.pipeline.readers.base import MAX_RECORD_BYTES, TOO_LARGE, Span, Unreadable
from packprep.pipeline.readers.text_stream import (
    RECORD_START,
    BlockReader,
    LineReader,
    ParsedLines,
    TextStream,
    choose_cut,
    decode,
)

# A parsed value takes up to 100 bytes of memory, however short its text is.
MAX_VALUES = 10_000_000
# This is well below Python's recursion limit, so no outcome depends on the caller's stack.
MAX_DEPTH = 200
TOO_MANY = Unreadable(f"the record holds over {MAX_VALUES:,} JSON values, the limit. Split it.")
TOO_DEEP = Unreadable(
    f"the JSON is nested too deeply (the limit is {MAX_DEPTH} levels). Flatten the record."
)

_parse_fast = msgspec.json.Decoder().decode
_parse_all = msgspec.json.Decoder().decode_lines
_parse_keys = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode_lines
# In lines with fewer bytes than this, lists of numbers are parsed sooner than arrays.
_WORTH_ARRAYS = 512
_SPACE = re.compile(rb"(?:%b[ \t\r\n]*+)*+" % RECORD_START)
# A first line that starts like an array is followed this far to tell the file's layout.
_LONG_HEAD_BYTES = 4 << 20

# `_scan` translates each byte to one of these classes, or to 0.
_QUOTE, _COMMA, _OPEN, _CLOSE = 1, 2, 3, 4
_CLASSES = {'"': _QUOTE, ",": _COMMA, "[": _OPEN, "{": _OPEN, "]": _CLOSE, "}": _CLOSE}
_CLASS_OF_BYTE = bytes(_CLASSES.get(chr(byte), 0) for byte in range(256))
_DEPTH_CHANGE_OF_CLASS = np.array([0, 0, 0, 1, -1])
_SCAN_BYTES = 1 << 18


@dataclass(frozen=True)
class InvalidJson(Unreadable):
    """A record with a syntax error, after which it is unsure where the record ends."""

    # This many of the record's lines come before the error.
    lines_before: int = 0


_CUT_OFF = InvalidJson("the file ends before the JSON array does. Download or write it again.")
_STRAY_BRACE = InvalidJson("not valid JSON (a stray '}'). Remove it.")
_AFTER_END = InvalidJson("not valid JSON (text follows the end of the JSON array). Remove it.")


class JsonLinesReader(LineReader):
    """Reads JSON Lines. A syntax error costs only its line."""

    def __init__(self, unit: str = "line") -> None:
        self.unit = unit

    def parse_lines(self, lines: list[bytes]) -> list[Any]:
        return _parse_records(lines)

    def parse_at_once(self, span: Span, block: bytes, first_line: int) -> ParsedLines | None:
        # The parser takes any white space for the end of a record. But no value can hold a line
        # feed between two objects, so if all lines meet like that, each has at least one record.
        text = np.frombuffer(block, np.uint8)
        breaks = np.flatnonzero(text[:-1] == ord("\n"))
        if not block.startswith(b"{") or (text[breaks + 1] != ord("{")).any():
            return None
        line_ends = breaks - (text[breaks - 1] == ord("\r"))
        if (text[line_ends - 1] != ord("}")).any():
            return None
        wants_arrays = span.number_lists and len(block) > _WORTH_ARRAYS * (len(breaks) + 1)
        try:
            values = _parse_with_arrays(block, span) if wants_arrays else _parse_all(block)
        except (ValueError, RecursionError):
            return None
        # Every level of nesting takes two bytes.
        may_be_deep = np.diff(breaks, prepend=0, append=len(block)).max() > 2 * MAX_DEPTH
        if len(values) != len(breaks) + 1 or (may_be_deep and _is_too_deep(values)):
            return None
        return ParsedLines(values, range(first_line, first_line + len(values)), len(values))


class _BlockContents(NamedTuple):
    """The start and stop of each record in a block, and the fault that follows them, if any."""

    records: list[tuple[int, int]]
    rest_start: int
    fault: InvalidJson | None


class _MultilineReader(BlockReader):
    """Reads JSON whose records may span lines. A syntax error hides the rest, so it is raised."""

    @abstractmethod
    def find_records(self, stream: TextStream, block: bytes) -> _BlockContents:
        """Locates the block's records, without parsing them."""

    def parse(self, stream: TextStream, block: bytes) -> tuple[list[Any], list[int]]:
        records, rest_start, fault = self.find_records(stream, block)
        values = _parse_records([block[start:stop] for start, stop in records])
        starts = [start for start, _ in records]
        lines = stream.count_lines(block, [*starts, rest_start])
        # An error in a record can put the brackets out of step, so it is named before `fault`.
        for line, value in zip(lines, [*values, fault], strict=True):
            if isinstance(value, InvalidJson):
                raise stream.span.error(value.cause, line + value.lines_before)
        return values, lines[:-1]


class JsonArrayReader(_MultilineReader):
    """Reads the elements of one array. A block starts with its opening bracket, or a comma."""

    def find_cut(self, stream: TextStream, text: bytearray, size: int) -> int:
        ends = _record_ends(stream, text, in_array=True)
        return choose_cut((end for end in ends if text[end] == ord(",")), size)

    def find_records(self, stream: TextStream, block: bytes) -> _BlockContents:
        records = []
        bracket_or_comma = _skip_space(block, 0)
        start = _skip_space(block, bracket_or_comma + 1)
        for end in _record_ends(stream, block, in_array=True):
            closes_array = block[end] == ord("]")
            # A comma before the closing bracket hides no record, so it is let pass.
            if start < end or not closes_array:
                records.append((start, end))
            start = _skip_space(block, end + 1)
            if block[end] == ord("}"):
                return _BlockContents(records, end, _STRAY_BRACE)
            if closes_array:
                return _BlockContents(records, start, _AFTER_END if start < len(block) else None)
        records.append((start, len(block)))
        return _BlockContents(records, len(block), _CUT_OFF if stream.at_end else None)


class JsonObjectsReader(_MultilineReader):
    """Reads objects that follow one another, as `jq` writes them."""

    def find_cut(self, stream: TextStream, text: bytearray, size: int) -> int:
        return choose_cut(_record_ends(stream, text, in_array=False), size)

    def find_records(self, stream: TextStream, block: bytes) -> _BlockContents:
        edges = [0, *_record_ends(stream, block, in_array=False)]
        records = [(_skip_space(block, start), stop) for start, stop in pairwise(edges)]
        rest_start = _skip_space(block, edges[-1])
        if rest_start == len(block):
            return _BlockContents(records, rest_start, None)
        rest = parse_record(block[rest_start:])
        if not isinstance(rest, Unreadable):
            rest = Unreadable("not a JSON object. Remove it.")
        fault = rest if isinstance(rest, InvalidJson) else InvalidJson(rest.cause)
        return _BlockContents(records, rest_start, fault)


# Parsing records


def _parse_records(records: list[bytes]) -> list[Any]:
    """The same as `parse_record` for each record, with the limit on depth, and much faster."""
    values = _parse_if_all_are_sound(records)
    if values is not None and not _is_too_deep(values):
        return values
    values = list(map(parse_record, records))
    if not _is_too_deep([value for value in values if isinstance(value, list | dict)]):
        return values
    return [
        TOO_DEEP if isinstance(value, list | dict) and _is_too_deep([value]) else value
        for value in values
    ]


def _parse_if_all_are_sound(records: list[bytes]) -> list[Any] | None:
    # Every value takes at least a byte, so a short record cannot hold too many.
    if max(map(len, records), default=0) > MAX_VALUES:
        return None
    try:
        return list(map(_parse_fast, records))
    except (ValueError, RecursionError):
        return None


def _parse_with_arrays(block: bytes, span: Span) -> list[Any]:
    """Parses lines of objects, without making a Python object for each of their token ids."""
    records: list[dict[str, Any]] = _parse_keys(block)
    for record in records:
        for key, unparsed in record.items():
            parse = _parse_numbers if key in span.number_lists else _parse_fast
            record[key] = parse(bytes(unparsed))
    return records


def _parse_numbers(text: bytes) -> Any:
    """The value of valid JSON, as an array if it is a flat list of whole numbers."""
    if text[-2:-1].isdigit() and text.translate(None, b"0123456789-, ") == b"[]":
        numbers = np.fromstring(text[1:-1], np.int64, sep=",")
        if numbers.max() < 2**63 - 1:  # NumPy gives this for any number that is too large.
            return numbers
    return _parse_fast(text)


def parse_record(record: bytes) -> Any:
    """The record's value, or an `Unreadable` that says what is wrong with it."""
    if len(record) > MAX_VALUES:
        refusal = _exceeded_limit(record)
        if refusal:
            return refusal
    try:
        return _parse_fast(record)
    except (ValueError, RecursionError):
        pass
    text = decode(record.rstrip())
    if isinstance(text, Unreadable):
        return text
    # Python's parser takes NaN and Infinity, which Python's writer emits, and explains faults best.
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False).encode()  # This raises on a lone surrogate.
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        message = f"not valid JSON ({cause} at column {error.colno}). Mend the record."
        return InvalidJson(message, lines_before=error.lineno - 1)
    except UnicodeEncodeError as error:
        half = ord(error.object[error.start])
        return Unreadable(f"\\u{half:04x} is half of a surrogate pair, not a character. Remove it.")
    except RecursionError:
        return TOO_DEEP
    except ValueError:
        return Unreadable("a number has thousands of digits. Make it a string.")
    return value


def _is_too_deep(values: list[Any]) -> bool:
    # `get_referents` gives the children of all values in one call, far faster than a loop would.
    for _ in range(MAX_DEPTH):
        values = gc.get_referents(*values)
        if not values:
            return False
    return any(isinstance(value, list | dict) for value in values)


def _exceeded_limit(record: bytes) -> Unreadable | None:
    """Checks a huge record against the limits without parsing it."""
    if len(record) > MAX_RECORD_BYTES:
        return TOO_LARGE
    values = 0
    for punctuation in _scan(record):
        # A value follows each comma and each opening bracket.
        values += int(np.count_nonzero(punctuation.depth_changes >= 0))
        if values > MAX_VALUES:
            return TOO_MANY
        if punctuation.depths.max(initial=0) > MAX_DEPTH:
            return TOO_DEEP
    return None


# Finding where records end


class _Punctuation(NamedTuple):
    """Brackets and commas outside strings. A comma changes the depth by 0."""

    offsets: np.ndarray
    depth_changes: np.ndarray
    # These are the depths after the changes.
    depths: np.ndarray


def _scan(text: bytes | bytearray, depth: int = 0) -> Iterator[_Punctuation]:
    """The punctuation of `text`, a stretch at a time so that the arrays stay small."""
    start = 0
    quotes_before = 0
    while start < len(text):
        stretch = text[start : start + _SCAN_BYTES]
        if b"\\" in stretch:
            # Once the escapes are blanked out, every quote opens or closes a string.
            stretch = stretch.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        classes = np.frombuffer(stretch.translate(_CLASS_OF_BYTE), np.uint8)
        offsets = np.flatnonzero(classes > 0)
        classes = classes[offsets]
        is_quote = classes == _QUOTE
        after_even_quotes = (quotes_before + np.cumsum(is_quote)) & 1 == 0
        outside_strings = after_even_quotes & ~is_quote
        changes = _DEPTH_CHANGE_OF_CLASS[classes[outside_strings]]
        yield _Punctuation(start + offsets[outside_strings], changes, depth + np.cumsum(changes))

        quotes_before += int(np.count_nonzero(is_quote))
        depth += int(changes.sum())
        start += len(stretch)
        if stretch.endswith(b"\\"):
            start += 1  # The backslash escapes the next byte.


def _record_ends(stream: TextStream, text: bytes | bytearray, in_array: bool) -> Iterator[int]:
    """Where records end: after an object, or at the comma or bracket that follows an element."""
    starts_inside_array = in_array and text.startswith(b",")
    found_any = False
    since_last_end = 0
    for offsets, changes, depths in _scan(text, depth=1 if starts_inside_array else 0):
        closes_outermost = (changes < 0) & (depths == 0)
        if in_array:
            separates_elements = (changes == 0) & (depths == 1)
            ends = offsets[separates_elements | closes_outermost]
        else:
            ends = offsets[closes_outermost] + 1
        ends = ends[ends > 0]
        yield from ends.tolist()

        if len(ends):
            found_any = True
            since_last_end = 0
        else:
            since_last_end += len(offsets)
        # A record with this much punctuation is past the limit, so its end is not looked for.
        if since_last_end > 2 * MAX_VALUES:
            if found_any:
                return
            raise stream.error_in_first_record(TOO_MANY.cause, text)


def _skip_space(block: bytes, offset: int) -> int:
    return _SPACE.match(block, offset).end()  # type: ignore[union-attr]


# Telling the layouts apart


def detect_layout(span: Span, head: bytes, expects_lines: bool, forced: bool) -> str:
    """The format of a JSON file: "jsonl", "json" for an array, or "json-objects".

    Names often mislead, so the content decides. `expects_lines` settles what the content leaves
    open, and `forced` says that the user passed --format json.
    """
    head = head.lstrip()
    if head.startswith(b"{"):
        if forced or _has_multiline_objects(span, head, expects_lines):
            return "json-objects"
    elif head.startswith(b"[") and _is_one_array(span, head, expects_lines, forced):
        return "json"
    return "jsonl"


def _has_multiline_objects(span: Span, head: bytes, expects_lines: bool) -> bool:
    first_line, rest = _split_first_line(head)
    if expects_lines and _starts_with_record_on_a_line(rest):
        return False
    if not isinstance(parse_record(first_line), Unreadable):
        return False
    if first_line == b"{" or (rest and not expects_lines and not rest.startswith(b"{")):
        return True
    # The first line is broken, unless a sound object runs past its end or another one shares it.
    end = next(_record_ends(TextStream(span), head, in_array=False), 0)
    # Only the syntax matters here, so a faulty character must not hide it.
    first_object = re.sub(rb"[\x80-\xff]", b"?", head[:end])
    if isinstance(parse_record(first_object), InvalidJson):
        return False
    return b"\n" in first_object or head[end:].lstrip(b" ").startswith(b"{")


def _is_one_array(span: Span, head: bytes, expects_lines: bool, forced: bool) -> bool:
    """Whether a file that starts with a bracket is one array, rather than a list on each line."""
    first_line, rest = _split_first_line(head)
    if not rest:
        long_head = b"[" + TextStream(span).head(_LONG_HEAD_BYTES).partition(b"[")[2]
        first_line, rest = _split_first_line(long_head)
    if expects_lines and first_line != b"[" and _starts_with_record_on_a_line(rest):
        return False
    if not rest:
        return not (expects_lines and _is_one_record(parse_record(first_line)))
    if not isinstance(parse_record(first_line), Unreadable):
        return forced
    goes_on = first_line == b"[" or first_line.endswith((b",", b"{"))
    return goes_on or rest.startswith((b",", b"]")) or not expects_lines


def _split_first_line(text: bytes) -> tuple[bytes, bytes]:
    first_line, _, rest = text.partition(b"\n")
    return first_line.strip(), rest.strip()


def _starts_with_record_on_a_line(text: bytes) -> bool:
    """A sound second line shows JSON Lines, whatever is wrong with the first."""
    line, _, rest = text.partition(b"\n")
    return isinstance(parse_record(line), dict) and not rest.lstrip().startswith((b"]", b","))


def _is_one_record(value: Any) -> bool:
    """Whether this is a list of token ids or of messages, rather than a list of records."""
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, dict):
        return "role" in first or "from" in first
    return isinstance(first, int)
