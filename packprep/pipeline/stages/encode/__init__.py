"""Encode: read and tokenize each chunk of input. The driver sees receipts, and never tokens."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from packprep.errors import PackprepError
from packprep.formats.columns import Column, wider
from packprep.jit import FEW_ITEMS
from packprep.pipeline.accounting.ledger import Ledger
from packprep.pipeline.accounting.notices import BAD_RECORD, TOO_LONG
from packprep.pipeline.accounting.problems import may_stop
from packprep.pipeline.inputs.chunks import Chunks
from packprep.pipeline.kinds.recipe import Recipe
from packprep.pipeline.options import Options
from packprep.pipeline.progress.observer import Observer
from packprep.pipeline.readers import READERS
from packprep.pipeline.readers.dataset import LENGTHS_FORMAT
from packprep.pipeline.runtime.tasks import Runtime, forget_kept, is_done, read_receipt
from packprep.pipeline.runtime.work import ENCODE, names_in
from packprep.pipeline.stages.encode.files import Chunk, Origin, PartOrigin
from packprep.pipeline.stages.encode.recorder import RecordFault
from packprep.pipeline.stages.encode.task import Encode, EncodeReceipt, working_columns
from packprep.pipeline.tokenizing.engine import EngineMismatch

# Less input may well be so few documents that they are packed without Numba.
_NEEDS_KERNELS = 16 << 20
# With more input, it is a long wait to hear that the build will stop.
_WORTH_A_WARNING = 1 << 30


@dataclass(kw_only=True)
class Encoded:
    """The whole input, as one variant of the options fits it to rows."""

    options: Options
    columns: list[Column]
    origins: list[Origin] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)
    dtypes: dict[str, str] = field(default_factory=dict)
    top_id: int = 0
    docs: int = 0
    # Read so far, by the source's number
    records: Counter[int] = field(default_factory=Counter)
    lines: Counter[int] = field(default_factory=Counter)

    @property
    def chunks(self) -> list[Chunk]:
        return [origin.chunk for origin in self.origins]

    def add_chunk(self, origin: Origin, records: list[int], ledger: Ledger) -> None:
        """`records` are those of each of its parts."""
        self.origins.append(replace(origin, chunk=replace(origin.chunk, first_doc=self.docs)))
        self.docs += sum(records)
        for part, count in zip(origin.parts, records, strict=True):
            self.records[part.source] += count
        self.ledger.update(ledger)

    def add(self, task: Encode, receipt: EncodeReceipt, variant: int) -> None:
        own, parts = receipt.recorded[variant], []
        for source, read in zip((part.source for part in task.parts), receipt.parts, strict=True):
            number, given = source.number, source.given
            before = self.lines[number]
            parts.append(
                PartOrigin(source=number, path=source.path, given=given, lines_before=before)
            )
            self.lines[number] += read.lines
        origin = Origin(replace(own.chunk, folder=task.name), parts)
        self.add_chunk(origin, [read.records for read in receipt.parts], own.ledger)
        self.dtypes |= {name: wider(t, self.dtypes.get(name)) for name, t in own.dtypes.items()}
        self.top_id = max(self.top_id, own.top_id)


def encode_all(
    runtime: Runtime,
    chunks: Chunks,
    recipe: Recipe,
    may_hold_text: bool,
    variants: tuple[Options, ...],
    sampled: bool,
) -> list[Encoded]:
    """One result for a build, or one for each of a forecast's variants."""
    observer, title = runtime.observer, "Measuring" if variants else "Tokenizing"
    find_copies = recipe.drops_copies or bool(variants and can_count_copies(chunks, sampled))
    plain = replace(recipe, options=_without_stops(recipe.options, may_hold_text))
    tasks = [Encode(own, plain, n == 0, variants, find_copies) for n, own in enumerate(chunks)]
    _reuse_finished(runtime, tasks)
    results = [
        Encoded(options=options, columns=working_columns(recipe, options))
        for options in variants or [recipe.options]
    ]
    told = sum(task.weight for task in tasks) < _WORTH_A_WARNING
    try:
        with observer.stage(title, sum(task.weight for task in tasks), "bytes") as advance:
            receipts = runtime.map(tasks, advance)
            if runtime.executor.parallel and sum(task.weight for task in tasks) > _NEEDS_KERNELS:
                _load_packer(recipe.options.strategy)
            for task in tasks:
                try:
                    receipt = next(receipts)
                except RecordFault as fault:
                    index, line, cause = fault.args
                    source = task.parts[index].source
                    line += results[0].lines[source.number]
                    # The lines before a sampled record were not counted.
                    place = (
                        "a sampled record" if sampled else f"{READERS[source.format].unit} {line}"
                    )
                    raise PackprepError(f"{source.path}, {place}: {cause}") from None
                for variant, encoded in enumerate(results):
                    encoded.add(task, receipt, variant)
                if not (variants or told or task is tasks[-1]):
                    told = _tell_of_stop(observer, results[0])
    except EngineMismatch as error:
        observer.warn(
            f"The fast engine cannot be used: {error}. All of the input is being encoded "
            "again by tokenizers, which is slower. --engine hf goes straight there."
        )
        return encode_all(
            runtime, chunks, replace(recipe, family=None), may_hold_text, variants, sampled
        )
    finally:
        forget_kept()
    return results


def _without_stops(options: Options, may_hold_text: bool) -> Options:
    """The same for two builds that differ only in what they stop at, so that they share chunks."""
    drops = options.overflow == "error" or not (options.overflow or may_hold_text)
    return replace(
        options, strict=options.skips_losses, overflow="drop" if drops else options.overflow
    )


def _tell_of_stop(observer: Observer, encoded: Encoded) -> bool:
    found = may_stop(encoded.ledger.problems, encoded.options)
    if found and not encoded.options.skips_losses:
        observer.warn(
            f"The build will stop once all input is counted: {'; '.join(found[:3])}. "
            "`packprep plan --sample 100` shows the choices sooner."
        )
        return True
    return False


def can_count_copies(chunks: Chunks, sampled: bool) -> bool:
    """Whether a forecast sees every document's tokens."""
    return not sampled and all(p.span.format != LENGTHS_FORMAT for own in chunks for p in own)


def _reuse_finished(runtime: Runtime, tasks: list[Encode]) -> None:
    present = {f"{ENCODE}/{name}" for name in names_in(runtime.work / ENCODE)}
    for index, task in enumerate(tasks if present else ()):
        # A run that stopped has left chunks that skipping can use, if it drops no more of them.
        options = task.recipe.options
        stopping = replace(options, on_bad_record="error", strict=False)
        earlier = replace(task, recipe=replace(task.recipe, options=stopping))
        if earlier != task and earlier.name in present and is_done(earlier, runtime.work):
            problems = read_receipt(earlier, runtime.work).recorded[0].ledger.problems
            if not (options.skips_losses and problems.keys() - {BAD_RECORD, TOO_LONG}):
                tasks[index] = earlier
    if done := sum(task.name in present for task in tasks):
        runtime.observer.note(f"Resuming: {done:,} of {len(tasks):,} chunks are already encoded.")


def _load_packer(strategy: str) -> None:
    """Loads or compiles the kernels while the workers are busy."""

    def load() -> None:
        from packprep.binpack.pack import pack

        pack([1] * (FEW_ITEMS + 1), 2, strategy)

    # Ctrl-C is raised in the main thread, where Numba's callbacks from C would swallow it.
    thread = ThreadPoolExecutor(1)
    try:
        thread.submit(load).result()
    finally:
        thread.shutdown(wait=False)
