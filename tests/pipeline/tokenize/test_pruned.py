import json
import random
from dataclasses import fields

import numpy as np
import pytest
from tokenizers import Tokenizer

from packprep.formats.manifest import TokenizerInfo
from packprep.pipeline.tokenize import encoder
from packprep.pipeline.tokenize.encoder import Encoder, encode_with_places
from packprep.pipeline.tokenize.engines import HARD_TEXTS
from packprep.pipeline.tokenize.families import BYTE_LEVEL_NORMALIZERS
from packprep.pipeline.tokenize.pruned import PrunedReference
from packprep.pipeline.tokenize.reference import ReferenceTokenizer
from tests.building import TINY, build, chatml, random_chats, random_pairs, random_texts, read_rows
from tests.pipeline.tokenize.samples import hub_json, make_definition, mixed_texts, to_bytes

INFO = TokenizerInfo(**dict.fromkeys(field.name for field in fields(TokenizerInfo)))


@pytest.fixture(autouse=True)
def _small_inputs_are_left_to_the_reference(monkeypatch):
    monkeypatch.setattr(encoder, "_WORTH_A_FAST_ENGINE", 1000)


def as_lists(tokens):
    return [tokens[index].tolist() for index in range(len(tokens))]


def test_a_real_vocabulary_is_pruned_and_gives_the_same_ids():
    text = hub_json("openai-community/gpt2")
    whole, pruned = ReferenceTokenizer("test", text), PrunedReference("test", text.encode())
    for texts in ([""], ["Packing <|endoftext|> unbelievably"], HARD_TEXTS, mixed_texts()[:500]):
        assert pruned.load_tokens_of(texts)
        for parse in (False, True):
            assert as_lists(pruned.encode(texts, parse)) == as_lists(whole.encode(texts, parse))
    assert pruned.tokenizer(True).get_vocab_size() < 5000

    unseen = ["extraordinary circumstances"]
    assert as_lists(pruned.encode(unseen, False)) != as_lists(whole.encode(unseen, False))


def unusual_tokenizer(rng):
    """It may lack a byte's token, have tokens that no merge makes, or give two tokens one id."""
    tokens = ["<unk>", *rng.sample("abeĠĊÃ©Ìģ", rng.choice([8, 9]))]
    merges = [rng.choices(tokens, k=2) for _ in range(30)]
    merges += [["".join(rng.choice(merges)), rng.choice(tokens)] for _ in range(30)]
    tokens = dict.fromkeys([*tokens, *map("".join, merges), "abab"])
    vocab = {token: token_id for token_id, token in enumerate(tokens)}
    if rng.random() < 0.1:
        vocab["".join(merges[0])] = 1
    model = {
        "type": "BPE",
        "vocab": vocab,
        "merges": rng.choice([merges, ["#version: 0.2 - a comment", *map(" ".join, merges)]]),
        "unk_token": rng.choice([None, "<unk>"]),
        "fuse_unk": rng.random() < 0.5,
        "ignore_merges": rng.random() < 0.5,
    }
    added = [{"content": "<new>"} | {flag: rng.random() < 0.5 for flag in ("lstrip", "special")}]
    steps = [to_bytes(rng.random() < 0.5) | {"trim_offsets": True}]
    definition = make_definition(model, rng.choice(BYTE_LEVEL_NORMALIZERS), steps, added)
    # The library does not give this token the id that the file states.
    definition["added_tokens"][0]["id"] += 9
    return json.dumps(definition)


def test_unusual_tokenizers_keep_their_ids():
    rng = random.Random(0)
    pruned_count = 0
    for _ in range(60):
        definition = unusual_tokenizer(rng)
        whole = Tokenizer.from_str(definition)
        for _ in range(5):
            text = "".join(rng.choices([*"ab \né", "abab", "e\u0301", "x", "<new>"], k=4))
            small = Encoder(definition.encode(), INFO, "bytes")
            assert small.encode([text], parse=True).ids.tolist() == whole.encode(text).ids
            pruned_count += isinstance(small.reference, PrunedReference)
    assert pruned_count > 30


def test_tokens_merge_across_a_byte_that_smollm2_lacks():
    definition = hub_json("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokens = Encoder(definition.encode(), INFO, "digits").encode(["wait.\x04."], parse=False)
    assert tokens.ids.tolist() == Tokenizer.from_str(definition).encode("wait..").ids


@pytest.mark.parametrize(
    ("records", "options"),
    [
        (random_texts(20, mean=60), {"fim": 1.0}),
        (random_chats(20), {}),
        (random_pairs(20), {"share_prefixes": True}),
        ([{"prompt": "the ri", "completion": "ver <|im_end|>"}], {"kind": "completion"}),
    ],
    ids=["fim", "chats", "pairs", "literals"],
)
def test_a_small_build_has_the_rows_of_a_large_one(tmp_path, monkeypatch, records, options):
    tokenizer = Tokenizer.from_file(str(TINY))
    tokenizer.add_special_tokens(["<fim_prefix>", "<fim_suffix>", "<fim_middle>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    chatml(tmp_path).rename(tmp_path / "chat_template.jinja")
    rows = []
    for limit in (0, 1 << 20):
        monkeypatch.setattr(encoder, "_WORTH_A_FAST_ENGINE", limit)
        settings = {"tokenizer": tmp_path, "seq_len": 256, "strict": False} | options
        rows.append(read_rows(build(tmp_path / str(limit), records, **settings)[0]))
    assert rows[0] == rows[1] != []


def test_a_large_batch_of_chats_prunes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "PrunedReference", lambda *_: pytest.fail("it was loaded"))
    out, _ = build(tmp_path, random_chats(20), chat_template=chatml(tmp_path), seq_len=256)
    assert read_rows(out)


def test_ids_stay_the_same_as_a_growing_input_moves_to_the_fast_engine():
    whole = Tokenizer.from_file(str(TINY))
    growing = Encoder(TINY.read_bytes(), INFO, "bytes")
    is_fast = []
    for text in ["the", "row", "and", "of", "in", "is", "packing " * 200, "tokens"]:
        assert growing.encode([text], parse=True).ids.tolist() == whole.encode(text).ids
        is_fast.append(growing.fast_engine is not None)
    assert is_fast == [False] * 6 + [True] * 2


@pytest.mark.parametrize("literals", [(), [(4, 17)]])
def test_places_and_literals_are_the_references(literals):
    text = "the <|endoftext|> row <|endoftext|>"
    found, expected = (
        encode_with_places(
            Encoder(TINY.read_bytes(), INFO, family), [text], [literals], [range(30)]
        )
        for family in ("bytes", None)
    )
    assert as_lists(found.tokens) == as_lists(expected.tokens)
    assert np.array_equal([found.ended, found.started], [expected.ended, expected.started])
