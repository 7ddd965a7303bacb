"""Each family, prepared and packed, equals the untouched model on each document alone."""

import pytest
import torch
import transformers

import packprep
from packprep.adapters.transformers_guards import open_inputs
from packprep.errors import UsageError
from tests.adapters.prepared.comparing import (
    alone,
    assert_equal,
    assert_far,
    batch_of,
    packed,
    rows_of,
)
from tests.check.architectures import ARCHITECTURES, DELTA_NET, REFUSED, build, usable
from tests.training import SIZES, tiny_model


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    return batch_of(tmp_path_factory.mktemp("rows"))


@pytest.mark.parametrize("model_type", usable(*ARCHITECTURES))
def test_logits_and_gradients_are_those_of_each_document_alone(batch, model_type):
    reference = build(model_type, "eager").eval()
    expected = alone(reference)
    model = packprep.prepare(build(model_type)).eval()
    assert_equal(packed(model, batch.for_transformers()), expected)
    assert_far(packed(reference, {"input_ids": batch.input_ids[None]}), expected)


@pytest.mark.parametrize("model_type", usable(DELTA_NET, "mamba", "llama4_text", "opt"))
def test_positions_alone_mark_the_boundaries_in_several_rows(model_type):
    rows = rows_of((7, 2, 9), (18,), (1, 17))
    inputs = {
        "input_ids": torch.tensor([[t for piece in row for t in piece["ids"]] for row in rows]),
        "position_ids": torch.tensor(
            [[n for p in row for n in range(len(p["ids"]))] for row in rows]
        ),
    }
    model = packprep.prepare(build(model_type)).eval()
    assert_equal(packed(model, inputs, rows), alone(build(model_type, "eager").eval(), rows))


@pytest.mark.parametrize("model_type", [DELTA_NET, "llama4_text", "gpt_oss"])
def test_filler_and_empty_segments_change_nothing(tmp_path, model_type):
    rows = rows_of((9, 2, 6))
    batch_of(tmp_path, rows)
    (batch,) = packprep.PackedLoader(packprep.PackedArrowDataset(tmp_path), 2, static_shapes=True)
    assert 0 in batch.cu_seqlens.diff()
    model = packprep.prepare(build(model_type)).eval()
    expected = alone(build(model_type, "eager").eval(), rows)
    assert_equal(packed(model, batch.for_transformers(model.config), rows), expected)


def test_a_long_segment_does_not_rescale_the_others(batch):
    def make(**rope):
        rope |= {"factor": 4.0, "rope_theta": 1e4}
        positions = 12 if rope["rope_type"] == "dynamic" else 48
        return tiny_model(rope_parameters=rope, max_position_embeddings=positions)

    long = {"rope_type": "longrope", "original_max_position_embeddings": 12}
    long |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    expected, inputs = alone(make(**long)), batch.for_transformers()
    assert_equal(packed(packprep.prepare(make(**long)), inputs), expected)
    assert_far(packed(make(**long), open_inputs((), inputs)[1]), expected)
    with pytest.raises(UsageError, match="--max-doc-len 12"):
        packprep.prepare(make(rope_type="dynamic"))(**inputs)


def test_a_model_that_passes_nothing_on_to_its_attention(batch):
    model = packprep.prepare(tiny_model()).eval()
    for layer in model.model.layers:
        layer.register_forward_pre_hook(
            lambda _, args, given: (args, {"position_embeddings": given["position_embeddings"]}),
            with_kwargs=True,
        )
    assert_equal(packed(model, batch.for_transformers()), alone(tiny_model()))


@pytest.mark.parametrize("model_type", REFUSED)
def test_a_model_that_computes_attention_itself_is_refused_and_left_alone(model_type):
    model = build(model_type)
    before = model.config._attn_implementation
    with pytest.raises(UsageError, match="computes attention"):
        packprep.prepare(model)
    assert model.config._attn_implementation == before
    assert model(torch.tensor([[3, 4]])).logits.isfinite().all()


@pytest.mark.parametrize(
    ("model_type", "head", "config", "reason"),
    [
        ("falcon", "CausalLM", {"alibi": True}, "ALiBi"),
        ("rwkv", "CausalLM", {}, "computes attention"),
        ("recurrent_gemma", "CausalLM", {"lru_width": 32}, "mixes tokens"),
        ("minimax", "CausalLM", {"num_local_experts": 2}, "linear_attention"),
        ("mobilebert", "MaskedLM", {"embedding_size": 16}, "neighbouring tokens"),
        ("t5", "Seq2SeqLM", {"d_kv": 8, "d_ff": 8}, "encoder-decoder"),
        ("llama", "QuestionAnswering", {}, "its head"),
    ],
)
def test_what_cannot_be_made_safe_is_refused(model_type, head, config, reason):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | config)
    with torch.device("meta"):
        model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    with pytest.raises(UsageError, match=reason):
        packprep.prepare(model)


@pytest.mark.parametrize("model_type", usable("mistral"))
def test_a_two_way_window_is_as_wide_as_the_model_s_mask(batch, model_type):
    options = {"is_causal": False, "sliding_window": 4}
    model = packprep.prepare(tiny_model(model_type, **options)).eval()
    expected = alone(tiny_model(model_type, "eager", **options).eval())
    assert_equal(packed(model, batch.for_transformers()), expected)


@pytest.mark.parametrize("model_type", usable("lfm2"))
def test_boundaries_in_another_form_are_followed_or_refused(batch, model_type):
    model = packprep.prepare(build(model_type)).eval()
    ids, positions = batch.input_ids[None], batch.position_ids[None]
    named = model.model(ids, position_ids=positions).last_hidden_state
    assert model.model(ids, None, positions).last_hidden_state.equal(named)
    for other in (
        {"position_ids": positions, "attention_mask": batch.for_sdpa()},
        {"position_ids": positions.repeat(3, 1, 1)},
        {"seq_idx": batch.for_transformers()["seq_idx"]},
    ):
        with pytest.raises(UsageError, match="could follow its boundaries"):
            model(input_ids=ids, **other)
