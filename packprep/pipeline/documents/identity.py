"""Hashes that tell copies, and that put a document on one side of the validation split."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import xxhash

from packprep.formats.columns import DOC_IDS, DOC_OFFSETS, IMAGE_IDS, INPUT_IDS, Column
from packprep.formats.images import INSIDE_IMAGE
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


def prompt_hashes(documents: Documents, seed: int, by_mask: bool) -> np.ndarray:
    """uint64 [documents]: of the prompt and its images, or of all the tokens if there is none.

    Stored documents show their prompts only `by_mask`. Both ways agree, except where a token
    spans the prompt's end.
    """
    ids, images, hashes = documents.tokens.ids, documents.columns.get(IMAGE_IDS.name), []
    for doc in range(len(documents.records)):
        # A chat's turns are stored in any order, and the first has the shortest prompt.
        own = documents.sequences_of(doc)
        sequence = min(own, key=partial(_before_target, documents)) if documents.apart else own[0]
        span = documents.span(sequence)
        if documents.prompt_ids and not by_mask:
            prompt = documents.prompt_ids(doc)
        else:
            start = documents.span(sequence, 0, _before_target(documents, sequence))
            prompt = ids[start] if images is None else _unrepeated(ids[start], images[start])
        # One token is at most a BOS.
        prompt = prompt if len(prompt) > 1 else ids[span]
        data = np.asarray(prompt, INPUT_IDS.dtype).tobytes()
        if images is not None:
            data += images[span][images[span] > 0].tobytes()
        hashes.append(xxhash.xxh3_64_intdigest(data, seed))
    return np.array(hashes, np.uint64)


def _before_target(documents: Documents, sequence: int) -> int:
    if documents.mask is None or not len(own := documents.mask[documents.span(sequence)]):
        return 0
    return int(own.argmax())


def _unrepeated(ids: np.ndarray, images: np.ndarray) -> np.ndarray:
    """With one of each run of an image's token, as its text was encoded."""
    return ids[(images != INSIDE_IMAGE) | (ids != np.roll(ids, 1))]
