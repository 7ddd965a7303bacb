"""A batch: rows joined into one flat sequence, with the boundaries that keep segments apart.

`PackedBatch` and `PackedPart` have a method for each library that takes them, whose work is done in
the layers below. `collate` joins batches, and `segment_logprobs` scores a batch's segments.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from packprep.adapters.distributed import (
    megatron_batch,
    megatron_part,
    ring_flash_attn_arguments,
    ulysses_inputs,
)
from packprep.adapters.rows import padded_rows
from packprep.adapters.transformers import batch_inputs, part_inputs
from packprep.attention import masks
from packprep.errors import UsageError
from packprep.formats.columns import COLUMNS, DOC_IDS, IGNORE, SOURCE_IDS
from packprep.formats.manifest import StoredTokenizer
from packprep.images.batch import join_pixels
from packprep.parallel.parts import cut_part
from packprep.prefixes.keys import join_keys
from packprep.tensors import (
    PADDING_DOC,
    BatchTensors,
    PartTensors,
    all_columns,
    batch_keys,
    sealed,
    shifted_labels,
    token_segments,
)


@sealed
@dataclass(frozen=True, kw_only=True, eq=False)
class PackedBatch(BatchTensors):
    """Rows end to end: T tokens in S segments. Padding lies in separate segments.

    Attributes:
        input_ids, position_ids: int64 [T]. Positions start at 0, or after a shared prefix.
        labels: int64 [T], unshifted; -100 at segment starts, masked tokens and padding.
        cu_seqlens, max_seqlen: int32 [S + 1], 0 and then each segment's end; the longest segment,
            with its prefix.
        doc_ids, doc_offsets: int64 [S], each segment's document and offset in it; -1 for padding.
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
        return batch_inputs(self, config)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """`varlen_attention` over this batch, with its shared prefixes, and the same options."""
        # This loads torch's compiler, which takes seconds, and which loading data does not need.
        from packprep.attention.varlen import check_shapes, keyed_attention

        check_shapes(q, k, v, self.cu_seqlens, options.get("sinks"))
        if len(q) != len(self.input_ids):
            raise UsageError(f"q has {len(q):,} tokens, and the batch {len(self.input_ids):,}.")
        masks.check_batch(self, options.get("causal", True), options.get("window"))
        return keyed_attention(q, k, v, self.cu_seqlens, self.max_seqlen, self._keys, **options)

    def as_rows(self) -> dict[str, Tensor]:
        """`input_ids`, `labels`, `position_ids` and `segment_ids`, each int64 [rows, seq_len].

        Each stored row is one row. Its segments are numbered from 1, and padding is segment 0.
        They may share memory with this batch, but with nothing else.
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
        part = cut_part(self, rank, world_size, layout)
        return PackedPart(**vars(part))


@sealed
@dataclass(frozen=True, kw_only=True, eq=False)
class PackedPart(PartTensors):
    """One context-parallel rank's N tokens of a batch. Every rank's part has the same N.

    Attributes:
        input_ids, position_ids: int64 [N], as in the whole batch.
        shift_labels: int64 [N], what each token predicts, or -100.
        num_targets: How many of those labels are not -100.
        token_doc_ids: int64 [N], the index of each token's segment in the batch; -1 for padding.
            It is no doc id, which a pair's sides and a split document's pieces would share.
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

    All must have the same kept columns. The result's `loss_scale` counts only the targets in these
    batches, since only `PackedLoader` knows the rest of a step.
    """
    if not batches or not all(isinstance(batch, PackedBatch) for batch in batches):
        raise UsageError("collate takes a list of one or more rows, such as [ds[0], ds[1]].")
    if len({batch.pairs for batch in batches}) > 1:
        raise UsageError("Some of these rows hold pairs and others do not. Batch them separately.")
    columns, per_token = _join_columns(batches)
    targets = sum(batch.num_targets for batch in batches)

    # The boundaries and the doc ids are so few that NumPy is much quicker for them than torch.
    doc_ids = columns[DOC_IDS.name]
    boundaries = [np.zeros(1, np.int32)]
    row_segments: list[int] = []
    tokens = 0
    for batch in batches:
        boundaries.append(batch.cu_seqlens.cpu().numpy()[1:] + tokens)
        row_segments += batch._rows or [len(batch.doc_ids)]
        tokens += batch.input_ids.numel()

    fields = {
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
        "_rows": tuple(row_segments),
        "_seq_len": max(batch._seq_len for batch in batches),
    }
    if any(batch._keys for batch in batches):
        batch_tokens = [len(batch.input_ids) for batch in batches]
        fields["_keys"] = join_keys(list(map(batch_keys, batches)), batch_tokens)
    pixels = [batch._images for batch in batches if batch._images]
    if pixels:
        fields["_images"] = join_pixels(pixels)
    return PackedBatch._from_columns(columns, fields)


def _join_columns(batches: Sequence[PackedBatch]) -> tuple[dict[str, Tensor], tuple[str, ...]]:
    """Returns the joined columns, and the names of those that are per token."""
    tables = list(map(all_columns, batches))
    per_token = batches[0]._per_token
    same_names = all(table.keys() == tables[0].keys() for table in tables)
    if not same_names or any(batch._per_token != per_token for batch in batches):
        per_token = tuple(dict.fromkeys(name for batch in batches for name in batch._per_token))
        dtypes = {name: values.dtype for table in tables for name, values in table.items()}
        for batch, table in zip(batches, tables, strict=True):
            _add_missing_columns(batch, table, dtypes, per_token)
    return {name: torch.cat([table[name] for table in tables]) for name in tables[0]}, per_token


def _add_missing_columns(
    batch: PackedBatch,
    table: dict[str, Tensor],
    dtypes: dict[str, torch.dtype],
    per_token: tuple[str, ...],
) -> None:
    """Gives the batch's `table` the default of each column that only other batches have."""
    defaults = {column.name: column.default for column in COLUMNS} | {SOURCE_IDS: 0}
    for name, dtype in dtypes.items():
        default = defaults.get(name)
        if name not in table and default is not None:
            is_real = batch.doc_ids != PADDING_DOC
            if name in per_token:
                is_real = is_real[token_segments(batch)]
            table[name] = torch.zeros_like(is_real, dtype=dtype).masked_fill_(is_real, default)
        elif name not in table or (name in per_token) != (name in batch._per_token):
            raise UsageError(
                f"Some of these rows have the column `{name}` and others do not. "
                "Batch them separately."
            )


