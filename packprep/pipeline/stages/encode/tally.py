"""A ledger from a chunk's lists, whether they were just made or have been sifted."""

import numpy as np

from packprep.formats.columns import PREFIX_LENGTHS
from packprep.pipeline.accounting.ledger import Ledger
from packprep.pipeline.documents.overflow import aligned
from packprep.pipeline.stages.encode.files import RecordTexts


def tally_records(ledger: Ledger, records: np.ndarray, texts: RecordTexts) -> None:
    lengths, kept, needed = records["length"], records["kept"], records["needed"]
    ledger.input_tokens += int(lengths.sum())
    ledger.truncated_tokens += int((lengths - kept)[kept > 0].sum())
    ledger.dropped_tokens += int(lengths[kept == 0].sum())
    ledger.drop_reasons.update(texts.reasons.values())
    ledger.document_lengths.add(lengths[lengths > 0])
    ledger.kept_lengths.add(kept[kept > 0])
    ledger.needed_lengths.add(needed[needed > 0])


def tally_segments(ledger: Ledger, segments: np.ndarray, align: int) -> None:
    whole = least = segments["length"]
    starts = item_starts = segments["sequence"] == 0
    if "least" in (segments.dtype.names or ()):
        whole = whole + segments["columns"][PREFIX_LENGTHS.name]
        least, starts = segments["least"].astype(np.int64), starts | segments["apart"]
    ledger.segment_lengths.add(whole)
    items = np.add.reduceat(aligned(segments["length"], align), np.flatnonzero(item_starts))
    longest = max(items.max(initial=0), aligned(whole.max(initial=0), align))
    ledger.most_room = max(ledger.most_room, int(longest))
    ledger.item_lengths.add(np.add.reduceat(aligned(least, align) // align, np.flatnonzero(starts)))
