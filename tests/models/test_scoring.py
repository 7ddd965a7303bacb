"""`loss` and `token_logprobs`, against the same model's full logits."""

import copy
import gc
import weakref
from dataclasses import replace
from types import SimpleNamespace

import peft
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import packprep
from packprep.errors import UsageError
from packprep.models import logprobs
from packprep.models.scoring import score_targets
from packprep.models.targets import TargetsOnly
from tests.handmade import batch_of, random_trees
from tests.models.architectures import ARCHITECTURES, build, usable
from tests.models.comparing import assert_equal, gradients_of
from tests.support import sweep
from tests.training import VOCAB, random_rows, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
ROWS = random_rows(2, masked=True, seed=4)
BATCH = batch_of(ROWS)
CHUNK = 5
# These make what a model does after its head matter.
CHANGES = {
    "gemma2": {"final_logit_softcapping": 2.0},
    "gemma4_text": {"final_logit_softcapping": 0.5},
    "granite": {"logits_scaling": 3.0},
    "falcon_h1": {"lm_head_multiplier": 0.3},
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5},
}
CAUSAL = [name for name in usable(*ARCHITECTURES) if "bert" not in name]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(logprobs, "CPU_CHUNK_LOGITS", CHUNK * VOCAB)


def full_logprobs(model, batch):
    logits = model(**batch.for_transformers(model.config) | {"labels": None}).logits[0].float()
    losses = functional.cross_entropy(logits[:-1], batch.labels[1:], reduction="none")
    return functional.pad(-losses, (1, 0))


def own_loss(model, batch):
    return model(**batch.for_transformers(model.config)).loss


def with_gradients(function, model, batch):
    """The values, and the gradients of a sum in which each counts differently."""
    values = function(model, batch)
    factors = torch.linspace(0.7, -0.4, values.numel(), device=values.device).view_as(values)
    return values.detach(), gradients_of(model, (values * factors).mean())


def assert_exact(model, batch=BATCH, wrapped=None):
    wrapped = model if wrapped is None else wrapped
    for ours, full in ((packprep.loss, own_loss), (packprep.token_logprobs, full_logprobs)):
        assert_equal(with_gradients(ours, wrapped, batch), with_gradients(full, model, batch))


def with_lora(model, targets=("q_proj", "lm_head"), **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=list(targets), init_lora_weights=False, **options
    )
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("model_type", sweep(CAUSAL, 3))
def test_every_family_is_exact_without_full_logits(model_type):
    model = packprep.prepare(build(model_type, **CHANGES.get(model_type, {}))).eval()
    assert_exact(model)
    output = model(**BATCH.for_transformers(model.config), packprep_targets=TargetsOnly())
    assert output.logits is None


HEADS = {
    "tied": lambda: packprep.prepare(tiny_model(tie_word_embeddings=True)),
    "biased": lambda: packprep.prepare(with_bias(tiny_model())),
    "frozen": lambda: with_lora(packprep.prepare(tiny_model()), ["q_proj"]),
    "lora": lambda: with_lora(packprep.prepare(build("gemma2", **CHANGES["gemma2"]))),
    "saved": lambda: packprep.prepare(
        with_lora(tiny_model(), ["q_proj"], modules_to_save=["lm_head"])
    ),
    "z-loss": lambda: packprep.prepare(build("bamba", z_loss_coefficient=0.1)),
}


def with_bias(model):
    model.lm_head.bias = torch.nn.Parameter(torch.randn(VOCAB))
    return model


@pytest.mark.parametrize("head", HEADS)
def test_every_head_is_exact_on_every_kind_of_batch(head):
    if head == "z-loss" and not usable("bamba"):
        pytest.skip("this version's Bamba cannot be prepared")
    model = HEADS[head]()
    weighted = replace(BATCH, loss_weights=torch.rand(len(BATCH.labels)))
    no_targets = replace(BATCH, labels=torch.full_like(BATCH.labels, -100), num_targets=0)
    for batch in (weighted, no_targets, batch_of(random_trees(2), static_rows=2)):
        assert_exact(model, batch)


