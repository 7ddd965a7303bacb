"""Keeps on disk what is slow to work out from a tokenizer's files, for the next build.

    spec = cached(TokenizerSpec, merge, tokenizer_path, eos_token)

An entry is named by a hash of its inputs and of the code that made it, so it is never stale. It
holds a checksum and then MessagePack, and nothing of any corpus. The cache only saves time: an
entry that is damaged, half written, or cannot be read or written, is worked out again.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import msgspec
import tokenizers
import xxhash

from packprep.storage.paths import default_cache_folder
from packprep.version import __version__

_T = TypeVar("_T")
# A path stands for its file's content.
_Input = Path | bytes | str | None

# The entries of a large tokenizer take 20 to 40 MB.
_MAX_BYTES = 512 << 20
_CHECKSUM_BYTES = 16
_SUFFIX = ".packprep-tokenizer"


def cached(result_type: type[_T], compute: Callable[[], _T], *inputs: _Input) -> _T:
    """Returns what `compute` does, which must follow from `inputs` and from nothing else."""
    folder = Path(
        os.environ.get("PACKPREP_TOKENIZER_CACHE") or default_cache_folder() / "tokenizers"
    )
    try:
        key = _hash(inputs)
    except OSError:
        return compute()
    file = folder / f"{_hash([key, result_type.__name__, _hash_code()])}{_SUFFIX}"
    with suppress(OSError, msgspec.DecodeError):
        return _read(file, result_type)

    result = compute()
    with suppress(OSError, UnicodeEncodeError):
        # An input may have changed while `compute` was reading it.
        if _hash(inputs) == key:
            _write(file, msgspec.msgpack.encode(result))
    return result


def _hash(inputs: Iterable[_Input]) -> str:
    digest = xxhash.xxh3_128()
    for value in inputs:
        content = value.read_bytes() if isinstance(value, Path) else value
        data = content if isinstance(content, bytes) else ascii(content).encode()
        digest.update(xxhash.xxh3_128_digest(data))
    return digest.hexdigest()


@cache
def _hash_code() -> str:
    """The source counts as well as the version, which stays the same between two releases."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return _hash([__version__, tokenizers.__version__, *sources])


def _read(file: Path, result_type: type[_T]) -> _T:
    entry = memoryview(file.read_bytes())
    checksum, data = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    if checksum != xxhash.xxh3_128_digest(data):
        raise msgspec.DecodeError("The entry is damaged.")
    with suppress(OSError):  # A read-only cache is still of use.
        os.utime(file)
    return msgspec.msgpack.decode(data, type=result_type)


def _write(file: Path, data: bytes) -> None:
    """Adds an entry, and removes the least recently used ones that no longer fit."""
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        file.write_bytes(xxhash.xxh3_128_digest(data) + data)
    except OSError:
        file.unlink()  # Or it would take the last of a disk's room from the build.
        raise
    stats = {path: path.stat() for path in file.parent.glob(f"*{_SUFFIX}")}
    total = 0
    for path in sorted(stats, key=lambda path: stats[path].st_mtime_ns, reverse=True):
        total += stats[path].st_size
        if total > _MAX_BYTES:
            path.unlink(missing_ok=True)
