"""A prepared model on packed images, against its own processor on one chat at a time."""

from dataclasses import replace
from functools import cache
from itertools import pairwise
from unittest.mock import Mock

import peft
import pytest
import torch
from torch.nn import functional

import packprep
from packprep.errors import UsageError
from packprep.images.batch import BatchPixels, make_batch_pixels
from packprep.models.targets import TargetsOnly
from packprep.tensors import token_segments
from tests import handmade
from tests.images import tiny
from tests.images.models import Example, vision_model
from tests.models.comparing import assert_equal, assert_far, gradients_of
from tests.support import sweep
from tests.training import docs_of, random_qkv, tiny_model


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return cache(
        lambda family, **options: Example(family, tmp_path_factory.mktemp(family), **options)
    )


def whole(example, **options):
    (batch,) = packprep.PackedLoader(example.dataset, len(example.dataset), **options)
    return batch


def alone(example, batch, model):
    logits, loss = example.one_by_one(model, docs_of([batch]))
    return logits, gradients_of(model, loss)


def packed(model, batch):
    output = model(**batch.for_transformers(model.config))
    real = batch.doc_ids[token_segments(batch)] >= 0
    return output.logits[0, real].detach(), gradients_of(model, output.loss)


def joined(example, batch, model, **others):
    """The processor's outputs end to end, through a model that is not prepared."""
    samples = example.inputs(docs_of([batch]))
    inputs = {}
    for name in set().union(*samples) - {"attention_mask"}:
        is_per_token = not name.startswith(("pixel", "image"))
        axis = 1 if is_per_token or example.family in ("idefics3", "smolvlm") else 0
        inputs[name] = torch.cat([sample[name] for sample in samples if name in sample], axis)
    logits = model(**inputs | others, use_cache=False).logits[0]
    loss = functional.cross_entropy(logits[:-1], batch.labels[1:])
    return logits.detach(), gradients_of(model, loss)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_trains_as_on_one_chat_at_a_time(example, family):
    chats = example(family)
    batch, reference = whole(chats), vision_model(family, "eager")
    expected = alone(chats, batch, reference)
    assert_equal(packed(packprep.prepare(vision_model(family)), batch), expected)
    assert_far(joined(chats, batch, reference), expected)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_makes_logits_for_targets_alone(family):
    model, request = packprep.prepare(vision_model(family)), TargetsOnly()
    ids = torch.tensor([[5, 6, 7]])
    output = model(input_ids=ids, labels=ids, packprep_targets=request)
    assert output.logits is None
    assert_equal(output.loss, model(input_ids=ids, labels=ids).loss)


def with_shared_prefixes(batch):
    """Its segments, each followed by a copy that shares all before the first target's token."""
    pieces = []
    for start, stop in pairwise(batch.cu_seqlens.tolist()):
        ids, mask = batch.input_ids[start:stop], batch.labels[start:stop] != -100
        images = batch.image_ids[start:stop]
        prefix = int(mask.int().argmax()) - 1
        for cut in (0, prefix):
            piece = {"ids": ids[cut:], "mask": mask[cut:], "images": images[cut:]}
            piece = {name: values.tolist() for name, values in piece.items()}
            pieces.append(piece | {"prefix": cut, "parent": int(cut > 0)})
    return handmade.batch_of([pieces], seq_len=800)


@pytest.mark.parametrize("family", sweep(tiny.FAMILIES, 2))
def test_images_in_and_after_a_shared_prefix(example, family):
    chats = example(family)
    plain = packprep.collate(list(chats.dataset))
    batch, processor = with_shared_prefixes(plain), plain._images.processor
    files = [chats.dataset._source.read_image(x) for x in batch.image_ids.tolist() if x > 0]
    batch = replace(
        batch, _images=BatchPixels(make_batch_pixels(processor, files), processor, False)
    )
    assert len(files) == 6  # Of ten, since only the image in a later turn is there twice.
    model = packprep.prepare(vision_model(family))
    _, expected = alone(chats, plain, vision_model(family, "eager"))
    assert_equal(gradients_of(model, packprep.loss(model, batch)), expected)


