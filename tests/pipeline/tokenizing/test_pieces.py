import json
import random
from dataclasses import fields
from functools import cache, partial
from itertools import compress, product

import numpy as np
import pytest
from tokenizers import Tokenizer

from packprep.formats.manifest import TokenizerInfo
from packprep.pipeline.tokenizing import cuts, families, piece_table, pieces
from packprep.pipeline.tokenizing.encoder import Encoder, _quick_to_load
from packprep.pipeline.tokenizing.engine import HARD_TEXTS, EngineMismatch
from packprep.pipeline.tokenizing.places import encode_with_places
from packprep.pipeline.tokenizing.reference import Reference
from packprep.pipeline.tokenizing.tokens import Tokens
from tests.building import TINY, build, hub_file, read_documents
from tests.pipeline.tokenizing.splitters import SPLITTERS
from tests.pipeline.tokenizing.test_engines import PIECES, hard_texts, pair_tokenizer
from tests.support import sweep

LETTERS = "ab-=.1é中か😀\n▁"
FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)


@cache
def texts():
    rng = random.Random(1)
    parts = [*PIECES, *LETTERS * 3, *"\u0600\u0d4e\u200b\u3000、。ｶﾞ\ufffd\u0338<~", "</s>", "a b"]
    parts += ["</s>", " </s> ", "[SEP]", "\U0001d165\u302e", "Σ", "\U0001d7d8", "й", "가"]
    mixed = ["".join(rng.choices(parts, k=rng.randint(0, 16))) for _ in range(1500)]
    runs = ["".join(rng.choices("ab-= ", k=rng.randint(1, 60))) for _ in range(500)]
    return [*mixed, *runs, *hard_texts()[::3], *HARD_TEXTS]


def assemble(model, size, normalizers, splitters):
    added = [{"content": "</s>", "special": True}, {"content": "<tool>"}, {"content": "a b"}]
    return json.loads(TINY.read_text()) | {
        "added_tokens": [FLAGS | token | {"id": size + i} for i, token in enumerate(added)],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "model": model,
    }


def sentencepiece(normalizers, splitters):
    """Some pairs of characters merge and others do not, whatever their kinds."""
    rng, tokens, merges = random.Random(0), list(LETTERS), []
    while len(merges) < 70:
        pair = rng.choices(tokens[:30], k=2)
        if "".join(pair) not in tokens:
            tokens.append("".join(pair))
            merges.append(pair)
    vocab = {t: i for i, t in enumerate([f"<0x{byte:02X}>" for byte in range(256)] + tokens)}
    model = {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True}
    return assemble(model, len(vocab), normalizers, splitters)


def unigram(normalizers, splitters):
    """Many paths tie in exact arithmetic, so the order of additions shows in the ids."""
    rng = random.Random(0)
    words = {"".join(rng.choices("ab-=▁é中", k=rng.randint(1, 4))) for _ in range(400)}
    vocab = [["<unk>", 0.0], *([w, -rng.choice([1, 2, 3, 4]) / 10] for w in sorted(words))]
    model = {"type": "Unigram", "unk_id": 0, "vocab": [*vocab, ["😀a", -0.1], ["a", -0.3]]}
    return assemble(model, len(model["vocab"]), normalizers, splitters)


@cache
def real(name):
    return hub_file(name).read_text()


def differing(spec, family, parse):
    assert families.family_of(spec) == family
    text = json.dumps(spec)
    reference = Reference("test", text)
    engine = pieces.PieceEngine(family, text, reference)
    # The reference renames a Unigram model's control pieces; otherwise this is plain tokenizers.
    expected = reference.tokenizer(parse).encode_batch_fast(texts(), add_special_tokens=False)
    found = []
    for start in range(0, len(texts()), 500):
        tokens = engine.encode(texts()[start : start + 500], parse)
        found += [tokens[index].tolist() for index in range(len(tokens))]
    return [t for t, a, b in zip(texts(), found, expected, strict=True) if a != b.ids]


@pytest.fixture(params=[False, True], ids=["text", "parse"])
def parse(request):
    return request.param


@pytest.mark.parametrize("form", families.SENTENCEPIECE_FORMS)
def test_sentencepiece_bpe(form, parse):
    assert differing(sentencepiece(*form), "sentencepiece", parse) == []


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("splitters", families.UNIGRAM_PRE_TOKENIZERS)
@pytest.mark.parametrize("normalizers", families.UNIGRAM_NORMALIZERS)
def test_unigram(normalizers, splitters, mapped):
    if mapped:
        normalizers = [json.loads(real("google-t5/t5-small"))["normalizer"], *normalizers]
    assert differing(unigram(normalizers, splitters), "unigram", parse=mapped) == []


def test_digits_then_bytes(parse):
    spec = pair_tokenizer(SPLITTERS["smollm2"])
    assert differing(spec, "digits", parse) == []


