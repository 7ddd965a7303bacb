"""Finds the prefixes that sequences can share: the starts that they have in common.

    sequences   [a b c D] [a b c e F] [a b c e g H]      (capitals are targets)
    stored      [a b c D]       [e F]         [g H]

Sharing ends one token before a sequence's first target, so that every target is predicted from a
token of the same segment.

The sequences of one document are compared token by token. Different documents may lie in different
chunks, so they are compared by hashes of their first blocks of tokens.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import xxhash

from packprep.formats.columns import IMAGE_IDS

BLOCK_TOKENS = 32
# Attention gathers each segment's keys anew. Sharing across documents gives a row at most this many
# keys for each token that it has room for.
MAX_KEYS_PER_TOKEN = 16


class PrefixLink(NamedTuple):
    """Says that a sequence's first `prefix` tokens are those of the one `parent` places back."""

    prefix: int = 0
    parent: int = 0


class PrefixTree:
    """The sequences that are to share a row, added one at a time."""

    def __init__(self) -> None:
        self._sequences: list[np.ndarray] = []
        # For each sequence: the earlier one that it follows furthest, and for how many tokens.
        # The first sequence follows none.
        self._origins = [(0, 0)]
        # For (a sequence, a position, a token): the sequence that leaves it there with that token.
        self._branches: dict[tuple[int, int, int], int] = {}

    def add(self, tokens: np.ndarray, most_shared: int) -> PrefixLink:
        """Links a sequence to the earlier one with which it has the longest start in common."""
        number = len(self._sequences)
        if number == 0:
            self._sequences.append(tokens)
            return PrefixLink()
        nearest, common = self._start_of_search(tokens)
        while common < len(tokens):
            branch = self._branches.setdefault((nearest, common, int(tokens[common])), number)
            if branch == number:
                break
            nearest = branch
            common += common_start_length(tokens[common:], self._sequences[nearest][common:])
        self._sequences.append(tokens)
        self._origins.append((nearest, common))
        prefix = min(common, most_shared)
        return PrefixLink(prefix, number - nearest if prefix else 0)

    def _start_of_search(self, tokens: np.ndarray) -> tuple[int, int]:
        """Returns a sequence from which to search, and the tokens that it has in common with these.

        That is the first to share as much with them as the latest does. A search from the root
        would pass through every earlier turn of a long chat.
        """
        nearest = len(self._sequences) - 1
        common = common_start_length(tokens, self._sequences[nearest])
        while nearest and self._origins[nearest][1] >= common:
            nearest = self._origins[nearest][0]
        common += common_start_length(tokens[common:], self._sequences[nearest][common:])
        return nearest, common


class PrefixFinder:
    """Finds shared prefixes among a batch's sequences. Each is given as its span of the tokens."""

    def __init__(self, documents: Any, kept_columns: Iterable[str]) -> None:
        """`documents` has the batch's flat `tokens.ids`, its `mask`, and its `columns` by name."""
        self._mask = documents.mask
        columns = [documents.columns[name] for name in kept_columns]
        self._image_ids = documents.columns.get(IMAGE_IDS.name)
        if self._image_ids is not None:  # Different images have the same tokens.
            columns.append(self._image_ids)
        self._tokens = comparable_tokens(documents.tokens.ids, columns)

    def shareable(self, span: slice) -> int:
        """Returns how many of the sequence's first tokens another segment could hold for it."""
        image_ids = None if self._image_ids is None else self._image_ids[span]
        return 0 if self._mask is None else count_shareable(self._mask[span], image_ids)

    def add(self, tree: PrefixTree, span: slice) -> PrefixLink:
        """Adds the sequence to those of a row."""
        return tree.add(self._tokens[span], self.shareable(span))

    def links(self, spans: Sequence[slice]) -> list[PrefixLink]:
        """Returns what each of these sequences would share if they were alone in a row."""
        tree = PrefixTree()
        return [self.add(tree, span) for span in spans]

    def marks(self, span: slice) -> list[int]:
        """Returns a hash of the first shareable block, of the first two, and so on."""
        length = span.stop - span.start
        most_shared = min(self.shareable(span), int(length * (1 - 1 / MAX_KEYS_PER_TOKEN)))
        if self._image_ids is not None:  # A block may end inside an image.
            most_shared = min(most_shared, _count_leading_false(self._image_ids[span] != 0))
        tokens, digest, hashes = self._tokens[span], xxhash.xxh3_64(), []
        for stop in range(BLOCK_TOKENS, most_shared + 1, BLOCK_TOKENS):
            digest.update(tokens[stop - BLOCK_TOKENS : stop].data)
            hashes.append(digest.intdigest())
        return hashes


def common_start_length(first: np.ndarray, second: np.ndarray) -> int:
    """Returns how many tokens both start with."""
    length = min(len(first), len(second))
    return _count_leading_false(first[:length] != second[:length])


def sort_by_start(sequences: Sequence[np.ndarray]) -> tuple[list[int], np.ndarray]:
    """Returns an order in which sequences that start alike are neighbours. They have one type.

    The second result is how many tokens each has in common with the one before it in that order.
    """
    # The rollouts of a prompt come together. They keep one copy of it, and are equal at a glance.
    keys: list[bytes] = []
    for tokens in sequences:
        key = tokens.tobytes()
        keys.append(keys[-1] if keys and key == keys[-1] else key)
    order = sorted(range(len(keys)), key=keys.__getitem__)
    common = np.zeros(len(order), np.int64)
    for place, (previous, current) in enumerate(pairwise(order), 1):
        if keys[previous] is keys[current]:
            common[place] = len(sequences[current])
        else:
            common[place] = common_start_length(sequences[previous], sequences[current])
    return order, common


def count_shareable(mask: np.ndarray, image_ids: np.ndarray | None = None) -> int:
    """Returns how many tokens lie before the one that predicts a sequence's first target.

    A sequence without a target can share all but its last token. An image is shared whole or not
    at all.
    """
    count = _count_leading_false(mask[1:])
    while count and image_ids is not None and image_ids[count] < 0:
        count -= 1
    return count


def comparable_tokens(ids: np.ndarray, columns: Iterable[np.ndarray]) -> np.ndarray:
    """Returns numbers that are equal where the ids are, and the values kept beside them too."""
    tokens = ids.astype(np.uint64)
    for values in columns:
        # A float would round a large whole number, such as an image's id.
        wide = values.astype(np.float64 if values.dtype.kind == "f" else np.int64)
        tokens = _scramble(_scramble(tokens) ^ wide.view(np.uint64))
    return tokens


def _count_leading_false(flags: np.ndarray) -> int:
    if not len(flags):
        return 0
    first_true = int(flags.argmax())
    return first_true if flags[first_true] else len(flags)


def _scramble(values: np.ndarray) -> np.ndarray:
    """Spreads each bit of a value over all 64, with the multipliers of SplitMix64."""
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        values = (values ^ values >> np.uint64(30)) * np.uint64(factor)
    return values
