"""Inputs and options that do not fit together are refused or doubted before any encoding."""

import json

import pytest
from tokenizers import Tokenizer

import packprep
from packprep import PackprepError
from packprep.pipeline.stages.stop import BuildStopped
from tests.building import (
    TINY,
    build,
    build_from,
    chatml,
    expected_documents,
    hub_file,
    read_documents,
    read_rows,
    tiny,
    turns,
    write_jsonl,
)


@pytest.fixture
def warnings_of(tmp_path, caplog):
    """Builds, and returns the warnings. A doubt among them must stop a strict build."""

    def warnings():
        return [record.message for record in caplog.records if record.levelname == "WARNING"]

    def build(inputs, name="out", **options):
        caplog.clear()
        options = {"tokenizer": TINY, "seq_len": 32, "overwrite": True} | options
        try:
            packprep.build(inputs, tmp_path / name, **options)
        except BuildStopped as stop:
            packprep.build(inputs, tmp_path / name, strict=False, **options)
            assert str(stop).startswith(warnings()[0])
        else:
            assert all("No fast engine" in line or "duplicate" in line for line in warnings())
        return warnings()

    return build


def test_different_eos_tokens_are_doubted(warnings_of, tmp_path):
    a, b, c = (tmp_path / name for name in "abc")
    warnings_of([{"text": "the row"}], "a")
    warnings_of([{"text": "a river"}], "b", eos_token="<|im_end|>")
    warnings_of([{"text": "a mill"}], "c")
    assert not warnings_of([a, c])
    for inputs in ([a, b], [b, write_jsonl(tmp_path / "new.jsonl", ["rain"])]):
        [warning] = warnings_of(inputs)
        assert "different EOS tokens" in warning and f"id 2 in {b}" in warning
    assert not warnings_of(inputs, eos_token="<|im_end|>")
    assert [ids[-1] for ids in read_documents(tmp_path / "out").values()] == [2, 2]


def test_a_file_that_a_dataset_holds_is_doubted_under_any_name_and_after_a_repack(
    warnings_of, tmp_path
):
    warnings_of(write_jsonl(tmp_path / "a.jsonl", ["the row"]), "first")
    warnings_of(tmp_path / "first", "second")
    copy = write_jsonl(tmp_path / "copy.jsonl", ["the row"])
    assert not warnings_of([tmp_path / "second", write_jsonl(tmp_path / "new.jsonl", ["rain"])])
    for name in ("first", "second"):
        [warning] = warnings_of([tmp_path / name, copy])
        assert warning.startswith(f"{tmp_path / name} already holds {copy}")
    assert "hold the same file" in warnings_of([tmp_path / "first", tmp_path / "second"])[0]
    for other in (copy, tmp_path / "second"):
        (warning,) = warnings_of([tmp_path / "first", other], drop_duplicates=True)
        assert "1 duplicate" in warning and len(read_documents(tmp_path / "out")) == 1


def test_a_large_build_on_the_reference_says_why_and_at_what_cost(
    warnings_of, tmp_path, monkeypatch
):
    slow = tmp_path / "slow.json"
    slow.write_text(json.dumps(json.loads(TINY.read_text()) | {"normalizer": {"type": "NFKC"}}))
    assert not warnings_of([{"text": "the row"}], tokenizer=slow)
    monkeypatch.setattr("packprep.pipeline.stages.preflight._WORTH_A_SPEED_WARNING", 1)
    [warning] = warnings_of([{"text": "the row"}], tokenizer=slow)
    assert "it has the normalizer NFKC" in warning and "minutes of CPU time" in warning
    assert not warnings_of([{"text": "the row"}], tokenizer=slow, engine="hf")
    assert not warnings_of([{"text": "the row"}])
    unigram = hub_file("google-t5/t5-small")
    [warning] = warnings_of(
        [{"prompt": "the", "completion": " row"}], tokenizer=unigram, kind="completion"
    )
    assert "masks need offsets" in warning


def test_the_two_sides_of_a_split_merge_without_a_word_but_not_in_place(
    warnings_of, tmp_path, caplog
):
    warnings_of([{"text": f"row {n}"} for n in range(5)], "split", validation=2)
    sides = [tmp_path / "split/validation", tmp_path / "split"]
    with caplog.at_level("INFO"):
        assert not warnings_of(sides) and "not read with it" not in caplog.text
        assert not warnings_of(sides[1:]) and "not read with it" in caplog.text
    with pytest.raises(packprep.PackprepError, match="would be deleted"):
        warnings_of(sides[:1], "split")


def test_datasets_of_different_tokenizers_are_not_merged(tmp_path):
    (tmp_path / "other.json").write_text(TINY.read_text().replace("im_start", "other"))
    a, _ = build(tmp_path / "a", ["x"])
    b, _ = build(tmp_path / "b", ["x"], tokenizer=tmp_path / "other.json")
    with pytest.raises(PackprepError, match="mean other tokens"):
        packprep.build([a, b], tmp_path / "both", seq_len=64)
    build_from([a, write_jsonl(tmp_path / "y.jsonl", ["y"])], tmp_path / "both")
    assert read_documents(tmp_path / "both") == expected_documents(["x", "y"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": TINY}, "token id 70,000"),
        ({"train_on": "last"}, "--train-on cannot change"),
        ({"eos_token": "x"}, "--eos-token cannot change"),
    ],
)
def test_options_that_contradict_the_stored_tokens_are_refused(tmp_path, options, message):
    built, _ = build(tmp_path, [{"input_ids": [1, 70_000], "mask": [0, 1]}], tokenizer=None)
    with pytest.raises(PackprepError, match=message):
        packprep.build(built, tmp_path / "again", seq_len=8, **options)


