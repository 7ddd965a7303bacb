"""Ordinary mistakes that would otherwise train on the wrong thing without a word."""

import shutil

import pytest
import torch
from torch import distributed

import packprep
from packprep import PackedLoader, PackprepError
from tests.support import segment, write_dataset
from tests.training import random_rows, stored, tiny_model


def test_check_reaches_the_longest_segment_and_the_rarest_id(tmp_path):
    rows = [[[1, 2, 3]] * 4 for _ in range(200)]
    long = stored(tmp_path / "long", [*rows, [[4, 5] * 20]], 64)
    assert packprep.check_model(tiny_model(), long).figures["tokens"] == 12 + 40
    rare = stored(tmp_path / "rare", [*rows, [[1, 50_000]]], 64)
    assert "token id 50,000" in str(packprep.check_model(tiny_model(), rare))


def test_a_dataset_that_is_rebuilt_while_open_is_not_read_on(tmp_path):
    dataset = stored(tmp_path / "a", random_rows(8), 32, rows_per_shard=4)
    dataset[0]
    shutil.copy(shutil.copy(tmp_path / "a/manifest.json", tmp_path), tmp_path / "a")
    assert len(list(PackedLoader(dataset, 1))) == 8
    write_dataset(tmp_path / "a", random_rows(8)[::-1], 32, rows_per_shard=4)
    with pytest.raises(PackprepError, match="rebuilt"):
        list(PackedLoader(dataset, 1))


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


@pytest.mark.parametrize("options", [{}, {"context_parallel": 1}])
def test_a_loader_made_before_the_process_group_is_refused(tmp_path, monkeypatch, options):
    dataset = stored(tmp_path, random_rows(8), 32)
    early, chosen = PackedLoader(dataset, **options), PackedLoader(dataset, rank=0, world_size=1)
    monkeypatch.setattr(distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(distributed, "get_world_size", lambda: 2)
    with pytest.raises(PackprepError, match="init_process_group"):
        next(iter(early))
    assert len(list(chosen)) == 2


def test_steps_stay_whole_after_a_peek(tmp_path):
    loader = PackedLoader(stored(tmp_path, random_rows(9), 32), 1, accumulation_steps=2)
    targets, steps = next(iter(loader)).num_targets, 0
    for batch in loader:
        targets += batch.num_targets
        if loader.step_ended:
            assert targets == batch.step_targets
            targets, steps = 0, steps + 1
    assert steps == 5


def test_data_parallel_replicas_are_refused(tmp_path):
    packprep.register_attention()
    model = tiny_model(attention="packprep")
    for module in model.modules():
        module._is_replica = True
    with pytest.raises(PackprepError, match="torchrun"):
        model(**stored(tmp_path, random_rows(1), 32)[0].for_transformers())


def test_positions_alone_keep_segments_apart_where_attention_is_not_given_them():
    packprep.register_attention()
    model = tiny_model("gpt_bigcode", "packprep").eval()
    ids, positions = torch.arange(1, 13)[None], torch.arange(6).repeat(2)[None]
    packed = model(input_ids=ids, position_ids=positions, use_cache=False).logits
    torch.testing.assert_close(packed[:, 6:], model(input_ids=ids[:, 6:]).logits)
