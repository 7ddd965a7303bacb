"""Encode: read and tokenize each chunk of input. The driver sees receipts, and never tokens."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from packprep.errors import PackprepError
from packprep.formats.columns import wider
from packprep.pipeline.accounting.ledger import Ledger
from packprep.pipeline.inputs.chunks import Chunks
from packprep.pipeline.kinds.recipe import Recipe
from packprep.pipeline.options import Options
from packprep.pipeline.readers import READERS
from packprep.pipeline.runtime.tasks import Runtime, forget_kept, is_done
from packprep.pipeline.runtime.work import ENCODE, names_in
from packprep.pipeline.stages.encode.files import Chunk, Origin
from packprep.pipeline.stages.encode.recorder import RecordFault
from packprep.pipeline.stages.encode.task import Encode, EncodeReceipt
from packprep.pipeline.tokenizing.engine import EngineMismatch


@dataclass(kw_only=True)
class Encoded:
    """The whole input, as one variant of the options fits it to rows."""

    chunks: list[Chunk] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)
    dtypes: dict[str, str] = field(default_factory=dict)
    top_id: int = 0
    docs: int = 0
    # Read so far, by the source's number
    records: Counter[int] = field(default_factory=Counter)
    lines: Counter[int] = field(default_factory=Counter)

    def add(self, task: Encode, receipt: EncodeReceipt, variant: int) -> None:
        own = receipt.recorded[variant]
        self.chunks.append(replace(own.chunk, folder=task.name, first_doc=self.docs))
        self.origins.append(origin := Origin(self.chunks[-1], paths=[], lines_before=[]))
        for part, read in zip(task.parts, receipt.parts, strict=True):
            origin.paths.append(part.source.path)
            origin.lines_before.append(self.lines[part.source.number])
            self.lines[part.source.number] += read.lines
            self.records[part.source.number] += read.records
            self.docs += read.records
        self.dtypes |= {name: wider(t, self.dtypes.get(name)) for name, t in own.dtypes.items()}
        self.top_id = max(self.top_id, own.top_id)
        self.ledger.update(own.ledger)


def encode_all(
    runtime: Runtime, chunks: Chunks, recipe: Recipe, variants: tuple[Options, ...], sampled: bool
) -> list[Encoded]:
    """One result for a build, or one for each of a forecast's variants."""
    observer, title = runtime.observer, "Measuring" if variants else "Tokenizing"
    tasks = [Encode(parts, recipe, index == 0, variants) for index, parts in enumerate(chunks)]
    _reuse_finished(runtime, tasks)
    results = [Encoded() for _ in variants or [recipe.options]]
    try:
        with observer.stage(title, sum(task.weight for task in tasks), "bytes") as advance:
            receipts = runtime.map(tasks, advance)
            if runtime.executor.parallel:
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

        pack([2, 1, 1], 2, strategy)

    # Ctrl-C is raised in the main thread, where Numba's callbacks from C would swallow it.
    thread = ThreadPoolExecutor(1)
    try:
        thread.submit(load).result()
    finally:
        thread.shutdown(wait=False)
