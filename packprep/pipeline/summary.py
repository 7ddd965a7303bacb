"""What a finished build says of itself: the statistics in its manifest, and its warnings.

    12 of 300 documents (9,120 tokens) were dropped: 12 too long. documents.parquet lists each.
    --seq-len 3072 would keep 99% of the documents whole, and --seq-len 9005 100%.

The warnings follow from the statistics alone, so a build that finds its output up to date gives
the same ones.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

import numpy as np

from packprep.formats.manifest import DOCUMENTS
from packprep.formats.statistics import (
    CAPPED,
    EXCLUDED,
    FILTERED,
    SEEN,
    ConcatEstimate,
    InputTotals,
    PaddingCost,
    Spread,
    Statistics,
    StoredTokenCounts,
    list_reasons,
)
from packprep.pipeline.ledger import (
    LENGTH_REASONS,
    MOST_NAMES,
    OTHER_NAMES,
    TYPED_CONTROLS,
    Histogram,
    InputLedger,
    Ledger,
)
from packprep.pipeline.options import Options
from packprep.pipeline.stages.encode import EncodedInput
from packprep.pipeline.stages.pack import PackedGroup, fewest_rows, row_ledger
from packprep.pipeline.stages.write import WrittenFiles
from packprep.prefixes.sharing import BLOCK_TOKENS

# Packing is compared with padding to the longest sequence in batches of this size.
_PADDED_BATCH_SIZE = 8
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def compute_statistics(
    encoded: EncodedInput, groups: list[PackedGroup], written: WrittenFiles, is_text: bool
) -> Statistics:
    """Returns the statistics of one dataset, from what its three stages have counted."""
    ledger = encoded.ledger
    seq_len = encoded.options.seq_len
    rows = row_ledger(groups)
    slots = rows.rows * seq_len
    all_inputs = InputLedger.sum(written.inputs.values())
    tokens = ledger.token_counts(rows.shared_tokens)
    # Different stages counted these two numbers from different files, so this is a real check.
    stored_tokens = sum(shard.tokens for shard in written.shards)
    if tokens.packed != stored_tokens:
        raise AssertionError(f"the token ledger does not balance: {tokens}, {stored_tokens} stored")

    return Statistics(
        rows=rows.rows,
        seq_len=seq_len,
        fill=tokens.packed / slots,
        lower_bound_rows=fewest_rows(groups, ledger, encoded.options),
        segments=sum(shard.segments for shard in written.shards),
        documents=all_inputs.document_counts(),
        tokens=StoredTokenCounts(
            **asdict(tokens),
            targets=sum(shard.targets for shard in written.shards),
            alignment_padding=rows.alignment_padding,
            in_split_documents=all_inputs.tokens_in_split_documents,
        ),
        drop_reasons=dict(sorted(ledger.drop_reasons.items())),
        notes=dict(sorted(ledger.notes.items())),
        unread=_commonest_names(ledger.unread),
        documents_per_row=_spread(rows.documents_per_row),
        segments_per_row=_spread(rows.segments_per_row),
        document_lengths=_mean_and_percentiles(ledger.document_lengths),
        seq_len_to_keep={f"{n}%": ledger.needed_lengths.percentile(n) for n in (99, 100)},
        padding={
            name: PaddingCost(padded, compute_saved=1 - slots / padded)
            for name, padded in padded_slots(ledger.segment_lengths, seq_len).items()
        },
        first_rows=groups[0].receipt.first_rows,
        inputs=[_input_totals(name, counts) for name, counts in written.inputs.items()],
        concat=_estimate_concat(ledger.kept_lengths, seq_len) if is_text else None,
        images=written.images,
    )


def _commonest_names(unread: Counter[str]) -> dict[str, int]:
    names = sorted(unread.keys() - {OTHER_NAMES}, key=lambda name: (-unread[name], name))
    counts = {name: unread[name] for name in sorted(names[:MOST_NAMES])}
    rest = unread.total() - sum(counts.values())
    if rest:
        counts[OTHER_NAMES] = rest
    return counts


def _spread(counts: Histogram) -> Spread:
    return Spread(mean=counts.mean(), min=counts.percentile(0), max=counts.percentile(100))


def _mean_and_percentiles(lengths: Histogram) -> dict[str, float]:
    percentiles = {name: lengths.percentile(percent) for name, percent in _PERCENTILES.items()}
    return {"mean": lengths.mean(), **percentiles}


def _input_totals(name: str, counts: InputLedger) -> InputTotals:
    return InputTotals(
        name=name,
        documents=counts.document_counts(),
        tokens=counts.input_tokens,
        lost_tokens=counts.input_tokens - counts.kept_tokens,
    )


def _estimate_concat(document_lengths: Histogram, seq_len: int) -> ConcatEstimate:
    """A row ends every seq_len tokens, and a document of n tokens has n - 1 places to be cut."""
    lengths, counts = document_lengths.arrays()
    split_documents = counts * np.minimum((lengths - 1) / seq_len, 1)
    return ConcatEstimate(
        rows=math.ceil(int(lengths @ counts) / seq_len),
        split_documents=round(math.fsum(split_documents)),
        tokens_in_split_documents=round(math.fsum(split_documents * lengths)),
    )


def padded_slots(segment_lengths: Histogram, seq_len: int) -> dict[str, int]:
    """Returns the slots that these segments would take unpacked, under two ways of padding."""
    # Under concat a long document is still whole here, so cut it into full rows and a remainder.
    lengths, counts = segment_lengths.arrays()
    full_rows, remainders = np.divmod(lengths, seq_len)
    order = np.argsort(remainders, kind="stable")
    remainder_counts = np.where(remainders > 0, counts, 0)
    counts = np.append(remainder_counts[order], full_rows @ counts)
    lengths = np.append(remainders[order], seq_len)

    sequences = int(counts.sum())
    in_last_batch = sequences % _PADDED_BATCH_SIZE
    in_full_batches = sequences - in_last_batch
    to_longest = 0.0
    if in_full_batches:
        to_longest += in_full_batches * _expected_longest(lengths, counts, _PADDED_BATCH_SIZE)
    if in_last_batch:
        to_longest += in_last_batch * _expected_longest(lengths, counts, in_last_batch)
    return {
        "to_seq_len": sequences * seq_len,
        f"to_longest_of_{_PADDED_BATCH_SIZE}": round(to_longest),
    }


def _expected_longest(lengths: np.ndarray, counts: np.ndarray, batch_size: int) -> float:
    """The mean of the greatest length in a batch that is drawn at random, without replacement."""
    no_longer = np.cumsum(counts)
    chance_of_no_longer = np.ones(len(lengths))
    for drawn in range(batch_size):
        chance_of_no_longer *= np.maximum(no_longer - drawn, 0) / (no_longer[-1] - drawn)
    return math.fsum(lengths * np.diff(chance_of_no_longer, prepend=0))


def closing_warnings(stats: Statistics, options: Options) -> Iterator[str]:
    """Yields a warning for all that a build has lost, or has read in a surprising way."""
    documents, tokens = stats.documents, stats.tokens
    if documents.dropped:
        yield (
            f"{documents.dropped:,} of {documents.read:,} documents "
            f"({tokens.dropped:,} tokens) were dropped: {list_reasons(stats.drop_reasons)}. "
            f"{DOCUMENTS} lists each."
        )
    if stats.has_cut_documents:
        yield (
            f"{documents.truncated:,} of {documents.read:,} documents were truncated, "
            f"losing {tokens.truncated:,} tokens."
        )
    if needs_longer_rows(stats):
        yield _length_advice(stats.seq_len_to_keep["99%"], stats.seq_len_to_keep["100%"], options)

    advice = {TYPED_CONTROLS: _typed_controls_advice(options)}
    read = documents.read + stats.held_out
    for note, count in stats.notes.items():
        yield f"{count:,} of {read:,} documents: {note}.{advice.get(note, '')}"

    if options.share_prefixes and not tokens.shared:
        yield (
            "--share-prefixes found nothing to share. It shares only tokens before a first target, "
            f"and different documents must agree in at least their first {BLOCK_TOKENS} of those."
        )
    both_sides = stats.held_out + documents.packed
    if options.where and FILTERED not in stats.drop_reasons:
        yield "--where left nothing out: every record passes."
    if options.max_tokens and CAPPED not in stats.drop_reasons:
        yield f"--max-tokens {options.max_tokens} left nothing out: there are no more tokens."
    # A side shrinks when documents leave it after this build's split, or after an earlier one's.
    has_shrunk = stats.drop_reasons.keys() & {CAPPED, SEEN}
    if isinstance(options.validation, int) and stats.held_out < options.validation:
        has_shrunk |= stats.drop_reasons.keys() & {EXCLUDED}
    asked = None if has_shrunk else options.validation
    if asked and _is_surprising_size(asked, stats.held_out, both_sides):
        yield (
            f"--validation {options.validation} held out {stats.held_out:,} of {both_sides:,} "
            "documents, since those with the same prompt stay together."
        )


def _is_surprising_size(asked: str | int, held_out: int, documents: int) -> bool:
    if isinstance(asked, int):
        return held_out != asked
    expected = float(asked.removesuffix("%")) / 100 * documents
    # Chance alone moves the count by about its square root.
    return abs(held_out - expected) > 4 * math.sqrt(expected) + expected / 10


def explain_no_rows(ledger: Ledger, options: Options) -> str:
    """Returns the error message for a build that has dropped every record."""
    if LENGTH_REASONS.intersection(ledger.drop_reasons):
        needed = ledger.needed_lengths
        advice = _length_advice(needed.percentile(99), needed.percentile(100), options)
    elif FILTERED in ledger.drop_reasons:
        advice = "Check --where."
    elif ledger.notes:
        advice = " ".join(f"{note[0].upper()}{note[1:]}." for note in ledger.notes)
    else:
        advice = "Check the input."
    reasons = list_reasons(ledger.drop_reasons)
    return f"Nothing to pack: every record was dropped ({reasons}). {advice}"


def _typed_controls_advice(options: Options) -> str:
    if options.special_tokens == "parse":
        return " They became control tokens."
    if options.fim or options.parsed_tokens:
        return " They stay plain text, since --special-tokens does not name them."
    return " They stay plain text; --special-tokens parse would make them control tokens."


def needs_longer_rows(stats: Statistics) -> bool:
    """Whether a dataset has lost tokens that a longer row would have kept."""
    return bool(stats.has_cut_documents or LENGTH_REASONS.intersection(stats.drop_reasons))


def _length_advice(for_most: int, for_all: int, options: Options) -> str:
    """Takes the row lengths that would keep 99% of the documents whole, and all of them."""
    if for_all <= options.seq_len:
        if options.max_doc_len:
            return "Every document would fit whole without --max-doc-len."
        return "An earlier build lost those tokens. To keep them, build from the original files."
    if for_most == for_all:
        advice = f"--seq-len {for_all} would keep every document whole"
    else:
        advice = (
            f"--seq-len {for_most} would keep 99% of the documents whole, "
            f"and --seq-len {for_all} 100%"
        )
    return advice + (", without --max-doc-len." if options.max_doc_len else ".")
