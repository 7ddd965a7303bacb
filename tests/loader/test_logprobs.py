import pytest
import torch
from torch.testing import assert_close

import packprep
from packprep.errors import UsageError
from tests.support import segment
from tests.training import stored


def test_segment_logprobs_sums_each_segment_s_own_targets(tmp_path):
    batch = stored(tmp_path, [[segment([0, 1, 2], [1, 0, 1]), [3], [2, 1]]], 8, align=2)[0]
    logits = torch.randn(8, 4)
    table = logits.log_softmax(-1)
    expected = torch.tensor([table[1, 2], 0, 0, 0, table[6, 1]])
    assert_close(packprep.segment_logprobs(logits, batch), expected)
    assert packprep.segment_logprobs(logits[None].bfloat16(), batch).dtype == torch.float32
    with pytest.raises(UsageError, match="unshifted"):
        packprep.segment_logprobs(logits[:-1], batch)
