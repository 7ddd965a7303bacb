"""Image files. One that `measure` takes at build time, `decode` takes during training."""

import io
import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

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


class BadImage(ValueError):
    """Its text goes on from "the image", and ends with what to do."""


def measure(file: bytes) -> tuple[int, int]:
    """The width and height of the upright image, found as cheaply as its format allows."""
    with _opened(file) as image:
        width, height = image.size
        if image.format in ("JPEG", "MPO"):
            # All of the data is read, but only an eighth of each side is made.
            image.draft("L", (1, 1))
            image.load()
        elif not (image.format == "PNG" and _is_whole_png(file)):
            return _upright(image).size
        return (height, width) if _orientation(image) > 4 else (width, height)


def decode(file: bytes) -> "Image":
    """As transformers reads a path: turned upright, and RGB with any alpha left out."""
    with _opened(file) as image:
        return _upright(image)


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


def _upright(image: "Image") -> "Image":
    from PIL.Image import Transpose

    image.load()
    turn, rgb = _TURNS.get(_orientation(image)), image.convert("RGB")
    return rgb.transpose(Transpose[turn]) if turn else rgb


def _orientation(image: "Image") -> int:
    from PIL.Image import Image

    # A PNG's own method would decode it.
    found = Image.getexif(image).get(_ORIENTATION)
    return int(found) if found in _TURNS else 1


def _is_whole_png(file: bytes) -> bool:
    """Whether every chunk is as it was written, and nothing after the pixels could turn them."""
    view, at, after_pixels = memoryview(file), 8, False
    while at + 12 <= len(file):
        size, kind = struct.unpack_from(">I4s", file, at)
        end = at + 8 + size
        if zlib.crc32(view[at + 4 : end]).to_bytes(4) != file[end : end + 4]:
            return False
        if kind == b"IEND":
            return after_pixels
        is_date = kind == b"tIME" or file.startswith(b"tEXtdate:", at + 4)
        if after_pixels and kind != b"IDAT" and not is_date:
            return False
        after_pixels |= kind == b"IDAT"
        at = end + 4
    return False
