"""One chunk of input to flat tokens, segments and a ledger."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from packprep.errors import FatalRecord
from packprep.formats.columns import INPUT_IDS, SHARED_PREFIXES, Column
from packprep.pipeline.documents.document import Documents
from packprep.pipeline.documents.identity import content_hashes, prompt_hashes
from packprep.pipeline.documents.sharing import Sharing
from packprep.pipeline.inputs.source import Part
from packprep.pipeline.kinds import make_documents
from packprep.pipeline.kinds.recipe import Recipe
from packprep.pipeline.options import Options
from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.runtime.tasks import Task, keep
from packprep.pipeline.runtime.work import ENCODE, SHARED
from packprep.pipeline.stages.encode.batches import PartCounts, read_batches
from packprep.pipeline.stages.encode.recorder import Hashes, Recorded, Recorder, RecordFault
from packprep.pipeline.tokenizing.encoder import Encoder
from packprep.storage.paths import Location

# Characters at the start of the input on which the engines must agree.
_FIRST_CHECK = 1 << 15


def working_columns(recipe: Recipe, options: Options) -> list[Column]:
    """All that documents may have under these options."""
    return [c for c in recipe.columns if c.feature != SHARED_PREFIXES or options.share_prefixes]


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
    # Whether to list the documents by their content
    find_copies: bool = False

    @property
    def weight(self) -> int:
        return sum(part.span.bytes for part in self.parts)

    def run(self, work: Location, out: Path, advance: Advance) -> EncodeReceipt:
        raw = any(part.source.needs_tokenizer for part in self.parts)
        encoder = self._encoder(work) if raw else None
        counts = [PartCounts() for _ in self.parts]
        with ExitStack() as stack:
            recorders = [
                stack.enter_context(Recorder(options, self._columns(options), out, number))
                for number, options in enumerate(self.variants or [self.recipe.options])
            ]
            for batch in read_batches(self.parts, counts):
                if batch.values:
                    try:
                        documents = make_documents(batch.values, batch.source, encoder, self.recipe)
                    except FatalRecord as error:
                        at, cause = error.args
                        raise RecordFault(batch.parts[at], batch.lines[at], cause) from None
                    hashes, sharing = self._hashes(documents), self._sharing(documents)
                    for recorder in recorders:
                        recorder.record(batch, documents, hashes, sharing)
                advance(batch.bytes)
        return EncodeReceipt(counts, [recorder.finish() for recorder in recorders])

    def _hashes(self, documents: Documents) -> Hashes:
        options, by_mask = self.recipe.options, self.recipe.prompts_by_mask
        return Hashes(
            content_hashes(documents, self.recipe.columns) if self.find_copies else None,
            prompt_hashes(documents, by_mask) if options.validation else None,
        )

    def _sharing(self, documents: Documents) -> Sharing | None:
        """Where every token is a target, none can be shared."""
        wanted = any(options.share_prefixes for options in self.variants or [self.recipe.options])
        kept = [column.name for column in self.recipe.kept if column.per == "token"]
        return Sharing(documents, kept) if wanted and documents.mask is not None else None

    def _columns(self, options: Options) -> list[Column]:
        columns = working_columns(self.recipe, options)
        columns = [column for column in columns if column.per == "segment" or not self.variants]
        # Ids that arrive as numbers may be of any size.
        small = self.recipe.tokenizer and self.recipe.tokenizer.vocab_size <= 1 << 16
        if small and all(part.source.needs_tokenizer for part in self.parts):
            return [replace(c, dtype="uint16") if c == INPUT_IDS else c for c in columns]
        return columns

    def _encoder(self, work: Location) -> Encoder:
        encoder = _kept_encoder(
            self.recipe, (work / SHARED / self.recipe.tokenizer_file).read_bytes
        )
        encoder.checker.extra = _FIRST_CHECK if self.first else 0
        return encoder


def load_encoder(recipe: Recipe, json: bytes, kind: str) -> None:
    """Does ahead of the tasks what the first of them would."""
    parse = kind != "text" or recipe.options.special_tokens == "parse"
    _kept_encoder(recipe, lambda: json).warm_up(parse)


def _kept_encoder(recipe: Recipe, read: Callable[[], bytes]) -> Encoder:
    info, family = recipe.tokenizer, recipe.family
    assert info is not None
    return keep("encoder", (info, family), lambda: Encoder(read(), info, family))
