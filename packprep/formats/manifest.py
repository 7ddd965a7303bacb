"""manifest.json: what a dataset holds and how it was made. Written last, so it marks completion."""

import hashlib
import json
from dataclasses import asdict, dataclass, fields
from typing import Any, TypeVar

from packprep.errors import PackprepError
from packprep.storage.checksum import FileInfo
from packprep.storage.paths import Location

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
DOCUMENTS = "documents.parquet"
ROW_COUNTS = "rows.npy"
TOKENIZER = "tokenizer.json"
WORK = ".packprep-work"

_T = TypeVar("_T")


def shard_name(index: int) -> str:
    return f"shard-{index:08}.arrow"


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
class Manifest:
    format_version: int = FORMAT_VERSION
    packprep_version: str
    kind: str
    # Whether shards have the `desirable` column.
    labelled: bool = False
    options: dict[str, Any]
    tokenizer: TokenizerInfo | None
    template: dict[str, Any] | None = None
    inputs: list[dict[str, Any]]
    shards: list[ShardInfo]
    files: list[FileInfo]
    stats: dict[str, Any]

    @property
    def seq_len(self) -> int:
        return int(self.options["seq_len"])

    @property
    def align(self) -> int:
        return int(self.options["align"])

    @property
    def fingerprint(self) -> str:
        """Equal for two datasets exactly when they hold the same rows, wherever they lie."""
        identity = [self.seq_len, self.align, [shard.checksum for shard in self.shards]]
        return digest(identity)

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1) + "\n"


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
        data["shards"] = [_known(ShardInfo, shard) for shard in data["shards"]]
        data["files"] = [_known(FileInfo, file) for file in data["files"]]
        data["tokenizer"] = data["tokenizer"] and _known(TokenizerInfo, data["tokenizer"])
        manifest = _known(Manifest, data)
        if manifest.seq_len < 1 or manifest.align < 1:
            raise ValueError("seq_len and align must be positive")
        for file in (*manifest.shards, *manifest.files):
            if "/" in file.name or "\\" in file.name or file.name in ("", ".", ".."):
                raise ValueError(f"{file.name!r} is not a file in the dataset's folder")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"no entry {error}" if isinstance(error, KeyError) else error
        raise PackprepError(
            f"{path}: damaged, or not written by packprep ({cause}). "
            "Restore the file or build the dataset again."
        ) from error
    return manifest


def damaged_file(path: Location, cause: Exception) -> PackprepError:
    return PackprepError(f"{path} cannot be read ({cause}). Copy it again, or build again.")


def _known(cls: type[_T], data: dict[str, Any]) -> _T:
    # Entries may be added within a format version, so unknown ones are passed over.
    return cls(**{f.name: data[f.name] for f in fields(cls) if f.name in data})  # type: ignore[arg-type]


def digest(value: object) -> str:
    """Stored manifests and saved loader states hold these, so it can never change."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _why_not_a_dataset(folder: Location) -> str:
    if (folder / WORK).is_dir():
        return f"{folder}: the build has not finished. Wait for it, or run it again to resume."
    cause = f"there is no {MANIFEST} in it" if folder.is_dir() else "no such folder"
    return f"{folder}: {cause}. Give the folder that `packprep build -o` wrote."
