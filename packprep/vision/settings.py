"""A model's config files to the description of its processor that a manifest keeps.

    {"family": "qwen2_5_vl", "options": {"max_pixels": 1003520},
     "image_processor_type": "Qwen2VLImageProcessor", "image_processor": {"patch_size": 14, ...},
     "text": {"image_token": "<|image_pad|>", ...}}

It holds only data, and the same files give the same one under any version of transformers.
"""

import json
import math
from typing import Any

from packprep.errors import PackprepError, UsageError
from packprep.vision.families import FAMILIES, Family, Settings

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_NOT_SETTINGS = ("processor_class", "image_processor_type", "feature_extractor_type", "auto_map")
_KNOWN = "Qwen2-VL, Qwen2.5-VL, Qwen3-VL, Qwen3.5, SmolVLM, Idefics3, LLaVA, InternVL and Gemma 3"


class UnknownProcessor(PackprepError):
    """The model has no image processor, or one whose tokens cannot be counted."""


def describe(name: str, configs: dict[str, Settings], options: Settings) -> Settings:
    """`configs` holds the model's JSON files, by name."""
    processor, preprocessor = (configs.get(file, {}) for file in PROCESSOR_FILES)
    if not (images := processor.get("image_processor") or preprocessor):
        raise UnknownProcessor(
            f"{name} has no image processor (no {PROCESSOR_FILES[1]}), so only text can be "
            "packed. Give the name or the folder of a vision-language model as --tokenizer."
        )
    tokenizer = configs.get("tokenizer_config.json", {})
    stated = (images | preprocessor | processor).get("processor_class")
    family_name = _family_name(name, configs.get("config.json", {}).get("model_type"), stated)
    family = FAMILIES[family_name]

    extra = tokenizer.get("extra_special_tokens")
    found = processor | tokenizer | (extra if isinstance(extra, dict) else {})
    text = {key: _stated(found.get(key), usual) for key, usual in family.text_settings.items()}
    if missing := [key for key, value in text.items() if value is None]:
        raise PackprepError(
            f"{name}: {PROCESSOR_FILES[0]} does not give {missing[0]}, so an image's tokens cannot "
            "be counted. Add it there, or use a newer revision of the model."
        )
    for option, value in options.items():
        _check_option(family_name, option, value)
    own = {key: value for key, value in images.items() if key not in _NOT_SETTINGS}
    own |= family.overrides | options
    _check_countable(name, own)
    return {
        "family": family_name,
        "options": options,
        "image_processor_type": _image_processor_type(name, images, family),
        "image_processor": dict(sorted(own.items())),
        "text": text,
    }


def _stated(value: Any, usual: Any) -> Any:
    return usual if value is None else value["content"] if isinstance(value, dict) else value


def _family_name(name: str, model_type: str | None, processor: str | None) -> str:
    """The processor must be known too: Pixtral is a `llava` model with another processor."""
    fitting = [own for own, family in FAMILIES.items() if processor in (None, family.processor)]
    if model_type in fitting:
        return str(model_type)
    if processor and fitting and model_type in (None, *FAMILIES):
        return fitting[0]
    what = ", ".join(filter(None, [model_type, processor])) or "its files name none"
    raise UnknownProcessor(
        f"{name} is not of a family whose images can be packed ({what}). Those are {_KNOWN}, "
        "in the form that transformers loads without remote code."
    )


def _image_processor_type(name: str, images: Settings, family: Family) -> str:
    stated = str(images.get("image_processor_type")).removesuffix("Fast").removesuffix("Pil")
    if stated in family.image_processors:
        return stated
    if len(family.image_processors) == 1 or "image_processor_type" not in images:
        return family.image_processors[0]
    raise UnknownProcessor(
        f"{name} has a {stated}, whose tokens cannot be counted. "
        f"Use a model with one of {', '.join(family.image_processors)}."
    )


def _check_option(family: str, option: str, value: Any) -> None:
    examples = FAMILIES[family].options
    if option not in examples:
        raise UsageError(
            f"--processor-option {option} is not an option for {family}, which has "
            f"{', '.join(examples) or 'none'}."
        )
    if not _is_like(value, examples[option]):
        example = json.dumps(examples[option], separators=(",", ":"))
        raise UsageError(
            f"--processor-option {option} is {value!r}. Give a value such as '{option}={example}'."
        )


def _is_like(value: Any, example: Any) -> bool:
    if isinstance(example, dict):
        same_keys = isinstance(value, dict) and value.keys() == example.keys()
        return same_keys and all(_is_like(value[key], example[key]) for key in example)
    if isinstance(example, bool):
        return isinstance(value, bool)
    return type(value) in (int, type(example)) and 0 < value < math.inf


def _check_countable(name: str, own: Settings) -> None:
    """Under these settings transformers' count of tokens is not what its processor then makes."""
    size = own["size"] if isinstance(own.get("size"), dict) else {}
    tile = (own.get("max_image_size") or {}).get("longest_edge")
    if own.get("do_resize") is False:
        fault = "do_resize must be true"
    elif own.get("do_center_crop") is False and size.keys() == {"shortest_edge"}:
        fault = "do_center_crop must be true"
    elif tile and own.get("do_image_splitting", True) and size.get("longest_edge", 1) % tile:
        fault = f"the longest_edge of size must be a multiple of {tile}, the side of a tile"
    elif (own.get("min_patches") or 1) > (own.get("max_patches") or math.inf):
        fault = "min_patches must not be above max_patches"
    elif (own.get("min_pixels") or size.get("shortest_edge") or 1) > (
        own.get("max_pixels") or size.get("longest_edge") or math.inf
    ):
        fault = "min_pixels must not be above max_pixels"
    else:
        return
    raise UsageError(f"The image processor of {name}: {fault}. Change that setting.")
