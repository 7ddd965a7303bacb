import pickle

import numpy as np
import pytest

from packprep import PackedLoader, mix
from packprep.errors import PackprepError, UsageError
from tests.support import segment
from tests.training import docs_of, stored


@pytest.fixture
def part(tmp_path):
    def make(number, rows, seq_len=8, masked=False, **options):
        """Its documents are numbered from 1000 x `number`."""
        mask = [0, 0, 1] if masked else None
        pieces = [[segment([1, 2, 3], mask, doc=1000 * number + row)] for row in range(rows)]
        return stored(tmp_path / str(number), pieces, seq_len, **options)

    return make


def test_weights_hold_throughout_and_every_row_is_shown(part):
    mixed = mix([part(0, 70), part(1, 10), part(2, 4)], weights=[0.7, 0.2, 0.1])
    assert len(mixed) == 100 and mixed.repeats == [1, 2, 2.5] and "x 2.5" in repr(mixed)
    for docs in (docs_of(mixed), docs_of(PackedLoader(pickle.loads(pickle.dumps(mixed)), 3))):
        assert len(set(docs)) == 84
        drawn = (np.array(docs)[:, None] // 1000 == [0, 1, 2]).cumsum(0)
        assert drawn[-1].tolist() == [70, 20, 10]
        assert np.abs(drawn - np.outer(np.arange(1, 101), [0.7, 0.2, 0.1])).max() < 2


def test_passes_run_on_across_epochs_each_in_a_new_order(part):
    loader = PackedLoader(mix([part(0, 60), part(1, 12)], [1, 1], rows=40), 4)
    docs = np.array([doc for _ in range(3) for doc in docs_of(loader)])
    assert sorted(docs[docs < 1000]) == list(range(60))
    passes = (docs[docs >= 1000] - 1000).reshape(5, 12)
    assert (np.sort(passes) == np.arange(12)).all() and len({tuple(p) for p in passes}) == 5


def test_masks_lengths_and_mixes_of_mixes_combine(part):
    inner = mix([part(0, 6), part(1, 6, seq_len=16, masked=True)], [1, 1])
    mixed = mix([inner, part(2, 5), part(3, 6)], [2, 0, 1])
    batches = list(PackedLoader(mixed, 4, static_shapes=True))
    assert sorted(docs_of(batches)) == [1000 * n + row for n in (0, 1, 3) for row in range(6)]
    for batch in batches:
        targets = sum(1 if doc // 1000 == 1 else 2 for doc in docs_of([batch]))
        assert (batch.labels != -100).sum() == batch.step_targets == targets
        assert len(batch.input_ids) == 64


def test_other_weights_do_not_resume(part):
    parts = [part(0, 8), part(1, 8)]
    with pytest.raises(PackprepError, match="same data and weights"):
        PackedLoader(mix(parts, [1, 2])).load_state_dict(
            PackedLoader(mix(parts, [2, 1])).state_dict()
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vocab_hash": "1", "name": "other"}, r"different tokenizers \(literal, other\)"),
        ({"align": 4}, "one --align"),
        ({"kind": "preference"}, "own loader"),
    ],
)
def test_datasets_that_cannot_share_a_batch_are_refused(part, options, message):
    with pytest.raises(PackprepError, match=message):
        mix([part(0, 2), part(1, 2, **options)], [1, 1])


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, np.nan], [1, np.inf], [1, 1e-12]])
def test_impossible_weights_are_refused(part, weights):
    with pytest.raises(UsageError, match=r"weight|rows="):
        mix([part(0, 2), part(1, 2)], weights)
