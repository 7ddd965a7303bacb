"""Encode: read and tokenize each chunk of input. The driver sees receipts, and never tokens."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from packprep.errors import PackprepError
from packprep.formats.columns import Column, wider
from packprep.jit import FEW_ITEMS
from packprep.pipeline.accounting.ledger import Ledger
from packprep.pipeline.inputs.chunks import Chunks
from packprep.pipeline.kinds.recipe import Recipe
from packprep.pipeline.options import Options
from packprep.pipeline.readers import READERS
from packprep.pipeline.readers.dataset import LENGTHS_FORMAT
from packprep.pipeline.runtime.tasks import Runtime, forget_kept, is_done
from packprep.pipeline.runtime.work import ENCODE, names_in
from packprep.pipeline.stages.encode.files import Chunk, Origin, PartOrigin
from packprep.pipeline.stages.encode.recorder import RecordFault
from packprep.pipeline.stages.encode.task import Encode, EncodeReceipt, working_columns
from packprep.pipeline.tokenizing.engine import EngineMismatch

# Less input may well be so few documents that they are packed without Numba.
_NEEDS_KERNELS = 16 << 20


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
    runtime: Runtime, chunks: Chunks, recipe: Recipe, variants: tuple[Options, ...], sampled: bool
) -> list[Encoded]:
    """One result for a build, or one for each of a forecast's variants."""
    observer, title = runtime.observer, "Measuring" if variants else "Tokenizing"
    find_copies = recipe.drops_copies or bool(variants and can_count_copies(chunks, sampled))
    tasks = [Encode(own, recipe, n == 0, variants, find_copies) for n, own in enumerate(chunks)]
    _reuse_finished(runtime, tasks)
    results = [
        Encoded(options=options, columns=working_columns(recipe, options))
        for options in variants or [recipe.options]
    ]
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
    except EngineMismatch as error:
        observer.warn(
            f"The fast engine cannot be used: {error}. All of the input is being encoded "
            "again by tokenizers, which is slower. --engine hf goes straight there."
        )
        return encode_all(runtime, chunks, replace(recipe, family=None), variants, sampled)
    finally:
        forget_kept()
    return results


def can_count_copies(chunks: Chunks, sampled: bool) -> bool:
    """Whether a forecast sees every document's tokens."""
    return not sampled and all(p.span.format != LENGTHS_FORMAT for own in chunks for p in own)


def _reuse_finished(runtime: Runtime, tasks: list[Encode]) -> None:
    present = {f"{ENCODE}/{name}" for name in names_in(runtime.work / ENCODE)}
    for index, task in enumerate(tasks if present else ()):
        # A run that stopped at a bad record has left chunks that had none, which skipping can use.
        strict = replace(task.recipe.options, on_bad_record="error")
        earlier = replace(task, recipe=replace(task.recipe, options=strict))
        if earlier != task and earlier.name in present and is_done(earlier, runtime.work):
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
