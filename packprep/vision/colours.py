"""A decoded image in any mode to what a viewer shows of it: 8-bit sRGB, on a white page.

Pillow's `convert("RGB")` alone drops transparency, clips 16-bit values and ignores colour profiles.
"""

import io
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageCms

# The modes with more than 8 bits a value. All of them are grey.
DEEP_MODES = ("I;16", "I;16B", "I;16L", "I;16N", "I", "F")
_BITS_PER_SAMPLE, _PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0


def to_rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode in DEEP_MODES:
        image = _to_eight_bits(image)

    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("1", "L", "LA", "La") else "RGBA")
        alpha = image.getchannel("A")

    rgb = _apply_profile(image, profile) if isinstance(profile, bytes) else image.convert("RGB")
    if alpha is None:
        return rgb
    return Image.composite(rgb, Image.new("RGB", rgb.size, "white"), alpha)


def white_level(image: Image.Image) -> int | None:
    """The value that a deep image shows as white. None if the file does not settle it."""
    if image.mode == "F":
        values = np.asarray(image)
        return 1 if values.min() >= 0 and values.max() <= 1 else None
    if image.mode == "I":
        # Pillow scales PPM to 16 bits. In a TIFF these are signed or 32-bit measurements.
        return 2**16 - 1 if image.format == "PPM" else None
    bits = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, (16,))[0]
    return int(2**bits - 1)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    black, white = 0.0, white_level(image)
    if white is None:
        # A build refuses these, but an older dataset may hold one. It is stretched to fit.
        black, white = min(values.min(), 0), max(values.max(), 255)
    levels = np.rint((values - black) * (255 / (white - black))).astype(np.uint8)
    if getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        levels = 255 - levels
    grey = Image.fromarray(levels)
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _apply_profile(image: Image.Image, profile: bytes) -> Image.Image:
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    transform = _transform_to_srgb(profile, mode)
    if transform is None:
        return image.convert("RGB")
    converted: Image.Image = transform.apply(image.convert(mode))
    return converted


@lru_cache(maxsize=32)
def _transform_to_srgb(profile: bytes, mode: str) -> Any:
    """None if the profile is sRGB already, or is broken. Viewers ignore a broken one too."""
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:
        return None
    # There are many sRGB profiles, so one is told by its effect on some colours.
    swatches = Image.frombytes(mode, (256, 1), np.random.default_rng(0).bytes(256 * len(mode)))
    change = np.asarray(transform.apply(swatches), int) - np.asarray(swatches.convert("RGB"))
    return transform if np.abs(change).max() > 2 else None
