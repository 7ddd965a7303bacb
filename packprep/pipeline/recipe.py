"""All that turns a record into a document, frozen so that it can be fingerprinted and sent."""

from dataclasses import dataclass

from packprep.formats.manifest import TokenizerInfo
from packprep.pipeline.options import Options


@dataclass(frozen=True, kw_only=True)
class Recipe:
    options: Options
    tokenizer: TokenizerInfo
    fast: bool
    named_tokens: dict[str, str]
    templates: dict[str, str]

    @property
    def tokenizer_file(self) -> str:
        """The merged tokenizer.json's name among the working files."""
        return f"tokenizer-{self.tokenizer.hash.partition(':')[2]}.json"

    @property
    def id_type(self) -> str:
        return "<u2" if self.tokenizer.vocab_size <= 1 << 16 else "<u4"
