"""The encode stage, which reads and tokenizes the input, with one task for each chunk.

    parts of files -> batches of records -> documents -> a ChunkWriter -> working files

The driver sees only the tasks' receipts, and never any tokens. It numbers the chunks' records and
adds up their ledgers.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from packprep.errors import FatalRecord, PackprepError
from packprep.formats.columns import INPUT_IDS, SHARED_PREFIXES, Column, wider_dtype
from packprep.formats.statistics import PARTLY_SEEN
from packprep.jit import FEW_ITEMS
from packprep.pipeline.documents.document import Conversion, Documents
from packprep.pipeline.documents.hashes import content_hashes, prompt_hashes
from packprep.pipeline.documents.infilling import Infiller
from packprep.pipeline.documents.kinds import make_documents
from packprep.pipeline.documents.repacked import with_seen_pieces
from packprep.pipeline.inputs.chunks import Chunks
from packprep.pipeline.inputs.source import Part
from packprep.pipeline.ledger import Ledger
from packprep.pipeline.options import Options
from packprep.pipeline.progress import Advance, Observer
from packprep.pipeline.readers.base import SKIP_HINT
from packprep.pipeline.readers.dataset import LENGTHS_FORMAT
from packprep.pipeline.readers.registry import READERS
from packprep.pipeline.runtime.tasks import (
    Runtime,
    Task,
    clear_thread_cache,
    read_receipt,
    thread_cached,
)
from packprep.pipeline.runtime.work import ENCODE, RECEIPT, SHARED, fingerprint, names_in
from packprep.pipeline.stages.chunk_files import OUTLINES, ChunkOrigin, EncodedChunk, PartOrigin
from packprep.pipeline.stages.chunk_reader import InputBatch, read_batches
from packprep.pipeline.stages.chunk_writer import (
    ChunkWriter,
    EncodedBatch,
    WrittenChunk,
    find_prefixes,
)
from packprep.pipeline.stages.refit import restore_batches, save_outline
from packprep.pipeline.tokenize.encoder import Encoder, mark_control_tokens
from packprep.pipeline.tokenize.families import EngineMismatch
from packprep.storage.paths import Location

# Less input than this may well be so few documents that they are packed without Numba.
_NEEDS_KERNELS = 16 << 20
# With more input than this, it would be a long wait to hear that the build will stop.
_WORTH_AN_EARLY_WARNING = 1 << 30
# A fast engine must agree with the tokenizers library on this many characters at the input's start.
_FIRST_CHECK_CHARACTERS = 1 << 15
# These options answer a stop at long records. Without --fim, they change no token.
_FITTING_OPTIONS = ("seq_len", "automatic_seq_len", "max_doc_len", "overflow")


@dataclass(kw_only=True)
class EncodedInput:
    """All the chunks of one dataset, fitted to rows as `options` say."""

    options: Options
    # The columns that the working files may have
    columns: list[Column]
    origins: list[ChunkOrigin] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)
    # The columns that hold more than their default, each with the type that its values need
    dtypes: dict[str, str] = field(default_factory=dict)
    max_token_id: int = 0
    record_count: int = 0
    # The records of each source, by its number
    source_records: Counter[int] = field(default_factory=Counter)

    @property
    def chunks(self) -> list[EncodedChunk]:
        return [origin.chunk for origin in self.origins]

    @property
    def segment_count(self) -> int:
        return sum(chunk.segments for chunk in self.chunks)

    def add_chunk(
        self, chunk: EncodedChunk, parts: list[PartOrigin], part_records: list[int], ledger: Ledger
    ) -> None:
        """Appends a chunk, whose records take the next doc ids."""
        self.origins.append(ChunkOrigin(replace(chunk, first_doc=self.record_count), parts))
        self.record_count += chunk.records
        for part, count in zip(parts, part_records, strict=True):
            self.source_records[part.source] += count
        self.ledger.update(ledger)


def encode_all(
    runtime: Runtime,
    chunks: Chunks,
    conversion: Conversion,
    variants: tuple[Options, ...],
    sampled: bool,
) -> list[EncodedInput]:
    """Encodes the chunks, which are `sampled` if they are not all of the input.

    A build gives no `variants`, and gets one result. A plan gets a result for each of its variants
    of the options, and keeps no tokens.
    """
    try:
        return _encode_chunks(runtime, chunks, conversion, variants, sampled)
    except EngineMismatch as error:
        runtime.observer.warn(
            f"The fast engine cannot be used: {error}. All of the input is being encoded "
            "again by tokenizers, which is slower. --engine hf goes straight there."
        )
        return _encode_chunks(runtime, chunks, replace(conversion, family=None), variants, sampled)
    finally:
        clear_thread_cache()


def _encode_chunks(
    runtime: Runtime,
    chunks: Chunks,
    conversion: Conversion,
    variants: tuple[Options, ...],
    sampled: bool,
) -> list[EncodedInput]:
    is_plan = bool(variants)
    sources = [part.source for parts in chunks for part in parts]
    kinds = {source.shape.stored_kind for source in sources if source.shape}
    task_conversion = replace(conversion, options=_without_stops(conversion.options, kinds))
    hash_contents = conversion.drops_copies or (is_plan and can_count_copies(chunks, sampled))
    is_repacking = any(source.built for source in sources)
    outlined = not (is_plan or is_repacking) and _needs_outlines(conversion, kinds)
    tasks = [
        EncodeChunk(parts, task_conversion, variants, hash_contents, number == 0, outlined)
        for number, parts in enumerate(chunks)
    ]
    tasks = _reuse_finished_tasks(runtime, tasks)
    total_bytes = sum(task.weight for task in tasks)
    results = [
        EncodedInput(options=options, columns=_working_columns(conversion, options))
        for options in variants or [conversion.options]
    ]

    lines_read: Counter[int] = Counter()  # By the source's number
    may_warn = not is_plan and total_bytes >= _WORTH_AN_EARLY_WARNING
    title = "Measuring" if is_plan else "Tokenizing"
    with runtime.observer.stage(title, total_bytes, "bytes") as advance:
        receipts = runtime.map(tasks, advance)
        if runtime.executor.parallel and total_bytes > _NEEDS_KERNELS:
            _load_packing_kernels(conversion.options.strategy)
        for task in tasks:
            try:
                receipt = next(receipts)
            except ChunkRecordError as error:
                raise error.located(task.parts, lines_read, sampled) from None
            _add_receipt(results, task, receipt, lines_read)
            if may_warn and task is not tasks[-1]:
                may_warn = not _warn_of_coming_stop(runtime.observer, results[0])
    return results


def can_count_copies(chunks: Chunks, sampled: bool) -> bool:
    """Whether a plan of these chunks sees the tokens of every document."""
    formats = {part.span.format for parts in chunks for part in parts}
    return not sampled and LENGTHS_FORMAT not in formats


def _working_columns(conversion: Conversion, options: Options) -> list[Column]:
    """Returns all the columns that documents may have under these options."""
    if options.share_prefixes:
        return conversion.columns
    return [column for column in conversion.columns if column.feature != SHARED_PREFIXES]


def _without_stops(options: Options, kinds: set[str]) -> Options:
    """Returns the options for the tasks, which only count what the driver may stop at.

    Two builds that differ only in what they stop at thus have the same tasks. A build that has
    stopped can be run again with a flag that allows the cause, and need not encode again.
    """
    overflow = options.overflow
    if overflow == "error" or (overflow is None and not kinds & {"text", "mixed"}):
        overflow = "drop"
    return replace(options, strict=options.skips_losses, overflow=overflow)


def _needs_outlines(conversion: Conversion, kinds: set[str]) -> bool:
    """Whether the build may stop at long records, and the next could use its batches."""
    options = conversion.options
    has_limit = bool(options.max_doc_len) or not options.automatic_seq_len
    may_stop = has_limit and "error" in map(options.overflow_for, kinds)
    # The examples of --fim depend on the length, and a long record's images are not copied.
    return may_stop and not (options.fim or conversion.processor)


def _reuse_finished_tasks(runtime: Runtime, tasks: list["EncodeChunk"]) -> list["EncodeChunk"]:
    """Lets a build use the chunks of one that was interrupted, or that stopped to ask for flags."""
    finished = defaultdict(list)  # By the tasks' `tokens_key`
    for name in sorted(names_in(runtime.work / ENCODE)):
        if (runtime.work / ENCODE / name / RECEIPT).is_file():
            finished[name.partition("-")[0]].append(f"{ENCODE}/{name}")
    if not finished:
        return tasks
    reusing = [_reusing_task(task, finished, runtime.work) for task in tasks]
    done = sum(task is not None for task in reusing)
    if done:
        runtime.observer.note(f"Resuming: {done:,} of {len(tasks):,} chunks are already encoded.")
    return [new or old for new, old in zip(reusing, tasks, strict=True)]


def _reusing_task(
    task: "EncodeChunk", finished: dict[str, list[str]], work: Location
) -> "EncodeChunk | None":
    """Returns a task that gives the same result without tokenizing, if there is one.

    The earlier task may have had another --overflow, shorter rows, or no --on-bad-record skip. Any
    other difference, such as a byte of the file or of the template, gives another `tokens_key`.
    """
    if task.name in finished[task.tokens_key]:
        return task
    options = task.conversion.options
    stopping = replace(options, on_bad_record="error", strict=False)
    without_skipping = replace(task, conversion=replace(task.conversion, options=stopping))
    for earlier in (task, without_skipping):
        for folder in finished[earlier.tokens_key]:
            receipt = read_receipt(task, work, folder)
            # The earlier task kept the records that would lose content, which this one might drop.
            if earlier is not task and options.skips_losses and receipt.written[0].ledger.problems:
                break
            if earlier.name in finished[earlier.tokens_key]:
                return earlier
            if receipt.can_be_refitted(options):
                return replace(task, outlined=False, refitted_folder=folder)
    return None


def _load_packing_kernels(strategy: str) -> None:
    """Loads or compiles the pack stage's kernels while the workers are busy."""
    from packprep.binpack.pack import pack

    # This uses another thread, because Numba's callbacks from C would swallow a Ctrl-C in this one.
    thread = ThreadPoolExecutor(1)
    try:
        thread.submit(pack, [1] * (FEW_ITEMS + 1), 2, strategy).result()
    finally:
        thread.shutdown(wait=False)


