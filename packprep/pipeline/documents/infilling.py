"""Applies `--fim`: rearranges text so that a model learns to fill in a middle.

A chosen document is first cut into pieces that fit a row. Each piece is then cut at two random
characters, and becomes one example, in either of two orders:

    PSM     <prefix> def f( <suffix> ): pass <middle> x, y EOS
    SPM     <prefix> <suffix> ): pass <middle> def f( x, y EOS

Every choice follows from the seed and the document's text, so copies are transformed alike. Each
example gets the tokenizer's BOS, and text that spells a sentinel stays text.
"""

import struct
from collections.abc import Container
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from packprep.errors import PackprepError, UsageError
from packprep.formats.columns import LOSS_WEIGHTS
from packprep.pipeline.documents.document import Conversion, Documents
from packprep.pipeline.options import Options
from packprep.pipeline.tokenize.encoder import Encoder, encode_with_places
from packprep.pipeline.tokenize.tokens import ControlTokens, Tokens

# Each has the tokens that go before the prefix, the suffix and the middle, and any after the last.
_SENTINELS = {
    "StarCoder": ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    "SantaCoder": ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    "Qwen or CodeGemma": ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    "DeepSeek": ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    "CodeLlama": ("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"),
}
# A long document is cut at multiples of this many characters.
_CUT_SPACING = 16
# A piece leaves this much room, since each cut inside a word adds a token or two.
_SPARE_TOKENS = 8


def find_sentinels(added_tokens: Container[str], tokenizer_name: str) -> tuple[str, ...]:
    """Returns the sentinels that are among a tokenizer's added tokens."""
    for sentinels in _SENTINELS.values():
        if all(token in added_tokens for token in sentinels):
            return sentinels
    raise UsageError(
        f"--fim needs sentinel tokens, and {tokenizer_name} has none in the style of "
        f"{', '.join(_SENTINELS)}. Use a tokenizer with added tokens such as "
        f"{', '.join(_SENTINELS['StarCoder'])}."
    )


class _Piece(NamedTuple):
    """The characters of a document that make one example."""

    doc: int
    start: int
    stop: int


