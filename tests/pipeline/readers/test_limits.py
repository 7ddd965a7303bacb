"""A huge record is read or refused, and never fills the memory."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from packprep import PackprepError
from packprep.pipeline.readers import csv, parquet, text_stream
from packprep.pipeline.readers.base import TOO_LARGE, Span
from packprep.pipeline.readers.json import MAX_DEPTH, TOO_DEEP
from packprep.pipeline.readers.registry import READERS
from tests.pipeline.readers.reading import chunks_of, read, save, texts
from tests.support import ROOT

MB = 1 << 20
READ_UNDER_A_CAP = """
import os, resource, sys
os.environ["OPENBLAS_NUM_THREADS"] = "1"
resource.setrlimit(resource.RLIMIT_DATA, (1200 << 20, 1200 << 20))
from packprep import PackprepError
from tests.pipeline.readers.reading import texts
for path in sys.argv[1:]:
    try:
        print([len(text) for text in texts(path, chunk_bytes=1 << 30)])
    except PackprepError as error:
        print(error)
"""


def bomb(path, before, repeated, megabytes, after=b""):
    """A small zstd file that expands to hundreds of megabytes."""
    with zstandard.open(path, "wb") as file:
        file.write(before)
        for _ in range(megabytes):
            file.write(repeated * (MB // len(repeated)))
        file.write(after)
    return path


def test_huge_records_are_read_or_refused_within_a_memory_cap(tmp_path):
    cases = {
        bomb(tmp_path / "a.jsonl.zst", b'{"text": "', b"a", 100, b'"}'): f"[{100 * MB}]",
        bomb(tmp_path / "b.json.zst", b'[{"text": "', b"a", 100, b'"}]'): f"[{100 * MB}]",
        bomb(tmp_path / "c.csv.zst", b'id,text\n1,"', b"a", 100, b'"'): f"[{100 * MB}]",
        bomb(tmp_path / "d.jsonl.zst", b'{"text": "', b"a", 1500): "line 1: the record is over 512",
        bomb(tmp_path / "e.jsonl.zst", b'{"x": [', b"[],", 100): "line 1: the record holds over",
        bomb(tmp_path / "f.json.zst", b"[\n[", b"[],", 1500): "line 2: the record holds over",
        bomb(tmp_path / "g.jsonl.zst", b'{"x": ', b"[", 100): "line 1: the JSON is nested too",
        bomb(tmp_path / "h.csv.zst", b"id,text\n", b"ab,", 12): "line 2: the row has over",
    }
    command = [sys.executable, "-c", READ_UNDER_A_CAP, *cases]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False)
    assert result.returncode == 0, result.stderr
    for said, expected in zip(result.stdout.splitlines(), cases.values(), strict=True):
        assert expected in said


@pytest.mark.parametrize("chunk_bytes", [40, MB])
def test_a_line_past_the_limit_can_be_skipped(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(text_stream, "MAX_RECORD_BYTES", 100)
    data = f"one\n{'x' * 999}\n\n{'y' * 90}\n".encode("utf-16")
    records = read(save(tmp_path / "a.txt", data), chunk_bytes, 16)
    assert records == [(1, "one"), (2, TOO_LARGE), (4, "y" * 90)]


def test_a_row_without_an_end_stops_the_build(tmp_path, monkeypatch):
    monkeypatch.setattr(text_stream, "MAX_RECORD_BYTES", 100)
    path = save(tmp_path / "a.csv", 'id,text\n1,a\n2,"b\n' + "3,c\n" * 50_000)
    with pytest.raises(PackprepError, match=r"a\.csv, line 3: the record is over .* stray quote"):
        read(path, batch_bytes=999)


def test_a_row_without_an_end_is_read_in_the_right_format(tmp_path, monkeypatch):
    monkeypatch.setattr(text_stream, "MAX_RECORD_BYTES", 100)
    cells = ["a", '"b', *["c" * 90] * 2000]
    path = save(tmp_path / "a.tsv", "id\ttext\n" + "".join(f"1\t{cell}\n" for cell in cells))
    with pytest.raises(PackprepError, match=r"line 3: the record is over .* check --format"):
        texts(path, batch_bytes=999, format="tsv")
    assert texts(path, batch_bytes=999, format="raw-tsv") == cells


def test_a_row_of_too_many_cells_is_read_in_the_right_format(tmp_path, monkeypatch):
    monkeypatch.setattr(csv, "_LONG_ROW", 20)
    monkeypatch.setattr(csv, "_MAX_CELLS", 5)
    lines = ["id,text", "1,a", "red, " * 9 + "blue"]
    path = save(tmp_path / "a.csv", "\n".join(lines))
    assert texts(path)[-1].cause == "the row has over 5 cells, the limit. Check --format."
    assert texts(path, format="lines") == lines


def test_the_nesting_limit_is_exact(tmp_path):
    nested = [json.loads("[" * n + "]" * n) for n in (MAX_DEPTH - 1, MAX_DEPTH)]
    path = save(tmp_path / "a.json", json.dumps([{"text": "a", "x": x} for x in nested]))
    assert texts(path) == ["a", TOO_DEEP]


def test_parquet_rows_are_refused_before_they_are_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "MAX_RECORD_BYTES", 1000)
    table = pa.table({"text": ["a", "b", "c" * 2500, "d", "e"], "other": [*"abcd", "e" * 9000]})
    path = tmp_path / "a.parquet"
    pq.write_table(table, path, row_group_size=2, write_statistics=False)
    span = Span(path=str(path), format="parquet", start=1, stop=2, bytes=1)
    with monkeypatch.context() as patch:
        patch.delattr(pq.ParquetFile, "iter_batches")
        with pytest.raises(PackprepError, match=r"a\.parquet: one of rows 3 to 4 is too large"):
            list(READERS["parquet"].read(span, ["text"], MB))
    (last,) = READERS["parquet"].read(replace(span, start=2, stop=3), ["text"], MB)
    assert last.values == [{"text": "e"}]


def write_lists(path, lengths, item):
    offsets = pa.array(np.cumsum([0, *lengths]), pa.int32())
    items = pa.DictionaryArray.from_arrays(np.zeros(sum(lengths), np.int8), [item])
    lists = pa.ListArray.from_arrays(offsets, items)
    pq.write_table(pa.table({"input_ids": lists}), path, store_schema=False)
    return path


def test_many_long_lists_are_read_under_a_cap(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "MAX_RECORD_BYTES", 16 * MB)
    lengths = list(range(2000, 3000))
    rows = read(write_lists(tmp_path / "a.parquet", lengths, 7), role="input_ids")
    assert [len(ids) for _, ids in rows] == lengths


def test_one_endless_list_among_short_ones_meets_that_cap(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "MAX_RECORD_BYTES", MB)
    path = write_lists(tmp_path / "a.parquet", [2] * 99 + [200_000], "a" * 10_000)
    span = Span(path=str(path), format="parquet", start=0, stop=1, bytes=1)
    with pytest.raises(PackprepError, match=r"a\.parquet: one of rows 1 to 100 is too large"):
        list(READERS["parquet"].read(span, None, MB))


def test_a_parquet_column_of_over_2_gb_comes_in_bounded_batches(tmp_path):
    rows = 2100
    column = pa.DictionaryArray.from_arrays(pa.array([0] * rows, pa.int32()), ["a" * MB])
    pq.write_table(pa.table({"text": column}), tmp_path / "a.parquet", store_schema=False)
    ((part,),) = chunks_of(tmp_path / "a.parquet", tmp_path, 8 * MB)
    sizes = [len(batch.values) for batch in READERS["parquet"].read(part.span, ["text"], 2 * MB)]
    assert sum(sizes) == rows and max(sizes) <= 8 and sizes[-2] <= 2
