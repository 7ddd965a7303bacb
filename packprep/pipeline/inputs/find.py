"""From what the user gave to an ordered list of files and streams."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from packprep.errors import PackprepError, UsageError
from packprep.formats.manifest import MANIFEST, VALIDATION, is_dataset
from packprep.pipeline.inputs import built, hub, listing, streamed
from packprep.pipeline.inputs.copies import find_copies
from packprep.pipeline.inputs.folders import Chooser
from packprep.pipeline.inputs.left_out import lost_data
from packprep.pipeline.inputs.source import EXPANSION, LARGE_SHARE, Found, known_columns
from packprep.pipeline.inputs.splits import choose_splits, training_and_held_out
from packprep.pipeline.inputs.strict import stop_or_warn
from packprep.pipeline.options import Options
from packprep.pipeline.progress.observer import Observer
from packprep.pipeline.readers import dataset
from packprep.pipeline.readers.compression import compression_of
from packprep.pipeline.readers.megatron import index_path
from packprep.storage.paths import Location, Url, as_location, is_url, read_range

# Requests to a store that are under way at once
_REQUESTS = 32

# These are more than one file.
_SEVERAL = ("megatron", dataset.FORMAT)


def find_inputs(
    inputs: Sequence[Any], output: Location, options: Options, observer: Observer
) -> list[Found]:
    if not inputs:
        raise UsageError("No input. Give at least one file, folder or glob.")
    finder = _Finder(listing.real(output), options, observer)
    found: list[Found] = []
    for given in inputs:
        items = finder.find(given)
        # A shell's glob names both files of a Megatron pair.
        again = [own.path for own in found[-1:]] == [own.path for own in items]
        if not (items[0].format == "megatron" and again and str(given)[-4:] == ".idx"):
            typed = os.fspath(given) if isinstance(given, str | os.PathLike) else "-"
            found += [replace(item, given=item.path if typed == "-" else typed) for item in items]
    if (options.config or options.split) and not finder.met_dataset:
        raise UsageError(
            "--config and --split choose from a Hub dataset, a folder or a DatasetDict, "
            "and no input is one. Leave them out."
        )
    found = _each(_measure, _with_held_out(found, options, observer))
    _require_no_loss(found, finder.left, options, observer)
    if len(inputs) > 1:
        _check_together([item for item in found if item.location], options, observer)
    least = LARGE_SHARE * sum(item.bytes for item in found)
    return [_expanded(item) if item.bytes > least else item for item in found]


def changed_input(found: list[Found]) -> str | None:
    """An input that is no longer what it was when it was found."""
    return next(filter(None, _each(_path_if_changed, found)), None)


class _Finder:
    def __init__(self, output: str, options: Options, observer: Observer) -> None:
        self.output, self.options, self.observer = output, options, observer
        self.met_dataset = False
        # The files of folders and globs that were passed over for their endings
        self.left: list[str] = []

    def find(self, given: Any) -> list[Found]:
        if streamed.has_splits(given):
            self.met_dataset = True
            splits = choose_splits(
                "The dataset", list(given), self.options.split, self.observer.note
            )
            return [streamed.from_python(given[split]) for split in splits]
        if not isinstance(given, str | os.PathLike):
            return [streamed.from_python(given)]
        given = os.fspath(given)
        if given == "-":
            return [streamed.from_pipe(None)]
        if given.startswith("hf://") and hub.is_hub_name(given):
            return self._repository(given)
        place = as_location(given)
        if isinstance(place, Url) and "*" in given:
            return self._matches(given, place)
        if not _exists(given, place):
            return self._missing(given, place)
        if place.is_dir():
            return self._folder(place)
        if isinstance(place, Path) and not place.is_file():
            return [streamed.from_pipe(place)]
        return [self._file(str(place))]

    def _missing(self, given: str, place: Location) -> list[Found]:
        if listing.is_pattern(given) and "\n" not in given and "\0" not in given:
            return self._matches(given, place)
        if _exists(given, as_location(f"{place}.idx")):  # Megatron names its files by their prefix.
            return [self._file(f"{place}.idx")]
        if hub.is_hub_name(given):
            return self._repository(given)
        raise _not_there(given)

    def _file(self, path: str) -> Found:
        folder, _, name = listing.real(path).rpartition("/")
        if folder == self.output and listing.is_built_name(name):
            raise UsageError(f"{path} is a part of the output. Leave it out of the input.")
        if path.endswith((".bin", ".idx")):
            tokens = path[:-4] + ".bin"
            if path.endswith(".idx") or as_location(index_path(tokens)).exists():
                return Found(path=tokens, format="megatron")
        return Found(path=path)

    def _folder(self, folder: Location) -> list[Found]:
        if listing.real(folder) == self.output:
            raise UsageError(f"{folder} is both input and output. Choose another output folder.")
        chooser = Chooser(str(folder), self.options, self.observer, self.left)
        if whole := self._dataset(folder):
            with suppress(PermissionError):  # Such as lost+found, which need not be read.
                chooser.warn_of_others(listing.list_folder(folder, self.output))
            return whole
        files = listing.list_folder(folder, self.output)
        self.met_dataset |= not self.options.config
        if any(file.endswith("/" + hub.SAVED_SPLITS) for file in files):
            self.met_dataset = True
        elif isinstance(folder, Path) and hub.is_repository(folder, self.options):
            # `datasets` would take a built dataset inside the folder for a part of the data.
            found = self._repository(str(folder))
            return self._some(str(folder), [item for item in found if not _is_built(item.path)])
        return self._some(str(folder), chooser.choose(files, any_ending=False))

    def _dataset(self, folder: Location) -> list[Found] | None:
        """None unless packprep or save_to_disk wrote the folder."""
        if is_dataset(folder):
            if listing.real(folder) == f"{self.output}/{VALIDATION}":
                raise UsageError(
                    f"{folder} is a part of the output, and would be deleted with it. "
                    "Choose another output folder."
                )
            return [Found(path=str(folder), format=dataset.FORMAT)]
        if saved := hub.saved_files(folder, self.options, self.observer):
            self.met_dataset |= (folder / hub.SAVED_SPLITS).exists()
        return saved

    def _matches(self, given: str, pattern: Location) -> list[Found]:
        if not (files := listing.list_matches(pattern, self.output)):
            raise _not_there(given)
        spelled_out = "." in pattern.name and not pattern.name.endswith("*")
        self.met_dataset |= not self.options.config
        chooser = Chooser(str(pattern), self.options, self.observer, self.left)
        found = chooser.choose(files, spelled_out)
        pairs = (".bin", ".idx")
        found = [self._file(item.path) if item.path.endswith(pairs) else item for item in found]
        return self._some(given, found)

    def _repository(self, given: str) -> list[Found]:
        self.met_dataset = True
        return self._some(given, hub.repository_files(given, self.options, self.observer))

    def _some(self, given: str, found: list[Found]) -> list[Found]:
        if not found:
            raise PackprepError(
                f"{given}: no data files there. packprep looks for endings such as .jsonl, .json, "
                ".parquet, .arrow, .csv, .txt, .md and .py. For others, pass --format."
            )
        return found


def _with_held_out(found: list[Found], options: Options, observer: Observer) -> list[Found]:
    """Under --validation a built dataset brings its own validation set, which stays held out."""
    named = {listing.real(item.path) for item in found if item.format == dataset.FORMAT}
    inputs = []
    for item in found:
        inputs.append(item)
        if item.format != dataset.FORMAT:
            continue
        held_out = as_location(item.path) / VALIDATION
        if listing.real(held_out) in named or not is_dataset(held_out):
            continue
        if options.validation:
            inputs.append(replace(item, path=str(held_out), given=str(held_out)))
        else:
            observer.note(
                f"{held_out} is a dataset of its own, and is not read with it. "
                "Pass --validation to repack it too."
            )
    return inputs


def _is_built(path: str) -> bool:
    return is_dataset(Path(path).parent)


def _exists(given: str, place: Location) -> bool:
    return place.exists() if isinstance(place, Url) else bool(given) and os.path.exists(place)  # noqa: PTH110


def _not_there(given: str) -> PackprepError:
    advice = "Check the path."
    if " " in given or "\n" in given:
        advice += ' A string is always a path: give texts as {"text": ...} records.'
    shown = given if len(given) < 300 else given[:80] + "..."
    return PackprepError(f"{shown}: no such file or folder. {advice}")


def _each(function: Callable[[Found], Any], found: list[Found]) -> list[Any]:
    if not any(is_url(item.path) for item in found):
        return list(map(function, found))
    with ThreadPoolExecutor(_REQUESTS) as threads:
        return list(threads.map(function, found))


def _stamps(location: str, format: str) -> tuple[tuple[int, str | None], ...]:
    files = [f"{location}/{MANIFEST}" if format == dataset.FORMAT else location]
    if format == "megatron":
        files.append(index_path(location))
    if is_url(location):
        return tuple((stat.st_size, stat.version) for stat in (Url(f).stat() for f in files))
    return tuple((stat.st_size, str(stat.st_mtime_ns)) for stat in map(os.stat, files))


def _measure(item: Found) -> Found:
    if item.stream is not None:
        return item
    location = item.location or listing.absolute(item.path)
    if not location.isascii() and location != location.encode(errors="replace").decode():
        shown = os.fsencode(location).decode(errors="backslashreplace")
        raise PackprepError(
            f"{shown}: the name is not valid UTF-8, so it cannot be stored. Rename it."
        )
    if is_url(location) and item.format not in _SEVERAL and not Url(location).is_seekable():
        return streamed.from_download(item)
    stamps = _stamps(location, item.format)
    size = built.describe_dataset(location)[0] if item.format == dataset.FORMAT else stamps[0][0]
    return replace(item, location=location, stamps=stamps, bytes=size)


def _expanded(item: Found) -> Found:
    if item.stream is not None or item.format == dataset.FORMAT:
        return item
    head = read_range(as_location(item.location), 0, min(item.bytes, 16))
    packed = compression_of(head) or head.startswith((b"PAR1", b"ARROW1"))
    return replace(item, bytes=EXPANSION * item.bytes) if packed else item


def _path_if_changed(item: Found) -> str | None:
    try:
        same = item.stream is not None or _stamps(item.location, item.format) == item.stamps
    except FileNotFoundError:
        same = False
    return None if same else item.path


def _require_no_loss(
    found: list[Found], left: list[str], options: Options, observer: Observer
) -> None:
    """What a folder leaves out, another input may name."""
    if options.format not in ("auto", "files") or not (left or any(f.optional for f in found)):
        return
    read = [item.path for item in found if item.stream is None]
    named = {os.path.normpath(listing.absolute(path)) for path in read if left}
    left = [path for path in left if os.path.normpath(listing.absolute(path)) not in named]
    if loss := lost_data(left, read, known_columns(options)):
        stop_or_warn(options, observer.left_out, loss)


def _check_together(files: list[Found], options: Options, observer: Observer) -> None:
    if copies := find_copies([item.location for item in files]):
        copy, first = next(iter(copies.items()))
        more = f" So are {len(copies) - 1:,} other file(s)." if len(copies) > 1 else ""
        stop_or_warn(
            options,
            observer.warn,
            f"{files[first].path} is named more than once, the second time as {files[copy].path}, "
            f"so it is packed more than once.{more} Name each file once. To show some data more "
            "often, weigh it in packprep.mix.",
        )
    # Naming a file is choosing it, but a shell's glob may have done the naming.
    named = [item.path for item in files if item.given == item.path and item.format == "auto"]
    if named and (both := training_and_held_out(named)):
        observer.warn(
            f"{both[1]} is named like held-out data, and is packed together with {both[0]}. "
            "Give their folder instead to read only the training files."
        )
