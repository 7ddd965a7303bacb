"""Whether a model suits a dataset at all: its tokenizer and its longest position."""

from typing import Any

import numpy as np
import torch

from packprep.adapters.transformers_inputs import model_positions
from packprep.formats.columns import INPUT_IDS
from packprep.formats.manifest import vocab_hash
from packprep.loader.source import RowSource

_SCANNED_ROWS = 100_000


def compare_tokenizers(
    model: Any, source: RowSource, tokenizer: Any
) -> tuple[list[str], list[str]]:
    """Problems and notes."""
    if source.tokenizer is None:
        return [], ["the dataset was built from ids, so tokenizers were not compared."]
    tokenizer = _stored_tokenizer(model) if tokenizer is None else tokenizer
    if tokenizer is None:
        return [], ["no tokenizer was found with the model, so tokenizers were not compared."]
    theirs = tokenizer.get_vocab()
    if vocab_hash(theirs) == source.tokenizer.vocab_hash:
        return [], []

    # transformers adds tokens that only tokenizer_config.json declares, so extras are no fault.
    ours, meanings = _vocabulary(source), {n: text for text, n in theirs.items()}
    clashes = sorted((n, text) for text, n in ours.items() if meanings.get(n, text) != text)
    if ours and not clashes:
        unknown = sum(number not in meanings for number in ours.values())
        note = f"the dataset's tokenizer has {unknown:,} tokens that the model's lacks."
        return [], [note] if unknown else []
    example = ""
    if clashes:
        number, text = clashes[0]
        example = f": id {number} is {text!r} in the data and {meanings[number]!r} to the model"
    return [
        f"the dataset's tokenizer, {source.tokenizer.name}, is not the model's{example}. "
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


def _stored_tokenizer(model: Any) -> Any:
    from transformers import AutoTokenizer

    if not model.config.name_or_path:
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            model.config.name_or_path, trust_remote_code=False
        )
    except (OSError, ValueError, TypeError, ImportError):
        return None
    # With no tokenizer files, transformers makes up one that holds only special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) + 1 else None


def _vocabulary(source: RowSource) -> dict[str, int]:
    from tokenizers import Tokenizer

    stored = source.tokenizer_json()
    return Tokenizer.from_buffer(stored).get_vocab() if stored else {}
