"""The working files. Each folder has one owner, and is cleared as a whole.

input/                    copies of pipes, pieces of large compressed files, regrouped shards
encode/, sift/, pack/, write/
                          a folder for each of that stage's tasks
shared/                   what many tasks read, such as the tokenizer
ready/                    finished files that were copied over from --work-dir
drafts/                   what is unfinished or being deleted, and never read
"""

import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import xxhash

from packprep.storage.paths import Location, Url, write_whole
from packprep.version import __version__

INPUT, ENCODE, SIFT, PACK, WRITE = "input", "encode", "sift", "pack", "write"
SHARED, READY, DRAFTS = "shared", "ready", "drafts"
FOLDERS = (INPUT, ENCODE, SIFT, PACK, WRITE, SHARED, READY, DRAFTS)
# Written last into a folder, to say that all of it is there.
RECEIPT = "receipt.json"
_T = TypeVar("_T")


def fingerprint(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode([__version__, value]))


def make_folder(folder: Location) -> Location:
    """Not its parents: a task that outlives its build must not bring the working files back."""
    if isinstance(folder, Path):
        folder.mkdir(exist_ok=True)
    return folder


@contextmanager
def draft_folder(work: Location) -> Iterator[Path]:
    """A local folder to write in. What has not been moved out of it by the end is removed."""
    parent = tempfile.gettempdir() if isinstance(work, Url) else make_folder(work / DRAFTS)
    # Not mkdtemp, whose folders no other user can read: a cluster's workers may be one.
    (folder := Path(str(parent), f"packprep-{secrets.token_hex(8)}")).mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def names_in(folder: Location) -> set[str]:
    with suppress(FileNotFoundError):
        return {entry.name for entry in folder.iterdir()}
    return set()


def write_shared(work: Location, value: object) -> str:
    """Stores what is too large to copy into each task, under a name that stands for it."""
    name = f"{fingerprint(value)}.json"
    write_whole(make_folder(work / SHARED) / name, msgspec.json.encode(value))
    return name


def read_shared(work: Location, name: str, type: type[_T]) -> _T:
    return msgspec.json.decode((work / SHARED / name).read_bytes(), type=type)


def remove_files(work: Location, names: Iterable[str]) -> None:
    if isinstance(work, Url):
        Url.unlink_all([work / name for name in names])
    else:
        for name in names:
            (work / name).unlink(missing_ok=True)


def clear(work: Location, *names: str) -> None:
    """Removes these entries of `work`, so that no crash leaves a receipt without its files."""
    if isinstance(work, Url):
        doomed = [f for f in work.files() if f.text[len(work.text) + 1 :].split("/")[0] in names]
        Url.unlink_all([file for file in doomed if file.name == RECEIPT])
        Url.unlink_all([file for file in doomed if file.name != RECEIPT])
        return
    make_folder(work / DRAFTS)
    for name in set(names) - {DRAFTS}:
        with suppress(FileNotFoundError):
            (work / name).rename(work / DRAFTS / secrets.token_hex(8))
    shutil.rmtree(work / DRAFTS, ignore_errors=True)
