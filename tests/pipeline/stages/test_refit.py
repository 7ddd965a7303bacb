"""A build that stopped at long records is answered without tokenizing, and with the same bytes."""

import random

import pytest

from packprep.formats.manifest import WORK
from packprep.pipeline.stages import encode
from packprep.pipeline.stages.stop import BuildStopped
from tests.building import (
    build_in_pieces,
    chatml,
    random_chats,
    random_pairs,
    random_texts,
    stored_bytes,
    write_jsonl,
)


def weighted_ids(count):
    """Only some have a weight or an untrained token, so a column may begin in a later batch."""
    rng = random.Random(0)
    records = []
    for number in range(count):
        ids = [rng.randrange(99) for _ in range(rng.randrange(2, 90))]
        weights = [rng.choice([0, 0.5, 1]) if number % 9 == 8 else 1 for _ in ids]
        records.append({"input_ids": ids, "loss_weights": weights, "teacher": ids, "r": number})
    return records


CHATS = [chat | {"id": n, "url": "a"} for n, chat in enumerate(random_chats(30) * 2)]
INPUTS = {
    "chats": ([CHATS], {}),
    "sifted": ([CHATS], {"drop_duplicates": True, "validation": 3, "where": "id!=4"}),
    "pairs": ([random_pairs(30)], {"share_prefixes": True, "align": 4}),
    "ids": ([weighted_ids(30)], {"keep_column": ["teacher", "r"]}),
    "mixed": ([CHATS, random_texts(30, mean=40)], {}),
    "text": ([random_texts(60, mean=40)], {"overflow": "error"}),
    "limited": ([CHATS], {"seq_len": None, "max_doc_len": 64}),
    "bad": ([[*CHATS, {"messages": 1}]], {}),
}


@pytest.fixture
def tokenized(monkeypatch):
    """The sizes of the batches that have been tokenized, of which each chunk has several."""
    sizes = []

    def make_documents(records, *arguments, original=encode.make_documents):
        sizes.append(len(records))
        return original(records, *arguments)

    monkeypatch.setattr(encode, "make_documents", make_documents)
    monkeypatch.setattr("packprep.pipeline.stages.chunk_reader.BATCH_BYTES", 1024)
    return sizes


def stopped_build(tmp_path, name):
    files, options = INPUTS[name]
    for number, records in enumerate(files):
        write_jsonl(tmp_path / "in" / f"{number}.jsonl", records)
    options = options | {"engine": "hf", "strategy": "bfd", "sizes": {"min_chunk_bytes": 6000}}
    if name not in ("ids", "text"):
        options["chat_template"] = chatml(tmp_path)
    with pytest.raises(BuildStopped, match="too long"):
        build_in_pieces(tmp_path / "in", tmp_path / "out", **options)
    return options


def assert_is_as_if_built_directly(tmp_path, options):
    assert not (tmp_path / "out" / WORK).exists()
    build_in_pieces(tmp_path / "in", tmp_path / "direct", **options)
    assert stored_bytes(tmp_path / "out") == stored_bytes(tmp_path / "direct")


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("chats", {"overflow": "drop"}),
        ("chats", {"overflow": "keep-turns"}),
        ("chats", {"seq_len": None}),
        ("sifted", {"seq_len": 80, "overflow": "keep-start"}),
        ("pairs", {"overflow": "keep-end"}),
        ("pairs", {"seq_len": 512}),
        ("ids", {"overflow": "keep-end"}),
        ("mixed", {"seq_len": 512}),
        ("text", {"overflow": "split"}),
        ("limited", {"max_doc_len": None}),
        ("bad", {"on_bad_record": "skip", "overflow": "keep-turns"}),
    ],
)
def test_an_answer_tokenizes_nothing(tmp_path, tokenized, name, answer):
    options = stopped_build(tmp_path, name) | answer
    tokenized.clear()
    build_in_pieces(tmp_path / "in", tmp_path / "out", **options)
    assert tokenized == []
    assert_is_as_if_built_directly(tmp_path, options)


def test_an_answer_that_falls_short_can_be_followed_by_another(tmp_path, tokenized):
    options = stopped_build(tmp_path, "chats")
    tokenized.clear()
    with pytest.raises(BuildStopped, match="rows of 70 tokens"):
        build_in_pieces(tmp_path / "in", tmp_path / "out", **options, seq_len=70)
    options |= {"seq_len": 66, "overflow": "keep-turns"}
    build_in_pieces(tmp_path / "in", tmp_path / "out", **options)
    assert tokenized == []
    assert_is_as_if_built_directly(tmp_path, options)


@pytest.mark.parametrize("change", [{"seq_len": 40}, {"train_on": "last"}, {}])
def test_shorter_rows_other_options_or_other_input_are_tokenized(tmp_path, tokenized, change):
    options = stopped_build(tmp_path, "chats") | {"overflow": "keep-turns"} | change
    if not change:
        write_jsonl(tmp_path / "in" / "0.jsonl", CHATS[::-1])
    tokenized.clear()
    build_in_pieces(tmp_path / "in", tmp_path / "out", **options)
    assert sum(tokenized) == len(CHATS)
    assert_is_as_if_built_directly(tmp_path, options)
