"""The documents that a run has excluded, as a checkpoint holds them. They never come back."""

import base64
import zlib
from collections.abc import Sequence

import numpy as np

from packprep.order.sources import Dataset

# A dataset's fingerprint, and its excluded doc ids as text. A mix may list a dataset twice.
Exclusions = list[tuple[str, str]]


def save_exclusions(datasets: Sequence[Dataset], of_absent: Exclusions) -> Exclusions:
    """`of_absent` is what `restore_exclusions` returned."""
    every = [(_rows_of(d), _encode(d.excluded_doc_ids)) for d in datasets] + of_absent
    return every if any(text for _, text in every) else []


def restore_exclusions(saved: Exclusions, datasets: Sequence[Dataset]) -> Exclusions:
    """Adds them to the datasets' own. Returns those of datasets that have left, and may return."""
    left = list(saved)
    for dataset in datasets:
        entry = next((entry for entry in left if entry[0] == _rows_of(dataset)), None)
        if entry is not None:
            left.remove(entry)
            dataset.exclude_as_well(_decode(entry[1]))
    return [entry for entry in left if entry[1]]


def _rows_of(dataset: Dataset) -> str:
    """Its fingerprint, without any shuffle window. Equal rows have equal doc ids."""
    return dataset.fingerprint.partition("-")[0]


def _encode(doc_ids: np.ndarray) -> str:
    """The gaps between sorted ids are small, and compress to two or three bytes each."""
    if not len(doc_ids):
        return ""
    gaps = np.diff(doc_ids, prepend=0).astype("<i8")
    return base64.b64encode(zlib.compress(gaps.tobytes(), 1)).decode()


def _decode(text: str) -> np.ndarray:
    gaps = zlib.decompress(base64.b64decode(text)) if text else b""
    return np.frombuffer(gaps, "<i8").cumsum()
