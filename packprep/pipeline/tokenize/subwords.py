"""The searches of Unigram and WordPiece, compiled, for the piece cache's new pieces.

    Unigram takes the tokens with the best total score.       "▁unaffable" -> "▁un", "aff", "able"
    WordPiece takes the longest token that fits, each time.   "unaffable" -> "una", "##ffa", "##ble"

Both repeat the reference's search exactly, with its normalizer, arithmetic and tie-breaks, in a
trie of the vocabulary's bytes. Neither knows of added tokens, so the texts must hold none.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise, repeat

import msgspec
import numpy as np
from tokenizers import Tokenizer

from packprep.jit import jit
from packprep.pipeline.tokenize.families import METASPACE
from packprep.pipeline.tokenize.tokens import Tokens

# The normalizer takes tens of bytes for a character, so a longer text goes to it in parts.
_MAX_NORMALIZED_CHARACTERS = 1 << 16
_FOUR_WORD_CHARACTERS = re.compile(r"[\w!-~]{4}")
_HANGUL_JAMO = range(0x1100, 0x1200)
# The reference scores an unknown character this far below the rarest token.
_UNKNOWN_PENALTY = 10.0

# The trie is a hash table of edges. A node is known by the slot of the edge that leads to it.
_ROOT = -1
_NO_TOKEN = -1
_HASH_MULTIPLIER = 0x9E3779B1


class UnigramModel:
    """Encodes texts as a Unigram tokenizer does.

    Its text can be cut only between words, so a fifth or more of it is new to the piece cache, and
    the reference would spend nearly all of its time in this search.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        # The library's parser can be off in a score's last bit, so the scores are taken from it.
        model = msgspec.json.decode(tokenizer.model.__getstate__())
        vocab = {token: token_id for token_id, (token, _) in enumerate(model["vocab"])}
        self._scores = np.array([score for _, score in model["vocab"]], np.float64)
        self._unknown_id = model["unk_id"]
        self._trie = _Trie(vocab)
        self._normalize = tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
        self._pre_tokenize = tokenizer.pre_tokenizer.pre_tokenize_str

        # Most pieces are white space and then a word that normalizing leaves as it is. For those,
        # only the white space goes through the library, and only once.
        stable = re.escape("".join(filter(self._is_stable, map(chr, range(0xD800)))))
        self._match_plain_piece = re.compile(f"([ \t\n\r]{{1,64}})([{stable}]+)").fullmatch
        self._mark_spaces = lru_cache(1 << 14)(lambda spaces: self._mark_words(spaces + "a")[:-1])

    def encode(self, texts: list[str]) -> Tokens:
        """Returns the ids of texts that hold no added token."""
        marked_texts = [
            self._mark_spaces(plain[1]) + plain[2] if plain else self._mark_words_in_parts(text)
            for text, plain in zip(texts, map(self._match_plain_piece, texts), strict=True)
        ]
        data = np.frombuffer("".join(marked_texts).encode(), np.uint8)
        first, second, third = METASPACE.encode()
        starts_word = (data[:-2] == first) & (data[1:-1] == second) & (data[2:] == third)
        word_bounds = np.append(np.flatnonzero(starts_word), len(data))

        # One word can be a whole document, so the search keeps little for each byte. It has the
        # size of the best path's last token, and scores only as far back as a token can reach.
        trie = self._trie
        last_sizes = np.zeros(len(data) + 1, np.min_scalar_type(trie.longest_token))
        path_scores = np.zeros(1 << trie.longest_token.bit_length(), np.float64)
        _find_best_paths(
            data, word_bounds, trie.edges, trie.token_ids, self._scores, path_scores, last_sizes
        )
        ids, first_tokens = _read_paths(
            data, word_bounds, trie.edges, trie.token_ids, self._unknown_id, last_sizes
        )
        first_words = np.cumsum([0, *map(str.count, marked_texts, repeat(METASPACE))])
        return Tokens(ids, first_tokens[first_words])

    def _is_stable(self, character: str) -> bool:
        """Whether normalizing leaves the character as it is, whatever comes before it."""
        # Only marks and the parts of Hangul syllables combine with what comes before them.
        if unicodedata.category(character)[0] not in "LNPS" or ord(character) in _HANGUL_JAMO:
            return False
        return character != METASPACE and self._normalize(character) == character

    def _mark_words(self, text: str) -> str:
        """Normalizes a text, and starts every word with METASPACE: "to  be" gives "▁to▁be"."""
        return "".join([word for word, _ in self._pre_tokenize(self._normalize(text))])

    def _mark_words_in_parts(self, text: str) -> str:
        if len(text) <= _MAX_NORMALIZED_CHARACTERS:
            return self._mark_words(text)
        bounds = [0, *self._find_safe_splits(text), len(text)]
        first, *others = (self._mark_words(text[start:end]) for start, end in pairwise(bounds))
        # The later parts begin inside a word, so the mark that each was given is taken away.
        return first + "".join(part.removeprefix(METASPACE) for part in others)

    def _find_safe_splits(self, text: str) -> Iterator[int]:
        """Yields places inside words, with two characters on each side that normalizing leaves."""
        position = _MAX_NORMALIZED_CHARACTERS
        while match := _FOUR_WORD_CHARACTERS.search(text, position):
            position = match.end()
            four = match[0]
            if all(self._normalize(part) == part for part in (four, four[:2], four[2:])):
                yield position - 2
                position += _MAX_NORMALIZED_CHARACTERS


