"""Reads a tokenizer's definition, the content of its tokenizer.json, without loading it."""

from typing import Any

import msgspec
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel


def decode_definition(json: str | bytes) -> dict[str, Any]:
    """Decodes a tokenizer.json. The merges are most of the file, and stay undecoded."""
    parts = msgspec.json.decode(json, type=dict[str, msgspec.Raw])
    model = msgspec.json.decode(parts.pop("model"), type=dict[str, msgspec.Raw])
    definition = {key: msgspec.json.decode(raw) for key, raw in parts.items()}
    definition["model"] = {
        key: raw if key == "merges" else msgspec.json.decode(raw) for key, raw in model.items()
    }
    return definition


def decode_merges(model: dict[str, Any]) -> list[list[str]]:
    """Returns a BPE's merges as pairs. Older files write "a b", and may have a line of comment."""
    return [
        merge.split(" ") if isinstance(merge, str) else merge
        for merge in msgspec.json.decode(model["merges"])
        if not (isinstance(merge, str) and merge.startswith("#version"))
    ]


def join_merges(json: bytes) -> str:
    """Rewrites merges from ["a", "b"] to "a b", which both libraries read a quarter faster."""
    definition = decode_definition(json)
    model = definition["model"]
    try:
        merges = list(
            map(" ".join, msgspec.json.decode(model["merges"], type=list[tuple[str, str]]))
        )
    except (KeyError, msgspec.ValidationError):
        return json.decode()
    # The joined form has no way to write a space, and takes "#version" for a comment.
    all_merges = "\n".join(merges)
    if all_merges.count(" ") != len(merges) or "#version" in all_merges:
        return json.decode()
    return msgspec.json.encode(definition | {"model": model | {"merges": merges}}).decode()


def spell_bytes() -> np.ndarray:
    """Returns the code point with which a byte-level vocabulary spells each byte."""
    # A printable byte stands for itself, and the others are numbered from 256 on.
    code_points = np.arange(256, dtype=np.uint32)
    is_unprintable = ~np.isin(code_points, list(map(ord, ByteLevel.alphabet())))
    code_points[is_unprintable] = 256 + np.arange(is_unprintable.sum())
    return code_points
