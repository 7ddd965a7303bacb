"""The padded batches that a trainer's collator makes, to samples and back. There are two layouts:

    input_ids        a b c      or      input_ids      a b c d e
                     d e .              position_ids   0 1 2 0 1
    attention_mask   1 1 1
                     1 1 0

A batch has all its images in one tensor. Each run of image tokens takes its share of that tensor,
and an id that stands for its pixels, so that only equal images can be in a shared prefix:

    input_ids      a X X b | c X          image_ids    0 7 -1 0 | 0 9
    pixel_values   12 patches             pixels       {7: the first 8, 9: the last 4}
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from packprep.errors import UsageError
from packprep.formats.columns import IGNORE, IMAGE_IDS, IMAGES, INPUT_IDS, LOSS_MASK, LOSS_WEIGHTS
from packprep.images.families import FAMILIES
from packprep.images.processor import PROCESSOR_FILES, UnknownProcessor, describe_processor
from packprep.images.store import INSIDE_IMAGE
from packprep.loader.samples import Samples
from packprep.pipeline.tokenize.spec import read_configs
from packprep.trainers.steps import StepSamples, read_items

# A batch may have these beside its samples. A prepared model needs none, or works them out anew.
_DERIVED_KEYS = {
    "attention_mask",
    "position_ids",
    "text_position_ids",
    "token_type_ids",
    "mm_token_type_ids",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
    "use_cache",
    "output_router_logits",
    "channel",
}
# ms-swift's name for loss weights.
_LOSS_SCALE = "loss_scale"
_GRID = "image_grid_thw"

PaddedBatch = Mapping[str, Any]
Pixels = dict[str, Tensor]


# From sequences to a batch


class MaskedSequence(NamedTuple):
    """A sequence's ids, and whether each one is a target."""

    ids: np.ndarray
    mask: np.ndarray


def masked_sequences(samples: Samples) -> list[MaskedSequence]:
    """Returns the samples' sequences. Nothing predicts a first token, so that is no target."""
    all_ids = samples.per_token[INPUT_IDS.name]
    masks = samples.per_token.get(LOSS_MASK.name) or [np.ones(len(ids), bool) for ids in all_ids]
    return [
        MaskedSequence(ids, np.append(False, mask[1:]))
        for ids, mask in zip(all_ids, masks, strict=True)
    ]


def pad(sequences: Sequence[MaskedSequence], blank_rows: int = 2) -> dict[str, Tensor]:
    """Returns a padded batch of the sequences, or a blank one if there are none."""
    if not sequences:
        blank = torch.zeros(blank_rows, 2, dtype=torch.long)
        return {"input_ids": blank, "attention_mask": blank, "completion_mask": blank}
    columns = {
        "input_ids": [ids for ids, _ in sequences],
        "attention_mask": [np.ones(len(ids)) for ids, _ in sequences],
        "completion_mask": [mask for _, mask in sequences],
    }
    return {
        name: pad_sequence([torch.from_numpy(row.astype(np.int64)) for row in rows], True)
        for name, rows in columns.items()
    }


def with_labels(batch: PaddedBatch) -> dict[str, Any]:
    """Returns a batch of `pad` with `labels` in place of its `completion_mask`."""
    labels = batch["input_ids"].where(batch["completion_mask"] == 1, IGNORE)
    return {name: batch[name] for name in batch if name != "completion_mask"} | {"labels": labels}


# From batches to samples


def unpad(batch: PaddedBatch, **columns: Tensor) -> list[dict[str, np.ndarray]]:
    """Returns each sequence's `input_ids`, and its share of `columns`, which have their shape."""
    columns = {INPUT_IDS.name: batch[INPUT_IDS.name], **columns}
    if "attention_mask" in batch:
        is_real = batch["attention_mask"].cpu().numpy() != 0
        positions = is_real.cumsum(1) - 1
    else:
        positions = batch["position_ids"].cpu().numpy()
        is_real = np.ones(positions.shape, bool)
    starts = np.flatnonzero(positions[is_real] == 0)
    # What lies before the first start is empty.
    shares = [np.split(values.cpu().numpy()[is_real], starts)[1:] for values in columns.values()]
    return [dict(zip(columns, sample, strict=True)) for sample in zip(*shares, strict=True)]


def read_collated(
    batches: Sequence[PaddedBatch], images: "ImageFinder | None", share_prefixes: bool
) -> StepSamples:
    """Reads batches with unshifted `labels`. A pass's doc ids count through all their rows."""
    # A collator may give no mask where no row is padded.
    batches = [{"attention_mask": torch.ones_like(one["input_ids"]), **one} for one in batches]
    by_batch = [_read_rows(batch, images.outputs if images else ()) for batch in batches]
    step = read_items([[[sample] for sample in samples] for samples in by_batch], share_prefixes)
    return images.add_to(step, batches, range(sum(map(len, by_batch)))) if images else step


