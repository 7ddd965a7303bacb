"""The files below a folder or matching a glob, on a disk or in a store.

Paths are strings here: on 100,000 files, pathlib would take longer than the disk does.
"""

# ruff: noqa: PTH109, PTH110, PTH112, PTH118, PTH207

import glob
import os
import re
from collections.abc import Iterator

from packprep.formats.manifest import DOCUMENTS, MANIFEST
from packprep.storage.paths import Location, Url, as_location, is_url
from packprep.storage.urls import split_query

# What archivers, editors and data tools leave behind
_CLUTTER = re.compile(
    r"dataset_infos?\.json|_success|_(common_)?metadata|thumbs\.db|desktop\.ini|~\$.*",
    re.IGNORECASE,
)
# A language or a licence may follow the name: LICENSE-MIT.txt, but not license_plates.txt.
_NOTICE = re.compile(
    r"(readme([-_.][a-z]{2,6})?|(licen[cs]e|copying|notice|changelog)"
    r"([-_.]([a-z]{2}|mit|apache|bsd|[al]?gpl|mpl|isc|lesser|code|data|model))?)\.(md|txt|rst)"
    r"|readme|licen[cs]e|copying|notice|changelog",
    re.IGNORECASE,
)
# Beside files of records, these describe the corpus.
_DESCRIPTION = re.compile(
    r"(?:^|[/_.])(manifest|meta|metadata|stats|info|config|tokenizer)\.json$"
    r"|(?:^|/)(notes?|todo|requirements|citation|urls|(check|md5|sha\d*)sums?)\.(txt|md)$",
    re.IGNORECASE,
)
_CLUTTER_FOLDERS = ("__MACOSX", "__pycache__", "_temporary")


def absolute(path: str) -> str:
    # Not abspath: `link/..` is not the folder that holds the link.
    return path if is_url(path) else os.path.join(os.getcwd(), path)


def real(place: Location | str) -> str:
    """Two names of one place compare equal in this form."""
    text = str(place)
    return re.sub(":/+", "://", text, count=1) if is_url(text) else os.path.realpath(text)


def is_clutter(name: str) -> bool:
    return _CLUTTER.fullmatch(name) is not None


def is_notice(name: str) -> bool:
    """A README, a licence or the like, which describes a corpus and is no part of it."""
    return _NOTICE.fullmatch(name) is not None


def is_description(path: str) -> bool:
    return _DESCRIPTION.search(name_of(path)) is not None


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def size_of(path: str) -> int:
    return int(as_location(path).stat().st_size)


def is_built_name(name: str) -> bool:
    """One of a built dataset's files that could pass for data."""
    return name in (MANIFEST, DOCUMENTS) or (name.startswith("shard-") and name.endswith(".arrow"))


def is_pattern(text: str) -> bool:
    return any(mark in split_query(text)[0] for mark in "*?[")


def list_folder(folder: Location, output: str) -> list[str]:
    """In order, without hidden files and without the output, whose `real` name is given."""
    if isinstance(folder, Url):
        return _list_store(folder.files(), f"{folder}/", output)
    prefix = "" if str(folder) == "." else os.path.join(folder, "")
    return list(_walk(prefix, output, ()))


def list_matches(pattern: Location, output: str) -> list[str]:
    if isinstance(pattern, Url):
        fixed = re.split(r"[*?\[]", str(pattern))[0]
        return _list_store(pattern.files(glob=True), fixed[: fixed.rindex("/") + 1], output)
    files: dict[str, None] = {}
    walked: tuple[str, ...] = ()
    for match in sorted(glob.glob(str(pattern), recursive=True), key=_order):
        # `**` matches a folder and its files too, which must not be read twice.
        if match.startswith(walked) or (real(match) + "/").startswith(output + "/"):
            continue
        if os.path.isdir(match):
            walked = (os.path.join(match, ""),)
            files |= dict.fromkeys(_walk(walked[0], output, ()))
        else:
            files[match] = None
    return list(files)


def _order(path: str) -> list[str]:
    return path.split("/")


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER_FOLDERS


def _walk(prefix: str, output: str, above: tuple[str, ...]) -> Iterator[str]:
    here = real(prefix or ".")
    if here == output or here in above:
        return
    with os.scandir(prefix or ".") as listed:
        entries = sorted(listed, key=lambda entry: entry.name)
    for entry in entries:
        if _is_hidden(entry.name):
            continue
        if entry.is_dir():
            yield from _walk(f"{prefix}{entry.name}/", output, (*above, here))
        elif entry.is_file() or not os.path.exists(entry.path):  # A broken link must be noticed.
            yield prefix + entry.name


def _list_store(files: list[Url], prefix: str, output: str) -> list[str]:
    """Hidden folders count only below `prefix`, the part that the user spelled out."""
    kept = (str(file) for file in files if not real(file).startswith(output + "/"))
    visible = (file for file in kept if not any(map(_is_hidden, file[len(prefix) :].split("/"))))
    return sorted(visible, key=_order)
