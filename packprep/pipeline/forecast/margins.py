"""How far a sample's figures may lie from the corpus's.

A figure is estimated as its amount for each byte of the sample, times the corpus's bytes. How much
that amount varies between the sample's parts gives the range.
"""

import numpy as np

from packprep.pipeline.forecast.comparison import Margins
from packprep.pipeline.inputs.chunks import Chunks
from packprep.pipeline.stages.encode import Encoded
from packprep.pipeline.stages.encode.files import RECORD, RECORDS, read_array
from packprep.storage.paths import Location

# The records that were picked from all over a part are dealt into this many samples of it.
_HANDS = 32
_STANDARD_ERRORS = 2


def estimate_margins(
    work: Location, chunks: Chunks, encoded: Encoded, rows: int, scale: float
) -> Margins | None:
    """`rows` are the sample's. None if it is in one piece, which shows no variation."""
    sizes, lengths, kept = [], [], []
    for parts, chunk in zip(chunks, encoded.chunks, strict=True):
        records = read_array(work / chunk.file(RECORDS), RECORD, 0, chunk.records)
        hands = np.array([1 if part.thinning.share == 1 else _HANDS for part in parts])
        read = np.array([part.span.bytes * part.thinning.share for part in parts])
        own = records["part"]
        piece = (np.cumsum(hands) - hands)[own] + np.arange(len(own)) % hands[own]
        sizes += (read / hands).repeat(hands).tolist()
        lengths += np.bincount(piece, records["length"], hands.sum()).tolist()
        kept += np.bincount(piece, records["kept"], hands.sum()).tolist()
    if len(sizes) < 2:
        return None

    def margin(amounts: np.ndarray) -> float:
        unexplained = amounts - np.array(sizes) * amounts.sum() / sum(sizes)
        variance = len(sizes) * unexplained.var(ddof=1) * max(1 - 1 / scale, 0)
        return float(_STANDARD_ERRORS * scale * variance**0.5)

    # The sample's last row may be nearly empty.
    return Margins(
        rows=round(margin(np.array(kept)) * rows / max(sum(kept), 1) + scale),
        input_tokens=round(margin(np.array(lengths))),
        lost_tokens=round(margin(np.subtract(lengths, kept))),
    )
