"""Which of a folder's files are for training, by the names that the `datasets` library knows.

train.jsonl   gsm8k_test.jsonl   dev/part-0.jsonl   data/holdout-00000-of-00002.parquet
train         test               validation         holdout
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection

from packprep.errors import UsageError
from packprep.pipeline.inputs.listing import is_description
from packprep.pipeline.inputs.source import Found
from packprep.pipeline.inputs.strict import stop_or_warn
from packprep.pipeline.options import Options
from packprep.pipeline.progress.observer import Observer
from packprep.pipeline.readers.endings import TEXT_FORMATS, format_by_name, is_code, plain_name

TRAIN, ALL = "train", "all"
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_ANY_WORD = re.compile("|".join(_SPLIT_OF_WORD))
_SEPARATORS = re.compile(r"[-._ 0-9]+")
# As the Hub stores a dataset. The split may then have any name.
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")


def choose_splits(
    where: object, names: Collection[str], split: str | None, tell: Callable[[str], None]
) -> list[str]:
    """Those of `names` that --split asks for."""
    if split is not None and split in names:
        return [split]
    if split == ALL or (split is None and len(names) == 1):
        return list(names)
    if split is None and TRAIN in names:
        tell(
            f"{where} has the splits {', '.join(names)}, and only train is read. "
            "--split chooses another, or all."
        )
        return [TRAIN]
    what = "has several splits" if split is None else f"has no split {split!r}"
    raise UsageError(f"{where} {what}. Pass --split with one of: {', '.join([*names, ALL])}.")


def files_of_split(
    given: str, found: list[Found], options: Options, observer: Observer
) -> list[Found]:
    """`found` are the data files below the folder or glob `given`."""
    # A saved dataset lists its own splits.
    undecided = [item.path for item in found if not item.in_split]
    if not undecided or options.split == ALL:
        return found
    splits, unnamed = _by_split(given, undecided)
    held_out = [name for name in splits if name != TRAIN]
    if options.split is None:
        if not held_out or (unnamed and _are_titles(given, undecided, options)):
            return found
        _require_no_doubt(splits[held_out[0]][0], splits.get(TRAIN, []), unnamed, options, observer)
    elif len(undecided) < len(found) and not splits:
        splits = {options.split: unnamed}

    if unnamed and TRAIN not in splits:
        splits = {TRAIN: unnamed} | splits
    names = choose_splits(given, splits, options.split, observer.left_out)
    chosen = {path for name in names for path in splits[name]}
    if left := [path for path in unnamed if path not in chosen and names == [TRAIN]]:
        observer.left_out(
            f"{len(left):,} file(s) are of no split and were not read, such as {left[0]}. "
            "Name them to read them."
        )
    return [item for item in found if item.in_split or item.path in chosen]


def training_and_held_out(paths: list[str]) -> tuple[str, str] | None:
    """One of each, if the files' names show both."""
    splits, _ = _by_split(_shared_folder(paths).removesuffix("/"), paths)
    held_out = [files[0] for name, files in splits.items() if name != TRAIN]
    return (splits[TRAIN][0], held_out[0]) if held_out and TRAIN in splits else None


def _by_split(given: str, paths: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """The files of each split, and those whose names tell of none."""
    relative = _below(given, paths)
    shards = [_SHARD.fullmatch(name) for name in relative]
    if any(shard and _split_in(shard[1]) for shard in shards):
        names = [shard[1] if shard else None for shard in shards]
    else:
        # A folder that holds all the files, such as dev/, does not tell them apart.
        shared = len(_shared_folder(relative))
        names = [_split_of(name[shared:]) for name in relative]
        if not any(names):
            names = list(map(_split_of, relative))
    splits = defaultdict(list)
    for path, name in zip(paths, names, strict=True):
        splits[name].append(path)
    return {name: files for name, files in splits.items() if name}, splits[None]


def _below(given: str, paths: list[str]) -> list[str]:
    """What follows the folders that the user spelled out."""
    top = _shared_folder([given + "/", *paths])
    return [path.removeprefix(top) for path in paths]


def _shared_folder(paths: list[str]) -> str:
    """With its last slash. `commonpath` would spoil a URL."""
    start = os.path.commonprefix(paths)  # noqa: RUF071
    return start[: start.rfind("/") + 1]


def _split_of(path: str) -> str | None:
    """A name that is only a split's comes first, and then the outermost that holds one."""
    if not _ANY_WORD.search(path.lower()):  # Far quicker, in a folder of 100,000 files
        return None
    names = _names_in(path)
    ranked = [*filter(_is_only_a_split, names), *names]
    return next(filter(None, map(_split_in, ranked)), None)


def _names_in(path: str) -> list[str]:
    """Its folders, and its own name without the ending. That of train.py says nothing."""
    *folders, name = plain_name(path).split("/")
    return folders if is_code(name) else [*folders, name.rpartition(".")[0] or name]


def _words(name: str) -> list[str]:
    return [word for word in _SEPARATORS.split(name.lower()) if word]


def _split_in(name: str) -> str | None:
    """The last word decides, as in `dev_train` and `train_eval`."""
    return next(filter(None, map(_SPLIT_OF_WORD.get, reversed(_words(name)))), None)


def _is_only_a_split(name: str) -> bool:
    words = [word for word in _words(name) if word != "of"]
    return len(words) == 1 and words[0] in _SPLIT_OF_WORD


def _are_titles(given: str, paths: list[str], options: Options) -> bool:
    """Whether the words are there by chance, as in `Turing test.txt` or a project's test/."""
    formats = set(map(format_by_name, paths))
    if "files" in formats:
        return True
    names = (name for path in _below(given, paths) for name in _names_in(path))
    all_text = formats == {"lines"} or options.format in TEXT_FORMATS
    return all_text and not any(map(_is_only_a_split, names))


def _require_no_doubt(
    held_out: str, training: list[str], unnamed: list[str], options: Options, observer: Observer
) -> None:
    """A file of no split may be more training data, or may hold the test set too."""
    formats = {"jsonl", "parquet", "arrow", *map(format_by_name, training)}
    data = [path for path in unnamed if format_by_name(path) in formats or not training]
    if doubtful := [path for path in data if not is_description(path)]:
        without = "only the files named as training data" if training else "the others"
        stop_or_warn(
            options,
            observer.left_out,
            f"{held_out} is named like held-out data, and {doubtful[0]} is of no split. Pass "
            f"--split train to read {without}, or --split all to read every file, or name the "
            "files to read.",
        )
