"""A file that is one JSON array of records, read without holding all of it."""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from packprep.errors import PackprepError
from packprep.pipeline.readers.base import Reader, Records, Span, Unreadable
from packprep.pipeline.readers.lines import explain
from packprep.pipeline.readers.streams import open_stream

_SPACE = re.compile(r"[ \t\r\n]*")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_raw_decode = json.JSONDecoder().raw_decode


class _Scanner:
    def __init__(self, path: str, stream: IO[bytes], block_bytes: int) -> None:
        self.path, self.stream, self.block_bytes = path, stream, block_bytes
        self.decoder = codecs.getincrementaldecoder("utf-8-sig")()
        self.text, self.at, self.line, self.passed = "", 0, 1, 0

    def fail(self, cause: str, at: int) -> PackprepError:
        line = self.line + self.text.count("\n", self.at, at)
        return PackprepError(f"{self.path}, line {line}: {cause}")

    def more(self) -> bool:
        # Doubling keeps the cost of a record that spans many blocks linear.
        block = self.stream.read(max(self.block_bytes, len(self.text) - self.at))
        try:
            self.text, self.at = self.text[self.at :] + self.decoder.decode(block, not block), 0
        except UnicodeDecodeError as error:
            self.line += error.object.count(b"\n", 0, error.start)
            raise self.fail(explain(error), len(self.text)) from error
        return bool(block)

    def move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.passed += to - self.at
        self.at = to

    def peek(self) -> str:
        while True:
            self.move(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self.more():
                return self.text[self.at : self.at + 1]

    def take(self, allowed: str) -> str:
        mark = self.peek()
        if not mark or mark not in allowed:
            found = repr(mark) if mark else "the end of the file"
            wanted = " or ".join(map(repr, allowed))
            raise self.fail(f"not valid JSON ({found} where {wanted} belongs). Mend it.", self.at)
        self.move(self.at + 1)
        return mark

    def value(self) -> Any:
        while True:
            try:
                value, end = _raw_decode(self.text, self.at)
                break
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                failure = self.fail(explain(error), error.pos)
                if not (cut and self.more()):
                    raise failure from error
            except (ValueError, RecursionError) as error:
                raise self.fail(explain(error), self.at) from error
        if _SURROGATE_ESCAPE.search(self.text, self.at, end):
            try:
                json.dumps(value, ensure_ascii=False).encode()
            except UnicodeEncodeError as error:
                value = Unreadable(explain(error))
        self.move(end)
        return value


def _whole(path: str, chunk_bytes: int) -> Iterator[tuple[int, int, int]]:
    size = Path(path).stat().st_size
    yield 0, size, size


def _read(span: Span, columns: Sequence[str] | None, batch_bytes: int) -> Iterator[Records]:
    with open_stream(span.path) as (stream, file):
        scanner = _Scanner(span.path, stream, batch_bytes)
        scanner.take("[")
        mark = scanner.take("]") if scanner.peek() == "]" else ","
        while mark == ",":
            values, lines, scanner.passed = [], [], 0
            while mark == "," and scanner.passed < batch_bytes:
                scanner.peek()
                lines.append(scanner.line)
                values.append(scanner.value())
                mark = scanner.take(",]")
            yield Records(
                values=values, lines=lines, lines_read=scanner.line, bytes_read=file.tell()
            )
        if scanner.peek():
            raise scanner.fail("text follows the end of the JSON array. Remove it.", scanner.at)


JSON_ARRAY = Reader(split=_whole, read=_read)
