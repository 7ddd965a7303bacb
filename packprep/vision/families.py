"""The families of models that take images. A new one is an entry in FAMILIES.

A chat template writes one mark for each image. The processor replaces it with a text whose length
follows from the image's width and height:

    <|image_pad|>  ->  <|image_pad|><|image_pad|><|image_pad|><|image_pad|>
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from packprep.vision.files import MOST_PIXELS

Settings = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Family:
    # The names of transformers' classes. The first image processor is the usual one.
    processor: str
    image_processors: tuple[str, ...]
    # What is read from the tokenizer's and the processor's configs, with transformers' defaults
    text_settings: Settings
    # The one of them that the template writes for an image, and those that it puts around it
    mark: str = "image_token"
    wrappers: tuple[str, ...] = ()
    # The one whose places the model fills with the image
    slot: str = "image_token"
    # (image processor, text settings, width, height) -> what replaces the mark
    text: Callable[[Any, Settings, int, int], str]
    # What --processor-option may set, each with an example. The rest belongs to the weights.
    options: Settings = field(default_factory=dict)
    # What the processor passes to its image processor, whatever that one's config says
    overrides: Settings = field(default_factory=dict)
    # The arrays that the model takes, and whether they come with an axis for the sample
    outputs: tuple[str, ...] = ("pixel_values",)
    per_sample: bool = False
    # Whether the model lets an image's tokens see each other both ways
    two_way: bool = False


def _patches(images: Any, own: Settings, width: int, height: int) -> str:
    count = images.get_number_of_image_patches(height, width, {}) // images.merge_size**2
    return str(own["image_token"] * count)


def _rows_of_tiles(images: Any, own: Settings, width: int, height: int) -> str:
    _, rows, columns = images.get_number_of_image_patches(height, width, {})
    edge, tile = own["fake_image_token"], own["image_token"] * own["image_seq_len"]
    lines = [
        "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
        for row in range(rows)
    ]
    return "\n".join([*lines, *[""] * bool(rows), f"{edge}{own['global_image_token']}{tile}{edge}"])


def _one_square(images: Any, own: Settings, width: int, height: int) -> str:
    # A thin image is enlarged before it is cropped.
    if (images.size.shortest_edge or 0) ** 2 * max(width / height, height / width) > MOST_PIXELS:
        raise ValueError(f"it would be enlarged to more than {MOST_PIXELS:,} pixels")
    size = images.crop_size if images.do_center_crop else images.size
    count = (size.height // own["patch_size"]) * (size.width // own["patch_size"])
    count += own["num_additional_image_tokens"]
    return str(own["image_token"] * (count - (own["vision_feature_select_strategy"] == "default")))


def _tiles(images: Any, own: Settings, width: int, height: int) -> str:
    count = own["image_seq_length"] * images.get_number_of_image_patches(height, width, {})
    return f"{own['start_image_token']}{own['context_image_token'] * count}{own['end_image_token']}"


def _whole_and_crops(images: Any, own: Settings, width: int, height: int) -> str:
    inner = own["image_token"] * own["image_seq_length"]
    one = f"\n\n{own['boi_token']}{inner}{own['eoi_token']}\n\n"
    limits = {name: getattr(images, name) for name in _PAN_AND_SCAN}
    shape = np.broadcast_to(0, (3, height, width))
    if not (crops := len(images.pan_and_scan(shape, **limits)) if images.do_pan_and_scan else 0):
        return one
    # The model was trained on these very words.
    lead = f"Here is the original image {one} and here are some crops to help you see better "
    return lead + " ".join([one] * crops)


_PAN_AND_SCAN = {
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
_QWEN = Family(
    processor="Qwen2VLProcessor",
    image_processors=("Qwen2VLImageProcessor",),
    text_settings={
        "image_token": "<|image_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    },
    wrappers=("vision_start_token", "vision_end_token"),
    text=_patches,
    options={"max_pixels": 1003520, "min_pixels": 3136},
    outputs=("pixel_values", "image_grid_thw"),
)
_QWEN3 = replace(_QWEN, processor="Qwen3VLProcessor")
_IDEFICS = Family(
    processor="Idefics3Processor",
    image_processors=("Idefics3ImageProcessor",),
    text_settings={
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
        "image_seq_len": 169,
    },
    text=_rows_of_tiles,
    options={"size": {"longest_edge": 1024}, "do_image_splitting": False},
    outputs=("pixel_values", "pixel_attention_mask"),
    per_sample=True,
)

# By the `model_type` of the model's config.json
FAMILIES = {
    "qwen2_vl": _QWEN,
    "qwen2_5_vl": replace(_QWEN, processor="Qwen2_5_VLProcessor"),
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3,
    "qwen3_5": _QWEN3,
    "qwen3_5_moe": _QWEN3,
    "idefics3": _IDEFICS,
    "smolvlm": replace(
        _IDEFICS, processor="SmolVLMProcessor", image_processors=("SmolVLMImageProcessor",)
    ),
    "llava": Family(
        processor="LlavaProcessor",
        image_processors=("CLIPImageProcessor", "LlavaImageProcessor", "SiglipImageProcessor"),
        text_settings={
            "image_token": "<image>",
            "patch_size": None,
            "num_additional_image_tokens": 0,
            "vision_feature_select_strategy": "full",
        },
        text=_one_square,
    ),
    "internvl": Family(
        processor="InternVLProcessor",
        image_processors=("GotOcr2ImageProcessor",),
        text_settings={
            "context_image_token": "<IMG_CONTEXT>",
            "start_image_token": "<img>",
            "end_image_token": "</img>",
            "image_seq_length": 256,
        },
        mark="context_image_token",
        slot="context_image_token",
        text=_tiles,
        options={"max_patches": 6, "min_patches": 1, "crop_to_patches": False},
        overrides={"crop_to_patches": True},
    ),
    "gemma3": Family(
        processor="Gemma3Processor",
        image_processors=("Gemma3ImageProcessor",),
        text_settings={
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_seq_length": 256,
        },
        mark="boi_token",
        text=_whole_and_crops,
        options={"do_pan_and_scan": True, **_PAN_AND_SCAN},
        overrides={"do_pan_and_scan": False, **_PAN_AND_SCAN},
        two_way=True,
    ),
}
