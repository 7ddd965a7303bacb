"""Turns each input that was found into a `Source`, with its format, its shape and its checksum.

Only the start of each file is read, so a wrong field in the last file is found before any work is
done. This is also where a build stops if a file would be read as its user probably does not mean.
"""

import json
import shlex
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import islice
from statistics import median
from typing import Any

import xxhash

from packprep.errors import PackprepError, UsageError
from packprep.formats.manifest import MANIFEST, read_manifest
from packprep.pipeline.inputs import streamed
from packprep.pipeline.inputs.source import (
    EarlierSplit,
    FoundInput,
    Source,
    known_column_names,
    stop_or_warn,
)
from packprep.pipeline.options import Options, fold
from packprep.pipeline.progress import Advance, Observer
from packprep.pipeline.readers.base import HEAD_BYTES, SKIP_HINT, Span, Unreadable
from packprep.pipeline.readers.dataset import DATASET_FORMAT
from packprep.pipeline.readers.registry import (
    PLAIN_TEXT_FORMATS,
    READERS,
    TOKEN_READERS,
    BinaryFileError,
    companions_of,
    detect_format,
)
from packprep.pipeline.readers.text import why_lines_are_no_documents
from packprep.pipeline.readers.text_stream import open_file
from packprep.pipeline.records.advice import flags_for_unknown_shape
from packprep.pipeline.records.choose import UnknownShape
from packprep.pipeline.records.detect import shape_of
from packprep.pipeline.records.fields import column_getter, possible_columns
from packprep.pipeline.records.shapes import NO_COLUMN, Shape
from packprep.pipeline.records.survey import Survey
from packprep.storage.checksum import as_checksum, checksum_of
from packprep.storage.paths import Location, as_location, is_url

_TEXT = Shape(name="text", kind="text", columns={"text": "text"}, columnar=False)
# The records of these formats always have one shape.
_SHAPE_OF_FORMAT = dict.fromkeys(PLAIN_TEXT_FORMATS, _TEXT) | {
    format: Shape(name="tokens", kind="tokens", columns=reader.columns, columnar=False)
    for format, reader in TOKEN_READERS.items()
}
# A column that --field names is looked for in a gibibyte before it is taken for a slip.
_MAX_BATCHES_SEARCHED = (1 << 30) // HEAD_BYTES
# A CSV file's title and its notes take no more lines than this.
_MAX_TITLE_LINES = 5
_THREADS = 8


def examine_inputs(
    found: list[FoundInput], options: Options, work: Location, observer: Observer
) -> list[Source]:
    """The sources of a build. Those whose checksum would take long are left to `add_checksums`."""
    examiner = _Examiner(options, work)
    # Threads hide a store's delays, but would only slow down the opening of local files.
    if all(is_url(item.location) for item in found):
        with ThreadPoolExecutor(_THREADS) as threads:
            examined = list(threads.map(examiner.examine, found))
    else:
        examined = list(map(examiner.examine, found))

    sources = [source for source in examined if source]
    binary = [item.path for item, source in zip(found, examined, strict=True) if not source]
    if binary:
        observer.left_out(f"{len(binary):,} binary file(s) were not read, such as {binary[0]}.")
    if not sources:
        raise PackprepError(f"{binary[0]}: binary data, and there is no other input. Check it.")
    if options.format == "auto":
        without_format = {item.path for item in found if item.format == "auto"}
        _check_plain_text(sources, without_format, options, observer)
    examiner.report(observer)
    return [replace(source, number=number) for number, source in enumerate(sources)]


