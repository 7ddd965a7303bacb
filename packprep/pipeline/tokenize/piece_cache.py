"""Words repeat, so this engine cuts text into pieces and encodes each distinct piece only once.

"to be, to be" is cut into "to", " be", ",", " to" and " be", and the last is only looked up.

The family's `CutRule` says where to cut. A `PieceTable` maps the pieces that it has seen to their
ids, and a `_PieceEncoder` encodes the new ones.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import msgspec
import numpy as np
from tokenizers.pre_tokenizers import Digits

from packprep.jit import jit
from packprep.pipeline.tokenize.definition import decode_definition
from packprep.pipeline.tokenize.engines import FastokensEngine
from packprep.pipeline.tokenize.families import (
    METASPACE,
    TEXT_START,
    CutRule,
    adds_prefix_space,
    define_without_digits,
    make_cut_rule,
)
from packprep.pipeline.tokenize.piece_bpe import BpeModel
from packprep.pipeline.tokenize.reference import ReferenceTokenizer
from packprep.pipeline.tokenize.subwords import UnigramModel, WordPieceModel
from packprep.pipeline.tokenize.tokens import EARLIER_TEXT, ControlTokens, TokenPlaces, Tokens

# This is half of a surrogate pair, which no piece holds.
_PIECE_SEPARATOR = "\ud800"
# The tokens at a place are remembered only for pieces of fewer bytes than this.
_MAX_REMEMBERED_BYTES = 256


class PieceCacheEngine:
    """The engine for every family but `bytes`. Each setting of `parse` gets a separate table."""

    def __init__(self, family: str, json: str, reference: ReferenceTokenizer) -> None:
        self._piece_encoder = cache(partial(_PieceEncoder, family, json, reference))
        self._tables: dict[bool, PieceTable] = {}

    def encode(self, texts: list[str], parse: bool) -> Tokens:
        return self._table(parse).encode(texts).tokens

    def encode_with_places(
        self, texts: list[str], text_ids: np.ndarray, byte_places: np.ndarray
    ) -> TokenPlaces:
        """Parses control tokens, and finds the tokens at `byte_places[i]` of text `text_ids[i]`."""
        batch = self._table(True).encode(texts)
        # A text's bytes follow the one byte of TEXT_START.
        places = batch.text_starts[text_ids] + 1 + byte_places
        pieces = batch.piece_starts.searchsorted(places, "right") - 1
        tokens_before_piece = batch.first_tokens[pieces] - batch.tokens.bounds[text_ids]

        # Where a place lies inside a piece, the reference counts that piece's tokens.
        encoder = self._piece_encoder(True)
        inside = np.flatnonzero(batch.piece_starts[pieces] < places)
        starts = batch.piece_starts[pieces[inside]].tolist()
        ends = batch.piece_starts[pieces[inside] + 1].tolist()
        counts = []
        for start, end, place in zip(starts, ends, places[inside].tolist(), strict=True):
            is_short = end - start < _MAX_REMEMBERED_BYTES
            count_tokens = encoder.count_tokens_cached if is_short else encoder.count_tokens
            counts.append(count_tokens(batch.data[start:end], place - start))
        within_piece = np.zeros((len(places), 2), np.int64)
        if counts:
            within_piece[inside] = counts
        ended = tokens_before_piece + within_piece[:, 0]
        started = tokens_before_piece + within_piece[:, 1]
        return TokenPlaces(batch.tokens, ended, started)

    def _table(self, parse: bool) -> "PieceTable":
        if parse not in self._tables:
            encoder = self._piece_encoder(parse)
            self._tables[parse] = PieceTable(encoder.cut_rule, encoder.encode)
        return self._tables[parse]


class _PieceEncoder:
    """Gives a piece the ids that it would have within its text.

    Ordinary pieces go to the family's quickest model. The few special ones go to the reference:
    those that start a text, that hold an added token or, in the `digits` family, that hold a digit.
    """

    def __init__(self, family: str, json: str, reference: ReferenceTokenizer, parse: bool) -> None:
        self._reference = reference
        self._parse = parse
        self.count_tokens_cached = lru_cache(maxsize=1 << 17)(self.count_tokens)
        definition = decode_definition(json)

        # The model comes first, since fastokens loads in a thread while the rest is prepared.
        self._encode_ordinary: Callable[[list[str]], Tokens]
        if family == "unigram":
            self._encode_ordinary = UnigramModel(reference.tokenizer(parse)).encode
        elif family == "wordpiece":
            self._encode_ordinary = WordPieceModel(reference.tokenizer(parse)).encode
        elif family == "sentencepiece":
            self._encode_ordinary = BpeModel(reference.tokenizer(parse), definition).encode
        else:
            assert family == "digits"
            bpe_json = msgspec.json.encode(define_without_digits(definition)).decode()
            self._fastokens = FastokensEngine(bpe_json, self._encode_with_reference)
            self._encode_ordinary = self._encode_with_fastokens
        self.cut_rule = make_cut_rule(family, definition, reference, parse)

        # A piece from inside a text must get no prefix space, so the reference sees it after this.
        self._context = EARLIER_TEXT if adds_prefix_space(family, definition) else ""
        self._context_tokens = len(reference.encode([self._context], parse).ids)

        # A normalized token matches whichever way its spaces are written, so the search for special
        # pieces then sees them all as plain spaces.
        added_tokens = reference.active_tokens(parse)
        self._space = " " if any(token.normalized for token in added_tokens) else METASPACE
        spellings = [token.content.replace(METASPACE, self._space) for token in added_tokens]
        pattern = ControlTokens([TEXT_START, *spellings]).pattern.pattern
        if family == "digits":
            pattern += f"|{_make_digit_pattern()}"
        self._special_pattern = re.compile(pattern)

    def encode(self, pieces: list[str]) -> Tokens:
        special = self._find_special(pieces)
        special_tokens = self._encode_with_reference([pieces[i] for i in special], self._parse)
        ordinary_pieces = pieces.copy()
        for index in special:
            ordinary_pieces[index] = ""
        tokens = self._encode_ordinary(ordinary_pieces)
        return tokens.replace({index: special_tokens[n] for n, index in enumerate(special)})

    def count_tokens(self, piece: bytes, place: int) -> tuple[int, int]:
        """Counts the piece's tokens that end by this byte, and those that start before it."""
        text, context_tokens = self._put_in_context(_decode(piece))
        character_place = len(text) - len(_decode(piece[place:]))
        _, ended, started = self._reference.encode_with_places(text, (), [character_place])
        return int(ended[0]) - context_tokens, int(started[0]) - context_tokens

    def _find_special(self, pieces: list[str]) -> list[int]:
        """Returns the special pieces' indexes. One search of them all is quicker than one each."""
        joined = _PIECE_SEPARATOR.join(pieces).replace(METASPACE, self._space)
        special = set()
        index = counted_up_to = 0
        for match in self._special_pattern.finditer(joined):
            index += joined.count(_PIECE_SEPARATOR, counted_up_to, match.start())
            counted_up_to = match.start()
            special.add(index)
        return sorted(special)

    def _encode_with_fastokens(self, pieces: list[str]) -> Tokens:
        if not self._fastokens.can_load():
            return self._encode_with_reference(pieces, self._parse)
        return self._fastokens.encode(pieces, self._parse)

    def _encode_with_reference(self, pieces: list[str], parse: bool) -> Tokens:
        in_context = [self._put_in_context(piece) for piece in pieces]
        tokens = self._reference.encode([text for text, _ in in_context], parse)
        return Tokens.join([tokens[i][skipped:] for i, (_, skipped) in enumerate(in_context)])

    def _put_in_context(self, piece: str) -> tuple[str, int]:
        """Returns a text that ends with the piece's tokens, and how many tokens precede them."""
        if piece.startswith(TEXT_START):
            return piece.removeprefix(TEXT_START), 0
        return self._context + piece, self._context_tokens


