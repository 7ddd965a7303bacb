"""Records that are already tokenized, and Megatron's files."""

import json
import random

import numpy as np
import pytest

import packprep
from packprep import PackprepError
from packprep.errors import UsageError
from tests.building import TINY, read_documents, read_segments, read_table, tiny
from tests.pipeline.readers.reading import (
    as_arrow,
    as_csv,
    as_jsonl,
    as_parquet,
    read,
    save,
    texts,
)

_rng = random.Random(0)
IDS = [[_rng.randrange(70_000) for _ in range(_rng.randrange(1, 40))] for _ in range(60)]
WRITERS = {"a.jsonl": as_jsonl, "a.parquet": as_parquet, "a.arrow": as_arrow, "a.csv": as_csv}


def build(tmp_path, records, name="a.jsonl", **options):
    path = save(tmp_path / name, WRITERS[name](records))
    return packprep.build(path, tmp_path / "out", overwrite=True, **{"seq_len": 16} | options)


@pytest.mark.parametrize("name", WRITERS)
def test_ids_are_stored_as_they_are_and_split_like_text(tmp_path, name):
    stats = build(tmp_path, [{"id": n, "input_ids": ids} for n, ids in enumerate(IDS)], name)
    assert read_documents(tmp_path / "out") == dict(enumerate(IDS))
    assert stats["documents"]["split"] == sum(len(ids) > 16 for ids in IDS)
    assert read_segments(tmp_path / "out")[0][0][2] is None


@pytest.mark.parametrize("name", WRITERS)
def test_padding_is_removed_and_every_mask_applies(tmp_path, name, caplog):
    columns = {
        "input_ids": [[5, 6, 7, 0, 0], [0, 8, 9, 0], [3] * 17],
        "attention_mask": [[1, 1, 1, 0, 0], [0, 1, 1, 1], [1] * 17],
        "labels": [[-100, 6, 7, 0, 0], [-100, 8, 9, 0], [3] * 17],
        "completion_mask": [[1, 0, 1, 1, 1], [1, 1, 1, 1], [1] * 17],
        "assistant_masks": [[1, 1, 1, 1, 1], [1, 0, 1, 1], [1] * 17],
    }
    records = [{key: rows[n] for key, rows in columns.items()} for n in range(3)]
    stats = build(tmp_path, records, name, overflow="drop")
    assert read_segments(tmp_path / "out") == {
        0: [(0, [5, 6, 7], [False, False, True])],
        1: [(0, [8, 9, 0], [False, True, True])],
    }
    assert stats["drop_reasons"] == {"too long": 1} and stats["tokens"]["input"] == 23
    assert "2 of 3 documents: padding" in caplog.text


@pytest.mark.parametrize("option", [{"overflow": "split"}, {"strategy": "concat"}])
def test_masked_tokens_are_never_split(tmp_path, option):
    with pytest.raises(UsageError, match="without their prompts"):
        build(tmp_path, [{"input_ids": [1, 2], "loss_mask": [False, True]}], **option)


GOOD = {
    "input_ids": [4, 5, 6],
    "labels": [-100, 5, 6],
    "attention_mask": [1, 1, 1],
    "loss_mask": [0, 1, 1],
    "position_ids": [0, 1, 2],
    "seq_lengths": [3],
}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"input_ids": [4, -1, 6]}, "holds -1"),
        ({"input_ids": [4, tiny().get_vocab_size(), 6]}, "the tokenizer that made the ids"),
        ({"input_ids": [4, 2**70, 6]}, "whole numbers"),
        ({"input_ids": [4, 5.5, 6]}, "whole numbers"),
        ({"input_ids": [[4, 5, 6]]}, "flat list"),
        ({"input_ids": None}, "missing or null"),
        ({"labels": [5, 6]}, "2 entries for 3 tokens"),
        ({"labels": [5, 6, -100]}, "shifted by one"),
        ({"labels": [9, 9, 9]}, "differs from the ids"),
        ({"loss_mask": [0, 2, 1]}, "only 0 and 1"),
        ({"attention_mask": [1, 0, 1]}, "Pad only at the ends"),
        ({"attention_mask": [1, 2, 2]}, "several documents"),
        ({"position_ids": [0, 1, 0]}, "several documents"),
        ({"seq_lengths": [2, 1]}, "several documents"),
    ],
)
def test_a_bad_record_is_named_or_skipped(tmp_path, change, cause):
    records = [GOOD, GOOD | change, GOOD]
    with pytest.raises(PackprepError, match=f"a.jsonl, line 2: .*{cause}"):
        build(tmp_path, records, tokenizer=TINY)
    build(tmp_path, records, tokenizer=TINY, on_bad_record="skip")
    assert read_documents(tmp_path / "out") == {0: [4, 5, 6], 2: [4, 5, 6]}


@pytest.mark.parametrize("first", [{}, {"loss_mask": [1, 1]}])
@pytest.mark.parametrize("late", ["labels", "attention_mask"])
def test_a_mask_that_first_appears_late_is_not_ignored(tmp_path, first, late):
    record = {"input_ids": [1, 2]} | first
    with pytest.raises(PackprepError, match=f"line 9001: field '{late}' is here but not in"):
        build(tmp_path, [record] * 9000 + [record | {late: [1, 0]}])


