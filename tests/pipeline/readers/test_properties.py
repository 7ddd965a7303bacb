"""Random and damaged files, against the standard library's parsers."""

import bz2
import contextlib
import csv
import gzip
import io
import json
import lzma
import random
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from packprep import PackprepError
from packprep.pipeline.readers import json_records
from packprep.pipeline.readers.base import Unreadable
from tests.pipeline.readers.reading import (
    COMPRESSORS,
    as_arrow,
    as_csv,
    as_jsonl,
    as_parquet,
    read,
    save,
    texts,
)

quick = settings(
    max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
AWKWARD = st.text('ab ,;"\\\n\t[]{}é🙂', max_size=12)
SIZES = st.integers(1, 200)


@quick
@given(st.lists(AWKWARD, min_size=1), st.sampled_from([None, 1]), SIZES, SIZES, st.integers(1, 40))
def test_json_arrays_wherever_they_are_cut(tmp_path, values, indent, chunk, batch, width):
    items = [json.dumps({"text": v, "x": [{v: [v]}]}, indent=indent) for v in values]
    lines = [2 + sum(item.count("\n") + 1 for item in items[:i]) for i in range(len(items))]
    path = save(tmp_path / "a.json", "[\n" + ",\n".join(items) + "\n]")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "_SLICE", width)
        assert read(path, chunk, batch) == list(zip(lines, values, strict=True))


@quick
@given(st.lists(AWKWARD, min_size=1), st.sampled_from(",;\t|"), SIZES, SIZES)
def test_csv_wherever_it_is_cut(tmp_path, values, delimiter, chunk, batch):
    text = as_csv([{"n": f"{v}.", "text": v} for v in values], delimiter=delimiter)
    rows = csv.reader(io.StringIO(text), delimiter=delimiter)
    ends = [rows.line_num for _ in rows]
    expected = [(end + 1, value) for end, value in zip(ends, values, strict=False)]
    assert read(save(tmp_path / "a.csv", text), chunk, batch) == expected


