"""Each mistake is refused, and doing as the message says gives the unpacked model's result."""

import peft
import pytest
import torch
from torch.nn import functional
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import packprep
from packprep.adapters.guards import unguard
from packprep.errors import UsageError
from tests.handmade import batch_of
from tests.models.architectures import build
from tests.models.comparing import assert_equal
from tests.training import flat, prepared_model, random_rows, tiny_model, unpacked_loss

ROWS = random_rows(2, masked=True)
BATCH = batch_of(ROWS)
PART = BATCH.shard(0, 1)
HIDING = torch.arange(len(BATCH.input_ids))[None] > 0


def call(model, batch=BATCH, **changes):
    return model(**batch.for_transformers(model.config) | changes).loss


def hooked(model):
    model.lm_head.register_forward_hook(lambda head, args, logits: logits * 1.5)
    return model


def switched_to_sdpa(model):
    model.set_attn_implementation("sdpa")
    return model


def tuned(model, config=peft.LoraConfig, **options):
    return peft.get_peft_model(model, config(task_type="CAUSAL_LM", **options))


def prompt_tuned(model):
    return tuned(model, peft.PromptTuningConfig, num_virtual_tokens=2)


def without_guards(model):
    return call(model, PART, input_ids=PART.input_ids[None], position_ids=PART.position_ids[None])


# Each case has the advice, and the mistaken and the mended use of a prepared model.
CASES = [
    ("output_attentions. Do without", lambda m: call(m, output_attentions=True), call),
    ("Leave the mask out", lambda m: call(m, attention_mask=HIDING), call),
    (
        r"Pass what batch\.for_transformers",
        lambda m: m(BATCH.input_ids[None], seq_idx=BATCH.for_transformers()["seq_idx"]),
        call,
    ),
    (
        r"Keep one of them as part\.for_transformers",
        without_guards,
        lambda m: call(m, PART, input_ids=PART.input_ids[None]),
    ),
    (
        r"packprep\.prepare\(model\) again",
        lambda m: call(switched_to_sdpa(m)),
        lambda m: call(packprep.prepare(switched_to_sdpa(m))),
    ),
    (
        "without for_transformers",
        lambda m: packprep.loss(m, BATCH.for_transformers()),
        lambda m: packprep.loss(m, BATCH),
    ),
    ("use LoRA", lambda m: call(prompt_tuned(m), position_ids=None), lambda m: call(tuned(m))),
]


@pytest.mark.parametrize(("advice", "mistake", "mended"), CASES)
def test_the_mended_call_gives_the_unpacked_loss(advice, mistake, mended):
    with pytest.raises(UsageError, match=advice):
        mistake(prepared_model())
    assert_equal(mended(prepared_model()), unpacked_loss(tiny_model(), flat(ROWS)))


def test_a_hook_on_the_logits_needs_the_model_s_own_call():
    model = hooked(prepared_model())
    with pytest.raises(UsageError, match=r"Use model\(\*\*batch\.for_transformers"):
        packprep.loss(model, BATCH)
    assert_equal(call(model), unpacked_loss(hooked(tiny_model()), flat(ROWS)))


def test_a_masked_language_model_is_called_and_given_masked_ids():
    model, reference = packprep.prepare(build("bert")).eval(), build("bert").eval()
    with pytest.raises(UsageError, match=r"or call model\(\*\*batch\.for_transformers"):
        packprep.token_logprobs(model, BATCH)
    inputs = BATCH.for_transformers(model.config)
    with pytest.raises(UsageError, match="Mask the input_ids, and give labels of your own"):
        model(**inputs).loss.backward()

    is_masked = torch.arange(len(BATCH.input_ids)) % 3 == 1
    ids, labels = (
        inputs["input_ids"].masked_fill(is_masked, 3),
        BATCH.input_ids.where(is_masked, -100),
    )
    pieces = unguard(ids).split(BATCH.cu_seqlens.diff().tolist(), 1)
    logits = torch.cat([reference(piece).logits[0] for piece in pieces])
    loss = model(**inputs | {"input_ids": ids, "labels": labels[None]}).loss
    assert_equal(loss, functional.cross_entropy(logits, labels))


def test_a_softcap_without_a_mask_needs_eager_attention():
    def go_on(model):
        ids, no_masks = BATCH.input_ids[None], dict.fromkeys(model.config.layer_types)
        cache = model.eval()(ids[:, :1]).past_key_values
        return model(ids[:, 1:3], attention_mask=no_masks, past_key_values=cache).logits

    model = packprep.prepare(build("gemma2"))
    with pytest.raises(UsageError, match=r'set_attn_implementation\("eager"\)'):
        go_on(model)
    model.set_attn_implementation("eager")
    assert_equal(go_on(model), go_on(build("gemma2", "eager")))


def wrap_as_ulysses(patch, name):
    """What Ulysses does to a backend, but for the exchange of tokens, which tests/parallel has."""
    backend = ALL_ATTENTION_FUNCTIONS[name]

    def without_mask(module, query, key, value, mask, **options):
        return backend(module, query, key, value, None, **options)

    without_mask.__module__ = "ulysses_sp"
    patch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, name, without_mask)


def test_ulysses_is_given_a_prepared_model_in_place_of_sdpa(monkeypatch):
    inputs, expected = BATCH.for_ulysses(1), unpacked_loss(tiny_model(), flat(ROWS))
    with monkeypatch.context() as patch:
        wrap_as_ulysses(patch, "sdpa")
        assert abs(tiny_model()(**inputs, use_cache=False).loss - expected) > 1e-3
        with pytest.raises(
            UsageError, match=r'prepare\(model\).*core_attn_implementation="packprep"'
        ):
            BATCH.for_ulysses(1)
    model = prepared_model()
    wrap_as_ulysses(monkeypatch, "packprep")
    assert_equal(model(**BATCH.for_ulysses(1), use_cache=False).loss, expected)
