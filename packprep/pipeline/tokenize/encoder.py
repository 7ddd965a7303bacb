"""One tokenizer as the rest of the pipeline uses it, whichever engine does the work.

    encoder = Encoder(spec.json, spec.info, spec.family)
    tokens = encoder.encode(["Say hello"], parse=False)      # "Say", " hel", "lo"
    tokens = encoder.frame(tokens, tokens.lengths > 0)       # BOS, "Say", " hel", "lo", EOS

A loss mask also needs to know which tokens lie at which characters: see `encode_with_places`.
"""

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import chain, compress
from typing import Any, cast

import msgspec
import numpy as np

from packprep.formats.manifest import TokenizerInfo
from packprep.pipeline.tokenize.cache import cached
from packprep.pipeline.tokenize.definition import join_merges
from packprep.pipeline.tokenize.engines import Engine, EngineChecker, FastokensEngine
from packprep.pipeline.tokenize.piece_cache import PieceCacheEngine
from packprep.pipeline.tokenize.pruned import PrunedReference
from packprep.pipeline.tokenize.reference import LiteralRanges, ReferenceTokenizer
from packprep.pipeline.tokenize.tokens import EARLIER_TEXT, ControlTokens, TokenPlaces, Tokens

# A tokenizer works on a word as a whole, at about a second and 40 MB for each million letters.
LONGEST_WORD = 10_000_000
HUGE_WORD = (
    f"the text holds a word of over {LONGEST_WORD:,} characters, the limit. "
    "Break it up with spaces, or split the record."
)
# To most models, a word is a run of white space or of anything else. A BPE either parts letters,
# punctuation and digits too, or can be encoded in windows that meet anywhere.
_WORD_PATTERNS = (r"\S*", r"\s*")
_BPE_WORD_PATTERNS = (r"[^\s0-9!-/:-@\[-`{-~]*", r"[^\s0-9A-Za-z]*", r"\d*", r"\s*")
# The reference encodes less text than this about as soon as a fast engine has loaded.
_WORTH_A_FAST_ENGINE = 1 << 20


