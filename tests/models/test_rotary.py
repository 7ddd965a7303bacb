"""RoPE that scales by length, with a limit of 12 tokens."""

import pytest

import packprep
from packprep.adapters.guards import unguard_inputs
from packprep.errors import UsageError
from tests.building import build
from tests.models.comparing import alone, assert_equal, assert_far, batch_of, packed
from tests.support import segment
from tests.training import stored, tiny_model, unpacked_loss


def model_with(rope_type):
    rope = {"rope_type": rope_type, "factor": 4.0, "rope_theta": 1e4}
    if rope_type in ("dynamic", "yarn"):
        return tiny_model(rope_parameters=rope, max_position_embeddings=12)
    rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    rope |= {"original_max_position_embeddings": 12}
    return tiny_model(rope_parameters=rope, max_position_embeddings=48)


def test_a_long_segment_does_not_rescale_the_others(tmp_path):
    inputs, expected = batch_of(tmp_path).for_transformers(), alone(model_with("longrope"))
    assert_equal(packed(packprep.prepare(model_with("longrope")), inputs), expected)
    assert_far(packed(model_with("longrope"), unguard_inputs((), inputs)[1]), expected)
    with pytest.raises(UsageError, match="--max-doc-len 12"):
        packprep.prepare(model_with("dynamic"))(**inputs)


@pytest.mark.parametrize("static_shapes", [False, True])
def test_a_dynamic_rope_takes_a_dataset_that_is_built_to_its_limit(tmp_path, static_shapes):
    def loss(model, name, **options):
        out, _ = build(tmp_path / name, [{"input_ids": ids}], tokenizer=None, seq_len=24, **options)
        dataset = packprep.PackedArrowDataset(out)
        (batch,) = packprep.PackedLoader(dataset, 1, static_shapes=static_shapes)
        return packprep.loss(packprep.prepare(model), batch)

    ids = list(range(1, 21))
    with pytest.raises(UsageError, match="--max-doc-len 12, or use a fixed scale, as yarn"):
        loss(model_with("dynamic"), "long")
    expected = unpacked_loss(model_with("dynamic"), [segment(ids[:12]), segment(ids[12:])])
    assert_equal(loss(model_with("dynamic"), "cut", max_doc_len=12), expected)
    expected = unpacked_loss(model_with("yarn"), [segment(ids)])
    assert_equal(loss(model_with("yarn"), "fixed"), expected)


@pytest.mark.parametrize("rope_type", ["dynamic", "longrope"])
def test_a_scale_that_would_differ_between_ranks_is_refused(tmp_path, rope_type):
    model = packprep.prepare(model_with(rope_type))
    dataset = stored(tmp_path, [[[1] * 12, [2] * 12], [[1] * 13]], 24)
    short, long = packprep.PackedLoader(dataset, 1, shuffle=False, static_shapes=True)
    with pytest.raises(UsageError, match=r"on each rank\. Build with --max-doc-len 12"):
        model(**long.shard(0, 2).for_transformers())
    with pytest.raises(UsageError, match="other ranks cannot be reached"):  # So it got that far.
        model(**short.shard(0, 2).for_transformers())


def test_the_part_of_a_single_rank_is_treated_as_its_batch(tmp_path):
    inputs = batch_of(tmp_path).shard(0, 1).for_transformers()
    model = packprep.prepare(model_with("longrope"))
    assert_equal(packed(model, inputs), alone(model_with("longrope")))
    with pytest.raises(UsageError, match="--max-doc-len 12"):
        packprep.prepare(model_with("dynamic"))(**inputs)
