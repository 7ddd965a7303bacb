"""Batches from hand-made segments: rows, sources, weights, prefixes and pixels."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

import packprep
from packprep.errors import UsageError
from packprep.loader.assemble import Step
from tests.handmade import batch_of, random_trees, whole_sequences
from tests.training import flat, labels_of, random_rows


def expected_rows(rows, count, align):
    grids = {name: np.zeros((count, 32), int) for name in ("input_ids", "position_ids")}
    grids |= {"labels": np.full((count, 32), -100), "segment_ids": np.zeros((count, 32), int)}
    for r, row in enumerate(rows):
        at = 0
        for number, piece in enumerate(row, 1):
            span = r, slice(at, at + len(piece["ids"]))
            grids["input_ids"][span], grids["labels"][span] = piece["ids"], labels_of(piece)
            grids["position_ids"][span] = range(len(piece["ids"]))
            grids["segment_ids"][span] = number
            at += -(-len(piece["ids"]) // align) * align
    return {name: grid.tolist() for name, grid in grids.items()}


def lists(tensors):
    return {name: own.tolist() for name, own in tensors.items()}


@pytest.mark.parametrize("static_rows", [None, 6])
@pytest.mark.parametrize("align", [1, 4])
@pytest.mark.parametrize("count", [0, 1, 5])
def test_each_stored_row_is_one_row(count, align, static_rows):
    rows = random_rows(count, masked=True, align=align, seed=count)
    batch = batch_of(rows, align=align, static_rows=static_rows)
    expected = expected_rows(rows, static_rows or max(count, 1), align)
    assert lists(batch.as_rows()) == expected
    twice = packprep.collate([batch, batch]).as_rows()
    assert lists(twice) == {name: own * 2 for name, own in expected.items()}


def test_source_ids():
    rows = [[{"ids": [1, 2, 3], "source": 2}, {"ids": [4], "source": 2, "doc": -1}]]
    mixed, plain = batch_of(rows, align=4), batch_of([[{"ids": [1, 2, 3]}]], align=4)
    assert mixed.source_ids.tolist() == [2, -1, -1, -1] and not mixed.columns
    assert plain.source_ids.tolist() == [0, -1]
    assert packprep.collate([plain, mixed]).source_ids.tolist() == [0, -1, 2, -1, -1, -1]


def test_rows_without_weights_weigh_one():
    weighted = batch_of([[{"ids": [1, 2, 3], "weights": [1, 0.5, 2]}]], align=4)
    plain = batch_of([[{"ids": [1, 2]}]], align=4)
    assert plain.loss_weights is None
    joined = packprep.collate([plain, weighted])
    assert joined.loss_weights.tolist() == [1, 1, 0, 0, 1, 0.5, 2, 0]
    with pytest.raises(UsageError, match="as_rows cannot take this batch's loss weights"):
        joined.as_rows()


@pytest.mark.parametrize("static_rows", [None, 3])
def test_weights_by_sample_give_the_mean_of_the_samples_means(static_rows):
    rows = random_rows(4, masked=True, align=2)
    labels = [np.array(labels_of(piece)) for piece in flat(rows)]
    step = Step(sum(int((own >= 0).sum()) for own in labels), 0, 1, "sample", len(labels))
    total = 0
    for own in (rows[:1], rows[1:], []):
        batch = batch_of(own, align=2, static_rows=static_rows, step=step)
        total += (batch.loss_weights * batch.labels.clamp(min=0)).sum() * batch.loss_scale
    assert total == pytest.approx(np.mean([own[own >= 0].mean() for own in labels]))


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
    assert all(own.tolist() == list(range(len(own))) for own in positions)
    assert batch.max_seqlen >= max(sizes)


@pytest.mark.parametrize("damage", [{"parent": 2}, {"parent": 0}, {"prefix": 4}, {"prefix": -1}])
def test_damaged_prefixes_are_refused(damage):
    child = {"ids": [4, 5], "prefix": 2, "parent": 1} | damage
    with pytest.raises(packprep.PackprepError, match="prefixes are damaged"):
        batch_of([[{"ids": [1, 2, 3]}, child]])


def test_pixels_travel_with_the_batch(monkeypatch):
    def row(value, image_ids):
        pixels = {"pixel_values": torch.full((1, 2), value)}
        piece = {"ids": [1, 2, 3], "images": image_ids}
        return batch_of([[piece]], pixels=pixels, processor={"family": "llava"})

    first, blank, second = row(1, [0, 7, -1]), row(9, [0, 0, 0]), row(2, [8, -1, 0])
    assert packprep.collate([blank, blank]).pixels["pixel_values"].shape == (0, 2)
    batch = packprep.collate([blank, first, batch_of(random_rows(1)), second])
    assert batch.image_ids[batch.image_ids > 0].tolist() == [7, 8]
    assert pickle.loads(pickle.dumps(batch)).pixels["pixel_values"].tolist() == [[1, 1], [2, 2]]
    assert batch.to("meta").pixels["pixel_values"].is_meta
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda own: -own)
    assert batch.pin_memory().pixels["pixel_values"].tolist() == [[-1, -1], [-2, -2]]
    other = replace(first, _images=replace(first._images, processor={"family": "gemma3"}))
    with pytest.raises(UsageError, match="different processors"):
        packprep.collate([first, other])
