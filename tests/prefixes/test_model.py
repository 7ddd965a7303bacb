"""A prepared model on shared prefixes, against each sequence alone through one that is not."""

import copy
import re
from dataclasses import replace

import pytest
import torch
import transformers
from torch.nn import functional

import packprep
from packprep.errors import UsageError
from tests.handmade import batch_of, random_trees, whole_sequences
from tests.models.architectures import build, config_of, usable
from tests.models.comparing import assert_equal, assert_far, gradients_of
from tests.models.test_recurrent import with_kernels
from tests.models.test_rotary import model_with
from tests.training import labels_of, tiny_model

ROWS = random_trees(2, seed=3)


def one_by_one(model, rows):
    """Each sequence's log-probability, and the gradients of the mean loss."""
    sums, targets = [], 0
    for piece in whole_sequences(rows):
        ids = torch.tensor(piece["ids"], device=model.device)
        labels = torch.tensor(labels_of(piece), device=model.device)
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        sums.append(-functional.cross_entropy(logits, labels[1:], reduction="sum"))
        targets += int((labels >= 0).sum())
    return torch.stack(sums).detach() / targets, gradients_of(model, -sum(sums) / targets)


def together(model, batch):
    output = model(**batch.for_transformers(model.config))
    sums = packprep.segment_logprobs(output.logits, batch)[batch.doc_ids >= 0]
    return sums.detach() / batch.num_targets, gradients_of(model, output.loss)


@pytest.mark.parametrize("seed", range(6))
def test_random_trees_train_as_their_sequences_do(seed):
    rows, model = random_trees(2, seed), packprep.prepare(tiny_model())
    batch = batch_of(rows, align=[1, 4][seed % 2], static_rows=[None, 2][seed // 3], seq_len=72)
    expected = one_by_one(tiny_model(), rows)
    assert_equal(together(model, batch), expected)
    assert_far(together(model, replace(batch, _keys=None)), expected)


# These have windows, softcap, sinks, unequal heads, learned positions, shared layers, M-RoPE and
# a temperature.
FAMILIES = ["mistral", "gemma2", "gpt_oss", "deepseek_v3", "gpt2", "opt", "gemma4_text"]
FAMILIES += ["qwen2_5_vl", "llama4_text"]


@pytest.mark.parametrize("model_type", usable(*FAMILIES))
def test_each_kind_of_attention_sees_the_prefixes(model_type):
    changes = {"attention_chunk_size": 64} if model_type == "llama4_text" else {}
    reference = build(model_type, "eager", **changes).eval()
    model = packprep.prepare(copy.deepcopy(reference))
    assert_equal(together(model, batch_of(ROWS)), one_by_one(reference, ROWS))


@pytest.mark.parametrize(
    "model_type", usable("qwen3_5_text", "qwen3_next", "lfm2", "nemotron_h", "mamba")
)
def test_recurrent_layers_carry_on_from_the_prefixes(model_type):
    reference = build(model_type, "eager").eval()
    model, expected = packprep.prepare(copy.deepcopy(reference)), one_by_one(reference, ROWS)
    batch = batch_of(ROWS, align=4, static_rows=2, seq_len=72)
    assert_equal(together(model, batch), expected)
    assert_far(together(model, replace(batch, _keys=None)), expected)


def test_recurrent_kernels_that_take_boundaries_get_whole_sequences():
    model = packprep.prepare(build("mamba2"))
    shapes = with_kernels(model, model.backbone.layers[0].mixer, "everything")
    assert_equal(together(model, batch_of(ROWS)), one_by_one(build("mamba2"), ROWS))
    assert shapes[-1] == (1, sum(len(piece["ids"]) for piece in whole_sequences(ROWS)))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_recomputes_with_the_batch_s_own_prefixes(reentrant):
    model = packprep.prepare(tiny_model()).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    loss = model(**batch_of(ROWS).for_transformers()).loss
    with torch.no_grad():  # As a reference model that is this one without its adapters
        model(**batch_of(random_trees(1)).for_transformers())
    assert_equal(gradients_of(model, loss), one_by_one(tiny_model(), ROWS)[1])


def test_a_compiled_model_is_one_graph_for_all_static_batches():
    from torch._dynamo.testing import CompileCounter

    torch.compiler.reset()
    model, counter = packprep.prepare(tiny_model(num_hidden_layers=1)), CompileCounter()
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=False)
    for seed in range(2):
        rows = random_trees(2, seed)
        expected = one_by_one(tiny_model(num_hidden_layers=1), rows)
        assert_equal(together(compiled, batch_of(rows, static_rows=2)), expected)
    assert counter.frame_count == 1


def test_a_reward_model_scores_whole_sequences():
    rows = copy.deepcopy(ROWS)
    child = next(piece for piece in rows[0] if piece["prefix"])
    child["ids"] = [0] * len(child["ids"])  # Pad ids, so the score is read in the prefix.
    model = transformers.AutoModelForSequenceClassification.from_config(config_of("llama"))
    expected = [model(torch.tensor([piece["ids"]])).logits for piece in whole_sequences(rows)]
    batch = batch_of(rows, static_rows=2)
    scores = packprep.prepare(model)(**batch.for_transformers()).logits[batch.doc_ids >= 0]
    assert_equal(scores, torch.cat(expected))


@pytest.mark.parametrize("name", ["bert", "llama4_text", "longrope"])
def test_layers_that_cannot_carry_on_from_a_prefix_refuse_and_say_what_works(name):
    reference = (model_with(name) if name == "longrope" else build(name, "eager")).eval()
    model = packprep.prepare(copy.deepcopy(reference))

    def assert_runs(length, share_prefixes):
        ids = [[*range(1, length), last] for last in (1, 2)]
        samples = [{"input_ids": row, "labels": [-100] * (length - 1) + row[-1:]} for row in ids]
        (batch,) = packprep.pack_samples(samples, 64, share_prefixes=share_prefixes)
        assert (batch.prefix_lengths is not None) == share_prefixes
        logits = model(**batch.for_transformers()).logits[0, batch.cu_seqlens[1:3] - 1]
        assert_equal(logits, reference(torch.tensor(ids)).logits[:, -1])

    with pytest.raises(UsageError, match=r"without --share-prefixes.*share_prefixes=True") as error:
        assert_runs(20, share_prefixes=True)
    assert_runs(20, share_prefixes=False)
    for limit in re.findall(r"--seq-len (\d+)", str(error.value)):
        assert_runs(int(limit), share_prefixes=True)


@pytest.mark.gpu
def test_a_model_on_a_fused_kernel():
    reference = tiny_model("mistral", sliding_window=9, initializer_range=0.05).cuda()
    model = packprep.prepare(copy.deepcopy(reference))
    with torch.autocast("cuda", torch.float16):
        actual = together(model, batch_of(ROWS, static_rows=2).to("cuda"))
    for got, wanted in zip(actual, one_by_one(reference, ROWS), strict=True):
        assert (got - wanted).norm() < 0.02 * wanted.norm()