@jit
def _find_best_paths(
    data: np.ndarray,
    word_bounds: np.ndarray,
    edges: np.ndarray,
    token_ids: np.ndarray,
    scores: np.ndarray,
    path_scores: np.ndarray,
    last_sizes: np.ndarray,
) -> None:
    """Viterbi's search: finds the best path of tokens from each word's start to its every byte.

    `last_sizes[i]` gets the size of the last token on the path that ends at byte i. That path's
    score is kept in `path_scores`, which is a ring. Of two equal paths, the first found stays.
    """
    unknown_score = scores.min() - _UNKNOWN_PENALTY
    ring_mask = len(path_scores) - 1
    for word in range(len(word_bounds) - 1):
        start = word_bounds[word]
        word_end = word_bounds[word + 1]
        path_scores[start & ring_mask] = 0.0
        while start < word_end:
            # In UTF-8, a character's first byte says how many bytes it has.
            lead = data[start]
            character_end = start + 1 + int(lead >= 0xC0) + int(lead >= 0xE0) + int(lead >= 0xF0)
            score_so_far = path_scores[start & ring_mask]
            node = _ROOT
            for end in range(start + 1, word_end + 1):
                node = _find_child(edges, node, data[end - 1])
                token = token_ids[node]
                # A character that is no token by itself can be passed as an unknown one.
                if token != _NO_TOKEN or end == character_end:
                    score = score_so_far + (unknown_score if token == _NO_TOKEN else scores[token])
                    if last_sizes[end] == 0 or score > path_scores[end & ring_mask]:
                        path_scores[end & ring_mask] = score
                        last_sizes[end] = end - start
                if edges[node] == 0 and end >= character_end:
                    break
            start = character_end


