"""Each input's format, shape and checksum."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from statistics import median

import xxhash

from packprep.errors import PackprepError, UsageError
from packprep.pipeline.inputs import built, streamed
from packprep.pipeline.inputs.first_records import detect_shape
from packprep.pipeline.inputs.plain_text import doubt_about_lines
from packprep.pipeline.inputs.source import Found, Source, known_columns
from packprep.pipeline.inputs.strict import stop_or_warn
from packprep.pipeline.options import Options, fold
from packprep.pipeline.progress.observer import Advance, Observer
from packprep.pipeline.readers import READERS, dataset
from packprep.pipeline.readers.base import END, Span
from packprep.pipeline.readers.endings import TEXT_FORMATS
from packprep.pipeline.readers.megatron import index_path
from packprep.pipeline.readers.sniff import Binary, sniff
from packprep.pipeline.readers.streams import HEAD_BYTES, open_file
from packprep.pipeline.shapes.detect import Shape
from packprep.storage.checksum import checksum_of
from packprep.storage.paths import Location, is_url

_TEXT = Shape(name="text", kind="text", columns={"text": "text"}, columnar=False)
_TOKENS = Shape(name="tokens", kind="tokens", columns={"input_ids": "input_ids"}, columnar=False)
_THREADS = 8
# A title and its notes take no more lines than this.
_TITLE_LINES = 5


def inspect_inputs(
    found: list[Found], options: Options, work: Location, observer: Observer
) -> list[Source]:
    """Reads only the start of each, so that a wrong field in the last file is found at once."""
    examiner = _Examiner(options, work)
    with ThreadPoolExecutor(_THREADS) as threads:
        # Threads hide a store's delays, but only slow down the opening of local files.
        remote = all(is_url(item.location) for item in found)
        examined = list((threads.map if remote else map)(examiner.examine, found))
    if left := [item.path for item, source in zip(found, examined, strict=True) if not source]:
        observer.left_out(f"{len(left):,} binary file(s) were not read, such as {left[0]}.")
    if not (sources := list(filter(None, examined))):
        raise PackprepError(f"{left[0]}: binary data, and there is no other input. Check it.")
    guessed = {item.path for item in found if item.format == options.format == "auto"}
    _check_plain_text(sources, guessed, options, observer)
    for doubt in examiner.doubts.values():
        stop_or_warn(options, observer.left_out, doubt)
    for remark in examiner.left_out.values():
        observer.left_out(remark)
    for remark in examiner.remarks.values():
        observer.warn(remark)
    return [replace(source, number=number) for number, source in enumerate(sources)]


def _check_plain_text(
    sources: list[Source], guessed: set[str], options: Options, observer: Observer
) -> None:
    """`guessed` has the paths for which nothing gave a format."""
    texts = [s for s in sources if s.format == "lines" and s.path in guessed and s.shape]
    if not texts:
        return
    records = [s for s in sources if s.format not in TEXT_FORMATS and s.shape]
    tuning = {s.given: s for s in records if s.shape and s.shape.stored_kind != "text"}
    if stray := next((source for source in texts if source.given in tuning), None):
        doubt: str | None = (
            f"{stray.path} is plain text, unlike {tuning[stray.given].path}, and its lines would "
            "be trained on. Name the files to read, or move it away."
        )
    else:
        doubt = doubt_about_lines(texts, records)
    if doubt:
        stop_or_warn(options, observer.warn, doubt)
    elif len(sources) > 1:
        observer.warn(
            f"Each line of {len(texts):,} text file(s), such as {texts[0].path}, is one document. "
            "Pass --format files or paragraphs if that is wrong, or --format lines if it is right."
        )


def add_checksums(sources: list[Source], observer: Observer) -> list[Source]:
    unread = [source for source in sources if not source.checksum]
    with (
        ThreadPoolExecutor(_THREADS) as threads,
        observer.stage("Reading", sum(source.bytes for source in sources), "bytes") as advance,
    ):
        advance(sum(source.bytes for source in sources if source.checksum))
        sums = threads.map(lambda source: _checksum(source, advance), unread)
        return [
            source if source.checksum else replace(source, checksum=next(sums))
            for source in sources
        ]


class _Examiner:
    def __init__(self, options: Options, work: Location) -> None:
        self.options, self.work = options, work
        # The first of each sort
        self.remarks: dict[str, str] = {}
        self.left_out: dict[str, str] = {}
        self.doubts: dict[str, str] = {}
        self.known = known_columns(options)

    def examine(self, item: Found) -> Source | None:
        """The checksum is left empty if it would take long."""
        checksum, shape, earlier_split = "", None, None
        if item.stream is not None:
            item, checksum = streamed.capture(item, self.work)
        size = item.stamps[0][0]
        span = Span(
            path=item.location, name=item.path, format=item.format, start=0, stop=END, bytes=size
        )
        if item.format == dataset.FORMAT:
            size, shape, checksum = built.describe_dataset(item.location)
            earlier_split = built.earlier_split(item.location)
        elif item.format not in ("megatron", "python"):
            with open_file(item.location) as file:
                head = file.read(HEAD_BYTES)
            format = self.options.format if item.format == "auto" else item.format
            try:
                span = sniff(span, head, format, self.options.encoding, self.known)
            except Binary:
                if item.optional:
                    return None
                raise
            checksum = checksum or (checksum_of(head) if len(head) == size else "")
        if not checksum and is_url(item.location) and all(version for _, version in item.stamps):
            checksum = "version:" + ",".join(f"{size}-{version}" for size, version in item.stamps)
        return Source(
            number=0,
            path=item.path,
            location=item.location,
            format=span.format,
            form=span.form,
            given=item.given,
            bytes=size,
            checksum=checksum,
            shape=shape or self._shape(span),
            earlier_split=earlier_split,
        )

    def _shape(self, span: Span) -> Shape | None:
        kind = self.options.kind
        if span.format in TEXT_FORMATS or span.format == "megatron":
            shape: Shape | None = _TOKENS if span.format == "megatron" else _TEXT
            if shape and kind not in ("auto", shape.kind):
                raise UsageError(
                    f"{span.name} holds {shape.kind}, not --kind {kind}. Leave one out."
                )
            if not span.bytes and span.format != "files":
                shape = None
        else:
            shape, remark = detect_shape(span, self.options)
            if remark:
                self.remarks.setdefault(remark, f"{span.name} {remark}")
        if shape:
            masked = shape.kind == "tokens" and shape.stored_kind != "text"
            self.options.check_kind("masked token" if masked else shape.stored_kind, span.name)
        self._check_header(span)
        return shape

    def _check_header(self, span: Span) -> None:
        line, names = span.form.header_line, span.form.header
        if line > 1:
            self.left_out.setdefault(
                "title",
                f"{span.name}: the header is on line {line}, and the lines above it were not read.",
            )
        # With several columns, a title or a document has a different width than the header.
        if len(names) != 1:
            return
        if line - 1 > _TITLE_LINES:
            self.doubts.setdefault(
                "title",
                f"{span.name}: line {line}, {names[0][:60]!r}, looks like the header, and the "
                "lines above it would not be read. If they are documents, make `text` the file's "
                "first line. If not, remove them.",
            )
        elif fold(names[0]) not in self.known and not fold(names[0]).isidentifier():
            remarks = self.doubts if _is_a_document(names[0], span) else self.left_out
            remarks.setdefault(
                "header",
                f"{span.name}: line {line}, {names[0][:60]!r}, was taken as the header. If it is "
                "a document, make `text` the file's first line, or pass --format lines. If it is "
                "the header, name it with --field text=COLUMN.",
            )


def _is_a_document(header: str, span: Span) -> bool:
    """A column's name is a few words, and much shorter than the cells below it."""
    with closing(READERS[span.format].read(span, None, HEAD_BYTES)) as batches:  # type: ignore[type-var]
        rows = next((batch.values for batch in batches if batch.values), [])
    lengths = [len(cell) for row in rows if isinstance(row, dict) for cell in row.values()]
    is_short = len(header.split()) <= 3 and 2 * len(header) < median(lengths or [0])
    return not is_short or header.rstrip().endswith((".", "!", "?", "。"))


def _checksum(source: Source, advance: Advance) -> str:
    digest = xxhash.xxh3_128()
    for path in (source.location, index_path(source.location))[: 1 + (source.format == "megatron")]:
        with open_file(path) as file:
            while block := file.read(1 << 20):
                digest.update(block)
                advance(len(block) if path == source.location else 0)
    return f"xxh3_128:{digest.hexdigest()}"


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
