"""Whether a model suits a dataset at all: its tokenizer and its longest position."""

from typing import Any

import numpy as np
import torch

from packprep.adapters.prepared.vocabulary import load_tokenizer, vocabulary_clash
from packprep.adapters.transformers_inputs import model_positions
from packprep.formats.columns import INPUT_IDS
from packprep.loader.source import RowSource

_SCANNED_ROWS = 100_000


def compare_tokenizers(
    model: Any, source: RowSource, tokenizer: Any
) -> tuple[list[str], list[str]]:
    """Problems and notes."""
    stored = source.layout.tokenizer
    if stored is None:
        return [], ["the dataset was built from ids, so tokenizers were not compared."]
    if tokenizer is None:
        tokenizer = load_tokenizer(model.config.name_or_path)
    if tokenizer is None:
        return [], ["no tokenizer was found with the model, so tokenizers were not compared."]
    clash = vocabulary_clash(stored, tokenizer.get_vocab())
    if clash is None:
        return [], []
    return [
        f"the dataset's tokenizer, {stored.name}, is not the model's: {clash}. "
        "Build again with the model's own as --tokenizer."
    ], []


def largest_id(source: RowSource, embeddings: int) -> int:
    """Reads rows only if the vocabulary does not rule out an id beyond the embeddings."""
    if source.tokenizer and source.tokenizer.vocab_size <= embeddings:
        return source.tokenizer.vocab_size - 1
    row_ids = source.row_ids(np.arange(min(len(source), _SCANNED_ROWS)), None).tolist()
    return max(int(source.read_rows([row])[0].per_token[INPUT_IDS.name].max()) for row in row_ids)


def compare_positions(
    model: Any, source: RowSource, longest: int
) -> tuple[int, list[str], list[str]]:
    """The longest segment that the model takes, then problems and notes."""
    stated = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(stated, int) or stated < 1:
        return source.layout.seq_len, [], []
    limit = stated - int(model_positions(torch.zeros(1, 1), model.config).max())
    if longest <= limit:
        return limit, [], []
    finding = (
        f"the data has a segment of {longest:,} tokens, and the model has {limit:,} positions. "
        f"Build with --max-doc-len {limit}."
    )
    learned = any(
        isinstance(module, torch.nn.Embedding)
        and module is not model.get_input_embeddings()
        and 0 <= module.num_embeddings - stated <= 2
        for module in model.modules()
    )
    return (limit, [finding], []) if learned else (limit, [], [finding])
