"""A prepared model's loss with weights, against each sample's cross entropy taken alone."""

import copy
import pickle

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

import packprep
from packprep.errors import UsageError
from packprep.loader.assemble import StepTotals
from tests import building
from tests.handmade import batch_of
from tests.models.architectures import build
from tests.models.comparing import assert_equal, gradients_of
from tests.training import flat, labels_of, random_rows, tiny_model


def weighted_rows(count):
    rng = np.random.default_rng(0)
    rows = random_rows(count, masked=True)
    return [[p | {"weights": list(3 * rng.random(len(p["ids"])))} for p in row] for row in rows]


ROWS = weighted_rows(4)
TARGETS = sum(label >= 0 for piece in flat(ROWS) for label in labels_of(piece))


def store(folder):
    """Builds folder/out, in fewer rows than a step of the ranks takes."""
    records = [
        {"input_ids": p["ids"], "loss_weights": (np.array(p["weights"]) * p["mask"]).tolist()}
        for p in flat(ROWS)
    ]
    building.build(folder, records, tokenizer=None, seq_len=32, align=4)


def one_by_one(model, average="token"):
    total = 0
    for piece in flat(ROWS):
        labels = torch.tensor(labels_of(piece)[1:])
        logits = model(input_ids=torch.tensor([piece["ids"]]), use_cache=False).logits[0, :-1]
        losses = functional.cross_entropy(logits, labels, reduction="none")
        count = TARGETS if average == "token" else (labels >= 0).sum() * len(flat(ROWS))
        total = total + losses @ torch.tensor(piece["weights"][1:]).float() / count
    return total


@pytest.mark.parametrize("average", ["token", "sample"])
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mamba", "qwen2_5_vl"])
def test_accumulated_batches_give_the_weighted_mean(model_type, average):
    reference = build(model_type).eval()
    model = packprep.prepare(copy.deepcopy(reference))
    step = StepTotals(TARGETS, len(flat(ROWS)), 1, average, len(flat(ROWS)))
    padding = batch_of([[{"ids": [1], "weights": [1]}]], step=step)
    batches = [batch_of(ROWS[:1], step=step, static_rows=2), batch_of(ROWS[1:], step=step), padding]
    loss = sum(model(**b.for_transformers()).loss * b.num_targets * b.loss_scale for b in batches)
    expected = one_by_one(reference, average)
    assert_equal(loss, expected)
    assert_equal(gradients_of(model, loss), gradients_of(reference, expected))


def test_the_experts_balancing_loss_is_still_added():
    model, inputs = packprep.prepare(build("mixtral")), batch_of(ROWS).for_transformers()
    output = model(**inputs, output_router_logits=True)
    assert_equal(output.loss, model(**inputs).loss + model.router_aux_loss_coef * output.aux_loss)


def test_a_compiled_model_is_one_graph_and_pickles_keep_the_weights():
    torch.compiler.reset()
    model = pickle.loads(pickle.dumps(packprep.prepare(tiny_model(num_hidden_layers=1))))
    inputs = pickle.loads(pickle.dumps(batch_of(ROWS, static_rows=4).for_transformers()))
    loss = torch.compile(model, backend="aot_eager", fullgraph=True)(**inputs).loss
    assert type(loss) is torch.Tensor
    assert_equal(loss, one_by_one(tiny_model(num_hidden_layers=1)))


def train(model, folder, **options):
    """One step of plain SGD at this rate subtracts the gradient itself."""
    one_step = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    quiet = {"use_cpu": True, "report_to": "none", "save_strategy": "no"}
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(folder, **one_step | batches | quiet | options),
        packprep.collate_for_transformers,
        [batch_of([row]) for row in ROWS],
    )
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    trainer.train()
    return before - torch.nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
def test_trainer_takes_the_weights_or_refuses(tmp_path):
    reference = tiny_model()
    expected = gradients_of(reference, one_by_one(reference))
    assert_equal(train(packprep.prepare(tiny_model()), tmp_path), expected)
    with pytest.raises(UsageError, match="would ignore the batch's loss weights"):
        train(packprep.prepare(tiny_model()), tmp_path, label_smoothing_factor=0.1)


def test_what_would_ignore_the_weights_refuses():
    batch, custom = batch_of(ROWS), tiny_model()
    custom.loss_function = lambda logits, labels, **_: functional.cross_entropy(logits.mT, labels)
    for call in (
        lambda: packprep.prepare(custom)(**batch.for_transformers()),
        lambda: batch.shard(0, 1).for_megatron(),
        lambda: batch.for_ulysses(2),
        batch.for_megatron,
    ):
        with pytest.raises(UsageError, match="loss weights"):
            call()
    # Logits alone ignore nothing, and the message says how to make a loss of them.
    logits = custom(**batch.for_transformers() | {"labels": None}).logits[0, :-1]
    losses = functional.cross_entropy(logits, batch.labels[1:], reduction="none")
    assert_equal(losses @ batch.loss_weights[1:] / TARGETS, one_by_one(tiny_model()))
