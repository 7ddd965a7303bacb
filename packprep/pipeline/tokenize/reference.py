"""The tokenizers library, which defines the correct ids.

It encodes whatever no fast engine can, and every fast engine is checked against it. It alone gives
the offsets of tokens in their text.
"""

import secrets
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import msgspec
import numpy as np
from tokenizers import AddedToken, Tokenizer, models

from packprep.errors import PackprepError
from packprep.pipeline.tokenize.definition import decode_definition
from packprep.pipeline.tokenize.tokens import ControlTokens, Tokens

# These are ranges of characters in which a control token is only text, as when a user typed it.
LiteralRanges = Sequence[tuple[int, int]]

# The library needs over 100 bytes of memory for a character, so it gets a huge text in windows.
_WINDOW_CHARACTERS = 1 << 19
_MAX_WINDOW_TRIES = 4


def is_library_failure(error: BaseException) -> bool:
    """Tells a tokenizing library's failure, which may be a Rust panic, from Ctrl-C and the like."""
    # A panic is no `Exception`, and its class cannot be imported.
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"


class ReferenceTokenizer:
    """A tokenizer as the tokenizers library runs it, without its post-processor.

    Wherever a method takes `parse`, that says whether control tokens in the text become their ids,
    or are encoded as ordinary text.
    """

    def __init__(self, name: str, json: str) -> None:
        self.name = name
        self._json = json
        try:
            self._tokenizer = Tokenizer.from_str(json)
            probe = self._tokenizer.encode("a")
        except Exception as error:  # The library raises no narrower type.
            raise PackprepError(
                f"Tokenizer {name} cannot be loaded ({error}). Download or save it again."
            ) from error

        # The post-processor puts these ids around a text. `Encoder` adds them instead, because the
        # post-processor would also trim the offsets, and so hide which token holds a space.
        in_text = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self.leading_ids: list[int] = probe.ids[: in_text[0]] if in_text else []
        self.trailing_ids: list[int] = probe.ids[in_text[-1] + 1 :] if in_text else probe.ids
        self._tokenizer.post_processor = None

        self.is_bpe = isinstance(self._tokenizer.model, models.BPE)
        # Dropout chooses merges at random, and every build must give the same ids.
        if self.is_bpe and self._tokenizer.model.dropout:
            self._tokenizer.model.dropout = None
        self.added: dict[int, AddedToken] = self._tokenizer.get_added_tokens_decoder()
        self.controls = ControlTokens(t.content for t in self.added.values() if t.special)
        self._stripping_ids = [i for i, t in self.added.items() if t.lstrip or t.rstrip]
        # This marks second spellings of control tokens. It is random so that no text can hold it,
        # and it never reaches the output.
        self._marker = secrets.token_hex(12)

    def encode(self, texts: list[str], parse: bool) -> Tokens:
        """Encodes the texts, with no BOS or EOS."""
        try:
            return encode_texts(self.tokenizer(parse), texts)
        except BaseException as error:
            if not is_library_failure(error):
                raise
            raise PackprepError(
                f"Tokenizer {self.name} cannot encode the input ({error}). "
                "Use a tokenizer that covers it, or has an unknown token."
            ) from error

    def encode_with_places(
        self, text: str, literals: LiteralRanges, places: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns one text's ids, and its `ended` and `started` as in `TokenPlaces`.

        Control tokens are parsed, except for those in `literals`.
        """
        if literals:
            real_ids = self._real_ids_of_aliases
            text, places = self._spell_with_aliases(text, literals, places)
        tokenizer = self.tokenizer(parse=not literals)
        tokens = np.concatenate(list(encode_in_windows(tokenizer, text)))
        ids, offsets = tokens[:, 0], tokens[:, 1:]
        if literals:
            ids = np.array([real_ids.get(token, token) for token in ids.tolist()], np.uint32)

        # An added token may swallow the white space beside it. Its offsets are narrowed, since a
        # header that swallows the answer's leading space is still no part of the answer.
        if self._stripping_ids:
            for index in np.flatnonzero(np.isin(ids, self._stripping_ids)):
                start, end = offsets[index]
                stripped = text[start:end].strip()
                if stripped:
                    start += text[start:end].index(stripped)
                    offsets[index] = start, start + len(stripped)
        starts, ends = np.maximum.accumulate(offsets).T
        return ids, np.searchsorted(ends, places, "right"), np.searchsorted(starts, places, "left")

    def tokenizer(self, parse: bool) -> Tokenizer:
        """Returns the library's object. It keeps this setting only until the next call."""
        tokenizer = self._tokenizer if parse else self._literal_tokenizer
        tokenizer.encode_special_tokens = not parse
        return tokenizer

    def normalize(self, text: str) -> str:
        """Applies the tokenizer's normalizer, if it has one."""
        normalizer = self._tokenizer.normalizer
        return normalizer.normalize_str(text) if normalizer else text

    def active_tokens(self, parse: bool) -> list[AddedToken]:
        """Returns the added tokens that are looked for in text."""
        return [token for token in self.added.values() if parse or not token.special]

    @cached_property
    def token_sizes(self) -> np.ndarray:
        """For each id of a byte-level tokenizer, the number of bytes of text that it stands for."""
        vocab = decode_definition(self._json)["model"]["vocab"]
        sizes = np.zeros(max([*vocab.values(), *self.added]) + 1, np.int64)
        # Such a vocabulary spells every byte as one character.
        sizes[list(vocab.values())] = list(map(len, vocab))
        sizes[list(self.added)] = [len(token.content.encode()) for token in self.added.values()]
        return sizes

    @cached_property
    def _literal_tokenizer(self) -> Tokenizer:
        """The tokenizer for text in which control tokens stay text.

        A Unigram model has its control tokens in its vocabulary too, and would match them there
        whatever the setting. It gets a copy in which they are renamed.
        """
        if not isinstance(self._tokenizer.model, models.Unigram):
            return self._tokenizer
        definition = msgspec.json.decode(self._json)
        renamed = {token: token + self._marker for token in self.controls.tokens}
        for entry in definition["model"]["vocab"]:
            entry[0] = renamed.get(entry[0], entry[0])
        for token in definition["added_tokens"]:
            token["content"] = renamed.get(token["content"], token["content"])
        return Tokenizer.from_buffer(msgspec.json.encode(definition | {"post_processor": None}))

    @cached_property
    def _real_ids_of_aliases(self) -> dict[int, int]:
        """Adds an alias for every control token, and maps the aliases' ids to the real ones.

        An alias is a second spelling, which is parsed even where the first stays text. One text can
        then hold both sorts. Encoding its parts separately would not do, because stripping and
        prefix spaces depend on a token's neighbours.
        """
        aliases = {
            token_id: AddedToken(
                self._marker + token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for token_id, token in self.added.items()
            if token.special
        }
        self._literal_tokenizer.add_tokens(list(aliases.values()))
        added = self._literal_tokenizer.get_added_tokens_decoder()
        id_of_content = {token.content: token_id for token_id, token in added.items()}
        return {id_of_content[alias.content]: real_id for real_id, alias in aliases.items()}

    def _spell_with_aliases(
        self, text: str, literals: LiteralRanges, places: Sequence[int]
    ) -> tuple[str, list[int]]:
        """Turns the control tokens outside `literals` into aliases, and moves the places along."""
        gap_starts = [0, *(end for _, end in literals)]
        gap_ends = [*(start for start, _ in literals), len(text)]
        token_starts = []
        for start, end in zip(gap_starts, gap_ends, strict=True):
            token_starts += [m.start() for m in self.controls.pattern.finditer(text, start, end)]
        parts = [text[start:end] for start, end in pairwise([0, *token_starts, len(text)])]
        moved = [place + len(self._marker) * bisect_left(token_starts, place) for place in places]
        return self._marker.join(parts), moved


def encode_texts(tokenizer: Tokenizer, texts: list[str]) -> Tokens:
    """Encodes texts of any length, without the post-processor's tokens."""
    huge_texts = {}
    for index, text in enumerate(texts):
        if len(text) > 4 * _WINDOW_CHARACTERS:
            ids = [tokens[:, 0].copy() for tokens in encode_in_windows(tokenizer, text)]
            huge_texts[index] = np.concatenate(ids)
    other_texts = ["" if index in huge_texts else text for index, text in enumerate(texts)]
    encodings = tokenizer.encode_batch_fast(other_texts, add_special_tokens=False)
    return Tokens.from_lists([encoding.ids for encoding in encodings]).replace(huge_texts)


@dataclass(frozen=True)
class _Window:
    """The encoding of the characters from `start` up to `end` of a longer text."""

    start: int
    end: int
    # There is a line for each token, with its id and its start and end in the whole text.
    tokens: np.ndarray
    starts_word: np.ndarray


def encode_in_windows(tokenizer: Tokenizer, text: str) -> Iterator[np.ndarray]:
    """Yields the tokens of the whole text in stretches, as lines of id, start and end.

    The windows overlap, and two are joined only where both give the same tokens for a long way. For
    BPE that proves the result, since a sequence of tokens is the encoding exactly if each adjacent
    pair is. Other models are also joined only between two words of the pre-tokenizer, which they
    encode independently.
    """
    joins_inside_words = isinstance(tokenizer.model, models.BPE)
    window = _encode_window(tokenizer, text, 0, _WINDOW_CHARACTERS)
    first_new_token = 0
    while window.end < len(text):
        for start in _propose_next_starts(window):
            next_window = _encode_window(tokenizer, text, start, _WINDOW_CHARACTERS)
            seam = _find_seam(window, next_window, joins_inside_words)
            if seam:
                index_in_window, index_in_next = seam
                yield window.tokens[first_new_token:index_in_window]
                window = next_window
                first_new_token = index_in_next
                break
        else:
            # No window could be joined on, so this one doubles and the search moves to its new end.
            window = _encode_window(tokenizer, text, window.start, 2 * (window.end - window.start))
    yield window.tokens[first_new_token:]


def _encode_window(tokenizer: Tokenizer, text: str, start: int, size: int) -> _Window:
    encoding = tokenizer.encode(text[start : start + size], add_special_tokens=False)
    tokens = np.empty((len(encoding), 3), np.uint32)
    tokens[:, 0] = encoding.ids
    tokens[:, 1:] = np.array(encoding.offsets, np.uint32).reshape(-1, 2) + start
    starts_word = np.diff(np.array(encoding.word_ids), prepend=-1) != 0
    return _Window(start, start + size, tokens, starts_word)


def _propose_next_starts(window: _Window) -> list[int]:
    """Returns places from which another window may fall into step: words, or else tokens."""
    overlap = _WINDOW_CHARACTERS // 16
    starts = window.tokens[:, 1].astype(np.int64)
    is_near = (starts >= window.end - overlap) & (starts < window.end - overlap * 3 // 4)
    word_starts = starts[is_near & window.starts_word]
    proposed = word_starts if len(word_starts) else starts[is_near]
    return list(np.unique(proposed)[:_MAX_WINDOW_TRIES].tolist())


def _find_seam(left: _Window, right: _Window, inside_words: bool) -> tuple[int, int] | None:
    """Returns one token's index in both windows, if they agree in the middle of their overlap."""
    middle = left.end - _WINDOW_CHARACTERS // 32
    reach = _WINDOW_CHARACTERS // 128
    compared = [middle - reach, middle + reach]
    left_start, left_end = np.searchsorted(left.tokens[:, 1], compared).tolist()
    right_start, right_end = np.searchsorted(right.tokens[:, 1], compared).tolist()
    if not np.array_equal(left.tokens[left_start:left_end], right.tokens[right_start:right_end]):
        return None
    # The seam must have a compared token on each side.
    for step in range(1, left_end - left_start):
        in_left, in_right = left_start + step, right_start + step
        if inside_words or (left.starts_word[in_left] and right.starts_word[in_right]):
            return in_left, in_right
    return None
