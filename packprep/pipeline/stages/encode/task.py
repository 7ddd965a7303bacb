"""One chunk of input to flat tokens, segments and a ledger."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from packprep.errors import FatalRecord
from packprep.formats.columns import INPUT_IDS, Column
from packprep.pipeline.inputs.source import Part
from packprep.pipeline.kinds import make_documents
from packprep.pipeline.kinds.recipe import Recipe
from packprep.pipeline.options import Options
from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.runtime.tasks import Task, keep
from packprep.pipeline.runtime.work import ENCODE, SHARED
from packprep.pipeline.stages.encode.batches import PartCounts, read_batches
from packprep.pipeline.stages.encode.recorder import Recorded, Recorder, RecordFault
from packprep.pipeline.tokenizing.encoder import Encoder
from packprep.storage.paths import Location

# Characters at the start of the input on which the engines must agree.
_FIRST_CHECK = 1 << 15


@dataclass(frozen=True)
class EncodeReceipt:
    parts: list[PartCounts]
    # One for a build, or one for each variant
    recorded: list[Recorded]


@dataclass(frozen=True)
class Encode(Task[EncodeReceipt]):
    stage, receipt = ENCODE, EncodeReceipt

    parts: tuple[Part, ...]
    recipe: Recipe
    # Whether this is the start of the input
    first: bool
    # A forecast fits the documents to each of these in turn, and keeps no tokens.
    variants: tuple[Options, ...] = ()

    @property
    def weight(self) -> int:
        return sum(part.span.bytes for part in self.parts)

    def run(self, work: Location, out: Path, advance: Advance) -> EncodeReceipt:
        raw = any(part.source.needs_tokenizer for part in self.parts)
        encoder = self._encoder(work) if raw else None
        counts = [PartCounts() for _ in self.parts]
        with ExitStack() as stack:
            recorders = [
                stack.enter_context(Recorder(options, self._columns(), out, number))
                for number, options in enumerate(self.variants or [self.recipe.options])
            ]
            for batch in read_batches(self.parts, counts):
                if batch.values:
                    try:
                        documents = make_documents(batch.values, batch.source, encoder, self.recipe)
                    except FatalRecord as error:
                        at, cause = error.args
                        raise RecordFault(batch.parts[at], batch.lines[at], cause) from None
                    for recorder in recorders:
                        recorder.record(batch, documents)
                advance(batch.bytes)
        return EncodeReceipt(counts, [recorder.recorded() for recorder in recorders])

    def _columns(self) -> list[Column]:
        columns = [c for c in self.recipe.columns if c.per == "segment" or not self.variants]
        # Ids that arrive as numbers may be of any size.
        small = self.recipe.tokenizer and self.recipe.tokenizer.vocab_size <= 1 << 16
        if small and all(part.source.needs_tokenizer for part in self.parts):
            return [replace(c, dtype="uint16") if c == INPUT_IDS else c for c in columns]
        return columns

    def _encoder(self, work: Location) -> Encoder:
        info, family = self.recipe.tokenizer, self.recipe.family
        assert info is not None
        file = work / SHARED / self.recipe.tokenizer_file
        encoder = keep(
            "encoder", (info, family), lambda: Encoder(file.read_bytes().decode(), info, family)
        )
        encoder.extra_checked = _FIRST_CHECK if self.first else 0
        return encoder