def _add_receipt(
    results: list[EncodedInput],
    task: "EncodeChunk",
    receipt: "EncodeReceipt",
    lines_read: Counter[int],
) -> None:
    """Adds one chunk to each result, and its parts' lines to `lines_read`."""
    origins = []
    for part, lines in zip(task.parts, receipt.part_lines, strict=True):
        source = part.source
        origins.append(
            PartOrigin(
                source=source.number,
                path=source.path,
                input_name=source.given,
                lines_before=lines_read[source.number],
            )
        )
        lines_read[source.number] += lines
    for encoded, written in zip(results, receipt.written, strict=True):
        chunk = replace(written.chunk, folder=task.name)
        encoded.add_chunk(chunk, origins, receipt.part_records, written.ledger)
        for name, dtype in written.dtypes.items():
            encoded.dtypes[name] = wider_dtype(dtype, encoded.dtypes.get(name))
        encoded.max_token_id = max(encoded.max_token_id, written.max_token_id)


def _warn_of_coming_stop(observer: Observer, encoded: EncodedInput) -> bool:
    """Warns if the chunks so far already make the build stop, and returns whether it has warned."""
    findings = encoded.ledger.forbidden_findings(encoded.options)
    if not findings or encoded.options.skips_losses:
        return False
    observer.warn(
        f"The build will stop once all input is counted: {'; '.join(findings[:3])}. "
        "`packprep plan --sample 100` shows the choices sooner."
    )
    return True


