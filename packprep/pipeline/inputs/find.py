"""From the inputs that the user named to an ordered list of files and streams.

    "corpus/", "owner/name", "-"   ->   corpus/a.jsonl, corpus/b.csv, hf://datasets/..., <stdin>

`_Finder` tells what each argument is. `find_inputs` then stamps each file with its size and
version, and checks that the list as a whole neither loses data nor holds any twice.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from packprep.errors import PackprepError, UsageError
from packprep.formats.manifest import MANIFEST, VALIDATION, is_dataset, read_manifest
from packprep.pipeline.inputs import hub, listing, streamed
from packprep.pipeline.inputs.folders import FileChooser, require_no_lost_data, without_companions
from packprep.pipeline.inputs.source import (
    COMPRESSION_RATIO,
    LARGE_FILE_SHARE,
    FileStamp,
    FoundInput,
    stop_or_warn,
)
from packprep.pipeline.inputs.splits import choose_splits, find_training_and_held_out
from packprep.pipeline.options import Options
from packprep.pipeline.progress import Observer
from packprep.pipeline.readers.dataset import DATASET_FORMAT
from packprep.pipeline.readers.registry import (
    TABLE_MAGICS,
    TOKEN_READERS,
    companions_of,
    how_to_convert,
    token_format,
)
from packprep.pipeline.readers.text_stream import MAGIC_BYTES, compression_of
from packprep.storage.paths import Location, Url, as_location, is_url, read_range

_STORE_THREADS = 32


def find_inputs(
    arguments: Sequence[Any],
    output: Location,
    options: Options,
    observer: Observer,
    with_validation: bool = False,
) -> list[FoundInput]:
    """The files and streams that the arguments stand for, in the order of their documents.

    `with_validation` brings a built dataset's validation set even without --validation.
    """
    if not arguments:
        raise UsageError("No input. Give at least one file, folder or glob.")
    finder = _Finder(listing.real_path(output), options, observer)
    found: list[FoundInput] = []
    for argument in arguments:
        items = finder.find(argument)
        # A Python object and standard input have no name but that of what they give.
        name = os.fspath(argument) if streamed.is_path(argument) and str(argument) != "-" else ""
        if not _repeats_megatron_pair(name, items, found):
            found += [replace(item, argument=name or item.path) for item in items]
    if (options.config or options.split) and not finder.had_a_choice:
        raise UsageError(
            "--config and --split choose from a Hub dataset, a folder or a DatasetDict, "
            "and no input is one. Leave them out."
        )

    found = without_companions(found)
    if options.format == "auto":
        _require_indexes(found, finder.passed_over)
    found = _with_validation_sets(found, with_validation or bool(options.validation), observer)
    found = _map_inputs(_stamp, found)
    require_no_lost_data(found, finder.passed_over, options, observer)
    if len(arguments) > 1:
        files = [item for item in found if item.location]
        _require_no_copies(files, options, observer)
        _warn_of_mixed_splits(files, observer)
    large = LARGE_FILE_SHARE * sum(item.bytes for item in found)
    return [_with_decompressed_size(item) if item.bytes > large else item for item in found]


def find_validation_sizes(found: list[FoundInput]) -> set[str | int]:
    """The --validation of each built dataset that is to be read together with its held-out side."""
    built = {listing.real_path(item.path) for item in found if item.format == DATASET_FORMAT}
    both_sides = [path for path in built if f"{path}/{VALIDATION}" in built]
    sizes = {read_manifest(as_location(path)).options.get("validation") for path in both_sides}
    return {size for size in sizes if size}


def find_changed_input(found: list[FoundInput]) -> str | None:
    """The path of an input that is no longer what it was when it was found."""
    for item, has_changed in zip(found, _map_inputs(_has_changed, found), strict=True):
        if has_changed:
            return item.path
    return None


class _Finder:
    """Expands one argument at a time, and keeps what must be checked once all are expanded."""

    def __init__(self, output: str, options: Options, observer: Observer) -> None:
        self._output = output
        self._options = options
        self._observer = observer
        # This is set once an argument has had something for --config or --split to choose from.
        self.had_a_choice = False
        # These files of folders and globs were not chosen, because of their endings.
        self.passed_over: list[str] = []

    def find(self, argument: Any) -> list[FoundInput]:
        """What one argument stands for."""
        if streamed.is_dataset_dict(argument):
            self.had_a_choice = True
            names = list(argument)
            splits = choose_splits("The dataset", names, self._options.split, self._observer.note)
            return [streamed.from_python(argument[split]) for split in splits]
        if not streamed.is_path(argument):
            return [streamed.from_python(argument)]
        path = os.fspath(argument)
        if path == "-":
            return [streamed.from_stdin()]
        if path.startswith("hf://") and hub.is_hub_name(path):
            return self._find_in_repository(path)

        location = as_location(path)
        if isinstance(location, Url) and "*" in path:
            return self._find_matches(path, location)
        if not path or not _exists(location):
            return self._find_missing(path, location)
        if location.is_dir():
            return self._find_in_folder(location)
        if isinstance(location, Path) and not location.is_file():
            return [streamed.from_pipe(location)]
        return [self._find_file(str(location))]

    def _find_missing(self, path: str, location: Location) -> list[FoundInput]:
        """A name that is no file may be a glob, the stem of Megatron's files, or a Hub dataset."""
        if listing.is_glob(path) and "\n" not in path and "\0" not in path:
            return self._find_matches(path, location)
        if path and _exists(as_location(f"{location}.idx")):
            return [self._find_file(f"{location}.idx")]
        if hub.is_hub_name(path):
            return self._find_in_repository(path)
        raise _no_such_file(path)

    def _find_file(self, path: str) -> FoundInput:
        folder, _, name = listing.real_path(path).rpartition("/")
        if folder == self._output and listing.is_built_data(name):
            raise UsageError(f"{path} is a part of the output. Leave it out of the input.")
        if path.endswith(".idx"):
            return FoundInput(path=path.removesuffix(".idx") + ".bin", format="megatron")
        format = token_format(path, lambda companion: as_location(companion).exists())
        return FoundInput(path=path, format=format or "auto")

    def _find_in_folder(self, folder: Location) -> list[FoundInput]:
        if listing.real_path(folder) == self._output:
            raise UsageError(f"{folder} is both input and output. Choose another output folder.")
        chooser = FileChooser(str(folder), self._options, self._observer, self.passed_over)
        finished = self._find_finished_dataset(folder)
        if finished:
            # The folder may hold one such as lost+found, which need not be read.
            with suppress(PermissionError):
                chooser.warn_of_files_in_dataset(listing.list_folder(folder, self._output))
            return finished

        files = listing.list_folder(folder, self._output)
        holds_saved_splits = any(file.endswith("/" + hub.SAVED_SPLITS) for file in files)
        if holds_saved_splits or not self._options.config:
            self.had_a_choice = True
        if not holds_saved_splits and hub.is_repository(folder, self._options):
            found = self._find_in_repository(str(folder))
            # `datasets` takes a built dataset inside the folder for a part of the data.
            found = [item for item in found if not is_dataset(Path(item.path).parent)]
        else:
            found = chooser.choose(files, any_ending=False)
        return _require_any(str(folder), found, files)

    def _find_finished_dataset(self, folder: Location) -> list[FoundInput] | None:
        """None, unless packprep or save_to_disk wrote the folder."""
        if is_dataset(folder):
            if listing.real_path(folder) == f"{self._output}/{VALIDATION}":
                raise UsageError(
                    f"{folder} is a part of the output, and would be deleted with it. "
                    "Choose another output folder."
                )
            return [FoundInput(path=str(folder), format=DATASET_FORMAT)]
        saved = hub.find_saved_files(folder, self._options, self._observer)
        if saved and (folder / hub.SAVED_SPLITS).exists():
            self.had_a_choice = True
        return saved

    def _find_matches(self, argument: str, pattern: Location) -> list[FoundInput]:
        files = listing.list_matches(pattern, self._output)
        if not files:
            raise _no_such_file(argument)
        if not self._options.config:
            self.had_a_choice = True
        chooser = FileChooser(str(pattern), self._options, self._observer, self.passed_over)
        spells_out_ending = "." in pattern.name and not pattern.name.endswith("*")
        found = chooser.choose(files, any_ending=spells_out_ending)
        return _require_any(argument, list(map(self._as_token_file, found)), files)

    def _as_token_file(self, item: FoundInput) -> FoundInput:
        """A glob may match a token file without its index, or only Megatron's index."""
        if not item.path.endswith((".idx", *(reader.ending for reader in TOKEN_READERS.values()))):
            return item
        file = self._find_file(item.path)
        return file if file.format in TOKEN_READERS else item

    def _find_in_repository(self, name: str) -> list[FoundInput]:
        self.had_a_choice = True
        return _require_any(name, hub.find_repository_files(name, self._options, self._observer))


