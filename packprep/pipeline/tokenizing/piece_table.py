"""A hash table from each distinct piece of text to its ids.

A batch goes through four steps: cut, guess, settle and gather. Most of the time goes on waiting for
memory, so the loops are short and hardly branch: the processor then waits for many pieces at once.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from packprep.jit import kernel
from packprep.pipeline.tokenizing.cuts import START, Cuts
from packprep.pipeline.tokenizing.tokens import Tokens

# With the bytes and ids of ordinary words, a full table takes about 150 MB.
CAPACITY = 1 << 21
_KEY_BYTES = 24
# Python strings cost far more than the table's bytes, so new pieces are encoded a few at a time.
_STEP = 1 << 15
# The reference takes over 100 bytes for each byte that it is given at once.
_STEP_BYTES = 1 << 20

# UTF-8 has neither byte. The first stands for START, and the second ends a key.
_START_BYTE, _END_BYTE = 0xFE, 0xFF
_START_POINT = ord(START)
# A piece's head is its first 16 bytes as two numbers, filled up with _END_BYTE.
_HEAD = 16
_FILL = (np.triu(np.ones((9, 8), np.uint8)) * np.uint8(_END_BYTE)).view(np.uint64).ravel()
# The columns of an entry that follow its head: where its key and its ids start
_KEY, _IDS = 2, 3
_SPREAD = np.uint64(0x9E3779B97F4A7C15)
# So many ids are copied for every piece, since asking how many it has takes longer.
_USUAL_IDS = 4
_BLOCK = 512


@dataclass(frozen=True)
class Pieces:
    """A batch of texts, end to end in `data`, with the byte of START before each."""

    tokens: Tokens
    data: bytes
    # For each text, and once more at the end: where it starts in `data`
    text_starts: np.ndarray
    # For each piece, and once more at the end: where it starts in `data` and among the tokens
    starts: np.ndarray
    firsts: np.ndarray


def as_text(data: bytes | memoryview) -> str:
    return str(data, "utf-8", "surrogateescape")


class PieceTable:
    """When it is full it starts again from empty, since common pieces soon come back."""

    def __init__(self, cuts: Cuts, encode: Callable[[list[str]], Tokens]) -> None:
        self._cuts, self._encode = cuts, encode
        self._clear(CAPACITY)

    def _clear(self, capacity: int) -> None:
        # Pieces are numbered from 1, and 0 is none.
        self._count = 1
        self._slots = np.zeros(2 * capacity, np.uint32)
        self._entries = np.zeros((capacity + 1, 4), np.uint64)
        self._keys = np.zeros(_KEY_BYTES * capacity, np.uint8)
        self._ids = np.zeros(capacity + _USUAL_IDS, np.uint32)

    def encode(self, texts: list[str]) -> Pieces:
        encoded = list(map(str.encode, texts))
        text_starts = np.cumsum([0, *map(len, encoded)]) + np.arange(len(texts) + 1)
        data = bytes([_START_BYTE]).join([b"", *encoded, bytes(_HEAD)])
        del encoded
        array = np.frombuffer(data, np.uint8)
        starts = np.empty(len(data), np.int64)
        starts = starts[: _cut(array[:-_HEAD], self._cuts.classes, self._cuts.allowed, starts)]
        ids, firsts = _gather(self._number(array, starts), self._entries, self._ids)
        tokens = Tokens(ids, firsts[starts.searchsorted(text_starts)])
        return Pieces(tokens, data, text_starts, starts, firsts)

    def _number(self, data: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Each piece's entry, with its ids."""
        # Eight bytes from every byte on
        words = np.ndarray(len(data) - 7, np.uint64, data, strides=(1,))
        while True:
            table = self._slots, self._entries
            pieces = _guess(words, starts, *table)
            if count := _settle(data, words, starts, *table, self._keys, self._count, pieces):
                break
            # It grows only for a batch that fills it alone.
            self._clear(CAPACITY if self._count > 1 else len(self._slots))
        try:
            while self._count < count:
                self._learn(self._count, min(count, self._count + _STEP))
        except BaseException:
            self._clear(CAPACITY)  # It holds pieces with no ids, and a worker's next task uses it.
            raise
        return pieces

    def _learn(self, first: int, stop: int) -> None:
        places = self._entries[first : stop + 1, _KEY].astype(np.int64)
        count = max(1, int(places.searchsorted(places[0] + _STEP_BYTES, "right")) - 1)
        keys = as_text(self._keys.data[places[0] : places[count] - 1])
        tokens = self._encode(keys.split(as_text(bytes([_END_BYTE]))))
        used = int(self._entries[first, _IDS])
        if (needed := used + len(tokens.ids)) + _USUAL_IDS > len(self._ids):
            known, self._ids = self._ids[:used], np.zeros(2 * needed + _USUAL_IDS, np.uint32)
            self._ids[:used] = known
        self._ids[used:needed] = tokens.ids
        self._count = first + count
        self._entries[first : self._count + 1, _IDS] = used + tokens.bounds


# Numba checks a signed index for counting from the end, so the loops use unsigned ones.
_unsigned = np.uint64


