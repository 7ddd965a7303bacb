"""All that turns a record into a document, frozen so that it can be fingerprinted and sent."""

from dataclasses import dataclass, field
from typing import Any

from packprep.formats.columns import COLUMNS, Column
from packprep.formats.manifest import TokenizerInfo
from packprep.pipeline.options import Options


@dataclass(frozen=True, kw_only=True)
class Recipe:
    options: Options
    kept: tuple[Column, ...] = ()
    # None if the input is token ids and nothing says whose.
    tokenizer: TokenizerInfo | None = None
    # The tokenizer's family, if a fast engine is to be used.
    family: str | None = None
    named_tokens: dict[str, str] = field(default_factory=dict)
    templates: dict[str, str] = field(default_factory=dict)
    # Some input has only masks to show its prompts, and a copy of it must get the same hash.
    prompts_by_mask: bool = False
    # Of earlier records, or of excluded ones
    drops_copies: bool = False
    # As in the manifest. If it is None, the reason for refusing a record with images.
    processor: dict[str, Any] | None = None
    why_no_images: str = (
        "The file's first records have none, so the build is for text. "
        "Pass --image-root DIR, such as the file's folder, to read them."
    )

    @property
    def columns(self) -> list[Column]:
        """All that documents may have."""
        return [*COLUMNS, *self.kept]

    @property
    def tokenizer_file(self) -> str:
        """The merged tokenizer.json's name among the shared working files."""
        return f"tokenizer-{self.tokenizer and self.tokenizer.hash.partition(':')[2]}.json"
