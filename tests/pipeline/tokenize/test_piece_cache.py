import json
import random
from functools import partial
from itertools import product

import numpy as np
import pytest
from tokenizers import Tokenizer

from packprep.pipeline.tokenize import families, piece_bpe, piece_cache, subwords
from packprep.pipeline.tokenize.definition import decode_definition
from packprep.pipeline.tokenize.families import TEXT_START, CutRule, EngineMismatch
from packprep.pipeline.tokenize.piece_cache import PieceCacheEngine, PieceTable
from packprep.pipeline.tokenize.reference import ReferenceTokenizer
from packprep.pipeline.tokenize.tokens import Tokens
from tests.building import build, read_documents
from tests.pipeline.tokenize.samples import (
    FLAGS,
    PRE_TOKENIZERS,
    hub_json,
    make_definition,
    mixed_texts,
    pair_tokenizer,
    sentencepiece_tokenizer,
    unigram_tokenizer,
    with_flag,
)
from tests.support import sweep


def differing_texts(definition, family, parse):
    """Returns the texts to which the piece cache gives other ids than the reference does."""
    assert families.find_family(definition) == family
    text = json.dumps(definition)
    reference = ReferenceTokenizer("test", text)
    engine = PieceCacheEngine(family, text, reference)
    # The reference renames a Unigram model's control pieces; otherwise this is plain tokenizers.
    expected = reference.tokenizer(parse).encode_batch_fast(mixed_texts(), add_special_tokens=False)
    found = []
    for start in range(0, len(mixed_texts()), 500):
        tokens = engine.encode(mixed_texts()[start : start + 500], parse)
        found += [tokens[index].tolist() for index in range(len(tokens))]
    return [t for t, a, b in zip(mixed_texts(), found, expected, strict=True) if a != b.ids]


@pytest.fixture(params=[False, True], ids=["text", "parse"])
def parse(request):
    return request.param


@pytest.mark.parametrize("form", families.SENTENCEPIECE_FORMS)
def test_each_form_of_sentencepiece_bpe_gets_the_references_ids(form, parse):
    assert differing_texts(sentencepiece_tokenizer(*form), "sentencepiece", parse) == []


@pytest.mark.parametrize("form", families.SENTENCEPIECE_FORMS[3:5])
def test_a_large_sentencepiece_vocabulary_needs_no_fastokens(form, monkeypatch):
    monkeypatch.setattr(piece_bpe, "_MAX_RESPELLED_TOKENS", 0)
    monkeypatch.setattr(piece_bpe, "FastokensEngine", None)
    assert differing_texts(sentencepiece_tokenizer(*form), "sentencepiece", parse=False) == []


def test_a_respelled_bpe_gives_unknown_characters_their_byte_tokens(monkeypatch):
    """The unknown characters begin with the same bytes as known ones, and one is the separator."""
    tokens = [*families.BYTE_TOKENS, "▁", "a", "中", "😀", "▁中", "a😀"]
    vocab = {token: token_id for token_id, token in enumerate(tokens)}
    merges = [["▁", "中"], ["a", "😀"]]
    model = {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True}
    text = json.dumps(
        make_definition(model, *families.SENTENCEPIECE_FORMS[1]) | {"added_tokens": []}
    )
    reference = Tokenizer.from_str(text)
    monkeypatch.setattr(piece_bpe, "encode_texts", lambda *_: pytest.fail("fastokens was not used"))
    pieces = ["".join(characters) for characters in product(" a中丫😀😁b\0", repeat=3)]
    found = piece_bpe.BpeModel(reference, decode_definition(text)).encode(pieces)
    assert [found[i].tolist() for i in range(len(found))] == [
        reference.encode(p).ids for p in pieces
    ]


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("pre_tokenizers", families.UNIGRAM_PRE_TOKENIZERS)
@pytest.mark.parametrize("normalizers", families.UNIGRAM_NORMALIZERS)
def test_each_form_of_unigram_gets_the_references_ids(normalizers, pre_tokenizers, mapped):
    if mapped:
        normalizers = [json.loads(hub_json("google-t5/t5-small"))["normalizer"], *normalizers]
    assert (
        differing_texts(unigram_tokenizer(normalizers, pre_tokenizers), "unigram", parse=mapped)
        == []
    )


def test_a_bpe_that_splits_digits_gets_the_references_ids(parse):
    definition = pair_tokenizer(PRE_TOKENIZERS["smollm2"])
    assert differing_texts(definition, "digits", parse) == []


