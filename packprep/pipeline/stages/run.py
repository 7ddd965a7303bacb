"""One run of the stages. `build` and `plan` both start one, and `plan` stops before writing."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from packprep.errors import UsageError
from packprep.jit import before_compiling
from packprep.ordering.seen import SeenPart
from packprep.pipeline.documents.document import Conversion
from packprep.pipeline.inputs.chunks import Chunks, InputSample, gather_parts, make_chunks
from packprep.pipeline.inputs.examine import add_checksums, dataset_kind, examine_inputs
from packprep.pipeline.inputs.find import find_inputs, find_validation_sizes
from packprep.pipeline.inputs.images import with_image_checksums, with_image_folders
from packprep.pipeline.inputs.source import FoundInput, Source
from packprep.pipeline.options import Options, Settings
from packprep.pipeline.progress import Observer
from packprep.pipeline.runtime.executors import Cluster, Pool, default_workers
from packprep.pipeline.runtime.tasks import Runtime, Sizes, clear_thread_cache
from packprep.pipeline.runtime.work import SHARED, make_folder
from packprep.pipeline.runtime.workers import prepare_confined_calls
from packprep.pipeline.stages.encode import EncodeChunk, EncodedInput, encode_all, preload_encoder
from packprep.pipeline.stages.excluded import read_excluded_ids
from packprep.pipeline.stages.preflight import (
    Preflight,
    find_doubts,
    run_preflight,
    warn_of_slow_engine,
)
from packprep.pipeline.stages.regroup import regroup
from packprep.pipeline.stages.seen import find_seen_parts, ids_excluded_by_run
from packprep.pipeline.stages.select import Selection, select_documents
from packprep.storage.paths import Location, write_whole

# This is the effort of about 2,000 images. Fewer take less time than a worker needs to load
# transformers.
_IMAGES_WORTH_WORKERS = 64 << 20
_RENDERING_MODULE = "packprep.pipeline.chat.render"
_COMPILING = "Compiling kernels with Numba. That takes some seconds, once for each installation."


@dataclass(frozen=True)
class BuildRequest:
    """All that the caller of a build or a plan has asked for."""

    inputs: Sequence[Any]
    options: Options
    settings: Settings
    sizes: Sizes = field(default_factory=Sizes)
    observer: Observer = field(default_factory=Observer)
    # A recipe's source is replaced unasked if it has changed, and need have none of the ids that
    # are excluded. It runs on the executor that all the sources share.
    in_recipe: bool = False
    executor: Pool | Cluster | None = None


@dataclass(frozen=True, kw_only=True)
class PipelineRun:
    """A run whose inputs have been inspected, and whose workers are ready."""

    runtime: Runtime
    sources: list[Source]
    # The manifest's kind, such as "chat" or "mixed"
    kind: str
    preflight: Preflight
    excluded_ids: list[str]
    # What --skip-seen leaves out, by the source's number
    seen: dict[int, SeenPart]
    in_recipe: bool
    # Whether the inputs have checksums, against which the files of a built input are checked
    checksums: bool
    # What may be wrong with the inputs as a whole. A strict build stops at these.
    doubts: list[str]

    @property
    def conversion(self) -> Conversion:
        return self.preflight.conversion

    @property
    def options(self) -> Options:
        return self.conversion.options

    @property
    def observer(self) -> Observer:
        return self.runtime.observer

    @property
    def could_share_prefixes(self) -> bool:
        """Whether --share-prefixes was not given, but would be allowed."""
        return not (self.options.share_prefixes or self.conversion.processor)

    @property
    def seen_progress(self) -> tuple[str, ...]:
        """The manifest's entry of that name."""
        return tuple(mark for part in self.seen.values() for mark in part.marks)

    def chunks(self, sample: InputSample | None = None) -> Chunks:
        """Divides the sample, or else all of the input, into the chunks that tasks will read."""
        sizes = self.runtime.sizes
        if sample:
            effort = sum(part.span.bytes * part.source.effort for part in sample.parts)
            return gather_parts(sample.parts, sizes.chunk_bytes(effort))
        chunk_bytes = sizes.chunk_bytes(_total_effort(self.sources))
        return make_chunks(self.sources, chunk_bytes, self.runtime.work, self.observer)

    def encode(
        self, chunks: Chunks, variants: tuple[Options, ...] = (), sampled: bool = False
    ) -> list[EncodedInput]:
        """Runs the regroup and encode stages. See `encode_all` for the arguments."""
        if self.preflight.tokenizer_json:
            shared = make_folder(self.runtime.work / SHARED)
            write_whole(shared / self.conversion.tokenizer_file, self.preflight.tokenizer_json)
        chunks = regroup(self.runtime, chunks, self.checksums, self.seen)
        return encode_all(self.runtime, chunks, self.conversion, variants, sampled)

    def select(self, encoded: EncodedInput, scale: float = 1) -> Selection:
        """Runs the select stage. If this is a sample, the corpus is `scale` times as large."""
        return select_documents(
            self.runtime, encoded, self.sources, self.excluded_ids, scale, self.in_recipe
        )


