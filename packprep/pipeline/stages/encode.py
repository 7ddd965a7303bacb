"""Encode: one chunk of input to flat tokens, segments and a ledger."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from packprep.pipeline.documents.document import Documents
from packprep.pipeline.inputs import Part, Source
from packprep.pipeline.kinds import KINDS
from packprep.pipeline.kinds.recipe import Recipe
from packprep.pipeline.kinds.stored import restore
from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.readers import READERS, dataset
from packprep.pipeline.readers.base import BATCH_BYTES
from packprep.pipeline.runtime.tasks import Receipt, Task, keep
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.stages import chunk
from packprep.pipeline.stages.recording import Batch, Recorder
from packprep.pipeline.tokenizing.encoder import Encoder
from packprep.pipeline.tokenizing.tokens import Tokens
from packprep.storage.paths import Location

# Characters at the start of the input on which the engines must agree.
_FIRST_CHECK = 1 << 15


def needs_tokenizer(source: Source) -> bool:
    return bool(source.shape and source.shape.kind != "tokens" and source.format != dataset.FORMAT)


def kind_of(shape: Shape | None) -> str:
    """Tokenized records are treated as text if all of their tokens are trained."""
    if shape and shape.kind == "tokens":
        return "completion" if {"mask", "labels"} & shape.columns.keys() else "text"
    return shape.kind if shape else "text"


def may_be_masked(source: Source) -> bool:
    if source.format == dataset.FORMAT and source.shape:
        return source.shape.kind != "text"
    return kind_of(source.shape) != "text"


@dataclass(frozen=True, kw_only=True)
class Encode(Task):
    stage = "encode"

    parts: tuple[Part, ...]
    recipe: Recipe
    first: bool

    @property
    def weight(self) -> int:
        return sum(part.span.bytes for part in self.parts)

    def run(self, work: Location, out: Path, advance: Advance) -> Receipt:
        sources = [part.source for part in self.parts]
        masked = any(map(may_be_masked, sources))
        # Ids that arrive as numbers may be of any size.
        narrow = self.recipe.tokenizer and self.recipe.tokenizer.vocab_size <= 1 << 16
        id_type = "<u2" if narrow and all(map(needs_tokenizer, sources)) else "<u4"
        encoder = self.encoder(work) if any(map(needs_tokenizer, sources)) else None
        parts = [{"lines": 0, "records": 0} for _ in self.parts]
        with chunk.ChunkWriter(out, masked) as writer:
            state = Recorder(self.recipe.options, writer, id_type, masked)
            for batch in self.batches(parts):
                if batch.values:
                    state.record(batch, *make_documents(batch, encoder, self.recipe))
                advance(batch.bytes)
        return {
            "parts": parts,
            "segments": state.segments,
            "id_type": id_type,
            "top_id": state.top_id,
            "masked": state.hides_tokens,
            "ledger": state.ledger.to_json(),
        }

    def encoder(self, work: Location) -> Encoder:
        recipe, info = self.recipe, self.recipe.tokenizer
        assert info is not None
        encoder = keep(
            "encoder",
            (info, recipe.family),
            lambda: Encoder(
                (work / recipe.tokenizer_file).read_bytes().decode(), info, recipe.family
            ),
        )
        encoder.extra_checked = _FIRST_CHECK if self.first else 0
        return encoder

    def batches(self, counts: list[dict[str, int]]) -> Iterator[Batch]:
        """Small files share a batch, since each batch has a fixed cost."""
        batch: Batch | None = None
        for index, part in enumerate(self.parts):
            shape, done = part.source.shape, 0
            columns = list(shape.columns.values()) if shape else None
            small = part.span.bytes < BATCH_BYTES // 16 and part.span.format != dataset.FORMAT
            if batch and not (small and batch.source.shape == shape):
                yield batch
                batch = None
            for records in READERS[part.span.format].read(part.span, columns, BATCH_BYTES):
                batch = batch or Batch(part.source)
                batch.values += records.values
                batch.lines += records.lines
                batch.parts += [index] * len(records.values)
                batch.bytes += records.bytes_read - done
                counts[index]["lines"] = records.lines_read
                counts[index]["records"] += len(records.values)
                if not small or done or batch.bytes >= BATCH_BYTES // 4:
                    yield batch
                    batch = None
                done = records.bytes_read
        if batch:
            yield batch


def make_documents(batch: Batch, encoder: Encoder | None, recipe: Recipe) -> tuple[str, Documents]:
    """The batch's kind, and its documents."""
    shape = batch.source.shape
    if shape is None:  # No record of this file could be read.
        causes = {i: value.cause for i, value in enumerate(batch.values)}
        return "text", Documents(tokens=Tokens.join([]), records=np.arange(0), unusable=causes)
    if batch.source.format == dataset.FORMAT:
        kind = batch.values[0].row["kind"]
        recipe.options.check_kind(kind, batch.source.path)
        return kind, restore(batch.values, shape)
    return kind_of(shape), KINDS[shape.kind](batch.values, shape, encoder, recipe)  # type: ignore[arg-type]