class ChunkRecordError(PackprepError):
    """A record that stops the build at once. The arguments are its part, its line and the cause.

    A task counts lines from the start of the part. Only the driver knows how many came before.
    """

    def located(
        self, parts: Sequence[Part], lines_read: Counter[int], sampled: bool
    ) -> PackprepError:
        """Returns the error for the user, which names the file and the line in it."""
        part, line, cause = self.args
        source = parts[part].source
        if sampled:  # The lines before a sampled record were not counted.
            return PackprepError(f"{source.path}, a sampled record: {cause}")
        line += lines_read[source.number]
        return PackprepError(f"{source.path}, {READERS[source.format].unit} {line}: {cause}")


@dataclass(frozen=True, kw_only=True)
class EncodeReceipt:
    """What one chunk held."""

    # The lines and the records of each of its parts
    part_lines: list[int]
    part_records: list[int]
    # A build has one of these, and a plan has one for each variant.
    written: list[WrittenChunk]
    # If it has outlines, the `row_capacity` and the `segment_limit` that it was fitted to
    outlined_limits: tuple[int, int] | None = None

    def can_be_refitted(self, options: Options) -> bool:
        """Under lower limits more documents would be cut than the outlines provide for."""
        if self.outlined_limits is None:
            return False
        row_capacity, segment_limit = self.outlined_limits
        return options.row_capacity >= row_capacity and options.segment_limit >= segment_limit


