"""Chooses what to keep of one document that is too long."""

from collections.abc import Callable, Iterator, Sequence

from packprep.formats.columns import IMAGE_IDS
from packprep.formats.images import INSIDE_IMAGE
from packprep.pipeline.accounting.notices import AFTER_CUT, IDENTICAL, NO_TARGETS, TOO_LONG
from packprep.pipeline.documents.document import Documents
from packprep.pipeline.documents.sharing import Sharing, common_start
from packprep.pipeline.options import Options

# The tokens to keep of each sequence: (start, stop)
Window = list[tuple[int, int]]


class Cutter:
    """Truncates sequences that must share a row. All of them lose the same prompt tokens."""

    def __init__(
        self,
        documents: Documents,
        sequences: Sequence[int],
        options: Options,
        sharing: Sharing | None,
    ) -> None:
        self.documents, self.sequences = documents, sequences
        self.options, self.sharing = options, sharing
        self.lengths = [len(documents.tokens[sequence]) for sequence in sequences]

    def cut(self, policy: str) -> Window | str:
        """What to keep, or why nothing can be."""
        window = next(filter(self.fits, _WINDOWS[policy](self)), None)
        if window is None:
            return TOO_LONG
        window = [
            self._around_images(s, *own) for s, own in zip(self.sequences, window, strict=True)
        ]
        spans, mask = self._spans(window), self.documents.mask
        if mask is not None:
            # A group's empty completion had no target to lose.
            had = [mask[self.documents.span(sequence)][1:].any() for sequence in self.sequences]
            if not any(had) or had != [mask[span][1:].any() for span in spans]:
                return NO_TARGETS + AFTER_CUT
        # One side as a prefix of the other is no preference either: only the cut tells them apart.
        if self.documents.kind == "preference" and len(spans) == 2:
            chosen, rejected = (self.documents.tokens.ids[span] for span in spans)
            if common_start(chosen, rejected) == min(len(chosen), len(rejected)):
                return IDENTICAL + AFTER_CUT
        return window

    def fits(self, window: Window) -> bool:
        align, sizes = self.options.align, [stop - start for start, stop in window]
        if max(sizes) > self.options.segment_limit:
            return False
        if self.sharing:
            links = self.sharing.links(self._spans(window))
            sizes = [size - link.prefix for size, link in zip(sizes, links, strict=True)]
        return sum(-(-size // align) * align for size in sizes) <= self.options.row_capacity

    def _spans(self, window: Window) -> list[slice]:
        return [self.documents.span(s, *own) for s, own in zip(self.sequences, window, strict=True)]

    def _around_images(self, sequence: int, start: int, stop: int) -> tuple[int, int]:
        """An image that would be cut is left out whole."""
        if (images := self.documents.columns.get(IMAGE_IDS.name)) is not None:
            own = images[self.documents.span(sequence)]
            while start < stop and own[start] == INSIDE_IMAGE:
                start += 1
            while start < stop < len(own) and own[stop] == INSIDE_IMAGE:
                stop -= 1
        return start, stop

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
            first, *others = (self.documents.tokens[s][:prompt] for s in self.sequences)
            removable = min(common_start(first, other) for other in others) - 1
        return self.longest(
            lambda spared: [(removable - spared, n) for n in self.lengths], 0, removable
        )

    def keep_turns(self) -> Iterator[Window]:
        ends = [self.documents.turn_ends(sequence) for sequence in self.sequences]
        for turn in reversed(range(max(map(len, ends)) if all(ends) else 0)):
            yield [(0, side[min(turn, len(side) - 1)]) for side in ends]


_WINDOWS: dict[str, Callable[[Cutter], Iterator[Window]]] = {
    "drop": lambda cutter: iter(()),
    "error": lambda cutter: iter(()),
    "keep-start": Cutter.keep_start,
    "keep-end": Cutter.keep_end,
    "keep-turns": Cutter.keep_turns,
}
