"""Tells strings that a chat template has already formatted from text that mentions a control token.

<|im_start|>user\\nName a fish<|im_end|>      formatted: as text, the tokens would be spelled out
ChatML ends a turn with <|im_end|> and ...    a mention: it stays text
"""

from typing import Any

from packprep.pipeline.accounting.problems import Problem, Problems
from packprep.pipeline.shapes.content import strings_in
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.shapes.fields import getter
from packprep.pipeline.shapes.known import BODY_ROLES
from packprep.pipeline.shapes.structured import decoded_or_same
from packprep.pipeline.tokenizing.encoder import Encoder

# Any large corpus has a few pages that start with <s>. A formatted file has far more.
LEAST_SHARE = 0.1
_WHAT = "the text starts or ends with a control token, so it seems to be formatted already"
_OR_TEXT = "or --special-tokens text to spell them out"
_PLAIN = Problem(
    _WHAT,
    "Pass --special-tokens parse to read such tokens as tokens (and --eos-token, if one of them "
    f"ends each document), {_OR_TEXT}",
    ambiguous=True,
)
_TEMPLATED = Problem(
    _WHAT,
    "Pass --kind completion --special-tokens parse to read such tokens as tokens, with no "
    f"template around them, {_OR_TEXT}",
    ambiguous=True,
)
_WITHIN_TEMPLATE = Problem(
    _WHAT,
    "Remove such tokens, since the chat template adds its own. Or pass --special-tokens parse to "
    f"keep them as tokens beside the template's, {_OR_TEXT}",
    ambiguous=True,
)


def formatted_records(records: list[Any], shape: Shape, encoder: Encoder) -> Problems:
    roles = [role for role in ("text", *BODY_ROLES) if role in shape.columns]
    getters = {role: getter(shape.columns[role]) for role in roles}
    formatted = []
    for index, record in enumerate(records):
        texts = strings_in([decoded_or_same(get(record)) for get in getters.values()])
        if any(_is_formatted(text, encoder) for text in texts):
            formatted.append(index)
    if not formatted or len(formatted) < LEAST_SHARE * len(records):
        return {}
    if not shape.templated:
        return {_PLAIN: formatted}
    # Only a prompt that is formatted can do without the template.
    prompt = getters["prompt"](records[formatted[0]]) if "prompt" in getters else None
    needs_no_template = isinstance(prompt, str) and _is_formatted(prompt, encoder)
    return {_TEMPLATED if needs_no_template else _WITHIN_TEMPLATE: formatted}


def _is_formatted(text: str, encoder: Encoder) -> bool:
    text = text.strip()
    typed = encoder.controls.find(text)
    return bool(typed) and (typed[0][0] == 0 or typed[-1][1] == len(text))