def test_qwen_leaks_under_each_chat_s_own_three_planes_of_positions(example):
    """Padding-free training passed these. transformers finds boundaries only in a fourth plane."""
    chats = example("qwen2_5_vl")
    batch, model = whole(chats), vision_model("qwen2_5_vl", "sdpa")
    planes = [model.model.get_rope_index(**inputs)[0] for inputs in chats.inputs(docs_of([batch]))]
    three = torch.cat(planes, -1)
    four = torch.cat([batch.position_ids[None, None], three])
    expected = alone(chats, batch, model)
    assert_far(joined(chats, batch, model, position_ids=three), expected)
    assert_equal(joined(chats, batch, model, position_ids=four), expected)
    # The text's positions in every plane keep the chats apart, but misplace the images.
    assert_far(joined(chats, batch, model, position_ids=four[[0] * 4]), expected)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_padding_lora_and_checkpointing_change_nothing(example, family):
    def with_lora(model):
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config).train()

    chats = example(family, align=8)
    batch = whole(chats, static_shapes=True)
    model = packprep.prepare(with_lora(vision_model(family)))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_equal(
        packed(model, batch), alone(chats, batch, with_lora(vision_model(family, "eager")))
    )


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_batch_without_images_gives_the_tower_gradients_among_ranks(example, family, monkeypatch):
    chats, model = example(family), packprep.prepare(vision_model(family))
    batch = packprep.collate(list(chats.dataset))
    packed(model, batch)
    reached = [parameter.grad is not None for parameter in model.parameters()]

    text = packprep.PackedArrowDataset(chats.dataset.path, exclude=["0", "1", "3", "4"])
    batch = packprep.collate(list(text))
    assert docs_of([batch]) == [2] and not len(batch.pixels["pixel_values"])
    expected = alone(chats, batch, vision_model(family))
    for among_ranks in (False, True):
        monkeypatch.setattr(torch.distributed, "is_initialized", Mock(return_value=among_ranks))
        assert_equal(packed(model, batch), expected)
        assert ([p.grad is not None for p in model.parameters()] == reached) == among_ranks


def test_a_model_generates_from_an_image_after_training_on_a_packed_batch(example):
    chats, reference = example("gemma3"), vision_model("gemma3")
    model = packprep.prepare(vision_model("gemma3"))
    packed(model, whole(chats))
    (inputs,) = chats.inputs([1])
    assert model.generate(**inputs, max_new_tokens=3).equal(
        reference.generate(**inputs, max_new_tokens=3)
    )


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_model_that_is_not_prepared_refuses(example, family):
    with pytest.raises(UsageError, match=r"packprep\.prepare"):
        packed(vision_model(family), whole(example(family)))


def test_what_cannot_take_images_refuses(example):
    batch = whole(example("gemma3"))
    for model in (tiny_model(vocab_size=tiny.VOCAB_SIZE), vision_model("llava")):
        with pytest.raises(UsageError, match="images are for a gemma3 model"):
            packed(packprep.prepare(model), batch)
    expected = alone(example("gemma3"), batch, vision_model("gemma3", "eager"))
    assert_equal(packed(packprep.prepare(vision_model("gemma3")), batch), expected)
    for call in (
        lambda: whole(example("gemma3"), context_parallel=2, rank=0, world_size=2),
        lambda: batch.for_ulysses(2),
        lambda: batch.attention(*random_qkv(len(batch.input_ids))),
        batch.for_sdpa,
        batch.for_megatron,
        batch.as_rows,
    ):
        with pytest.raises(UsageError, match="has no place for images"):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_on_a_fused_kernel(example, family):
    chats = example(family)
    batch, model = whole(chats), packprep.prepare(vision_model(family)).cuda()
    with torch.autocast("cuda", torch.float16):
        actual = packed(model, batch.to("cuda"))
    for got, wanted in zip(actual, alone(chats, batch, vision_model(family).cuda()), strict=True):
        assert (got - wanted).norm() < 0.02 * wanted.norm()
