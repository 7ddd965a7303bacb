"""Copies the images that a chunk's segments show into its working files, each once."""

from typing import IO, Any

import numpy as np

from packprep.formats.columns import DOC_IDS, IMAGE_IDS
from packprep.pipeline.documents.document import Documents
from packprep.pipeline.stages.encode.files import IMAGE_USE


class ImageCopier:
    def __init__(self, file: IO[Any]) -> None:
        self._file = file
        # By id: (start, bytes)
        self._places: dict[int, tuple[int, int]] = {}
        self._uses: list[tuple[int, ...]] = []

    def copy(self, documents: Documents, segments: np.ndarray) -> None:
        """The starts of the `segments` are among the tokens of these documents."""
        column = documents.columns[IMAGE_IDS.name]
        records = segments["columns"][DOC_IDS.name].tolist()
        for (start, length), record in zip(
            segments[["start", "length"]].tolist(), records, strict=True
        ):
            own = column[start : start + length]
            for image in own[own > 0].tolist():
                if image not in self._places:
                    start = self._file.tell()
                    self._places[image] = start, self._file.write(documents.read_image(image))
                self._uses.append((image << 1, record, *self._places[image]))

    def uses(self) -> np.ndarray:
        """An id has 63 bits, so its hash is twice it."""
        return np.array(self._uses, IMAGE_USE)


def distinct_bytes(uses: np.ndarray) -> int:
    return int(uses["bytes"][np.unique(uses["hash"], return_index=True)[1]].sum())
