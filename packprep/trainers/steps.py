"""Makes any `transformers.Trainer` pack each optimizer step into as few passes as fit in memory.

The trainer's sampler and collator choose a step's batches as they always do. Their samples are then
packed under the size that the largest batch has when it is padded:

    batches   [a a a a]  [c c . .]  [e . .]      the largest takes 8 tokens
              [b . . .]  [d d d d]  [f f f]
    passes    nothing    [a a a a b f f f]  [c c d d d d e]

Trainer counts batches to find its place in an epoch, so the passes take the places of the last
batches, and the first ones do nothing. Its step counts, resuming and gradient synchronisation thus
stay as they are. A rank keeps its samples, and all ranks make the same number of passes.

plugins.py and trl/base.py each have a `get_batch_samples`, which does that in three moves:

    read_items or read_built    gives the samples of the trainer's data, or of a built dataset
    pack_passes                 packs them
    put_passes_last             gives Trainer as many batches as it drew
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from packprep.errors import UsageError
from packprep.formats.columns import IMAGE_IDS, INPUT_IDS
from packprep.formats.segments import Segments, aligned
from packprep.images.batch import join_images, make_batch_pixels
from packprep.loader.batch import PackedBatch
from packprep.loader.rows import RowLayout, RowSource
from packprep.loader.sample_steps import Document, DocumentView
from packprep.loader.samples import Sample, Samples, count_batches, pack_step, read_samples
from packprep.models.scoring import TargetScores, score_targets

# The processor's outputs for each image of a step, by its id in the column `image_ids`.
ImagePixels = Mapping[int, Mapping[str, Tensor]]
# This key marks a batch whose samples are all in later passes.
_IDLE = "packprep_idle"


class StepSamples(NamedTuple):
    """One rank's samples of a step. The layout's `seq_len` is the size of its largest batch."""

    samples: Samples
    layout: RowLayout
    pixels: ImagePixels

    def with_layout(self, **changes: Any) -> "StepSamples":
        return self._replace(layout=replace(self.layout, **changes))


class PackedSteps:
    """What every trainer that packs its steps has. It comes before `Trainer` among the bases."""

    # The trainer sets these.
    args: Any
    model: Any
    accelerator: Any

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        if _IDLE in inputs:
            return torch.zeros((), device=self.args.device)
        trainer: Any = super()
        return trainer.training_step(model, inputs, *args, **kwargs)

    @property
    def _balances_experts(self) -> bool:
        """Whether the loss has a mixture of experts' balancing term."""
        return getattr(self, "aux_loss_enabled", False)

    @property
    def _keeps_batches_apart(self) -> bool:
        """NEFTune's noise and the experts' balancing loss are of a whole batch, token by token."""
        return bool(self.args.neftune_noise_alpha or self._balances_experts)

    def _score_pass(self, model: Any, batch: PackedBatch, metrics: tuple[str, ...]) -> TargetScores:
        options = {"output_router_logits": True} if self._balances_experts else {}
        return score_targets(model, batch, metrics, **options)

    def _largest_over_ranks(self, number: int) -> int:
        if self.args.world_size == 1:
            return int(number)
        mine = torch.tensor([int(number)], device=self.args.device)
        return int(self.accelerator.gather(mine).max())


def put_passes_last(
    batches: Sequence[Mapping[str, Any]], passes: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """Adds a pass's inputs to each of the last batches, and marks the others as idle."""
    additions = [*[{_IDLE: True}] * (len(batches) - len(passes)), *passes]
    return [{**batch, **added} for batch, added in zip(batches, additions, strict=True)]


def pack_passes(
    step: StepSamples, most_passes: int = 1, largest_over_ranks: Callable[[int], int] = int
) -> list[PackedBatch]:
    """Packs a step that was read from `most_passes` batches. A pass without samples is filler."""
    layout = replace(step.layout, seq_len=largest_over_ranks(step.layout.seq_len))
    count = count_batches(step.samples, layout)
    # The batches show that so many passes are enough, but the packer may miss a tight fit.
    while count > most_passes:
        layout = replace(layout, seq_len=layout.seq_len + max(layout.seq_len // 16, 1))
        count = count_batches(step.samples, layout)

    def join_pixels(segments: Segments) -> dict[str, Tensor] | None:
        if layout.processor is None:
            return None
        images = [step.pixels[image] for image in _image_ids(segments)]
        return join_images(images) if images else make_batch_pixels(layout.processor, [])

    count = largest_over_ranks(count)
    return pack_step(step.samples, layout, min_batches=count, make_pixels=join_pixels)


def _padded_size(samples: Samples, sequences_per_batch: Sequence[int], align: int = 1) -> int:
    """Returns the tokens of the largest batch, with its sequences padded to their longest."""
    lengths = aligned(np.array(list(map(len, samples.per_token[INPUT_IDS.name])), int), align)
    bounds = pairwise(accumulate(sequences_per_batch, initial=0))
    return max((stop - start) * int(lengths[start:stop].max(initial=0)) for start, stop in bounds)


# A trainer's collated batches


def read_items(batches: Sequence[Sequence[Sequence[Sample]]], share_prefixes: bool) -> StepSamples:
    """Reads each batch's items, as `read_samples` does. A pass's doc ids count through them all."""
    items = [item for batch in batches for item in batch]
    samples, layout = read_samples(items, 1, share_prefixes)
    size = _padded_size(samples, [sum(map(len, batch)) for batch in batches])
    return StepSamples(samples, layout, {}).with_layout(seq_len=size)


# A built dataset


def counts_samples(sources: Sequence[RowSource], batch_unit: str | None) -> bool:
    """Whether batch sizes count samples under the setting `batch_unit`, or else stored rows."""
    if batch_unit not in (None, "samples", "rows"):
        raise UsageError(f"batch_unit is {batch_unit!r}. Give 'samples' or 'rows'.")
    if batch_unit:
        return batch_unit == "samples"
    return any(rows.manifest.kind != "text" for source in sources for rows in source.datasets)


# This is no tuple or dict, so that a loader does not search it for tensors to move.
@dataclass
class DocumentBatch:
    """A batch's documents, and the pixels of their images."""

    documents: Sequence[Document]
    pixels: ImagePixels

    def count_sequences(self) -> int:
        return sum(len(document.starts_item) for document in self.documents)


@dataclass
class DocumentCollator:
    """The collator for a `DocumentView`. It decodes the images, so a loader's workers can."""

    view: DocumentView

    def __call__(self, documents: Sequence[Document]) -> DocumentBatch:
        source, processor = self.view._source, self.view.layout.processor
        images = {image for document in documents for image in _image_ids(document.sequences)}
        pixels = {
            image: make_batch_pixels(processor or {}, [source.read_image(image)])
            for image in images
        }
        return DocumentBatch(documents, pixels)


def read_built(view: DocumentView, batches: Sequence[DocumentBatch]) -> StepSamples:
    """Reads the batches that a `DocumentCollator` made of this view."""
    samples = view.join([document for batch in batches for document in batch.documents])
    counts = [batch.count_sequences() for batch in batches]
    # Excluded documents have no tokens, and their step still needs room for filler.
    size = max(_padded_size(samples, counts, view.layout.align), view.layout.align)
    pixels = {image: values for batch in batches for image, values in batch.pixels.items()}
    return StepSamples(samples, view.layout, pixels).with_layout(seq_len=size)


def _image_ids(segments: Segments) -> list[int]:
    ids = segments.per_token.get(IMAGE_IDS.name, np.zeros(0))
    return ids[ids > 0].tolist()
