"""Lets a build that stopped at long records be answered without tokenizing again.

A chunk's working files have all of its tokens, even those of the records that did not fit. So a
task that may meet such records also saves the rest of each batch, its outline, which is small. With
another --overflow or --seq-len, the next build puts the batches together again, and writes them as
if it had just encoded them.

    outlines + column0, column1, ...  ->  batches  ->  a ChunkWriter with the new options
"""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import IO, Any, get_origin

import msgspec
import numpy as np

from packprep.formats.columns import INPUT_IDS, Column
from packprep.pipeline.documents.document import Conversion
from packprep.pipeline.stages.chunk_files import OUTLINES, EncodedChunk
from packprep.pipeline.stages.chunk_writer import EncodedBatch, find_prefixes
from packprep.pipeline.tokenize.tokens import Tokens
from packprep.storage.paths import Location

# In the file, each outline follows its size.
_SIZE_BYTES = 8


class _Results(dict[int, Any]):
    """A function's results for some arguments, which can be saved and can stand in for it."""

    __call__ = dict.__getitem__


def save_outline(
    file: IO[bytes], batch: EncodedBatch, overlong: np.ndarray, columns: list[Column]
) -> None:
    """Appends a batch without its tokens. Only its `overlong` documents can later be cut."""
    documents = batch.documents
    long_sequences = np.flatnonzero(overlong[documents.owners]).tolist()

    def results(function: Callable[[int], Any]) -> _Results:
        return _Results({sequence: function(sequence) for sequence in long_sequences})

    # An empty array still has its type.
    per_token = documents.columns.keys() & {col.name for col in columns if col.per == "token"}
    outline = replace(
        documents,
        tokens=Tokens(documents.tokens.ids[:0], documents.tokens.bounds),
        columns=documents.columns | {name: documents.columns[name][:0] for name in per_token},
        prompt_length=results(documents.prompt_length),
        turn_ends=results(documents.turn_ends),
        prompt_ids=None,
        read_image=_Results(),
    )
    data = msgspec.msgpack.encode(replace(batch, documents=outline, sharing=None), enc_hook=_save)
    file.write(len(data).to_bytes(_SIZE_BYTES) + data)


def restore_batches(
    work: Location, chunk: EncodedChunk, conversion: Conversion
) -> Iterator[EncodedBatch]:
    """Yields the batches of a chunk that has outlines."""
    per_token = {column.name: column for column in conversion.columns if column.per == "token"}
    with ExitStack() as stack:
        outlines = stack.enter_context((work / chunk.folder / OUTLINES).open("rb"))
        files = {
            name: stack.enter_context((work / path).open("rb"))
            for name, path in chunk.token_files().items()
        }
        while size := int.from_bytes(outlines.read(_SIZE_BYTES)):
            batch = msgspec.msgpack.decode(outlines.read(size), type=EncodedBatch, dec_hook=_load)
            bounds = batch.documents.tokens.bounds
            columns = batch.documents.columns | {INPUT_IDS.name: batch.documents.tokens.ids}
            stored = {}
            for name, file in files.items():
                dtype = np.dtype(chunk.token_columns[name])
                stored[name] = np.frombuffer(file.read(bounds[-1] * dtype.itemsize), dtype)
            for name in columns.keys() & per_token:
                # A column has no file if it holds only its default.
                values = stored.get(name, per_token[name].default)
                columns[name] = np.full(bounds[-1], values, columns[name].dtype)
            tokens = Tokens(columns.pop(INPUT_IDS.name), bounds)
            documents = replace(batch.documents, tokens=tokens, columns=columns)
            sharing = find_prefixes(documents, conversion, [conversion.options])
            yield replace(batch, documents=documents, sharing=sharing)


def _save(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return file.getvalue()


def _load(cls: Any, saved: Any) -> Any:
    """Makes what msgspec does not know: an array, a function or a Counter."""
    if saved is None:
        return None
    if cls is np.ndarray:
        return np.load(io.BytesIO(saved))
    return _Results(saved) if get_origin(cls) is Callable else cls(saved)