class Encoder:
    """Encodes texts with the family's engine, or with the reference if `family` is None.

    A fast engine can take seconds to load, so the reference serves until the text is no longer
    small. A file's size could not say when that is, as templates and compression multiply it.
    """

    def __init__(self, data: bytes, info: TokenizerInfo, family: str | None) -> None:
        self.family = family
        # This is None until it has been loaded.
        self.fast_engine: Engine | None = None
        # This many characters of the next batch are checked, beyond the usual sample.
        self.extra_check = 0
        self._data = data
        self._name = info.name
        self._eos_id = info.eos_id or 0
        self._is_pruning = family in ("bytes", "digits")
        self._characters_seen = 0

    @property
    def reference(self) -> ReferenceTokenizer:
        """The reference, which may know only the tokens of the texts given to `prepare`."""
        return self._pruned_reference if self._is_pruning else self._whole_reference

    @cached_property
    def controls(self) -> ControlTokens:
        """Chats need these before it is known which reference to load, so they load none."""
        return ControlTokens(t["content"] for t in added_tokens(self._data) if t["special"])

    @cached_property
    def _pruned_reference(self) -> PrunedReference:
        return PrunedReference(self._name, self._data)

    @cached_property
    def _whole_reference(self) -> ReferenceTokenizer:
        return ReferenceTokenizer(self._name, self._json)

    @cached_property
    def _json(self) -> str:
        return cached(str, partial(join_merges, self._data), self._data)

    def warm_up(self, parse: bool) -> None:
        """Loads all that a large input needs, without the threads that a long text would start."""
        self._load_fast_engine()
        (self.fast_engine or self.reference).encode(["a b"], parse)

    def prepare(self, texts: list[str], has_literals: bool = False) -> None:
        """Loads the quickest engine for these texts and those before them."""
        if self.fast_engine:
            return
        self._characters_seen += sum(map(len, texts))
        if not is_small(self._characters_seen):
            self._load_fast_engine()
        elif self._is_pruning:
            # Literals need aliases, whose ids the library counts from the vocabulary's size.
            self._is_pruning = not has_literals and self._pruned_reference.load_tokens_of(texts)

    def _load_fast_engine(self) -> None:
        if self.fast_engine or not self.family:
            return
        self._is_pruning = False
        engine: Engine
        if self.family == "bytes":
            # fastokens loads in a thread while the reference loads here. The lambda stands in for
            # the reference, which does not exist yet.
            engine = FastokensEngine(self._json, lambda texts, parse: whole.encode(texts, parse))
            whole = self._whole_reference
            engine.wait_until_loaded()
        else:
            engine = PieceCacheEngine(self.family, self._json, self._whole_reference)
        self._checker = EngineChecker(engine, self._whole_reference)
        self.fast_engine = engine

    def refuses(self, text: str) -> bool:
        """Whether the text holds a word that is too long. Every engine has the same limit."""
        return len(text) > LONGEST_WORD and _has_huge_word(text, self.reference.is_bpe)

    def encode(self, texts: list[str], parse: bool) -> Tokens:
        """Returns the texts' ids. If `parse` is false, control tokens in them are only text."""
        self.prepare(texts)
        if not self.fast_engine:
            return self.reference.encode(texts, parse)
        tokens = self.fast_engine.encode(texts, parse)
        self.check(texts, tokens, parse)
        return tokens

    def check(self, texts: list[str], tokens: Tokens, parse: bool) -> None:
        """Raises EngineMismatch if it finds that the fast engine's ids are not the reference's."""
        self._checker.check(texts, tokens, parse, self.extra_check)
        self.extra_check = 0

    def encode_parts(self, parts: list[str], continues: list[bool]) -> Tokens:
        """Encodes parts of texts. One that `continues` its text gets no space put before it."""
        context_length = self._context_length
        if not context_length:
            return self.encode(parts, parse=False)
        pairs = zip(parts, continues, strict=True)
        tokens = self.encode(
            [EARLIER_TEXT + part if later else part for part, later in pairs], False
        )
        starts = np.where(continues, context_length, 0)
        return Tokens.join([tokens[index][start:] for index, start in enumerate(starts)])

    @cached_property
    def _context_length(self) -> int:
        """The tokens of EARLIER_TEXT, or 0 if a text's start is encoded like any other place."""
        texts = [EARLIER_TEXT, EARLIER_TEXT + "a", "a"]
        self.prepare(texts)
        probes = self.reference.encode(texts, parse=False)
        length = len(probes[0])
        return 0 if np.array_equal(probes[1][length:], probes[2]) else length

    def have_ended(self, texts: list[str]) -> np.ndarray:
        """Says of each text whether it ends in the EOS, perhaps followed by white space."""
        eos = self.reference.added.get(self._eos_id)
        if eos is None:
            return np.zeros(len(texts), bool)
        return np.array([text.rstrip().endswith(eos.content) for text in texts], bool)

    def frame(self, tokens: Tokens, which: np.ndarray, ended: np.ndarray | None = None) -> Tokens:
        """Puts the post-processor's tokens, such as a BOS, and one EOS around some sequences.

        `which` selects them, and must not select an empty one. A sequence gets no tokens that it
        already has there, and no EOS if it has `ended`.
        """
        if not which.any():
            return tokens
        leading, trailing = self.reference.leading_ids, self.reference.trailing_ids
        starts = tokens.bounds[:-1][which]
        ends = tokens.bounds[1:][which]
        frame_ids = np.array([*leading, *trailing, self._eos_id], tokens.ids.dtype)

        # This table has a line for each selected sequence, and a column for each id of the frame.
        needed = np.ones((len(starts), len(frame_ids)), bool)
        needed[tokens.start_with(leading)[which], : len(leading)] = False
        needed[tokens.end_with(trailing)[which], len(leading) : -1] = False
        last_ids = trailing[-1] if trailing else tokens.ids[ends - 1]
        needed[:, -1] = last_ids != self._eos_id
        if ended is not None:
            needed[ended[which], len(leading) :] &= frame_ids[len(leading) :] != self._eos_id

        # One insertion serves both ends, so the ids are copied only once.
        positions = np.repeat([starts, ends], [len(leading), len(trailing) + 1], axis=0).T
        new_ids = np.broadcast_to(frame_ids, needed.shape)
        ids = np.insert(tokens.ids, positions[needed], new_ids[needed])
        num_added = np.zeros(len(tokens), np.int64)
        num_added[which] = needed.sum(axis=1)
        return Tokens(ids, tokens.bounds + np.append(0, num_added.cumsum()))

    def leads(self, tokens: Tokens, which: np.ndarray) -> np.ndarray:
        """Returns how many tokens `frame` would put before each sequence."""
        leading = self.reference.leading_ids
        return np.where(which & ~tokens.start_with(leading), len(leading), 0)

    def lead(self, tokens: Tokens, leads: np.ndarray) -> Tokens:
        """Adds only the tokens that go before the sequences, as `leads` has counted them."""
        if not leads.any():
            return tokens
        new_ids = np.tile(self.reference.leading_ids, np.count_nonzero(leads))
        ids = np.insert(tokens.ids, np.repeat(tokens.bounds[:-1], leads), new_ids)
        return Tokens(ids, tokens.bounds + np.append(0, leads.cumsum()))


