"""Divides what cannot be read from the middle, by reading it through once.

Plain text is only scanned for the ends of its records. The rest is copied to plain pieces.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from packprep.pipeline.inputs.source import Source
from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.readers import READERS
from packprep.pipeline.readers.base import BATCH_BYTES, END, Form, Span
from packprep.pipeline.readers.streams import Stream
from packprep.pipeline.runtime.seals import seal
from packprep.pipeline.runtime.work import INPUT, RECEIPT, draft_folder, fingerprint, make_folder
from packprep.storage.paths import Location, move, write_whole


def divide(source: Source, span: Span, size: int, work: Location, advance: Advance) -> list[Span]:
    """Spans of about `size` bytes that hold the records of `span`. They are kept for resuming."""
    folder = make_folder(make_folder(work / INPUT) / fingerprint([source, span, size]))
    index = folder / RECEIPT
    if index.exists():
        advance(span.bytes)
        return msgspec.json.decode(index.read_bytes(), type=list[Span])
    with draft_folder(work) as draft:
        if READERS[span.format].cut:
            pieces = _divide_text(span, size, draft / "piece", advance)
        else:
            pieces = _divide_table(span, source.wanted, size, draft / "piece", advance)
        spans = []
        for number, piece in enumerate(pieces):
            if piece.path != span.path:  # A copy, which must be moved before the next is written.
                move(Path(piece.path), folder / str(number))
                piece = replace(piece, path=str(folder / str(number)))
            spans.append(piece)
    spans = [replace(part, last=part is spans[-1]) for part in spans]
    write_whole(index, msgspec.json.encode(spans))
    seal(folder)
    return spans


def _divide_text(span: Span, size: int, copy: Path, advance: Advance) -> Iterator[Span]:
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
        with copy.open("wb") as file:
            file.writelines(piece(first))
        yield replace(part, path=str(copy), start=0, stop=END, bytes=stop - start)


def _divide_table(
    span: Span, columns: Sequence[str] | None, size: int, copy: Path, advance: Advance
) -> Iterator[Span]:
    import pyarrow as pa

    read, left = READERS[span.format].steps, span.bytes
    assert read is not None
    steps = read(span, columns, min(max(size // 4, 1), BATCH_BYTES))
    for first in steps:
        with copy.open("wb") as file, pa.ipc.new_stream(file, first.schema) as writer:
            step: Any = first
            while step is not None:
                writer.write_batch(step)
                step = next(steps, None) if file.tell() < size else None
        written = copy.stat().st_size
        advance(min(written, left))
        left -= min(written, left)
        yield replace(
            span, path=str(copy), format="arrow", form=Form(), start=0, stop=END, bytes=written
        )
    advance(left)
