"""Chooses what to keep of one document that is too long."""

from collections.abc import Callable, Iterator

import numpy as np

from packprep.pipeline.accounting.notices import AFTER_CUT, IDENTICAL, NO_TARGETS, TOO_LONG
from packprep.pipeline.documents.document import Documents
from packprep.pipeline.options import Options

# The tokens to keep of each sequence: (start, stop)
Window = list[tuple[int, int]]


class Cutter:
    """Truncates one document. All its sequences lose the same prompt tokens."""

    def __init__(self, documents: Documents, doc: int, options: Options) -> None:
        self.documents, self.options = documents, options
        self.sequences = documents.sequences_of(doc)
        self.lengths = [len(documents.tokens[sequence]) for sequence in self.sequences]

    def cut(self, policy: str) -> Window | str:
        """What to keep, or why nothing can be."""
        window = next(filter(self.fits, _WINDOWS[policy](self)), None)
        if window is None:
            return TOO_LONG
        tokens, mask, kept = self.documents.tokens, self.documents.mask, []
        for sequence, (start, stop) in zip(self.sequences, window, strict=True):
            base = tokens.bounds[sequence]
            if mask is not None and not mask[base + start + 1 : base + stop].any():
                return NO_TARGETS + AFTER_CUT
            kept.append(tokens[sequence][start:stop])
        # One side as a prefix of the other is no preference either: only the cut tells them apart.
        if len(kept) > 1 and _common_start(kept) == min(map(len, kept)):
            return IDENTICAL + AFTER_CUT
        return window

    def fits(self, window: Window) -> bool:
        align, sizes = self.options.align, [stop - start for start, stop in window]
        room = sum(-(-size // align) * align for size in sizes)
        return max(sizes) <= self.options.segment_limit and room <= self.options.row_capacity

    def longest(self, window_of: Callable[[int], Window], low: int, high: int) -> Iterator[Window]:
        """The window of the largest size from `low` to `high` that fits, if the smallest does."""
        if low > high:
            return
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.fits(window_of(middle)) else (low, middle - 1)
        yield window_of(low)

    def keep_start(self) -> Iterator[Window]:
        lengths = self.lengths
        return self.longest(lambda size: [(0, min(size, n)) for n in lengths], 1, max(lengths))

    def keep_end(self) -> Iterator[Window]:
        removable = self.lengths[0] - 1
        if len(self.lengths) > 1:
            prompt = min(map(self.documents.prompt_length, self.sequences))
            # One shared token stays, to predict the first token of each response from.
            removable = (
                _common_start([self.documents.tokens[s][:prompt] for s in self.sequences]) - 1
            )
        return self.longest(
            lambda spared: [(removable - spared, n) for n in self.lengths], 0, removable
        )

    def keep_turns(self) -> Iterator[Window]:
        ends = [self.documents.turn_ends(sequence) for sequence in self.sequences]
        for turn in reversed(range(max(map(len, ends)) if all(ends) else 0)):
            yield [(0, side[min(turn, len(side) - 1)]) for side in ends]


def _common_start(sequences: list[np.ndarray]) -> int:
    """How many tokens they all start with."""
    shortest = min(map(len, sequences))
    starts = np.stack([sequence[:shortest] for sequence in sequences])
    return int(np.append((starts != starts[0]).any(axis=0), True).argmax())


_WINDOWS: dict[str, Callable[[Cutter], Iterator[Window]]] = {
    "drop": lambda cutter: iter(()),
    "error": lambda cutter: iter(()),
    "keep-start": Cutter.keep_start,
    "keep-end": Cutter.keep_end,
    "keep-turns": Cutter.keep_turns,
}
