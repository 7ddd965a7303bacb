"""Whether a dataset's ids mean to a model what they meant to the tokenizer that made them."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch

from packprep.errors import UsageError
from packprep.formats.manifest import vocab_hash
from packprep.formats.tokenizer import StoredTokenizer

_FIX = (
    "Build again with the model's own as --tokenizer. If you have changed the model's tokenizer "
    "on purpose, call packprep.prepare(model, check_tokenizer=False)."
)


def require_same_tokenizer(model: Any, model_name: str, stored: StoredTokenizer) -> None:
    """Refuses ids from another tokenizer, wherever the model's own or its config can tell."""
    config = model.config
    named_ids = (getattr(config, name, None) for name in ("bos_token_id", "eos_token_id"))
    mismatch = _mismatch_of_constants(
        (stored.name, stored.vocab_hash, stored.vocab_size, stored.folder, stored.checksum),
        model_name,
        getattr(model.get_input_embeddings(), "num_embeddings", config.vocab_size),
        tuple(_flatten(named_ids)),
    )
    if mismatch is not None:
        raise UsageError(mismatch)


def _flatten(ids: Iterable[int | list[int] | None]) -> list[int]:
    flat: list[int] = []
    for entry in ids:
        if entry is not None:
            flat += [entry] if isinstance(entry, int) else entry
    return flat


@torch.compiler.assume_constant_result
def _mismatch_of_constants(stored: tuple, *model: Any) -> str | None:
    """The compiler runs this once, outside its graph, which it does only for plain values."""
    return _find_mismatch(StoredTokenizer(*stored), *model)


@lru_cache(64)
def _find_mismatch(
    stored: StoredTokenizer, model_name: str, embeddings: int, named_ids: tuple[int, ...]
) -> str | None:
    tokenizer = load_tokenizer(model_name)
    if tokenizer is not None:
        evidence = vocabulary_clash(stored, tokenizer.get_vocab())
    else:
        evidence = _config_clash(stored, embeddings, named_ids)
    if evidence is None:
        return None
    return f"The dataset's tokenizer, {stored.name}, is not the model's: {evidence}. {_FIX}"


def load_tokenizer(model_name: str) -> Any:
    """The tokenizer that lies with a model's files, or None."""
    from transformers import AutoTokenizer

    if not model_name:
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(model_name, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError):
        return None
    # With no tokenizer files, transformers makes up one that holds only special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) + 1 else None


def vocabulary_clash(stored: StoredTokenizer, model_vocab: dict[str, int]) -> str | None:
    """How the two disagree. Either may have more tokens, and a reserved one may get a new name."""
    if vocab_hash(model_vocab) == stored.vocab_hash:
        return None
    vocabulary = stored.read_vocabulary()
    if vocabulary is None:
        return "their vocabularies differ"
    model_tokens = {number: token for token, number in model_vocab.items()}
    for token, number in sorted(vocabulary.ids.items(), key=lambda item: item[1]):
        model_token = model_tokens.get(number, token)
        is_new = token in vocabulary.added and token not in model_vocab
        if model_token != token and not is_new:
            return f"id {number} is {token!r} in the data and {model_token!r} to the model"
    return None


def _config_clash(
    stored: StoredTokenizer, embeddings: int, named_ids: tuple[int, ...]
) -> str | None:
    # A config's default ids may lie beyond its own embeddings, and then say nothing.
    unknown = [number for number in named_ids if stored.vocab_size <= number < embeddings]
    if unknown:
        return (
            f"the model starts or ends its text with id {unknown[0]:,}, and that tokenizer has "
            f"only {stored.vocab_size:,} tokens"
        )
    if stored.vocab_size <= embeddings:
        return None
    # Some models have no embedding for an added token that their text never holds.
    vocabulary = stored.read_vocabulary()
    added = 0 if vocabulary is None else len(vocabulary.added)
    if stored.vocab_size - added <= embeddings:
        return None
    return f"it has {stored.vocab_size:,} tokens, and the model {embeddings:,} embeddings"
