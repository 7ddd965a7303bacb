"""A batch's tensors, and a part's. `PackedBatch` and `PackedPart` add the methods for libraries."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from packprep.errors import UsageError
from packprep.formats.columns import (
    COLUMNS,
    DOC_IDS,
    DOC_OFFSETS,
    IGNORE,
    IMAGES,
    SHARED_PREFIXES,
    SOURCE_IDS,
    WEIGHTS,
)
from packprep.formats.tokenizer import StoredTokenizer

PADDING_DOC = DOC_IDS.padding
# What a column holds where a batch is padded. Any other column holds 0.
PADDING = {column.name: column.padding for column in COLUMNS}


class _Movable:
    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """A copy with every tensor on `device`."""
        device = torch.device(device)  # Refuses a dtype, which would round the ids.
        return self._map(lambda held: held.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """A copy with every tensor in pinned memory."""
        return self._map(lambda held: held.pin_memory())

    def _map(self: Any, change: Callable[[Any], Any]) -> Any:
        def changed(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: changed(own) for name, own in value.items()}
            return change(value) if isinstance(value, Tensor | _Movable) else value

        return replace(self, **{name: changed(value) for name, value in vars(self).items()})


@dataclass(frozen=True, eq=False)
class Keys(_Movable):
    """The tokens that each segment attends to, where some lie outside it.

        tokens    a b c | d e        the second segment has the prefix a b
        places    0 1 2 | 0 1 3 4
        bounds    0       3       7

    Under static shapes `places` runs on past the last bound, with the value T.
    """

    places: Tensor  # int64 [K]
    bounds: Tensor  # int32 [S + 1]


@dataclass(frozen=True, eq=False)
class Images(_Movable):
    """What the processor made of a batch's images."""

    pixels: dict[str, Tensor]
    processor: dict[str, Any]
    # The batch has no image, and the pixels are of a stand-in that keeps the ranks in step.
    blank: bool


# Not a dict: trainers drop a dict's unknown keys, and the boundaries would go with them.
@dataclass(frozen=True, kw_only=True, eq=False)
class BatchTensors(_Movable):
    """`PackedBatch` says what each field holds."""

    input_ids: Tensor
    labels: Tensor
    position_ids: Tensor
    cu_seqlens: Tensor
    max_seqlen: int
    doc_ids: Tensor
    doc_offsets: Tensor = None  # type: ignore[assignment]
    desirable: Tensor | None = None
    loss_weights: Tensor | None = None
    image_ids: Tensor | None = None
    prefix_lengths: Tensor | None = None
    columns: dict[str, Tensor] = field(default_factory=dict)
    num_targets: int
    step_targets: int
    step_segments: int
    world_size: int = 1
    align: int = 1
    static_shapes: bool = False
    pairs: bool = False
    # The columns that are [T]. Shapes cannot tell, since T may equal S.
    _per_token: tuple[str, ...] = ()
    # How many segments each stored row has here, padding included, and the most tokens of a row.
    _rows: tuple[int, ...] = ()
    _seq_len: int = 0
    _source_ids: Tensor | None = None
    _keys: Keys | None = None
    _images: Images | None = None
    _tokenizer: StoredTokenizer | None = None

    def __post_init__(self) -> None:
        if self.doc_offsets is None:  # The batch was made by hand.
            vars(self)["doc_offsets"] = torch.full_like(self.doc_ids, DOC_OFFSETS.padding)

    @classmethod
    def _of(cls, stored: dict[str, Tensor], others: dict[str, Any]) -> Self:
        """Undoes `stored_columns`. It skips __init__, which takes a tenth of a batch's time."""
        batch = object.__new__(cls)
        own = vars(batch)
        own.update(others)
        own["columns"] = kept = {}
        for name, values in stored.items():
            if name in _FIELDS:
                own[_FIELDS[name]] = values
            else:
                kept[name] = values
        return batch

    @property
    def loss_scale(self) -> float:
        """Times this batch's summed loss, gives the step's mean once ranks average gradients."""
        return self.world_size / max(self.step_targets, 1)

    @property
    def source_ids(self) -> Tensor:
        """int64 [S]: the index in a mix of each segment's dataset, or else 0; -1 for padding."""
        sources = 0 if self._source_ids is None else self._source_ids
        return torch.where(self.doc_ids == PADDING_DOC, self.doc_ids, sources)

    @property
    def pixels(self) -> dict[str, Tensor] | None:
        """The processor's outputs for the batch's images, in order. None for a dataset of text."""
        if self._images is None:
            return None
        count = 0 if self._images.blank else None
        return {name: own[:count] for name, own in self._images.pixels.items()}


