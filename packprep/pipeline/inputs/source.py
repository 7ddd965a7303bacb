"""An input as it is found, once it is inspected, and as a share of a task."""

from dataclasses import dataclass, field
from typing import Any

from packprep.formats.manifest import InputInfo
from packprep.pipeline.options import Options, fold
from packprep.pipeline.readers import dataset
from packprep.pipeline.readers.base import END, Form, Span
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.shapes.fields import below
from packprep.pipeline.shapes.known import KNOWN_SHAPES, OTHER_TEXT_NAMES
from packprep.pipeline.shapes.tokens import COLUMN_NAMES

# A file with more than this share of the corpus is divided even if that means reading it through.
# Smaller ones are numerous enough to keep the workers busy.
LARGE_SHARE = 1 / 32
# What compressed text usually grows by
EXPANSION = 3


@dataclass(frozen=True, kw_only=True)
class Found:
    # As the user gave it
    path: str
    # Absolute, or a URL. Empty for a stream.
    location: str = ""
    # Decides how many workers start, so a guess will do.
    bytes: int = 0
    # As --format, or a reader's name
    format: str = "auto"
    # The size and version of each of its files
    stamps: tuple[tuple[int, str | None], ...] = ()
    # A pipe or a Python object, which can be read only once
    stream: Any = None
    # Met in a folder, and to be left out if it is not text.
    optional: bool = False
    # A saved dataset lists it in the split that is wanted, whatever its name is.
    in_split: bool = False
    # The input that it was found by, as the user typed it: a folder, a glob or the file itself
    given: str = ""


@dataclass(frozen=True)
class EarlierSplit:
    """The side of a validation split that a built dataset is, and the --validation that made it."""

    held_out: bool
    size: str | int


@dataclass(frozen=True, kw_only=True)
class Source:
    # A file may be given twice, so its path does not identify it.
    number: int
    path: str
    format: str
    bytes: int
    checksum: str
    # None for a file without a readable record.
    shape: Shape | None
    location: str
    form: Form = field(default_factory=Form)
    # As in `Found`
    given: str = ""
    # How many times more work a byte of it is than a byte of text, for the images that it names
    effort: int = 1
    earlier_split: EarlierSplit | None = None

    @property
    def built(self) -> bool:
        """Whether it is a dataset that packprep built."""
        return self.format == dataset.FORMAT

    @property
    def needs_tokenizer(self) -> bool:
        return bool(self.shape and self.shape.kind != "tokens" and not self.built)

    @property
    def may_hold_images(self) -> bool:
        return bool(self.needs_tokenizer and self.shape and self.shape.kind != "text")

    @property
    def wanted(self) -> list[str] | None:
        """The columns to read."""
        return [*self.shape.used, *self.shape.others] if self.shape else None

    @property
    def spare(self) -> tuple[str, ...]:
        """Those of them that are only counted."""
        shape = self.shape
        kept = [fold(column.name) for column in shape.kept] if shape else []
        return tuple(name for name in shape.others if not below(kept, name)) if shape else ()

    def info(self) -> InputInfo:
        shape = self.shape.name if self.shape else None
        return InputInfo(
            path=self.path,
            format=self.format,
            shape=shape,
            bytes=self.bytes,
            checksum=self.checksum,
        )

    def span(self, start: int = 0, stop: int = END, size: int | None = None) -> Span:
        return Span(
            path=self.location,
            name=self.path,
            format=self.format,
            form=self.form,
            start=start,
            stop=stop,
            bytes=self.bytes if size is None else size,
            version=self.checksum if self.built else "",
        )


@dataclass(frozen=True)
class Thinning:
    # Of a part's records, the share to use.
    share: float = 1.0
    phase: float = 0.0

    def keeps(self, places: Any) -> Any:
        """The golden ratio spreads the choice evenly, in step with no period of the records."""
        return (places * (5**0.5 - 1) / 2 + self.phase) % 1 < self.share


@dataclass(frozen=True)
class Part:
    source: Source
    span: Span
    thinning: Thinning = Thinning()


def known_columns(options: Options) -> set[str]:
    """The column names that mean something to the build."""
    names = {name for known in KNOWN_SHAPES for names in known.needs.values() for name in names}
    named = map(fold, [*options.fields.values(), *options.keep_columns])
    return {*names, *OTHER_TEXT_NAMES, *COLUMN_NAMES, *named}
