"""Which files of a folder or a glob are data, and in which format they are read.

    a.jsonl  b.csv  make.py  README.md   ->   a.jsonl and b.csv, with a warning about make.py
    app.py  util.py  setup.cfg           ->   every file, as one document each

`FileChooser` chooses, and warns of the files that it leaves out. A few scripts, pictures and
backups need no more than that. `require_no_lost_data` stops the build if they seem to be data.
"""

import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from statistics import median

from packprep.formats.manifest import is_dataset
from packprep.pipeline.inputs import hub, listing
from packprep.pipeline.inputs.listing import name_of, size_of
from packprep.pipeline.inputs.source import FoundInput, known_column_names, stop_or_warn
from packprep.pipeline.inputs.splits import select_split
from packprep.pipeline.options import Options
from packprep.pipeline.progress import Observer
from packprep.pipeline.readers.base import HEAD_BYTES
from packprep.pipeline.readers.registry import (
    ARCHIVE_ENDINGS,
    PLAIN_TEXT_FORMATS,
    TABLE_MAGICS,
    TOKEN_READERS,
    TYPESET_ENDINGS,
    companions_of,
    ending_of,
    format_by_name,
    how_to_convert,
    is_code,
    is_prose,
    token_format,
    uncompressed_name,
)
from packprep.pipeline.readers.text_stream import DecompressionError, open_file, read_decompressed
from packprep.storage.paths import as_location

# A project's source holds none of these, so one of them makes a folder a corpus of records.
_CORPUS_FORMATS = {"jsonl", "parquet", "arrow", *TOKEN_READERS}
_RECORD_FORMATS = {*_CORPUS_FORMATS, "json", "csv", "tsv"}
# Each --format takes the files whose endings suggest these formats, and those with unknown endings.
_FORMATS_TAKEN = {
    **dict.fromkeys(("jsonl", "json"), ("jsonl", "json")),
    **dict.fromkeys(("csv", "tsv", "raw-tsv"), ("csv", "tsv")),
    **dict.fromkeys(("lines", "paragraphs"), PLAIN_TEXT_FORMATS),
}
# packprep and save_to_disk write files of these names.
_DATASET_FILE = re.compile(
    r"(manifest|tokenizer(_config)?|state|dataset_dict)\.json|documents\.parquet|rows\.npy"
    r"|checksums\.bin|(shard|data|cache)-.+\.arrow|images-\d+\.(bin|npy)"
)

_BACKUP_OR_LOG = re.compile(r"(\.(bak|backup|old|orig|tmp|swp|log)\d*|~)$", re.IGNORECASE)
# What is left out counts as data from this share of what is read, and from this many documents.
_NOTABLE_SHARE = 0.1
_NOTABLE_COUNT = 3
# Files with one ending are alike, so only a few are opened.
_MAX_OPENED_PER_ENDING = 3
_MAX_OPENED = 100
_AS_FILES = "Pass --format files to make every file one document"