def _exists(location: Location) -> bool:
    # A text that was passed by mistake is too long for a name, at which `Path.exists` would raise.
    return location.exists() if isinstance(location, Url) else os.path.exists(location)  # noqa: PTH110


def _no_such_file(path: str) -> PackprepError:
    advice = "Check the path."
    if " " in path or "\n" in path:
        advice += ' A string is always a path: give texts as {"text": ...} records.'
    shown = path if len(path) < 300 else path[:80] + "..."
    return PackprepError(f"{shown}: no such file or folder. {advice}")


def _require_any(
    argument: str, found: list[FoundInput], files: Sequence[str] = ()
) -> list[FoundInput]:
    """`files` are all that lie there, from which `found` was chosen."""
    if found:
        return found
    advice = (
        "packprep looks for endings such as .jsonl, .json, .parquet, .arrow, .csv, .txt, .md and "
        ".py, and for token files beside their indexes. For others, pass --format."
    )
    unreadable = next(filter(how_to_convert, files), None)
    if unreadable:
        advice = f"packprep does not read {unreadable}. {how_to_convert(unreadable)}"
    raise PackprepError(f"{argument}: no data files there. {advice}")


def _repeats_megatron_pair(path: str, items: list[FoundInput], earlier: list[FoundInput]) -> bool:
    """A shell expands a glob to both NAME.bin and NAME.idx, which are one input."""
    if not (earlier and path.endswith(".idx") and len(items) == 1):
        return False
    return items[0].format == "megatron" and items[0].path == earlier[-1].path


