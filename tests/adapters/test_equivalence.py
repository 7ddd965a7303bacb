"""Packed training equals unpacked training."""

import pytest
from torch.testing import assert_close

import packprep
from tests.training import (
    flat,
    gradients,
    printed_losses,
    random_rows,
    run_script,
    stored,
    tiny_model,
    unpacked_loss,
)


@pytest.mark.parametrize(("masked", "align"), [(False, 1), (True, 1), (True, 4)])
def test_llama_loss_and_gradients_equal_the_documents_one_by_one(tmp_path, masked, align):
    rows = random_rows(3, masked=masked, align=align)
    inputs = packprep.collate_for_transformers(list(stored(tmp_path, rows, 32, align=align)))
    reference = tiny_model()
    expected = unpacked_loss(reference, flat(rows))
    expected_gradients = gradients(reference, expected)

    model = packprep.prepare(tiny_model())
    loss = model(**inputs).loss
    assert_close(loss, expected, atol=1e-5, rtol=0)
    assert_close(gradients(model, loss), expected_gradients, atol=1e-5, rtol=0)

    leaking = reference(input_ids=inputs["input_ids"].plain, labels=inputs["labels"]).loss
    assert abs(leaking - expected) > 1e-3
    assert (gradients(reference, leaking) - expected_gradients).abs().max() > 1e-2


def test_the_plain_torch_example_learns(tmp_path, capsys):
    stored(tmp_path, random_rows(2), 32)
    run_script("examples/train.py", tmp_path, "--steps", 30, "--rows", 2)
    losses = printed_losses(capsys.readouterr().out)
    assert len(losses) == 30 and losses[-1] < losses[0] / 2
