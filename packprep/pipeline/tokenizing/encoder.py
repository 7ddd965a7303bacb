"""One tokenizer as the kinds use it, whichever engine does the work."""

import msgspec
import numpy as np

from packprep.formats.manifest import TokenizerInfo
from packprep.pipeline.tokenizing.engine import Checker, Engine
from packprep.pipeline.tokenizing.fast import FastEngine
from packprep.pipeline.tokenizing.reference import Reference
from packprep.pipeline.tokenizing.tokens import Tokens
from packprep.pipeline.tokenizing.words import LONGEST_WORD, has_huge_word


def _quick_to_load(json: bytes) -> str:
    """Both libraries read merges a quarter faster as "a b" than as ["a", "b"]."""
    spec = msgspec.json.decode(json, type=dict[str, msgspec.Raw])
    model = msgspec.json.decode(spec["model"], type=dict[str, msgspec.Raw])
    try:
        merges = list(
            map(" ".join, msgspec.json.decode(model["merges"], type=list[tuple[str, str]]))
        )
    except (KeyError, msgspec.ValidationError):
        return json.decode()
    text = "\n".join(merges)
    # That form has no way to write a space, and takes "#version" for a comment.
    if text.count(" ") != len(merges) or "#version" in text:
        return json.decode()
    return msgspec.json.encode(spec | {"model": model | {"merges": merges}}).decode()


def _load(family: str | None, name: str, json: str) -> tuple[Engine, Reference]:
    if family == "bytes":
        # fastokens loads in a thread while the reference loads here, hence the lambda.
        engine = FastEngine(json, lambda texts, parse: reference.encode(texts, parse))
        reference = Reference(name, json)
        return engine.loaded(), reference
    reference = Reference(name, json)
    if family is None:
        return reference, reference
    # Numba takes half a second to load.
    from packprep.pipeline.tokenizing.pieces import PieceEngine

    return PieceEngine(family, json, reference), reference


class Encoder:
    def __init__(self, data: bytes, info: TokenizerInfo, family: str | None) -> None:
        """With no `family`, the reference does all of the work."""
        self.family = family
        self.engine, self.reference = _load(family, info.name, _quick_to_load(data))
        self.checker = Checker(self.engine, self.reference)
        self._eos = info.eos_id or 0
        self.controls = self.reference.controls

    def warm_up(self, parse: bool) -> None:
        """Has the engine build its tables, without the threads that a long text would start."""
        self.engine.encode(["a b"], parse)

    def refuses(self, text: str) -> bool:
        """Whether it holds a huge word. The answer is the same for every engine."""
        return len(text) > LONGEST_WORD and has_huge_word(text, self.reference.is_bpe)

    def encode(self, texts: list[str], parse: bool) -> Tokens:
        tokens = self.engine.encode(texts, parse)
        if self.family:
            self.checker.check(texts, tokens, parse)
        return tokens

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

    def have_ended(self, texts: list[str]) -> np.ndarray:
        """Whether each ends in the EOS, perhaps with the line break that a template adds."""
        if (eos := self.reference.added.get(self._eos)) is None:
            return np.zeros(len(texts), bool)
        return np.array([text.rstrip().endswith(eos.content) for text in texts], bool)

    def frame(self, tokens: Tokens, which: np.ndarray, ended: np.ndarray | None = None) -> Tokens:
        """Adds the post-processor's tokens to the chosen sequences, and an EOS unless `ended`."""
        if not which.any():
            return tokens
        return tokens.wrap(which, self.reference.before, self.reference.after, self._eos, ended)