@pytest.mark.parametrize("setting", [None, "lowercase", "handle_chinese_chars", "clean_text"])
def test_wordpiece(setting, parse):
    spec = json.loads(real("google-bert/bert-base-uncased"))
    spec["normalizer"] |= {setting: False} if setting else {}
    assert differing(spec, "wordpiece", parse) == []


def test_a_real_unigram_model(parse):
    assert differing(json.loads(real("google-t5/t5-small")), "unigram", parse) == []


def test_runs_of_spaces_and_line_breaks_as_added_tokens_as_in_gemma(parse):
    spec = sentencepiece(*families.SENTENCEPIECE_FORMS[2])
    size = len(spec["model"]["vocab"]) + len(spec["added_tokens"])
    for content in ("\n", "\n\n\n", "▁▁", "▁▁▁", "\t"):
        known = spec["model"]["vocab"].get(content)
        spec["added_tokens"].append(FLAGS | {"content": content, "id": known or size})
        size += not known
    assert differing(spec, "sentencepiece", parse) == []


def flagged(spec, flag):
    for token in spec["added_tokens"][::2]:
        token.update({flag: True} if flag else {})
    return spec


FLAGGED = [
    *product(families.SENTENCEPIECE_FORMS, ["lstrip", "rstrip", "normalized"]),
    *product(families.SENTENCEPIECE_FORMS[:1], ["rstrip", "normalized"]),
]


@pytest.mark.parametrize(("form", "flag"), sweep(FLAGGED, 2))
def test_added_tokens_that_match_more_than_their_spelling(form, flag):
    assert differing(flagged(sentencepiece(*form), flag), "sentencepiece", parse=True) == []


@pytest.mark.parametrize("flag", ["lstrip", "rstrip"])
def test_stripping_tokens_in_the_other_families(flag):
    spec = unigram([], families.UNIGRAM_PRE_TOKENIZERS[0])
    assert differing(flagged(spec, flag), "unigram", parse=True) == []
    spec = json.loads(real("google-bert/bert-base-uncased"))
    spec["added_tokens"][3][flag] = True
    assert differing(spec, "wordpiece", parse=True) == []


@pytest.mark.parametrize(
    "make",
    [
        *(partial(sentencepiece, *form) for form in sweep(families.SENTENCEPIECE_FORMS, 3)),
        *(lambda f=f, flag=flag: flagged(sentencepiece(*f), flag) for f, flag in sweep(FLAGGED, 7)),
        lambda: pair_tokenizer(SPLITTERS["smollm2"]),
        lambda: json.loads(real("google-bert/bert-base-uncased")),
    ],
)
def test_tokens_are_found_at_the_references_places(make):
    spec, sample = make(), texts()[:400]
    info = TokenizerInfo(**dict.fromkeys(field.name for field in fields(TokenizerInfo)))
    places = [range(len(text) + 1) for text in sample]
    found, expected = (
        encode_with_places(
            Encoder(json.dumps(spec).encode(), info, family), sample, [()] * 400, places
        )
        for family in (families.family_of(spec), None)
    )
    assert np.array_equal(found.tokens.ids, expected.tokens.ids)
    wrong = (found.ended != expected.ended) | (found.started != expected.started)
    assert list(compress(((t, at) for t in sample for at in range(len(t) + 1)), wrong)) == []


def test_control_a_cut_in_the_wrong_place_shows(monkeypatch):
    def careless(*args):
        found = cuts.find_cuts(*args)
        found.allow("'", "sS")
        return found

    monkeypatch.setattr(pieces, "find_cuts", careless)
    spec = pair_tokenizer(SPLITTERS["smollm2"])
    assert differing(spec, "digits", parse=False)


@pytest.mark.parametrize(
    "make",
    [
        *(partial(sentencepiece, *form) for form in families.SENTENCEPIECE_FORMS),
        *(partial(unigram, [], splitters) for splitters in families.UNIGRAM_PRE_TOKENIZERS),
        lambda: pair_tokenizer(SPLITTERS["smollm2"]),
        lambda: json.loads(real("google-bert/bert-base-uncased")),
    ],
)
def test_control_each_family_does_cut_its_text(make, monkeypatch):
    """An engine that passed every text on whole would agree with the reference too."""
    learned = []

    def watched(rule, encode):
        return piece_table.PieceTable(rule, lambda new: learned.extend(new) or encode(new))

    monkeypatch.setattr(pieces, "PieceTable", watched)
    spec, text = make(), "ab .1 中 " * 100
    reference = Reference("test", json.dumps(spec))
    engine = pieces.PieceEngine(families.family_of(spec), json.dumps(spec), reference)
    assert engine.encode([text], False).ids.tolist() == reference.encode([text], False).ids.tolist()
    assert 0 < len("".join(learned)) < len(text) / 10


def test_a_full_table_starts_again_or_grows(monkeypatch):
    for capacity in (2, 1024):
        monkeypatch.setattr(piece_table, "CAPACITY", capacity)
        spec = sentencepiece(*families.SENTENCEPIECE_FORMS[0])
        assert differing(spec, "sentencepiece", parse=False) == []


