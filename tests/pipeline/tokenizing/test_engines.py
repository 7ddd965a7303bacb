import json
import random
from functools import cache

import fastokens
import numpy as np
import pytest
from tokenizers import Tokenizer, pre_tokenizers

from packprep.pipeline.tokenizing import allowlist, fast
from packprep.pipeline.tokenizing.reference import Reference
from packprep.pipeline.tokenizing.tokens import Tokens
from tests.building import TINY, build, expected_documents, random_texts, read_documents

PIECES = [
    *"abstTSdDmM'''   \n\r\t/.,!-_019",
    *"ſ\u212aé\u0301\u0323\u0345ßǅİʰ中か\u3099\u1100\u1161\u11a8٣²Ⅷ\xa0\x85\u2003\u2028\u200d",
    *"\ufeff\0\x1c\x0b😀कि्\u212bﬆ\u180e",
    *["'ll", "'RE", "'ſ", "HTTP", "    ", "<|end|>", "<tool>", "<mask>"],
]


def pair_tokenizer(steps, normalizers=()):
    """Any two bytes merge, so a difference in where text is split shows in the ids."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    common = pre_tokenizers.ByteLevel(use_regex=False).pre_tokenize_str("".join(PIECES))[0][0]
    merges = [[a, b] for a in alphabet for b in alphabet if a in common or b in "aĠ'1"]
    random.Random(0).shuffle(merges)
    vocab = {token: i for i, token in enumerate(alphabet + [a + b for a, b in merges])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    added = [
        {"content": "<|end|>", "special": True},
        {"content": "<mask>", "special": True, "lstrip": True, "rstrip": True},
        {"content": "<tool>"},
        {"content": "    ", "normalized": True},
    ]
    return json.loads(TINY.read_text()) | {
        "added_tokens": [flags | token | {"id": len(vocab) + i} for i, token in enumerate(added)],
        "normalizer": {"type": "Sequence", "normalizers": list(normalizers)},
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [
                step | {"trim_offsets": True} if step["type"] == "ByteLevel" else step
                for step in steps
            ],
        },
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }


@cache
def hard_texts():
    rng = random.Random(0)
    mixed = ["".join(rng.choices(PIECES, k=rng.randint(1, 14))) for _ in range(2000)]
    points = [*range(0x250), *rng.sample(range(0x250, 0xD800), 800)]
    points += rng.sample(range(0xF900, 0x20000), 1200)
    return mixed + [f"a{chr(c)}'s {chr(c)}\u03231" for c in points]


def engine_for(spec):
    text = json.dumps(spec)
    return fast.FastEngine(text, Reference("test", text))


@pytest.mark.parametrize("normalizers", allowlist.NORMALIZERS, ids=str)
@pytest.mark.parametrize("name", allowlist.PRE_TOKENIZERS)
def test_every_allowed_structure_gives_the_references_ids(name, normalizers):
    spec = pair_tokenizer(allowlist.PRE_TOKENIZERS[name], normalizers)
    assert allowlist.family_of(spec) in ("bytes", "digits")
    engine, reference = engine_for(spec), Tokenizer.from_str(json.dumps(spec))
    for parse in (False, True):
        reference.encode_special_tokens = not parse
        tokens = engine.encode(hard_texts(), parse)
        expected = [encoding.ids for encoding in reference.encode_batch_fast(hard_texts())]
        assert [tokens[i].tolist() for i in range(len(tokens))] == expected


@pytest.mark.parametrize("name", allowlist.PRE_TOKENIZERS)
def test_control_ordinary_text_is_not_left_to_the_reference(name, monkeypatch):
    engine = engine_for(pair_tokenizer(allowlist.PRE_TOKENIZERS[name]))
    monkeypatch.setattr(Reference, "encode", lambda *_: pytest.fail("the reference was asked"))
    ordinary = [text for text in hard_texts() if "ſ" not in text]
    assert len(engine.encode(ordinary, parse=False)) == len(ordinary) > 3000


def test_control_the_long_s_does_diverge_unguarded():
    spec = json.dumps(pair_tokenizer(allowlist.PRE_TOKENIZERS["llama3"]))
    bare, reference = fastokens.Tokenizer.from_json_str(spec), Tokenizer.from_str(spec)
    differing = [
        text for text in hard_texts() if bare.encode(text).ids != reference.encode(text).ids
    ]
    assert differing and all(map(allowlist.diverges, differing))


def test_text_that_the_fast_engine_gives_up_on_goes_to_the_reference():
    spec = pair_tokenizer(allowlist.PRE_TOKENIZERS["smollm2"]) | {"added_tokens": []}
    texts = ["a", " " * 1_100_000 + "b", "c"]
    expected = Tokens.join(
        [e.ids for e in Tokenizer.from_str(json.dumps(spec)).encode_batch(texts)]
    )
    tokens = engine_for(spec).encode(texts, parse=False)
    assert np.array_equal(tokens.ids, expected.ids)
    assert np.array_equal(tokens.bounds, expected.bounds)


@pytest.mark.parametrize(
    "change",
    [
        lambda s: s["pre_tokenizer"]["pretokenizers"][0].update(pattern={"Regex": r"\w+"}),
        lambda s: s["pre_tokenizer"]["pretokenizers"][1].update(add_prefix_space=True),
        lambda s: s.update(normalizer={"type": "NFKC"}),
        lambda s: s["model"].update(byte_fallback=True),
        lambda s: s["added_tokens"][0].update(single_word=True),
    ],
)
def test_untested_structures_are_not_allowed(change):
    spec = pair_tokenizer(json.loads(json.dumps(allowlist.PRE_TOKENIZERS["qwen2"])))
    change(spec)
    assert allowlist.family_of(spec) is None


@pytest.mark.parametrize(
    "trigger", ["HTTPServer", "river", "late"], ids=["probe", "start", "later"]
)
def test_a_mismatch_redoes_the_work_with_the_reference(tmp_path, monkeypatch, caplog, trigger):
    honest = fast.FastEngine.encode

    def faulty(self, texts, parse):
        return honest(self, [text.replace(trigger, "wrong") for text in texts], parse)

    monkeypatch.setattr(fast.FastEngine, "encode", faulty)
    monkeypatch.setattr("packprep.pipeline.stages.encode.batches.BATCH_BYTES", 2000)
    texts = random_texts(100) + ["so late"] * 200
    out, _ = build(tmp_path, texts)
    assert read_documents(out) == expected_documents(texts)
    assert "encoded again by tokenizers" in caplog.text


def test_engine_hf_never_starts_the_fast_engine(tmp_path, monkeypatch):
    monkeypatch.delattr(fastokens, "Tokenizer")
    out, _ = build(tmp_path, ["the row"], engine="hf")
    assert read_documents(out) == expected_documents(["the row"])