def is_small(characters: int) -> bool:
    """Whether so much text is left to the reference."""
    return characters < _WORTH_A_FAST_ENGINE


def added_tokens(json: bytes) -> list[dict[str, Any]]:
    """Returns the entries of a tokenizer.json for the tokens that are looked for in text."""
    definition = msgspec.json.decode(json, type=dict[str, msgspec.Raw])
    return list(msgspec.json.decode(definition["added_tokens"]))


def mark_control_tokens(json: bytes, sentinels: Sequence[str], parsed: Sequence[str]) -> bytes:
    """Changes which added tokens are control tokens. Any other is parsed wherever it is typed.

    Qwen and DeepSeek do not call their sentinels control tokens, nor markers like <|file_sep|>.
    """
    if not (sentinels or parsed):
        return json
    tokens = added_tokens(json)
    for token in tokens:
        content = token["content"]
        if content in parsed:
            token["special"] = False
        elif content in sentinels or (parsed and content.startswith(("<|", "<｜"))):
            token["special"] = True
    definition = msgspec.json.decode(json, type=dict[str, msgspec.Raw])
    return msgspec.json.encode({**definition, "added_tokens": tokens})


def _has_huge_word(text: str, is_bpe: bool) -> bool:
    """A huge word must lie across a multiple of the limit, so only those places are looked at."""
    for pattern in map(re.compile, _BPE_WORD_PATTERNS if is_bpe else _WORD_PATTERNS):
        for place in range(LONGEST_WORD, len(text), LONGEST_WORD):
            rest_of_word = pattern.match(text, place, place + LONGEST_WORD + 1)
            assert rest_of_word is not None  # Every pattern matches an empty text.
            end = rest_of_word.end()
            if end > LONGEST_WORD and pattern.fullmatch(text, end - LONGEST_WORD - 1, end):
                return True
    return False