@pytest.mark.parametrize("setting", [None, "lowercase", "handle_chinese_chars", "clean_text"])
def test_wordpiece_gets_the_references_ids_under_each_setting(setting, parse):
    definition = json.loads(hub_json("google-bert/bert-base-uncased"))
    definition["normalizer"] |= {setting: False} if setting else {}
    assert differing_texts(definition, "wordpiece", parse) == []


def test_a_real_unigram_model_gets_the_references_ids(parse):
    assert differing_texts(json.loads(hub_json("google-t5/t5-small")), "unigram", parse) == []


def test_runs_of_spaces_and_line_breaks_may_be_added_tokens_as_in_gemma(parse):
    definition = sentencepiece_tokenizer(*families.SENTENCEPIECE_FORMS[2])
    size = len(definition["model"]["vocab"]) + len(definition["added_tokens"])
    for content in ("\n", "\n\n\n", "▁▁", "▁▁▁", "\t"):
        known = definition["model"]["vocab"].get(content)
        definition["added_tokens"].append(FLAGS | {"content": content, "id": known or size})
        if not known:
            size += 1
    assert differing_texts(definition, "sentencepiece", parse) == []


FLAGGED = [
    *product(families.SENTENCEPIECE_FORMS, ["lstrip", "rstrip", "normalized"]),
    *product(families.SENTENCEPIECE_FORMS[:1], ["rstrip", "normalized"]),
]


@pytest.mark.parametrize(("form", "flag"), sweep(FLAGGED, 2))
def test_added_tokens_may_match_more_than_their_spelling(form, flag):
    assert (
        differing_texts(
            with_flag(sentencepiece_tokenizer(*form), flag), "sentencepiece", parse=True
        )
        == []
    )


@pytest.mark.parametrize("flag", ["lstrip", "rstrip"])
def test_added_tokens_may_strip_white_space_under_unigram_and_wordpiece(flag):
    definition = unigram_tokenizer([], families.UNIGRAM_PRE_TOKENIZERS[0])
    assert differing_texts(with_flag(definition, flag), "unigram", parse=True) == []
    definition = json.loads(hub_json("google-bert/bert-base-uncased"))
    definition["added_tokens"][3][flag] = True
    assert differing_texts(definition, "wordpiece", parse=True) == []


def test_a_merge_may_have_an_empty_side():
    definition = sentencepiece_tokenizer(*families.SENTENCEPIECE_FORMS[1]) | {"added_tokens": []}
    definition["model"]["vocab"][""] = len(definition["model"]["vocab"])
    definition["model"]["merges"].append(["", "a"])
    assert differing_texts(definition, "sentencepiece", parse=False) == []


def test_merged_byte_tokens_are_refused():
    definition = sentencepiece_tokenizer(*families.SENTENCEPIECE_FORMS[1])
    definition["added_tokens"] = []
    definition["model"]["vocab"]["<0x41>a"] = len(definition["model"]["vocab"])
    definition["model"]["merges"].append(["<0x41>", "a"])
    with pytest.raises(EngineMismatch):
        differing_texts(definition, "sentencepiece", parse=False)


def test_a_build_gives_the_references_ids(tmp_path, caplog):
    file = tmp_path / "t.json"
    file.write_text(json.dumps(sentencepiece_tokenizer(*families.SENTENCEPIECE_FORMS[0])))
    sample = [text for text in mixed_texts()[:300] if text and "</s>" not in text]
    out, _ = build(tmp_path, sample, tokenizer=file)
    reference = Tokenizer.from_file(str(file))
    eos = reference.token_to_id("</s>")
    assert read_documents(out) == {i: [*reference.encode(t).ids, eos] for i, t in enumerate(sample)}
    assert "encoded again" not in caplog.text


@pytest.mark.parametrize("pre_tokenizers", families.UNIGRAM_PRE_TOKENIZERS)
@pytest.mark.parametrize("normalizers", families.UNIGRAM_NORMALIZERS[1:])
def test_long_unigram_pieces_are_normalized_in_parts(normalizers, pre_tokenizers, monkeypatch):
    monkeypatch.setattr(subwords, "_MAX_NORMALIZED_CHARACTERS", 1)
    normalizers = [json.loads(hub_json("google-t5/t5-small"))["normalizer"], *normalizers]
    assert (
        differing_texts(unigram_tokenizer(normalizers, pre_tokenizers), "unigram", parse=False)
        == []
    )


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_a_huge_word_never_reaches_the_reference(name, monkeypatch):
    text = "".join(random.Random(0).choices("etaoin19", k=70_000)) + "é—ab end"
    reference = ReferenceTokenizer("test", hub_json(name))
    encode = reference.encode
    sizes = [0]

    def record_and_encode(texts, parse):
        sizes.extend(map(len, texts))
        return encode(texts, parse)

    monkeypatch.setattr(reference, "encode", record_and_encode)
    family = families.find_family(json.loads(hub_json(name)))
    engine = PieceCacheEngine(family, hub_json(name), reference)
    assert engine.encode([text], False).ids.tolist() == encode([text], False).ids.tolist()
    assert max(sizes) < 1000


