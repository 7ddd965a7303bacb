"""A batch: rows joined into one flat sequence, with the boundaries that keep segments apart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packprep.adapters.megatron import megatron_batch, megatron_part
from packprep.adapters.ring_flash_attn import ring_flash_attn_arguments
from packprep.adapters.rows import padded_rows
from packprep.adapters.transformers_inputs import model_inputs
from packprep.adapters.transformers_part import part_inputs
from packprep.adapters.ulysses import ulysses_inputs
from packprep.attention import masks
from packprep.attention.varlen import check_shapes, keyed_attention
from packprep.errors import UsageError
from packprep.formats.columns import COLUMNS, DOC_IDS, SOURCE_IDS
from packprep.formats.tokenizer import StoredTokenizer
from packprep.parallel.parts import cut_part
from packprep.tensors import (
    PADDING_DOC,
    BatchTensors,
    Images,
    Keys,
    PartTensors,
    batch_keys,
    stored_columns,
    token_segments,
)


@dataclass(frozen=True, kw_only=True, eq=False)
class PackedBatch(BatchTensors):
    """Rows end to end: T tokens in S segments. Padding forms segments of its own.

    Attributes:
        input_ids, position_ids: int64 [T]. Positions start at 0, or after a shared prefix.
        labels: int64 [T], unshifted; -100 at segment starts, masked tokens and padding.
        cu_seqlens, max_seqlen: int32 [S + 1], 0 and then each segment's end; the longest segment,
            with its prefix.
        doc_ids, doc_offsets: int64 [S], each segment's document and place in it; -1 for padding.
        desirable: bool [S] where the records had a KTO label, or else None.
        loss_weights: float32 [T], aligned with labels, or None. The loss is the sum of weight
            times cross entropy, over the number of targets.
        image_ids: int64 [T], or None. Above 0 at an image's first token, and -1 at its others.
        prefix_lengths: int32 [S], or None. How many tokens a segment shares with an earlier one.
        columns: Each column of --keep-column by name, [S] or [T]; 0 for padding.
        num_targets: How many labels are not -100.
        step_targets, step_segments: Totals of the optimizer step, over `world_size` ranks.
        align: Every real segment starts at a multiple of this, and T is one.
        static_shapes: Whether all of the loader's batches have this one's shapes.
        pairs: Whether real segments come as chosen, rejected.
    """

    def for_transformers(self, config: Any = None) -> dict[str, Any]:
        """Arguments for a prepared transformers model. `config` adapts the positions to it."""
        return model_inputs(self, config)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """`varlen_attention` over this batch, with its shared prefixes, and the same options."""
        check_shapes(q, k, v, self.cu_seqlens, options.get("sinks"))
        if len(q) != len(self.input_ids):
            raise UsageError(f"q has {len(q):,} tokens, and the batch {len(self.input_ids):,}.")
        masks.check_batch(self, options.get("causal", True), options.get("window"))
        return keyed_attention(q, k, v, self.cu_seqlens, self.max_seqlen, self._keys, **options)

    def as_rows(self) -> dict[str, Tensor]:
        """`input_ids`, `labels`, `position_ids` and `segment_ids`, each int64 [rows, seq_len].

        Each stored row is one row. Its segments are numbered from 1, and padding is segment 0.
        """
        return padded_rows(self)

    def for_sdpa(self, *, causal: bool = True, window: int | None = None) -> Tensor:
        """bool [1, 1, T, T], true where a query may see a key: SDPA's `attn_mask`."""
        return masks.sdpa_mask(self, causal, window)

    def for_flex_attention(self, *, causal: bool = True, window: int | None = None) -> Any:
        """The `block_mask` of `flex_attention`."""
        return masks.flex_block_mask(self, causal, window)

    def for_xformers(self, *, causal: bool = True, window: int | None = None) -> Any:
        """The `attn_bias` of xformers' `memory_efficient_attention`."""
        return masks.xformers_bias(self, causal, window)

    def for_megatron(self) -> dict[str, Any]:
        """`tokens`, shifted `labels`, `loss_mask`, `position_ids` and THD `packed_seq_params`."""
        return megatron_batch(self)

    def for_ulysses(self, world_size: int) -> dict[str, Tensor]:
        """What DeepSpeed's Ulysses data adapter cuts into `world_size` slices."""
        return ulysses_inputs(self, world_size)

    def shard(self, rank: int, world_size: int, layout: str = "contiguous") -> "PackedPart":
        """One context-parallel rank's tokens. `layout` is contiguous, ring or zigzag."""
        return PackedPart(**vars(cut_part(self, rank, world_size, layout)))


@dataclass(frozen=True, kw_only=True, eq=False)
class PackedPart(PartTensors):
    """One context-parallel rank's N tokens of a batch. Every rank's part has the same N.

    Attributes:
        input_ids, position_ids: int64 [N], as in the whole batch.
        shift_labels, num_targets: int64 [N], what each token predicts or -100; how many are not.
        token_doc_ids: int64 [N], the index of each token's segment in the batch; -1 for padding.
            Not the record's number, which a pair's sides and a split document's pieces share.
        cu_seqlens, max_seqlen: Where this rank's share of each segment ends; the longest share.
        batch, rank, world_size, layout: What it was cut from, and how.
        shift_weights: float32 [N], the batch's `loss_weights` in step with `shift_labels`, or None.
    """

    batch: PackedBatch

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
        """Arguments for a prepared transformers model."""
        return part_inputs(self, config, group)

    def for_ring_flash_attn(self, *, group: Any = None) -> dict[str, Any]:
        """Keywords for ring-flash-attn's llama3, ring or zigzag varlen function, by the layout."""
        return ring_flash_attn_arguments(self, group)

    def for_megatron(self) -> dict[str, Any]:
        """As `PackedBatch.for_megatron`, already cut for this rank."""
        return megatron_part(self)