def test_each_distinct_piece_is_encoded_once():
    seen, long = [], " " + "b" * 20
    table = echoing_table(seen.extend)
    table.encode(["a bb bb", "", f"a{long}{long}b"])
    table.encode([f"a ab bb{long}{long[:16]}{long[:-1]}c"])
    assert seen == ["a", " bb", long, long + "b", " ab", long[:16], long[:-1] + "c"]


def test_merged_byte_tokens_are_refused():
    spec = sentencepiece(*families.SENTENCEPIECE_FORMS[1])
    spec["added_tokens"] = []
    spec["model"]["vocab"]["<0x41>a"] = len(spec["model"]["vocab"])
    spec["model"]["merges"].append(["<0x41>", "a"])
    with pytest.raises(EngineMismatch):
        differing(spec, "sentencepiece", parse=False)


def test_a_build_gives_the_references_ids(tmp_path, caplog):
    file = tmp_path / "t.json"
    file.write_text(json.dumps(sentencepiece(*families.SENTENCEPIECE_FORMS[0])))
    sample = [text for text in texts()[:300] if text and "</s>" not in text]
    out, _ = build(tmp_path, sample, tokenizer=file)
    reference = Tokenizer.from_file(str(file))
    eos = reference.token_to_id("</s>")
    assert read_documents(out) == {i: [*reference.encode(t).ids, eos] for i, t in enumerate(sample)}
    assert "encoded again" not in caplog.text


@pytest.mark.parametrize("splitters", families.UNIGRAM_PRE_TOKENIZERS)
@pytest.mark.parametrize("normalizers", families.UNIGRAM_NORMALIZERS[1:])
def test_long_unigram_pieces_are_normalized_in_parts(normalizers, splitters, monkeypatch):
    monkeypatch.setattr("packprep.pipeline.tokenizing.unigram._PART", 1)
    normalizers = [json.loads(real("google-t5/t5-small"))["normalizer"], *normalizers]
    assert differing(unigram(normalizers, splitters), "unigram", parse=False) == []


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_a_huge_word_never_reaches_the_reference(name, monkeypatch):
    text = "".join(random.Random(0).choices("etaoin19", k=70_000)) + "é—ab end"
    reference = Reference("test", real(name))
    encode, sizes = reference.encode, [0]
    monkeypatch.setattr(
        reference, "encode", lambda t, parse: sizes.extend(map(len, t)) or encode(t, parse)
    )
    family = families.family_of(json.loads(real(name)))
    engine = pieces.PieceEngine(family, real(name), reference)
    assert engine.encode([text], False).ids.tolist() == encode([text], False).ids.tolist()
    assert max(sizes) < 1000


def echoing_table(before_each):
    """Cuts before spaces, and gives each piece its code points as ids."""
    classes = np.minimum(np.arange(ord(cuts.START) + 2), 128).astype("u2")
    classes[ord(cuts.START)] = 129
    rule = cuts.Cuts(classes, np.zeros((130, 130), bool))
    rule.allow(range(130), [" ", 129])
    rule.allow([129], range(130))

    def encode(new):
        new = [piece.removeprefix(cuts.START) for piece in new]
        before_each(list(filter(None, new)))
        return Tokens.from_lists([list(map(ord, piece)) for piece in new])

    return piece_table.PieceTable(rule, encode)


def test_long_pieces_are_learned_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(piece_table, "_STEP_BYTES", 12)
    steps, text = [], "aaaa bbb cccccccccccc d 😀"
    assert echoing_table(steps.append).encode([text]).tokens.ids.tolist() == list(map(ord, text))
    assert steps == [["aaaa", " bbb"], [" cccccccccccc"], [" d", " 😀"]]


def test_the_table_is_sound_after_an_error():
    table = echoing_table(lambda new: list(map(int, new)))
    with pytest.raises(ValueError, match="invalid literal"):
        table.encode(["1 2 x"])
    assert table.encode(["1 2"]).tokens.ids.tolist() == list(b"1 2")


def test_a_merge_with_an_empty_side():
    spec = sentencepiece(*families.SENTENCEPIECE_FORMS[1]) | {"added_tokens": []}
    spec["model"]["vocab"][""] = len(spec["model"]["vocab"])
    spec["model"]["merges"].append(["", "a"])
    assert differing(spec, "sentencepiece", parse=False) == []


@pytest.mark.parametrize("pair", [["a", "é"], ["a", " "], ["#version", "a"]])
def test_merges_keep_their_meaning_in_the_form_that_loads_quickly(pair):
    vocab = {token: index for index, token in enumerate([*pair, "".join(pair)])}
    spec = assemble({"type": "BPE", "vocab": vocab, "merges": [pair]}, 3, [], [])
    loaded = Tokenizer.from_str(_quick_to_load(json.dumps(spec).encode()))
    assert json.loads(loaded.to_str())["model"]["merges"] == [pair]
