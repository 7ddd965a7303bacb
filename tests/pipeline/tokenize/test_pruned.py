import json
from dataclasses import fields

import numpy as np
import pytest
from tokenizers import Tokenizer

from packprep.formats.manifest import TokenizerInfo
from packprep.pipeline.tokenize import encoder
from packprep.pipeline.tokenize.encoder import Encoder, encode_with_places
from packprep.pipeline.tokenize.engines import HARD_TEXTS
from packprep.pipeline.tokenize.pruned import PrunedReference
from packprep.pipeline.tokenize.reference import ReferenceTokenizer
from tests.building import TINY
from tests.pipeline.tokenize.samples import FLAGS, hub_json, mixed_texts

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


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_unusual_models_keep_their_ids(ignore_merges):
    definition = json.loads(TINY.read_bytes())
    tokens = ["a", "b", "c", "<unk>", "ab", "abc", "<unk>a", "cc"]
    definition["model"] |= {
        "vocab": {token: token_id for token_id, token in enumerate(tokens)},
        "merges": ["a b", "<unk> a", "c c"],
        "unk_token": "<unk>",
        "fuse_unk": True,
        "ignore_merges": ignore_merges,
    }
    # The library does not give this token the id that the file states.
    definition["added_tokens"] = [FLAGS | {"id": 99, "content": "<new>"}]
    text = json.dumps(definition)
    pruned = PrunedReference("test", text.encode())
    texts = ["abc", "xxa<new>ab"]
    assert pruned.load_tokens_of(texts)
    expected = [encoding.ids for encoding in Tokenizer.from_str(text).encode_batch(texts)]
    assert as_lists(pruned.encode(texts, parse=True)) == expected


def test_text_that_the_normalizer_changes_gets_the_whole_vocabulary():
    definition = json.loads(TINY.read_bytes()) | {"normalizer": {"type": "NFC"}}
    text = json.dumps(definition)
    tokens = Encoder(text.encode(), INFO, "bytes").encode(["cafe\u0301"], parse=False)
    assert tokens.ids.tolist() == Tokenizer.from_str(text).encode("café").ids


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
