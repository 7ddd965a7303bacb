"""One context-parallel rank's share of a batch."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from packprep.errors import UsageError
from packprep.loader.batch import IGNORE, PADDING_DOC, PackedBatch, shifted_labels
from packprep.loader.layouts import chunk_order, misaligned, padded_bounds, segment_multiple


@dataclass(frozen=True, kw_only=True, eq=False)
class PackedPart:
    """N tokens of a batch. Every rank's part has the same N."""

    input_ids: Tensor  # int64 [N]
    position_ids: Tensor  # int64 [N], as in the whole batch
    shift_labels: Tensor  # int64 [N], what each token predicts, or -100
    # int64 [N], the index of each token's segment in the batch, or -1 for padding. Not the record's
    # number, which a pair's sides and a split document's pieces share.
    token_doc_ids: Tensor
    cu_seqlens: Tensor  # int32, from 0 to N: where this rank's share of each segment ends
    max_seqlen: int
    num_targets: int
    batch: PackedBatch
    rank: int
    world_size: int
    layout: str
    # int64 [world_size * N]: the places in the batch of every rank's tokens, rank by rank.
    _order: Tensor
    # The ranks' process group, where a loader took it from a mesh.
    _group: Any = None

    @property
    def loss_scale(self) -> float:
        """Times this part's summed loss, gives the step's mean once ranks average gradients."""
        return self.batch.loss_scale * self.world_size

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "PackedPart":
        device = torch.device(device)
        return self._map(lambda held: held.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "PackedPart":
        return self._map(lambda held: held.pin_memory())

    def unshard(self, outputs: Sequence[Tensor]) -> Tensor:
        """Every rank's [N, ...] values, in rank order, as [T, ...] in the batch's order."""
        tokens = len(self.input_ids)
        shapes = [tuple(output.shape) for output in outputs]
        if [shape[:1] for shape in shapes] != [(tokens,)] * self.world_size:
            raise UsageError(
                f"unshard takes {self.world_size} tensors, one from each rank, of {tokens} tokens "
                f"along the first axis. It got {shapes[:8]}."
            )
        joined = torch.cat(list(outputs))
        whole = torch.empty_like(joined).index_copy(0, self._order.to(joined.device), joined)
        return whole[: len(self.batch.input_ids)]

    def for_transformers(self, config: Any = None, *, group: Any = None) -> dict[str, Any]:
        """Arguments for a transformers model with `attn_implementation="packprep"`."""
        from packprep.loader.transformers_part import part_inputs

        return part_inputs(self, config, group)

    def for_ring_flash_attn(self, *, group: Any = None) -> dict[str, Any]:
        """Keywords for ring-flash-attn's llama3, ring or zigzag varlen function, by the layout."""
        from packprep.loader.parallel_inputs import ring_flash_attn_arguments

        return ring_flash_attn_arguments(self, group)

    def for_megatron(self) -> dict[str, Any]:
        """As `PackedBatch.for_megatron`, already cut for this rank."""
        from packprep.loader.parallel_inputs import megatron_part

        return megatron_part(self)

    def _map(self, change: Callable[[Any], Any]) -> "PackedPart":
        held = (item for item in vars(self).items() if isinstance(item[1], Tensor | PackedBatch))
        return replace(self, **{name: change(value) for name, value in held})


def shard(batch: PackedBatch, rank: int, world_size: int, layout: str) -> PackedPart:
    multiple = segment_multiple(layout, world_size)
    if not 0 <= operator.index(rank) < world_size:
        raise UsageError(f"rank is {rank}, but must be from 0 to world_size - 1, {world_size - 1}.")
    if layout == "contiguous":
        whole = pad_to_multiple(batch, world_size)
        tokens = len(whole.input_ids) // world_size
        order = torch.arange(len(whole.input_ids), device=batch.input_ids.device)
        bounds = (whole.cu_seqlens - rank * tokens).clamp(0, tokens)
        most = min(whole.max_seqlen, tokens)
    else:
        whole, tokens = batch, len(batch.input_ids) // world_size
        bounds = padded_bounds(batch.cu_seqlens, batch.align)
        if (bounds % multiple).any():
            raise misaligned(layout, world_size, batch.align)
        order, bounds = chunk_order(bounds, layout, world_size), bounds // world_size
        most = (batch.max_seqlen + -batch.max_seqlen % batch.align) // world_size
    if not batch.static_shapes:  # Some kernels fail on empty segments.
        bounds = bounds.unique_consecutive()
        most = int(bounds.diff().max())

    own = order[rank * tokens : (rank + 1) * tokens]
    segments = torch.searchsorted(whole.cu_seqlens[1:], own, right=True)
    labels = shifted_labels(whole)[own]
    return PackedPart(
        input_ids=whole.input_ids[own],
        position_ids=whole.position_ids[own],
        shift_labels=labels,
        token_doc_ids=segments.masked_fill(whole.doc_ids[segments] == PADDING_DOC, PADDING_DOC),
        cu_seqlens=bounds,
        max_seqlen=most,
        num_targets=int((labels != IGNORE).sum()),
        batch=batch,
        rank=rank,
        world_size=world_size,
        layout=layout,
        _order=order,
    )


def pad_to_multiple(batch: PackedBatch, multiple: int) -> PackedBatch:
    """The batch, with a last segment of padding if its length needs one."""
    tokens = len(batch.input_ids)
    extra = -tokens % multiple
    if not extra:
        return batch
    counting = torch.arange(extra, device=batch.position_ids.device)
    return replace(
        batch,
        input_ids=functional.pad(batch.input_ids, (0, extra)),
        labels=functional.pad(batch.labels, (0, extra), value=IGNORE),
        position_ids=torch.cat([batch.position_ids, counting]),
        cu_seqlens=functional.pad(batch.cu_seqlens, (0, 1), value=tokens + extra),
        max_seqlen=max(batch.max_seqlen, extra),
        doc_ids=functional.pad(batch.doc_ids, (0, 1), value=PADDING_DOC),
        desirable=None if batch.desirable is None else functional.pad(batch.desirable, (0, 1)),
        align=1,
    )
