"""The families of models that take images. A new one is an entry in FAMILIES.

A chat template writes one mark for each image. The processor replaces it with a text whose length
follows from the image's width and height:

    <|image_pad|>  ->  <|image_pad|><|image_pad|><|image_pad|><|image_pad|>

The arithmetic is transformers'. A family says only how its result is written as text.

To test a new family against its real processor and model, give it a tiny one of each in
tests/images/tiny.py and tests/images/models.py. model.py says what `prepare` needs of the model.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from packprep.images.files import MOST_PIXELS

# Some settings of a model, as its JSON files hold them.
Config = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Family:
    """What packprep must know of one kind of processor."""

    # These name transformers' classes. The first image processor is the usual one.
    processor: str
    image_processors: tuple[str, ...]
    # The settings to read from the model's configs, each with transformers' default.
    text_settings: Config
    # Which setting holds the token that a template writes for an image.
    mark: str = "image_token"
    # Which settings hold the tokens that a template writes before and after that mark.
    wrappers: tuple[str, ...] = ()
    # Which setting holds the token whose places the model fills with the image.
    slot: str = "image_token"
    # Takes the image processor, the text settings, a width and a height, and replaces the mark.
    text: Callable[[Any, Config, int, int], str]
    # What --processor-option may set, each with an example. All else is tied to the weights.
    options: Config = field(default_factory=dict)
    # What the processor passes to its image processor, whatever that one's config says.
    overrides: Config = field(default_factory=dict)
    # The arrays that the model takes, and whether they come with an axis for the sample.
    outputs: tuple[str, ...] = ("pixel_values",)
    per_sample: bool = False
    # Whether the model lets an image's tokens attend to each other in both directions.
    two_way: bool = False


def _qwen_text(image_processor: Any, settings: Config, width: int, height: int) -> str:
    """Writes one token for each square of merged patches."""
    patches = image_processor.get_number_of_image_patches(height, width, {})
    return str(settings["image_token"] * (patches // image_processor.merge_size**2))


def _idefics_text(image_processor: Any, settings: Config, width: int, height: int) -> str:
    """Writes a line for each row of tiles, and then the whole image as one more tile."""
    _, rows, columns = image_processor.get_number_of_image_patches(height, width, {})
    edge = settings["fake_image_token"]
    tile = settings["image_token"] * settings["image_seq_len"]
    text = ""
    for row in range(1, rows + 1):
        text += "".join(f"{edge}<row_{row}_col_{col}>{tile}" for col in range(1, columns + 1))
        text += "\n"
    if rows:
        text += "\n"
    return f"{text}{edge}{settings['global_image_token']}{tile}{edge}"


def _llava_text(image_processor: Any, settings: Config, width: int, height: int) -> str:
    """Writes the same tokens for every image, since each is scaled and cropped to one square."""
    short_side = image_processor.size.shortest_edge or 0
    if short_side**2 * max(width / height, height / width) > MOST_PIXELS:
        raise ValueError(f"it would be enlarged to more than {MOST_PIXELS:,} pixels")
    size = image_processor.crop_size if image_processor.do_center_crop else image_processor.size
    count = (size.height // settings["patch_size"]) * (size.width // settings["patch_size"])
    count += settings["num_additional_image_tokens"]
    if settings["vision_feature_select_strategy"] == "default":
        count -= 1  # This strategy drops the vision tower's class token.
    return str(settings["image_token"] * count)


def _internvl_text(image_processor: Any, settings: Config, width: int, height: int) -> str:
    """Writes the tokens of all tiles in one run."""
    tiles = image_processor.get_number_of_image_patches(height, width, {})
    run = settings["context_image_token"] * (settings["image_seq_length"] * tiles)
    return f"{settings['start_image_token']}{run}{settings['end_image_token']}"


def _gemma_text(image_processor: Any, settings: Config, width: int, height: int) -> str:
    """Writes the whole image, and then any crops that "pan and scan" makes of it."""
    run = settings["image_token"] * settings["image_seq_length"]
    image = f"\n\n{settings['boi_token']}{run}{settings['eoi_token']}\n\n"
    crops = 0
    if image_processor.do_pan_and_scan:
        limits = {name: getattr(image_processor, name) for name in _PAN_AND_SCAN}
        crops = len(image_processor.pan_and_scan(np.broadcast_to(0, (3, height, width)), **limits))
    if not crops:
        return image
    # The model was trained on these very words.
    lead = f"Here is the original image {image} and here are some crops to help you see better "
    return lead + " ".join([image] * crops)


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
    text=_qwen_text,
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
    text=_idefics_text,
    options={"size": {"longest_edge": 1024}, "do_image_splitting": False},
    outputs=("pixel_values", "pixel_attention_mask"),
    per_sample=True,
)

# The keys are the `model_type` of a model's config.json.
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
        text=_llava_text,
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
        text=_internvl_text,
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
        text=_gemma_text,
        options={"do_pan_and_scan": True, **_PAN_AND_SCAN},
        overrides={"do_pan_and_scan": False, **_PAN_AND_SCAN},
        two_way=True,
    ),
}
