"""The pixels of a batch: making them from its image files, and joining those of several batches.

A batch without an image still gets the pixels of a blank one. Otherwise its rank would not run the
vision tower, and the other ranks would wait for that tower's gradients for ever.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from packprep.errors import UsageError
from packprep.images.families import FAMILIES
from packprep.images.processor import blank_pixels, make_pixels


@dataclass(frozen=True, eq=False)
class BatchPixels:
    """The image processor's outputs for a batch, and the settings of that processor."""

    pixels: dict[str, Tensor]
    processor: dict[str, Any]
    # Whether the batch has no image, so that the pixels are those of the blank one.
    blank: bool

    def without_blank(self) -> dict[str, Tensor]:
        """Returns the pixels of the batch's real images. The tensors are empty if it has none."""
        if self.blank:
            return {name: values[:0] for name, values in self.pixels.items()}
        return dict(self.pixels)


def make_batch_pixels(processor: dict[str, Any], files: list[bytes]) -> dict[str, Tensor]:
    """Runs the processor on a batch's image files, or on the blank image if it has none."""
    arrays = make_pixels(processor, files) if files else blank_pixels(processor)
    return {name: torch.from_numpy(values) for name, values in arrays.items()}


def pixel_arguments(processor: dict[str, Any], pixels: dict[str, Tensor]) -> dict[str, Tensor]:
    """The pixels as a model's arguments. To one that takes them by sample, a batch is one."""
    if FAMILIES[processor["family"]].per_sample:
        return {name: values[None] for name, values in pixels.items()}
    return pixels


def join_images(images: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Returns the processor's outputs for all of these images, from its outputs for each."""
    return {name: torch.cat([image[name] for image in images]) for name in images[0]}


def join_pixels(batches: Sequence[BatchPixels]) -> BatchPixels:
    """Returns the pixels of batches that are joined. A blank stays only if all are blank."""
    processor = batches[0].processor
    if any(batch.processor != processor for batch in batches):
        raise UsageError("These rows' images are for different processors. Batch them separately.")
    real = [batch.pixels for batch in batches if not batch.blank]
    if not real:
        return batches[0]
    return BatchPixels(join_images(real), processor, blank=False)
