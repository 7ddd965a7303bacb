"""Tells strings that a chat template has already formatted from text that mentions a control token.

<|im_start|>user\\nName a fish<|im_end|>      formatted: as text, the tokens would be spelled out
ChatML ends a turn with <|im_end|> and ...    a mention: it stays text
"""

from typing import Any

from packprep.pipeline.accounting.problems import Problem, Problems
from packprep.pipeline.shapes.content import strings_in
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.shapes.fields import getter
from packprep.pipeline.tokenizing.encoder import Encoder

_ROLES = ("text", "prompt", "completion", "completions", "chosen", "rejected", "segments")
# Any large corpus has a few pages that start with <s>. A formatted file has far more.
LEAST_SHARE = 0.1
_WHAT = "the text starts or ends with a control token, so it seems to be formatted already"
_OR_TEXT = "or --special-tokens text to spell them out"
_PLAIN = Problem(
    _WHAT, f"Pass --special-tokens parse to read such tokens as tokens, {_OR_TEXT}", ambiguous=True
)
_TEMPLATED = Problem(
    _WHAT,
    "Pass --kind completion --special-tokens parse to read such tokens as tokens, with no "
    f"template around them, {_OR_TEXT}",
    ambiguous=True,
)


def formatted_records(records: list[Any], shape: Shape, encoder: Encoder) -> Problems:
    # An answer that goes through the template may end in a stray token of the model that wrote it.
    roles = ("prompt",) if shape.templated else _ROLES
    getters = [getter(shape.columns[role]) for role in roles if role in shape.columns]
    formatted = []
    for index, record in enumerate(records):
        values = [get(record) for get in getters]
        # Without a template, a list is a group's completions or Axolotl's segments.
        texts = (v for v in values if isinstance(v, str)) if shape.templated else strings_in(values)
        if any(_is_formatted(text.strip(), shape, encoder) for text in texts):
            formatted.append(index)
    if len(formatted) < LEAST_SHARE * len(records):
        return {}
    return {_TEMPLATED if shape.templated else _PLAIN: formatted}


def _is_formatted(text: str, shape: Shape, encoder: Encoder) -> bool:
    if not (typed := encoder.controls.find(text)):
        return False
    # A prompt ends in the assistant's header, but a whole text only in the EOS.
    ends = encoder.have_ended([text])[0] if shape.kind == "text" else typed[-1][1] == len(text)
    return typed[0][0] == 0 or bool(ends)
