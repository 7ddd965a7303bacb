"""The same records give the same result, however they were saved."""

import csv
import gzip
import io
import json
import re
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from packprep import PackprepError
from packprep.errors import UsageError
from packprep.pipeline.readers.base import Unreadable
from tests.building import build_in_pieces, expected_documents, random_texts, read_documents
from tests.pipeline.readers.reading import (
    COMPRESSORS,
    as_arrow,
    as_csv,
    as_jsonl,
    as_parquet,
    chunks_of,
    read,
    save,
    texts,
)
from tests.support import shared

TEXTS = ["007", "NA", 'a "b", c; d\te', "\\", '}]"', *(f"x{t}" for t in random_texts(150))]
RECORDS = [{"n": n, "text": text} for n, text in enumerate(TEXTS)]
JSONL, CSV, ARRAY = as_jsonl(RECORDS), as_csv(RECORDS), json.dumps(RECORDS, indent=1)
SAVED = {
    "plain.jsonl": JSONL,
    "lines.json": JSONL,
    "no-ending": JSONL,
    "UPPER.JSONL": JSONL.rstrip("\n"),
    "blank.jsonl": "\ufeff\n \n" + JSONL.replace("\n", "\r\n\r\n"),
    "mac.jsonl": JSONL.replace("\n", "\r"),
    "joined.jsonl": "".join("\ufeff" + as_jsonl([record]) for record in RECORDS),
    "unused.jsonl": as_jsonl({" Text": t, "x": [float("nan"), {}, ""][len(t) % 3]} for t in TEXTS),
    "array.json": ARRAY,
    "array.jsonl": ARRAY,
    "one-line.jsonl": json.dumps(RECORDS),
    "comma.json": "\ufeff" + ARRAY[:-1] + ",]\r\n",
    "strings.json": json.dumps(TEXTS),
    "jq.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "run-on.json": "".join(map(json.dumps, RECORDS)),
    "plain.csv": CSV,
    "excel.csv": "\ufeff" + as_csv(RECORDS, quoting=csv.QUOTE_ALL).replace("\n", "\r\n"),
    "semicolons.csv": "sep=;\n" + as_csv(RECORDS, delimiter=";"),
    "title.csv": 'Text,\n"Made: 1 May, 2024",\n,\n' + CSV.replace("n,text", "N, Text ") + ",\n\n",
    "spaced.csv": as_csv(RECORDS, quoting=csv.QUOTE_NONNUMERIC).replace(',"', ', "'),
    "half-spaced.csv": "n, text\n" + re.sub(r'(?m)^(\d+),(?!")', r"\1, ", CSV[7:]),
    "column.csv": "My corpus\n" + as_csv([{"text": text} for text in TEXTS]),
    "mac.csv": as_csv(RECORDS, lineterminator="\r", quoting=csv.QUOTE_ALL),
    "joined.csv": as_csv(RECORDS[:9]) + as_csv(RECORDS[9:]),
    "tabs.tsv": as_csv(RECORDS, delimiter="\t"),
    "tabs.csv": as_csv(RECORDS, delimiter="\t").encode("utf-16"),
    **{f"{name}.jsonl": JSONL.encode(name) for name in ("utf-16", "utf-16-be", "utf-32")},
    "utf-16.json.gz": gzip.compress(ARRAY.encode("utf-16")),
    **{f"{name}.jsonl": pack(JSONL.encode()) for name, pack in COMPRESSORS.items()},
    **{
        f"two-{name}.csv": pack(CSV.encode()[:999]) + pack(CSV.encode()[999:])
        for name, pack in COMPRESSORS.items()
    },
    "groups.parquet": as_parquet(RECORDS, row_group_size=9),
    "one-group": as_parquet(RECORDS),
    "outer.parquet.gz": gzip.compress(as_parquet(RECORDS)),
    "stream.arrow": as_arrow(RECORDS, rows=7),
    "one-batch.arrow": as_arrow(RECORDS, pa.ipc.new_file),
    "lz4.feather": as_arrow(RECORDS, pa.ipc.new_file, 50, "lz4"),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_records_whole_or_divided(tmp_path, name):
    path = save(tmp_path / name, SAVED[name])
    whole = read(path)
    assert [text for _, text in whole] == TEXTS
    assert read(path, chunk_bytes=500, batch_bytes=37) == whole
    sizes = [sum(p.span.bytes for p in chunk) for chunk in chunks_of(path, tmp_path, 500)]
    assert max(sizes) < sum(sizes) / 4


def test_the_shards_are_the_same_bytes_through_workers(tmp_path):
    shards = []
    for name, workers in [("plain.jsonl", 1), ("tabs.csv", 2), ("one-group", 1)]:
        out = tmp_path / f"out-{name}"
        build_in_pieces(save(tmp_path / name, SAVED[name]), out, workers=workers)
        shards.append([path.read_bytes() for path in sorted(out.glob("shard-*"))])
    assert shards[0] == shards[1] == shards[2]
    assert read_documents(out) == expected_documents(TEXTS)


def test_many_moderate_files_are_not_copied(tmp_path):
    for number in range(40):
        save(tmp_path / f"in/{number:02}.jsonl.gz", gzip.compress(JSONL.encode()))
    (work := tmp_path / "work").mkdir()
    assert len(chunks_of(tmp_path / "in", work, 500)) == 40
    assert not list(work.iterdir())


def test_pieces_are_made_once(tmp_path):
    path = save(tmp_path / "a.jsonl", SAVED["gzip.jsonl"])
    (work := tmp_path / "work").mkdir()
    chunks = chunks_of(path, work, 500)
    files = {file: file.stat().st_ino for file in work.iterdir()}
    assert chunks_of(path, work, 500) == chunks
    assert {file: file.stat().st_ino for file in work.iterdir()} == files


def test_plain_text_by_line_paragraph_or_file(tmp_path):
    path = save(tmp_path / "a.txt", "\ufeff\r\none\r\n  two\r\n \r\n\r\nNA\x00 three")
    assert read(path) == [(2, "one"), (3, "  two"), (6, "NA\x00 three")]
    assert read(path, format="paragraphs") == [(2, "one\n  two"), (6, "NA\x00 three")]
    assert read(path, format="files") == [(1, "\none\n  two\n \n\nNA\x00 three")]


def test_a_single_object_and_nested_fields(tmp_path):
    record = {"doc": {"Body": "one", "n": 1}}
    assert read(save(tmp_path / "a.json", json.dumps(RECORDS[0], indent=2))) == [(1, "007")]
    for name, data in [("b.json", json.dumps(record)), ("b.parquet", as_parquet([record]))]:
        assert texts(save(tmp_path / name, data), fields={"text": "doc.body"}) == ["one"]


def test_zstd_with_a_long_window_or_a_skippable_frame(tmp_path):
    parameters = zstandard.ZstdCompressionParameters(window_log=30, compression_level=1)
    packer = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    data = packer.compress(JSONL.encode()) + packer.flush()
    assert zstandard.get_frame_parameters(data).window_size == 1 << 30
    skippable = b"\x50\x2a\x4d\x18\x04\0\0\0size"
    assert texts(save(tmp_path / "a.jsonl.zst", skippable + data)) == TEXTS


@pytest.mark.parametrize("name", COMPRESSORS)
def test_a_compressed_file_that_is_cut_anywhere_is_an_error(tmp_path, name):
    first = COMPRESSORS[name](as_jsonl(RECORDS[:2]).encode())
    data = first + first
    assert texts(save(tmp_path / "a.jsonl.gz", data)) == TEXTS[:2] * 2
    damaged = first + b"?" + first[1:]
    for bad in [damaged, *(data[:size] for size in range(len(data)) if size != len(first))]:
        with pytest.raises(PackprepError, match=r"a\.jsonl\.gz: "):
            read(save(tmp_path / "a.jsonl.gz", bad), on_bad_record="skip")


def test_line_ends_inside_cells_are_kept_unless_the_whole_file_was_converted(tmp_path):
    cells = ["a\nb", "c\r\nd"]
    data = as_csv([{"id": 1, "text": cell} for cell in cells], lineterminator="\r\n")
    assert texts(save(tmp_path / "a.csv", data)) == cells


def test_other_encodings_are_asked_for_not_guessed(tmp_path):
    path = save(tmp_path / "a.csv", "id,text\n1,plain\n2,café €\n".encode("cp1252"))
    (_, (line, bad)) = read(path)
    assert line == 3 and "--encoding" in bad.cause
    assert texts(path, encoding="Windows-1252") == ["plain", "café €"]
    assert "not valid in the file's encoding" in texts(path, encoding="ascii")[1].cause
    with pytest.raises(UsageError, match="--encoding is 'base64'"):
        read(path, encoding="base64")


def test_bad_csv_rows_are_named_and_do_not_spoil_the_next(tmp_path):
    path = save(
        tmp_path / "a.tsv", 'id\ttext\n1\t"a\nb"\n2\t"Hi" he said\n3\n4\tx\ty\n5\t5" nail\n'
    )
    records = read(path)
    assert [line for line, text in records if isinstance(text, Unreadable)] == [4, 5, 6]
    assert "--format raw-tsv" in records[1][1].cause and records[-1] == (7, '5" nail')
    assert (4, '"Hi" he said') in read(path, format="raw-tsv")


@pytest.mark.parametrize("line", ["{", '{"text": "cut', "[1, 2,", "# a comment"])
def test_a_broken_first_line_does_not_change_the_format(tmp_path, line):
    bad, *rest = texts(save(tmp_path / "a.jsonl", f"{line}\n{JSONL}"), on_bad_record="skip")
    assert "not valid JSON" in bad.cause and rest == TEXTS


def _zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("a.jsonl", JSONL)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: a quote is never closed"),
        ("a.csv", "text,Text\na,b\n", "line 1: the header has 2 columns named 'text'"),
        ("a.csv", "one,two\nthree,four\n", "Line 1 was taken as the header"),
        ("a.json", ARRAY[:-2], "ends before the JSON array does"),
        ("a.json", ARRAY.replace('"n": 100,', '"n": 1"00,'), "line 403: not valid JSON"),
        ("a.json", '[{"text": "a"}\n]\n\n[{"text": "b"}]', "line 4: .*text follows the end"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}}\n]', "line 2: .*a stray '}'"),
        ("a.json", '{"data": [{"text": "a"}]}', "If 'data' holds the records"),
        ("a.txt", JSONL, "Pass --format jsonl .* or --format lines"),
        ("a.dat", "some words\n", "Pass --format"),
        ("a.zip", _zipped(), "an archive"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.arrow", as_arrow(RECORDS)[:-99], "not a whole Arrow file"),
    ],
    ids=range(13),
)
@pytest.mark.parametrize("chunk_bytes", [300, 1 << 20])
def test_faults_that_cannot_be_skipped_name_the_cause(tmp_path, name, data, message, chunk_bytes):
    with pytest.raises(PackprepError, match=f"{name}.*{message}"):
        read(save(tmp_path / name, data), chunk_bytes, on_bad_record="skip")