@jit
def _read_paths(
    data: np.ndarray,
    word_bounds: np.ndarray,
    edges: np.ndarray,
    token_ids: np.ndarray,
    unknown_id: int,
    last_sizes: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids on every word's best path, and the index at which each word's ids start."""
    ids = np.empty(len(data), np.uint32)
    first_tokens = np.zeros_like(word_bounds)
    num_ids = 0
    for word in range(len(word_bounds) - 1):
        # The path is followed from its end, and then reversed.
        first = num_ids
        end = word_bounds[word + 1]
        while end > word_bounds[word]:
            start = end - np.int64(last_sizes[end])
            node = _ROOT
            for position in range(start, end):
                node = _find_child(edges, node, data[position])
            token = unknown_id if token_ids[node] == _NO_TOKEN else token_ids[node]
            # A run of unknown characters becomes one token.
            follows_unknown = num_ids > first and ids[num_ids - 1] == unknown_id
            if not (token == unknown_id and follows_unknown):
                ids[num_ids] = token
                num_ids += 1
            end = start
        for offset in range((num_ids - first) // 2):
            left, right = first + offset, num_ids - 1 - offset
            ids[left], ids[right] = ids[right], ids[left]
        first_tokens[word + 1] = num_ids
    return ids[:num_ids], first_tokens


# WordPiece's search reads text in which a space ends a word, and a line break ends a text.
_WORD_END, _TEXT_END = " ", "\n"
_WORD_END_BYTE, _TEXT_END_BYTE = ord(_WORD_END), ord(_TEXT_END)
# These are halves of surrogate pairs, which no valid text holds.
_TEXT_SEPARATOR, _NEEDS_CONTEXT = "\ud800", "\ud801"


class WordPieceModel:
    """Encodes texts as BERT's tokenizer does."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        model = tokenizer.model
        vocab = tokenizer.get_vocab(with_added_tokens=False)
        self._trie = _Trie(vocab)
        self._spacing = _SpacingTable(tokenizer)
        self._prefix = np.frombuffer(model.continuing_subword_prefix.encode(), np.uint8)
        self._longest_word = model.max_input_chars_per_word
        self._unknown_id = vocab[model.unk_token]

    def encode(self, texts: list[str]) -> Tokens:
        """Returns the ids of texts that hold no added token."""
        spaced = _TEXT_SEPARATOR.join([*texts, ""]).translate(self._spacing)
        if _NEEDS_CONTEXT in spaced:
            spaced_texts = spaced.split(_TEXT_END)
            for index, text in enumerate(texts):
                if _NEEDS_CONTEXT in spaced_texts[index]:
                    spaced_texts[index] = self._spacing.space_words(text)
            spaced = _TEXT_END.join(spaced_texts)
        data = np.frombuffer(spaced.encode(), np.uint8)
        bounds = np.zeros(len(texts) + 1, np.int64)
        trie = self._trie
        ids = _take_longest_tokens(
            data,
            trie.edges,
            trie.token_ids,
            self._prefix,
            self._longest_word,
            self._unknown_id,
            bounds,
        )
        return Tokens(ids, bounds)


class _SpacingTable(dict[int, str]):
    """A table for `str.translate` that normalizes text, and puts a space wherever a word ends.

    "É" becomes "e", and "!" becomes " ! ". The reference is asked once about each character.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self[ord(_TEXT_SEPARATOR)] = _TEXT_END
        self._normalize = tokenizer.normalizer.normalize_str
        self._pre_tokenize = tokenizer.pre_tokenizer.pre_tokenize_str

    def space_words(self, text: str) -> str:
        """Has the reference do for a whole text what the table does for each character."""
        return _WORD_END.join(word for word, _ in self._pre_tokenize(self._normalize(text)))

    def __missing__(self, code_point: int) -> str:
        spaced = self.space_words(f"0{chr(code_point)}0")[1:-1]
        # A mark that survives may change places with its neighbours. An unassigned character may be
        # a mark that is too new for Python to know.
        may_move = any(unicodedata.category(c) in ("Mn", "Mc", "Me", "Cn") for c in spaced)
        self[code_point] = _NEEDS_CONTEXT if may_move else spaced
        return self[code_point]


@jit
def _take_longest_tokens(
    data: np.ndarray,
    edges: np.ndarray,
    token_ids: np.ndarray,
    prefix: np.ndarray,
    longest_word: int,
    unknown_id: int,
    bounds: np.ndarray,
) -> np.ndarray:
    """Returns WordPiece's ids, and writes into `bounds` where each text's ids start.

    Tokens inside a word start with `prefix`. A word that has over `longest_word` characters, or
    that the tokens cannot spell, becomes one unknown token.
    """
    prefix_node = _ROOT
    for byte in prefix:
        prefix_node = _find_child(edges, prefix_node, byte)
    ids = np.empty(len(data), np.uint32)
    num_ids = num_texts = 0
    word_start = num_characters = 0
    for word_end in range(len(data)):
        byte = data[word_end]
        if byte != _WORD_END_BYTE and byte != _TEXT_END_BYTE:
            # Bytes of the form 10xxxxxx continue a character.
            if (byte & 0xC0) != 0x80:
                num_characters += 1
            continue

        first_id = num_ids
        start = word_start
        can_be_spelled = num_characters <= longest_word
        while start < word_end and can_be_spelled:
            node = _ROOT if start == word_start else prefix_node
            can_be_spelled = False
            for position in range(start, word_end):
                node = _find_child(edges, node, data[position])
                if edges[node] == 0:
                    break
                if token_ids[node] != _NO_TOKEN:
                    ids[num_ids] = token_ids[node]
                    start = position + 1
                    can_be_spelled = True
            num_ids += 1
        if not can_be_spelled:
            ids[first_id] = unknown_id
            num_ids = first_id + 1

        if byte == _TEXT_END_BYTE:
            num_texts += 1
            bounds[num_texts] = num_ids
        word_start = word_end + 1
        num_characters = 0
    return ids[:num_ids]


class _Trie:
    """A vocabulary as a tree of bytes.

    `edges[slot]` holds the key of an edge, or 0 if the slot is empty. `token_ids[slot]` is the id
    of the token that ends with that edge, or _NO_TOKEN.
    """

    def __init__(self, vocab: dict[str, int]) -> None:
        tokens = list(map(str.encode, vocab))
        data = np.frombuffer(b"".join(tokens), np.uint8)
        bounds = np.cumsum([0, *map(len, tokens)])
        # An unknown character counts as a token, and has up to four bytes.
        self.longest_token = int(np.diff(bounds).max(initial=4))
        num_slots = 1 << (2 * len(data)).bit_length()
        self.edges = np.zeros(num_slots, np.int64)
        self.token_ids = np.full(num_slots, _NO_TOKEN, np.int32)
        ids = np.fromiter(vocab.values(), np.int32)
        _insert_tokens(data, bounds, ids, self.edges, self.token_ids)


@jit
def _insert_tokens(
    data: np.ndarray, bounds: np.ndarray, ids: np.ndarray, edges: np.ndarray, token_ids: np.ndarray
) -> None:
    for token in range(len(ids)):
        node = _ROOT
        for position in range(bounds[token], bounds[token + 1]):
            child = _find_child(edges, node, data[position])
            edges[child] = _edge_key(node, data[position])
            node = child
        if node != _ROOT:
            token_ids[node] = ids[token]


@jit
def _find_child(edges: np.ndarray, node: int, byte: int) -> int:
    """Returns the slot of the edge that leaves `node` with this byte, or else an empty slot.

    An empty slot serves as a node that has no token and no children.
    """
    key = _edge_key(node, byte)
    slot_mask = len(edges) - 1
    slot = ((key * _HASH_MULTIPLIER) >> 12) & slot_mask
    while edges[slot] and edges[slot] != key:
        slot = (slot + 1) & slot_mask
    return slot


@jit
def _edge_key(node: int, byte: int) -> int:
    """Returns a number for the edge that is never 0, even at the root."""
    return (node + 2) * 256 + byte