def test_a_replaced_forward_is_honoured_and_a_wrapped_one_stays_quick():
    model = packprep.prepare(tiny_model())
    usual = model.forward
    model.forward = torch.autocast("cpu", enabled=False)(usual)
    assert model(**BATCH.for_transformers(), packprep_targets=TargetsOnly()).logits is None
    model.forward = lambda **inputs: SimpleNamespace(logits=usual(**inputs).logits / 2)
    assert_equal(packprep.token_logprobs(model, BATCH), full_logprobs(model, BATCH))


def test_a_second_backward_pass_gives_the_same_gradients():
    model = packprep.prepare(tiny_model())
    loss = 3 * packprep.loss(model, BATCH)
    first, second = (
        torch.autograd.grad(loss, model.lm_head.weight, retain_graph=True) for _ in range(2)
    )
    assert_equal(first, second)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing_keeps_no_graph_alive(reentrant):
    model = packprep.prepare(tiny_model()).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    request = TargetsOnly()
    model(**BATCH.for_transformers(), packprep_targets=request).loss.backward(retain_graph=True)
    reference = weakref.ref(request)
    del request
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("place", ["model.norm", "lm_head"])
def test_an_interrupted_call_leaves_the_model_whole(place):
    def interrupt(*args):
        raise KeyboardInterrupt

    model = packprep.prepare(tiny_model())
    expected = own_loss(model, BATCH)
    for function in (own_loss, packprep.loss):
        hook = model.get_submodule(place).register_forward_hook(interrupt)
        with hook, pytest.raises(KeyboardInterrupt):
            packprep.loss(model, BATCH)
        assert_close(function(model, BATCH), expected)
        assert "forward" not in vars(model.lm_head)


@pytest.mark.parametrize("count", [None, 0, torch.tensor(0)])
def test_a_trainer_s_step_without_targets_has_gradients_of_zero(count):
    model = packprep.prepare(tiny_model())
    batch = replace(BATCH, labels=torch.full_like(BATCH.labels, -100), num_targets=0)
    inputs = batch.for_transformers() | {"num_items_in_batch": count}
    loss = model(**inputs, packprep_targets=TargetsOnly()).loss
    assert loss == 0 and not gradients_of(model, loss).any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_is_as_near_as_with_full_logits(dtype):
    model = packprep.prepare(build("gemma2", **CHANGES["gemma2"]))
    for ours, full in ((packprep.loss, own_loss), (packprep.token_logprobs, full_logprobs)):
        actual, expected = (
            with_gradients(torch.autocast("cpu", dtype)(f), model, BATCH) for f in (ours, full)
        )
        for got, wanted in zip(actual, expected, strict=True):
            assert got.dtype == torch.float32 and (got - wanted).norm() < 0.02 * wanted.norm()


class LargestLogits(TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCAB,):
            # The head's transposed weight has as many rows as the model is wide.
            rows = result.numel() // VOCAB
            self.rows = max(self.rows, 0 if rows in (32, 8) else rows)
        return result


@pytest.mark.parametrize("head", ["tied", "lora"])
def test_neither_pass_holds_more_than_a_chunk_of_logits(head):
    model = HEADS[head]()
    for function in (packprep.loss, packprep.token_logprobs, own_loss):
        with LargestLogits() as largest:
            function(model, BATCH).sum().backward()
        assert (largest.rows <= CHUNK) == (function is not own_loss)


def test_older_peft_holds_no_more_logits(monkeypatch):
    def forward(tuner, *args, **kwargs):
        return tuner.model.forward(*args, **kwargs)

    monkeypatch.setattr(peft.tuners.tuners_utils.BaseTuner, "forward", forward)
    monkeypatch.setattr(peft, "__version__", "0.20.0")
    model = HEADS["frozen"]()
    with LargestLogits() as largest:
        packprep.loss(model, BATCH).backward()
    assert largest.rows <= CHUNK
    assert_exact(copy.deepcopy(model))


