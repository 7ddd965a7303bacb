"""A batch as transformers' models take it."""

import torch

from tests.training import stored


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
