"""Reward models and classifiers give one score a segment."""

import copy

import peft
import pytest
import torch
import transformers

import packprep
from packprep.errors import UsageError
from tests.models.architectures import config_of, usable
from tests.models.comparing import ROWS, assert_equal, assert_far, gradients_of
from tests.support import segment
from tests.training import flat, stored

# A model whose pad id is its end token reads the token before that.
ENDINGS = [*ROWS, [segment([5, 6, 0]), segment([7, 0, 8, 0, 0]), segment([0, 0])]]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("rows"), ENDINGS, 48, align=4)


@pytest.fixture(scope="module")
def batch(dataset):
    (batch,) = packprep.PackedLoader(dataset, 4, shuffle=False, static_shapes=True)
    return batch


def classifier(model_type, attention=None, **changes):
    config = config_of(model_type, **{"num_labels": 1} | changes)
    torch.manual_seed(0)
    auto = transformers.AutoModelForSequenceClassification
    return auto.from_config(config, attn_implementation=attention).eval()


def with_gradients(model, scores):
    weights = torch.linspace(-1, 1, scores.numel()).view_as(scores)
    return scores.detach(), gradients_of(model, (scores * weights).mean())


def alone(model, rows=ENDINGS):
    scores = [model(input_ids=torch.tensor([piece["ids"]])).logits for piece in flat(rows)]
    return with_gradients(model, torch.cat(scores))


def packed(model, batch):
    scores = model(**batch.for_transformers(model.config)).logits
    assert len(scores) == len(batch.doc_ids) and scores.isfinite().all()
    return with_gradients(model, scores[batch.doc_ids >= 0])


CASES = [
    ("llama", {}),
    ("llama", {"pad_token_id": None, "num_labels": 3}),
    ("gpt2", {}),
    ("jamba", {}),
    ("bert", {"num_labels": 3}),
    ("roberta", {"pad_token_id": 1}),
    ("modernbert", {}),
    ("modernbert", {"classifier_pooling": "mean"}),
]


@pytest.mark.parametrize(("model_type", "changes"), [case for case in CASES if usable(case[0])])
def test_each_segment_gets_the_score_that_it_would_alone(batch, model_type, changes):
    reference = classifier(model_type, "eager", **changes)
    expected = alone(reference)
    model = packprep.prepare(classifier(model_type, **changes))
    assert_equal(packed(model, batch), expected)
    assert_equal(alone(model), expected)
    joined = reference(input_ids=batch.input_ids[None, : batch.cu_seqlens[3]]).logits
    assert_far([joined], [expected[0][1:2]])


def test_lora_trains_its_own_copy_of_the_head(batch):
    def with_lora(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    model = copy.deepcopy(with_lora(packprep.prepare(classifier("llama"))))
    assert_equal(packed(model, batch), alone(with_lora(classifier("llama"))))


def test_labels_and_parts_are_refused(batch):
    model = packprep.prepare(classifier("llama"))
    assert model(**batch.for_transformers()).loss is None
    with pytest.raises(UsageError, match=r"no labels.*logits\[batch\.doc_ids >= 0\]"):
        model(**batch.for_transformers() | {"labels": batch.doc_ids.float()})
    assert_equal(packed(model, batch), alone(classifier("llama")))
    with pytest.raises(UsageError, match="whole segments"):
        model(**batch.shard(0, 1).for_transformers())


def test_check_passes_a_prepared_classifier_and_fails_another(dataset):
    assert packprep.check_model(packprep.prepare(classifier("llama")), dataset)
    report = packprep.check_model(classifier("llama"), dataset)
    assert not report and "one score for the whole batch" in str(report)
