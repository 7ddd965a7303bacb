"""Hashes that tell copies, and that put a document on one side of the validation split."""

from collections.abc import Sequence

import numpy as np
import xxhash

from packprep.formats.columns import DOC_IDS, DOC_OFFSETS, IMAGE_IDS, INPUT_IDS, Column
from packprep.pipeline.documents.document import Documents


def content_hashes(documents: Documents, columns: Sequence[Column]) -> np.ndarray:
    """uint64 [documents, 2]. Equal for those that would be stored alike, in any batch or build."""
    ids, bounds = documents.tokens.ids.astype(INPUT_IDS.dtype), documents.tokens.bounds.tolist()
    held = [
        (column, documents.columns[column.name].astype(column.dtype))
        for column in columns
        if column.name in documents.columns and column not in (DOC_IDS, DOC_OFFSETS)
    ]
    hashes = []
    for sequence in range(len(bounds) - 1):
        span = slice(bounds[sequence], bounds[sequence + 1])
        own = xxhash.xxh3_128_digest(ids[span].data)
        for column, values in held:
            values = values[span if column.per == "token" else slice(sequence, sequence + 1)]
            if column.default is None or (values != column.default).any():
                own = xxhash.xxh3_128_digest(own + column.name.encode() + values.tobytes())
        hashes.append(own)
    if len(hashes) > len(documents.records):
        groups = (
            hashes[own.start : own.stop]
            for own in map(documents.sequences_of, range(len(documents.records)))
        )
        hashes = [
            own[0] if len(own) == 1 else xxhash.xxh3_128_digest(b"".join(own)) for own in groups
        ]
    return np.frombuffer(b"".join(hashes), "<u8").reshape(-1, 2)


def prompt_hashes(documents: Documents, seed: int) -> np.ndarray:
    """uint64 [documents]: of the prompt and its images, or of all the tokens if there is none."""
    mask, images, hashes = documents.mask, documents.columns.get(IMAGE_IDS.name), []
    for doc, sequence in enumerate(documents.first_sequences.tolist()):
        span = documents.span(sequence)
        ids = documents.tokens.ids[span]
        if documents.prompt_ids:
            prompt = documents.prompt_ids(doc)
        else:
            prompt = ids[: 0 if mask is None or not len(ids) else mask[span].argmax()]
        # One token is at most a BOS.
        prompt = prompt if len(prompt) > 1 else ids
        data = np.asarray(prompt, INPUT_IDS.dtype).tobytes()
        if images is not None:
            data += images[span][images[span] > 0].tobytes()
        hashes.append(xxhash.xxh3_64_intdigest(data, seed))
    return np.array(hashes, np.uint64)
