"""`pack_samples`: turns samples in memory into the fewest batches under a budget of tokens.

    read_samples    checks the user's dicts, and gives `Samples` and the layout of their batches
    pack_step       has budget.py place them, and assemble.py make each batch

A trainer calls those two itself where it has pairs or groups, or where ranks must agree on a count.
"""

import operator
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise, repeat
from typing import Any

import numpy as np
from torch import Tensor

from packprep.errors import UsageError
from packprep.formats.columns import (
    DESIRABLE,
    DOC_IDS,
    DOC_OFFSETS,
    IGNORE,
    IMAGE_IDS,
    INPUT_IDS,
    LOSS_MASK,
    LOSS_WEIGHTS,
    PREFIX_LENGTHS,
    PREFIX_PARENTS,
    RESERVED_NAMES,
    SHARED_PREFIXES,
    WEIGHTS,
    Column,
    compared_columns,
)
from packprep.formats.segments import Segments
from packprep.loader.assemble import StepTotals, assemble
from packprep.loader.batch import PackedBatch
from packprep.loader.budget import Items, Placement, SharingItems, plan_batches
from packprep.loader.rows import RowLayout
from packprep.prefixes.sharing import comparable_tokens, count_shareable

Sample = Mapping[str, Any]
# Trainers mark the targets under these names. They count where a sample has no labels or loss_mask.
_OTHER_MASKS = ("completion_mask", "response_mask", "assistant_masks", "assistant_mask")


def pack_samples(
    samples: Iterable[Sample], max_tokens: int, share_prefixes: bool = False
) -> list[PackedBatch]:
    """Packs one step's samples into the fewest batches. `batch.doc_ids` index the samples.

    Each batch's `loss_scale` and `step_targets` are those of all the batches together. Ranks may
    get different numbers of batches.

    Args:
        samples: Dicts of lists, arrays or tensors. Each has `input_ids`, and perhaps `labels`
            (unshifted, with -100 where untrained), `loss_weights` and KTO's `desirable`. Any other
            number, or list of a number for each token, arrives in `batch.columns`.
        max_tokens: The most tokens in a batch, after sharing.
        share_prefixes: Compute once the untrained start that samples have in common. That needs
            a prepared model, or `batch.attention`.
    """
    if isinstance(samples, Mapping):
        raise UsageError("pack_samples takes a list with a dict for each sample, not one dict.")
    items = [[sample] for sample in samples]
    return pack_step(*read_samples(items, max_tokens, share_prefixes)) if items else []


@dataclass(frozen=True)
class Samples:
    """Whole sequences. Each has an array in every per-token column, so none need be copied."""

    per_token: dict[str, list[np.ndarray]]
    per_segment: dict[str, np.ndarray]
    # Whether each sequence is the first of an item: of those that stay together in a batch.
    starts_item: np.ndarray
    # Tokens are shared only where their values in these columns are equal too.
    compared_columns: tuple[str, ...] = ()

    @classmethod
    def of_stored(cls, stored: Segments, starts_item: np.ndarray, layout: RowLayout) -> "Samples":
        """Views a dataset's sequences. Its kept columns limit sharing, as they do in a build."""
        bounds = list(pairwise(accumulate(stored.lengths.tolist(), initial=0)))
        per_token = {
            name: [values[start:stop] for start, stop in bounds]
            for name, values in stored.per_token.items()
        }
        compared = compared_columns(layout.kept)
        if IMAGE_IDS.name in per_token:  # Different images have the same tokens.
            compared += (IMAGE_IDS.name,)
        return cls(per_token, stored.per_segment, starts_item, compared)

    def find_items(self, layout: RowLayout) -> Items:
        """Returns the items for `plan_batches`, or raises if one is over the budget."""
        items = self.measure_items(layout)
        items.refuse_too_long(self.per_segment[DOC_IDS.name])
        return items

    def measure_items(self, layout: RowLayout) -> Items:
        """Returns the items, whether or not they fit."""
        tokens = self.per_token[INPUT_IDS.name]
        masks = self.per_token.get(LOSS_MASK.name)
        if SHARED_PREFIXES in layout.features and masks:
            if self.compared_columns:
                columns = [self.per_token[name] for name in self.compared_columns]
                tokens = list(map(comparable_tokens, tokens, zip(*columns, strict=True)))
            image_ids = self.per_token.get(IMAGE_IDS.name, repeat(None))
            shareable = list(map(count_shareable, masks, image_ids))
            return SharingItems(tokens, shareable, self.starts_item, layout)
        return Items(np.array(list(map(len, tokens)), np.int64), self.starts_item, layout)

    def count_targets(self) -> np.ndarray:
        """Returns each sequence's number of targets. Nothing predicts its first token."""
        if LOSS_MASK.name in self.per_token:
            counts = [np.count_nonzero(mask[1:]) for mask in self.per_token[LOSS_MASK.name]]
            return np.array(counts, np.int64)
        return np.array([len(ids) - 1 for ids in self.per_token[INPUT_IDS.name]], np.int64)

    def take(self, placement: Placement, layout: RowLayout) -> Segments:
        """Copies what a batch stores of its sequences."""
        sequences = placement.sequences
        per_segment = {name: values[sequences] for name, values in self.per_segment.items()}
        prefixes = [0] * len(sequences)
        if placement.prefix_lengths is not None and placement.prefix_parents is not None:
            per_segment[PREFIX_LENGTHS.name] = placement.prefix_lengths
            per_segment[PREFIX_PARENTS.name] = placement.prefix_parents
            prefixes = placement.prefix_lengths.tolist()

        stored_parts = list(zip(sequences.tolist(), prefixes, strict=True))
        per_token = {}
        for column in layout.columns:
            if column.name in self.per_token:
                arrays = self.per_token[column.name]
                parts = [arrays[sequence][prefix:] for sequence, prefix in stored_parts]
                per_token[column.name] = np.concatenate(parts or [np.zeros(0, column.dtype)])
        return Segments(placement.lengths, per_token, per_segment)