def encode_with_places(
    encoder: Encoder,
    texts: list[str],
    literals: Sequence[LiteralRanges],
    places: Sequence[Sequence[int]],
) -> TokenPlaces:
    """Encodes the texts, and finds the tokens at `places[i]`, which count characters of text i.

    Control tokens are parsed, except for those in `literals[i]`.
    """
    counts = np.fromiter(map(len, places), np.int64, len(places))
    text_ids = np.repeat(np.arange(len(texts)), counts)
    all_places = np.fromiter(chain.from_iterable(places), np.int64, len(text_ids))
    needs_reference = np.fromiter(map(bool, literals), bool, len(texts))
    encoder.prepare(texts, has_literals=bool(needs_reference.any()))
    if not encoder.fast_engine or encoder.family == "unigram":
        # A Unigram's normalizer shifts the offsets of a whole text if it drops the first character,
        # so pieces cannot give the reference's offsets.
        no_tokens = Tokens(np.zeros(0, np.uint32), np.zeros(len(texts) + 1, np.int64))
        found = TokenPlaces(no_tokens, np.zeros_like(all_places), np.zeros_like(all_places))
        needs_reference[:] = True
    elif encoder.family == "bytes":
        found, is_exact = _find_places_by_token_sizes(encoder, texts, text_ids, all_places)
        needs_reference |= ~is_exact
    else:
        byte_places, _ = _count_in_bytes(texts, text_ids, all_places)
        engine = cast(PieceCacheEngine, encoder.fast_engine)
        found = engine.encode_with_places(texts, text_ids, byte_places)
        encoder.check(texts, found.tokens, parse=True)

    first_places = np.append(0, counts.cumsum())
    reference_ids = {}
    for i in np.flatnonzero(needs_reference).tolist():
        ids, ended, started = encoder.reference.encode_with_places(texts[i], literals[i], places[i])
        reference_ids[i] = ids
        found.ended[first_places[i] : first_places[i + 1]] = ended
        found.started[first_places[i] : first_places[i + 1]] = started
    return TokenPlaces(found.tokens.replace(reference_ids), found.ended, found.started)


def _find_places_by_token_sizes(
    encoder: Encoder, texts: list[str], text_ids: np.ndarray, places: np.ndarray
) -> tuple[TokenPlaces, np.ndarray]:
    """fastokens gives no offsets, but a byte-level tokenizer's token sizes add up to them.

    That holds only for a text that the tokenizer leaves unchanged. The second result says which.
    """
    tokens = encoder.encode(texts, parse=True)
    token_starts = _add_up_sizes(tokens.ids, encoder.reference.token_sizes)
    text_starts = token_starts[tokens.bounds]

    byte_places, text_sizes = _count_in_bytes(texts, text_ids, places)
    byte_places += text_starts[text_ids]
    token_at_place = np.searchsorted(token_starts, byte_places, "right") - 1
    ended = token_at_place - tokens.bounds[text_ids]
    is_inside_token = token_starts[token_at_place] < byte_places
    started = np.where(is_inside_token, ended + 1, ended)

    is_normalized = np.array([unicodedata.is_normalized("NFC", text) for text in texts], bool)
    is_unchanged = is_normalized & (np.diff(text_starts) == text_sizes)
    return TokenPlaces(tokens, ended, started), is_unchanged


def _add_up_sizes(ids: np.ndarray, token_sizes: np.ndarray) -> np.ndarray:
    """Returns the byte at which each token starts, and then the total."""
    starts = np.empty(len(ids) + 1, np.int64)
    starts[0] = 0
    # A stretch of this length stays in the processor's cache, which triples the speed.
    stretch = 1 << 14
    for first in range(0, len(ids), stretch):
        sizes = token_sizes.take(ids[first : first + stretch])
        sizes[0] += starts[first]
        sizes.cumsum(out=starts[first + 1 : first + 1 + stretch])
    return starts


def _count_in_bytes(
    texts: list[str], text_ids: np.ndarray, places: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Converts the places, and the texts' lengths, from characters to bytes of UTF-8.

    A place moves by the number of continuation bytes before it in its text. Only the texts that are
    not ASCII have any, so only those are encoded, end to end.
    """
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    is_wide = ~np.fromiter(map(str.isascii, texts), bool, len(texts))
    utf8 = b"".join(map(str.encode, compress(texts, is_wide.tolist())))
    # Continuation bytes run from 0x80 to 0xBF, which are the signed bytes below -64.
    continuations = np.flatnonzero(np.frombuffer(utf8, np.int8) < -64)
    characters_begun = continuations - np.arange(len(continuations))

    text_starts = np.append(0, np.where(is_wide, lengths, 0).cumsum())
    before_text = np.searchsorted(characters_begun, text_starts, "right")
    before_place = np.searchsorted(characters_begun, text_starts[text_ids] + places, "right")
    shifts = np.where(is_wide[text_ids], before_place - before_text[text_ids], 0)
    return places + shifts, lengths + np.diff(before_text)
