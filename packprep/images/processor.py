"""A model's processor, which gives an image its tokens during a build and its pixels in training.

    a model's configs -> describe_processor -> a description, which the manifest keeps
    building:   width and height -> Processor.text -> the text of the image's tokens
    training:   image files -> make_pixels -> pixel_values

A description holds only data, so it needs no network and runs no stored code. The same configs give
the same description under any version of transformers:

    {"family": "qwen2_5_vl", "options": {"max_pixels": 1003520},
     "image_processor_type": "Qwen2VLImageProcessor", "image_processor": {"patch_size": 14, ...},
     "text": {"image_token": "<|image_pad|>", ...}}

transformers and Pillow are imported only once a `Processor` is made.
"""

import copy
import json
import math
import os
import threading
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from packprep.errors import PackprepError, UsageError
from packprep.images.families import FAMILIES, Config, Family
from packprep.images.files import BadImage, decode_image

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_NOT_SETTINGS = ("processor_class", "image_processor_type", "feature_extractor_type", "auto_map")
# transformers' lazy imports fail if two threads of a Dask worker start them at once.
_LOADING = threading.Lock()


class UnknownProcessor(PackprepError):
    """The model has no image processor, or one whose tokens cannot be counted."""


class Processor:
    """The processor that a description stands for. `load_processor` makes one, and caches it."""

    def __init__(self, description: Config) -> None:
        family = FAMILIES.get(description["family"])
        class_name = description["image_processor_type"]
        if family is None or class_name not in family.image_processors:
            raise PackprepError(
                f"The images are for {description['family']} with a {class_name}, which this "
                "version of packprep does not know. Upgrade packprep."
            )
        self.family = family
        self.images = _make_image_processor(class_name, description["image_processor"])
        self._settings = description["text"]
        # These are the tokens that the family names, as this model spells them.
        self.mark: str = self._settings[family.mark]
        self.before, self.after = [self._settings[name] for name in family.wrappers] or ["", ""]
        self.slot: str = self._settings[family.slot]

    def text(self, width: int, height: int) -> str:
        """Returns what takes the mark's place for an upright image of this size."""
        try:
            return self.family.text(self.images, self._settings, width, height)
        except ValueError as error:
            raise BadImage(
                f"is {width:,} by {height:,}, which the processor refuses ({error}); crop or pad it"
            ) from None

    def pixels(self, image: Any) -> dict[str, np.ndarray]:
        """Returns the model's inputs for one decoded image, without any axis for the sample."""
        outputs = self.images([image], return_tensors="np")
        arrays = {name: outputs[name] for name in self.family.outputs if name in outputs}
        if self.family.per_sample:
            return {name: array[0] for name, array in arrays.items()}
        return arrays


def load_processor(description: Config) -> Processor:
    """Returns the processor for a manifest's description."""
    with _LOADING:
        return _load_from_json(json.dumps(description, sort_keys=True))


@lru_cache(maxsize=8)
def _load_from_json(description: str) -> Processor:
    return Processor(json.loads(description))


def _make_image_processor(class_name: str, config: Config) -> Any:
    """Makes Pillow's variant, so that the pixels do not depend on what else is installed."""
    if find_spec("torch") is None:
        # A build needs no torch, but transformers would warn that it is missing.
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        import PIL  # noqa: F401
        import transformers

        image_processor_class = getattr(transformers, f"{class_name}Pil")
    except (ImportError, AttributeError) as error:
        raise PackprepError(
            f"Images need Pillow and a recent transformers ({error}). "
            "Run: pip install 'packprep[vision]'"
        ) from error
    known = image_processor_class.valid_kwargs.__annotations__
    settings = {key: value for key, value in config.items() if key in known}
    try:
        return image_processor_class(**copy.deepcopy(settings))
    except (ValueError, TypeError) as error:
        raise PackprepError(
            f"transformers refuses the settings of the {class_name} ({error}). Correct its config."
        ) from error


def make_pixels(description: Config, files: list[bytes]) -> dict[str, np.ndarray]:
    """Returns the processor's outputs for these images, in order. No files give no arrays.

    The results for two lists join along axis 0. So those of Idefics3 and SmolVLM lack the axis for
    the sample that their models want: they are [tiles, ...], not [1, tiles, ...].
    """
    processor = load_processor(description)
    # Only one image is ever held at its full size.
    outputs = [processor.pixels(decode_image(file)) for file in files]
    if not outputs:
        return {}
    return {name: np.concatenate([arrays[name] for arrays in outputs]) for name in outputs[0]}


def blank_pixels(description: Config) -> dict[str, np.ndarray]:
    """Returns the least that the model's vision tower can run on."""
    pixels = _smallest_pixels(load_processor(description))
    return {name: array.copy() for name, array in pixels.items()}


@cache
def _smallest_pixels(processor: Processor) -> dict[str, np.ndarray]:
    from PIL import Image

    pixels = processor.pixels(Image.new("RGB", (8, 8), "white"))
    if "image_grid_thw" in pixels:
        return pixels  # Qwen's patches belong to a grid, but the others' tiles stand alone.
    return {name: array[:1].copy() for name, array in pixels.items()}


