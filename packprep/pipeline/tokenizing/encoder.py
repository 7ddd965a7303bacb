"""One tokenizer as the kinds use it, whichever engine does the work."""

import numpy as np

from packprep.formats.manifest import TokenizerInfo
from packprep.pipeline.tokenizing.engine import CheckedEngine, Engine
from packprep.pipeline.tokenizing.fast import FastEngine
from packprep.pipeline.tokenizing.reference import Reference
from packprep.pipeline.tokenizing.tokens import Tokens
from packprep.pipeline.tokenizing.words import LONGEST_WORD, has_huge_word


class Encoder:
    def __init__(self, json: str, info: TokenizerInfo, family: str | None) -> None:
        """With no `family`, the reference does all of the work."""
        self.reference = Reference(info.name, json)
        self._bytes = FastEngine(json, self.reference) if family in ("bytes", "digits") else None
        engine: Engine = self._bytes or self.reference
        if family and family != "bytes":
            # Numba takes half a second to load.
            from packprep.pipeline.tokenizing.pieces import PieceEngine

            engine = PieceEngine(family, json, self.reference, engine)
        self._fast = CheckedEngine(engine, self.reference) if family else None
        self._eos = info.eos_id or 0
        self.controls = self.reference.controls
        # Characters of the next batch to check beyond the usual sample.
        self.extra_checked = 0

    @property
    def token_bytes(self) -> np.ndarray | None:
        """How many bytes of text each id stands for, where that gives the tokens' offsets."""
        return self._bytes.token_bytes if self._bytes else None

    def refuses(self, text: str) -> bool:
        """Whether it holds a huge word. The answer is the same for every engine."""
        return len(text) > LONGEST_WORD and has_huge_word(text, self.reference.is_bpe)

    def encode(self, texts: list[str], parse: bool) -> Tokens:
        if self._fast is None:
            return self.reference.encode(texts, parse)
        extra, self.extra_checked = self.extra_checked, 0
        return self._fast.encode(texts, parse, extra)

    def leads(self, tokens: Tokens, which: np.ndarray) -> np.ndarray:
        """How many tokens `frame` puts before each sequence."""
        before = self.reference.before
        return np.where(which & ~tokens.has(which, before), len(before), 0)

    def lead(self, tokens: Tokens, leads: np.ndarray) -> Tokens:
        """Adds only those."""
        if not leads.any():
            return tokens
        before = np.tile(self.reference.before, np.count_nonzero(leads))
        ids = np.insert(tokens.ids, np.repeat(tokens.bounds[:-1], leads), before)
        return Tokens(ids, tokens.bounds + np.append(0, leads.cumsum()))

    def frame(self, tokens: Tokens, which: np.ndarray) -> Tokens:
        """Adds the post-processor's tokens and an EOS to the chosen sequences."""
        if not which.any():
            return tokens
        return tokens.wrap(which, self.reference.before, self.reference.after, self._eos)