@dataclass(frozen=True)
class FileChooser:
    """Chooses the data among the files of `folder`, which may also be a glob."""

    folder: str
    options: Options
    observer: Observer
    # `choose` adds the files that it leaves out because of their endings.
    passed_over: list[str]

    def choose(self, files: list[str], any_ending: bool) -> list[FoundInput]:
        """The inputs among `files`. `any_ending` is for a glob that spells the ending out."""
        found = without_companions(list(self._group_files(files)))
        notices = {item.path for item in found if listing.is_notice(name_of(item.path))}
        found = [item for item in found if item.path not in notices]
        if not any_ending:
            found = self._choose_by_ending(found)
        # README.md beside a corpus of records is no news, but notice.txt may have been data.
        reads_text = any_ending or any(item.format in PLAIN_TEXT_FORMATS for item in found)
        doubtful = (path for path in notices if reads_text or format_by_name(path) == "lines")
        self._warn_of_unread(sorted(doubtful), "look like a README or a licence")

        found = self._without_copies(select_split(self.folder, found, self.options, self.observer))
        self._require_no_two_forms(found)
        return found

    def warn_of_files_in_dataset(self, files: Iterable[str]) -> None:
        """A finished dataset's folder stands for the dataset alone, and not for other files."""
        strays = (file for file in files if not _belongs_in_dataset(name_of(file)))
        self._warn_of_unread(strays, "lie in the folder of a finished dataset")

    def _group_files(self, files: list[str]) -> Iterator[FoundInput]:
        """Tells token files by their indexes, takes datasets as wholes, and drops clutter."""
        names_in: dict[str, set[str]] = defaultdict(set)
        for file in files:
            name = name_of(file)
            names_in[file.removesuffix(name)].add(name)
        datasets = self._find_datasets(names_in)
        dataset_folders = tuple(datasets)
        self.warn_of_files_in_dataset(file for file in files if file.startswith(dataset_folders))

        listed = set(files)
        for file in files:
            if file.startswith(dataset_folders):
                # A dataset's inputs take the place of its first file.
                yield from datasets.pop(next(filter(file.startswith, dataset_folders)), [])
            elif not listing.is_clutter(name_of(file)):
                format = token_format(file, listed.__contains__)
                yield FoundInput(path=file, format=format or "auto")

    def _find_datasets(self, names_in: dict[str, set[str]]) -> dict[str, list[FoundInput]]:
        """The folders that packprep or save_to_disk wrote, each with the inputs that it gives."""
        datasets: dict[str, list[FoundInput]] = {}
        # Outer folders come first, since one that is a dataset speaks for all below it.
        for folder in sorted(names_in, key=len):
            names = names_in[folder]
            if folder.startswith(tuple(datasets)):
                continue
            if any(map(listing.is_built_data, names)) and is_dataset(as_location(folder or ".")):
                self.observer.left_out(
                    f"{folder.rstrip('/')} is a built dataset, and was left out. "
                    "Name it to repack it."
                )
                datasets[folder] = []
            elif hub.SAVED_SPLITS in names or hub.SAVED_STATE in names:
                location = as_location(folder or ".")
                saved = hub.find_saved_files(location, self.options, self.observer)
                if saved is not None:
                    datasets[folder] = saved
        return datasets

    def _choose_by_ending(self, found: list[FoundInput]) -> list[FoundInput]:
        suggested = {
            item.path: format_by_name(item.path) for item in found if item.format == "auto"
        }
        if not suggested:
            return found
        suggestions = set(suggested.values())
        format = self.options.format
        is_corpus = _CORPUS_FORMATS & (suggestions | {item.format for item in found})
        if format == "auto" and not is_corpus and _is_mostly_source(suggested):
            self.observer.note(f"{self.folder} holds source or text files. Each is one document.")
            format = "files"

        if format == "files":
            taken = suggestions
        elif format == "auto":
            taken = suggestions - {None, "files"}
        else:
            taken = {None, *_FORMATS_TAKEN.get(format, [format])}
            if taken.isdisjoint(suggestions):  # Records are often saved as .txt.
                taken = {"lines"}
        # Beside JSON Lines, stats.json is a description. Beside other .json files it may be data.
        may_be_descriptions: set[str | None] = set()
        if format != "files" and suggestions & _CORPUS_FORMATS:
            may_be_descriptions = suggestions
        elif format != "files" and suggestions & _RECORD_FORMATS:
            may_be_descriptions = {"lines"}

        chosen = []
        passed_over = []
        for item in found:
            if item.format != "auto":
                chosen.append(item)
                continue
            suggestion = suggested[item.path]
            describes = suggestion in may_be_descriptions and listing.is_description(item.path)
            if suggestion in taken and not describes:
                optional = format in PLAIN_TEXT_FORMATS and suggestion != "lines"
                chosen.append(FoundInput(path=item.path, format=format, optional=optional))
            else:
                passed_over.append(item.path)
        if chosen:
            conversion = how_to_convert(passed_over[0]) if passed_over else None
            fix = conversion or "Name them, or pass --format, to read them."
            self._warn_of_unread(passed_over, "do not look like data", fix)
            self.passed_over.extend(passed_over)
        return chosen

    def _without_copies(self, found: list[FoundInput]) -> list[FoundInput]:
        paths = [item.path for item in found]
        copies = listing.find_copies(paths)
        self._warn_of_unread(
            (f"{paths[copy]} (as {paths[original]})" for copy, original in copies.items()),
            "hold the same data as another",
        )
        return [item for index, item in enumerate(found) if index not in copies]

    def _require_no_two_forms(self, found: list[FoundInput]) -> None:
        """a.jsonl, a.jsonl.gz and a.parquet probably hold the same records."""
        first_with_stem: dict[str, str] = {}
        for item in found:
            stem = uncompressed_name(item.path)
            if item.format == "auto" and format_by_name(stem) in _RECORD_FORMATS:
                stem = stem.rpartition(".")[0] + "."
            first = first_with_stem.setdefault(stem, item.path)
            if first != item.path:
                stop_or_warn(
                    self.options,
                    self.observer.warn,
                    f"{first} and {item.path} look like two forms of one file, so what they share "
                    "would be packed twice. Name the files to read, or move one away.",
                )
                return

    def _warn_of_unread(
        self, files: Iterable[str], why: str, fix: str = "Name them to read them."
    ) -> None:
        unread = list(files)
        if unread:
            self.observer.left_out(
                f"{len(unread):,} file(s) {why} and were not read, such as {unread[0]}. {fix}"
            )


