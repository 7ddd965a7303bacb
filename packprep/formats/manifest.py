"""manifest.json: what a dataset holds and how it was made. Written last, so it marks completion."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass
from typing import Any

from packprep.errors import PackprepError
from packprep.formats.columns import COLUMNS, IMAGES, KEPT_DTYPES, Column, dataset_columns
from packprep.formats.from_json import converter
from packprep.formats.statistics import Statistics
from packprep.storage.checksum import FileInfo
from packprep.storage.paths import Location

# The newest that can be read. Version 2 is version 1 with `required_features`.
FORMAT_VERSION = 2
MANIFEST = "manifest.json"
DOCUMENTS = "documents.parquet"
ROW_COUNTS = "rows.npy"
CHECKSUMS = "checksums.bin"
TOKENIZER = "tokenizer.json"
WORK = ".packprep-work"
# The folder, within a dataset, of the one that was held out of it
VALIDATION = "validation"
_KINDS = ("text", "tokens", "completion", "chat", "preference", "mixed")
_ID_MEANINGS = ("vocab_hash", "vocab_size", "bos_id", "eos_id", "pad_id")
_ALWAYS_WRITTEN = ("labelled", "tokenizer", "template", "inputs")


def shard_name(index: int) -> str:
    return f"shard-{index:08}.arrow"


def image_pack_names(index: int) -> tuple[str, str]:
    """Of the images' bytes, and of their index."""
    return f"images-{index:04}.bin", f"images-{index:04}.npy"


@dataclass(frozen=True, kw_only=True)
class ShardInfo(FileInfo):
    rows: int
    segments: int
    tokens: int
    targets: int


@dataclass(frozen=True, kw_only=True)
class TokenizerInfo:
    name: str
    hash: str
    vocab_hash: str
    vocab_size: int
    bos_id: int | None
    eos_id: int | None
    pad_id: int | None


@dataclass(frozen=True, kw_only=True)
class InputInfo:
    path: str
    format: str
    shape: str | None
    bytes: int
    checksum: str
    records: int = 0


@dataclass(frozen=True, kw_only=True)
class Manifest:
    packprep_version: str
    # What a reader must know of, or it would train wrongly.
    required_features: tuple[str, ...] = ()
    kind: str
    # Whether each record has a KTO label.
    labelled: bool = False
    # Whether some records are groups: a prompt's completions, adjacent in one row.
    groups: bool = False
    # Whether some chats are a sequence for each turn, which may lie in different rows.
    each_turn: bool = False
    kept_columns: tuple[Column, ...] = ()
    # With shared prefixes, the most tokens that a row would have if they were written out
    max_row_keys: int = 0
    options: dict[str, Any]
    # Of the ids that --exclude listed
    excluded_checksum: str | None = None
    tokenizer: TokenizerInfo | None
    template: dict[str, Any] | None = None
    # What makes pixels of the images
    processor: dict[str, Any] | None = None
    inputs: list[InputInfo]
    # Of the files that the repacked datasets among the inputs were built from
    repacked_checksums: tuple[str, ...] = ()
    shards: list[ShardInfo]
    files: list[FileInfo]
    stats: Statistics

    @property
    def seq_len(self) -> int:
        return int(self.options["seq_len"])

    @property
    def align(self) -> int:
        return int(self.options["align"])

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def pairs(self) -> bool:
        """Whether every document is two segments: chosen, then rejected."""
        return self.kind == "preference" and not self.labelled

    @property
    def single_sequences(self) -> bool:
        """Whether every document is one sequence, however it was split."""
        return not (self.pairs or self.groups or self.each_turn)

    @property
    def columns(self) -> tuple[Column, ...]:
        return dataset_columns(self.labelled, self.kept_columns, self.required_features)

    @property
    def features(self) -> frozenset[str]:
        return frozenset(self.required_features)

    @property
    def file_checksums(self) -> list[str]:
        """Of every input that its records came from, however often they were repacked."""
        own = [entry.checksum for entry in self.inputs if entry.records]
        return [*own, *self.repacked_checksums]

    @property
    def fingerprint(self) -> str:
        """Equal for two datasets exactly when they hold the same rows, wherever they lie."""
        identity = [self.seq_len, self.align, [shard.checksum for shard in self.shards]]
        return digest([*identity, self.processor] if self.processor else identity)

    @property
    def checksum(self) -> str:
        """Of the entries that decide what is trained, and that no other file can confirm.

        Stored manifests hold this, so it can never change. Paths and names may be edited freely.
        """
        rows = [self.seq_len, self.align, self.stats.segments_per_row.max, self.max_row_keys]
        records = [self.kind, self.labelled, self.groups, self.each_turn, self.processor]
        columns = [self.required_features, [(c.name, c.per, c.dtype) for c in self.kept_columns]]
        shards = [(s.name, s.rows, s.segments, s.tokens, s.targets) for s in self.shards]
        tokenizer = self.tokenizer and [getattr(self.tokenizer, name) for name in _ID_MEANINGS]
        return digest([rows, records, columns, shards, tokenizer, bool(self.file(TOKENIZER))])

    def file(self, name: str) -> FileInfo | None:
        """The entry of a file that is no shard."""
        return next((file for file in self.files if file.name == name), None)

    def to_json(self) -> str:
        """A dataset that needs nothing new is written so that the first release can read it."""
        entries = {key: own for key, own in asdict(self).items() if own or key in _ALWAYS_WRITTEN}
        for column in entries.get("kept_columns", ()):
            del column["padding"], column["default"], column["feature"]
        version = 2 if self.required_features else 1
        entries = {"format_version": version} | entries | {"checksum": self.checksum}
        return json.dumps(entries, indent=1) + "\n"


