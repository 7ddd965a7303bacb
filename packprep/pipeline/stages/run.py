"""One run of the stages. A build and a forecast both start one; a forecast stops before writing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from packprep.jit import before_compiling
from packprep.pipeline.inputs.chunks import Chunks, gather, make_chunks
from packprep.pipeline.inputs.examine import add_checksums, dataset_kind, inspect_inputs
from packprep.pipeline.inputs.images import with_image_checksums, with_image_folders
from packprep.pipeline.inputs.kept import choose_kept
from packprep.pipeline.inputs.sampling import Sample
from packprep.pipeline.inputs.source import Found, Source
from packprep.pipeline.kinds.recipe import Recipe
from packprep.pipeline.options import Options, Settings
from packprep.pipeline.progress.observer import Observer
from packprep.pipeline.runtime.cluster import Cluster
from packprep.pipeline.runtime.pool import Pool, default_workers
from packprep.pipeline.runtime.sizes import Sizes
from packprep.pipeline.runtime.tasks import Runtime
from packprep.pipeline.runtime.work import SHARED, make_folder
from packprep.pipeline.stages.cautions import cautions, doubts
from packprep.pipeline.stages.encode import Encoded, encode_all
from packprep.pipeline.stages.encode.task import Encode, load_encoder
from packprep.pipeline.stages.preparation import Prepared, prepare
from packprep.pipeline.stages.regroup import regroup
from packprep.storage.paths import Location, write_whole

# About 2,000 images. Fewer take less time than a worker needs to load transformers.
_WORTH_WORKERS = 64 << 20
_COMPILING = "Compiling kernels with Numba. That takes some seconds, once for each installation."


@dataclass(frozen=True)
class Request:
    inputs: Sequence[Any]
    options: Options
    settings: Settings
    sizes: Sizes = field(default_factory=Sizes)
    observer: Observer = field(default_factory=Observer)


@dataclass(frozen=True)
class Run:
    runtime: Runtime
    sources: list[Source]
    kind: str
    prepared: Prepared
    # Whether the inputs' checksums are wanted
    checksums: bool
    # What may be wrong with the inputs as a whole. A strict build stops at these.
    doubts: list[str]

    @property
    def may_hold_text(self) -> bool:
        """Whether some documents may be of the kind that is split."""
        shapes = filter(None, (source.shape for source in self.sources))
        return any(shape.stored_kind in ("text", "mixed") for shape in shapes)

    def chunks(self, sample: Sample | None = None) -> Chunks:
        """Of the sample, or else of all the input."""
        runtime, chunk_bytes = self.runtime, self.runtime.sizes.chunk_bytes
        if sample:
            work = sum(part.span.bytes * part.source.effort for part in sample.parts)
            return gather(sample.parts, chunk_bytes(work))
        size = chunk_bytes(_effort(self.sources))
        return make_chunks(self.sources, size, runtime.work, runtime.observer)

    def encode(self, chunks: Chunks, *variants: Options, sampled: bool = False) -> list[Encoded]:
        recipe, work = self.prepared.recipe, self.runtime.work
        if tokenizer := self.prepared.tokenizer_json:
            write_whole(make_folder(work / SHARED) / recipe.tokenizer_file, tokenizer)
        chunks = regroup(self.runtime, chunks, self.checksums)
        return encode_all(self.runtime, chunks, recipe, self.may_hold_text, variants, sampled)


@contextmanager
def start_run(
    request: Request, found: list[Found], work: Location, checksums: bool
) -> Iterator[Run]:
    """The workers start up while the inputs are inspected and the tokenizer is fetched."""
    options, observer = request.options, request.observer
    with (
        _executor(request, sum(item.bytes for item in found)) as executor,
        before_compiling(lambda: observer.note(_COMPILING)),
    ):
        sources = inspect_inputs(found, options, work, observer)
        kind = dataset_kind(sources)
        kept = choose_kept(sources, options.keep_columns)
        prepared = prepare(sources, Recipe(options=options, kept=kept), request.settings)
        if prepared.recipe.processor:
            sources = with_image_folders(sources, options)
        if not isinstance(executor, Cluster):
            # A small file may name many images.
            if prepared.recipe.processor and _effort(sources) > _WORTH_WORKERS:
                executor.grow(_workers(request, _effort(sources)))
            if prepared.tokenizer_json and any(source.needs_tokenizer for source in sources):
                executor.start(
                    partial(load_encoder, prepared.recipe, prepared.tokenizer_json, kind)
                )
        if checksums:
            sources = with_image_checksums(add_checksums(sources, observer), options, observer)
        doubtful = list(doubts(sources, prepared, request.settings))
        for caution in [] if options.strict else doubtful:
            observer.warn(caution)
        for caution in cautions(sources, prepared, request.settings):
            observer.warn(caution)
        runtime = Runtime(work, executor, request.sizes, observer)
        yield Run(runtime, sources, kind, prepared, checksums, doubtful)


def _executor(request: Request, input_bytes: int) -> Pool | Cluster:
    if request.settings.scheduler is not None:
        return Cluster(request.settings.scheduler, request.observer)
    return Pool(_workers(request, input_bytes), preload=[Encode.__module__])


def _effort(sources: list[Source]) -> int:
    """In bytes of text."""
    return sum(source.bytes * source.effort for source in sources)


def _workers(request: Request, input_bytes: int) -> int:
    chunks = -(-input_bytes // request.sizes.chunk_bytes(input_bytes))
    # One chunk is not worth a worker.
    return min(request.settings.workers or default_workers(), chunks) if chunks > 1 else 0
