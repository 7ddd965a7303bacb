"""How a dataset stores images: each file once, unchanged, under an id that is a hash of its bytes.

The column `image_ids` marks an image's tokens, with its id at the first of them:

    input_ids   a  <start> <pad> <pad> <end>  b
    image_ids   0    4711    -1    -1    -1   0

The id is the file's XXH3-64 hash, shifted right by one bit, and at least 1. The ids are divided
into equal ranges: of n packs, the image lies in number `(id >> 53) * n >> 10`. A pack's .bin is its
images' files end to end, and its .npy lists each one's `id`, `start` and `bytes`, in order of id.
From object storage, each image is thus one request.
"""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from packprep.errors import PackprepError, require
from packprep.formats.manifest import Manifest, image_pack_names
from packprep.storage.checksum import read_intact, reading
from packprep.storage.paths import Location, read_range

INSIDE_IMAGE = -1
# An index is sorted by id.
_INDEX_DTYPE = np.dtype([("id", "<i8"), ("start", "<i8"), ("bytes", "<i8")])


def image_id(file: bytes) -> int:
    """An image's id, from 1 to 2**63 - 1. Datasets hold these, so it can never change."""
    return max(xxhash.xxh3_64_intdigest(file) >> 1, 1)


def pack_of(image: int, packs: int) -> int:
    """The number of the pack that holds an image. The top ten bits of its id decide."""
    return ((image >> 53) * packs) >> 10


def write_image_pack(folder: Path, number: int, files: Iterable[tuple[int, bytes]]) -> int:
    """Writes a pack and its index from (id, file) in order of id, and returns their count."""
    pack_name, index_name = image_pack_names(number)
    entries = []
    with (folder / pack_name).open("wb") as pack:
        for image, file in files:
            entries.append((image, pack.tell(), len(file)))
            pack.write(file)
    np.save(folder / index_name, np.array(entries, _INDEX_DTYPE))
    return len(entries)


class ImageStore:
    """Reads single images by their ids, from object storage too. It keeps no file open."""

    def __init__(self, folder: Location, manifest: Manifest) -> None:
        self._folder = folder
        self._files = {file.name: file for file in manifest.files}
        self._indexes: dict[int, np.ndarray] = {}
        self.packs = 0
        while all(name in self._files for name in image_pack_names(self.packs)):
            self.packs += 1

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_indexes": {}}

    def __contains__(self, image: int) -> bool:
        return self._find_entry(image) is not None

    def size(self, image: int) -> int | None:
        """The size of the image's file in bytes, or None if the dataset does not hold it."""
        entry = self._find_entry(image)
        return None if entry is None else int(entry["bytes"])

    def read(self, image: int) -> bytes:
        """Reads the image's file, and checks it against its id."""
        entry = self._find_entry(image)
        if entry is None:
            raise PackprepError(
                f"{self._folder}: a row names the image {image}, which the dataset does not hold. "
                "Run `packprep verify` to find the damage."
            )
        pack_name, _ = image_pack_names(pack_of(int(image), self.packs))
        _, start, size = entry.tolist()
        with reading(self._folder / pack_name, ValueError):
            file = read_range(self._folder / pack_name, start, start + size)
            if image_id(file) != image:
                raise ValueError(f"the image {image} has changed")
        return file

    def check_pack(self, pack: int, local_copy: Path) -> int:
        """Raises `BrokenRule` unless the pack fits its index. Returns its number of images."""
        index = self._index(pack)
        require((np.diff(index["id"]) > 0).all(), "its index is not in order")
        with local_copy.open("rb") as file:
            for image, start, size in index.tolist():
                in_place = start == file.tell() and pack_of(image, self.packs) == pack
                is_intact = in_place and image_id(file.read(size)) == image
                require(is_intact, "it differs from its index")
        return len(index)

    def check_column(
        self, image_ids: np.ndarray, loss_mask: np.ndarray | None, segment_starts: np.ndarray
    ) -> None:
        """Raises `BrokenRule` unless a shard's images are whole, untrained and stored."""
        is_image = image_ids != 0
        follows_image = np.roll(is_image, 1)
        follows_image[segment_starts] = False
        continued = follows_image[image_ids == INSIDE_IMAGE].all()
        require(continued and image_ids.min() >= INSIDE_IMAGE, "an image has lost its start")
        is_trained = is_image if loss_mask is None else is_image & loss_mask
        require(not is_trained.any(), "an image is a target")
        shown = set(image_ids[image_ids > 0].tolist())
        require(all(image in self for image in shown), "an image is in no pack")

    def _find_entry(self, image: int) -> np.void | None:
        if not self.packs or image < 1:
            return None
        index = self._index(pack_of(int(image), self.packs))
        position = np.searchsorted(index["id"], image)
        if position < len(index) and index["id"][position] == image:
            return index[position]
        return None

    def _index(self, pack: int) -> np.ndarray:
        if pack not in self._indexes:
            _, name = image_pack_names(pack)
            with reading(self._folder / name, ValueError, EOFError):
                index = np.load(io.BytesIO(read_intact(self._folder, self._files[name])))
                if index.dtype != _INDEX_DTYPE or index.ndim != 1:
                    raise ValueError("it is not an index of images")
            self._indexes[pack] = index
        return self._indexes[pack]
