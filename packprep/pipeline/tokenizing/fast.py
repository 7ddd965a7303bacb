"""fastokens, for byte-level BPE."""

from functools import cached_property

import fastokens
import msgspec
import numpy as np

from packprep.pipeline.tokenizing.allowlist import diverges
from packprep.pipeline.tokenizing.engine import EngineMismatch
from packprep.pipeline.tokenizing.reference import Reference, is_failure
from packprep.pipeline.tokenizing.tokens import Tokens


class FastEngine:
    def __init__(self, json: str, reference: Reference) -> None:
        self._reference = reference
        spec = msgspec.json.decode(json, type=dict[str, msgspec.Raw])
        # Neither is used, and fastokens refuses some kinds of each.
        bare = msgspec.json.encode({**spec, "post_processor": None, "decoder": None})
        try:
            self._tokenizer = fastokens.Tokenizer.from_json_str(bare.decode())
        except ValueError as error:
            raise EngineMismatch(f"it cannot load this tokenizer ({error})") from error

    @cached_property
    def token_bytes(self) -> np.ndarray:
        """How many bytes of text each id stands for."""
        vocab, added = self._reference.vocab(), self._reference.added
        sizes = np.zeros(max(max(vocab.values()), max(added, default=0)) + 1, np.int64)
        sizes[list(vocab.values())] = list(map(len, vocab))  # One character stands for each byte.
        sizes[list(added)] = [len(token.content.encode()) for token in added.values()]
        return sizes

    def encode(self, texts: list[str], parse: bool) -> Tokens:
        try:
            ids, bounds = self._tokenizer.encode_batch_flat(texts, split_special_tokens=not parse)
        except BaseException as error:
            # Its regex engine gives up on very long runs.
            if not is_failure(error):
                raise
            if len(texts) == 1:
                return self._reference.encode(texts, parse)
            return Tokens.join([self.encode([text], parse).ids for text in texts])
        tokens = Tokens(np.frombuffer(ids, "<u4"), np.frombuffer(bounds, "<i8"))
        known = [i for i, text in enumerate(texts) if diverges(text)]
        return tokens.replace({i: self._reference.encode([texts[i]], parse).ids for i in known})
