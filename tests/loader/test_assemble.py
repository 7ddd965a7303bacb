"""Batches from literal segments: rows, weights, shared prefixes and filler."""

import math
from itertools import chain

import numpy as np
import pytest

import packprep
from packprep import PackedLoader
from packprep.loader.assemble import StepTotals
from tests.handmade import batch_of, random_trees, whole_sequences
from tests.support import segment
from tests.training import flat, labels_of, random_rows, stored


def expected_rows(rows, count, align):
    grids = {name: np.zeros((count, 32), int) for name in ("input_ids", "position_ids")}
    grids |= {"labels": np.full((count, 32), -100), "segment_ids": np.zeros((count, 32), int)}
    for r, row in enumerate(rows):
        start = 0
        for number, piece in enumerate(row, 1):
            span = r, slice(start, start + len(piece["ids"]))
            grids["input_ids"][span], grids["labels"][span] = piece["ids"], labels_of(piece)
            grids["position_ids"][span] = range(len(piece["ids"]))
            grids["segment_ids"][span] = number
            start += math.ceil(len(piece["ids"]) / align) * align
    return {name: grid.tolist() for name, grid in grids.items()}


def lists(tensors):
    return {name: values.tolist() for name, values in tensors.items()}


@pytest.mark.parametrize("static_rows", [None, 6])
@pytest.mark.parametrize("align", [1, 4])
@pytest.mark.parametrize("count", [0, 1, 5])
def test_each_stored_row_is_one_row(count, align, static_rows):
    rows = random_rows(count, masked=True, align=align, seed=count)
    batch = batch_of(rows, align=align, static_rows=static_rows)
    expected = expected_rows(rows, static_rows or max(count, 1), align)
    assert lists(batch.as_rows()) == expected
    twice = packprep.collate([batch, batch]).as_rows()
    assert lists(twice) == {name: values * 2 for name, values in expected.items()}


@pytest.mark.parametrize("options", [{"rows_per_batch": 1}, {"samples_per_step": 1}])
def test_rows_that_are_changed_in_place_harm_no_other_batch(tmp_path, options):
    dataset = stored(tmp_path, [[[row + 1] * 8] for row in range(9)], 8)

    def read(overwrite):
        loader, seen = PackedLoader(dataset, **options), []
        for batch in chain(loader, loader, dataset, dataset):
            rows = batch.as_rows()
            seen.append(lists(rows))
            for values in rows.values() if overwrite else ():
                values.fill_(77)
        return seen

    assert read(overwrite=False) == read(overwrite=True)


def test_full_rows_need_no_padding():
    rows = [[segment(range(1, 21)), segment(range(30, 42))], [segment(range(50, 82))]]
    assert lists(batch_of(rows).as_rows()) == expected_rows(rows, 2, align=1)


@pytest.mark.parametrize("static_rows", [None, 3])
def test_weights_by_sample_give_the_mean_of_the_samples_means(static_rows):
    rows = random_rows(4, masked=True, align=2)
    labels = [np.array(labels_of(piece)) for piece in flat(rows)]
    step = StepTotals(
        sum(int((segment_labels >= 0).sum()) for segment_labels in labels),
        0,
        1,
        "sample",
        len(labels),
    )
    total = 0
    for batch_rows in (rows[:1], rows[1:], []):
        batch = batch_of(batch_rows, align=2, static_rows=static_rows, step=step)
        total += (batch.loss_weights * batch.labels.clamp(min=0)).sum() * batch.loss_scale
    assert total == pytest.approx(
        np.mean([segment_labels[segment_labels >= 0].mean() for segment_labels in labels])
    )


@pytest.mark.parametrize("static_rows", [None, 4])
@pytest.mark.parametrize("align", [1, 4])
def test_the_keys_of_a_segment_are_its_whole_sequence(align, static_rows):
    rows, plain = random_trees(3, seed=align), random_rows(1)
    shared = batch_of(rows, align=align, static_rows=static_rows)
    batch = packprep.collate([shared, batch_of(plain), shared])
    sizes = batch._keys.bounds.diff().tolist()
    wanted = [piece["ids"] for piece in whole_sequences(rows + plain + rows)]
    real = (batch.doc_ids >= 0).nonzero().flatten().tolist()
    ids, positions = (
        x[batch._keys.places].split(sizes) for x in (batch.input_ids, batch.position_ids)
    )
    assert [ids[n].tolist() for n in real] == wanted
    assert all(
        segment_positions.tolist() == list(range(len(segment_positions)))
        for segment_positions in positions
    )
    assert batch.max_seqlen >= max(sizes)


@pytest.mark.parametrize("damage", [{"parent": 2}, {"parent": 0}, {"prefix": 4}, {"prefix": -1}])
def test_damaged_prefixes_are_refused(damage):
    child = {"ids": [4, 5], "prefix": 2, "parent": 1} | damage
    with pytest.raises(packprep.PackprepError, match="prefixes are damaged"):
        batch_of([[{"ids": [1, 2, 3]}, child]])


def test_filler_keeps_kto_labels_in_step_and_positions_low(tmp_path):
    dataset = stored(tmp_path, [[segment([1, 2, 3], desirable=True)]], 4096)
    real, filler = PackedLoader(dataset, 1, accumulation_steps=2, static_shapes=True)
    assert real.desirable.tolist() == (real.doc_ids >= 0).tolist()
    assert not filler.desirable.any() and filler.position_ids.max() < 64
