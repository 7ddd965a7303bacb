"""Which of a folder's files are data, and how they are to be read. The rest get a warning."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from packprep.formats.manifest import is_dataset
from packprep.pipeline.inputs import hub
from packprep.pipeline.inputs.copies import find_copies
from packprep.pipeline.inputs.listing import (
    is_built_name,
    is_clutter,
    is_description,
    is_notice,
    name_of,
    size_of,
)
from packprep.pipeline.inputs.source import Found
from packprep.pipeline.inputs.splits import files_of_split
from packprep.pipeline.inputs.strict import stop_or_warn
from packprep.pipeline.options import Options
from packprep.pipeline.progress.observer import Observer
from packprep.pipeline.readers.endings import TEXT_FORMATS, format_by_name, plain_name
from packprep.storage.paths import as_location

# These are never a part of a project's source, so one of them makes a folder a corpus of records.
_ONLY_DATA = {"jsonl", "parquet", "arrow", "megatron"}
_RECORDS = {*_ONLY_DATA, "json", "csv", "tsv"}
# The endings that each --format takes from a folder, beside unknown ones.
_TAKES = {
    "jsonl": {"jsonl", "json"},
    "json": {"jsonl", "json"},
    "csv": {"csv", "tsv"},
    "tsv": {"csv", "tsv"},
    "raw-tsv": {"csv", "tsv"},
    "lines": set(TEXT_FORMATS),
    "paragraphs": set(TEXT_FORMATS),
}
# The files of a dataset that packprep built or save_to_disk wrote
_OF_A_DATASET = re.compile(
    r"(manifest|tokenizer|state|dataset_dict)\.json|documents\.parquet|rows\.npy"
    r"|checksums\.bin|(shard|data|cache)-.+\.arrow|images-\d+\.(bin|npy)"
)


@dataclass(frozen=True)
class Chooser:
    given: str
    options: Options
    observer: Observer
    # The files that `choose` has passed over for their endings
    left: list[str] = field(default_factory=list)

    def choose(self, files: list[str], any_ending: bool) -> list[Found]:
        """`any_ending` is for a glob that spells the ending out."""
        members = list(self._members(files))
        notices = {item.path for item in members if is_notice(name_of(item.path))}
        found = [item for item in members if item.path not in notices]
        chosen = found if any_ending else self._by_ending(found)
        # README.md beside a corpus of records is no news, but notice.txt may have been data.
        any_text = any_ending or any(item.format in TEXT_FORMATS for item in chosen)
        doubtful = (path for path in notices if any_text or format_by_name(path) == "lines")
        self._warn_unread(sorted(doubtful), "look like a README or a licence")
        return self._without_copies(files_of_split(self.given, chosen, self.options, self.observer))

    def _by_ending(self, found: list[Found]) -> list[Found]:
        formats = {item.path: format_by_name(item.path) for item in found if item.format == "auto"}
        if not formats:
            return found
        format, taken = self._plan(formats, Counter(item.format for item in found))
        has_records = format != "files" and not _ONLY_DATA.isdisjoint(formats.values())
        has_tables = format != "files" and not _RECORDS.isdisjoint(formats.values())
        chosen, left = [], []
        for item in found:
            if item.format != "auto":
                chosen.append(item)
                continue
            # Among .json files, stats.json may be one more.
            may_describe = has_records or (has_tables and formats[item.path] == "lines")
            if formats[item.path] in taken and not (may_describe and is_description(item.path)):
                optional = format in TEXT_FORMATS and formats[item.path] != "lines"
                chosen.append(Found(path=item.path, format=format, optional=optional))
            else:
                left.append(item.path)
        if chosen:
            self._warn_unread(left, "do not look like data", "Name them, or pass --format,")
            self.left.extend(left)
        return chosen

    def warn_of_others(self, files: Iterable[str]) -> None:
        """`files` are all those below a dataset's folder, which stands for the dataset alone."""
        names = ((file, name_of(file)) for file in files)
        own = (_OF_A_DATASET.fullmatch, is_clutter, is_notice)
        others = (file for file, name in names if not any(test(name) for test in own))
        self._warn_unread(others, "lie in the folder of a finished dataset")

    def _members(self, files: list[str]) -> Iterator[Found]:
        """The files, with those that belong together dealt with."""
        names: dict[str, set[str]] = defaultdict(set)
        for file in files:
            names[file[: file.rfind("/") + 1]].add(file[file.rfind("/") + 1 :])
        # Outer folders first, since one that is a dataset speaks for all below it.
        wholes: dict[str, list[Found]] = {}
        for folder in sorted(names, key=len):
            if not folder.startswith(tuple(wholes)):
                whole = self._whole_folder(folder, names[folder])
                wholes |= {} if whole is None else {folder: whole}
        tops = tuple(wholes)
        self.warn_of_others(file for file in files if file.startswith(tops))
        for file in files:
            if file.startswith(tops):
                yield from wholes.pop(next(filter(file.startswith, tops)), [])
                continue
            folder, name = file[: file.rfind("/") + 1], file[file.rfind("/") + 1 :]
            stem, ending = name[:-4], name[-4:]
            if ending == ".bin" and f"{stem}.idx" in names[folder]:
                yield Found(path=file, format="megatron")
            elif not (ending == ".idx" and f"{stem}.bin" in names[folder]) and not is_clutter(name):
                yield Found(path=file)

    def _whole_folder(self, folder: str, names: set[str]) -> list[Found] | None:
        if any(map(is_built_name, names)) and is_dataset(as_location(folder or ".")):
            self.observer.left_out(
                f"{folder.rstrip('/')} is a built dataset, and was left out. Name it to repack it."
            )
            return []
        if hub.SAVED_SPLITS in names or hub.SAVED_STATE in names:
            return hub.saved_files(as_location(folder or "."), self.options, self.observer)
        return None

    def _plan(
        self, formats: dict[str, str | None], settled: Counter[str]
    ) -> tuple[str, set[str | None]]:
        """The format to read the files in, and the endings to take."""
        counts, wanted = Counter(formats.values()), self.options.format
        if wanted == "files":
            return wanted, set(counts)
        if wanted != "auto":
            return wanted, {None, *_TAKES[wanted]}
        others = set(counts) - {None, "files"}
        if _ONLY_DATA & {*counts, *settled} or not self._mostly_source(formats, counts):
            return wanted, others
        self.observer.note(f"{self.given} holds source or text files. Each is one document.")
        return "files", set(counts)

    def _mostly_source(self, formats: dict[str, str | None], counts: Counter[str | None]) -> bool:
        others = counts.total() - counts[None] - counts["files"]
        if not others or counts["files"] <= others:
            return counts["files"] > others
        # A few scripts and notes may lie beside one large file of records.
        data = sum(size_of(path) for path, name in formats.items() if name not in (None, "files"))
        source = accumulate(size_of(path) for path, name in formats.items() if name == "files")
        return any(total > data for total in source)

    def _without_copies(self, found: list[Found]) -> list[Found]:
        copies = find_copies([item.path for item in found])
        self._warn_unread(
            (f"{found[copy].path} (as {found[first].path})" for copy, first in copies.items()),
            "hold the same data as another",
        )
        kept = [item for index, item in enumerate(found) if index not in copies]
        first_forms: dict[str, str] = {}
        for item in kept:
            first = first_forms.setdefault(_without_form(item), item.path)
            if first != item.path:
                stop_or_warn(
                    self.options,
                    self.observer.warn,
                    f"{first} and {item.path} look like two forms of one file, so what they share "
                    "would be packed twice. Name the files to read, or move one away.",
                )
                break
        return kept

    def _warn_unread(self, files: Iterable[str], why: str, fix: str = "Name them") -> None:
        if unread := list(files):
            self.observer.left_out(
                f"{len(unread):,} file(s) {why} and were not read, such as {unread[0]}. "
                f"{fix} to read them."
            )


def _without_form(item: Found) -> str:
    """The same for a.jsonl, a.jsonl.gz and a.parquet."""
    name = plain_name(item.path)
    is_records = item.format == "auto" and format_by_name(name) in _RECORDS
    return name.rpartition(".")[0] + "." if is_records else name