def total_step(targets: np.ndarray, world_size: int = 1, average: str = "token") -> StepTotals:
    """Returns the totals of a step whose sequences, over all ranks, have these many targets."""
    samples = int(np.count_nonzero(targets))
    return StepTotals(int(targets.sum()), len(targets), world_size, average, samples)


def count_batches(samples: Samples, layout: RowLayout) -> int:
    """Returns how many batches `pack_step` needs. It can make any larger number exactly."""
    return len(plan_batches(samples.find_items(layout)))


def pack_step(
    samples: Samples,
    layout: RowLayout,
    *,
    min_batches: int = 1,
    make_pixels: Callable[[Segments], dict[str, Tensor] | None] | None = None,
) -> list[PackedBatch]:
    """Packs the samples into batches of at most `layout.seq_len` tokens.

    Args:
        min_batches: The samples are spread over this many. A batch that gets none is filler.
        make_pixels: Gives a batch's pixels, where the samples have images.
    """
    step = total_step(samples.count_targets())
    batches = []
    for placement in plan_batches(samples.find_items(layout), min_batches=min_batches):
        segments = samples.take(placement, layout)
        pixels = make_pixels(segments) if make_pixels else None
        batches.append(assemble(segments, layout, step=step, pixels=pixels))
    return batches


# Reading the user's dicts


def read_samples(
    items: Sequence[Sequence[Sample]], max_tokens: int, share_prefixes: bool, pairs: bool = False
) -> tuple[Samples, RowLayout]:
    """Checks the samples, and returns the arguments of `pack_step`.

    An item is the sequences that stay together, and its index is their doc id. With `pairs`, every
    item is a chosen sequence and a rejected one.
    """
    if operator.index(max_tokens) < 1:
        raise UsageError(f"max_tokens is {max_tokens}. Give 1 or more.")
    doc_ids = [number for number, item in enumerate(items) for _ in item]
    dicts = [sample for item in items for sample in item]
    sequences = list(map(_read_sequence, dicts, doc_ids))
    names = dict.fromkeys([INPUT_IDS.name, *(name for arrays in sequences for name in arrays)])

    per_token = {}
    per_segment = {
        DOC_IDS.name: np.array(doc_ids, np.int64),
        DOC_OFFSETS.name: np.zeros(len(doc_ids), np.int64),
    }
    kept = []
    for name in names:
        column, arrays = _gather_column(name, sequences, doc_ids)
        if column.per == "token":
            per_token[name] = arrays
        else:
            per_segment[name] = np.array(arrays)
        if name not in RESERVED_NAMES:
            kept.append(column)

    features = {WEIGHTS: LOSS_WEIGHTS.name in names, SHARED_PREFIXES: share_prefixes}
    layout = RowLayout(
        seq_len=operator.index(max_tokens),
        align=1,
        max_segments=len(doc_ids),
        pairs=pairs,
        labelled=DESIRABLE.name in names,
        kept=tuple(kept),
        features=frozenset(name for name, is_present in features.items() if is_present),
    )
    starts_item = np.diff(per_segment[DOC_IDS.name], prepend=-1) > 0
    return Samples(per_token, per_segment, starts_item), layout


