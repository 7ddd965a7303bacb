"""JSON is read as Python's parser reads it, wherever the file is cut and however it is damaged."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import packprep
from packprep.pipeline.readers import json as json_reader
from packprep.pipeline.readers.base import Unreadable
from tests.building import TINY, write_jsonl
from tests.pipeline.readers.fuzzing import (
    AWKWARD_TEXT,
    SIZES,
    SOUND_RECORDS,
    assert_read_like,
    damaged_copies,
    flagged,
    json_lines_reference,
    quick,
    text_of,
    texts_or_none,
)
from tests.pipeline.readers.reading import as_jsonl, as_parquet, read, save, texts


@quick
@given(
    st.lists(AWKWARD_TEXT, min_size=1), st.sampled_from([None, 1]), SIZES, SIZES, st.integers(1, 40)
)
def test_an_array_gives_its_elements_and_their_lines_wherever_it_is_cut(
    tmp_path, values, indent, chunk, batch, width
):
    items = [json.dumps({"text": v, "x": [{v: [v]}]}, indent=indent) for v in values]
    lines = [2 + sum(item.count("\n") + 1 for item in items[:i]) for i in range(len(items))]
    path = save(tmp_path / "a.json", "[\n" + ",\n".join(items) + "\n]")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_reader, "_SCAN_BYTES", width)
        assert read(path, chunk, batch) == list(zip(lines, values, strict=True))


def test_a_single_object_is_a_record_whose_nested_fields_can_be_named(tmp_path):
    record = {"doc": {"Body": "one", "n": 1}}
    assert read(save(tmp_path / "a.json", json.dumps({"n": 0, "text": "007"}, indent=2))) == [
        (1, "007")
    ]
    for name, data in [("b.json", json.dumps(record)), ("b.parquet", as_parquet([record]))]:
        assert texts(save(tmp_path / name, data), fields={"text": "doc.body"}) == ["one"]


def test_tool_arguments_stay_as_written(tmp_path):
    chats = [[{"role": "assistant", "arguments": a}] for a in ({"a": 1}, {"b": 2}, {"a": "x"})]
    path = save(tmp_path / "a.json", json.dumps([{"messages": chat} for chat in chats]))
    assert texts(path, role="messages") == chats
    # As `datasets` stores objects whose keys vary
    stored = pa.array([json.dumps(chat[0]) for chat in chats]).cast(pa.json_())
    column = pa.ListArray.from_arrays([0, 1, 2, 3], stored)
    pq.write_table(pa.table({"messages": column}), tmp_path / "a.parquet")
    assert texts(tmp_path / "a.parquet", role="messages") == chats


def test_a_line_may_have_several_megabytes(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["a", "the river " * 300_000, "b"])
    stats = packprep.build(path, tmp_path / "out", tokenizer=TINY, seq_len=4096)
    assert stats["documents"] == dict(read=3, packed=3, split=1, truncated=0, dropped=0)


def test_a_damaged_json_array_is_read_as_python_reads_it_or_refused(tmp_path):
    accepted = 0
    copies = damaged_copies(json.dumps(SOUND_RECORDS, indent=1).encode(), 400)
    for data, size in copies:
        got = texts_or_none(tmp_path / "a.json", data, size)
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
    assert accepted > 0.05 * len(copies)


def test_damage_to_json_lines_costs_only_the_damaged_lines(tmp_path):
    compared = 0
    copies = damaged_copies(as_jsonl(SOUND_RECORDS).encode(), 400)
    for data, size in copies:
        if (got := texts_or_none(tmp_path / "a.jsonl", data, size)) is not None:
            assert flagged(got) == json_lines_reference(data)
            compared += 1
    assert compared > 0.95 * len(copies)


def json_objects_reference(data):
    text = data.decode().strip(" \r\n")
    found = []
    while text:
        value, end = json.JSONDecoder().raw_decode(text)
        found.append(text_of(value))
        text = text[end:].lstrip(" \r\n")
    return found


def test_damaged_json_objects_are_read_as_python_reads_them_or_flagged(tmp_path):
    data = "".join(json.dumps(record, indent=1) for record in SOUND_RECORDS).encode()
    errors = (ValueError, AttributeError)
    assert min(assert_read_like(json_objects_reference, tmp_path / "a.json", data, errors)) > 0.06


@pytest.mark.parametrize(
    "lines",
    [
        ['{"text": "b"}{"text": "c"}', '{"text":', '{"text": "d"}}'],
        ['{"text": "b"} {"text": "c"}', '{"text": [{}', ", {}]}"],
        ['{"text": "b"}{"text": "c"}', ""],
    ],
)
def test_as_many_objects_as_lines_are_not_always_one_on_each(tmp_path, lines):
    sound = '{"text": "a"}'
    path = save(tmp_path / "a.jsonl", "\n".join([sound, sound, *lines, sound]))
    readable = [line for line, value in read(path) if not isinstance(value, Unreadable)]
    assert readable == [1, 2, len(lines) + 3]
