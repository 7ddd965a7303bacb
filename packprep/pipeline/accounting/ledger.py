"""What went in and what became of it, for a batch, a chunk or a whole build."""

from collections import Counter, defaultdict
from typing import Any

from packprep.pipeline.accounting.histogram import Histogram


class Ledger:
    def __init__(self) -> None:
        self.tokens: Counter[str] = Counter()
        self.drop_reasons: Counter[str] = Counter()
        self.notes: Counter[str] = Counter()
        # "documents": lengths; "needed": the seq_len that each needs; "segments": their lengths;
        # "items": what the packer sees, in units of the alignment
        self.histograms: defaultdict[str, Histogram] = defaultdict(Histogram)

    def to_json(self) -> dict[str, Any]:
        return {
            "tokens": self.tokens,
            "drop_reasons": self.drop_reasons,
            "notes": self.notes,
            "histograms": {name: counts.columns() for name, counts in self.histograms.items()},
        }

    def merge(self, other: dict[str, Any]) -> None:
        self.tokens.update(other["tokens"])
        self.drop_reasons.update(other["drop_reasons"])
        self.notes.update(other["notes"])
        for name, columns in other["histograms"].items():
            self.histograms[name].merge(columns)