def describe_processor(model: str, configs: dict[str, Config], options: Config) -> Config:
    """Describes a model's processor from its JSON files, by name, and from --processor-option."""
    processor, preprocessor = (configs.get(file, {}) for file in PROCESSOR_FILES)
    image_config = processor.get("image_processor") or preprocessor
    if not image_config:
        raise UnknownProcessor(
            f"{model} has no image processor (no {PROCESSOR_FILES[1]}), so only text can be "
            "packed. Give the name or the folder of a vision-language model as --tokenizer."
        )
    model_type = configs.get("config.json", {}).get("model_type")
    processor_class = (image_config | preprocessor | processor).get("processor_class")
    family_name = _find_family(model, model_type, processor_class)
    family = FAMILIES[family_name]
    text_settings = _text_settings(
        model, family, processor, configs.get("tokenizer_config.json", {})
    )

    for option, value in options.items():
        _check_option(family_name, option, value)
    settings = {key: value for key, value in image_config.items() if key not in _NOT_SETTINGS}
    settings |= family.overrides | options
    fault = _why_uncountable(settings)
    if fault:
        raise UsageError(f"The image processor of {model}: {fault}. Change that setting.")
    return {
        "family": family_name,
        "options": options,
        "image_processor_type": _image_processor_type(model, image_config, family),
        "image_processor": dict(sorted(settings.items())),
        "text": text_settings,
    }


def _find_family(model: str, model_type: str | None, processor_class: str | None) -> str:
    # The model's type is not enough: Pixtral is a `llava` model with another processor.
    fitting = [name for name in FAMILIES if processor_class in (None, FAMILIES[name].processor)]
    if model_type in fitting:
        return str(model_type)
    if processor_class and fitting and model_type in (None, *FAMILIES):
        return fitting[0]
    stated = ", ".join(filter(None, [model_type, processor_class])) or "its files name none"
    raise UnknownProcessor(
        f"{model} is not of a family whose images can be packed ({stated}). Those are "
        f"{', '.join(FAMILIES)}, in the form that transformers loads without remote code."
    )


def _text_settings(model: str, family: Family, processor: Config, tokenizer: Config) -> Config:
    stated = processor | tokenizer
    if isinstance(tokenizer.get("extra_special_tokens"), dict):
        stated |= tokenizer["extra_special_tokens"]
    settings = {}
    for key, default in family.text_settings.items():
        value = default if stated.get(key) is None else stated[key]
        # A token may be saved as an object, with its text as `content`.
        settings[key] = value["content"] if isinstance(value, dict) else value
        if settings[key] is None:
            raise PackprepError(
                f"{model}: {PROCESSOR_FILES[0]} does not give {key}, so an image's tokens cannot "
                "be counted. Add it there, or use a newer revision of the model."
            )
    return settings


def _image_processor_type(model: str, image_config: Config, family: Family) -> str:
    stated = str(image_config.get("image_processor_type")).removesuffix("Fast").removesuffix("Pil")
    if stated in family.image_processors:
        return stated
    if len(family.image_processors) == 1 or "image_processor_type" not in image_config:
        return family.image_processors[0]
    raise UnknownProcessor(
        f"{model} has a {stated}, whose tokens cannot be counted. "
        f"Use a model with one of {', '.join(family.image_processors)}."
    )


def _check_option(family_name: str, option: str, value: Any) -> None:
    examples = FAMILIES[family_name].options
    if option not in examples:
        raise UsageError(
            f"--processor-option {option} is not an option for {family_name}, which has "
            f"{', '.join(examples) or 'none'}."
        )
    if not _is_like(value, examples[option]):
        example = json.dumps(examples[option], separators=(",", ":"))
        raise UsageError(
            f"--processor-option {option} is {value!r}. Give a value such as '{option}={example}'."
        )


def _is_like(value: Any, example: Any) -> bool:
    """Tells whether the value has the example's form, with every number finite and above 0."""
    if isinstance(example, dict):
        same_keys = isinstance(value, dict) and value.keys() == example.keys()
        return same_keys and all(_is_like(value[key], example[key]) for key in example)
    if isinstance(example, bool):
        return isinstance(value, bool)
    return type(value) in (int, type(example)) and 0 < value < math.inf


def _why_uncountable(settings: Config) -> str | None:
    """Names a setting under which transformers counts other tokens than its processor makes."""
    size = settings["size"] if isinstance(settings.get("size"), dict) else {}
    if settings.get("do_resize") is False:
        return "do_resize must be true"
    if settings.get("do_center_crop") is False and size.keys() == {"shortest_edge"}:
        return "do_center_crop must be true"
    tile = (settings.get("max_image_size") or {}).get("longest_edge")
    if tile and settings.get("do_image_splitting", True) and size.get("longest_edge", 1) % tile:
        return f"the longest_edge of size must be a multiple of {tile}, the side of a tile"
    if (settings.get("min_patches") or 1) > (settings.get("max_patches") or math.inf):
        return "min_patches must not be above max_patches"
    min_pixels = settings.get("min_pixels") or size.get("shortest_edge") or 1
    max_pixels = settings.get("max_pixels") or size.get("longest_edge") or math.inf
    return "min_pixels must not be above max_pixels" if min_pixels > max_pixels else None
