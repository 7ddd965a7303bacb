"""The statistics that the manifest stores and `packprep stats` prints."""

import math
from collections import Counter
from dataclasses import asdict

import numpy as np

from packprep.formats.manifest import ShardInfo
from packprep.formats.statistics import (
    Concatenated,
    ImageCounts,
    InputTotals,
    Padded,
    Spread,
    Statistics,
    StoredTokenCounts,
)
from packprep.pipeline.accounting.histogram import Histogram
from packprep.pipeline.accounting.ledger import (
    MOST_NAMES,
    OTHER_NAMES,
    FateLedger,
    Ledger,
    RowLedger,
    document_counts,
    total_of,
)

_PADDED_BATCH = 8
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def summarise(
    ledger: Ledger,
    rows: RowLedger,
    inputs: dict[str, FateLedger],
    shards: list[ShardInfo],
    *,
    seq_len: int,
    lower_bound: int,
    first_rows: list[list[int]],
    images: ImageCounts | None,
    text: bool,
) -> Statistics:
    tokens, total = ledger.token_counts(rows.shared_tokens), total_of(inputs)
    slots, lengths = rows.rows * seq_len, ledger.document_lengths
    # The two sides are counted by different stages, from different files.
    if tokens.packed != (stored := sum(shard.tokens for shard in shards)):
        raise AssertionError(f"the token ledger does not balance: {tokens}, {stored} stored")
    return Statistics(
        rows=rows.rows,
        seq_len=seq_len,
        fill=tokens.packed / slots,
        lower_bound_rows=lower_bound,
        segments=sum(shard.segments for shard in shards),
        documents=document_counts(total.fates),
        tokens=StoredTokenCounts(
            **asdict(tokens),
            targets=sum(shard.targets for shard in shards),
            alignment_padding=rows.alignment_padding,
            in_split_documents=total.split_tokens,
        ),
        drop_reasons=dict(sorted(ledger.drop_reasons.items())),
        notes=dict(sorted(ledger.notes.items())),
        unread=_commonest(ledger.unread),
        documents_per_row=_spread(rows.documents_per_row),
        segments_per_row=_spread(rows.segments_per_row),
        document_lengths={"mean": lengths.mean()}
        | {name: lengths.percentile(percent) for name, percent in _PERCENTILES.items()},
        seq_len_to_keep={f"{n}%": ledger.needed_lengths.percentile(n) for n in (99, 100)},
        padding={
            name: Padded(padded, compute_saved=1 - slots / padded)
            for name, padded in padded_slots(ledger.segment_lengths, seq_len).items()
        },
        first_rows=first_rows,
        inputs=[
            InputTotals(
                name=name,
                documents=document_counts(own.fates),
                tokens=own.input_tokens,
                lost_tokens=own.input_tokens - own.kept_tokens,
            )
            for name, own in inputs.items()
        ],
        concat=_concatenated(ledger.kept_lengths, seq_len) if text else None,
        images=images,
    )


def _concatenated(documents: Histogram, seq_len: int) -> Concatenated:
    """A document of n tokens has n - 1 places where a row may end, out of every seq_len."""
    sizes, counts = documents.arrays()
    split = counts * np.minimum((sizes - 1) / seq_len, 1)
    return Concatenated(
        rows=-(-int(sizes @ counts) // seq_len),
        split_documents=round(math.fsum(split)),
        tokens_in_split_documents=round(math.fsum(split * sizes)),
    )


def _commonest(unread: Counter[str]) -> dict[str, int]:
    named = [name for name in unread if name != OTHER_NAMES]
    kept = sorted(sorted(named, key=lambda name: (-unread[name], name))[:MOST_NAMES])
    rest = unread.total() - sum(unread[name] for name in kept)
    return {name: unread[name] for name in kept} | ({OTHER_NAMES: rest} if rest else {})


def _spread(counts: Histogram) -> Spread:
    return Spread(counts.mean(), counts.percentile(0), counts.percentile(100))


def padded_slots(segments: Histogram, seq_len: int) -> dict[str, int]:
    """Token slots that the same segments take unpacked, under the two usual ways of padding."""
    sizes, counts = segments.arrays()
    # Under concat, long documents arrive here whole.
    full, rest = int(sizes // seq_len @ counts), sizes % seq_len
    order = np.argsort(rest, kind="stable")
    sizes = np.r_[rest[order], seq_len]
    counts = np.r_[np.where(rest > 0, counts, 0)[order], full]
    total = int(counts.sum())
    batches, tail = divmod(total, _PADDED_BATCH)
    longest = sum(
        rows * _expected_longest(sizes, counts, batch)
        for rows, batch in ((batches * _PADDED_BATCH, _PADDED_BATCH), (tail, tail))
        if rows
    )
    return {"to_seq_len": total * seq_len, f"to_longest_of_{_PADDED_BATCH}": round(longest)}


def _expected_longest(sizes: np.ndarray, counts: np.ndarray, batch: int) -> float:
    """Exact for a batch drawn at random without replacement."""
    no_longer = np.cumsum(counts)
    chance = np.ones(len(sizes))
    for drawn in range(batch):
        chance *= np.maximum(no_longer - drawn, 0) / (no_longer[-1] - drawn)
    return math.fsum(sizes * np.diff(chance, prepend=0))