@dataclass(frozen=True)
class EncodeChunk(Task[EncodeReceipt]):
    """Reads and tokenizes one chunk, and fits its documents to rows."""

    stage = ENCODE
    receipt = EncodeReceipt

    parts: tuple[Part, ...]
    conversion: Conversion
    variants: tuple[Options, ...]
    # Whether to list the documents by the hashes of their content, so that copies can be found
    hash_contents: bool
    is_first: bool
    # Whether to save the batches' outlines, and the folder of a task that has: see refit.py.
    # Neither changes what later stages read, so they are no part of the task's name.
    outlined: bool = False
    refitted_folder: str = ""

    @cached_property
    def tokens_key(self) -> str:
        """This is the same for tasks that differ only in how they fit their documents to rows."""
        options = vars(self.conversion.options) | dict.fromkeys(_FITTING_OPTIONS)
        conversion = vars(self.conversion) | {"options": options}
        return fingerprint(
            [self.parts, conversion, self.variants, self.hash_contents, self.is_first]
        )

    @cached_property
    def name(self) -> str:
        fitting = [getattr(self.conversion.options, name) for name in _FITTING_OPTIONS]
        return f"{ENCODE}/{self.tokens_key}-{fingerprint(fitting)}"

    @property
    def weight(self) -> int:
        return sum(part.span.bytes for part in self.parts)

    @property
    def _all_options(self) -> Sequence[Options]:
        return self.variants or [self.conversion.options]

    def run(self, work: Location, out: Path, advance: Advance) -> EncodeReceipt:
        if self.refitted_folder:
            return self._refit(work, out)
        encoder = None
        if any(part.source.needs_tokenizer for part in self.parts):
            tokenizer_file = work / SHARED / self.conversion.tokenizer_file
            encoder = _cached_encoder(self.conversion, tokenizer_file.read_bytes)
            encoder.extra_check = _FIRST_CHECK_CHARACTERS if self.is_first else 0

        part_lines = [0] * len(self.parts)
        part_records = [0] * len(self.parts)
        with ExitStack() as stack:
            writers = [
                ChunkWriter(options, self._stored_columns(options), out, number, stack)
                for number, options in enumerate(self._all_options)
            ]
            outlines = stack.enter_context((out / OUTLINES).open("wb")) if self.outlined else None
            for batch in read_batches(self.parts, part_lines, part_records):
                if batch.values:
                    encoded = self._encode_batch(batch, encoder)
                    for writer, options in zip(writers, self._all_options, strict=True):
                        fitted = writer.write(self._with_infilling(encoded, encoder, options))
                    if outlines:
                        save_outline(outlines, encoded, fitted.overlong, self.conversion.columns)
                    del encoded  # Or it would stay in memory while the next batch is encoded.
                advance(batch.bytes)
        options = self.conversion.options
        return EncodeReceipt(
            part_lines=part_lines,
            part_records=part_records,
            written=[writer.finish() for writer in writers],
            outlined_limits=(options.row_capacity, options.segment_limit) if outlines else None,
        )

    def _refit(self, work: Location, out: Path) -> EncodeReceipt:
        """Fits the batches that an earlier task has encoded to this one's rows."""
        earlier = read_receipt(self, work, self.refitted_folder)
        chunk = replace(earlier.written[0].chunk, folder=self.refitted_folder)
        options = self.conversion.options
        with ExitStack() as stack:
            writer = ChunkWriter(options, self._stored_columns(options), out, 0, stack)
            for batch in restore_batches(work, chunk, self.conversion):
                writer.write(batch)
        return replace(earlier, written=[writer.finish()], outlined_limits=None)

    def _stored_columns(self, options: Options) -> list[Column]:
        columns = _working_columns(self.conversion, options)
        if self.variants:
            return [column for column in columns if column.per == "segment"]
        # Ids that arrive as numbers may be of any size, but the tokenizer's are bounded.
        tokenizer = self.conversion.tokenizer
        all_from_tokenizer = all(part.source.needs_tokenizer for part in self.parts)
        if all_from_tokenizer and tokenizer and tokenizer.vocab_size <= 1 << 16:
            narrow_ids = replace(INPUT_IDS, dtype="uint16")
            return [narrow_ids if column == INPUT_IDS else column for column in columns]
        return columns

    def _encode_batch(self, batch: InputBatch, encoder: Encoder | None) -> EncodedBatch:
        conversion = self.conversion
        parts, lines = batch.parts(), batch.lines()
        try:
            documents = make_documents(batch.values, batch.source, encoder, conversion)
            _stop_at_bad_text(documents, conversion.options)
        except FatalRecord as error:
            index, cause = error.args
            raise ChunkRecordError(int(parts[index]), int(lines[index]), cause) from None

        # A document is known by its whole content, even if a run has seen a part of it.
        whole = documents
        if documents.notes[PARTLY_SEEN]:
            whole = make_documents(with_seen_pieces(batch.values), batch.source, None, conversion)
        prompts = None
        if conversion.options.validation:
            prompts = prompt_hashes(whole, conversion.prompts_by_mask)
        return EncodedBatch(
            documents=documents,
            parts=parts,
            lines=lines,
            ids=batch.ids(),
            content_hashes=self._content_hashes(whole),
            prompt_hashes=prompts,
            sharing=find_prefixes(documents, conversion, self._all_options),
        )

    def _with_infilling(
        self, batch: EncodedBatch, encoder: Encoder | None, options: Options
    ) -> EncodedBatch:
        """Applies --fim, whose examples depend on the length of a row."""
        if not (encoder and batch.documents.texts):
            return batch
        documents = Infiller(batch.documents, encoder, self.conversion, options).transform()
        # A repacking must find the same contents, and it has only the tokens that were stored. The
        # prompts' hashes stay, so that --fim moves no document into or out of the validation set.
        return replace(batch, documents=documents, content_hashes=self._content_hashes(documents))

    def _content_hashes(self, documents: Documents) -> np.ndarray | None:
        return content_hashes(documents, self.conversion.columns) if self.hash_contents else None