@dataclass(frozen=True, kw_only=True, eq=False)
class PartTensors(_Movable):
    """`PackedPart` says what each field holds."""

    input_ids: Tensor
    position_ids: Tensor
    shift_labels: Tensor
    token_doc_ids: Tensor
    cu_seqlens: Tensor
    max_seqlen: int
    num_targets: int
    batch: BatchTensors
    rank: int
    world_size: int
    layout: str
    # int64 [world_size * N]: the places in the batch of every rank's tokens, rank by rank.
    _order: Tensor
    # The ranks' process group, where a loader took it from a mesh.
    _group: Any = None

    @property
    def columns(self) -> dict[str, Tensor]:
        """The batch's. One that is per token is cut to [N], in step with `input_ids`."""
        return self._cut_columns(shift=0)

    @property
    def shift_columns(self) -> dict[str, Tensor]:
        """As `columns`, but in step with `shift_labels`: each token has the value of the next."""
        return self._cut_columns(shift=1)

    @property
    def shift_weights(self) -> Tensor | None:
        """float32 [N]: the batch's `loss_weights` in step with `shift_labels`, or None."""
        weights = self.batch.loss_weights
        return None if weights is None else self._cut(weights, shift=1)

    def _cut_columns(self, shift: int) -> dict[str, Tensor]:
        return {
            name: self._cut(own, shift) if _is_per_token(self.batch, name, own) else own
            for name, own in self.batch.columns.items()
        }

    def _cut(self, values: Tensor, shift: int) -> Tensor:
        places = self._order.view(self.world_size, -1)[self.rank] + shift
        return functional.pad(values, (0, self.world_size))[places]

    @property
    def loss_scale(self) -> float:
        """Times this part's summed loss, gives the step's mean once ranks average gradients."""
        return self.batch.loss_scale * self.world_size


# The columns that have a field of their own, and its name
_FIELDS = {own.name: own.name for own in fields(BatchTensors) if own.name in PADDING}
_FIELDS[SOURCE_IDS] = "_source_ids"
del _FIELDS["input_ids"]


def _is_per_token(batch: BatchTensors, name: str, values: Tensor) -> bool:
    """A column that the user has added is known by its length."""
    return name in batch._per_token or len(values) == len(batch.input_ids) != len(batch.doc_ids)


def stored_columns(batch: BatchTensors) -> dict[str, Tensor]:
    """All that the batch carries beside its ids and labels, whether as a field or in `columns`."""
    own = ((name, getattr(batch, attribute)) for name, attribute in _FIELDS.items())
    return {name: values for name, values in own if values is not None} | batch.columns


def features(batch: BatchTensors) -> list[str]:
    """What the batch holds that a loss would be wrong without."""
    held = ((IMAGES, batch._images), (SHARED_PREFIXES, batch._keys), (WEIGHTS, batch.loss_weights))
    return [name for name, own in held if own is not None]


_WAYS_OUT = {
    IMAGES: "Train on whole batches, with packprep.prepare(model) and batch.for_transformers.",
    SHARED_PREFIXES: "Repack the dataset without --share-prefixes.",
    WEIGHTS: 'Use a prepared model, or a dataset without weights and average="token".',
}


def refuse_features(batch: BatchTensors, taker: str, *, but: tuple[str, ...] = ()) -> None:
    for name in features(batch):
        if name not in but:
            raise UsageError(
                f"{taker} cannot take this batch's {name.replace('_', ' ')}. {_WAYS_OUT[name]}"
            )


def holds_preferences(batch: BatchTensors) -> bool:
    """Whether some of its answers may be rejected or undesirable ones."""
    return batch.pairs or batch.desirable is not None


def token_segments(batch: BatchTensors) -> Tensor:
    """int32 [T]: the index of each token's segment."""
    tokens = torch.arange(len(batch.input_ids), dtype=torch.int32, device=batch.input_ids.device)
    return torch.searchsorted(batch.cu_seqlens[1:], tokens, right=True, out_int32=True)


def batch_keys(batch: BatchTensors) -> Keys:
    """Also of a batch without shared prefixes, where each segment's keys are its own tokens."""
    if batch._keys is not None:
        return batch._keys
    return Keys(torch.arange(len(batch.input_ids), device=batch.input_ids.device), batch.cu_seqlens)


def sequence_places(batch: BatchTensors) -> list[Tensor]:
    """For each segment, the places of its whole sequence: any shared prefix, then its own."""
    keys = batch_keys(batch)
    return [keys.places[start:stop] for start, stop in pairwise(keys.bounds.tolist())]


def shifted_labels(batch: BatchTensors) -> Tensor:
    """int64 [T]: what each token predicts."""
    return batch.labels.roll(-1)  # The first label, which comes round to the end, is -100.


def pad_to_multiple(batch: BatchTensors, multiple: int) -> BatchTensors:
    """The batch, with a last segment of padding if its length needs one."""
    tokens = len(batch.input_ids)
    extra = -tokens % multiple
    if not extra:
        return batch
    counting = torch.arange(extra, device=batch.position_ids.device)
    columns = stored_columns(batch)
    for name, own in columns.items():
        added = extra if _is_per_token(batch, name, own) else 1
        columns[name] = functional.pad(own, (0, added), value=PADDING.get(name))
    changed = {
        "input_ids": functional.pad(batch.input_ids, (0, extra)),
        "labels": functional.pad(batch.labels, (0, extra), value=IGNORE),
        "position_ids": torch.cat([batch.position_ids, counting]),
        "cu_seqlens": functional.pad(batch.cu_seqlens, (0, 1), value=tokens + extra),
        "max_seqlen": max(batch.max_seqlen, extra),
        "align": 1,
    }
    return BatchTensors._of(columns, vars(batch) | changed)
