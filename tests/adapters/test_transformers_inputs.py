"""Batches and rows as transformers' models and TRL's collator take them."""

import pickle

import pytest
import torch

import packprep
from packprep.errors import PackprepError, UsageError
from tests.support import segment
from tests.training import flat, labels_of, stored


def test_the_safe_batch_has_no_mask_and_no_cache(tmp_path):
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


def test_the_view_for_trl_holds_no_tokens(tmp_path):
    rows = [[segment([7] * 50_000, [0, 1] * 25_000), segment([8, 9])], [segment([3, 4])]]
    view = stored(tmp_path, rows, 2**16).to_hf_dataset()
    assert len(pickle.dumps(view)) < 10_000
    assert view.select([1, 0])[1] == {
        "input_ids": flat(piece["ids"] for piece in rows[0]),
        "labels": flat(map(labels_of, rows[0])),
        "seq_lengths": [50_000, 2],
    }
    with pytest.raises(UsageError, match="Use DPOTrainer"):
        stored(tmp_path / "pairs", rows[:1], 2**16, kind="preference").to_hf_dataset()


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        ([segment([1, 2], doc=0), segment([1, 3], doc=0)], "preference"),
        ([segment([1, 2], desirable=False)], "chat"),
    ],
)
def test_supervised_trainers_do_not_get_rejected_answers(tmp_path, row, kind):
    dataset = stored(tmp_path, [row], 8, kind=kind)
    with pytest.raises(PackprepError, match="segment_logprobs"):
        dataset.to_hf_dataset()
    with pytest.raises(PackprepError, match="segment_logprobs"):
        packprep.collate_for_transformers([dataset[0]])
