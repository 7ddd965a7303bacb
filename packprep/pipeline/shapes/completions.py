"""The values of a record, by role, to a prompt and its completions as plain text."""

import os
import re
from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.shapes.example import Completion
from packprep.pipeline.shapes.tools import read_tools
from packprep.pipeline.shapes.values import read_history, read_instruction, read_string

_WORD_THEN_SPACE = re.compile(r"\S*\s*")


def make_completions(shape: Shape, values: dict[str, Any]) -> tuple[Completion, ...]:
    if read_tools(values.get("tools"), False):
        raise RecordError("plain text has no place for tools; use --kind chat")
    replies = [read_string(values, r) for r in ("completion", "chosen", "rejected") if r in values]
    if "prompt" in values:
        prompt = read_instruction(values)
    else:
        prompt, *replies = _split_shared(*replies)
    earlier = [message.get("content") for message in read_history(values, False).messages]
    prompt = "\n\n".join(filter(None, [read_string(values, "system"), *earlier, prompt]))
    if shape.instruction and prompt and not prompt[-1].isspace():
        prompt += "\n\n"
    return tuple(Completion(prompt, reply) for reply in replies)


def _split_shared(chosen: str, rejected: str) -> tuple[str, str, str]:
    """The prompt is what both strings start with, back to the end of a whole word."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are not paths)
    partial = _WORD_THEN_SPACE.match(shared[::-1])
    # Scripts without spaces have no word to go back to.
    cut = len(shared) - (partial.end() if partial else 0) or len(shared)
    if cut == 0 and chosen != rejected:
        raise RecordError(
            "chosen and rejected do not start with the same prompt; "
            "name the prompt's column with --field prompt=COLUMN"
        )
    return chosen[:cut], chosen[cut:], rejected[cut:]