def _common_tokenizer(batches: Sequence[PackedBatch]) -> StoredTokenizer | None:
    tokenizers = [batch._tokenizer for batch in batches if batch._tokenizer]
    by_vocabulary = {tokenizer.vocab_hash: tokenizer for tokenizer in tokenizers}
    if len(by_vocabulary) > 1:
        names = " and ".join(tokenizer.name for tokenizer in by_vocabulary.values())
        raise UsageError(f"These rows come from different tokenizers: {names}. Build with one.")
    return tokenizers[-1] if tokenizers else None


def segment_logprobs(logits: Tensor, batch: PackedBatch) -> Tensor:
    """[S]: the summed log-probability of each segment's targets; 0 for padding.

    `logits` are the model's for `batch`, unshifted: [T, vocabulary] or [1, T, vocabulary].
    Loss weights do not enter a log-probability.
    """
    tokens = len(batch.labels)
    if logits.shape[:-1] not in ((tokens,), (1, tokens)):
        raise UsageError(
            f"logits are {tuple(logits.shape)}, but the batch has {tokens} tokens. "
            "Pass the model's whole output for this batch, unshifted."
        )
    logits = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    labels = shifted_labels(batch).to(logits.device)
    losses = functional.cross_entropy(logits, labels, ignore_index=IGNORE, reduction="none")
    segments = token_segments(batch).to(logits.device)
    return losses.new_zeros(len(batch.doc_ids)).index_add(0, segments, -losses)
