"""Records to documents. A new kind is one function and one entry in KINDS."""

from collections.abc import Callable
from typing import Any

from packprep.pipeline.documents.document import Documents
from packprep.pipeline.kinds.recipe import Recipe
from packprep.pipeline.kinds.text import encode_text
from packprep.pipeline.kinds.tokens import encode_tokens
from packprep.pipeline.kinds.tuning import encode_tuning
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.tokenizing.encoder import Encoder

KINDS: dict[str, Callable[[list[Any], Shape, Encoder, Recipe], Documents]] = {
    "text": encode_text,
    "completion": encode_tuning,
    "chat": encode_tuning,
    "preference": encode_tuning,
    "tokens": encode_tokens,
}
