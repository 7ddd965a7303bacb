"""Image files. One that `measure` takes at build time, `decode` takes during training."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any

from packprep.vision import damage

if TYPE_CHECKING:
    from PIL.Image import Image

# Just under the size at which Pillow suspects an attack. It takes 240 MB as RGB.
MOST_PIXELS = 80_000_000
# Pillow knows more, and hands some of them to other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_ORIENTATION = 0x0112
# By EXIF orientation. The last four swap width and height.
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
# A TIFF's page may be marked as a smaller copy of another, or as its mask.
_SUBFILE_TYPE, _PREVIEW_OR_MASK = 254, 0b101
# Each scan of a JPEG that is looked into costs two decodings.
_MOST_SCANS = 4
# The bytes that a JPEG decoder may take beyond those that it uses
_READ_AHEAD = 12
_ZERO_FILLED = "is damaged (zeros stand in place of a part of it); replace the file"


class BadImage(ValueError):
    """Its text goes on from "the image", and ends with what to do."""


def measure(file: bytes) -> tuple[int, int]:
    """The width and height of the upright image, checked as cheaply as its format allows."""
    with _opened(file) as image:
        width, height = image.size
        _require_one_picture(image)
        if image.format in ("JPEG", "MPO"):
            _check_jpeg(image, file)
        elif not (image.format == "PNG" and _check_png(file)):
            _check_by_decoding(image, file)
            width, height = image.size  # Loading a TIFF turns it.
        return (height, width) if _orientation(image) > 4 else (width, height)


def decode(file: bytes) -> "Image":
    """What a viewer shows. Of several pages or frames, which older datasets hold, the first."""
    with _opened(file) as image:
        if image.format == "PNG":
            _scale_transparent_colour(image, file)
        return as_shown(image)


def as_shown(image: "Image") -> "Image":
    """Upright, and in RGB."""
    from PIL.Image import Transpose

    from packprep.vision.colours import to_rgb

    image.load()
    turn, rgb = _TURNS.get(_orientation(image)), to_rgb(image)
    rgb.info = {}  # The orientation and the profile must not be applied a second time.
    return rgb.transpose(Transpose[turn]) if turn else rgb


@contextmanager
def _opened(file: bytes) -> Iterator["Image"]:
    from PIL import Image

    too_large = BadImage(f"has more than {MOST_PIXELS:,} pixels; scale it down")
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(io.BytesIO(file), formats=FORMATS) as image,
        ):
            if image.width * image.height > MOST_PIXELS:
                raise too_large
            yield image
    except (BadImage, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise BadImage(
            f"is damaged, or in none of the formats {', '.join(FORMATS)}; replace the file"
        ) from None
    except Exception as error:  # Pillow's readers raise errors of many types.
        raise BadImage(f"is cut off or damaged ({error}); replace the file") from None


def _orientation(image: "Image") -> int:
    from PIL.Image import Image

    # A PNG's own method would decode it.
    found = Image.getexif(image).get(_ORIENTATION)
    return int(found) if found in _TURNS else 1


def _require_one_picture(image: Any) -> None:
    # A phone's MPO file is a photo, followed by previews or maps of its depth and brightness.
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return
    if image.format != "TIFF":
        raise BadImage("is an animation; save the frame that is meant as an image of its own")
    for page in range(1, image.n_frames):
        image.seek(page)
        if not image.tag_v2.get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK:
            raise BadImage("has several pages; save each as an image of its own")
    image.seek(0)


def _check_jpeg(image: "Image", file: bytes) -> None:
    _skim(image)
    for scan in islice(damage.jpeg_scans_with_zeros(file), _MOST_SCANS):
        # Some cameras pad the data with zeros, once the picture is complete.
        if _is_complete(file[: scan.first_zero + _READ_AHEAD]):
            return
        # True data is used to its last byte. Zeros in its place end the picture early.
        if not scan.may_be_flat or _is_complete(file[: scan.stop - _READ_AHEAD]):
            raise BadImage(_ZERO_FILLED)


def _is_complete(file: bytes) -> bool:
    try:
        with _opened(file) as image:
            _skim(image)
    except BadImage:
        return False
    return True


def _skim(image: "Image") -> None:
    """All of the data is read, but of a JPEG only an eighth of each side is made."""
    image.draft("L", (1, 1))
    image.load()


def _check_png(file: bytes) -> bool:
    """Whether the checksums vouch for it, and nothing after the pixels could turn them."""
    after_pixels, sure = False, True
    for kind, data, intact in damage.png_chunks(file):
        if kind == b"IEND":
            return sure and after_pixels
        if kind == b"IDAT" and not intact:
            raise BadImage("is cut off or damaged (a checksum differs); replace the file")
        is_date = kind == b"tIME" or (kind == b"tEXt" and data[:5] == b"date:")
        if not intact or (after_pixels and kind != b"IDAT" and not is_date):
            sure = False
        after_pixels |= kind == b"IDAT"
    return False


def _check_by_decoding(image: "Image", file: bytes) -> None:
    from packprep.vision.colours import DEEP_MODES, white_level

    if image.format == "WEBP":
        # True lossless data may be zeros too, but then the picture needs all of them.
        cut = damage.lossless_webp_cut_short(file)
        if damage.webp_has_zeros(file, image.width * image.height) or (cut and _is_complete(cut)):
            raise BadImage(_ZERO_FILLED)
    if image.format == "AVIF" and damage.avif_has_zeros(file):
        raise BadImage(_ZERO_FILLED)
    image.load()
    if image.mode in DEEP_MODES and white_level(image) is None:
        raise BadImage(
            "holds signed, 32-bit or unbounded values, which viewers show in different ways; "
            "save it with 8 or 16 bits, or with floats from 0 to 1"
        )


def _scale_transparent_colour(png: "Image", file: bytes) -> None:
    """Pillow scales a PNG's pixels to 8 bits, but not the colour that is to be transparent."""
    colour, bits = png.info.get("transparency"), file[24]
    if png.mode == "L" and isinstance(colour, int) and colour < 2**bits:
        png.info["transparency"] = colour * 255 // (2**bits - 1)
    elif png.mode == "RGB" and isinstance(colour, tuple) and bits == 16:
        png.info["transparency"] = tuple(value >> 8 for value in colour)
