"""Files of a folder that were not read, and yet seem to be a part of its data.

A few scripts, pictures and backups are left out with a warning. These stop the build.
"""

import re
import zipfile
from collections import defaultdict
from collections.abc import Collection
from statistics import median

from packprep.pipeline.inputs.listing import is_description, name_of, size_of
from packprep.pipeline.readers.compression import MAGIC_BYTES, Damaged, compression_of, decompress
from packprep.pipeline.readers.endings import (
    TEXT_FORMATS,
    ending_of,
    format_by_name,
    is_code,
    is_prose,
)
from packprep.pipeline.readers.streams import HEAD_BYTES, open_file

_CONTAINERS = ("zip", "tar", "tgz", "7z", "rar", "lz4", "xls", "xlsx", "ods", "avro", "orc")
_PAGE_LAYOUTS = ("pdf", "doc", "docx", "odt", "rtf", "epub")
_BY_PRODUCT = re.compile(r"(\.(bak|backup|old|orig|tmp|swp|log)\d*|~)$", re.IGNORECASE)
# What is left out counts from this share of what is read, and documents from this many.
_NOTABLE_SHARE, _SEVERAL = 0.1, 3
# Files with one ending are alike, so few are opened.
_OPENED_OF_AN_ENDING, _MOST_OPENED = 3, 100
_AS_FILES = "Pass --format files to make every file one document"


def lost_data(left: list[str], read: list[str], known: Collection[str]) -> str | None:
    """What would be lost, and how to keep it. `known` holds the names of records' columns."""
    if any(map(is_code, read)):  # A project's source holds all sorts.
        return None
    layouts = [path for path in read if ending_of(path) in _PAGE_LAYOUTS]
    read = [path for path in read if ending_of(path) not in _PAGE_LAYOUTS]
    left = [path for path in [*left, *layouts] if not is_description(path)]
    if not (left and read):
        return None
    return (
        _source(left, read)
        or _records(left, known)
        or _containers(left, read)
        or _documents(left, read)
    )


def _source(left: list[str], read: list[str]) -> str | None:
    """Source that outweighs the records is a project, and the records may be its fixtures."""
    code = list(filter(is_code, left))
    if len(code) < _SEVERAL or _total(code) <= _total(read):
        return None
    return (
        f"{len(code):,} source files, such as {code[0]}, would not be read, though they outweigh "
        f"the data, such as {read[0]}. {_AS_FILES}, or name only the files to read."
    )


def _records(left: list[str], known: Collection[str]) -> str | None:
    by_ending = defaultdict(list)
    for path in left:
        if not format_by_name(path) and not _BY_PRODUCT.search(path):
            by_ending[ending_of(path)].append(path)
    sample = [path for paths in by_ending.values() for path in paths[:_OPENED_OF_AN_ENDING]]
    for path in sample[:_MOST_OPENED]:
        if _holds_records(path, known):
            return (
                f"{path} holds records, but its ending is not one of data, so it would not be "
                "read. Rename such files, or name them as inputs too, or move them away."
            )
    return None


def _holds_records(path: str, known: Collection[str]) -> bool:
    try:
        with open_file(path) as file:
            compression = compression_of(file.read(MAGIC_BYTES))
            file.seek(0)
            pieces = decompress(file, compression, HEAD_BYTES) if compression else None
            head = next(pieces, b"") if pieces else file.read(HEAD_BYTES)
    except (OSError, Damaged):
        return False
    if head.startswith((b"PAR1", b"ARROW1")):
        return True
    keys = re.findall(r'"([^"]+)" ?:', head.partition(b"\n")[0].decode(errors="replace").lower())
    return head.startswith(b'{"') and any(key in known for key in keys)


def _containers(left: list[str], read: list[str]) -> str | None:
    containers = [path for path in left if ending_of(path) in _CONTAINERS]
    if not containers:
        return None
    others = [path for path in [*read, *left] if ending_of(path) not in _CONTAINERS]
    usual_size = median(map(size_of, read[:_MOST_OPENED]))
    for path in containers[:_MOST_OPENED]:
        folder = path.removesuffix(name_of(path))
        below = (other.removeprefix(folder) for other in others if other.startswith(folder))
        stems = {_stem(name) for other in below for name in other.split("/")}
        unpacked = _stem(path) in stems or not stems.isdisjoint(map(_stem, _members(path)))
        if not unpacked and size_of(path) > _NOTABLE_SHARE * usual_size:
            return (
                f"{path} may hold data, in a form that packprep does not read. Unpack or convert "
                "it, or move it away, or name the files to read."
            )
    return None


def _members(path: str) -> list[str]:
    """Only a zip file tells its members without being read through."""
    try:
        with open_file(path) as file, zipfile.ZipFile(file) as archive:
            return [name for name in archive.namelist() if not name.endswith("/")]
    except (OSError, zipfile.BadZipFile):
        return []


def _documents(left: list[str], read: list[str]) -> str | None:
    # A file that was converted has the name of its result.
    stems = set(map(_stem, read))
    left = [path for path in left if _stem(path) not in stems]
    choices = [(list(filter(is_prose, left)), f"{_AS_FILES}, or name them as inputs too")]
    # Beside records, PDFs are more likely their source or their attachments.
    if all(format_by_name(path) in TEXT_FORMATS for path in read):
        layouts = [path for path in left if ending_of(path) in _PAGE_LAYOUTS]
        choices.append((layouts, "Convert them to text"))
    for paths, fix in choices:
        if len(paths) >= _SEVERAL and _total(paths) > _NOTABLE_SHARE * _total(read):
            return (
                f"{len(paths):,} documents, such as {paths[0]}, would not be read. {fix}, or name "
                "only the files to read."
            )
    return None


def _stem(path: str) -> str:
    return name_of(path).partition(".")[0]


def _total(paths: list[str]) -> int:
    return sum(map(size_of, paths))
