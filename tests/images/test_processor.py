"""An image's tokens and pixels, against transformers' processors."""

import json
import random

import numpy as np
import pytest

from packprep.errors import PackprepError, UsageError
from packprep.images.files import BadImage
from packprep.images.processor import blank_pixels, load_processor, make_pixels
from tests.images import tiny

OPTIONS = [
    ("qwen2_5_vl", {"min_pixels": 1000, "max_pixels": 9000}),
    ("idefics3", {"size": {"longest_edge": 80}}),
    ("smolvlm", {"do_image_splitting": False}),
    ("internvl", {"min_patches": 2, "max_patches": 9}),
    ("internvl", {"crop_to_patches": False}),
    ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 10}),
]


@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
@pytest.mark.parametrize(("family", "options"), [(name, {}) for name in tiny.FAMILIES] + OPTIONS)
def test_text_and_pixels_are_the_processors(family, options, tmp_path):
    folder = tiny.save_folder(family, tmp_path)
    described = json.loads(json.dumps(tiny.description(folder, **options)))
    assert described["family"] == family
    ours, real, rng = load_processor(described), tiny.real_processor(folder), random.Random(family)
    for _ in range(15):
        sides = [
            rng.choice([1, 3, 16, 32, rng.randint(1, 40), rng.randint(1, 190)]) for _ in "1234"
        ]
        sizes = [sides[:2], sides[2:]]
        paths = [tmp_path / "a.png", tmp_path / "b.png"]
        for path, size in zip(paths, sizes, strict=True):
            path.write_bytes(tiny.picture(*size))
        images = [list(map(str, paths))]
        expected = real(text=ours.mark * 2, images=images, add_special_tokens=False, **options)
        text = "".join(ours.text(*size) for size in sizes)
        assert real.tokenizer.decode(expected["input_ids"][0]) == text
        pixels = make_pixels(described, [path.read_bytes() for path in paths])
        assert pixels.keys() == {name for name in expected if "pixel" in name or "grid" in name}
        for name, array in pixels.items():
            wanted = np.asarray(expected[name])
            np.testing.assert_array_equal(array, wanted[0] if ours.family.per_sample else wanted)
    assert len(blank_pixels(described)["pixel_values"]) <= len(pixels["pixel_values"])


@pytest.mark.parametrize(("family", "size"), [("qwen2_vl", (402, 2)), ("llava", (1, 400_000))])
def test_a_shape_that_the_processor_cannot_take_is_refused(family, size, tmp_path):
    ours = load_processor(tiny.description(tiny.save_folder(family, tmp_path)))
    with pytest.raises(BadImage, match="which the processor refuses"):
        ours.text(*size)


@pytest.mark.parametrize(
    ("family", "options", "said"),
    [
        ("qwen2_vl", {"max_pixel": 5000}, "which has max_pixels, min_pixels"),
        ("qwen2_vl", {"max_pixels": "many"}, "such as 'max_pixels=1003520'"),
        ("qwen2_vl", {"max_pixels": 0}, "such as"),
        ("qwen2_vl", {"max_pixels": 100}, "must not be above max_pixels"),
        ("llava", {"max_pixels": 5000}, "which has none"),
        ("smolvlm", {"size": 32}, "longest_edge"),
        ("smolvlm", {"size": {"longest_edge": 40}}, "a multiple of 16"),
        ("internvl", {"min_patches": 5}, "must not be above max_patches"),
    ],
)
def test_a_wrong_option_is_refused(family, options, said, tmp_path):
    with pytest.raises(UsageError, match=said):
        tiny.description(tiny.save_folder(family, tmp_path), **options)


@pytest.mark.parametrize("family", ["qwen2_vl", "smolvlm", "internvl", "gemma3"])
def test_every_option_that_a_message_offers_works_with_the_value_that_it_offers(family, tmp_path):
    folder, options = tiny.save_folder(family, tmp_path), {}
    with pytest.raises(UsageError, match="which has ") as unknown:
        tiny.description(folder, colour=1)
    for option in str(unknown.value).partition("which has ")[2].rstrip(".").split(", "):
        with pytest.raises(UsageError, match=f"such as '{option}=") as wrong:
            tiny.description(folder, **{option: "much"})
        value = json.loads(str(wrong.value).partition(f"'{option}=")[2].removesuffix("'."))
        options[option] = value
        described = tiny.description(folder, **options)
        assert described["image_processor"][option] == value
        processor = load_processor(described)
        assert processor.slot in processor.text(40, 17)


@pytest.mark.parametrize(
    ("file", "config"),
    [
        ("config.json", {"model_type": "llava_next"}),
        ("processor_config.json", {"processor_class": "PixtralProcessor"}),
    ],
)
def test_an_unknown_family_is_refused(file, config, tmp_path):
    (tiny.save_folder("llava", tmp_path) / file).write_text(json.dumps(config))
    with pytest.raises(PackprepError, match="not of a family whose images can be packed"):
        tiny.description(tmp_path)


def test_a_manifest_can_name_no_other_class(tmp_path):
    described = tiny.description(tiny.save_folder("llava", tmp_path))
    with pytest.raises(PackprepError, match="does not know"):
        load_processor(described | {"image_processor_type": "ViTImageProcessor"})