def without_companions(found: list[FoundInput]) -> list[FoundInput]:
    """Leaves out the indexes and masks of the token files, and what datatrove says of those."""
    companions = {path for item in found for path in companions_of(item.path, item.format)}
    if not companions:
        return found
    others = (item for item in found if item.path not in companions)
    return [item for item in others if not item.path.endswith(".ds.metadata")]


def _belongs_in_dataset(name: str) -> bool:
    is_part = _DATASET_FILE.fullmatch(name) is not None
    return is_part or listing.is_clutter(name) or listing.is_notice(name)


def _is_mostly_source(suggested: dict[str, str | None]) -> bool:
    """Whether source and markup files exceed the data files, both in number and in size."""
    source = [path for path, format in suggested.items() if format == "files"]
    data = [path for path, format in suggested.items() if format not in (None, "files")]
    if len(source) <= len(data):
        return False
    if not data:
        return True
    data_bytes = _total_size(data)
    return any(source_bytes > data_bytes for source_bytes in accumulate(map(size_of, source)))


# Files that are left out, and yet seem to be data


def require_no_lost_data(
    found: list[FoundInput], passed_over: list[str], options: Options, observer: Observer
) -> None:
    """Stops the build if files that folders left out are data, and no other input names them."""
    if options.format not in ("auto", "files"):
        return
    if not passed_over and not any(item.optional for item in found):
        return
    read = [item.path for item in found if item.stream is None]
    if any(map(is_code, read)):  # A project's source holds all sorts of files.
        return
    unread = []
    if passed_over:
        named = set(map(_normal_path, read))
        unread = [path for path in passed_over if _normal_path(path) not in named]
    # A PDF that was chosen will be left out later, as a binary file.
    unread += filter(_is_typeset, read)
    unread = [path for path in unread if not listing.is_description(path)]
    read = [path for path in read if not _is_typeset(path)]
    if not (unread and read):
        return
    loss = (
        _lost_source(unread, read)
        or _lost_records(unread, known_column_names(options))
        or _lost_archives(unread, read)
        or _lost_documents(unread, read)
    )
    if loss:
        stop_or_warn(options, observer.left_out, loss)


def _lost_source(unread: list[str], read: list[str]) -> str | None:
    """Source that outweighs the records is a project, and the records may be its fixtures."""
    code = list(filter(is_code, unread))
    if len(code) < _NOTABLE_COUNT or _total_size(code) <= _total_size(read):
        return None
    return (
        f"{len(code):,} source files, such as {code[0]}, would not be read, though they outweigh "
        f"the data, such as {read[0]}. {_AS_FILES}, or name only the files to read."
    )


