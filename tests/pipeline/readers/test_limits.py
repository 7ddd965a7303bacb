"""Huge records pass or are refused, in a process whose memory is capped."""

import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from packprep import PackprepError
from packprep.pipeline.readers import READERS, limits
from tests.pipeline.readers.reading import chunks_of, read, save, texts
from tests.support import ROOT

MB = 1 << 20
_CAPPED = """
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
    with zstandard.open(path, "wb") as file:
        file.write(before)
        for _ in range(megabytes):
            file.write(repeated * (MB // len(repeated)))
        file.write(after)
    return path


def test_huge_records_within_a_memory_cap(tmp_path):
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
    command = [sys.executable, "-c", _CAPPED, *cases]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False)
    assert result.returncode == 0, result.stderr
    for said, expected in zip(result.stdout.splitlines(), cases.values(), strict=True):
        assert expected in said


@pytest.mark.parametrize("chunk_bytes", [40, MB])
def test_a_line_past_the_limit_can_be_skipped(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(limits, "RECORD_BYTES", 100)
    data = f"one\n{'x' * 999}\n\n{'y' * 90}\n".encode("utf-16")
    records = read(save(tmp_path / "a.txt", data), chunk_bytes, 16)
    assert records == [(1, "one"), (2, limits.TOO_LARGE), (4, "y" * 90)]


def test_a_row_without_an_end_stops_the_build(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "RECORD_BYTES", 100)
    path = save(tmp_path / "a.csv", 'id,text\n1,a\n2,"b\n' + "3,c\n" * 50_000)
    with pytest.raises(PackprepError, match=r"a\.csv, line 3: the record is over .* stray quote"):
        read(path, batch_bytes=999)


def test_the_nesting_limit_is_exact(tmp_path):
    nested = [json.loads("[" * n + "]" * n) for n in (limits.JSON_DEPTH - 1, limits.JSON_DEPTH)]
    path = save(tmp_path / "a.json", json.dumps([{"text": "a", "x": x} for x in nested]))
    assert texts(path) == ["a", limits.TOO_DEEP]


def test_a_parquet_column_of_over_2_gb_comes_in_bounded_batches(tmp_path):
    rows = 2100
    column = pa.DictionaryArray.from_arrays(pa.array([0] * rows, pa.int32()), ["a" * MB])
    pq.write_table(pa.table({"text": column}), tmp_path / "a.parquet", store_schema=False)
    ((part,),) = chunks_of(tmp_path / "a.parquet", tmp_path, 8 * MB)
    sizes = [len(batch.values) for batch in READERS["parquet"].read(part.span, ["text"], 2 * MB)]
    assert sum(sizes) == rows and max(sizes) <= 8 and sizes[-2] <= 2