def test_a_column_that_is_not_used_may_hold_anything(tmp_path):
    never = pa.array([2**62, 0], pa.timestamp("us"))
    broken = pa.array([b"\xff", b"fine"]).view(pa.string())
    pq.write_table(pa.table({"at": never, "x": broken, "text": ["a", "b"]}), tmp_path / "a.pq")
    assert texts(tmp_path / "a.pq") == ["a", "b"]
    for chunk_bytes in (10, 1 << 20):
        bad, good = texts(tmp_path / "a.pq", chunk_bytes=chunk_bytes, fields={"text": "x"})
        assert "column 'x' is not valid UTF-8" in bad.cause and good == "fine"


def test_tool_arguments_stay_as_written(tmp_path):
    chats = [[{"role": "assistant", "arguments": a}] for a in ({"a": 1}, {"b": 2}, {"a": "x"})]
    path = save(tmp_path / "a.json", json.dumps([{"messages": chat} for chat in chats]))
    assert texts(path, role="messages") == chats
    # As `datasets` stores objects whose keys vary
    stored = pa.array([json.dumps(chat[0]) for chat in chats]).cast(pa.json_())
    column = pa.ListArray.from_arrays([0, 1, 2, 3], stored)
    pq.write_table(pa.table({"messages": column}), tmp_path / "a.parquet")
    assert texts(tmp_path / "a.parquet", role="messages") == chats


def test_real_files_match_the_standard_library():
    path = shared("text/dolma_000.json.gz")
    lines = gzip.decompress(path.read_bytes()).splitlines()
    assert texts(path, chunk_bytes=999) == [json.loads(line)["text"] for line in lines]
    path = shared("sft/glaive_toolcall_en_demo.json")
    chats = [record["conversations"] for record in json.loads(path.read_bytes())]
    assert texts(path, chunk_bytes=50_000, role="messages") == chats