def _stop_at_bad_text(documents: Documents, options: Options) -> None:
    """Text may take hours to encode, so a bad record stops it at once if nothing else is wrong."""
    is_only_fault = documents.unusable and not documents.problems
    if is_only_fault and documents.kind == "text" and options.on_bad_record == "error":
        first = min(documents.unusable)
        raise FatalRecord(first, f"{as_sentence(documents.unusable[first])} {SKIP_HINT}")


def as_sentence(text: str) -> str:
    """Returns the text with a full stop, unless it already ends as a sentence does."""
    return text if text.endswith((".", "?")) else text + "."


def preload_encoder(conversion: Conversion, tokenizer_json: bytes, kind: str) -> None:
    """Loads the encoder and warms it up, which the first task would otherwise have to do."""
    parses_controls = kind != "text" or conversion.options.special_tokens == "parse"
    _cached_encoder(conversion, lambda: tokenizer_json).warm_up(parses_controls)


def _cached_encoder(conversion: Conversion, read_json: Callable[[], bytes]) -> Encoder:
    info, family = conversion.tokenizer, conversion.family
    assert info is not None
    sentinels, parsed = conversion.sentinels, conversion.options.parsed_tokens

    def load() -> Encoder:
        return Encoder(mark_control_tokens(read_json(), sentinels, parsed), info, family)

    return thread_cached("encoder", (info, family, sentinels, parsed), load)
