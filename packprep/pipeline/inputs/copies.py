"""Files that hold the same data under two names: a link, or `a.jsonl.gz` beside `a.jsonl`."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import xxhash

from packprep.pipeline.readers.compression import MAGIC_BYTES, Damaged, compression_of, decompress
from packprep.pipeline.readers.endings import is_compressed_name, plain_name
from packprep.pipeline.readers.streams import open_file
from packprep.storage.paths import is_url

_BLOCK = 4 << 20
_THREADS = 8


def find_copies(paths: list[str]) -> dict[int, int]:
    """The place in `paths` of each copy, and that of its original."""

    def originals(groups: Iterable[list[int]]) -> dict[int, int]:
        ranked = (sorted(group, key=lambda index: _is_derived(paths[index])) for group in groups)
        return {copy: first for first, *rest in ranked for copy in rest}

    links = originals(_alike(range(len(paths)), lambda index: _identity(paths[index])))
    others = (index for index in range(len(paths)) if index not in links)
    # A name is no proof: the plain file may have been edited since it was unpacked.
    twins = [i for group in _alike(others, lambda index: plain_name(paths[index])) for i in group]
    with ThreadPoolExecutor(_THREADS) as threads:
        digests = dict(zip(twins, threads.map(_digest, (paths[i] for i in twins)), strict=True))
    return links | originals(_alike(twins, lambda i: (plain_name(paths[i]), digests[i])))


def _alike(indexes: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for index in indexes:
        groups[key(index)].append(index)
    return [group for group in groups.values() if len(group) > 1]


def _is_derived(path: str) -> tuple[bool, bool]:
    return os.path.islink(path), is_compressed_name(path)  # noqa: PTH114


def _identity(path: str) -> Hashable:
    if is_url(path):
        return path
    stat = os.stat(path)  # noqa: PTH116 (pathlib is slow on 100,000 files)
    # Some mounts of object stores number no file.
    return stat.st_dev, stat.st_ino or path, stat.st_size, stat.st_mtime_ns


def _digest(path: str) -> str:
    """Of the data once it is decompressed. A damaged file is like no other."""
    digest = xxhash.xxh3_128()
    with open_file(path, _BLOCK) as file:
        compression = compression_of(file.read(MAGIC_BYTES))
        file.seek(0)
        plain = iter(partial(file.read, _BLOCK), b"")
        try:
            for piece in decompress(file, compression, _BLOCK) if compression else plain:
                digest.update(piece)
        except Damaged:
            return path
    return digest.hexdigest()