def _make_digit_pattern() -> str:
    """Matches what the reference takes for a digit and, to be safe, all of the higher planes."""
    first_plane = map(chr, [*range(0xD800), *range(0xE000, 0x10000)])
    # With letters around every character, only a digit becomes a word of one character.
    words = Digits(individual_digits=True).pre_tokenize_str("a" + "aa".join(first_plane) + "a")
    digits = "".join(word for word, _ in words if len(word) == 1)
    return f"[{digits}\U00010000-\U0010ffff]"


# With the bytes and ids of ordinary words, a full table takes about 150 MB.
_TABLE_CAPACITY = 1 << 21
_KEY_BYTES_PER_ENTRY = 24
# New pieces are encoded a limited number at a time. Python's strings cost far more memory than the
# table's bytes, and the reference takes over 100 bytes for each byte that it is given.
_MAX_PIECES_AT_ONCE = 1 << 15
_MAX_BYTES_AT_ONCE = 1 << 20

# UTF-8 uses neither of these bytes. `_decode` turns the first into TEXT_START.
_TEXT_START_BYTE, _KEY_END_BYTE = 0xFE, 0xFF
_TEXT_START_CODE = ord(TEXT_START)

# An entry of the table has these columns. The first two hold the piece's head: its first 16 bytes,
# padded with _KEY_END_BYTE. The others say where its key, the whole piece, and its ids start.
_HEAD_LOW, _HEAD_HIGH, _KEY_START, _IDS_START = range(4)
_HEAD_BYTES = 16
# Entry n of this array pads a word of eight bytes, of which the first n belong to the piece.
_PADDING = (np.triu(np.ones((9, 8), np.uint8)) * np.uint8(_KEY_END_BYTE)).view(np.uint64).ravel()
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# This many ids are copied for every piece, since a loop of the exact length would take longer.
_USUAL_IDS = 4
_LOOKUPS_AT_ONCE = 512


