"""A batch: rows joined into one flat sequence, with the boundaries that keep segments apart."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from packprep.errors import UsageError
from packprep.loader import masks

if TYPE_CHECKING:
    from packprep.loader.part import PackedPart

IGNORE = -100
PADDING_DOC = -1


# Not a dict: trainers drop a dict's unknown keys, and the boundaries would go with them.
@dataclass(frozen=True, kw_only=True, eq=False)
class PackedBatch:
    """T tokens in S segments. Padding forms segments of its own, so every token is covered."""

    input_ids: Tensor  # int64 [T]
    labels: Tensor  # int64 [T], unshifted; -100 at segment starts, masked tokens and padding
    position_ids: Tensor  # int64 [T], from 0 in each segment
    cu_seqlens: Tensor  # int32 [S + 1], from 0 to T
    max_seqlen: int
    doc_ids: Tensor  # int64 [S], -1 for padding
    desirable: Tensor | None  # bool [S], where the records had a KTO label
    num_targets: int
    # Totals of the optimizer step, over all its ranks and batches. Without a loader, this batch's.
    step_targets: int
    step_segments: int
    world_size: int = 1
    # Every real segment starts at a multiple of this, and T is one.
    align: int = 1
    static_shapes: bool = False
    # Whether real segments come as chosen, rejected.
    pairs: bool = False

    @property
    def loss_scale(self) -> float:
        """Times this batch's summed loss, gives the step's mean once ranks average gradients."""
        return self.world_size / max(self.step_targets, 1)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "PackedBatch":
        device = torch.device(device)  # Refuses a dtype, which would round the ids.
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "PackedBatch":
        return self._map(Tensor.pin_memory)

    def for_transformers(self, config: Any = None) -> dict[str, Any]:
        """Arguments for a transformers model. `config` adapts the positions to that model."""
        from packprep.loader.transformers_inputs import model_inputs

        return model_inputs(self, config)

    def for_sdpa(self, *, causal: bool = True, window: int | None = None) -> Tensor:
        """bool [1, 1, T, T], true where a query may see a key: SDPA's `attn_mask`."""
        return masks.sdpa_mask(token_segments(self), causal, window)

    def for_flex_attention(self, *, causal: bool = True, window: int | None = None) -> Any:
        """The `block_mask` of `flex_attention`."""
        return masks.flex_block_mask(token_segments(self), causal, window)

    def for_xformers(self, *, causal: bool = True, window: int | None = None) -> Any:
        """The `attn_bias` of xformers' `memory_efficient_attention`."""
        return masks.xformers_bias(self.cu_seqlens, causal, window)

    def for_megatron(self) -> dict[str, Any]:
        """`tokens`, shifted `labels`, `loss_mask`, `position_ids` and THD `packed_seq_params`."""
        from packprep.loader.parallel_inputs import megatron_batch

        return megatron_batch(self)

    def for_ulysses(self, world_size: int) -> dict[str, Tensor]:
        """What DeepSpeed's Ulysses data adapter cuts into `world_size` slices."""
        from packprep.loader.parallel_inputs import ulysses_inputs

        return ulysses_inputs(self, world_size)

    def shard(self, rank: int, world_size: int, layout: str = "contiguous") -> "PackedPart":
        """One context-parallel rank's tokens. `layout` is contiguous, ring or zigzag."""
        from packprep.loader.part import shard

        return shard(self, rank, world_size, layout)

    def _map(self, change: Callable[[Tensor], Tensor]) -> "PackedBatch":
        changed: dict[str, Any] = {
            name: change(value) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        return replace(self, **changed)


def token_segments(batch: PackedBatch) -> Tensor:
    """int32 [T]: the index of each token's segment."""
    tokens = torch.arange(len(batch.input_ids), dtype=torch.int32, device=batch.input_ids.device)
    return torch.searchsorted(batch.cu_seqlens[1:], tokens, right=True, out_int32=True)


def shifted_labels(batch: PackedBatch) -> Tensor:
    """int64 [T]: what each token predicts."""
    return batch.labels.roll(-1)  # The first label, which comes round to the end, is -100.


def collate(batches: Sequence[PackedBatch]) -> PackedBatch:
    """Joins rows or batches end to end. A `collate_fn` for any DataLoader."""
    if not batches or not all(isinstance(batch, PackedBatch) for batch in batches):
        raise UsageError("collate takes a list of one or more rows, such as [ds[0], ds[1]].")
    labelled = [batch.desirable for batch in batches if batch.desirable is not None]
    if 0 < len(labelled) < len(batches):
        raise UsageError(
            "Some of these rows have `desirable` labels and others do not. Batch them separately."
        )
    start, boundaries = 0, [batches[0].cu_seqlens[:1]]
    for batch in batches:
        boundaries.append(batch.cu_seqlens[1:] + start)
        start += len(batch.input_ids)
    doc_ids = torch.cat([batch.doc_ids for batch in batches])
    targets = sum(batch.num_targets for batch in batches)
    return PackedBatch(
        input_ids=torch.cat([batch.input_ids for batch in batches]),
        labels=torch.cat([batch.labels for batch in batches]),
        position_ids=torch.cat([batch.position_ids for batch in batches]),
        cu_seqlens=torch.cat(boundaries),
        max_seqlen=max(batch.max_seqlen for batch in batches),
        doc_ids=doc_ids,
        desirable=torch.cat(labelled) if labelled else None,
        num_targets=targets,
        step_targets=targets,
        step_segments=int((doc_ids != PADDING_DOC).sum()),
        align=math.gcd(*(batch.align for batch in batches)),
        pairs=any(batch.pairs for batch in batches),
    )