def _require_indexes(found: list[FoundInput], passed_over: list[str]) -> None:
    """Stops at a token file without its index, if it was named or lies among others of its kind."""
    unknown = [item.path for item in found if item.format == "auto"]
    formats = {item.format for item in found}
    for format, reader in TOKEN_READERS.items():
        # Many other files end in .bin.
        if format == "megatron" or (reader.masked and format not in formats):
            continue
        for path in [*unknown, *passed_over] if format in formats else unknown:
            if path.endswith(reader.ending):
                reader.require_bare_ids(path)
                raise PackprepError(
                    f"{path}: token ids need {reader.index_path(path)}, which says where each "
                    f"document ends. {reader.how_to_index}"
                )


def _with_validation_sets(
    found: list[FoundInput], are_wanted: bool, observer: Observer
) -> list[FoundInput]:
    """If they are wanted, a built dataset brings its validation set, which stays held out."""
    named = {listing.real_path(item.path) for item in found if item.format == DATASET_FORMAT}
    inputs = []
    for item in found:
        inputs.append(item)
        if item.format != DATASET_FORMAT:
            continue
        validation = as_location(item.path) / VALIDATION
        if listing.real_path(validation) in named or not is_dataset(validation):
            continue
        if are_wanted:
            inputs.append(replace(item, path=str(validation), argument=str(validation)))
        else:
            observer.note(
                f"{validation} is a dataset of its own, and is not read with it. "
                "Pass --validation to repack it too."
            )
    return inputs


