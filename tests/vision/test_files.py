"""Checking and decoding image files, against what transformers makes of a path."""

import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from transformers.image_utils import load_image

from packprep.vision.files import BadImage, decode, measure
from tests.vision.tiny import picture

KINDS = [
    *(("JPEG", mode) for mode in ("RGB", "L", "CMYK")),
    *(("PNG", mode) for mode in ("RGB", "RGBA", "LA", "P", "1")),
    *(("WEBP", "RGBA"), ("TIFF", "RGB"), ("GIF", "P"), ("BMP", "RGB")),
]


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + zlib.crc32(kind + data).to_bytes(4)


def assert_as_transformers(file, tmp_path):
    (tmp_path / "image").write_bytes(file)
    expected = load_image(str(tmp_path / "image"))
    assert measure(file) == expected.size
    np.testing.assert_array_equal(decode(file), expected)


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize(("format", "mode"), KINDS)
def test_rotation_and_colours_are_as_for_a_path(format, mode, tmp_path):
    for orientation in range(10):
        assert_as_transformers(picture(40, 24, 0, format, mode, exif=exif(orientation)), tmp_path)


def test_a_png_may_say_after_its_pixels_that_it_is_turned(tmp_path):
    file = picture(40, 24)
    file = file[:-12] + chunk(b"eXIf", exif(6).tobytes()[6:]) + file[-12:]
    assert measure(file) == (24, 40)
    assert_as_transformers(file, tmp_path)


@pytest.mark.parametrize(
    ("format", "saving"),
    [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("WEBP", {}), ("GIF", {})],
)
def test_a_damaged_file_is_refused_or_else_can_be_decoded(format, saving):
    whole, rng = picture(40, 24, 0, format, **saving), random.Random(0)
    for end in range(0, len(whole) - 30, 13):
        with pytest.raises(BadImage):
            measure(whole[:end])
    for at in rng.sample(range(len(whole)), 300):
        damaged = whole[:at] + rng.randbytes(1) + whole[at + 1 :]
        try:
            size = measure(damaged)
        except BadImage:
            continue
        assert decode(damaged).size == size


@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_too_many_pixels_are_refused_by_the_header(side):
    file = picture(4, 4)
    header = chunk(b"IHDR", struct.pack(">II", side, side) + file[24:29])
    with pytest.raises(BadImage, match="more than 80,000,000 pixels"):
        measure(file[:8] + header + file[33:])