def vocab_hash(vocab: dict[str, int]) -> str:
    """Identifies what the ids mean, however the tokenizer's file is laid out."""
    return digest(sorted(zip(vocab.values(), vocab, strict=True)))


def is_dataset(folder: Location) -> bool:
    manifest = folder / MANIFEST
    if not manifest.is_file():
        return False
    with manifest.open("rb") as file:
        return b'"packprep_version"' in file.read(256)


def read_manifest(folder: Location) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise PackprepError(_why_not_a_dataset(folder))
    return read_manifest_file(path)


def read_manifest_file(path: Location) -> Manifest:
    try:
        data = json.loads(path.read_bytes())
        if data["format_version"] > FORMAT_VERSION:
            raise PackprepError(
                f"{path}: format version {data['format_version']} is newer than this packprep "
                f"reads ({FORMAT_VERSION}). Upgrade packprep."
            )
        known = {column.feature for column in COLUMNS}
        if unknown := [name for name in data.get("required_features", ()) if name not in known]:
            raise PackprepError(
                f"{path}: the dataset needs {', '.join(map(repr, unknown))}, which this packprep "
                "does not know and would train on wrongly. Upgrade packprep."
            )
        manifest: Manifest = converter(Manifest)(data)
        if manifest.seq_len < 1 or manifest.align < 1:
            raise ValueError("seq_len and align must be positive")
        for column in manifest.kept_columns:
            if column.per not in ("token", "segment") or column.dtype not in KEPT_DTYPES:
                raise ValueError(f"the column {column.name!r} is of no known type")
        for file in (*manifest.shards, *manifest.files):
            if "/" in file.name or "\\" in file.name or file.name in ("", ".", ".."):
                raise ValueError(f"{file.name!r} is not a file in the dataset's folder")
        _require_undamaged(manifest, data)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"no entry {error}" if isinstance(error, KeyError) else error
        raise PackprepError(
            f"{path}: damaged, or not written by packprep ({cause}). "
            "Restore the file or build the dataset again."
        ) from error
    return manifest


def _require_undamaged(manifest: Manifest, data: dict[str, Any]) -> None:
    if manifest.file(ROW_COUNTS) is None:
        raise ValueError(f"it does not list {ROW_COUNTS}")
    if "checksum" in data:
        if data["checksum"] != manifest.checksum:
            raise ValueError("its checksum differs")
        return
    # Releases 0.1 and 0.2 stored no checksum, but most of their entries confirm each other.
    stats, shards = manifest.stats, manifest.shards
    tokens = sum(shard.tokens for shard in shards)
    agreements = {
        "rows": manifest.rows == stats.rows > 0,
        "segments": sum(shard.segments for shard in shards) == stats.segments,
        "tokens": tokens == stats.tokens.packed,
        "targets": sum(shard.targets for shard in shards) == stats.tokens.targets,
        "seq_len": math.isclose(tokens, stats.fill * stats.rows * manifest.seq_len),
        "kind": manifest.kind in _KINDS and isinstance(data["labelled"], bool),
        "required_features": data["format_version"] == (2 if manifest.features else 1),
        "processor": manifest.processor or IMAGES not in manifest.features,
    }
    for name, agrees in agreements.items():
        if not agrees:
            raise ValueError(f"what it says of {name} does not fit its other entries")


def digest(value: object) -> str:
    """Stored manifests and saved loader states hold these, so it can never change."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _why_not_a_dataset(folder: Location) -> str:
    if (folder / WORK).is_dir():
        return f"{folder}: the build has not finished. Wait for it, or run it again to resume."
    cause = f"there is no {MANIFEST} in it" if folder.is_dir() else "no such folder"
    return f"{folder}: {cause}. Give the folder that `packprep build -o` wrote."
