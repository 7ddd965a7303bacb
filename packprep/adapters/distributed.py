"""A batch or a part as Megatron, DeepSpeed's Ulysses and ring-flash-attn take it."""

import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from packprep.errors import UsageError
from packprep.formats.columns import IGNORE
from packprep.formats.contents import refuse_contents
from packprep.parallel.parts import group_of_part, padded_bounds, segment_multiple
from packprep.tensors import (
    BatchTensors,
    PartTensors,
    batch_contents,
    pad_to_multiple,
    shifted_labels,
)


def megatron_batch(batch: BatchTensors) -> dict[str, Any]:
    """What Megatron's `get_batch` gives for a whole batch."""
    return _megatron_inputs(batch.input_ids, shifted_labels(batch), batch.position_ids, batch)


def megatron_part(part: PartTensors) -> dict[str, Any]:
    """The same for one rank's tokens. The offsets are the whole batch's, on every rank."""
    if part.layout != "zigzag" and part.world_size > 1:
        raise UsageError(
            f"Megatron would read this {part.layout} part as a zigzag one. Shard with "
            f'layout="zigzag", from a dataset built with --align {2 * part.world_size}.'
        )
    return _megatron_inputs(part.input_ids, part.shift_labels, part.position_ids, part.batch)


def _megatron_inputs(
    ids: Tensor, labels: Tensor, positions: Tensor, batch: BatchTensors
) -> dict[str, Any]:
    refuse_contents("Megatron", batch_contents(batch))
    bounds = batch.cu_seqlens.unique_consecutive()
    padded_offsets = padded_bounds(bounds, batch.align).unique_consecutive()
    # Alignment padding is left out of the real offsets. The padding that fills up a static batch
    # counts as a sequence without targets, because kernels dislike sequences of no tokens.
    is_sequence = bounds[:-1] % batch.align == 0
    real_offsets = functional.pad(bounds.diff()[is_sequence].cumsum(0, dtype=torch.int32), (1, 0))
    max_seqlen = int(padded_offsets.diff().max())
    return {
        "tokens": ids[None],
        "labels": labels[None],
        "loss_mask": (labels != IGNORE).float()[None],
        "position_ids": positions[None],
        "packed_seq_params": _packed_seq_params_class()(
            qkv_format="thd",
            cu_seqlens_q=real_offsets,
            cu_seqlens_kv=real_offsets,
            cu_seqlens_q_padded=padded_offsets,
            cu_seqlens_kv_padded=padded_offsets,
            max_seqlen_q=max_seqlen,
            max_seqlen_kv=max_seqlen,
        ),
    }


def _packed_seq_params_class() -> Any:
    try:
        from megatron.core.packed_seq_params import PackedSeqParams
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "megatron":
            raise
        return SimpleNamespace  # Transformer Engine, used without Megatron, takes the same fields.
    return PackedSeqParams


def ulysses_inputs(batch: BatchTensors, world_size: int) -> dict[str, Tensor]:
    """The ids, positions and labels, padded so that they divide among the ranks."""
    refuse_contents("Ulysses", batch_contents(batch))
    if ulysses_wraps_attention("sdpa"):
        raise UsageError(
            "Ulysses discards the mask by which sdpa keeps documents apart. Call "
            'packprep.prepare(model), and give Ulysses core_attn_implementation="packprep".'
        )
    segment_multiple("contiguous", world_size)  # This refuses a size below 1.
    # DeepSpeed cuts every tensor along its second axis, so positions alone mark the boundaries.
    padded = pad_to_multiple(batch, world_size)
    return {name: getattr(padded, name)[None] for name in ("input_ids", "position_ids", "labels")}


def ulysses_wraps_attention(name: str) -> bool:
    """Whether Ulysses has put its exchange of tokens around that backend of transformers."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and "ulysses" in modeling.ALL_ATTENTION_FUNCTIONS[name].__module__


def ring_flash_attn_arguments(part: PartTensors, group: Any) -> dict[str, Any]:
    """Keywords for the library's llama3, ring or zigzag function, whichever suits the layout."""
    # Its functions default to two-way attention, under which a segment would see its padding.
    common = {"causal": True, "group": group_of_part(part, group)}
    query_bounds = part.cu_seqlens.unique_consecutive()
    max_queries = int(query_bounds.diff().max())
    if part.layout != "contiguous":
        return {"cu_seqlens": query_bounds, "max_seqlen": max_queries, **common}
    # Only the first segment can have keys on earlier ranks, as many as its first position says.
    earlier_keys = int(part.position_ids[0])
    key_bounds = functional.pad(query_bounds[1:] + earlier_keys, (1, 0))
    start = part.rank * len(part.input_ids)
    return {
        "cu_seqlens_q": query_bounds,
        "cu_seqlens_k": key_bounds,
        "max_seqlen_q": max_queries,
        "max_seqlen_k": int(key_bounds.diff().max()),
        "heads_k_stride": 1,
        "local_k_slice": slice(start - earlier_keys, start + len(part.input_ids)),
        **common,
    }
