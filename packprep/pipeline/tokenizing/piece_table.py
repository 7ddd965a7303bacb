"""A hash table from each distinct piece of text to its ids."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from packprep.jit import kernel
from packprep.pipeline.tokenizing.cuts import Cuts
from packprep.pipeline.tokenizing.tokens import Tokens

# With the bytes and ids of ordinary words, a full table takes about 150 MB.
CAPACITY = 1 << 21
_KEY_BYTES = 24
# Python strings cost far more than the table's bytes, so new pieces are encoded a few at a time.
_STEP = 1 << 15
# The reference takes over 100 bytes for each byte that it is given at once.
_STEP_BYTES = 1 << 20


def flatten(strings: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """[b"ab", b"c"] -> [97, 98, 99], [0, 2, 3]"""
    edges = np.cumsum([0, *map(len, strings)], dtype=np.int64)
    return np.frombuffer(b"".join(strings), np.uint8), edges


class PieceTable:
    """When it is full it starts again from empty, since common pieces soon come back."""

    def __init__(self, cuts: Cuts, encode: Callable[[list[str]], Tokens]) -> None:
        self._cuts, self._encode = cuts, encode
        self._clear(CAPACITY)

    def _clear(self, capacity: int) -> None:
        self._count = 0
        # In use: the hash's upper half, then the piece's number plus 1.
        self._slots = np.zeros(2 * capacity, np.uint64)
        self._keys = np.zeros(_KEY_BYTES * capacity, np.uint8)
        self._ids = np.zeros(capacity, np.uint32)
        # For each piece, and once more at the end: where its key and its ids start.
        self._starts = np.zeros((capacity + 1, 2), np.int64)

    def encode(self, texts: list[str]) -> Tokens:
        data, edges = flatten([text.encode() for text in texts])
        pieces, piece_edges = np.empty(len(data), np.uint32), np.zeros_like(edges)
        while True:
            table, cuts = (self._slots, self._keys, self._starts), self._cuts
            count = _look_up(
                data, edges, cuts.classes, cuts.allowed, *table, self._count, pieces, piece_edges
            )
            if count >= 0:
                break
            # It grows only for a batch that fills it alone.
            self._clear(CAPACITY if self._count else len(self._slots))
        del data
        try:
            while self._count < count:
                self._learn(self._count, min(count, self._count + _STEP))
        except BaseException:
            self._clear(CAPACITY)  # It holds pieces with no ids, and a worker's next task uses it.
            raise
        return Tokens(*_gather(pieces, piece_edges, self._starts, self._ids))

    def _learn(self, first: int, stop: int) -> None:
        places, used = self._starts[first : stop + 1, 0], self._starts[first, 1]
        stop = first + max(1, int(places.searchsorted(places[0] + _STEP_BYTES, "right")) - 1)
        keys, edges = self._keys.data, places[: stop - first + 1].tolist()
        tokens = self._encode([str(keys[start:end], "utf-8") for start, end in pairwise(edges)])
        if (needed := used + len(tokens.ids)) > len(self._ids):
            known, self._ids = self._ids[:used], np.zeros(2 * needed, np.uint32)
            self._ids[:used] = known
        self._ids[used:needed] = tokens.ids
        self._starts[first : stop + 1, 1] = used + tokens.bounds
        self._count = stop


@kernel
def _look_up(
    data: np.ndarray,
    edges: np.ndarray,
    classes: np.ndarray,
    allowed: np.ndarray,
    slots: np.ndarray,
    keys: np.ndarray,
    starts: np.ndarray,
    count: int,
    pieces: np.ndarray,
    piece_edges: np.ndarray,
) -> int:
    """Cuts the texts and numbers their pieces. Returns how many are known, or -1 if full."""
    found, mask, half = 0, len(slots) - 1, np.uint64(32)
    for text in range(len(edges) - 1):
        at, stop = edges[text], edges[text + 1]
        while at < stop:
            start, before, digest = at, 0, np.uint64(0)
            while at < stop:
                point, size = np.int64(data[at]), 1
                if point >= 0xC0:
                    size = 2 if point < 0xE0 else 3 if point < 0xF0 else 4
                    point &= 0x7F >> size
                    for more in range(at + 1, at + size):
                        point = point << 6 | data[more] & 0x3F
                after = classes[point if point < len(classes) else len(classes) - 1]
                if at > start and allowed[before, after]:
                    break
                digest = (digest + np.uint64(point + 1)) * np.uint64(0x9E3779B97F4A7C15)
                digest ^= digest >> half
                at, before = at + size, after

            tag, slot, piece = digest >> half, np.int64(digest) & mask, -1
            while piece < 0 and slots[slot]:
                if slots[slot] >> half == tag:
                    piece = int(np.int64(slots[slot]) & 0xFFFFFFFF) - 1
                    key, same = starts[piece, 0], 0
                    if starts[piece + 1, 0] - key == at - start:
                        while same < at - start and keys[key + same] == data[start + same]:
                            same += 1
                    if same < at - start:
                        piece = -1
                slot = (slot + 1) & mask
            if piece < 0:
                piece, key = count, starts[count, 0]
                if count + 1 == len(starts) or key + at - start > len(keys):
                    return -1
                for offset in range(at - start):
                    keys[key + offset] = data[start + offset]
                count += 1
                starts[count, 0], slots[slot] = key + at - start, tag << half | np.uint64(count)
            pieces[found] = piece
            found += 1
        piece_edges[text + 1] = found
    return count


@kernel
def _gather(
    pieces: np.ndarray, piece_edges: np.ndarray, starts: np.ndarray, known: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    total = 0
    for piece in pieces[: piece_edges[-1]]:
        total += starts[piece + 1, 1] - starts[piece, 1]
    ids, bounds, done = np.empty(total, np.uint32), np.zeros_like(piece_edges), 0
    for text in range(len(piece_edges) - 1):
        for piece in pieces[piece_edges[text] : piece_edges[text + 1]]:
            for index in range(starts[piece, 1], starts[piece + 1, 1]):
                ids[done] = known[index]
                done += 1
        bounds[text + 1] = done
    return ids, bounds
