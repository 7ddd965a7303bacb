"""From what the user typed to an ordered list of files, and from files to chunks of work."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packprep.errors import PackprepError, UsageError
from packprep.formats.checksum import describe_file
from packprep.formats.manifest import MANIFEST
from packprep.formats.storage import Location
from packprep.pipeline.observer import Observer
from packprep.pipeline.options import Options
from packprep.pipeline.readers import READERS, SUFFIXES, dataset, detect_format, format_by_name
from packprep.pipeline.readers.base import Span, Unreadable
from packprep.pipeline.shapes.detect import Shape, detect

_NOT_DATA = re.compile(r"(readme|licen[cs]e|notice|changelog)(\..*)?|_success", re.IGNORECASE)
SKIP_HINT = "To count and skip such records, pass --on-bad-record skip."
_HEAD_BYTES = 1 << 16


@dataclass(frozen=True, kw_only=True)
class Source:
    # A file may be given twice, so its path does not identify it.
    number: int
    path: str
    format: str
    bytes: int
    checksum: str
    # None for a file without a readable record.
    shape: Shape | None


@dataclass(frozen=True)
class Part:
    source: Source
    span: Span


@dataclass(frozen=True)
class Found:
    path: str
    # Decides how many workers start, so a guess will do.
    bytes: int
    modified: int


def find_inputs(
    inputs: Sequence[Any], output: Location, options: Options, observer: Observer
) -> list[Found]:
    return list(map(_found, _find_files(inputs, Path(str(output)), observer)))


def _found(path: str) -> Found:
    if Path(path).is_dir():
        size, _, _ = dataset.describe_dataset(path)
        return Found(path, size, (Path(path) / MANIFEST).stat().st_mtime_ns)
    stat = Path(path).stat()
    return Found(path, stat.st_size, stat.st_mtime_ns)


def changed_input(found: list[Found]) -> str | None:
    """An input that is no longer what it was when it was found."""
    return next((item.path for item in found if _found(item.path) != item), None)


def _find_files(inputs: Sequence[str], output: Path, observer: Observer) -> list[str]:
    if not inputs:
        raise UsageError("No input. Give at least one file, folder or glob.")
    files: list[str] = []
    passed_over: list[Path] = []
    for given in inputs:
        found = [str(path) for path in _expand(given, output.resolve(), passed_over)]
        if not found:
            raise PackprepError(
                f"{given}: no data files there. packprep looks for {', '.join(SUFFIXES)}."
            )
        files += found
    for folder in filter(Path.is_dir, passed_over):
        observer.warn(f"{folder} is a built dataset, and was left out. Name it to repack it.")
    if passed_over := [path for path in passed_over if not path.is_dir()]:
        observer.warn(
            f"{len(passed_over):,} file(s) with an unknown ending were not read, "
            f"such as {passed_over[0]}."
        )
    if repeated := [path for path, n in Counter(map(os.path.realpath, files)).items() if n > 1]:
        observer.warn(f"{repeated[0]} is named more than once, so it is packed more than once.")
    return files


def _expand(given: str, output: Path, passed_over: list[Path]) -> Iterator[Path]:
    given = str(Path(given).expanduser()) if given.startswith("~") else given
    if given and Path(given).exists():
        matches = [Path(given)]
        if matches[0].resolve() == output:
            raise UsageError(f"{given} is both input and output. Choose another output folder.")
    else:
        matches = sorted(map(Path, glob.glob(given, recursive=True)))  # noqa: PTH207
        if not matches:
            raise PackprepError(f"{given}: no such file or folder. Check the path.")
        # `**` matches a folder and its files too, which must not be read twice.
        parents = {parent for match in matches for parent in match.parents}
        matches = [m for m in matches if m not in parents and not _is_clutter(m, output)]
    for match in matches:
        if match.is_dir() and not dataset.is_dataset(match):
            yield from _walk(match, output, passed_over, frozenset())
        elif match.is_dir() or match.is_file():
            yield match
        else:
            raise PackprepError(f"{match}: not a regular file. Save the data to a file first.")


def _walk(
    folder: Path, output: Path, passed_over: list[Path], above: frozenset[Path]
) -> Iterator[Path]:
    if folder.resolve() in above:
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or _is_clutter(path, output):
            continue
        if path.is_dir() and dataset.is_dataset(path):
            passed_over.append(path)
        elif path.is_dir():
            yield from _walk(path, output, passed_over, above | {folder.resolve()})
        elif format_by_name(path):
            yield path
        else:
            passed_over.append(path)


def _is_clutter(path: Path, output: Path) -> bool:
    return bool(_NOT_DATA.fullmatch(path.name)) or path.resolve().is_relative_to(output)


def inspect_inputs(
    found: list[Found], options: Options, work: Location, observer: Observer
) -> list[Source]:
    """Shapes come first, so that a wrong field in the last file stops the build at once."""
    sources: list[Source] = []
    for number, item in enumerate(found):
        if Path(item.path).is_dir():
            format = dataset.FORMAT
            shape: Shape | None
            size, checksum, shape = dataset.describe_dataset(item.path)
        else:
            format = detect_format(item.path)
            shape = _shape(item.path, format, options)
            size, checksum = item.bytes, describe_file(Path(item.path)).checksum
        sources.append(
            Source(
                number=number,
                path=item.path,
                format=format,
                bytes=size,
                checksum=checksum,
                shape=shape,
            )
        )
    return sources


def _shape(path: str, format: str, options: Options) -> Shape | None:
    reader = READERS[format]
    for span in _spans(path, format, 1 << 62):
        with closing(reader.read(span, None, _HEAD_BYTES)) as batches:  # type: ignore[type-var]
            for batch in batches:
                good = [i for i, v in enumerate(batch.values) if not isinstance(v, Unreadable)]
                if batch.values and good[:1] != [0] and options.on_bad_record == "error":
                    where = f"{path}, {reader.unit} {batch.lines[0]}"
                    raise PackprepError(f"{where}: {batch.values[0].cause} {SKIP_HINT}")
                if not good:
                    continue
                try:
                    records = [batch.values[i] for i in good]
                    shape = detect(records, options.kind, options.fields, reader.columnar)
                except UsageError:
                    raise
                except PackprepError as error:
                    where = f"{path}, {reader.unit} {batch.lines[good[0]]}"
                    raise PackprepError(f"{where}: {error}") from error
                options.check_kind(shape.kind, path)
                return shape
    return None


def dataset_kind(sources: list[Source]) -> str:
    """Text, completions and chats train alike. Pairs and labelled data each need their own loss."""
    shapes = [(source.path, source.shape) for source in sources if source.shape]
    if not shapes:
        raise PackprepError(f"{sources[0].path}: no readable records. Check the input.")
    first_path, first = shapes[0]
    for path, shape in shapes:
        if (shape.kind == "preference", shape.labelled) != (
            first.kind == "preference",
            first.labelled,
        ):
            raise PackprepError(
                f"{first_path} holds {first.name} but {path} holds {shape.name}, which are "
                "trained differently. Build a dataset for each."
            )
    return first.kind if all(shape.kind == first.kind for _, shape in shapes) else "mixed"


def make_chunks(
    sources: list[Source], chunk_bytes: int, work: Location, observer: Observer
) -> list[tuple[Part, ...]]:
    """Large files are cut and small ones gathered."""
    chunks: list[list[Part]] = []
    size = chunk_bytes
    for source in sources:
        for span in _spans(source.path, source.format, chunk_bytes):
            if size + span.bytes > chunk_bytes or not chunks:
                chunks.append([])
                size = 0
            chunks[-1].append(Part(source, span))
            size += span.bytes
    return [tuple(chunk) for chunk in chunks]


def _spans(path: str, format: str, chunk_bytes: int) -> Iterator[Span]:
    for start, stop, size in READERS[format].split(path, chunk_bytes):
        yield Span(path=path, format=format, start=start, stop=stop, bytes=size)
