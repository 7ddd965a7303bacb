"""The built datasets that a plugin's settings list, in the form that its trainer takes.

    batch_unit   training             evaluation
    samples      `JoinedDocuments`    `DocumentsAsRows`
    rows         `JoinedRows`         `JoinedRows`

Pairs count as samples. `JoinedPairs` and `pad_pairs` give them as the trainer's own data would.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset

from packprep.errors import UsageError
from packprep.formats.columns import IMAGE_IDS, WEIGHTS
from packprep.formats.contents import refuse_contents
from packprep.images.batch import join_images, pixel_arguments
from packprep.loader.batch import PackedBatch
from packprep.loader.dataset import PackedArrowDataset, PackedDataset
from packprep.loader.mix import mix
from packprep.loader.sample_steps import Document, DocumentView
from packprep.trainers.collated import MaskedSequence, masked_sequences, pad
from packprep.trainers.settings import LengthLimit, bound_sequence_length
from packprep.trainers.steps import DocumentCollator, counts_samples, pack_passes, read_built
from packprep.trainers.transformers import MODEL_FEATURES, require_pairs


class BuiltData:
    """Several built datasets, one after another, of which `whole` is the mix."""

    whole: PackedDataset
    column_names = None  # Axolotl asks every dataset for these.


class JoinedRows(BuiltData, ConcatDataset[PackedBatch]):
    """The stored rows."""

    def __init__(self, whole: PackedDataset, datasets: Sequence[PackedDataset]) -> None:
        super().__init__(datasets)
        self.whole = whole

    def longest_sequence(self) -> int:
        return bound_sequence_length(self.whole._source)


class JoinedDocuments(BuiltData, DocumentView):
    """The documents, each once, in the order of the records that they were built from."""

    def __init__(self, whole: PackedDataset) -> None:
        super().__init__(whole._source)
        self.whole = whole
        self._bounds = np.cumsum([0, *map(len, self._documents.datasets)])

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def __getitem__(self, index: int) -> Document:
        index = range(len(self))[index]
        number = self._bounds.searchsorted(index, "right") - 1
        document = np.array([index - self._bounds[number]])
        sequences, _ = self._documents.datasets[number].sequences_of(document)
        sequences["dataset"] = number
        return Document(self._reader.read(sequences), sequences["starts_item"])

    def longest_sequence(self) -> int:
        """The most tokens that the model sees as one sequence."""
        return max(int(part.sequences["length"].max()) for part in self._documents.datasets)


class Pair(NamedTuple):
    """A chosen and a rejected sequence, and the pixels of each of their images."""

    sides: list[MaskedSequence]
    images: list[list[Mapping[str, Tensor]]]
    processor: dict[str, Any] | None


class JoinedPairs(JoinedDocuments):
    """The pairs. Each brings its pixels, since one collator serves several datasets."""

    def __getitem__(self, index: int) -> Any:
        document = super().__getitem__(index)
        samples, pixels = self.join([document]), DocumentCollator(self)([document]).pixels
        columns = samples.per_token.get(IMAGE_IDS.name, [np.zeros(0)] * 2)
        images = [[pixels[image] for image in ids[ids > 0].tolist()] for ids in columns]
        return Pair(masked_sequences(samples), images, self.layout.processor)


def pad_pairs(pairs: Sequence[Pair]) -> dict[str, Any]:
    """A collator that gives a padded row for each chosen side, and then for each rejected one."""
    batch = pad([pair.sides[side] for side in range(2) for pair in pairs])
    images = [image for side in range(2) for pair in pairs for image in pair.images[side]]
    if images and pairs[0].processor:
        batch |= pixel_arguments(pairs[0].processor, join_images(images))
    return batch


class DocumentsAsRows(BuiltData, Dataset[PackedBatch]):
    """Each document as a row, so that an evaluation can tell those which ranks have repeated."""

    def __init__(self, documents: JoinedDocuments) -> None:
        self.documents = documents
        self.whole = documents.whole

    def __len__(self) -> int:
        return len(self.documents)

    def __getitem__(self, index: int) -> PackedBatch:
        batch = DocumentCollator(self.documents)([self.documents[index]])
        return pack_passes(read_built(self.documents, [batch]))[0]


def open_built(
    paths: Sequence[str],
    limit: LengthLimit,
    batch_unit: str | None,
    pairs: bool = False,
    evaluation: bool = False,
) -> Any:
    """Returns the `BuiltData` for these paths, or None if there are none."""
    if not paths:
        return None
    datasets = [PackedArrowDataset(path, shared_prefixes=True) for path in paths]
    with warnings.catch_warnings(action="ignore"):  # They are about shares, which are not used.
        weights = list(map(len, datasets))
        whole = mix(datasets, weights, allow_different_eos=True) if paths[1:] else datasets[0]
    layout = whole._source.layout
    if not pairs:
        refuse_contents("Supervised training", layout, but=(*MODEL_FEATURES, WEIGHTS))
    elif batch_unit == "rows":
        raise UsageError("DPO's batch sizes count pairs. Leave batch_unit out.")
    else:
        require_pairs("DPO", layout)

    by_samples = counts_samples([whole._source], batch_unit)
    documents_class = JoinedPairs if pairs else JoinedDocuments
    joined = documents_class(whole) if by_samples else JoinedRows(whole, datasets)
    limit.refuse_if_below(joined.longest_sequence())
    if isinstance(joined, JoinedDocuments) and evaluation and not pairs:
        return DocumentsAsRows(joined)
    return joined