def test_ids_beside_text_are_used_with_a_warning(tmp_path, caplog):
    records = [{"text": "the river", "input_ids": [1, 2, 3], "labels": 1}]
    build(tmp_path, records, tokenizer=TINY)
    assert read_documents(tmp_path / "out") == {0: [1, 2, 3]} and "--kind text" in caplog.text
    build(tmp_path, records, tokenizer=TINY, kind="text")
    assert read_documents(tmp_path / "out") == {0: [*tiny().encode("the river").ids, 0]}


def test_ids_may_have_another_name_or_be_a_bare_list(tmp_path):
    build(tmp_path, [{"a": {"b": [1, 2]}, "m": [0, 1]}], field=["input_ids=a.b", "mask=m"])
    assert read_segments(tmp_path / "out") == {0: [(0, [1, 2], [False, True])]}
    for text in (as_jsonl(IDS), json.dumps(IDS)):
        assert texts(save(tmp_path / "b.json", text), role="input_ids") == IDS
    packprep.build(map(np.array, IDS), tmp_path / "arrays", seq_len=64)
    assert read_documents(tmp_path / "arrays") == dict(enumerate(IDS))


def test_tables_give_arrays_not_lists(tmp_path):
    path = save(tmp_path / "a.parquet", as_parquet([{"input_ids": ids} for ids in IDS]))
    rows = texts(path, chunk_bytes=500, role="input_ids")
    assert {type(row) for row in rows} == {np.ndarray} and [row.tolist() for row in rows] == IDS


@pytest.fixture
def megatron(tmp_path):
    """Writes each document of IDS as two sequences, with Megatron's own builder."""
    import megatron.core.datasets.indexed_dataset as module

    def write(dtype=np.int32, documents=IDS, ended=True):
        import torch

        builder = module.IndexedDatasetBuilder(str(tmp_path / "text.bin"), dtype=dtype)
        for ids in documents:
            if ended:
                builder.add_document(ids, [1, len(ids) - 1])
            else:
                builder.add_item(torch.tensor(ids))
        builder.finalize(str(tmp_path / "text.idx"))
        return tmp_path / "text"

    return write


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dtype", "ended"), [("uint16", True), ("int32", True), ("int64", False)])
def test_megatron_files_are_read_by_any_of_their_names(tmp_path, megatron, dtype, ended):
    documents = [[token % 2**16 for token in ids] for ids in IDS] if dtype == "uint16" else IDS
    prefix = megatron(getattr(np, dtype), documents, ended)
    both = [f"{prefix}.bin", f"{prefix}.idx"]
    for name in (prefix, *both, both, tmp_path, f"{tmp_path}/*", f"{tmp_path}/*.idx"):
        records = read(name, 300, 100, role="input_ids")
        assert [(n, ids.tolist()) for n, ids in records] == list(enumerate(documents, 1))
    packprep.build(prefix, tmp_path / "out", seq_len=16)
    assert read_documents(tmp_path / "out") == dict(enumerate(documents))
    assert read_table(tmp_path / "out")[0]["source"] == f"{prefix}.bin"


@pytest.mark.filterwarnings("ignore")
def test_damaged_megatron_files_lose_no_token_silently(tmp_path, megatron):
    prefix, rng, refused = megatron(), random.Random(1), 0
    index = (tmp_path / "text.idx").read_bytes()
    for _ in range(300):
        position = rng.randrange(len(index))
        rest = rng.choice([b"", *[rng.randbytes(1) + index[position + 1 :]] * 4])
        save(tmp_path / "text.idx", index[:position] + rest)
        try:
            rows = texts(prefix, chunk_bytes=300, role="input_ids")
        except PackprepError as error:
            assert "text.bin: not a whole pair" in str(error)
            refused += 1
        else:
            assert np.concatenate(rows).tolist() == [token for ids in IDS for token in ids]
    assert refused > 250
    save(tmp_path / "text.idx", index)
    save(tmp_path / "text.bin", (tmp_path / "text.bin").read_bytes()[:-4])
    with pytest.raises(PackprepError, match="not as long as"):
        read(prefix)


def test_long_lists_in_json_are_read_as_python_reads_them_or_refused(tmp_path):
    """Such lists are parsed straight into arrays."""
    start = '{"input_ids": [' + "7, " * 300
    endings = ["8]", "8 ]", "-0]", "8.0]", "true]", "08]", "8 9]", ",8]", "8-9]", "-]", "8,]"]
    endings += ["8.5]", "[8]]", '"8"]', "-8]", f"{2**64 + 8}]", f"{8 - 2**64}]"]
    for number, ending in enumerate(endings):
        (tmp_path / f"{number:02}.jsonl").write_text(f"{start}5]}}\n{start}{ending}}}\n")
    out = tmp_path / "out"
    packprep.build(sorted(tmp_path.glob("*.jsonl")), out, seq_len=512, on_bad_record="skip")
    last_ids = {doc: segments[0][1][-1] for doc, segments in read_segments(out).items() if doc % 2}
    assert last_ids == {1: 8, 3: 8, 5: 0, 7: 8, 9: 1}