def _lost_records(unread: list[str], known_names: Collection[str]) -> str | None:
    by_ending = defaultdict(list)
    for path in unread:
        if not format_by_name(path) and not _BACKUP_OR_LOG.search(path):
            by_ending[ending_of(path)].append(path)
    to_open = [path for paths in by_ending.values() for path in paths[:_MAX_OPENED_PER_ENDING]]
    for path in to_open[:_MAX_OPENED]:
        if _holds_records(path, known_names):
            return (
                f"{path} holds records, but its ending is not one of data, so it would not be "
                "read. Rename such files, or name them as inputs too, or move them away."
            )
    return None


def _holds_records(path: str, known_names: Collection[str]) -> bool:
    """Whether it is a table, or JSON Lines with a key that means something to the build."""
    try:
        head = next(read_decompressed(path, HEAD_BYTES), b"")
    except (OSError, DecompressionError):
        return False
    if head.startswith(TABLE_MAGICS):
        return True
    first_line = head.partition(b"\n")[0].decode(errors="replace").lower()
    keys = re.findall(r'"([^"]+)" ?:', first_line)
    return head.startswith(b'{"') and any(key in known_names for key in keys)


def _lost_archives(unread: list[str], read: list[str]) -> str | None:
    """An archive is lost unless a file or folder near it has its name, or that of a member."""
    archives = [path for path in unread if ending_of(path) in ARCHIVE_ENDINGS]
    if not archives:
        return None
    others = [path for path in [*read, *unread] if ending_of(path) not in ARCHIVE_ENDINGS]
    usual_size = median(map(size_of, read[:_MAX_OPENED]))
    for archive in archives[:_MAX_OPENED]:
        folder = archive.removesuffix(name_of(archive))
        nearby = (path.removeprefix(folder) for path in others if path.startswith(folder))
        stems = {_stem(name) for path in nearby for name in path.split("/")}
        if _stem(archive) in stems or not stems.isdisjoint(map(_stem, _zip_members(archive))):
            continue
        if size_of(archive) > _NOTABLE_SHARE * usual_size:
            return (
                f"{archive} may hold data, in a form that packprep does not read. "
                f"{how_to_convert(archive)} Or move it away, or name only the files to read."
            )
    return None


def _zip_members(path: str) -> list[str]:
    """Only a zip file tells its members without being read through."""
    try:
        with open_file(path) as file, zipfile.ZipFile(file) as archive:
            return [name for name in archive.namelist() if not name.endswith("/")]
    except (OSError, zipfile.BadZipFile):
        return []


def _lost_documents(unread: list[str], read: list[str]) -> str | None:
    # A file that was converted has the name of its result.
    converted = set(map(_stem, read))
    unread = [path for path in unread if _stem(path) not in converted]
    candidates = [(list(filter(is_prose, unread)), f"{_AS_FILES}, or name them as inputs too")]
    # Beside records, PDFs are more likely to be their source or their attachments.
    if all(format_by_name(path) in PLAIN_TEXT_FORMATS for path in read):
        candidates.append((list(filter(_is_typeset, unread)), "Convert them to text"))
    for paths, fix in candidates:
        if len(paths) >= _NOTABLE_COUNT and _total_size(paths) > _NOTABLE_SHARE * _total_size(read):
            return (
                f"{len(paths):,} documents, such as {paths[0]}, would not be read. {fix}, or name "
                "only the files to read."
            )
    return None


def _is_typeset(path: str) -> bool:
    return ending_of(path) in TYPESET_ENDINGS


def _normal_path(path: str) -> str:
    return os.path.normpath(listing.absolute_path(path))


def _stem(path: str) -> str:
    return name_of(path).partition(".")[0]


def _total_size(paths: list[str]) -> int:
    return sum(map(size_of, paths))
