"""JSON whose records may span lines: one array, or objects one after another. Both are streamed."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

from packprep.pipeline.readers import limits
from packprep.pipeline.readers.base import Form, Reader, Records, Span, choose_cut
from packprep.pipeline.readers.decoding import RECORD_START
from packprep.pipeline.readers.json_records import Malformed, parse_all, parse_json, structure
from packprep.pipeline.readers.streams import Stream, Unbounded

_SPACE = re.compile(rb"(?:%b[ \t\r\n]*+)*+" % RECORD_START)
_CUT_OFF = "the file ends before the JSON array does. Download or write it again."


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


class _Parser:
    def __init__(self, span: Span, array: bool) -> None:
        self.span, self.array = span, array
        self.stream = Stream(span)
        self.lines = 0
        self.closed = False

    def batch(self, block: bytes) -> Records:
        try:
            places = self._in_array(block) if self.array else self._in_sequence(block)
        except Unbounded as error:
            raise self.span.error(str(error), self.lines + 1) from None
        values = parse_all([block[start:stop] for start, stop in places])
        lines, at = [], 0
        for (start, _), value in zip(places, values, strict=True):
            self.lines += block.count(b"\n", at, start)
            at = start
            lines.append(self.lines + 1)
            if isinstance(value, Malformed):
                raise self.span.error(value.cause, self.lines + 1 + value.line)
        self.lines += block.count(b"\n", at)
        return Records(
            values=values, lines=lines, lines_read=self.lines, bytes_read=self.stream.bytes_read
        )

    def _in_sequence(self, block: bytes) -> list[tuple[int, int]]:
        edges = [0, *record_ends(block, array=False)]
        places = [(_skip_space(block, start), stop) for start, stop in pairwise(edges)]
        if (rest := _skip_space(block, edges[-1])) < len(block):
            self._require_json(block, places)
            fault = parse_json(block[rest:])
            if not isinstance(fault, Malformed):
                fault = Malformed(getattr(fault, "cause", "not a JSON object. Remove it."))
            raise self._error(block, rest, fault)
        return places

    def _in_array(self, block: bytes) -> list[tuple[int, int]]:
        places, start = [], _skip_space(block, 0) + 1
        for end in record_ends(block, array=True):
            start = _skip_space(block, start)
            self.closed = block[end] == ord("]")
            # A comma before the closing bracket hides no record, so it is let pass.
            if start < end or not self.closed:
                places.append((start, end))
            start = end + 1
            if block[end] != ord(","):
                break
        else:
            return [*places, (_skip_space(block, start), len(block))]
        if self.closed and _skip_space(block, start) == len(block):
            return places
        self._require_json(block, places)
        cause = "text follows the end of the JSON array" if self.closed else "a stray '}'"
        at = _skip_space(block, start) if self.closed else start
        raise self._error(block, at, Malformed(f"not valid JSON ({cause}). Remove it."))

    def _require_json(self, block: bytes, places: list[tuple[int, int]]) -> None:
        """An earlier fault may have put the brackets out of step, and is then the one to name."""
        for start, stop in places:
            if isinstance(fault := parse_json(block[start:stop]), Malformed):
                raise self._error(block, start, fault)

    def _error(self, block: bytes, at: int, fault: Malformed) -> Exception:
        return self.span.error(fault.cause, self.lines + block.count(b"\n", 0, at) + fault.line + 1)


def _read(
    array: bool, span: Span, columns: Sequence[str] | None, batch_bytes: int
) -> Iterator[Records]:
    parser = _Parser(span, array)
    yield from map(parser.batch, parser.stream.blocks(partial(_cut, array), batch_bytes))
    if array and span.last and not parser.closed:
        raise span.error(_CUT_OFF, parser.lines + 1)


JSON_ARRAY = Reader(cut=partial(_cut, True), read=partial(_read, True))
JSON_OBJECTS = Reader(cut=partial(_cut, False), read=partial(_read, False))
