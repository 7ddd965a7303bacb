"""Image files to the arrays that a model takes."""

from functools import cache
from typing import Any

import numpy as np

from packprep.vision.families import Settings
from packprep.vision.files import decode
from packprep.vision.processor import Processor, load_processor


def make_pixels(processor: Settings, files: list[bytes]) -> dict[str, np.ndarray]:
    """The processor's own outputs for these images, in order. No files give no arrays.

    The results for two lists join along axis 0. So those of Idefics3 and SmolVLM lack the axis for
    the sample that their models want: they are [tiles, ...], not [1, tiles, ...].
    """
    own = load_processor(processor)
    # One at a time, so that only one is ever held at its full size.
    made = [_process(own, decode(file)) for file in files]
    return {name: np.concatenate([one[name] for one in made]) for name in (made[0] if made else ())}


def blank_pixels(processor: Settings) -> dict[str, np.ndarray]:
    """The least that the model's vision tower can run on."""
    return {name: own.copy() for name, own in _blank(load_processor(processor)).items()}


@cache
def _blank(processor: Processor) -> dict[str, np.ndarray]:
    from PIL import Image

    made = _process(processor, Image.new("RGB", (8, 8), "white"))
    # Qwen's patches belong to a grid. The others' tiles stand alone.
    return (
        made if "image_grid_thw" in made else {name: own[:1].copy() for name, own in made.items()}
    )


def _process(processor: Processor, image: Any) -> dict[str, np.ndarray]:
    made, family = processor.images([image], return_tensors="np"), processor.family
    sample = 0 if family.per_sample else ...
    return {name: made[name][sample] for name in family.outputs if name in made}