@pytest.mark.parametrize(
    ("function", "trained", "products"),
    [("loss", True, 3), ("loss", False, 2), ("token_logprobs", False, 2)],
)
def test_the_head_is_not_computed_twice(function, trained, products):
    def flops(vocab_size):
        model = packprep.prepare(tiny_model(vocab_size=vocab_size))
        model.lm_head.requires_grad_(trained)
        in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            getattr(packprep, function)(model, BATCH).sum().backward()
        return counter.get_total_flops()

    one_product = 2 * BATCH.num_targets * 32 * VOCAB
    assert round((flops(2 * VOCAB) - flops(VOCAB)) / one_product) == products


@pytest.mark.parametrize("head", ["tied", "lora", "z-loss"][: 3 if usable("bamba") else 2])
def test_metrics_are_those_of_the_full_logits(head):
    model, is_target = HEADS[head](), BATCH.labels[1:] != -100
    inputs = BATCH.for_transformers()
    logits = model(**inputs).logits[0, :-1][is_target].detach()
    expected = {
        "entropy": torch.distributions.Categorical(logits=logits).entropy(),
        "is_top1": (logits.argmax(-1) == BATCH.labels[1:][is_target]).float(),
        "mean_logits": logits.mean(-1),
        "log_sum_sq_probs": (2 * logits.log_softmax(-1)).logsumexp(-1),
    }
    request = TargetsOnly(tuple(expected))
    model(**inputs, packprep_targets=request)
    assert_equal(request.metrics, expected)
    with torch.inference_mode():
        assert_equal(score_targets(model, BATCH, tuple(expected)).metrics, expected)


def test_a_compiled_model_does_not_compile_again_for_other_targets():
    from torch._dynamo.testing import CompileCounter

    torch.compiler.reset()
    model, counter = packprep.prepare(tiny_model("cohere", num_hidden_layers=1)), CompileCounter()
    compiled, counts = torch.compile(model, backend=counter, dynamic=False), []
    for seed in range(3):
        batch = batch_of(random_rows(2, masked=True, seed=seed), static_rows=2, max_segments=8)
        assert_exact(model, batch, compiled)
        counts.append(torch._dynamo.utils.counters["frames"]["total"])
    assert counter.op_count > 30 and counts[0] == counts[-1]


def test_pairs_have_log_probabilities_and_no_loss():
    model, pairs = packprep.prepare(tiny_model()), replace(BATCH, pairs=True)
    assert_close(packprep.token_logprobs(model, pairs), full_logprobs(model, BATCH))
    with pytest.raises(UsageError, match="rejected"):
        packprep.loss(model, pairs).backward()


def test_mistakes_are_refused_and_leave_the_model_whole():
    model = packprep.prepare(tiny_model())
    with pytest.raises(UsageError, match=r"packprep\.prepare"):
        packprep.loss(tiny_model(), BATCH)
    with (
        model.lm_head.register_forward_hook(lambda head, args, logits: logits / 2),
        pytest.raises(UsageError, match="A hook changes"),
    ):
        packprep.loss(model, BATCH)
    assert_exact(model)


@pytest.mark.gpu
@pytest.mark.parametrize("head", ["tied", "frozen", "lora"])
def test_on_a_gpu_in_bfloat16(head):
    model, batch = HEADS[head]().to("cuda", torch.bfloat16), BATCH.to("cuda")
    for ours, full in ((packprep.loss, own_loss), (packprep.token_logprobs, full_logprobs)):
        actual, expected = (with_gradients(f, model, batch) for f in (ours, full))
        for got, wanted in zip(actual, expected, strict=True):
            assert (got - wanted).norm() < 0.05 * wanted.norm()
