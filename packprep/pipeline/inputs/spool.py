"""Divides what cannot be read from the middle, by reading it through once.

Plain text is only scanned for the ends of its records. The rest is copied to plain pieces.
"""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from packprep.pipeline.inputs.listing import absolute
from packprep.pipeline.inputs.source import Source
from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.readers import READERS
from packprep.pipeline.readers.base import BATCH_BYTES, END, Form, Span
from packprep.pipeline.readers.streams import Stream
from packprep.pipeline.runtime.work import DRAFTS, INPUT, RECEIPT, fingerprint, make_folder
from packprep.storage.paths import Location, Url, write_whole


class Draft:
    """A local file that becomes a working file whole, or not at all."""

    def __init__(self, work: Location) -> None:
        self.work = work
        folder = None if isinstance(work, Url) else str(make_folder(work / DRAFTS))
        descriptor, name = tempfile.mkstemp(prefix="packprep-", dir=folder)
        os.close(descriptor)
        self.path = Path(name)

    def keep(self, name: str) -> str:
        target = make_folder(self.work / INPUT) / name
        if isinstance(target, Url):
            target.upload(self.path)
        else:
            # Workers on a cluster may run as another user.
            self.path.chmod(target.parent.stat().st_mode & 0o666)
            self.path.replace(target)
        return absolute(str(target))

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, *_: object) -> None:
        self.path.unlink(missing_ok=True)


def divide(source: Source, span: Span, size: int, work: Location, advance: Advance) -> list[Span]:
    """Spans of about `size` bytes that hold the records of `span`. They are kept for resuming."""
    name = fingerprint([source, span, size])
    index = make_folder(make_folder(work / INPUT) / name) / RECEIPT
    if index.exists():
        advance(span.bytes)
        return msgspec.json.decode(index.read_bytes(), type=list[Span])
    names = (f"{name}/{number}" for number in range(END))
    if READERS[span.format].cut:
        spans = list(_divide_text(span, size, work, names, advance))
    else:
        spans = list(_divide_table(span, source.wanted, size, work, names, advance))
    spans = [replace(part, last=part is spans[-1]) for part in spans]
    write_whole(index, msgspec.json.encode(spans))
    return spans


def _divide_text(
    span: Span, size: int, work: Location, names: Iterator[str], advance: Advance
) -> Iterator[Span]:
    stream, cut = Stream(span), READERS[span.format].cut
    assert cut is not None
    # Blocks stay small, however large the pieces, since several files may be divided at once.
    blocks = stream.blocks(cut, min(max(size // 4, 1), BATCH_BYTES))
    newline = "\n" if span.form.newline == "\r" else span.form.newline
    plain = replace(span.form, compression=None, encoding="utf-8", newline=newline)
    start = stop = lines = reported = 0

    def piece(block: bytes) -> Iterator[bytes]:
        nonlocal stop, lines, reported
        while block:
            stop, lines = stop + len(block), lines + block.count(b"\n")
            advance(stream.bytes_read - reported)
            reported = stream.bytes_read
            yield block
            block = next(blocks, b"") if stop - start < size else b""

    for first in blocks:
        start, part = stop, replace(span, form=plain, lines_before=lines)
        if span.form.plain:
            yield replace(part, start=start, bytes=sum(map(len, piece(first))), stop=stop)
            continue
        with Draft(work) as draft:
            with draft.path.open("wb") as file:
                file.writelines(piece(first))
            path = draft.keep(next(names))
        yield replace(part, path=path, start=0, stop=END, bytes=stop - start)


def _divide_table(
    span: Span,
    columns: Sequence[str] | None,
    size: int,
    work: Location,
    names: Iterator[str],
    advance: Advance,
) -> Iterator[Span]:
    import pyarrow as pa

    read, left = READERS[span.format].steps, span.bytes
    assert read is not None
    steps = read(span, columns, min(max(size // 4, 1), BATCH_BYTES))
    for first in steps:
        with Draft(work) as draft:
            with draft.path.open("wb") as file, pa.ipc.new_stream(file, first.schema) as writer:
                step: Any = first
                while step is not None:
                    writer.write_batch(step)
                    step = next(steps, None) if file.tell() < size else None
            written = draft.path.stat().st_size
            path = draft.keep(next(names))
        advance(min(written, left))
        left -= min(written, left)
        yield replace(
            span, path=path, format="arrow", form=Form(), start=0, stop=END, bytes=written
        )
    advance(left)
