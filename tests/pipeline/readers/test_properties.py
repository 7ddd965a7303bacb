"""Random and damaged files, against the standard library's parsers."""

import contextlib
import csv
import io
import json
import random
import re

import pytest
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
            assert not got or any(isinstance(text, Unreadable) for text in got)
            continue
        assert got is not None and len(got) == len(records)
        for text, record in zip(got, records, strict=True):
            assert text == text_of(record) or "UTF-8" in text.cause or "encoding" in text.cause
        accepted += 1
    assert accepted > 20


def test_damage_to_json_lines_costs_only_the_damaged_lines(tmp_path):
    compared = 0
    for data, size in mutations(as_jsonl(RECORDS).encode(), 400):
        expected = []
        for line in filter(bytes.strip, data.split(b"\n")):
            expected.append(Unreadable)
            with contextlib.suppress(ValueError):
                value = json.loads(line.decode())
                expected[-1] = text_of(value) if isinstance(value, dict) else None
        if (got := attempt(tmp_path / "a.jsonl", data, size)) is not None:
            assert [
                Unreadable if isinstance(text, Unreadable) else text for text in got
            ] == expected
            compared += 1
    assert compared > 380


def test_a_damaged_csv_is_read_as_python_reads_it_or_flagged(tmp_path):
    header, _, body = as_csv(RECORDS).encode().partition(b"\n")
    compared = 0
    for data, size in mutations(body, 400):
        got = attempt(tmp_path / "a.csv", header + b"\n" + data, size)
        if got is not None and not any(isinstance(text, Unreadable) for text in got):
            rows = csv.reader(io.StringIO(data.decode().replace("\r", "\1")), strict=True)
            expected = [row[1] for row in rows if "".join(row).strip("\1")]
            assert [text.replace("\r", "\1") for text in got] == expected
            compared += 1
    assert compared > 50


@pytest.mark.parametrize("name", ["gzip", "bzip2", "xz"])
def test_damage_under_a_checksum_never_changes_a_record(tmp_path, name):
    for data, size in mutations(COMPRESSORS[name](as_jsonl(RECORDS).encode()), 100):
        got = attempt(tmp_path / "a.jsonl.gz", data, size)
        assert got in (None, TEXTS) or all(isinstance(text, Unreadable) for text in got)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.parquet", as_parquet(RECORDS, row_group_size=5, compression="none")),
        ("a.arrow", as_arrow(RECORDS, rows=5)),
        ("a.csv", as_csv(RECORDS).encode("utf-16")),
        ("a.jsonl.zst", COMPRESSORS["zstd"](as_jsonl(RECORDS).encode())),
        ("a.json", "".join(json.dumps(record, indent=1) for record in RECORDS).encode()),
    ],
    ids=["parquet", "arrow", "utf-16", "zstd", "objects"],
)
def test_other_damage_gives_records_or_a_message(tmp_path, name, data):
    outcomes = [attempt(tmp_path / name, *mutation) for mutation in mutations(data, 200)]
    assert attempt(tmp_path / name, data, 40) == TEXTS and None in outcomes