def _read_rows(batch: PaddedBatch, image_keys: Sequence[str]) -> list[dict[str, np.ndarray]]:
    known = {INPUT_IDS.name, "labels", _LOSS_SCALE, *image_keys, *_DERIVED_KEYS}
    unknown = [name for name, value in batch.items() if name not in known and value is not None]
    if unknown:
        raise UsageError(
            f"A batch has `{unknown[0]}`, which cannot be packed. packprep packs text, and the "
            "images of the models that its docs list. Train this unpacked."
        )
    _refuse_packed(batch)
    scale = batch.get(_LOSS_SCALE)
    weights = {} if scale is None else {LOSS_WEIGHTS.name: scale.float()}
    return unpad(batch, labels=batch["labels"], **weights)


def _refuse_packed(batch: PaddedBatch) -> None:
    """A row is taken for one sample, so several in a row would come to see each other."""
    mask, positions = batch["attention_mask"], batch.get("position_ids")
    is_packed = mask.ndim != 2 or mask.max() > 1
    if not is_packed and positions is not None and positions.ndim == 2:
        is_packed = ((positions.diff() != 1) & (mask[:, 1:] > 0) & (mask[:, :-1] > 0)).any()
    if is_packed:
        raise UsageError(
            "A batch's mask or positions are not those of one sample a row. Switch off the "
            "trainer's packing, and give it a collator that pads."
        )


# Images


@dataclass(frozen=True)
class ImageFinder:
    """Finds a model's images in its batches. `processor` is as in a dataset's manifest."""

    processor: dict[str, Any]
    token_id: int
    # Among ranks, the vision tower must run even in a step that has no image.
    needs_blank_image: bool

    @classmethod
    def of_model(cls, model: Any, world_size: int = 1) -> "ImageFinder | None":
        """Returns None for a model whose images cannot be packed, or which takes none."""
        if model.config.model_type not in FAMILIES:
            return None
        name = model.name_or_path
        try:
            processor = describe_processor(name, read_configs(name, PROCESSOR_FILES), {})
        except UnknownProcessor:
            return None
        return cls(processor, model.config.image_token_id, world_size > 1)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The keys of a batch that hold its images."""
        return FAMILIES[self.processor["family"]].outputs

    def add_to(
        self, step: StepSamples, batches: Sequence[PaddedBatch], rows: Iterable[int]
    ) -> StepSamples:
        """Gives a step the images of its batches.

        `rows` says which of all their rows each of the step's sequences is, or is the start of.
        """
        pixels: dict[int, Pixels] = {}
        by_row = [column for batch in batches for column in self._mark(batch, pixels)]
        if not pixels and not self.needs_blank_image:
            return step
        sequences = zip(rows, step.samples.per_token[INPUT_IDS.name], strict=True)
        image_ids = [by_row[row][: len(ids)] for row, ids in sequences]
        per_token = step.samples.per_token | {IMAGE_IDS.name: image_ids}
        samples = replace(step.samples, per_token=per_token, compared_columns=(IMAGE_IDS.name,))
        step = step.with_layout(features=step.layout.features | {IMAGES}, processor=self.processor)
        return step._replace(samples=samples, pixels=pixels)

    def _mark(self, batch: PaddedBatch, pixels_by_id: dict[int, Pixels]) -> list[np.ndarray]:
        """Returns each row's column `image_ids`, and adds its images to `pixels_by_id`."""
        columns, runs = [], []
        for sample in unpad(batch):
            is_image = sample[INPUT_IDS.name] == self.token_id
            edges = np.flatnonzero(np.diff(is_image, prepend=False, append=False))
            columns.append(np.zeros(len(is_image), np.int64))
            runs += [columns[-1][start:stop] for start, stop in edges.reshape(-1, 2)]
        for run, pixels in zip(runs, self._split(batch, list(map(len, runs))), strict=True):
            digest = xxhash.xxh3_64()
            for values in pixels.values():
                digest.update(values.cpu().contiguous().view(torch.uint8).numpy().data)
            run[:] = INSIDE_IMAGE
            run[0] = digest.intdigest() // 4 + 1  # An id is a positive int64.
            pixels_by_id[int(run[0])] = pixels
        return columns

    def _split(self, batch: PaddedBatch, run_lengths: list[int]) -> list[Pixels]:
        """Returns the pixels of each of the batch's runs."""
        pixels = {name: batch[name] for name in self.outputs if batch.get(name) is not None}
        if not pixels and not run_lengths:
            return []
        if pixels and FAMILIES[self.processor["family"]].per_sample:
            # Samples with fewer tiles than others are filled up with tiles of zeros.
            is_real = pixels["pixel_values"].flatten(2).any(2)
            pixels = {name: values[is_real] for name, values in pixels.items()}
        tokens, size = sum(run_lengths), len(pixels.get("pixel_values", ()))
        if not tokens or not size or any(length * size % tokens for length in run_lengths):
            raise UsageError(
                "A batch's image tokens do not match its images. If the trainer has cut a sample "
                "within an image, raise its limit on a sample's length."
            )
        sizes = [length * size // tokens for length in run_lengths]
        parts = {
            name: values.split(1 if name == _GRID else sizes) for name, values in pixels.items()
        }
        return [dict(zip(parts, run, strict=True)) for run in zip(*parts.values(), strict=True)]
