"""Image files to the arrays that a model takes."""

import io

import numpy as np

from packprep.vision.families import Settings
from packprep.vision.files import decode
from packprep.vision.processor import load_processor


def make_pixels(processor: Settings, files: list[bytes]) -> dict[str, np.ndarray]:
    """The processor's own outputs for these images, in order. No files give no arrays.

    The results for two lists join along axis 0. So those of Idefics3 and SmolVLM lack the axis for
    the sample that their models want: they are [tiles, ...], not [1, tiles, ...].
    """
    own = load_processor(processor)
    # One at a time, so that only one is ever held at its full size.
    made = [own.images([decode(file)], return_tensors="np") for file in files]
    sample = 0 if own.family.per_sample else ...
    names = [name for name in own.family.outputs if made and name in made[0]]
    return {name: np.concatenate([one[name][sample] for one in made]) for name in names}


def blank_image(processor: Settings) -> bytes:
    """The file that costs this processor and its model the least."""
    size = load_processor(processor).family.cheapest
    from PIL import Image

    file = io.BytesIO()
    Image.new("RGB", size, "white").save(file, "PNG")
    return file.getvalue()