def dataset_kind(sources: list[Source]) -> str:
    """The kind of dataset that the sources make together, or an error if they cannot make one."""
    shapes = [(source.path, source.shape) for source in sources if source.shape]
    if not shapes:
        raise PackprepError(f"{sources[0].path}: no readable records. Check the input.")
    first_path, first = shapes[0]
    for path, shape in shapes:
        # Text, completions and chats train alike. Pairs and labelled data each need another loss.
        pairs_differ = (shape.kind == "preference") != (first.kind == "preference")
        if pairs_differ or shape.labelled != first.labelled:
            raise PackprepError(
                f"{first_path} holds {first.name} but {path} holds {shape.name}, which are "
                "trained differently. Build a dataset for each."
            )
    return first.kind if all(shape.kind == first.kind for _, shape in shapes) else "mixed"


def add_checksums(sources: list[Source], observer: Observer) -> list[Source]:
    """The sources, of which those without a checksum have been read through to get one."""
    lacking = [source for source in sources if not source.checksum]
    with (
        ThreadPoolExecutor(_THREADS) as threads,
        observer.stage("Reading", sum(source.bytes for source in sources), "bytes") as advance,
    ):
        advance(sum(source.bytes for source in sources if source.checksum))
        finished = threads.map(lambda source: _with_checksum(source, advance), lacking)
        return [source if source.checksum else next(finished) for source in sources]


def _with_checksum(source: Source, advance: Advance) -> Source:
    digest = xxhash.xxh3_128()
    for path in [source.location, *companions_of(source.location, source.format)]:
        with open_file(path) as file:
            while block := file.read(1 << 20):
                digest.update(block)
                advance(len(block) if path == source.location else 0)
    return replace(source, checksum=as_checksum(digest))


class _Examiner:
    """Examines one input at a time, and keeps the first message of each sort for `report`."""

    def __init__(self, options: Options, work: Location) -> None:
        self._options = options
        self._work = work
        self._known_names = known_column_names(options)
        self._doubts: dict[str, str] = {}
        self._unread_lines: dict[str, str] = {}
        self._warnings: dict[str, str] = {}

    def examine(self, item: FoundInput) -> Source | None:
        """The source, not yet numbered, or None for a binary file that may be left out."""
        if item.format == DATASET_FORMAT:
            return _examine_built_dataset(item)
        checksum = ""
        if item.stream is not None:
            item, checksum = streamed.copy_to_working_file(item, self._work)
        size = item.stamps[0].size
        span = Span(path=item.location, name=item.path, format=item.format, bytes=size)

        if item.format not in (*TOKEN_READERS, "python"):
            with open_file(item.location) as file:
                head = file.read(HEAD_BYTES)
            format = self._options.format if item.format == "auto" else item.format
            try:
                span = detect_format(span, head, format, self._options.encoding, self._known_names)
            except BinaryFileError:
                if item.optional:
                    return None
                raise
            if not checksum and len(head) == size:
                checksum = checksum_of(head)
        # A store's version of a file stands in for its checksum, which spares a download.
        if not checksum and is_url(item.location) and all(stamp.version for stamp in item.stamps):
            checksum = "version:" + ",".join(f"{size}-{version}" for size, version in item.stamps)

        shape = self._find_shape(span)
        self._check_header(span)
        return Source(
            number=0,
            path=item.path,
            location=item.location,
            given=item.argument,
            format=span.format,
            form=span.form,
            bytes=size,
            checksum=checksum,
            shape=shape,
        )

    def report(self, observer: Observer) -> None:
        """Stops at the first doubt, or passes on the messages."""
        for doubt in self._doubts.values():
            stop_or_warn(self._options, observer.left_out, doubt)
        for message in self._unread_lines.values():
            observer.left_out(message)
        for message in self._warnings.values():
            observer.warn(message)

    def _find_shape(self, span: Span) -> Shape | None:
        kind = self._options.kind
        shape = _SHAPE_OF_FORMAT.get(span.format)
        if shape is None:
            shape, warning = _detect_shape(span, self._options)
            if warning:
                self._warnings.setdefault(warning, f"{span.name} {warning}")
        elif kind not in ("auto", shape.kind):
            raise UsageError(f"{span.name} holds {shape.kind}, not --kind {kind}. Leave one out.")
        elif not span.bytes and span.format != "files":
            return None
        if shape:
            has_mask = shape.kind == "tokens" and shape.stored_kind != "text"
            self._options.check_kind("masked token" if has_mask else shape.stored_kind, span.name)
        return shape

    def _check_header(self, span: Span) -> None:
        """Notes the lines of a CSV file that are not read, since they may be documents."""
        line = span.form.header_line
        if line > 1:
            self._unread_lines.setdefault(
                "title",
                f"{span.name}: the header is on line {line}, and the lines above it were not read.",
            )
        # With several columns, a title or a document has another width than the header.
        if len(span.form.header) != 1:
            return
        (name,) = span.form.header
        if line - 1 > _MAX_TITLE_LINES:
            self._doubts.setdefault(
                "title",
                f"{span.name}: line {line}, {name[:60]!r}, looks like the header, and the "
                "lines above it would not be read. If they are documents, make `text` the file's "
                "first line. If not, remove them.",
            )
        elif fold(name) not in self._known_names and not fold(name).isidentifier():
            messages = self._doubts if _looks_like_a_document(name, span) else self._unread_lines
            messages.setdefault(
                "header",
                f"{span.name}: line {line}, {name[:60]!r}, was taken as the header. If it is "
                "a document, make `text` the file's first line, or pass --format lines. If it is "
                "the header, name it with --field text=COLUMN.",
            )