def test_control_a_cut_in_the_wrong_place_shows(monkeypatch):
    def careless(*args):
        rule = families.make_cut_rule(*args)
        rule.allow("'", "sS")
        return rule

    monkeypatch.setattr(piece_cache, "make_cut_rule", careless)
    definition = pair_tokenizer(PRE_TOKENIZERS["smollm2"])
    assert differing_texts(definition, "digits", parse=False)


@pytest.mark.parametrize(
    "make",
    [
        *(partial(sentencepiece_tokenizer, *form) for form in families.SENTENCEPIECE_FORMS),
        *(
            partial(unigram_tokenizer, [], pre_tokenizers)
            for pre_tokenizers in families.UNIGRAM_PRE_TOKENIZERS
        ),
        lambda: pair_tokenizer(PRE_TOKENIZERS["smollm2"]),
        lambda: json.loads(hub_json("google-bert/bert-base-uncased")),
    ],
)
def test_control_each_family_does_cut_its_text(make, monkeypatch):
    """An engine that passed every text on whole would agree with the reference too."""
    encoded = []

    def watched_table(rule, encode):
        def record_and_encode(pieces):
            encoded.extend(pieces)
            return encode(pieces)

        return PieceTable(rule, record_and_encode)

    monkeypatch.setattr(piece_cache, "PieceTable", watched_table)
    definition = make()
    text = "ab .1 中 " * 100
    reference = ReferenceTokenizer("test", json.dumps(definition))
    engine = PieceCacheEngine(families.find_family(definition), json.dumps(definition), reference)
    assert engine.encode([text], False).ids.tolist() == reference.encode([text], False).ids.tolist()
    assert 0 < len("".join(encoded)) < len(text) / 10


def test_a_full_table_starts_again_or_grows(monkeypatch):
    for capacity in (2, 1024):
        monkeypatch.setattr(piece_cache, "_TABLE_CAPACITY", capacity)
        definition = sentencepiece_tokenizer(*families.SENTENCEPIECE_FORMS[0])
        assert differing_texts(definition, "sentencepiece", parse=False) == []


def echoing_table(on_new_pieces):
    """A table that cuts before spaces, and gives each piece its code points as ids."""
    other, text_start, num_classes = 128, 129, 130
    classes = np.minimum(np.arange(ord(TEXT_START) + 2), other).astype(np.uint16)
    classes[ord(TEXT_START)] = text_start
    rule = CutRule(classes, np.zeros((num_classes, num_classes), bool))
    rule.allow(range(num_classes), [" ", text_start])
    rule.allow([text_start], range(num_classes))

    def encode(pieces):
        pieces = [piece.removeprefix(TEXT_START) for piece in pieces]
        on_new_pieces([piece for piece in pieces if piece])
        return Tokens.from_lists([list(map(ord, piece)) for piece in pieces])

    return PieceTable(rule, encode)


def test_each_distinct_piece_is_encoded_once():
    seen = []
    long = " " + "b" * 20
    table = echoing_table(seen.extend)
    table.encode(["a bb bb", "", f"a{long}{long}b"])
    table.encode([f"a ab bb{long}{long[:16]}{long[:-1]}c"])
    assert seen == ["a", " bb", long, long + "b", " ab", long[:16], long[:-1] + "c"]


def test_long_pieces_are_encoded_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(piece_cache, "_MAX_BYTES_AT_ONCE", 12)
    steps = []
    text = "aaaa bbb cccccccccccc d 😀"
    assert echoing_table(steps.append).encode([text]).tokens.ids.tolist() == list(map(ord, text))
    assert steps == [["aaaa", " bbb"], [" cccccccccccc"], [" d", " 😀"]]


def test_the_table_is_sound_after_an_error():
    table = echoing_table(lambda new: list(map(int, new)))
    with pytest.raises(ValueError, match="invalid literal"):
        table.encode(["1 2 x"])
    assert table.encode(["1 2"]).tokens.ids.tolist() == list(b"1 2")
