import gzip
import json

import pyarrow as pa
import pytest
from tokenizers import Tokenizer, processors

import packprep
from packprep.pipeline.tokenizing.engine import HARD_TEXTS
from packprep.pipeline.tokenizing.spec import load_spec
from tests.building import TINY, build, hub_file, read_documents, tiny
from tests.support import shared

# name: (EOS, family, stored type)
REAL = {
    "openai-community/gpt2": ("<|endoftext|>", "bytes", "uint16"),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("<|im_end|>", "digits", "uint16"),
    "google-t5/t5-small": ("</s>", "unigram", "uint16"),
    "google/flan-t5-small": ("</s>", "unigram", "uint16"),
    "google-bert/bert-base-uncased": ("[SEP]", "wordpiece", "uint16"),
    "tokenizers/qwen/tokenizer.json": ("<|endoftext|>", "bytes", "uint32"),
    "tokenizers/gpt_neox/tokenizer.json": ("<|endoftext|>", "bytes", "uint16"),
}


@pytest.mark.parametrize("name", REAL)
def test_real_text_comes_back_as_tokenizers_encodes_it(tmp_path, caplog, name):
    folder = shared("text")
    lines = (folder / "c4_demo.jsonl").read_bytes().splitlines()
    lines += gzip.decompress((folder / "dolma_000.json.gz").read_bytes()).splitlines()
    texts = [json.loads(line)["text"] for line in lines]
    texts += [line.decode() for line in (folder / "wiki_demo.txt").read_bytes().splitlines()]
    file = shared(name) if name.endswith(".json") else hub_file(name)
    given = str(file) if name.endswith(".json") else name
    eos, family, stored = REAL[name]

    packprep.build(folder, tmp_path, tokenizer=given, seq_len=512)
    reference = Tokenizer.from_file(str(file))
    eos = reference.token_to_id(eos)
    expected = [e.ids + [eos] * (e.ids[-1] != eos) for e in reference.encode_batch_fast(texts)]
    assert read_documents(tmp_path) == dict(enumerate(expected))
    assert load_spec(str(file), None, templates=False).family == family
    assert "encoded again" not in caplog.text
    schema = pa.ipc.open_stream(next(tmp_path.glob("shard-*")).read_bytes()).schema
    assert str(schema.field("input_ids").type.value_type) == stored


def test_unigram_pieces_do_not_turn_typed_text_into_control_tokens(tmp_path):
    file = hub_file("google-t5/t5-small")
    reference = Tokenizer.from_file(str(file))
    reference.encode_special_tokens = True
    typed = "a </s> b <pad> <extra_id_0>"
    assert reference.encode(typed).ids.count(1) == 2  # The library's own switch is not enough.
    out, _ = build(tmp_path, [typed, *HARD_TEXTS], tokenizer=file)
    ids, *others = (ids for _, ids in sorted(read_documents(out).items()))
    assert ids.count(1) == 1 and not {0, 32099} & set(ids)
    assert others == [encoding.ids for encoding in reference.encode_batch(HARD_TEXTS)]


def save(folder, change=lambda tokenizer: None, **configs):
    tokenizer = Tokenizer.from_file(str(TINY))
    change(tokenizer)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, config in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(config))
    return folder


def only_document(tmp_path, text, tokenizer, **options):
    return read_documents(build(tmp_path, [text], tokenizer=tokenizer, **options)[0])[0]


def test_stored_truncation_and_padding_are_off(tmp_path):
    folder = save(tmp_path / "t", lambda t: (t.enable_truncation(4), t.enable_padding(length=99)))
    text = "the river " * 9
    assert only_document(tmp_path, text, folder) == [*tiny().encode(text).ids, 0]


@pytest.mark.parametrize(
    ("template", "before", "after"),
    [("B $A", [1], [0]), ("B $A E", [1], [0]), ("$A B", [], [1, 0])],
)
def test_the_post_processor_frames_and_one_eos_ends(tmp_path, template, before, after):
    processor = processors.TemplateProcessing(template, special_tokens=[("B", 1), ("E", 0)])
    folder = save(tmp_path / "t", lambda t: setattr(t, "post_processor", processor))
    out, stats = build(tmp_path, ["the", "", "row"], tokenizer=folder)
    framed = [before + tiny().encode(text).ids + after for text in ("the", "row")]
    assert read_documents(out) == {0: framed[0], 2: framed[1]}
    assert stats["drop_reasons"] == {"empty": 1}


@pytest.mark.parametrize(
    ("configs", "flag", "eos"),
    [
        ({}, None, 0),
        ({"config": {"eos_token_id": [2, 1]}}, None, 2),
        (
            {"config": {"eos_token_id": 2}, "tokenizer_config": {"eos_token": "<|im_start|>"}},
            None,
            1,
        ),
        ({"special_tokens_map": {"eos_token": {"content": "<|im_end|>"}}}, None, 2),
        ({"tokenizer_config": {"eos_token": "<|im_start|>"}}, "<|im_end|>", 2),
    ],
)
def test_where_the_eos_comes_from(tmp_path, configs, flag, eos):
    assert only_document(tmp_path, "a", save(tmp_path / "t", **configs), eos_token=flag)[-1] == eos


def test_tokens_declared_only_in_the_config_are_used(tmp_path):
    size = tiny().get_vocab_size()
    declared = {size: {"content": "<think>"}, size + 1: {"content": "<end>", "special": True}}
    config = {"added_tokens_decoder": declared, "eos_token": "<end>"}
    folder = save(tmp_path / "t", tokenizer_config=config)
    assert only_document(tmp_path, "<think>", folder) == [size, size + 1]


def test_a_tokenizer_without_an_eos_asks_for_one(tmp_path):
    (tmp_path / "t.json").write_text(TINY.read_text().replace("endoftext", "stop"))
    with pytest.raises(packprep.PackprepError, match=r"--eos-token.*<\|stop\|>"):
        build(tmp_path, ["a"], tokenizer=tmp_path / "t.json")


@pytest.mark.parametrize("content", ["", "[]", '{"model": 3}', '{"model": {"vocab": {"</s>": 0}}}'])
def test_a_broken_tokenizer_file_is_named(tmp_path, content):
    (tmp_path / "t.json").write_text(content)
    with pytest.raises(packprep.PackprepError, match=r"t\.json"):
        build(tmp_path, ["a"], tokenizer=tmp_path / "t.json", eos_token="</s>")
    assert not (tmp_path / "out").exists()
