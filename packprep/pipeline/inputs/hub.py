"""Hugging Face datasets: saved with save_to_disk, in a repository's folder, or on the Hub.

`datasets` only says which files a split has. packprep reads them itself, and runs no dataset code.
"""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from packprep.errors import PackprepError, UsageError
from packprep.pipeline.inputs.source import Found
from packprep.pipeline.inputs.splits import choose_splits
from packprep.pipeline.options import Options
from packprep.pipeline.progress.observer import Observer
from packprep.pipeline.readers.endings import format_by_name
from packprep.storage.faults import StorageError
from packprep.storage.hub import download
from packprep.storage.paths import Location

SAVED_STATE = "state.json"
SAVED_SPLITS = "dataset_dict.json"
_PREFIX = "hf://datasets/"
_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")
_FILE = re.compile(rf"{_PREFIX}([^@]+)@([^/]+)/(.+)")
_CARD_CONFIGS = re.compile(rb"\A\W*---\r?\n(?:(?!---).*\n)*?configs:")
_SAMPLE_BY = {"line": "lines", "paragraph": "paragraphs", "document": "files"}
# A card may set these for the `datasets` readers. Ignoring them would give other records.
_UNHONOURED = ("field", "filters", "names", "column_names", "skiprows", "nrows")


def saved_files(folder: Location, options: Options, observer: Observer) -> list[Found] | None:
    """None unless save_to_disk wrote the folder."""
    if not (splits := _listed(folder / SAVED_SPLITS, "splits")):
        files = _listed(folder / SAVED_STATE, "_data_files")
        return None if files is None else _saved_split(folder, files)
    found = []
    for name in choose_splits(folder, list(map(str, splits)), options.split, observer.note):
        files = _listed(folder / name / SAVED_STATE, "_data_files") or []
        found += [replace(item, in_split=True) for item in _saved_split(folder / name, files)]
    return found


def _saved_split(folder: Location, files: list[Any]) -> list[Found]:
    names = [entry.get("filename") if isinstance(entry, dict) else None for entry in files]
    if not names or not all(isinstance(name, str) and "/" not in name for name in names):
        raise PackprepError(f"{folder / SAVED_STATE} is missing or lists no data. Save it again.")
    return [Found(path=str(folder / str(name)), format="arrow") for name in names]


def _listed(file: Location, key: str) -> list[Any] | None:
    try:
        value = msgspec.json.decode(file.read_bytes()).get(key) if file.is_file() else None
    except (ValueError, AttributeError, RecursionError):
        return None
    return value if isinstance(value, list) else None


def is_repository(folder: Path, options: Options) -> bool:
    """Whether --config or a dataset card says which of the folder's files to read."""
    if options.config:
        return True
    card = folder / "README.md"
    return card.is_file() and _CARD_CONFIGS.match(card.read_bytes()) is not None


def is_hub_name(text: str) -> bool:
    """For a name that is no local path. A slip in a file's name must not go to the network."""
    name = text.removeprefix(_PREFIX)
    if not _NAME.fullmatch(name) or format_by_name(name.partition("@")[0]):
        return False
    return name != text or not Path(name.partition("/")[0]).exists()


def repository_files(given: str, options: Options, observer: Observer) -> list[Found]:
    local = Path(given).is_dir()
    config = _config(given, local, options.config)
    by_split = {str(name): files for name, files in (config.data_files or {}).items()}
    splits = choose_splits(given, list(by_split), options.split, observer.note)
    files = list(dict.fromkeys(file for split in splits for file in by_split[split]))
    if setting := next((name for name in _UNHONOURED if getattr(config, name, None)), None):
        raise PackprepError(
            f"{given}: its card sets {setting!r}, which packprep does not apply. "
            "Load it with datasets.load_dataset, and give the result to packprep.build."
        )
    format = options.format
    if format == "auto":
        format = _SAMPLE_BY.get(getattr(config, "sample_by", ""), format)
    if local:
        root = Path(given).resolve()
        paths = (Path(given, os.path.relpath(file, root)) for file in files)
        return [Found(path=str(path), format=format) for path in paths]
    observer.note(f"Fetching {len(files):,} file(s) of {given} into the Hugging Face cache.")
    return [Found(path=file, location=_download(file), format=format) for file in files]


def _config(given: str, local: bool, name: str | None) -> Any:
    try:
        import datasets
    except ImportError:
        where = f"{given}:" if local else f"{given}: no such file or folder. If it is on the Hub,"
        raise UsageError(
            f"{where} finding its files needs the datasets package. Run: pip install datasets"
        ) from None
    if int(datasets.__version__.partition(".")[0]) < 4:
        raise UsageError(
            "datasets before 4.0 can run a dataset's code. Run: pip install -U datasets"
        )
    repository, _, revision = given.removeprefix(_PREFIX).partition("@")
    try:
        if local:
            return datasets.load_dataset_builder(str(Path(given).resolve()), name).config
        return datasets.load_dataset_builder(repository, name, revision=revision or None).config
    except Exception as error:  # Its errors have no common type.
        what = (
            "cannot be read as a dataset" if local else "is no file, folder or readable Hub dataset"
        )
        why = " ".join(str(error).partition("Example of usage")[0].split())[:600]
        if "config" in why.lower() and isinstance(error, ValueError):
            raise UsageError(f"{given}: {why} Choose with --config NAME.") from error
        raise PackprepError(f"{given} {what} ({why}). Check the name.") from error


def is_hub_file(url: str) -> bool:
    return _FILE.fullmatch(url) is not None


def fetch(url: str) -> Path:
    """A dataset's file, in the Hugging Face cache."""
    repository, revision, name = _FILE.findall(url)[0]
    try:
        path = download(repository, name, unquote(revision), "dataset")
    except StorageError as error:
        raise PackprepError(f"{url}: {error}") from error
    if path is None:
        raise FileNotFoundError(url)
    return path


def _download(url: str) -> str:
    try:
        return str(fetch(url)) if is_hub_file(url) else url
    except FileNotFoundError:
        raise PackprepError(
            f"{url}: the Hub lists this file but does not have it. Try again later."
        ) from None