@dataclass(frozen=True)
class EncodedPieces:
    """A batch of texts, cut and encoded. Each of the three arrays has a last entry for the end."""

    tokens: Tokens
    # This is the texts' UTF-8, end to end, with the byte of TEXT_START before each text.
    data: bytes
    # These say where each text and each piece starts in `data`.
    text_starts: np.ndarray
    piece_starts: np.ndarray
    # This says where each piece starts in `tokens.ids`.
    first_tokens: np.ndarray


class PieceTable:
    """A hash table from each distinct piece of text to its ids, which `encode_pieces` supplies.

    When it is full it starts again from empty, since the common pieces soon come back.

    Most of the time goes on waiting for memory. So a batch passes through a series of short loops
    that hardly branch, and the processor can wait for many pieces at once.
    """

    def __init__(self, cut_rule: CutRule, encode_pieces: Callable[[list[str]], Tokens]) -> None:
        self._cut_rule = cut_rule
        self._encode_pieces = encode_pieces
        self._reset(_TABLE_CAPACITY)

    def _reset(self, capacity: int) -> None:
        # A slot holds the number of an entry. Entry 0 is never used, and stands for none.
        self._slots = np.zeros(2 * capacity, np.uint32)
        self._entries = np.zeros((capacity + 1, 4), np.uint64)
        self._num_entries = 1
        self._keys = np.zeros(_KEY_BYTES_PER_ENTRY * capacity, np.uint8)
        self._ids = np.zeros(capacity + _USUAL_IDS, np.uint32)

    def encode(self, texts: list[str]) -> EncodedPieces:
        """Cuts the texts into pieces, finds the pieces' entries, and gathers their ids."""
        utf8_texts = list(map(str.encode, texts))
        text_starts = np.cumsum([0, *map(len, utf8_texts)]) + np.arange(len(texts) + 1)
        # A last TEXT_START ends the last piece, and the zeros let any piece's head be read whole.
        data = bytes([_TEXT_START_BYTE]).join([b"", *utf8_texts, bytes(_HEAD_BYTES)])
        del utf8_texts
        array = np.frombuffer(data, np.uint8)

        starts = np.empty(len(data), np.int64)
        rule = self._cut_rule
        num_starts = _cut_text(array[:-_HEAD_BYTES], rule.classes, rule.allowed, starts)
        piece_starts = starts[:num_starts]
        piece_entries = self._find_entries(array, piece_starts)
        ids, first_tokens = _gather_ids(piece_entries, self._entries, self._ids)
        tokens = Tokens(ids, first_tokens[piece_starts.searchsorted(text_starts)])
        return EncodedPieces(tokens, data, text_starts, piece_starts, first_tokens)

    def _find_entries(self, data: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Returns the number of every piece's entry. New pieces are added and encoded."""
        # `words[i]` is the eight bytes from `data[i]` on, as one number.
        words = np.ndarray(len(data) - 7, np.uint64, data, strides=(1,))
        while True:
            slots, entries, keys = self._slots, self._entries, self._keys
            piece_entries = _find_short_pieces(words, starts, slots, entries)
            num_entries = _find_or_add_pieces(
                data, words, starts, slots, entries, keys, self._num_entries, piece_entries
            )
            if num_entries:
                break
            # The table is full. It grows only if this one batch has filled it from empty.
            was_empty = self._num_entries == 1
            capacity = len(entries) - 1
            self._reset(2 * capacity if was_empty else _TABLE_CAPACITY)
        try:
            while self._num_entries < num_entries:
                self._encode_next_entries(num_entries)
        except BaseException:
            # The table now has pieces without ids, and a worker's next task would use it.
            self._reset(_TABLE_CAPACITY)
            raise
        return piece_entries

    def _encode_next_entries(self, end_entry: int) -> None:
        """Encodes the first few of the entries that have no ids yet, which end at `end_entry`."""
        first = self._num_entries
        last = min(end_entry, first + _MAX_PIECES_AT_ONCE)
        key_starts = self._entries[first : last + 1, _KEY_START].astype(np.int64)
        num_fitting = int(key_starts.searchsorted(key_starts[0] + _MAX_BYTES_AT_ONCE, "right")) - 1
        count = max(1, num_fitting)
        keys = _decode(self._keys.data[key_starts[0] : key_starts[count] - 1])
        tokens = self._encode_pieces(keys.split(_decode(bytes([_KEY_END_BYTE]))))

        ids_start = int(self._entries[first, _IDS_START])
        ids_end = ids_start + len(tokens.ids)
        if ids_end + _USUAL_IDS > len(self._ids):
            grown = np.zeros(2 * ids_end + _USUAL_IDS, np.uint32)
            grown[:ids_start] = self._ids[:ids_start]
            self._ids = grown
        self._ids[ids_start:ids_end] = tokens.ids
        self._entries[first : first + count + 1, _IDS_START] = ids_start + tokens.bounds
        self._num_entries += count


def _decode(data: bytes | memoryview) -> str:
    """Decodes UTF-8, and turns the table's two marker bytes into halves of surrogate pairs."""
    return str(data, "utf-8", "surrogateescape")


# Numba tests whether a signed index counts from the end, so the hot loops use unsigned ones.
_unsigned = np.uint64


@jit
def _cut_text(
    data: np.ndarray, classes: np.ndarray, allowed: np.ndarray, starts: np.ndarray
) -> int:
    """Writes the places at which the rule allows a cut into `starts`, and returns their number."""
    position = num_starts = 0
    previous_class = _unsigned(0)
    while position < len(data):
        # Every place is written, and the next overwrites it unless it is counted below. A branch
        # here would often be mispredicted.
        starts[_unsigned(num_starts)] = position
        code = int(np.int64(data[_unsigned(position)]))
        position += 1
        if code == _TEXT_START_BYTE:
            code = _TEXT_START_CODE
        elif code >= 0x80:
            # In UTF-8, one to three more bytes follow, with six bits of the code point in each.
            more_bytes = 1 + int(code >= 0xE0) + int(code >= 0xF0)
            code &= 0x3F >> more_bytes
            for _ in range(more_bytes):
                code = (code << 6) | (data[_unsigned(position)] & 0x3F)
                position += 1
            code = min(code, len(classes) - 1)
        current_class = _unsigned(classes[_unsigned(code)])
        num_starts += allowed[previous_class, current_class]
        previous_class = current_class
    return num_starts


@jit
def _pad(word: np.uint64, size: int) -> np.uint64:
    """Keeps a word's first `size` bytes, and turns the others into _KEY_END_BYTE."""
    return word | _PADDING[_unsigned(max(0, min(size, 8)))]


@jit
def _mix(digest: np.uint64, word: np.uint64) -> np.uint64:
    digest = (digest ^ word) * _HASH_MULTIPLIER
    return digest ^ (digest >> _unsigned(32))


@jit
def _hash_head(low: np.uint64, high: np.uint64) -> np.uint64:
    return _mix(_mix(_mix(_HASH_MULTIPLIER, low), high), _HASH_MULTIPLIER)


@jit
def _find_short_pieces(
    words: np.ndarray, starts: np.ndarray, slots: np.ndarray, entries: np.ndarray
) -> np.ndarray:
    """The quick pass: finds the pieces that fit in a head, and lie in the first slot tried.

    Returns the number of every such piece's entry, and 0 for the other pieces.
    """
    piece_entries = np.empty(len(starts) - 1, np.uint32)
    slot_mask = _unsigned(len(slots) - 1)
    heads = np.empty((_LOOKUPS_AT_ONCE, 2), np.uint64)
    first_slots = np.empty(_LOOKUPS_AT_ONCE, np.uint64)
    for first in range(0, len(piece_entries), _LOOKUPS_AT_ONCE):
        found = piece_entries[first : first + _LOOKUPS_AT_ONCE]
        bounds = starts[first:]
        for i in range(len(found)):
            start = bounds[i]
            size = bounds[i + 1] - start
            low = _pad(words[_unsigned(start)], size)
            high = _pad(words[_unsigned(start + 8)], size - 8)
            heads[i, _HEAD_LOW] = low
            heads[i, _HEAD_HIGH] = high
            first_slots[i] = _hash_head(low, high) & slot_mask
        for i in range(len(found)):
            found[i] = slots[first_slots[i]]
        for i in range(len(found)):
            same_low = entries[found[i], _HEAD_LOW] == heads[i, _HEAD_LOW]
            same_high = entries[found[i], _HEAD_HIGH] == heads[i, _HEAD_HIGH]
            is_short = bounds[i + 1] - bounds[i] < _HEAD_BYTES
            # Multiplying clears a wrong entry without a branch, which would wait for the memory.
            found[i] *= same_low & same_high & is_short
    return piece_entries


@jit
def _find_or_add_pieces(
    data: np.ndarray,
    words: np.ndarray,
    starts: np.ndarray,
    slots: np.ndarray,
    entries: np.ndarray,
    keys: np.ndarray,
    num_entries: int,
    piece_entries: np.ndarray,
) -> int:
    """The thorough pass: finds or adds the pieces that the quick one left at 0.

    Returns the new number of entries, or 0 if the table is full. New entries have no ids yet.
    """
    slot_mask = len(slots) - 1
    for piece in range(len(piece_entries)):
        if piece_entries[piece]:
            continue
        start = starts[piece]
        size = starts[piece + 1] - start
        low = _pad(words[start], size)
        high = _pad(words[start + 8], size - 8)
        digest = _hash_head(low, high)
        for offset in range(_HEAD_BYTES, size, 8):
            digest = _mix(digest, _pad(words[start + offset], size - offset))

        # The search goes from slot to slot, until it meets the piece or an empty slot.
        slot = np.int64(digest) & slot_mask
        while slots[slot]:
            entry = slots[slot]
            if entries[entry, _HEAD_LOW] == low and entries[entry, _HEAD_HIGH] == high:
                if size < _HEAD_BYTES:
                    break
                key_start = np.int64(entries[entry, _KEY_START])
                matched = _HEAD_BYTES
                while matched < size and keys[key_start + matched] == data[start + matched]:
                    matched += 1
                if matched == size and keys[key_start + size] == _KEY_END_BYTE:
                    break
            slot = (slot + 1) & slot_mask

        if not slots[slot]:
            key_start = np.int64(entries[num_entries, _KEY_START])
            if num_entries + 1 == len(entries) or key_start + size >= len(keys):
                return 0
            for offset in range(size):
                keys[key_start + offset] = data[start + offset]
            keys[key_start + size] = _KEY_END_BYTE
            entries[num_entries, _HEAD_LOW] = low
            entries[num_entries, _HEAD_HIGH] = high
            slots[slot] = num_entries
            num_entries += 1
            entries[num_entries, _KEY_START] = key_start + size + 1
        piece_entries[piece] = slots[slot]
    return num_entries


@jit
def _gather_ids(
    piece_entries: np.ndarray, entries: np.ndarray, stored_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids of all the pieces, and the index at which each piece's ids start."""
    num_pieces = len(piece_entries)
    first_tokens = np.empty(num_pieces + 1, np.int64)
    sources = np.empty(num_pieces, np.uint64)
    num_ids = 0
    for piece in range(num_pieces):
        entry = _unsigned(piece_entries[piece])
        source = entries[entry, _IDS_START]
        first_tokens[piece] = num_ids
        sources[piece] = source
        num_ids += int(np.int64(entries[entry + _unsigned(1), _IDS_START] - source))
    first_tokens[-1] = num_ids

    # A piece with fewer than the usual ids copies too many, and the next piece overwrites them.
    ids = np.empty(num_ids + _USUAL_IDS, np.uint32)
    for piece in range(num_pieces):
        source = sources[piece]
        target = _unsigned(first_tokens[piece])
        for offset in range(_USUAL_IDS):
            ids[target + _unsigned(offset)] = stored_ids[source + _unsigned(offset)]
        offset = _USUAL_IDS
        while offset < first_tokens[piece + 1] - first_tokens[piece]:
            ids[target + _unsigned(offset)] = stored_ids[source + _unsigned(offset)]
            offset += 1
    return ids[:num_ids], first_tokens
