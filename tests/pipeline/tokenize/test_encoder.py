import gzip
import json
import re
import sys
from dataclasses import fields
from functools import partial
from itertools import compress, product

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, processors

import packprep
from packprep.formats.manifest import TokenizerInfo
from packprep.pipeline.tokenize import encoder, families
from packprep.pipeline.tokenize.definition import join_merges
from packprep.pipeline.tokenize.encoder import Encoder, encode_with_places
from packprep.pipeline.tokenize.spec import load_spec
from tests.building import (
    TINY,
    build,
    expected_documents,
    hub_file,
    read_documents,
    read_table,
    tiny,
)
from tests.pipeline.tokenize.samples import (
    PRE_TOKENIZERS,
    hub_json,
    make_definition,
    mixed_texts,
    pair_tokenizer,
    sentencepiece_tokenizer,
    with_flag,
)
from tests.support import shared, sweep

# Each real tokenizer has its EOS, its family, and the type in which its ids are stored.
REAL = {
    "openai-community/gpt2": ("<|endoftext|>", "bytes", "uint16"),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("<|im_end|>", "digits", "uint16"),
    "google-t5/t5-small": ("</s>", "unigram", "uint16"),
    "google/flan-t5-small": ("</s>", "unigram", "uint16"),
    "google-bert/bert-base-uncased": ("[SEP]", "wordpiece", "uint16"),
    "tokenizers/qwen/tokenizer.json": ("<|endoftext|>", "bytes", "uint32"),
    "tokenizers/gpt_neox/tokenizer.json": ("<|endoftext|>", "bytes", "uint16"),
}
HUGE = "a" * 101


def real_texts():
    folder = shared("text")
    lines = (folder / "c4_demo.jsonl").read_bytes().splitlines()
    lines += gzip.decompress((folder / "dolma_000.json.gz").read_bytes()).splitlines()
    texts = [json.loads(line)["text"] for line in lines]
    return texts + [line.decode() for line in (folder / "wiki_demo.txt").read_bytes().splitlines()]


def test_a_folder_of_real_text_comes_back_whole(tmp_path):
    packprep.build(shared("text"), tmp_path, tokenizer=TINY, seq_len=512)
    assert read_documents(tmp_path) == expected_documents(real_texts())


@pytest.mark.parametrize("name", REAL)
def test_real_text_comes_back_as_tokenizers_encodes_it(tmp_path, caplog, name):
    eos_token, family, stored_type = REAL[name]
    texts = sweep(real_texts(), 6)
    is_local = name.endswith(".json")
    file = shared(name) if is_local else hub_file(name)

    out, _ = build(tmp_path, texts, tokenizer=str(file) if is_local else name, seq_len=512)
    reference = Tokenizer.from_file(str(file))
    eos = reference.token_to_id(eos_token)
    encoded = [encoding.ids for encoding in reference.encode_batch_fast(texts)]
    expected = [ids if ids[-1] == eos else [*ids, eos] for ids in encoded]
    assert read_documents(out) == dict(enumerate(expected))
    assert load_spec(str(file), None, templates=False).family == family
    assert "encoded again" not in caplog.text
    schema = pa.ipc.open_stream(next(out.glob("shard-*")).read_bytes()).schema
    assert str(schema.field("input_ids").type.value_type) == stored_type


@pytest.mark.parametrize(
    ("template", "before", "after"),
    [("B $A", [1], [0]), ("B $A E", [1], [0]), ("$A B", [], [1, 0])],
)
def test_the_post_processor_frames_and_one_eos_ends(tmp_path, template, before, after):
    tokenizer = Tokenizer.from_file(str(TINY))
    special = [("B", 1), ("E", 0)]
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=special)
    tokenizer.save(str(tmp_path / "t.json"))
    out, stats = build(tmp_path, ["the", "", "row"], tokenizer=tmp_path / "t.json")
    framed = [before + tiny().encode(text).ids + after for text in ("the", "row")]
    assert read_documents(out) == {0: framed[0], 2: framed[1]}
    assert stats["drop_reasons"] == {"empty": 1}


