"""Models that would train wrongly on a part of a batch are refused."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import packprep
from packprep.errors import UsageError
from tests.training import prepared_model, random_rows, stored, tiny_model, unpacked_loss


def test_a_model_that_would_attend_within_the_rank_is_refused(tmp_path):
    rows = random_rows(1)
    part, model = stored(tmp_path, rows, 32)[0].shard(0, 1), tiny_model()
    with pytest.raises(UsageError, match=r"packprep\.prepare"):
        model(**part.for_transformers(model.config))
    loss = prepared_model()(**part.for_transformers()).loss
    assert_close(loss, unpacked_loss(model, rows[0]))
    hybrid = prepared_model("lfm2", layer_types=["conv", "full_attention"])
    with pytest.raises(UsageError, match="conv layers"):
        hybrid(**part.for_transformers())


def test_a_model_that_would_shift_the_labels_again_is_refused(tmp_path):
    part = stored(tmp_path, random_rows(1), 32)[0].shard(0, 1)
    model = prepared_model()
    own_losses = [
        lambda logits, labels, **_: cross_entropy(logits[0, :-1], labels.to("cpu")[0, 1:]),
        lambda logits, labels, **_: cross_entropy(logits[0], labels.view(-1).roll(-1)),
        lambda logits, labels, **_: cross_entropy(logits[0], torch.roll(labels, -1)[0]),
    ]
    for model.loss_function in own_losses:
        with pytest.raises(UsageError, match="ignores shift_labels"):
            model(**part.for_transformers())
    assert model(**part.for_transformers() | {"labels": None}).loss is None


@pytest.mark.parametrize(
    ("rope", "positions"),
    [
        ({"rope_type": "dynamic"}, 8),
        (
            {"rope_type": "longrope", "original_max_position_embeddings": 8}
            | {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
            32,
        ),
    ],
)
def test_a_rope_scale_that_would_differ_between_ranks_is_refused(tmp_path, rope, positions):
    rope = rope | {"factor": 4.0, "rope_theta": 1e4}
    model = prepared_model("llama", rope_parameters=rope, max_position_embeddings=positions)
    dataset = stored(tmp_path, [[[1] * 8, [2] * 8], [[1] * 9]], 16)
    short, long = packprep.PackedLoader(dataset, 1, shuffle=False, static_shapes=True)
    with pytest.raises(UsageError, match="--max-doc-len 8"):
        model(**long.shard(0, 2).for_transformers())
    with pytest.raises(UsageError, match="other ranks cannot be reached"):  # So it got that far.
        model(**short.shard(0, 2).for_transformers())
