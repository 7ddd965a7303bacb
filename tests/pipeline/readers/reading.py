"""Runs the input side of a build alone, and writes files with other libraries than it reads by."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tempfile
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from packprep.pipeline.inputs.chunks import make_chunks
from packprep.pipeline.inputs.examine import add_checksums, inspect_inputs
from packprep.pipeline.inputs.find import find_inputs
from packprep.pipeline.options import Options
from packprep.pipeline.progress.observer import Observer
from packprep.pipeline.readers import READERS
from packprep.pipeline.readers.base import Unreadable
from packprep.pipeline.shapes.fields import getter

COMPRESSORS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def chunks_of(given, work, chunk_bytes=1 << 20, **options):
    options, observer = Options(seq_len=64, **options), Observer()
    given = given if isinstance(given, list) else [given]
    found = find_inputs(given, work / "out", options, observer)
    sources = add_checksums(inspect_inputs(found, options, work, observer), observer)
    return make_chunks(sources, chunk_bytes, work, observer)


def read(given, chunk_bytes=1 << 20, batch_bytes=1 << 20, role="text", **options):
    """(line, the value in `role` or an Unreadable) for each record."""
    records, passed = [], Counter()
    with tempfile.TemporaryDirectory() as work:
        for chunk in chunks_of(given, Path(work), chunk_bytes, **options):
            for part in chunk:
                shape, before = part.source.shape, passed[part.source.number]
                columns = list(shape.columns.values()) if shape else None
                for batch in READERS[part.span.format].read(part.span, columns, batch_bytes):
                    for line, value in zip(batch.lines, batch.values, strict=True):
                        if not isinstance(value, Unreadable):
                            value = getter(shape.columns.get(role, role))(value)
                        records.append((before + line, value))
                    passed[part.source.number] = before + batch.lines_read
    return records


def texts(given, **options):
    return [value for _, value in read(given, **options)]


def save(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def as_jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def as_csv(records, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, records[0], **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def as_parquet(records, **options):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), sink, **options)
    return sink.getvalue()


def as_arrow(records, new=pa.ipc.new_stream, rows=None, compression=None):
    sink, table = io.BytesIO(), pa.Table.from_pylist(records)
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, rows)
    return sink.getvalue()
