"""A build that stopped at long records is answered without tokenizing, and with the same bytes."""

import random

import pytest

from packprep.formats.manifest import WORK
from packprep.pipeline.stages import encode
from packprep.pipeline.stages.stop import BuildStopped
from tests.building import (
    AtStep,
    build_in_pieces,
    chatml,
    random_chats,
    random_pairs,
    random_texts,
    stored_bytes,
    tiny,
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
GROUPS = [
    {"prompt": chat["messages"][:-1], "completions": [text, "", "a"], "weight": [1, 0, 2], "r": n}
    for n, (chat, text) in enumerate(zip(CHATS, random_texts(20, mean=5), strict=False))
]
INPUTS = {
    "chats": ([CHATS], {}),
    "sifted": ([CHATS], {"drop_duplicates": True, "validation": 3, "where": "id!=4"}),
    "pairs": ([random_pairs(30)], {"share_prefixes": True, "align": 4}),
    "turns": ([CHATS], {"train_on": "each", "share_prefixes": True}),
    "groups": ([GROUPS], {"keep_column": "r", "share_prefixes": True}),
    "lossy": ([[*CHATS, CHATS[0] | {"persona": "The mill opened in the spring."}]], {}),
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
    options["tokenizer"] = tmp_path / "tokenizer.json"
    options["tokenizer"].write_text(tiny().to_str(pretty=True))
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
        ("turns", {"overflow": "keep-turns"}),
        ("groups", {"seq_len": 96, "overflow": "keep-end"}),
        ("lossy", {"strict": False, "overflow": "keep-start"}),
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


@pytest.mark.parametrize(
    "change",
    [
        {"seq_len": 40},
        {"max_doc_len": 40},
        {"train_on": "last"},
        ("in/0.jsonl", "river", "revir"),
        ("chatml.jinja", "}}\n{{", "}}:{{"),
        ("tokenizer.json", '"normalizer": null', '"normalizer": {"type": "Lowercase"}'),
    ],
    ids=str,
)
def test_shorter_rows_other_options_or_changed_files_are_tokenized(tmp_path, tokenized, change):
    options = stopped_build(tmp_path, "chats") | {"overflow": "keep-turns"}
    if isinstance(change, dict):
        options |= change
    else:
        name, old, new = change
        (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))
    tokenized.clear()
    build_in_pieces(tmp_path / "in", tmp_path / "out", **options)
    assert sum(tokenized) == len(CHATS)
    assert_is_as_if_built_directly(tmp_path, options)


@pytest.mark.parametrize("file", ["outlines", "column0-0", "receipt.json"])
def test_only_a_damaged_chunk_is_tokenized_again(tmp_path, tokenized, file):
    options = stopped_build(tmp_path, "chats") | {"overflow": "keep-end"}
    damaged = min((tmp_path / "out" / WORK).glob(f"encode/*/{file}"))
    damaged.write_bytes(bytes(damaged.stat().st_size))
    tokenized.clear()
    build_in_pieces(tmp_path / "in", tmp_path / "out", **options)
    assert 0 < sum(tokenized) < len(CHATS)
    assert_is_as_if_built_directly(tmp_path, options)


@pytest.mark.parametrize("stage", ["Tokenizing", "Writing"])
@pytest.mark.parametrize(
    ("first", "second"), [("keep-end", "keep-end"), ("drop", "keep-end"), ("keep-end", "drop")]
)
def test_an_interrupted_answer_can_be_repeated_or_changed(tmp_path, stage, first, second):
    """Under `drop`, writing deletes the very tokens that the stopped build has left."""

    def interrupt():
        raise KeyboardInterrupt

    options = stopped_build(tmp_path, "chats") | {"overflow": first}
    options["sizes"] |= {"block_chunks": 1, "group_segments": 10}
    with pytest.raises(KeyboardInterrupt):
        observer = AtStep(stage, 2, interrupt)
        build_in_pieces(tmp_path / "in", tmp_path / "out", observer=observer, **options)
    options["overflow"] = second
    build_in_pieces(tmp_path / "in", tmp_path / "out", **options)
    assert_is_as_if_built_directly(tmp_path, options)


@pytest.mark.parametrize("options", [{"seq_len": None}, {"overflow": "drop"}])
def test_a_build_that_cannot_stop_saves_no_outlines(tmp_path, monkeypatch, options):
    saved = []
    monkeypatch.setattr(encode, "save_outline", lambda *arguments: saved.append(arguments))
    source = write_jsonl(tmp_path / "a.jsonl", CHATS)
    build_in_pieces(source, tmp_path / "out", chat_template=chatml(tmp_path), **options)
    assert saved == []