def find_run_inputs(
    request: BuildRequest, output: Location
) -> tuple[BuildRequest, list[FoundInput]]:
    """Returns the inputs, and the request with any --validation that it inherits from them.

    A removal must reach the held-out documents too, so it repacks both sides as they are.
    """
    options, removes = request.options, request.settings.removes_records
    found = find_inputs(request.inputs, output, options, request.observer, with_validation=removes)
    sizes = find_validation_sizes(found) if removes and not options.validation else set()
    if len(sizes) > 1:
        raise UsageError(
            "These datasets have validation sets of different sizes, which are repacked with "
            "them. Give --validation, or repack each alone."
        )
    if sizes:
        request = replace(request, options=replace(options, validation=sizes.pop()))
    return request, found


@contextmanager
def start_run(
    request: BuildRequest, found: list[FoundInput], work: Location, checksums: bool
) -> Iterator[PipelineRun]:
    """Inspects the inputs and fetches the tokenizer, while the workers start up."""
    options, settings, observer = request.options, request.settings, request.observer
    excluded_ids = read_excluded_ids(settings.exclude)
    with (
        nullcontext(request.executor) if request.executor else make_executor(request) as executor,
        before_compiling(lambda: observer.note(_COMPILING)),
        ExitStack() as cleanup,
    ):
        cleanup.callback(clear_thread_cache)
        if not isinstance(executor, Cluster):
            executor.grow(_count_workers(request, sum(file.bytes for file in found)))
        sources = examine_inputs(found, options, work, observer)
        kind = dataset_kind(sources)
        if not executor.parallel and any(map(_needs_template, sources)):
            prepare_confined_calls(_RENDERING_MODULE)
        seen = {}
        if settings.skip_seen:
            seen = find_seen_parts(settings.skip_seen, sources, observer)
            excluded_ids = sorted({*excluded_ids, *ids_excluded_by_run(seen, sources)})
        preflight = run_preflight(sources, options, settings)
        if preflight.conversion.processor:
            sources = with_image_folders(sources, options)
        if not isinstance(executor, Cluster):
            _start_workers(executor, request, sources, preflight, kind)
        if checksums:
            sources = add_checksums(sources, observer)
            sources = with_image_checksums(sources, options, observer)

        doubts = list(find_doubts(sources, preflight, settings))
        if not options.strict:
            for doubt in doubts:
                observer.warn(doubt)
        warn_of_slow_engine(observer, sources, preflight, settings)
        yield PipelineRun(
            runtime=Runtime(work, executor, request.sizes, observer),
            sources=sources,
            kind=kind,
            preflight=preflight,
            excluded_ids=excluded_ids,
            seen=seen,
            in_recipe=request.in_recipe,
            checksums=checksums,
            doubts=doubts,
        )


def make_executor(request: BuildRequest) -> Pool | Cluster:
    """Returns the cluster, or a pool that has no workers until a run asks for some."""
    if request.settings.scheduler is not None:
        return Cluster(request.settings.scheduler, request.observer)
    return Pool(0, preload=[EncodeChunk.__module__])


def _start_workers(
    pool: Pool, request: BuildRequest, sources: list[Source], preflight: Preflight, kind: str
) -> None:
    """Loads the tokenizer before the workers are forked, so that they share its memory."""
    effort = _total_effort(sources)
    # The pool was sized by the input's bytes, but a small file may name many images.
    if preflight.conversion.processor and effort > _IMAGES_WORTH_WORKERS:
        pool.grow(_count_workers(request, effort))
    if preflight.tokenizer_json and any(source.needs_tokenizer for source in sources):
        pool.start(partial(preload_encoder, preflight.conversion, preflight.tokenizer_json, kind))


def _needs_template(source: Source) -> bool:
    return bool(source.needs_tokenizer and source.shape and source.shape.templated)


def _count_workers(request: BuildRequest, input_bytes: int) -> int:
    chunks = math.ceil(input_bytes / request.sizes.chunk_bytes(input_bytes))
    if chunks <= 1:
        return 0  # One chunk is encoded in this process sooner than a worker starts.
    return min(request.settings.workers or default_workers(), chunks)


def _total_effort(sources: list[Source]) -> int:
    """Returns the bytes of plain text that would take as long to encode as these sources."""
    return sum(source.bytes * source.effort for source in sources)
