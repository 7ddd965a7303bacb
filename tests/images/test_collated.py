"""A processor's padded batches, packed again, give each sample the loss that it has alone."""

import pytest
import torch
from torch.nn import functional

import packprep
from packprep.trainers.collated import ImageFinder, read_collated
from packprep.trainers.steps import pack_passes
from tests.images import tiny
from tests.images.models import vision_model, write_chats


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3", "llava", "internvl", "gemma3"])
def test_only_equal_images_are_shared(family, tmp_path):
    folder, model = tiny.save_folder(family, tmp_path / "model"), vision_model(family)
    _, chats = write_chats(tmp_path / "data")
    # This is the first chat with another image of the same size, which has the same tokens.
    (tmp_path / "other.png").write_bytes(tiny.picture(40, 17, seed=1))
    other = {"type": "image", "path": str(tmp_path / "other.png")}
    question, answer = chats[0]
    other_chat = [question | {"content": [other, question["content"][1]]}, answer]
    groups = [[chats[0], chats[1], chats[3]], [other_chat, chats[4]], [chats[2]]]

    batches, expected = [], 0
    for group in groups:
        batch = tiny.real_processor(folder).apply_chat_template(
            group,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True},
        )
        tokens_left = batch["attention_mask"].flip(1).cumsum(1).flip(1)
        is_target = (tokens_left <= 3) & batch["attention_mask"].bool()
        batches.append(dict(batch, labels=batch["input_ids"].where(is_target, -100)))
        for chat in group:
            inputs = tiny.reference(folder, chat)
            logits = model(**inputs, use_cache=False).logits[0, -4:-1]
            expected += functional.cross_entropy(logits, inputs["input_ids"][0, -3:]) * 3

    model.name_or_path = str(folder)
    step = read_collated(batches, ImageFinder.of_model(model), share_prefixes=True)
    (packed,) = pack_passes(step)
    packprep.prepare(model, check_tokenizer=False)
    torch.testing.assert_close(packprep.loss(model, packed) * packed.num_targets, expected)
    slots = [
        (ids == model.config.image_token_id).sum() for ids in (b["input_ids"] for b in batches)
    ]
    assert (packed.input_ids == model.config.image_token_id).sum() < sum(slots)


def test_an_image_just_before_a_target_is_not_cut_in_two(tmp_path):
    folder, model = tiny.save_folder("llava", tmp_path / "model"), vision_model("llava")
    inputs = tiny.reference(folder, write_chats(tmp_path / "data")[1][0])
    is_image = inputs["input_ids"] == model.config.image_token_id
    labels = inputs["input_ids"].where((is_image.cumsum(1) > 0) & ~is_image, -100)
    batch = dict(inputs, labels=labels)
    expected = model(**batch).loss

    model.name_or_path = str(folder)
    (packed,) = pack_passes(read_collated([batch] * 2, ImageFinder.of_model(model), True))
    packprep.prepare(model, check_tokenizer=False)
    torch.testing.assert_close(packprep.loss(model, packed), expected)
    assert len(packed.input_ids) < 2 * labels.numel()  # What precedes the image is shared.