# Sizes and versions


def _map_inputs(function: Callable[[FoundInput], Any], found: list[FoundInput]) -> list[Any]:
    """Threads hide a store's delays, but would only slow down the opening of local files."""
    if not any(is_url(item.path) for item in found):
        return list(map(function, found))
    with ThreadPoolExecutor(_STORE_THREADS) as threads:
        return list(threads.map(function, found))


def _stamp(item: FoundInput) -> FoundInput:
    """The input with its location, its stamps and its size."""
    if item.stream is not None:
        return item
    location = item.location or listing.absolute_path(item.path)
    # Python holds the bytes of a name that is not UTF-8 as surrogates, which cannot be encoded.
    if not location.isascii() and location != location.encode(errors="replace").decode():
        shown = os.fsencode(location).decode(errors="backslashreplace")
        raise PackprepError(
            f"{shown}: the name is not valid UTF-8, so it cannot be stored. Rename it."
        )
    is_one_file = item.format not in (*TOKEN_READERS, DATASET_FORMAT)
    if is_one_file and is_url(location) and not Url(location).is_seekable():
        return streamed.from_download(item)

    stamps = _read_stamps(location, item.format)
    size = stamps[0].size
    if item.format == DATASET_FORMAT:
        size = sum(shard.bytes for shard in read_manifest(as_location(location)).shards)
    return replace(item, location=location, stamps=stamps, bytes=size)


def _read_stamps(location: str, format: str) -> tuple[FileStamp, ...]:
    files = [f"{location}/{MANIFEST}" if format == DATASET_FORMAT else location]
    files += companions_of(location, format)
    if is_url(location):
        stats = (Url(file).stat() for file in files)
        return tuple(FileStamp(stat.st_size, stat.version) for stat in stats)
    return tuple(FileStamp(stat.st_size, str(stat.st_mtime_ns)) for stat in map(os.stat, files))


def _has_changed(item: FoundInput) -> bool:
    try:
        return item.stream is None and _read_stamps(item.location, item.format) != item.stamps
    except FileNotFoundError:
        return True


def _with_decompressed_size(item: FoundInput) -> FoundInput:
    if item.stream is not None or item.format == DATASET_FORMAT:
        return item
    head = read_range(as_location(item.location), 0, min(item.bytes, MAGIC_BYTES))
    is_compressed = compression_of(head) or head.startswith(TABLE_MAGICS)
    return replace(item, bytes=COMPRESSION_RATIO * item.bytes) if is_compressed else item


# Checks across arguments


def _require_no_copies(files: list[FoundInput], options: Options, observer: Observer) -> None:
    copies = listing.find_copies([item.location for item in files])
    if not copies:
        return
    copy, original = next(iter(copies.items()))
    more = f" So are {len(copies) - 1:,} other file(s)." if len(copies) > 1 else ""
    stop_or_warn(
        options,
        observer.warn,
        f"{files[original].path} is named more than once, the second time as {files[copy].path}, "
        f"so it is packed more than once.{more} Name each file once. To show some data more "
        "often, weigh it in packprep.mix.",
    )


def _warn_of_mixed_splits(files: list[FoundInput], observer: Observer) -> None:
    """To name a file is to choose it, but a shell's glob may have done the naming."""
    named = [item.path for item in files if item.argument == item.path and item.format == "auto"]
    mixed = find_training_and_held_out(named)
    if mixed:
        training, held_out = mixed
        observer.warn(
            f"{held_out} is named like held-out data, and is packed together with {training}. "
            "Give their folder instead to read only the training files."
        )