class Infiller:
    """Transforms one batch of plain text, for rows as `options` describe them."""

    def __init__(
        self, documents: Documents, encoder: Encoder, conversion: Conversion, options: Options
    ) -> None:
        self._documents = documents
        self._texts = documents.texts
        eos = conversion.named_tokens["eos_token"]
        if eos in options.parsed_tokens:
            # Every example gets an EOS, so one that ends the text must not stay in the suffix.
            self._texts = [
                text.rpartition(eos)[0] if text.rstrip().endswith(eos) else text
                for text in self._texts
            ]
        self._encoder = encoder
        self._options = options
        self._parsed_tokens = ControlTokens(options.parsed_tokens)
        ids = {token.content: token_id for token_id, token in encoder.reference.added.items()}
        self._sentinel_ids = [ids[token] for token in conversion.sentinels]
        self._seeds = [
            xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"), options.seed)
            for text in self._texts
        ]

    def transform(self) -> Documents:
        """Returns the documents, of which each chosen one is now its examples, end to end."""
        documents = self._documents
        threshold = (self._options.fim or 0) * 2**64
        lengths = documents.tokens.lengths
        chosen = [doc for doc, seed in enumerate(self._seeds) if seed < threshold and lengths[doc]]
        if not chosen:
            return documents
        examples: dict[int, list[np.ndarray]] = {doc: [] for doc in chosen}
        for piece, ids in sorted(self._make_fitting_examples(chosen).items()):
            examples[piece.doc].append(ids)
        tokens = documents.tokens.replace({doc: np.concatenate(examples[doc]) for doc in chosen})

        # The only column that text can have for each token is its record's weight.
        columns = dict(documents.columns)
        if LOSS_WEIGHTS.name in columns:
            last_tokens = np.repeat(documents.tokens.bounds[1:] - 1, tokens.lengths)
            columns[LOSS_WEIGHTS.name] = columns[LOSS_WEIGHTS.name][last_tokens]
        example_lengths = {doc: list(map(len, examples[doc])) for doc in chosen}
        return replace(documents, tokens=tokens, columns=columns, example_lengths=example_lengths)

    def _make_fitting_examples(self, docs: list[int]) -> dict[_Piece, np.ndarray]:
        """An example's length is known only once it is made. One that is too long is halved."""
        # Unless long documents are split, one that is too long stays whole, to be dropped later.
        splits = self._options.overflow_for("text") == "split"
        limit = self._options.segment_limit
        lengths = self._documents.tokens.lengths + len(self._sentinel_ids)
        pending = [_Piece(doc, 0, len(self._texts[doc])) for doc in docs]
        if splits:
            pending = [piece for piece in pending if lengths[piece.doc] <= limit]
            pending += self._cut_long_documents([doc for doc in docs if lengths[doc] > limit])

        fitting = {}
        while pending:
            examples = self._make_examples(pending)
            halves = []
            for index, piece in enumerate(pending):
                if splits and len(examples[index]) > limit:
                    halves += self._halve(piece)
                else:
                    fitting[piece] = examples[index]
            pending = halves
        return fitting

    def _cut_long_documents(self, docs: list[int]) -> list[_Piece]:
        """Cuts each into pieces whose examples should just fit a row, and a remainder."""
        if not docs:
            return []
        reference = self._encoder.reference
        frame = len(reference.leading_ids) + len(reference.trailing_ids) + 1
        room = self._options.segment_limit - frame - len(self._sentinel_ids) - _SPARE_TOKENS
        texts = [self._texts[doc] for doc in docs]
        places = [[*range(0, len(text), _CUT_SPACING), len(text)] for text in texts]
        found = encode_with_places(self._encoder, texts, [()] * len(texts), places)
        counts_by_text = np.split(found.ended, np.cumsum(list(map(len, places[:-1])), dtype=int))

        pieces = []
        for doc, text_places, counts in zip(docs, places, counts_by_text, strict=True):
            cuts = []
            place = 0
            while place < len(counts) - 1:
                last_that_fits = int(np.searchsorted(counts, counts[place] + room, "right")) - 1
                place = max(last_that_fits, place + 1)
                cuts.append(text_places[place])
            edges = sorted({0, *self._outside_tokens(_Piece(doc, 0, text_places[-1]), cuts)})
            pieces += [_Piece(doc, start, stop) for start, stop in pairwise(edges)]
        return pieces

    def _halve(self, piece: _Piece) -> list[_Piece]:
        (middle,) = self._outside_tokens(piece, [(piece.start + piece.stop) // 2])
        if middle == piece.stop:  # A token fills its second half, so it is cut before that.
            middle = piece.start + self._parsed_tokens.find(self._text_of(piece))[-1][0]
        if middle == piece.start:
            flag = "--max-doc-len" if self._options.max_doc_len else "--seq-len"
            raise PackprepError(
                f"--fim: a row has no room for {self._text_of(piece)[:40]!r} and the sentinels. "
                f"Give a larger {flag}."
            )
        return [piece._replace(stop=middle), piece._replace(start=middle)]

    def _outside_tokens(self, piece: _Piece, cuts: list[int]) -> list[int]:
        """Moves any cut that lies inside a token of --special-tokens to the end of that token."""
        for start, stop in self._parsed_tokens.find(self._text_of(piece)):
            start, stop = piece.start + start, piece.start + stop
            cuts = [stop if start < cut < stop else cut for cut in cuts]
        return cuts

    def _text_of(self, piece: _Piece) -> str:
        return self._texts[piece.doc][piece.start : piece.stop]

    def _make_examples(self, pieces: list[_Piece]) -> Tokens:
        parts, suffix_first = [], []
        for piece in pieces:
            doc, start, stop = piece
            random_bytes = xxhash.xxh3_128_digest(f"{start} {stop}".encode(), self._seeds[doc])
            *draws, order, _ = struct.unpack("<4I", random_bytes)
            cuts = sorted(start + draw % (stop - start + 1) for draw in draws)
            edges = [start, *self._outside_tokens(piece, cuts), stop]
            parts += [_Piece(doc, *bounds) for bounds in pairwise(edges)]
            suffix_first.append(order % 2)
        # Only a document's start gets the space that SentencePiece puts before a text.
        continues = [part.start > 0 for part in parts]
        tokens = self._encoder.encode_parts(list(map(self._text_of, parts)), continues)

        before_prefix, before_suffix, before_middle, *closing = self._sentinel_ids
        examples = []
        body: list[ArrayLike]
        for index, is_spm in enumerate(suffix_first):
            prefix, middle, suffix = (tokens[3 * index + part] for part in range(3))
            if is_spm:
                body = [[before_prefix, before_suffix], suffix, [before_middle], prefix, middle]
            else:
                body = [[before_prefix], prefix, [before_suffix], suffix, [before_middle], middle]
            examples.append(np.concatenate([*body, closing], dtype=np.uint32, casting="unsafe"))
        return self._encoder.frame(Tokens.join(examples), np.ones(len(examples), bool))