def _looks_like_a_document(header: str, span: Span) -> bool:
    """A column's name is a few words, and much shorter than the cells below it."""
    with closing(READERS[span.format].read(span, None, HEAD_BYTES)) as batches:
        rows = next((batch.values for batch in batches if batch.values), [])
    readable = [row for row in rows if not isinstance(row, Unreadable)]
    lengths = [len(cell) for row in readable for cell in row.values()]
    is_short = len(header.split()) <= 3 and 2 * len(header) < median(lengths or [0])
    return not is_short or header.rstrip().endswith((".", "!", "?", "。"))


def _examine_built_dataset(item: FoundInput) -> Source:
    folder = as_location(item.location)
    manifest = read_manifest(folder)
    names = (entry.shape.removesuffix(", repacked") for entry in manifest.inputs if entry.shape)
    shape = Shape(
        name=", ".join(dict.fromkeys(names)) + ", repacked",
        kind=manifest.kind,
        columns={},
        labelled=manifest.labelled,
        grouped=manifest.groups,
        kept=manifest.kept_columns,
    )
    earlier_split = None
    validation = manifest.options.get("validation")
    if validation:
        # Only the training side counts the documents that were held out of it.
        earlier_split = EarlierSplit(held_out=not manifest.stats.held_out, size=validation)
    return Source(
        number=0,
        path=item.path,
        location=item.location,
        given=item.argument,
        format=DATASET_FORMAT,
        bytes=item.bytes,
        checksum=checksum_of((folder / MANIFEST).read_bytes()),
        shape=shape,
        earlier_split=earlier_split,
    )


def _check_plain_text(
    sources: list[Source], without_format: set[str], options: Options, observer: Observer
) -> None:
    """Questions the text files that would be read by lines only because that is the default."""
    readable = [source for source in sources if source.shape]
    texts = [text for text in readable if text.format == "lines" and text.path in without_format]
    if not texts:
        return
    record_files = [source for source in readable if source.format not in PLAIN_TEXT_FORMATS]
    fine_tuning_file_of = {
        source.given: source.path
        for source in record_files
        if source.shape and source.shape.stored_kind != "text"
    }
    stray = next((text for text in texts if text.given in fine_tuning_file_of), None)
    if stray:
        doubt = (
            f"{stray.path} is plain text, unlike {fine_tuning_file_of[stray.given]}, and its lines "
            "would be trained on. Name the files to read, or move it away."
        )
        stop_or_warn(options, observer.warn, doubt)
        return

    cause = why_lines_are_no_documents([text.span() for text in texts])
    if cause:
        doubt = (
            f"{cause} Pass --format files to make each file one document, --format paragraphs to "
            "end one at each blank line, or --format lines for one on each line."
        )
        if record_files:
            doubt += " The flag holds for every input, so build the text files on their own."
        stop_or_warn(options, observer.warn, doubt)
    elif len(sources) > 1:
        observer.warn(
            f"Each line of {len(texts):,} text file(s), such as {texts[0].path}, is one document. "
            "Pass --format files or paragraphs if that is wrong, or --format lines if it is right."
        )


