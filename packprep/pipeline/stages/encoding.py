"""Runs the encode stage. The driver sees receipts and never tokens."""

from collections import Counter
from dataclasses import dataclass, field, replace

from packprep.errors import PackprepError
from packprep.pipeline.accounting.ledger import Ledger
from packprep.pipeline.inputs import Part
from packprep.pipeline.kinds.recipe import Recipe
from packprep.pipeline.progress.observer import Observer
from packprep.pipeline.readers import READERS
from packprep.pipeline.runtime.tasks import Executor, Receipt, forget_kept, is_done
from packprep.pipeline.stages.chunk import Chunk
from packprep.pipeline.stages.encode import Encode
from packprep.pipeline.stages.recording import RecordFault
from packprep.pipeline.stages.tabulate import Origin
from packprep.pipeline.tokenizing.engine import EngineMismatch
from packprep.storage.paths import Location


@dataclass(kw_only=True)
class Encoded:
    chunks: list[Chunk] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)
    top_id: int = 0
    docs: int = 0
    # Read so far, by the source's number
    records: Counter[int] = field(default_factory=Counter)
    lines: Counter[int] = field(default_factory=Counter)

    def add(self, task: Encode, receipt: Receipt) -> None:
        own = {name: receipt[name] for name in ("segments", "id_type", "masked")}
        self.chunks.append(Chunk(name=task.name, first_doc=self.docs, **own))
        origin = Origin(name=task.name, paths=[], lines_before=[])
        for part, read in zip(task.parts, receipt["parts"], strict=True):
            origin.paths.append(part.source.path)
            origin.lines_before.append(self.lines[part.source.number])
            self.lines[part.source.number] += read["lines"]
            self.records[part.source.number] += read["records"]
            self.docs += read["records"]
        self.origins.append(origin)
        self.top_id = max(self.top_id, receipt["top_id"])
        self.ledger.merge(receipt["ledger"])

    def error_at(self, task: Encode, fault: RecordFault) -> PackprepError:
        index, line, cause = fault.args
        source = task.parts[index].source
        line += self.lines[source.number]
        return PackprepError(f"{source.path}, {READERS[source.format].unit} {line}: {cause}")


def encode_all(
    chunks: list[tuple[Part, ...]],
    recipe: Recipe,
    work: Location,
    executor: Executor,
    observer: Observer,
) -> Encoded:
    tasks = [Encode(parts=parts, recipe=recipe, first=i == 0) for i, parts in enumerate(chunks)]
    present = {entry.name for entry in work.iterdir()}
    if recipe.options.on_bad_record == "skip":
        # A run that stopped at a bad record has left chunks that had none.
        strict = replace(recipe, options=replace(recipe.options, on_bad_record="error"))
        for index, earlier in enumerate(replace(task, recipe=strict) for task in tasks):
            if earlier.name in present and is_done(earlier, work):
                tasks[index] = earlier
    if done := sum(task.name in present for task in tasks):
        observer.note(f"Resuming: {done:,} of {len(tasks):,} chunks are already encoded.")
    encoded = Encoded()
    try:
        with observer.stage("Tokenizing", sum(task.weight for task in tasks), "bytes") as advance:
            receipts = executor.map(tasks, work, advance)
            if executor.parallel:
                _load_packer(recipe.options.strategy)
            for task in tasks:
                try:
                    encoded.add(task, next(receipts))
                except RecordFault as fault:
                    raise encoded.error_at(task, fault) from None
    except EngineMismatch as error:
        observer.warn(
            f"The fast engine cannot be used: {error}. All of the input is being encoded "
            "again by tokenizers, which is slower. --engine hf goes straight there."
        )
        return encode_all(chunks, replace(recipe, family=None), work, executor, observer)
    finally:
        forget_kept()
    return encoded


def _load_packer(strategy: str) -> None:
    """Loads or compiles the kernels while the workers are busy."""
    from packprep.binpack.pack import pack

    pack([2, 1, 1], 2, strategy)