def test_repacking_takes_a_tokenizer_that_needs_its_eos_named(tmp_path):
    (tmp_path / "t.json").write_text(TINY.read_text().replace("endoftext", "stop"))
    options = {"tokenizer": tmp_path / "t.json", "eos_token": "<|stop|>"}
    built, _ = build(tmp_path / "a", ["x"], **options)
    packprep.build(built, tmp_path / "again", seq_len=8, **options)
    assert read_documents(tmp_path / "again") == read_documents(built)


def test_a_dataset_given_as_the_tokenizer_keeps_its_eos(tmp_path):
    built, _ = build(tmp_path / "a", ["x"], eos_token="<|im_end|>")
    assert read_documents(build(tmp_path / "b", ["x"], tokenizer=built)[0]) == read_documents(built)


def test_fim_asks_for_the_original_text(tmp_path):
    tokenizer = Tokenizer.from_file(str(TINY))
    tokenizer.add_special_tokens(["<fim_prefix>", "<fim_suffix>", "<fim_middle>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    built, _ = build(tmp_path / "a", ["the row"], tokenizer=tmp_path)
    with pytest.raises(PackprepError, match="from the original files"):
        packprep.build(built, tmp_path / "refused", tokenizer=tmp_path, seq_len=64, fim=1)
    out, _ = build(tmp_path / "b", ["the row"], tokenizer=tmp_path, fim=1)
    assert read_documents(out)[0][0] == tokenizer.token_to_id("<fim_prefix>")


TEXT = "a<|im_end|>b"
ANSWER = {"prompt": "a", "completion": "b"}
CHAT = {"messages": turns("a", "b")}
PAIR = {"prompt": turns("a"), "chosen": turns("a", "b")[1:], "rejected": turns("a", "c")[1:]}
RENDERED = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n"
TEMPLATE = {"chat_template": "chatml.jinja"}
IDS = {"input_ids": tiny().encode("ab").ids}
PARSE_END = {"special_tokens": "<|im_end|>"}
# No document is chosen at this rate, so the text stays as it is.
FIM = {"fim": 1e-9, "tokenizer": "code.json"}


@pytest.mark.parametrize(
    ("record", "mistake", "advice", "mended", "text"),
    [
        ("a", {"tokenizer": None}, "Give --tokenizer", {}, "a<|endoftext|>"),
        ("a", {"tokenizer": "no.json"}, "or a tokenizer.json", {}, "a<|endoftext|>"),
        ("a", {"eos_token": "end?"}, "<|im_end|>", {"eos_token": "<|im_end|>"}, "a<|im_end|>"),
        (IDS, TEMPLATE, "--chat-template cannot change", {}, "ab"),
        (IDS, PARSE_END, "Leave it out", {}, "ab"),
        (CHAT, {}, "or --chat-template FILE", TEMPLATE, RENDERED),
        (CHAT, {}, "instruction-tuned model's tokenizer", {"tokenizer": "tuned"}, RENDERED),
        (CHAT, {"chat_template": "no"}, "path of a Jinja file", TEMPLATE, RENDERED),
        (ANSWER, {"kind": "chat"}, "--kind completion", {"kind": "completion"}, "ab<|endoftext|>"),
        (
            ANSWER,
            TEMPLATE | {"kind": "completion"},
            "--kind chat",
            TEMPLATE | {"kind": "chat"},
            RENDERED,
        ),
        (
            ANSWER,
            {"tokenizer": "tuned"},
            "Pass --kind chat",
            {"tokenizer": "tuned", "kind": "chat"},
            RENDERED,
        ),
        (
            ANSWER,
            {"tokenizer": "tuned"},
            "or --kind completion",
            {"tokenizer": "tuned", "kind": "completion"},
            "ab<|endoftext|>",
        ),
        (TEXT, {"special_tokens": "<|x|>"}, "<|im_end|>", PARSE_END, f"{TEXT}<|endoftext|>"),
        (
            TEXT,
            FIM | {"special_tokens": "<|x|>"},
            "name some of its tokens, such as <|endoftext|>,<|im_end|>.",
            FIM | {"special_tokens": "<|endoftext|>,<|im_end|>"},
            f"{TEXT}<|endoftext|>",
        ),
        (
            TEXT,
            FIM | {"special_tokens": "parse"},
            "Name only the other",
            FIM | PARSE_END,
            f"{TEXT}<|endoftext|>",
        ),
        (PAIR, TEMPLATE | {"train_on": "each"}, "Build them apart", TEMPLATE, RENDERED),
    ],
)
def test_obeying_the_advice_gives_the_right_tokens(
    tmp_path, monkeypatch, record, mistake, advice, mended, text
):
    monkeypatch.chdir(tmp_path)
    chatml(tmp_path)
    chatml(tmp_path / "tuned").rename("tuned/chat_template.jinja")
    (tmp_path / "tuned/tokenizer.json").write_bytes(TINY.read_bytes())
    code = Tokenizer.from_str(TINY.read_text().replace("<|im_start|>", "<fim_prefix>"))
    code.add_special_tokens(["<fim_suffix>", "<fim_middle>"])
    code.save("code.json")
    with pytest.raises(PackprepError) as error:
        build(tmp_path, [record], **mistake)
    assert advice in str(error.value)
    (row,) = read_rows(build(tmp_path, [record], **mended)[0])
    first_sequence = row["input_ids"][: row["cu_seqlens"][1]]
    assert first_sequence == Tokenizer.from_file(str(TINY)).encode(text).ids