@kernel
def _cut(data: np.ndarray, classes: np.ndarray, allowed: np.ndarray, starts: np.ndarray) -> int:
    """Writes where each piece starts, and returns how many there are."""
    at, count, before = 0, 0, _unsigned(0)
    while at < len(data):
        starts[_unsigned(count)] = at
        point = int(np.int64(data[_unsigned(at)]))
        at += 1
        if point == _START_BYTE:
            point = _START_POINT
        elif point >= 0x80:
            more = 1 + (point >= 0xE0) + (point >= 0xF0)
            point &= 0x3F >> more
            for _ in range(more):
                point = point << 6 | data[_unsigned(at)] & 0x3F
                at += 1
            point = min(point, len(classes) - 1)
        after = _unsigned(classes[_unsigned(point)])
        count += allowed[before, after]
        before = after
    return count


@kernel
def _filled(word: np.uint64, size: int) -> np.uint64:
    return word | _FILL[_unsigned(max(0, min(size, 8)))]


@kernel
def _mix(digest: np.uint64, word: np.uint64) -> np.uint64:
    digest = (digest ^ word) * _SPREAD
    return digest ^ digest >> _unsigned(32)


@kernel
def _hash(low: np.uint64, high: np.uint64) -> np.uint64:
    return _mix(_mix(_mix(_SPREAD, low), high), _SPREAD)


@kernel
def _guess(
    words: np.ndarray, starts: np.ndarray, slots: np.ndarray, entries: np.ndarray
) -> np.ndarray:
    """The numbers of the short pieces that lie in the first slot tried, and 0 for the others."""
    pieces, mask = np.empty(len(starts) - 1, np.uint32), _unsigned(len(slots) - 1)
    heads, places = np.empty((_BLOCK, 2), np.uint64), np.empty(_BLOCK, np.uint64)
    for first in range(0, len(pieces), _BLOCK):
        own, edges = pieces[first : first + _BLOCK], starts[first:]
        for n in range(len(own)):
            start, size = edges[n], edges[n + 1] - edges[n]
            heads[n, 0] = low = _filled(words[_unsigned(start)], size)
            heads[n, 1] = high = _filled(words[_unsigned(start + 8)], size - 8)
            places[n] = _hash(low, high) & mask
        for n in range(len(own)):
            own[n] = slots[places[n]]
        for n in range(len(own)):
            same = (entries[own[n], 0] == heads[n, 0]) & (entries[own[n], 1] == heads[n, 1])
            own[n] *= same & (edges[n + 1] - edges[n] < _HEAD)
    return pieces


@kernel
def _settle(
    data: np.ndarray,
    words: np.ndarray,
    starts: np.ndarray,
    slots: np.ndarray,
    entries: np.ndarray,
    keys: np.ndarray,
    count: int,
    pieces: np.ndarray,
) -> int:
    """Finds or adds the other pieces. Returns the next free number, or 0 if the table is full."""
    mask = len(slots) - 1
    for index in range(len(pieces)):
        if pieces[index]:
            continue
        start, size = starts[index], starts[index + 1] - starts[index]
        low, high = _filled(words[start], size), _filled(words[start + 8], size - 8)
        digest = _hash(low, high)
        for offset in range(_HEAD, size, 8):
            digest = _mix(digest, _filled(words[start + offset], size - offset))
        slot = np.int64(digest) & mask
        while slots[slot]:
            piece = slots[slot]
            if entries[piece, 0] == low and entries[piece, 1] == high:
                if size < _HEAD:
                    break
                key, same = np.int64(entries[piece, _KEY]), _HEAD
                while same < size and keys[key + same] == data[start + same]:
                    same += 1
                if same == size and keys[key + size] == _END_BYTE:
                    break
            slot = (slot + 1) & mask
        if not slots[slot]:
            key = np.int64(entries[count, _KEY])
            if count + 1 == len(entries) or key + size >= len(keys):
                return 0
            for offset in range(size):
                keys[key + offset] = data[start + offset]
            keys[key + size] = _END_BYTE
            entries[count, 0], entries[count, 1], slots[slot] = low, high, count
            count += 1
            entries[count, _KEY] = key + size + 1
        pieces[index] = slots[slot]
    return count


@kernel
def _gather(
    pieces: np.ndarray, entries: np.ndarray, known: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The ids of all the pieces, and where each piece's start."""
    firsts, total = np.empty(len(pieces) + 1, np.int64), 0
    sources = np.empty(len(pieces), np.uint64)
    for index in range(len(pieces)):
        piece = _unsigned(pieces[index])
        firsts[index], sources[index] = total, entries[piece, _IDS]
        total += int(np.int64(entries[piece + _unsigned(1), _IDS] - entries[piece, _IDS]))
    firsts[-1] = total
    ids = np.empty(total + _USUAL_IDS, np.uint32)
    for index in range(len(pieces)):
        source, target = sources[index], _unsigned(firsts[index])
        for offset in range(_USUAL_IDS):
            ids[target + _unsigned(offset)] = known[source + _unsigned(offset)]
        offset = _USUAL_IDS
        while offset < firsts[index + 1] - firsts[index]:
            ids[target + _unsigned(offset)] = known[source + _unsigned(offset)]
            offset += 1
    return ids[:total], firsts
