"""The processor that a description stands for. It needs no network, and runs no stored code."""

import copy
import json
import os
import threading
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

from packprep.errors import PackprepError
from packprep.vision.families import FAMILIES, Settings
from packprep.vision.files import BadImage

# transformers' lazy imports fail if two threads of a Dask worker start them at once.
_LOADING = threading.Lock()


def load_processor(description: Settings) -> "Processor":
    with _LOADING:
        return _load(json.dumps(description, sort_keys=True))


@lru_cache(maxsize=8)
def _load(description: str) -> "Processor":
    return Processor(json.loads(description))


class Processor:
    def __init__(self, description: Settings) -> None:
        family, kind = FAMILIES.get(description["family"]), description["image_processor_type"]
        if family is None or kind not in family.image_processors:
            raise PackprepError(
                f"The images are for {description['family']} with a {kind}, which this version of "
                "packprep does not know. Upgrade packprep."
            )
        self.family, self._text = family, description["text"]
        self.images = _image_processor(kind, description["image_processor"])
        # What a template writes for an image: the mark, and the tokens before and after it
        self.mark: str = self._text[family.mark]
        self.before, self.after = [self._text[name] for name in family.wrappers] or ["", ""]
        self.slot: str = self._text[family.slot]

    def text(self, width: int, height: int) -> str:
        """What takes the mark's place for an upright image of this size."""
        try:
            return self.family.text(self.images, self._text, width, height)
        except ValueError as error:
            raise BadImage(
                f"is {width:,} by {height:,}, which the processor refuses ({error}); crop or pad it"
            ) from None


def _image_processor(kind: str, settings: Settings) -> Any:
    """Always Pillow's variant, so that the pixels do not depend on what else is installed."""
    if find_spec("torch") is None:  # A build needs none, but transformers would tell of it.
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        import PIL  # noqa: F401
        import transformers

        make = getattr(transformers, f"{kind}Pil")
    except (ImportError, AttributeError) as error:
        raise PackprepError(
            f"Images need Pillow and a recent transformers ({error}). "
            "Run: pip install 'packprep[vision]'"
        ) from error
    known = make.valid_kwargs.__annotations__
    try:
        return make(**{key: copy.deepcopy(own) for key, own in settings.items() if key in known})
    except (ValueError, TypeError) as error:
        raise PackprepError(
            f"transformers refuses the settings of the {kind} ({error}). Correct its config."
        ) from error
