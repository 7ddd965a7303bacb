"""Hashes that tell copies, and that put a document on one side of the validation split."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np
import xxhash

from packprep.formats.columns import DOC_IDS, DOC_OFFSETS, IMAGE_IDS, INPUT_IDS, Column
from packprep.formats.images import INSIDE_IMAGE
from packprep.pipeline.documents.document import Documents

MOST_PROMPTS, NO_PROMPT = 4, 0
# Of a document's first prompts, and of all its tokens. Each covers its images too.
PROMPT_HASHES = np.dtype([("prompts", "u8", MOST_PROMPTS), ("whole", "u8")])
_TOKEN_BYTES = np.dtype(INPUT_IDS.dtype).itemsize
_TRAINED = re.compile(b"\1+")


def content_hashes(documents: Documents, columns: Sequence[Column]) -> np.ndarray:
    """uint64 [documents, 2], the same in any batch or build.

    The first covers the tokens and images. Both are equal for documents that would be stored alike.
    """
    held = [c for c in columns if c.name in documents.columns and c not in (DOC_IDS, DOC_OFFSETS)]
    images = [column for column in held if column.name == IMAGE_IDS.name]
    of_text = _hashes_with(documents, images)
    of_all = of_text if held == images else _hashes_with(documents, held)
    return np.column_stack([of_text[:, 0], of_all[:, 1]])


def _hashes_with(documents: Documents, columns: Sequence[Column]) -> np.ndarray:
    """128 bits for each document, of its tokens and these columns."""
    ids, bounds = documents.tokens.ids.astype(INPUT_IDS.dtype), documents.tokens.bounds.tolist()
    held = [(column, documents.columns[column.name].astype(column.dtype)) for column in columns]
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


def prompt_hashes(documents: Documents, by_mask: bool) -> np.ndarray:
    """A PROMPT_HASHES for each document. Changing them would change users' validation sets.

    Stored documents show their first prompts only `by_mask`. Both ways agree, except where a token
    spans the prompt's end.
    """
    ids, images = documents.tokens.ids, documents.columns.get(IMAGE_IDS.name)
    hashes = []
    for doc in range(len(documents.records)):
        sequences: Sequence[int] = documents.sequences_of(doc)[:1]
        if documents.apart:
            # A chat's turns are stored in any order, and the first has the shortest prompt.
            sequences = sorted(documents.sequences_of(doc), key=partial(_before_target, documents))
        first_span = documents.span(sequences[0])
        if documents.prompt_ids and not by_mask:
            first = _as_bytes(documents.prompt_ids(doc))
        else:
            length = _before_target(documents, sequences[0])
            first = _prompt_at(documents, documents.span(sequences[0], 0, length))

        # One token is at most a BOS.
        if len(first) > _TOKEN_BYTES:
            later = islice(_later_prompts(documents, sequences, first), MOST_PROMPTS - 1)
            prompts, whole = [first, *later], ids[documents.span(sequences[-1])]
        else:
            prompts, whole = [], ids[first_span]
        shown = b"" if images is None else images[first_span][images[first_span] > 0].tobytes()
        numbers = [xxhash.xxh3_64_intdigest(prompt + shown) for prompt in prompts]
        numbers += [NO_PROMPT] * (MOST_PROMPTS - len(prompts))
        hashes.append((numbers, xxhash.xxh3_64_intdigest(_as_bytes(whole) + shown)))
    return np.array(hashes, PROMPT_HASHES)


def _later_prompts(documents: Documents, sequences: Sequence[int], first: bytes) -> Iterator[bytes]:
    """What lies between a chat's answers, each as it would read had the chat opened with it."""
    ids = documents.tokens.ids
    # The previous answer's sequence, up to that answer's end
    before: np.ndarray | None = None
    for sequence in sequences:
        span = documents.span(sequence)
        for number, (start, stop) in enumerate(_answers(documents, span)):
            if before is not None:
                end_of_turn, after_answer = before[-1:], span.start + len(before)
                if number == 0:
                    # This sequence repeats the earlier turns, perhaps without their reasoning.
                    ends = span.start + np.flatnonzero(ids[span.start : start] == end_of_turn)
                    ends = ends[: np.count_nonzero(before == end_of_turn)]
                    after_answer = int(ends[-1]) + 1 if len(ends) else span.start
                between = _prompt_at(documents, slice(after_answer, start))
                yield _as_opening(between, first, _as_bytes(end_of_turn))
            before = ids[span.start : stop]


def _answers(documents: Documents, span: slice) -> Iterator[tuple[int, int]]:
    """Where each run of trained tokens starts and stops."""
    mask = b"" if documents.mask is None else documents.mask[span].tobytes()
    for run in _TRAINED.finditer(mask):
        yield span.start + run.start(), span.start + run.end()


def _as_opening(later: bytes, first: bytes, end_of_turn: bytes) -> bytes:
    """The first prompt, with the later one's message in place of its own.

    first    <s> system <end> <user> Hello <end> <assistant>
    later                     <user> Why?  <end> <assistant>
    result   <s> system <end> <user> Why?  <end> <assistant>
    """
    if end_of_turn in later and end_of_turn in first:
        # The last token before an answer may have been joined to that answer's first.
        later = later[: later.rfind(end_of_turn)] + first[first.rfind(end_of_turn) :]
    # A message begins with a header of a few tokens, perhaps after a line break.
    for tokens in (4, 3, 2, 1):
        for message in (later, later[_TOKEN_BYTES:]):
            at = first.rfind(message[: tokens * _TOKEN_BYTES])
            if at >= 0:
                return first[:at] + message
    return later


def _before_target(documents: Documents, sequence: int) -> int:
    if documents.mask is None:
        return 0
    mask = documents.mask[documents.span(sequence)]
    return int(mask.argmax()) if len(mask) else 0


def _prompt_at(documents: Documents, span: slice) -> bytes:
    """With one of each run of an image's token, as the prompt's text was encoded."""
    ids, images = documents.tokens.ids[span], documents.columns.get(IMAGE_IDS.name)
    if images is not None:
        ids = ids[(images[span] != INSIDE_IMAGE) | (ids != np.roll(ids, 1))]
    return _as_bytes(ids)


def _as_bytes(ids: np.ndarray) -> bytes:
    return np.asarray(ids, INPUT_IDS.dtype).tobytes()
