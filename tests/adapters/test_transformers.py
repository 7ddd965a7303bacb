"""A batch and a part as a transformers model takes them."""

import accelerate
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import packprep
from packprep.errors import UsageError
from tests.training import prepared_model, random_rows, stored, tiny_model, unpacked_loss


def test_a_batch_states_its_boundaries_and_has_no_mask_and_no_cache(tmp_path):
    inputs = stored(tmp_path, [[[5, 6, 7], [8, 9]]], 8)[0].for_transformers()
    described = {
        name: (value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else value
        for name, value in inputs.items()
    }
    assert described == {
        "input_ids": (torch.int64, [[5, 6, 7, 8, 9]]),
        "labels": (torch.int64, [[-100, 6, 7, -100, 9]]),
        "position_ids": (torch.int64, [[0, 1, 2, 0, 1]]),
        "seq_idx": (torch.int32, [[0, 0, 0, 1, 1]]),
        "cu_seq_lens_q": (torch.int32, [0, 3, 5]),
        "cu_seq_lens_k": (torch.int32, [0, 3, 5]),
        "max_length_q": 3,
        "max_length_k": 3,
        "use_cache": False,
    }


def test_the_context_parallelism_of_accelerate_is_refused(tmp_path, monkeypatch):
    rows, model = random_rows(1), prepared_model()
    dataset = stored(tmp_path, rows, 32)
    state = accelerate.state.AcceleratorState._shared_state
    monkeypatch.setitem(state, "parallelism_config", accelerate.ParallelismConfig(cp_size=2))
    with pytest.raises(UsageError, match=r"cp_size.*Leave it off, or use PackedLoader\(context_p"):
        packprep.collate_for_transformers([dataset[0]])
    monkeypatch.setitem(state, "parallelism_config", accelerate.ParallelismConfig(dp_shard_size=2))
    (part,) = packprep.PackedLoader(dataset, context_parallel=1)
    for inputs in (packprep.collate_for_transformers([dataset[0]]), part.for_transformers()):
        assert_close(model(**inputs).loss, unpacked_loss(tiny_model(), rows[0]))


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
    shifting_losses = [
        lambda logits, labels, **_: cross_entropy(logits[0, :-1], labels.to("cpu")[0, 1:]),
        lambda logits, labels, **_: cross_entropy(logits[0], labels.view(-1).roll(-1)),
        lambda logits, labels, **_: cross_entropy(logits[0], torch.roll(labels, -1)[0]),
    ]
    for model.loss_function in shifting_losses:
        with pytest.raises(UsageError, match="ignores shift_labels"):
            model(**part.for_transformers())
    assert model(**part.for_transformers() | {"labels": None}).loss is None


def test_a_part_needs_its_ids_or_its_positions_to_find_the_other_ranks(tmp_path):
    part = stored(tmp_path, random_rows(1), 32)[0].shard(0, 2)
    model, inputs = prepared_model(), part.for_transformers()
    plain = {"input_ids": part.input_ids[None], "position_ids": part.position_ids[None]}
    for name, tensor in plain.items():
        with pytest.raises(UsageError, match="other ranks cannot be reached"):  # It tried to.
            model(**inputs | {name: tensor})
    with pytest.raises(UsageError, match="lost the ids and the positions"):
        model(**inputs | plain)
