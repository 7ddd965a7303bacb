"""Batches and parts as Megatron takes them."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from packprep.adapters.supervised import refuse_preferences
from packprep.errors import UsageError
from packprep.formats.columns import IGNORE
from packprep.parallel.layouts import padded_bounds
from packprep.tensors import BatchTensors, PartTensors, refuse_features, shifted_labels


def megatron_batch(batch: BatchTensors) -> dict[str, Any]:
    return _megatron(batch.input_ids, shifted_labels(batch), batch.position_ids, batch)


def megatron_part(part: PartTensors) -> dict[str, Any]:
    if part.layout != "zigzag" and part.world_size > 1:
        raise UsageError(
            f"Megatron would read this {part.layout} part as a zigzag one. Shard with "
            f'layout="zigzag", from a dataset built with --align {2 * part.world_size}.'
        )
    return _megatron(part.input_ids, part.shift_labels, part.position_ids, part.batch)


def _megatron(
    ids: Tensor, labels: Tensor, positions: Tensor, batch: BatchTensors
) -> dict[str, Any]:
    """The offsets are the whole batch's, on every rank."""
    refuse_features(batch, "Megatron")
    refuse_preferences("Megatron", batch.pairs, batch.desirable is not None)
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