@quick
@given(st.text("ab \n", min_size=1, max_size=60), SIZES, st.integers(1, 9))
def test_paragraphs_wherever_they_are_cut(tmp_path, text, chunk, batch):
    expected, open_ = [], False
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip() and open_:
            expected[-1] = (expected[-1][0], f"{expected[-1][1]}\n{line}")
        elif line.strip():
            expected.append((number, line))
        open_ = bool(line.strip())
    path = save(tmp_path / "a.txt", text)
    assert read(path, 1 + chunk // 20, batch, format="paragraphs") == expected


RECORDS = [{"id": n, "text": f'"é" {n},\n[x]' * (1 + n % 3), "x": [[n]]} for n in range(12)]
TEXTS = [record["text"] for record in RECORDS]


def mutations(data, count):
    rng = random.Random(len(data))
    for _ in range(count):
        changed = bytearray(data)
        for _ in range(rng.choice([1, 1, 3])):
            at = rng.randrange(len(changed) + 1)
            new = bytes([rng.choice([*b'"\\,[]{}\n\r\0\xff', rng.randrange(256)])])
            start, stop, put = rng.choice(
                [(at, at + 1, new)] * 3 + [(at, at, new), (at, at + 2, b""), (at, len(data), b"")]
            )
            changed[start:stop] = put
        yield bytes(changed), rng.choice([40, 1 << 20])


def attempt(path, data, chunk_bytes):
    """The texts, or None after an error that names the file."""
    try:
        return texts(save(path, data), chunk_bytes=chunk_bytes, on_bad_record="skip")
    except PackprepError as error:
        assert path.name in str(error)
        return None


def flagged(got):
    return [Unreadable if isinstance(text, Unreadable) else text for text in got]


def text_of(record):
    found = [v for k, v in record.items() if k.strip().lower() == "text"]
    return found[0] if found else None


def test_a_damaged_json_array_is_read_as_python_reads_it_or_refused(tmp_path):
    accepted = 0
    for data, size in mutations(json.dumps(RECORDS, indent=1).encode(), 400):
        got = attempt(tmp_path / "a.json", data, size)
        try:
            records = json.loads(re.sub(r",\s*]\s*$", "]", data.decode(errors="replace")))
        except ValueError:
            # Without its first bracket, it is no array but so many bad lines.
            assert got is None or Unreadable in flagged(got) or not data.strip()
            continue
        assert got is not None and len(got) == len(records)
        for text, record in zip(got, records, strict=True):
            assert text == text_of(record) or "UTF-8" in text.cause or "encoding" in text.cause
        accepted += 1
    assert accepted > 20


def json_lines(data):
    expected = []
    for line in filter(bytes.strip, data.split(b"\n")):
        expected.append(Unreadable)
        with contextlib.suppress(ValueError):
            value = json.loads(line.decode())
            expected[-1] = text_of(value) if isinstance(value, dict) else None
    return expected


def test_damage_to_json_lines_costs_only_the_damaged_lines(tmp_path):
    compared = 0
    for data, size in mutations(as_jsonl(RECORDS).encode(), 400):
        if (got := attempt(tmp_path / "a.jsonl", data, size)) is not None:
            assert flagged(got) == json_lines(data)
            compared += 1
    assert compared > 380


def test_damage_to_utf16_costs_only_the_lines_that_python_cannot_read(tmp_path):
    whole, intact = as_jsonl(RECORDS).encode("utf-16-le"), 0
    # The first line, which tells the format, is spared.
    first, end, rest = whole.partition(b"\n\0")
    for damaged, size in mutations(rest, 200):
        data = b"\xff\xfe" + first + end + damaged
        text = data.decode("utf-16", "replace").encode().replace("\ufffd".encode(), b"\xff")
        got = texts(save(tmp_path / "a.jsonl", data), chunk_bytes=size)
        assert flagged(got) == json_lines(text)
        intact += got[-1] == TEXTS[-1]
    assert intact > 50


def assert_read_as(reference, path, data, errors):
    """What the reference reads whole must give its texts, and the rest must not pass as whole."""
    read_whole = refused = 0
    for damaged, size in mutations(data, 300):
        got = attempt(path, damaged, size)
        try:
            expected = reference(damaged)
        except errors:
            assert got in (None, TEXTS) or Unreadable in flagged(got), damaged
            refused += 1
        else:
            assert got is not None and flagged(got) == expected, damaged
            read_whole += 1
    assert attempt(path, data, 40) == TEXTS
    return read_whole, refused


def test_a_damaged_csv_is_read_as_python_reads_it_or_flagged(tmp_path):
    header, _, body = as_csv(RECORDS).encode().partition(b"\n")
    compared = 0
    for data, size in mutations(body, 400):
        got = attempt(tmp_path / "a.csv", header + b"\n" + data, size)
        try:
            rows = csv.reader(io.StringIO(data.decode().replace("\r", "\1")), strict=True)
            rows = [row for row in rows if "".join(row).strip("\1")]
        except (csv.Error, UnicodeError):
            rows = None
        if rows is None or any(len(row) != 3 for row in rows):
            assert got is None or Unreadable in flagged(got), data
        # The csv module may refuse a return outside quotes, which the reference hides from it.
        elif b"\r" not in data or Unreadable not in flagged(got):
            assert [text.replace("\r", "\1") for text in got] == [row[1] for row in rows]
            compared += 1
    assert compared > 50


def json_objects(data):
    text, found = data.decode().strip(" \r\n"), []
    while text:
        value, end = json.JSONDecoder().raw_decode(text)
        found.append(text_of(value))
        text = text[end:].lstrip(" \r\n")
    return found


def test_damaged_json_objects_are_read_as_python_reads_them_or_flagged(tmp_path):
    data = "".join(json.dumps(record, indent=1) for record in RECORDS).encode()
    errors = (ValueError, AttributeError)
    assert min(assert_read_as(json_objects, tmp_path / "a.json", data, errors)) > 20


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_damage_under_a_checksum_never_changes_a_record(tmp_path, module):
    path, whole = tmp_path / "a.jsonl.gz", module.compress(as_jsonl(RECORDS).encode())
    assert attempt(path, whole, 40) == attempt(path, whole + bytes(4), 40) == TEXTS
    for data, size in mutations(whole, 100):
        got = attempt(path, data, size)
        # Without its first bytes, it is not compressed but so many bad lines.
        assert got in (None, TEXTS) or set(flagged(got)) == {Unreadable}


def unzstd(data):
    frame = zstandard.ZstdDecompressor().decompressobj()
    text = frame.decompress(data)
    if not frame.eof or frame.unused_data:
        raise zstandard.ZstdError
    return json_lines(text)


def test_zstd_without_a_checksum_gives_what_it_holds(tmp_path):
    data = COMPRESSORS["zstd"](as_jsonl(RECORDS).encode())
    assert min(assert_read_as(unzstd, tmp_path / "a.jsonl.zst", data, zstandard.ZstdError)) > 10


@pytest.mark.parametrize(
    ("name", "data", "load"),
    [
        ("a.parquet", as_parquet(RECORDS, row_group_size=5, compression="none"), pq.read_table),
        ("a.arrow", as_arrow(RECORDS, rows=5), lambda file: pa.ipc.open_stream(file).read_all()),
    ],
    ids=["parquet", "arrow"],
)
def test_a_damaged_table_is_read_as_pyarrow_reads_it_or_flagged(tmp_path, name, data, load):
    def reference(damaged):
        table = load(pa.BufferReader(damaged))
        table.validate(full=True)
        return table["text"].to_pylist()

    errors = (pa.ArrowException, OSError, KeyError, UnicodeError)
    assert min(assert_read_as(reference, tmp_path / name, data, errors)) > 20
