"""What TRL's padded batches hold, and which of them can be packed.

A batch has one of the two layouts that trainers/collated.py shows.
Its targets are marked by `labels` or by `completion_mask`. A reward model's batch has neither.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from packprep.formats.columns import IGNORE
from packprep.loader.batch import PackedBatch
from packprep.tensors import PADDING_DOC, sequence_places
from packprep.trainers.collated import MaskedSequence, PaddedBatch

# A pass's column that says which of the step's sequences each segment is.
SEQUENCE_NUMBER = "packprep_sequence"
# KTO's batch holds a second one, of mismatched records, under names that start with this.
KL_PREFIX = "KL_"
_KNOWN_INPUTS = {
    *("input_ids", "attention_mask", "position_ids", "labels", "completion_mask"),
    # These repeat what the positions say.
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
    # Only the losses read these.
    *("label", "margin", "ref_chosen_logps", "ref_rejected_logps", "ref_logps", "ref_KL_logps"),
}
# A prepared model works these out from the images.
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


def target_mask(batch: PaddedBatch) -> Tensor:
    """bool [rows, width]: which tokens are targets. Nothing predicts a row's first token."""
    if "completion_mask" in batch:
        is_marked = batch["completion_mask"].bool()
    elif "labels" in batch:
        is_marked = batch["labels"] != IGNORE
    else:
        is_marked = torch.zeros_like(batch["input_ids"], dtype=torch.bool)
    return functional.pad(is_marked[:, 1:], (1, 0))


def mismatched_batch(batch: PaddedBatch) -> PaddedBatch:
    """Returns the batch of KTO's mismatched records, which is empty if there are none."""
    names = [name for name in batch if name.startswith(KL_PREFIX)]
    mismatched = {name.removeprefix(KL_PREFIX): batch[name] for name in names}
    # They have the same prompts, and so the same images.
    others = {name: batch[name] for name in batch.keys() - _KNOWN_INPUTS - set(names)}
    return mismatched and others | mismatched


def is_blank(batch: PaddedBatch) -> bool:
    """Whether the batch has no sequence. `pad` makes such a one where a rank has no sample."""
    return "attention_mask" in batch and not batch["attention_mask"].any()


def why_not_unpadded(batch: PaddedBatch, image_inputs: Sequence[str]) -> str | None:
    """Says what a collator has done that the batch's sequences alone would not repeat."""
    unknown = {name.removeprefix(KL_PREFIX) for name in batch} - _KNOWN_INPUTS
    if image_inputs:
        unknown -= {*image_inputs, *_TOKEN_TYPES}
    if unknown:
        return f"a batch has the input {min(unknown)}"
    if "input_ids" not in batch or ("attention_mask" in batch) == ("position_ids" in batch):
        return "a batch needs input_ids, with either an attention_mask or position_ids"
    ids, is_target = batch["input_ids"], target_mask(batch)
    if "labels" in batch and (is_target & (batch["labels"] != ids)).any():
        return "a batch's labels differ from its input_ids"

    layout = batch.get("attention_mask", batch.get("position_ids")).long()
    if layout.shape != ids.shape:
        return "a batch's mask or positions differ in shape from its input_ids"
    if "attention_mask" in batch:
        is_padded_at_end = (layout[:, 0] == 1).all() and (layout.diff() <= 0).all()
        is_plain = is_padded_at_end and layout[is_target].all()
    else:
        starts_untrained = (layout[:, 1:] == 0) & ~is_target[:, 1:]
        is_plain = not layout[:, 0].any() and ((layout.diff() == 1) | starts_untrained).all()
    return None if is_plain else "a batch is not padded at the end, or trains across its sequences"


def whole_sequences(batch: PackedBatch) -> list[MaskedSequence]:
    """Returns a packed batch's real segments, each with any shared prefix written out."""
    masks = (batch.labels != IGNORE).split(batch.cu_seqlens.diff().tolist())
    sequences = []
    for places, mask, doc_id in zip(sequence_places(batch), masks, batch.doc_ids, strict=True):
        if doc_id != PADDING_DOC:
            whole_mask = np.pad(mask.numpy(), (len(places) - len(mask), 0))
            sequences.append(MaskedSequence(batch.input_ids[places].numpy(), whole_mask))
    return sequences
