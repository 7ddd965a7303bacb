from itertools import islice

import pytest
import torch
from torch.distributed import checkpoint
from torchtitan.models.common.attention.attention import create_varlen_metadata_for_document

from tests.other_trainers.segments import EXPECTED, SEQ_LEN, cut, example, write

Loader = example("torchtitan_loader")["PackprepLoader"]


def build(path, rank, tokens=2 * SEQ_LEN):
    """As its trainer does."""
    sizes = {"max_context_length": SEQ_LEN, "num_tokens_per_microbatch": tokens}
    return Loader.Config(path=path).build(dp_world_size=2, dp_rank=rank, tokenizer=None, **sizes)


def test_its_attention_finds_every_segment_once_an_epoch(tmp_path):
    path, found = write(tmp_path), []
    for batch in (batch for rank in (0, 1) for batch in islice(build(path, rank), 2)):
        assert batch.input.shape == (2 * SEQ_LEN,)
        assert batch.loss_token_counts == (batch.labels >= 0).sum()
        found += cut(
            batch.input,
            batch.labels,
            create_varlen_metadata_for_document(
                batch.positions,
                padding_mask=batch.padding_mask,
                max_num_documents=6,
                max_context_length=SEQ_LEN,
            ).cu_seq_q,
        )
    assert sorted(found) == EXPECTED


def test_it_resumes_from_a_distributed_checkpoint(tmp_path):
    path = write(tmp_path / "data")
    whole, resumed = build(path, 1), build(path, 1)
    batches = iter(whole)
    list(islice(batches, 3))
    checkpoint.save({"loader": whole}, checkpoint_id=tmp_path / "saved")
    checkpoint.load({"loader": resumed}, checkpoint_id=tmp_path / "saved")
    for found, expected in islice(zip(resumed, batches, strict=True), 4):
        assert torch.equal(found.input, expected.input)


def test_rows_are_never_cut(tmp_path):
    with pytest.raises(ValueError, match="fill a microbatch"):
        build(write(tmp_path), 0, tokens=48)
