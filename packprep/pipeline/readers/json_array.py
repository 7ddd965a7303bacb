"""JSON whose records may span lines: one array, or objects one after another.

Neither is parsed whole. Brackets and commas tell where records end: `[{"a": 1}|, {"a": 2}|]`.
"""

import re
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from packprep.pipeline.readers import limits
from packprep.pipeline.readers.base import Form, Parsed, choose_cut
from packprep.pipeline.readers.decoding import RECORD_START
from packprep.pipeline.readers.json_records import Malformed, parse_all, parse_json, structure
from packprep.pipeline.readers.streams import Stream, Unbounded, block_reader

_SPACE = re.compile(rb"(?:%b[ \t\r\n]*+)*+" % RECORD_START)
_CUT_OFF = Malformed("the file ends before the JSON array does. Download or write it again.")
_STRAY_BRACE = Malformed("not valid JSON (a stray '}'). Remove it.")
_AFTER_END = Malformed("not valid JSON (text follows the end of the JSON array). Remove it.")

# Each record's start and stop, where the rest of the block starts, and what is wrong with that
_Layout = tuple[list[tuple[int, int]], int, Malformed | None]


def record_ends(data: bytes | bytearray, array: bool) -> Iterator[int]:
    """Where records end. In an array that is before a comma, which then starts the next block."""
    base, marks, found = int(array and data.startswith(b",")), 0, False
    for places, steps, depths in structure(data):
        depths += base
        if array:
            ends = places[((steps == 0) & (depths == 1)) | ((steps < 0) & (depths == 0))]
        else:
            ends = places[(steps < 0) & (depths == 0)] + 1
        yield from (ends := ends[ends > 0]).tolist()
        marks, found = (0, True) if len(ends) else (marks + len(places), found)
        if marks > 2 * limits.JSON_VALUES:
            if found:
                return
            raise Unbounded(limits.TOO_MANY.cause)


def _cut(array: bool, data: bytearray, size: int, form: Form) -> int:
    ends = record_ends(data, array)
    return choose_cut((end for end in ends if not array or data[end] == ord(",")), size)


def _skip_space(block: bytes, at: int) -> int:
    return _SPACE.match(block, at).end()  # type: ignore[union-attr]


def _in_sequence(block: bytes) -> _Layout:
    edges = [0, *record_ends(block, array=False)]
    places = [(_skip_space(block, start), stop) for start, stop in pairwise(edges)]
    if (rest := _skip_space(block, edges[-1])) == len(block):
        return places, rest, None
    if not isinstance(fault := parse_json(block[rest:]), Malformed):
        fault = Malformed(getattr(fault, "cause", "not a JSON object. Remove it."))
    return places, rest, fault


def _in_array(block: bytes, at_end: bool) -> _Layout:
    places, start = [], _skip_space(block, _skip_space(block, 0) + 1)
    for end in record_ends(block, array=True):
        # A comma before the closing bracket hides no record, so it is let pass.
        if start < end or block[end] != ord("]"):
            places.append((start, end))
        start = _skip_space(block, end + 1)
        if block[end] == ord("}"):
            return places, end, _STRAY_BRACE
        if block[end] == ord("]"):
            return places, start, _AFTER_END if start < len(block) else None
    return [*places, (start, len(block))], len(block), _CUT_OFF if at_end else None


def _parse(array: bool, stream: Stream, block: bytes) -> Parsed:
    try:
        places, rest, fault = _in_array(block, stream.at_end) if array else _in_sequence(block)
    except Unbounded as error:
        raise stream.span.error(str(error), stream.lines_read + 1) from None
    values = parse_all([block[start:stop] for start, stop in places])
    lines = stream.count_lines(block, [*(start for start, _ in places), rest])
    # A fault in a record may put the brackets out of step, so it is the one to name.
    for line, value in zip(lines, [*values, fault], strict=True):
        if isinstance(value, Malformed):
            raise stream.span.error(value.cause, line + value.line)
    return values, lines[:-1]


JSON_ARRAY = block_reader(partial(_cut, True), partial(_parse, True))
JSON_OBJECTS = block_reader(partial(_cut, False), partial(_parse, False))
