"""One tokenizer as the kinds use it, whichever engine does the work."""

import numpy as np

from packprep.formats.manifest import TokenizerInfo
from packprep.pipeline.tokenizing.fast import FastEngine
from packprep.pipeline.tokenizing.reference import Reference
from packprep.pipeline.tokenizing.tokens import Tokens


class Encoder:
    def __init__(self, json: str, info: TokenizerInfo, fast: bool) -> None:
        self.reference = Reference(info.name, json)
        self._fast = FastEngine(json, self.reference) if fast else None
        self._eos = info.eos_id or 0
        self.controls = self.reference.controls
        # How many tokens `frame` puts before a text.
        self.lead = len(self.reference.before)
        # Characters of the next batch to check beyond the usual sample.
        self.extra_checked = 0

    @property
    def token_bytes(self) -> np.ndarray | None:
        """How many bytes of text each id stands for, where that gives the tokens' offsets."""
        return self._fast.token_bytes if self._fast else None

    def encode(self, texts: list[str], parse: bool) -> Tokens:
        if self._fast is None:
            return self.reference.encode(texts, parse)
        extra, self.extra_checked = self.extra_checked, 0
        return self._fast.encode(texts, parse, extra)

    def frame(self, tokens: Tokens, which: np.ndarray) -> Tokens:
        """Adds the post-processor's tokens and an EOS to the chosen sequences."""
        if not which.any():
            return tokens
        return tokens.wrap(which, self.reference.before, self.reference.after, self._eos)
