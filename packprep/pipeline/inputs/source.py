"""One input of a build: as it is found, once it is examined, and as a part of a chunk."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from packprep.errors import PackprepError
from packprep.formats.manifest import InputInfo
from packprep.pipeline.options import Options, fold
from packprep.pipeline.readers.base import FileForm, Span
from packprep.pipeline.readers.dataset import DATASET_FORMAT
from packprep.pipeline.records.fields import paths_under
from packprep.pipeline.records.shapes import KNOWN_SHAPES, OTHER_TEXT_NAMES, Shape
from packprep.pipeline.records.token_ids import TOKEN_ID_NAMES

# A file with more than this share of the corpus is divided even if that means reading it through.
# Smaller files are numerous enough to keep the workers busy.
LARGE_FILE_SHARE = 1 / 32
# Text usually grows by this factor when it is decompressed.
COMPRESSION_RATIO = 3


class FileStamp(NamedTuple):
    """What changes when a file does. The version is a time of change, or a store's ETag."""

    size: int
    version: str | None


@dataclass(frozen=True, kw_only=True)
class FoundInput:
    """A file, a built dataset or a stream that is to be read, before any of it has been."""

    # The path is spelled as the user spelled it. The location is absolute, or a URL.
    path: str
    location: str = ""
    # This is what the user named to find it: a folder, a glob or the file itself.
    argument: str = ""
    # This only decides how many workers start, so a guess will do.
    bytes: int = 0
    # This is a value of --format, or a reader's name.
    format: str = "auto"
    # A token file's index and mask have a stamp each too.
    stamps: tuple[FileStamp, ...] = ()
    # A pipe, a download or a Python object can be read only once, and has no location yet.
    stream: Any = None
    # A file that was met in a folder of text files is left out if it turns out to be binary.
    optional: bool = False
    # A saved dataset lists this file in the split that is wanted, whatever its name says.
    in_wanted_split: bool = False


@dataclass(frozen=True)
class EarlierSplit:
    """The side of a validation split that a built dataset is, and the --validation that made it."""

    held_out: bool
    size: str | int


@dataclass(frozen=True, kw_only=True)
class Source:
    """One input of a build, with all that is needed to read its records."""

    # Sources are numbered in order. A file may be named twice, so its path does not identify it.
    number: int
    # These three are the path, the location and the argument of its `FoundInput`.
    path: str
    location: str
    given: str = ""
    format: str
    form: FileForm = FileForm()  # noqa: RUF009 (It is frozen.)
    bytes: int
    checksum: str
    # A file without a readable record has no shape.
    shape: Shape | None
    # A byte of it is this many times as much work as a byte of text, if it names other files.
    effort: int = 1
    earlier_split: EarlierSplit | None = None

    @property
    def built(self) -> bool:
        """Whether it is a dataset that packprep built."""
        return self.format == DATASET_FORMAT

    @property
    def needs_tokenizer(self) -> bool:
        """Whether its records hold text rather than token ids."""
        return bool(self.shape and self.shape.kind != "tokens" and not self.built)

    @property
    def may_hold_images(self) -> bool:
        """Whether its records are chats, completions or pairs that are not tokenized yet."""
        return bool(self.needs_tokenizer and self.shape and self.shape.kind != "text")

    @property
    def wanted(self) -> list[str] | None:
        """The columns to read. A table is spared those that --ignore-column names."""
        return [*self.shape.used, *self.shape.others] if self.shape else None

    @property
    def spare(self) -> tuple[str, ...]:
        """The columns that are read only to be counted."""
        if not self.shape:
            return ()
        read = [*(column.name for column in self.shape.kept), *self.shape.compared]
        paths = list(map(fold, read))
        return tuple(name for name in self.shape.others if not paths_under(paths, name))

    def info(self) -> InputInfo:
        """What the manifest records of it."""
        return InputInfo(
            path=self.path,
            format=self.format,
            shape=self.shape.name if self.shape else None,
            bytes=self.bytes,
            checksum=self.checksum,
        )

    def span(self) -> Span:
        """The span of all its records."""
        return Span(
            path=self.location,
            name=self.path,
            format=self.format,
            form=self.form,
            bytes=self.bytes,
            version=self.checksum if self.built else "",
        )


@dataclass(frozen=True)
class Subsample:
    """The share of a part's records that a forecast uses, and a random start for choosing them."""

    share: float = 1.0
    phase: float = 0.0

    def keeps(self, record_number: int) -> bool:
        """The golden ratio spreads the choice evenly, in step with no period of the records."""
        return (record_number * (5**0.5 - 1) / 2 + self.phase) % 1 < self.share


@dataclass(frozen=True)
class Part:
    """The span of a source that lies in one chunk."""

    source: Source
    span: Span
    thinning: Subsample = Subsample()


def known_column_names(options: Options) -> set[str]:
    """The column names that mean something to the build."""
    names = {*OTHER_TEXT_NAMES, *TOKEN_ID_NAMES}
    for shape in KNOWN_SHAPES:
        names.update(*shape.needs.values())
    return names | set(map(fold, [*options.fields.values(), *options.keep_columns]))


def stop_or_warn(options: Options, warn: Callable[[str], None], doubt: str) -> None:
    """Stops at input that would be read as its user probably does not mean, unless --no-strict.

    `doubt` names the cause and the choices.
    """
    if options.strict:
        raise PackprepError(f"{doubt} To go on regardless, pass --no-strict.")
    warn(doubt)
