"""A sample's images as the model's own processor would give them."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packprep.adapters.prepared.model import find_models
from packprep.adapters.transformers_inputs import model_pixels
from packprep.loader.source import RowSource
from packprep.vision.families import FAMILIES
from packprep.vision.files import decode
from packprep.vision.pixels import make_pixels


def image_inputs(model: Any, source: RowSource, ids: Tensor, image_ids: Tensor) -> dict[str, Any]:
    """What a processor adds to one sample's ids. The model works out positions and masks itself."""
    if not (files := _files(source, image_ids)) or not (processor := source.layout.processor):
        return {}
    made = make_pixels(processor, files)
    pixels = {name: torch.from_numpy(own).to(ids.device) for name, own in made.items()}
    top = find_models(model)[0]
    kinds = {"mm_token_type_ids", "token_type_ids"} & {*inspect.signature(top.forward).parameters}
    is_image = (ids == top.config.image_token_id).long()[None]
    return model_pixels(processor, pixels) | dict.fromkeys(kinds, is_image)


def compare_processors(
    model: Any, source: RowSource, image_ids: Tensor | None
) -> tuple[list[str], list[str]]:
    """Problems and notes."""
    if image_ids is None or not (processor := source.layout.processor):
        return [], []
    options = FAMILIES[processor["family"]].overrides | processor["options"]
    if (own := _stored_processor(model, options)) is None:
        return [], ["no image processor was found with the model, so pixels were not compared."]
    for file in _files(source, image_ids):
        theirs = own([decode(file)], return_tensors="np")
        for name, ours in make_pixels(processor, [file]).items():
            if not np.array_equal(np.ravel(theirs.get(name, ())), ours.ravel()):
                return [
                    f"the model's image processor makes other {name} than the dataset's. "
                    "Build again with the model's own name or folder as --tokenizer."
                ], []
    return [], []


def _files(source: RowSource, image_ids: Tensor) -> list[bytes]:
    return [source.read_image(image) for image in image_ids[image_ids > 0].tolist()]


def _stored_processor(model: Any, options: dict[str, Any]) -> Any:
    from transformers import AutoImageProcessor

    if not (name := model.config.name_or_path):
        return None
    try:
        return AutoImageProcessor.from_pretrained(
            name, backend="pil", trust_remote_code=False, **options
        )
    except (OSError, ValueError, TypeError, ImportError):
        return None