def collate(batches: Sequence[PackedBatch]) -> PackedBatch:
    """Joins rows or `batches` end to end. A `collate_fn` for any DataLoader.

        DataLoader(dataset, batch_size=4, collate_fn=packprep.collate)

    All must have the same kept columns. The result's `loss_scale` counts its own targets alone,
    since only `PackedLoader` knows the rest of a step.
    """
    if not batches or not all(isinstance(batch, PackedBatch) for batch in batches):
        raise UsageError("collate takes a list of one or more rows, such as [ds[0], ds[1]].")
    if len({batch.pairs for batch in batches}) > 1:
        raise UsageError("Some of these rows hold pairs and others do not. Batch them separately.")
    each = list(map(stored_columns, batches))
    per_token = batches[0]._per_token
    if any(
        own.keys() != each[0].keys() or batch._per_token != per_token
        for batch, own in zip(batches, each, strict=True)
    ):
        per_token = _fill_in_columns(batches, each)
    columns = {name: torch.cat([own[name] for own in each]) for name in each[0]}
    # In NumPy, whose calls on arrays this small are much the quicker.
    start, boundaries = 0, [np.zeros(1, np.int32)]
    for batch in batches:
        boundaries.append(batch.cu_seqlens.cpu().numpy()[1:] + start)
        start += batch.input_ids.numel()
    doc_ids = columns[DOC_IDS.name]
    targets = sum(batch.num_targets for batch in batches)
    others = {
        "input_ids": torch.cat([batch.input_ids for batch in batches]),
        "labels": torch.cat([batch.labels for batch in batches]),
        "position_ids": torch.cat([batch.position_ids for batch in batches]),
        "cu_seqlens": torch.from_numpy(np.concatenate(boundaries)).to(doc_ids.device),
        "max_seqlen": max(batch.max_seqlen for batch in batches),
        "num_targets": targets,
        "step_targets": targets,
        "step_segments": int(np.count_nonzero(doc_ids.cpu().numpy() != PADDING_DOC)),
        "align": math.gcd(*(batch.align for batch in batches)),
        "pairs": batches[0].pairs,
        "_tokenizer": _common_tokenizer(batches),
        "_per_token": per_token,
        "_rows": tuple(n for batch in batches for n in batch._rows or (len(batch.doc_ids),)),
        "_seq_len": max(batch._seq_len for batch in batches),
        "_keys": _join_keys(batches),
        "_images": _join_images([batch._images for batch in batches if batch._images]),
        "world_size": 1,
        "static_shapes": False,
    }
    return PackedBatch._of(columns, others)


def _fill_in_columns(
    batches: Sequence[PackedBatch], each: list[dict[str, Tensor]]
) -> tuple[str, ...]:
    """Gives `each` the default of a column that only others have. Returns the per-token names."""
    examples = {name: values for own in each for name, values in own.items()}
    per_token = tuple(dict.fromkeys(name for batch in batches for name in batch._per_token))
    defaults = {column.name: column.default for column in COLUMNS} | {SOURCE_IDS: 0}
    for batch, own in zip(batches, each, strict=True):
        for name, example in examples.items():
            if name not in own and (default := defaults.get(name)) is not None:
                real = batch.doc_ids != PADDING_DOC
                real = real[token_segments(batch)] if name in per_token else real
                own[name] = real.to(example.dtype) * example.new_tensor(default)
            elif name not in own or (name in per_token) != (name in batch._per_token):
                raise UsageError(
                    f"Some of these rows have the column `{name}` and others do not. "
                    "Batch them separately."
                )
    return per_token


def _common_tokenizer(batches: Sequence[PackedBatch]) -> StoredTokenizer | None:
    by_hash = {
        batch._tokenizer.vocab_hash: batch._tokenizer for batch in batches if batch._tokenizer
    }
    if len(by_hash) > 1:
        names = " and ".join(tokenizer.name for tokenizer in by_hash.values())
        raise UsageError(f"These rows come from different tokenizers: {names}. Build with one.")
    return next(iter(by_hash.values()), None)


def _join_keys(batches: Sequence[PackedBatch]) -> Keys | None:
    if not any(batch._keys for batch in batches):
        return None
    tokens, keys, places, bounds = 0, 0, [], [batches[0].cu_seqlens[:1]]
    for batch in batches:
        own = batch_keys(batch)
        places.append(own.places[: own.bounds[-1]] + tokens)
        bounds.append(own.bounds[1:] + keys)
        tokens, keys = tokens + len(batch.input_ids), keys + len(places[-1])
    return Keys(torch.cat(places), torch.cat(bounds))


def _join_images(each: list[Images]) -> Images | None:
    if not each:
        return None
    if any(own.processor != each[0].processor for own in each):
        raise UsageError("These rows' images are for different processors. Batch them separately.")
    real = [own.pixels for own in each if not own.blank]
    if not real:
        return each[0]
    pixels = {name: torch.cat([own[name] for own in real]) for name in real[0]}
    return Images(pixels, each[0].processor, blank=False)
