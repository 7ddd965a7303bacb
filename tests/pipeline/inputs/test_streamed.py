"""Pipes and Python objects give the records that a file would."""

import gzip
import io
import json
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from packprep import PackprepError
from packprep.pipeline.inputs.streamed import copy_to_working_file, from_python
from tests.building import (
    TINY,
    build_from,
    expected_documents,
    random_texts,
    read_documents,
    read_table,
)
from tests.cli.calling import call
from tests.pipeline.readers.reading import as_csv, as_jsonl, save, texts

TEXTS = [f"x{text}" for text in random_texts(80)]
RECORDS = [{"text": text} for text in TEXTS]


def test_standard_input_may_be_compressed_and_of_any_format(tmp_path, monkeypatch, capsys):
    piped = io.BytesIO(gzip.compress(as_csv(RECORDS).encode()))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(piped))
    flags = ["--tokenizer", TINY, "--seq-len", 64, "--format", "csv", "--workers", 1]
    result = call(capsys, "build", "-", "-o", tmp_path / "out", *flags)
    assert result.status == 0, result.stderr
    assert read_documents(tmp_path / "out") == expected_documents(TEXTS)
    assert read_table(tmp_path / "out")[0]["source"] == "<stdin>"


def test_a_named_pipe_is_read_to_its_end(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_text, args=[as_jsonl(RECORDS)], daemon=True).start()
    assert texts(pipe, chunk_bytes=500) == TEXTS


def test_python_objects_are_read_alone_or_beside_paths(tmp_path):
    odd = ({"text": text, "image": object(), "x": float("nan")} for text in TEXTS[:20])
    path = save(tmp_path / "a.jsonl", as_jsonl(RECORDS[20:40]))
    build_from(
        [odd, path, pa.Table.from_pylist(RECORDS[40:60]), RECORDS[60:]], tmp_path / "a", workers=1
    )
    build_from(RECORDS, tmp_path / "b")
    for out in "ab":
        assert read_documents(tmp_path / out) == expected_documents(TEXTS)
    with pytest.raises(PackprepError, match="differs in its inputs"):
        build_from(RECORDS[::-1], tmp_path / "b")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([{"text": "a"}, {"text": b"bytes"}], "<records>, record 2: field 'text'"),
        ([{"text": "x\ud800"}], "<records>, record 1: .*surrogate"),
        (["a text, not a path"], "A string is always a path"),
        ({"text": ["a"]}, "An input is a dict"),
        (iter([]), "No input"),
    ],
)
def test_an_unusable_python_object_says_why(tmp_path, inputs, message):
    with pytest.raises(PackprepError, match=message):
        build_from(inputs, tmp_path / "out")


@pytest.mark.parametrize(
    ("value", "written"),
    [
        (np.array([3, -100], np.int32), [3, -100]),
        (np.array([True, False]), [True, False]),
        ([1e-05, 1e16, float("nan")], [1e-05, 1e16, float("nan")]),
        ([2**70], [2**70]),
        ("é\x7f", "é\x7f"),
        ("doc-1", "doc-1"),
        ({1, 2}, None),
        ([b"a"], [None]),
    ],
)
def test_tokenized_records_are_copied_as_python_writes_json(tmp_path, value, written):
    """These bytes decide the input's checksum and its chunks, and so the order of the rows."""
    records = [{"input_ids": [5, 6], "x": x} for x in (1, value, 1)]
    copy, _ = copy_to_working_file(from_python(records), tmp_path)
    records[1]["x"] = written
    lines = [json.dumps(record, separators=(",", ":")) for record in records]
    assert Path(copy.location).read_text().splitlines() == lines
