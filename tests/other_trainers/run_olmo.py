import pytest
from olmo_core.data.utils import get_cumulative_document_lengths, get_labels, split_batch

from packprep import PackprepError
from tests.other_trainers.segments import EXPECTED, SEQ_LEN, cut, example, write
from tests.support import write_dataset

Loader = example("olmo_loader")["PackprepLoader"]


def build(folder, rank):
    sizes = {"global_batch_size": 4 * SEQ_LEN, "dp_world_size": 2}
    return Loader(write(folder / "data"), work_dir=folder, dp_rank=rank, **sizes)


def epochs(loader, first=1):
    """As its trainer runs them."""
    for epoch in range(first, 4):
        loader.reshuffle(epoch)
        yield from loader
        loader.reset()


def test_its_attention_finds_every_segment_once_an_epoch(tmp_path):
    found = []
    for rank in (0, 1):
        loader = build(tmp_path / str(rank), rank)
        assert loader.get_mock_batch()["input_ids"].shape == (2, SEQ_LEN)
        for part in (part for batch in epochs(loader) for part in split_batch(batch, 1)):
            bounds = get_cumulative_document_lengths(part["doc_lens"])
            assert part["max_doc_lens"] == [bounds.diff().max()]
            found += cut(part["input_ids"].flatten(), get_labels(part).flatten(), bounds)
    assert sorted(found) == sorted(EXPECTED * 3)


@pytest.mark.parametrize("done", [2, 3])
def test_it_resumes(tmp_path, done):
    whole, resumed = build(tmp_path / "a", 1), build(tmp_path / "b", 1)
    batches = epochs(whole)
    for _ in range(done):
        next(batches)
    resumed.load_state_dict(whole.state_dict())
    rest = [batch["input_ids"].tolist() for batch in epochs(resumed, resumed.epoch)]
    assert len(rest) == 6 - done and rest == [batch["input_ids"].tolist() for batch in batches]


def test_it_resumes_on_no_other_dataset(tmp_path):
    other = write_dataset(tmp_path / "other", [[[1, 2]]] * 8, SEQ_LEN)
    resumed = Loader(other, work_dir=tmp_path, global_batch_size=4 * SEQ_LEN)
    with pytest.raises(PackprepError, match="another dataset"):
        resumed.load_state_dict(build(tmp_path / "a", 1).state_dict())
