"""Images in records: what names one, and where in a chat it stands.

A message's content stays one string. A stand-in marks each image's place in it:

    "<image>What is it?", images ["a.png"]   ->   "<IMAGE0>What is it?", Example.images ["a.png"]
"""

import base64
import re
from typing import Any
from urllib.parse import unquote

from packprep.errors import RecordError
from packprep.pipeline.shapes import forms
from packprep.pipeline.shapes.example import Image
from packprep.pipeline.shapes.fields import describe, is_empty
from packprep.pipeline.shapes.keys import Keys, Reading
from packprep.pipeline.shapes.structured import decoded_or_same

# Unicode keeps this character for a program's own use. As tags, these are no text of an answer.
OWN = "\ufdd0"
# Without a number, it stands for the next of the images that the record lists.
STAND_IN = re.compile(rf"<{OWN}image(\d*)>")
# Between two parts of text, which a processor's template may write apart
PART_BREAK = f"<{OWN}part>"

_URL = re.compile(r"[a-zA-Z][\w+.-]*://")
_DATA_URI = re.compile(r"data:[^,]*;base64,", re.I)
# How JPEG, PNG, GIF and WebP start in base64
_BASE64 = ("/9j/", "iVBORw0KGgo", "R0lGOD", "UklGR")
_FILE_NAME = re.compile(r"\.(jpe?g|png|gif|webp|bmp|tiff?|avif)\Z", re.I)


def stand_in(number: int | None) -> str:
    return f"<{OWN}image{'' if number is None else number}>"


def take_image(keys: Keys, reading: Reading) -> str:
    """The stand-in for a part that is an image, or that only says where one goes."""
    source = _take_source(keys, reading)
    reading.wants_images |= source is None
    return stand_in(None if source is None else _number(source, reading))


def stand_ins(value: Any, reading: Reading) -> str:
    """For the images that a message lists."""
    return "".join(stand_in(_number(image, reading)) for image in read_images(value, reading))


def read_images(value: Any, reading: Reading) -> list[Image]:
    """One image, or a list of them. A CSV cell holds that list as text."""
    value = decoded_or_same(value)
    images = []
    for item in value if isinstance(value, list) else [] if is_empty(value) else [value]:
        if isinstance(item, dict):
            item = _take_source(Keys(item, "images"), reading)
        images.append(_as_image(item))
    return images


def looks_like_images(value: Any) -> bool:
    """For a value that was not read"""
    if isinstance(value, list):
        return any(map(looks_like_images, value[:8]))
    if isinstance(value, dict):
        return any(looks_like_images(value.get(key)) for key in ("bytes", "path"))
    if isinstance(value, str):
        named = _FILE_NAME.search(value[-5:]) and not _URL.match(value)
        return bool(named) or value.startswith(("data:image/", *_BASE64))
    return isinstance(value, bytes) and bool(value)


def _number(source: Any, reading: Reading) -> int:
    """Equal images get one number, so that the sides of a pair are seen to share a prompt."""
    if (image := _as_image(source)) not in reading.images:
        reading.images.append(image)
    return reading.images.index(image)


def _take_source(keys: Keys, reading: Reading) -> Any:
    found = keys.take(forms.IMAGE_SOURCES)
    kind = keys.take(forms.MEDIA_TYPES)
    if isinstance(kind, str) and not kind.lower().startswith("image/"):
        raise refuse_media(f"a part of type {kind!r}")
    # Beside an image's bytes, `datasets` keeps the name that its file once had.
    for name in (*forms.IMAGE_SOURCES, *forms.IMAGE_HINTS):
        keys.take((name,))
    if isinstance(found, dict):
        inner = Keys(found, keys.path)
        found = _take_source(inner, reading)
        inner.leave_to(reading.unread)
    return None if is_empty(found) else found


def _as_image(value: Any) -> Image:
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or not value:
        raise RecordError(f"an image is {describe(value or None)}; give its path or its bytes")
    if (head := _DATA_URI.match(value)) or (value.startswith(_BASE64) and "." not in value):
        try:
            return base64.b64decode(value[head.end() if head else 0 :] + "==")
        except ValueError as error:
            raise RecordError(f"an image is not valid base64 ({error}); encode it again") from None
    if value.startswith("file://"):
        return unquote(value.removeprefix("file://"))
    if _URL.match(value):
        # Its query may hold a secret.
        raise RecordError(
            f"an image is at {value.partition(':')[0]}://..., and a URL in a record is never "
            "fetched; download the image, and give its path"
        )
    return value


def refuse_media(what: str) -> RecordError:
    return RecordError(
        f"the chat holds {what}, and only text and images can be packed; remove the media"
    )
