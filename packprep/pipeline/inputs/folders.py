"""Which of a folder's files are data, and how they are to be read."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from packprep.formats.manifest import is_dataset
from packprep.pipeline.inputs import hub
from packprep.pipeline.inputs.listing import is_built_name, is_clutter
from packprep.pipeline.inputs.source import Found
from packprep.pipeline.options import Options
from packprep.pipeline.progress.observer import Observer
from packprep.pipeline.readers.endings import TEXT_FORMATS, format_by_name
from packprep.storage.paths import as_location

# These are never a part of a project's source, so one of them makes a folder a corpus of records.
_ONLY_DATA = {"jsonl", "parquet", "arrow", "megatron"}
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
# Beside such files, these describe the corpus.
_ABOUT = re.compile(r"(?:^|[/_.])(manifest|meta|metadata|stats|info|config|tokenizer)\.json$")
_HELD_OUT = re.compile(r"(?:^|[/_.-])(test|validation|valid|val|dev|eval)[/_.-]", re.IGNORECASE)
_TRAIN = re.compile(r"(?:^|[/_.-])train(?:ing)?[/_.-]", re.IGNORECASE)


@dataclass(frozen=True)
class Chooser:
    given: str
    options: Options
    observer: Observer

    def choose(self, files: list[str], any_ending: bool) -> list[Found]:
        """`any_ending` is for a glob that spells the ending out."""
        found = list(self._members(files))
        loose = [item for item in found if item.format == "auto"]
        if any_ending or not loose:
            return found
        formats = {item.path: format_by_name(item.path) for item in loose}
        format, taken = self._plan(formats, Counter(item.format for item in found))
        has_records = format != "files" and not _ONLY_DATA.isdisjoint(formats.values())
        chosen, left = [], []
        for item in found:
            if item.format != "auto":
                chosen.append(item)
            elif formats[item.path] in taken and not (has_records and _ABOUT.search(item.path)):
                optional = format in TEXT_FORMATS and formats[item.path] != "lines"
                chosen.append(Found(path=item.path, format=format, optional=optional))
            else:
                left.append(item.path)
        self._warn(chosen, left, format)
        return chosen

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
            self.observer.warn(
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
        data = sum(_size(path) for path, name in formats.items() if name not in (None, "files"))
        source = accumulate(_size(path) for path, name in formats.items() if name == "files")
        return any(total > data for total in source)

    def _warn(self, chosen: list[Found], left: list[str], format: str) -> None:
        if left and chosen:
            self.observer.warn(
                f"{len(left):,} file(s) do not look like data and were not read, such as "
                f"{left[0]}. Name them, or pass --format, to read them."
            )
        names = [item.path.removeprefix(self.given) for item in chosen if format != "files"]
        held_out = next(filter(_HELD_OUT.search, names), None)
        if held_out and any(map(_TRAIN.search, names)) and not self.options.split:
            self.observer.warn(
                f"{self.given} holds training files and also {held_out.lstrip('/')}, and all are "
                "read. Pass --split train, or name the files, to leave some out."
            )


def _size(path: str) -> int:
    return int(as_location(path).stat().st_size)
