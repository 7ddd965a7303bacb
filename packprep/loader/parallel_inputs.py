"""Batches and parts as ring-flash-attn, DeepSpeed's Ulysses and Megatron take them."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from packprep.errors import UsageError
from packprep.loader.batch import IGNORE, PackedBatch, shifted_labels
from packprep.loader.layouts import padded_bounds, segment_multiple
from packprep.loader.parallel_attention import process_group
from packprep.loader.part import PackedPart, pad_to_multiple


def ring_flash_attn_arguments(part: PackedPart, group: Any) -> dict[str, Any]:
    # Its functions default to two-way attention, under which a segment would see its padding.
    common = {"causal": True, "group": process_group(part, group)}
    queries = part.cu_seqlens.unique_consecutive()
    longest = int(queries.diff().max())
    if part.layout != "contiguous":
        return {"cu_seqlens": queries, "max_seqlen": longest, **common}
    # Only the first segment can have keys on earlier ranks, as many as its first position says.
    earlier, start = int(part.position_ids[0]), part.rank * len(part.input_ids)
    keys = functional.pad(queries[1:] + earlier, (1, 0))
    return {
        "cu_seqlens_q": queries,
        "cu_seqlens_k": keys,
        "max_seqlen_q": longest,
        "max_seqlen_k": int(keys.diff().max()),
        "heads_k_stride": 1,
        "local_k_slice": slice(start - earlier, start + len(part.input_ids)),
        **common,
    }


def ulysses_inputs(batch: PackedBatch, world_size: int) -> dict[str, Tensor]:
    # DeepSpeed cuts every tensor along its second axis, so positions alone mark the boundaries.
    segment_multiple("contiguous", world_size)
    whole = pad_to_multiple(batch, world_size)
    return {name: getattr(whole, name)[None] for name in ("input_ids", "position_ids", "labels")}


def megatron_batch(batch: PackedBatch) -> dict[str, Any]:
    return _megatron(batch.input_ids, shifted_labels(batch), batch.position_ids, batch)


def megatron_part(part: PackedPart) -> dict[str, Any]:
    if part.layout != "zigzag" and part.world_size > 1:
        raise UsageError(
            f"Megatron would read this {part.layout} part as a zigzag one. Shard with "
            f'layout="zigzag", from a dataset built with --align {2 * part.world_size}.'
        )
    return _megatron(part.input_ids, part.shift_labels, part.position_ids, part.batch)


def _megatron(ids: Tensor, labels: Tensor, positions: Tensor, batch: PackedBatch) -> dict[str, Any]:
    """The offsets are the whole batch's, on every rank."""
    bounds = batch.cu_seqlens.unique_consecutive()
    padded = padded_bounds(bounds, batch.align).unique_consecutive()
    # Filler counts as a real sequence without targets: kernels dislike sequences of no tokens.
    lengths = bounds.diff()[bounds[:-1] % batch.align == 0]
    real = functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    longest = int(padded.diff().max())
    return {
        "tokens": ids[None],
        "labels": labels[None],
        "loss_mask": (labels != IGNORE).float()[None],
        "position_ids": positions[None],
        "packed_seq_params": _packed_seq_params()(
            qkv_format="thd",
            cu_seqlens_q=real,
            cu_seqlens_kv=real,
            cu_seqlens_q_padded=padded,
            cu_seqlens_kv_padded=padded,
            max_seqlen_q=longest,
            max_seqlen_kv=longest,
        ),
    }


def _packed_seq_params() -> Any:
    try:
        from megatron.core.packed_seq_params import PackedSeqParams
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "megatron":
            raise
        return SimpleNamespace  # Transformer Engine alone takes the same fields.
    return PackedSeqParams