def _read_sequence(sample: Sample, number: int) -> dict[str, np.ndarray]:
    """Returns a sample's values as arrays, with a loss mask in place of its labels."""
    if not isinstance(sample, Mapping) or INPUT_IDS.name not in sample:
        raise UsageError(f"Sample {number} is no dict with input_ids. Give each sample as one.")
    arrays = {
        name: _to_array(value, name, number)
        for name, value in sample.items()
        if name == INPUT_IDS.name or not isinstance(value, str | None)
    }
    ids = arrays[INPUT_IDS.name]
    if ids.ndim != 1 or not len(ids) or ids.dtype.kind not in "iu":
        raise UsageError(
            f"Sample {number} has input_ids of shape {ids.shape} and type {ids.dtype}. Give a flat "
            "list of one or more whole numbers."
        )
    for name, values in arrays.items():
        if values.ndim and values.shape != ids.shape:
            raise UsageError(
                f"Sample {number} has {len(ids):,} tokens, and `{name}` of shape {values.shape}. "
                "Give one number, or one for each token, those of the prompt included."
            )
    if "attention_mask" in arrays and not arrays["attention_mask"].all():
        raise UsageError(f"Sample {number} has padding, by its attention_mask. Cut that off.")

    if LOSS_WEIGHTS.name in arrays:
        arrays[LOSS_WEIGHTS.name] = np.broadcast_to(arrays[LOSS_WEIGHTS.name], ids.shape)
    names = [name for name in ("labels", LOSS_MASK.name) if name in arrays]
    names = names or [name for name in _OTHER_MASKS if name in arrays]
    if names:
        masks = [_read_mask(name, arrays[name], ids, number) for name in names]
        arrays[LOSS_MASK.name] = reduce(operator.and_, masks)
        arrays.pop("labels", None)
    return arrays


def _read_mask(name: str, values: np.ndarray, ids: np.ndarray, number: int) -> np.ndarray:
    if name == "labels":
        return _mask_of_labels(values, ids, number)
    mask = values != 0
    if (values != mask).any():
        raise UsageError(
            f"Sample {number} has `{name}` with other values than 0 and 1. Give weights as "
            "loss_weights, and ids as labels."
        )
    return np.broadcast_to(mask, ids.shape)


def _mask_of_labels(labels: np.ndarray, ids: np.ndarray, number: int) -> np.ndarray:
    mask = labels != IGNORE
    # A prompt is often most of a sample, and needs no comparing.
    answer = slice(mask.argmax(), None)
    if not labels.ndim or np.count_nonzero(mask[answer] & (labels[answer] != ids[answer])):
        raise UsageError(
            f"Sample {number} has labels that differ from its input_ids. Give them unshifted: "
            f"each is its token's id, or {IGNORE}."
        )
    return np.asarray(mask)


def _to_array(value: Any, name: str, number: int) -> np.ndarray:
    if isinstance(value, Tensor):
        # NumPy has no bfloat16.
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    elif type(value) is list and value and type(value[0]) in (int, float):
        # NumPy takes three times as long to read a list.
        for code in ("q", "d"):
            with suppress(struct.error):
                return np.frombuffer(struct.pack(f"{len(value)}{code}", *value), code)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):  # The list is ragged, or holds tensors.
        array = None
    if array is None or array.dtype.kind not in "biuf":
        raise UsageError(
            f"Sample {number} has `{name}`, which is neither a number nor a list of numbers. "
            "Leave it out: batch.doc_ids lead back to the sample."
        )
    return array


def _gather_column(
    name: str, sequences: list[dict[str, np.ndarray]], doc_ids: list[int]
) -> tuple[Column, list[np.ndarray]]:
    """Returns a column that holds every sequence's values under that name, and those values."""
    known = {column.name: column for column in (LOSS_MASK, LOSS_WEIGHTS, DESIRABLE)}
    known[INPUT_IDS.name] = Column(INPUT_IDS.name, "token", "int64")
    present = [arrays[name] for arrays in sequences if name in arrays]
    if name in known:
        column = known[name]
    elif name in RESERVED_NAMES:
        raise UsageError(f"A batch has `{name}` already. Give that column another name.")
    else:
        kinds = {values.dtype.kind for values in present}
        type_name = "float32" if "f" in kinds else "bool" if kinds == {"b"} else "int64"
        column = Column(name, "token" if present[0].ndim else "segment", type_name)

    ndim = 1 if column.per == "token" else 0
    dtype = np.dtype(column.dtype)
    gathered = []
    for arrays, number in zip(sequences, doc_ids, strict=True):
        values = arrays.get(name)
        if values is None and column.default is not None:
            values = np.full(len(arrays[INPUT_IDS.name]), column.default)
        if values is None or values.ndim != ndim:
            expected = "a number for each token" if ndim else "one number"
            raise UsageError(
                f"Sample {number} does not have {expected} under `{name}`. Give every sample the "
                "same columns, in the same form."
            )
        gathered.append(values.astype(dtype, copy=False))
    return column, gathered
