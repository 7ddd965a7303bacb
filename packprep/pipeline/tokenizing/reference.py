"""The tokenizers library: what correct ids are."""

import secrets
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property

import msgspec
import numpy as np
from tokenizers import AddedToken, Tokenizer

from packprep.errors import PackprepError
from packprep.pipeline.tokenizing import windows
from packprep.pipeline.tokenizing.controls import Controls
from packprep.pipeline.tokenizing.tokens import Tokens

Ranges = Sequence[tuple[int, int]]


class _Model(msgspec.Struct):
    vocab: dict[str, int]


class _File(msgspec.Struct):
    model: _Model


def is_failure(error: BaseException) -> bool:
    """A Rust panic is no Exception, and neither is Ctrl-C."""
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"


class Reference:
    def __init__(self, name: str, json: str) -> None:
        self.name, self._json = name, json
        try:
            self._plain = Tokenizer.from_str(json)
            framed = self._plain.encode("a")
        except Exception as error:  # The library raises no narrower type.
            raise PackprepError(
                f"Tokenizer {name} cannot be loaded ({error}). Download or save it again."
            ) from error
        own = [i for i, sequence in enumerate(framed.sequence_ids) if sequence is not None]
        # What the post-processor puts around a text.
        self.before: list[int] = framed.ids[: own[0]] if own else []
        self.after: list[int] = framed.ids[own[-1] + 1 :] if own else framed.ids
        # It would also trim offsets, hiding which token holds a space.
        self._plain.post_processor = None
        if getattr(self._plain.model, "dropout", None):
            self._plain.model.dropout = None  # Random ids cannot be the same in every build.
        self.is_bpe = type(self._plain.model).__name__ == "BPE"
        self.added: dict[int, AddedToken] = self._plain.get_added_tokens_decoder()
        self.controls = Controls(t.content for t in self.added.values() if t.special)
        self._strippers = [i for i, t in self.added.items() if t.lstrip or t.rstrip]
        # Never in the output, and unguessable so that no text can hold it.
        self._mark = secrets.token_hex(12)

    @cached_property
    def token_bytes(self) -> np.ndarray:
        """How many bytes of text each id of a byte-level tokenizer stands for."""
        vocab, added = msgspec.json.decode(self._json, type=_File).model.vocab, self.added
        sizes = np.zeros(max(max(vocab.values()), max(added, default=0)) + 1, np.int64)
        sizes[list(vocab.values())] = list(map(len, vocab))  # One character stands for each byte.
        sizes[list(added)] = [len(token.content.encode()) for token in added.values()]
        return sizes

    def normalize(self, text: str) -> str:
        normalizer = self._plain.normalizer
        return normalizer.normalize_str(text) if normalizer else text

    def active(self, parse: bool) -> list[AddedToken]:
        """The added tokens that are looked for in text."""
        return [token for token in self.added.values() if parse or not token.special]

    def encode(self, texts: list[str], parse: bool) -> Tokens:
        """`parse` says whether control tokens in the texts become their ids or stay text."""
        try:
            tokenizer = self.tokenizer(parse)
            huge = {
                i: windows.ids_in_windows(tokenizer, text)
                for i, text in enumerate(texts)
                if len(text) > 4 * windows.WINDOW
            }
            texts = ["" if i in huge else text for i, text in enumerate(texts)]
            encoded = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        except BaseException as error:
            if not is_failure(error):
                raise
            raise PackprepError(
                f"Tokenizer {self.name} cannot encode the input ({error}). "
                "Use a tokenizer that covers it, or has an unknown token."
            ) from error
        return Tokens.from_lists([encoding.ids for encoding in encoded]).replace(huge)

    def encode_with_places(
        self, text: str, literals: Ranges, places: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids, and for each character place the tokens that end by it and start before it.

        Control tokens are parsed, except those in `literals`.
        """
        if literals:
            real_ids = self._aliases
            text, places = self._use_aliases(text, literals, places)
        ids, offsets = windows.encode_in_windows(self.tokenizer(not literals), text)
        if literals:
            ids = np.array([real_ids.get(index, index) for index in ids.tolist()], np.uint32)
        # A header token that swallows the answer's leading space is still no part of the answer.
        for index in np.flatnonzero(np.isin(ids, self._strippers)) if self._strippers else ():
            start, end = offsets[index]
            if core := text[start:end].strip():
                start += text[start:end].index(core)
                offsets[index] = start, start + len(core)
        starts, ends = np.maximum.accumulate(offsets).T
        return ids, np.searchsorted(ends, places, "right"), np.searchsorted(starts, places, "left")

    def tokenizer(self, parse: bool) -> Tokenizer:
        tokenizer = self._plain if parse else self._literal
        tokenizer.encode_special_tokens = not parse
        return tokenizer

    @cached_property
    def _literal(self) -> Tokenizer:
        """A Unigram model also holds control tokens as pieces, and would match them in text."""
        if type(self._plain.model).__name__ != "Unigram":
            return self._plain
        spec = msgspec.json.decode(self._json)
        hidden = {token: token + self._mark for token in self.controls.tokens}
        for piece in spec["model"]["vocab"]:
            piece[0] = hidden.get(piece[0], piece[0])
        for token in spec["added_tokens"]:
            token["content"] = hidden.get(token["content"], token["content"])
        return Tokenizer.from_buffer(msgspec.json.encode(spec | {"post_processor": None}))

    @cached_property
    def _aliases(self) -> dict[int, int]:
        """Gives each control token a second spelling that is parsed where the first stays text.

        Encoding the pieces apart would not do: stripping and prefix spaces depend on neighbours.
        """
        aliases = {
            index: AddedToken(
                self._mark + token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for index, token in self.added.items()
            if token.special
        }
        self._literal.add_tokens(list(aliases.values()))
        ids = {t.content: i for i, t in self._literal.get_added_tokens_decoder().items()}
        return {ids[alias.content]: index for index, alias in aliases.items()}

    def _use_aliases(
        self, text: str, literals: Ranges, places: Sequence[int]
    ) -> tuple[str, list[int]]:
        gaps = zip(
            [0, *(end for _, end in literals)], [*(s for s, _ in literals), len(text)], strict=True
        )
        real = [m.start() for gap in gaps for m in self.controls.pattern.finditer(text, *gap)]
        pieces = [text[a:b] for a, b in zip([0, *real], [*real, len(text)], strict=True)]
        moved = [place + len(self._mark) * bisect_left(real, place) for place in places]
        return self._mark.join(pieces), moved
