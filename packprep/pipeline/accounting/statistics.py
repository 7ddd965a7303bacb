"""The statistics that the manifest stores and `packprep stats` prints."""

import math
from typing import Any

import numpy as np

from packprep.formats.manifest import ShardInfo
from packprep.pipeline.accounting.histogram import Histogram
from packprep.pipeline.accounting.ledger import Ledger
from packprep.pipeline.options import Options
from packprep.pipeline.runtime.tasks import Receipt

_PADDED_BATCH = 8
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def summarise(
    options: Options,
    ledger: Ledger,
    plans: list[Receipt],
    shards: list[ShardInfo],
    fates: dict[str, int],
    sides: int,
) -> dict[str, Any]:
    rows = sum(shard.rows for shard in shards)
    slots = rows * options.seq_len
    packed = sum(shard.tokens for shard in shards)
    per_row, lengths = Histogram(), ledger.histograms["documents"]
    for plan in plans:
        per_row.merge(plan["per_row"])
    read = sum(fates.values())
    tokens = {name: ledger.tokens[name] for name in ("input", "truncated", "dropped")}
    # The two sides are counted by different stages, from different files.
    if tokens["input"] != packed + tokens["truncated"] + tokens["dropped"]:
        raise AssertionError(f"the token ledger does not balance: {tokens}, {packed} packed")
    return {
        "rows": rows,
        "seq_len": options.seq_len,
        "fill": packed / slots,
        "lower_bound_rows": _lower_bound(options, ledger, plans),
        "segments": sum(shard.segments for shard in shards),
        "documents": {
            "read": read,
            "packed": read - fates["dropped"],
            **{fate: fates[fate] for fate in ("split", "truncated", "dropped")},
        },
        "tokens": {
            "input": tokens["input"],
            "packed": packed,
            "truncated": tokens["truncated"],
            "dropped": tokens["dropped"],
            "targets": sum(shard.targets for shard in shards),
            "alignment_padding": sum(plan["padding"] for plan in plans),
        },
        "drop_reasons": dict(sorted(ledger.drop_reasons.items())),
        "notes": dict(sorted(ledger.notes.items())),
        "documents_per_row": _spread(per_row, 1),
        "segments_per_row": _spread(per_row, sides),
        "document_lengths": {"mean": lengths.mean()}
        | {name: lengths.percentile(percent) for name, percent in _PERCENTILES.items()},
        "seq_len_to_keep": {
            f"{percent}%": ledger.histograms["needed"].percentile(percent) for percent in (99, 100)
        },
        "padding": {
            name: {"slots": padded, "compute_saved": 1 - slots / padded}
            for name, padded in padded_slots(ledger.histograms["segments"], options.seq_len).items()
        },
        "first_rows": plans[0]["first_rows"],
    }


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


def _lower_bound(options: Options, ledger: Ledger, plans: list[Receipt]) -> int:
    if len(plans) == 1:
        return int(plans[0]["lower_bound"])
    # The groups' bounds do not add up to a proof: packing across groups could beat their sum.
    from packprep.binpack.bounds import lower_bound

    sizes, counts = ledger.histograms["items"].arrays()
    capacity = options.seq_len // options.align
    if options.strategy == "concat":
        return -(-int(sizes @ counts) // capacity)
    return int(lower_bound(sizes, counts, capacity, options.max_docs_per_row))


def _spread(counts: Histogram, scale: int) -> dict[str, float]:
    values = {"mean": counts.mean(), "min": counts.percentile(0), "max": counts.percentile(100)}
    return {name: value * scale for name, value in values.items()}
