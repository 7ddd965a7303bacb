"""Image files inside a dataset: each once, unchanged, under an id that is a hash of its bytes.

    input_ids   a  <start> <pad> <pad> <end>  b
    image_ids   0    4711    -1    -1    -1   0

The ids are divided into equal ranges, one for each pack. A pack is the files end to end, and an
index that says where each lies.
"""

import io
from collections.abc import Iterable
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from packprep.errors import PackprepError
from packprep.formats.manifest import Manifest, image_pack_names
from packprep.storage.checksum import read_intact, unreadable_file
from packprep.storage.paths import Location, read_range

INSIDE_IMAGE = -1
# In order of id
INDEX_DTYPE = np.dtype([("id", "<i8"), ("start", "<i8"), ("bytes", "<i8")])


def image_id(file: bytes) -> int:
    """From 1 to 2**63 - 1. Datasets hold these, so it can never change."""
    return xxhash.xxh3_64_intdigest(file) >> 1 or 1


def pack_of(image: int, packs: int) -> int:
    """By the id's top ten bits."""
    return (image >> 53) * packs >> 10


def write_pack(folder: Path, number: int, files: Iterable[tuple[int, bytes]]) -> int:
    """The files come with their ids, in order. Returns how many there were."""
    data, index = image_pack_names(number)
    entries = []
    with (folder / data).open("wb") as pack:
        for own, file in files:
            entries.append((own, pack.tell(), len(file)))
            pack.write(file)
    np.save(folder / index, np.array(entries, INDEX_DTYPE))
    return len(entries)


class ImageStore:
    """Reads single images, from object storage too. It keeps no file open."""

    def __init__(self, folder: Location, manifest: Manifest) -> None:
        files = self._files = {file.name: file for file in manifest.files}
        self.packs = len([*takewhile(lambda n: files.keys() >= {*image_pack_names(n)}, count())])
        self._folder = folder
        self._indexes: dict[int, np.ndarray] = {}

    def __contains__(self, image: int) -> bool:
        return self.size(image) is not None

    def size(self, image: int) -> int | None:
        """Of the image's file, in bytes. None if it is not here."""
        entry = self._find(image)
        return None if entry is None else int(entry["bytes"])

    def read(self, image: int) -> bytes:
        if (entry := self._find(image)) is None:
            raise PackprepError(
                f"{self._folder}: a row names the image {image}, which the dataset does not hold. "
                "Run `packprep verify` to find the damage."
            )
        path = self._folder / image_pack_names(pack_of(int(image), self.packs))[0]
        try:
            file = read_range(path, int(entry["start"]), int(entry["start"] + entry["bytes"]))
            if image_id(file) != image:
                raise ValueError(f"the image {image} has changed")
        except (OSError, ValueError) as error:
            raise unreadable_file(path, error) from error
        return file

    def index(self, pack: int) -> np.ndarray:
        if pack not in self._indexes:
            info = self._files[image_pack_names(pack)[1]]
            try:
                index = np.load(io.BytesIO(read_intact(self._folder, info)))
                if index.dtype != INDEX_DTYPE or index.ndim != 1:
                    raise ValueError("it is not an index of images")
            except (ValueError, EOFError) as error:
                raise unreadable_file(self._folder / info.name, error) from error
            self._indexes[pack] = index
        return self._indexes[pack]

    def _find(self, image: int) -> np.void | None:
        if not self.packs or image < 1:
            return None
        index = self.index(pack_of(int(image), self.packs))
        at = np.searchsorted(index["id"], image)
        return index[at] if at < len(index) and index["id"][at] == image else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_indexes": {}}