@pytest.mark.parametrize("pair", [["a", "é"], ["a", " "], ["#version", "a"]])
def test_merges_keep_their_meaning_in_the_form_that_loads_quickly(pair):
    vocab = {token: index for index, token in enumerate([*pair, "".join(pair)])}
    definition = make_definition({"type": "BPE", "vocab": vocab, "merges": [pair]}, [], [])
    loaded = Tokenizer.from_str(join_merges(json.dumps(definition).encode()))
    assert json.loads(loaded.to_str())["model"]["merges"] == [pair]


def flagged_sentencepiece(form, flag):
    return with_flag(sentencepiece_tokenizer(*form), flag)


FLAGGED = list(product(families.SENTENCEPIECE_FORMS, ["lstrip", "rstrip", "normalized"]))


@pytest.mark.parametrize(
    "make",
    [
        *(
            partial(sentencepiece_tokenizer, *form)
            for form in sweep(families.SENTENCEPIECE_FORMS, 3)
        ),
        *(partial(flagged_sentencepiece, form, flag) for form, flag in sweep(FLAGGED, 7)),
        partial(flagged_sentencepiece, families.SENTENCEPIECE_FORMS[0], "normalized"),
        lambda: pair_tokenizer(PRE_TOKENIZERS["smollm2"]),
        lambda: json.loads(hub_json("google-bert/bert-base-uncased")),
    ],
)
def test_tokens_are_found_at_the_references_places(make):
    definition = make()
    sample = mixed_texts()[:400]
    places = [range(len(text) + 1) for text in sample]
    info = TokenizerInfo(**dict.fromkeys(field.name for field in fields(TokenizerInfo)))

    def find_tokens(family):
        tokenizer = Encoder(json.dumps(definition).encode(), info, family)
        return encode_with_places(tokenizer, sample, [()] * len(sample), places)

    found = find_tokens(families.find_family(definition))
    expected = find_tokens(None)
    assert np.array_equal(found.tokens.ids, expected.tokens.ids)
    is_wrong = (found.ended != expected.ended) | (found.started != expected.started)
    asked = [(text, place) for text in sample for place in range(len(text) + 1)]
    assert list(compress(asked, is_wrong)) == []


@pytest.fixture
def lower_limit(monkeypatch):
    """Lowers the limit on a word's length, in every module that has imported it."""
    for name, module in list(sys.modules.items()):
        if name.startswith("packprep.") and hasattr(module, "LONGEST_WORD"):
            monkeypatch.setattr(module, "LONGEST_WORD", 100)


@given(st.text("aa1-é ", max_size=30))
def test_the_limit_on_a_word_is_exact_wherever_it_lies(text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoder, "LONGEST_WORD", 4)
        assert encoder._has_huge_word(text, False) == bool(re.search(r"\S{5}| {5}", text))
        of_one_sort = re.search("[aé]{5}|[-é]{5}|1{5}| {5}", text)
        assert encoder._has_huge_word(text, True) == bool(of_one_sort)


@pytest.mark.parametrize("engine", ["auto", "hf"])
def test_a_huge_word_is_a_bad_record(tmp_path, lower_limit, engine):
    within = f"{HUGE[1:]}+{HUGE[1:]}"
    out, _ = build(tmp_path, ["one", f"a {HUGE} b", within], engine=engine, on_bad_record="skip")
    assert read_documents(out) == expected_documents(["one", "", within])
    assert read_table(out)[1]["detail"] == encoder.HUGE_WORD


def test_a_huge_word_in_an_answer_is_a_bad_record(tmp_path, lower_limit):
    records = [{"prompt": "a", "completion": answer} for answer in ("b", HUGE)]
    with pytest.raises(
        packprep.PackprepError, match=r"line 2: the text holds a word of over 10,000,000"
    ):
        build(tmp_path, records)
