"""What `check` compares packed images with: one sample's, as the model's processor gives them."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packprep.images.batch import make_batch_pixels, pixel_arguments
from packprep.images.families import FAMILIES
from packprep.images.files import decode_image
from packprep.images.processor import make_pixels


def sample_image_arguments(
    model: Any, processor: dict[str, Any], files: list[bytes], ids: Tensor
) -> dict[str, Tensor]:
    """What a processor adds to one sample's ids. The model works out positions and masks itself."""
    if not files:
        return {}
    pixels = pixel_arguments(processor, make_batch_pixels(processor, files))
    arguments = {name: values.to(ids.device) for name, values in pixels.items()}
    for name in ("mm_token_type_ids", "token_type_ids"):
        if name in inspect.signature(model.forward).parameters:
            arguments[name] = (ids == model.config.image_token_id).long()[None]
    return arguments


def restore_image_tokens(changed_ids: Tensor, ids: Tensor, image_ids: Tensor) -> Tensor:
    """Undoes each change that removed or made an image's token, since the model counts those."""
    in_image = image_ids != 0
    return ids.where(in_image | torch.isin(changed_ids, ids[in_image]), changed_ids)


def load_image_processor(model_name: str, processor: dict[str, Any]) -> Any:
    """The image processor that lies with a model's files, with the dataset's options, or None."""
    from transformers import AutoImageProcessor

    if not model_name:
        return None
    options = FAMILIES[processor["family"]].overrides | processor["options"]
    try:
        return AutoImageProcessor.from_pretrained(
            model_name, backend="pil", trust_remote_code=False, **options
        )
    except (OSError, ValueError, TypeError, ImportError):
        return None


def find_other_pixels(
    image_processor: Any, processor: dict[str, Any], files: list[bytes]
) -> str | None:
    """The name of an array that `image_processor` makes otherwise than the dataset's, or None."""
    for file in files:
        expected = image_processor([decode_image(file)], return_tensors="np")
        for name, array in make_pixels(processor, [file]).items():
            if not np.array_equal(np.ravel(expected.get(name, ())), array.ravel()):
                return name
    return None