# The shape of a file's records


def _detect_shape(span: Span, options: Options) -> tuple[Shape | None, str | None]:
    """The shape of the first records, and a warning if they could be read in another way too."""
    reader = READERS[span.format]
    with closing(_readable_batches(span, options)) as batches:
        first_line, records = next(batches, (0, []))
        if not records:
            return None, None
        later_batches = (later_records for _, later_records in batches)
        records = records + _find_lacking_columns(Survey(records), later_batches, options)
    try:
        return shape_of(records, options, reader.columnar)
    except UsageError:
        raise
    except PackprepError as error:
        cause = _add_advice(error, span, records, options)
        raise PackprepError(f"{span.name}, {reader.unit} {first_line}: {cause}") from error


def _readable_batches(span: Span, options: Options) -> Generator[tuple[int, list[Any]]]:
    """The readable records of each batch that has any, with the line of the first.

    If the file's very first record is unreadable, its options are probably wrong, so that is
    raised at once.
    """
    reader = READERS[span.format]
    must_be_readable = options.on_bad_record == "error"
    with closing(reader.read(span, None, HEAD_BYTES)) as batches:
        for batch in batches:
            values = batch.values
            if must_be_readable and values and isinstance(values[0], Unreadable):
                place = f"{span.name}, {reader.unit} {batch.lines[0]}"
                raise PackprepError(f"{place}: {values[0].cause} {SKIP_HINT}")
            readable = [i for i, value in enumerate(values) if not isinstance(value, Unreadable)]
            if readable:
                must_be_readable = False
                yield batch.lines[readable[0]], [values[index] for index in readable]


def _find_lacking_columns(
    survey: Survey, later_batches: Iterator[list[Any]], options: Options
) -> list[Any]:
    """A later record for each column that --field names and the surveyed records lack."""
    named = set()
    for column in options.fields.values():
        named.update(possible_columns(column)[1:] or [column])
    lacking = sorted(name for name in named - {NO_COLUMN} if not survey.has(name.partition(".")[0]))
    if not lacking or survey.bare:
        return []
    examples = []
    for records in islice(later_batches, _MAX_BATCHES_SEARCHED):
        for name in list(lacking):
            example = next(
                (record for record in records if column_getter(name)(record) is not None), None
            )
            if example is not None:
                examples.append(example)
                lacking.remove(name)
        if not lacking:
            break
    return examples


def _add_advice(error: PackprepError, span: Span, records: list[Any], options: Options) -> str:
    """The message of an error about the shape, with its likely cause in this file."""
    if isinstance(error, UnknownShape):
        flags = flags_for_unknown_shape(records[0], options)
        if flags:
            return f"{error.cause}. For a prompt and its answer, pass {flags}"
    if span.format == "csv":
        line = span.form.header_line
        return f"{error}. Line {line} was taken as the header; a CSV file needs one"
    if isinstance(error, UnknownShape) and isinstance(records[0], dict):
        for key, value in records[0].items():
            if isinstance(value, list) and value and isinstance(value[0], dict):
                path = f".[{json.dumps(key)}]"
                fix = f"save its entries alone (jq -c {shlex.quote(path + '[]')})"
                if len(records) == 1:
                    fix = f"save that array alone (jq {shlex.quote(path)})"
                return f"{error}. If {key!r} holds the records, {fix}"
    return str(error)
