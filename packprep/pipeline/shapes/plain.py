"""A record's values to sides that go through no template: a completion, a pair or a group."""

import os
import re
from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.shapes.example import Completion
from packprep.pipeline.shapes.keys import Keys, Reading
from packprep.pipeline.shapes.marks import as_switch
from packprep.pipeline.shapes.tools import read_tools
from packprep.pipeline.shapes.values import Values

_WORD_THEN_SPACE = re.compile(r"\S*\s*")


def make_completions(shape: Shape, values: Values, reading: Reading) -> tuple[Completion, ...]:
    if "segments" in values:
        return (_join_segments(values.pop("segments"), reading, values.columns["segments"]),)
    if read_tools(values.pop("tools", None), False):
        raise RecordError("plain text has no place for tools; use --kind chat")
    replies = [values.take_text(r) for r in ("completion", "chosen", "rejected") if r in values]
    if replies == [""]:
        reading.unanswered.append(values.columns["completion"])
    if shape.grouped:
        replies = [own.take_text("completion") for own in values.take_completions()]
        if not all(replies):
            reading.unanswered.append(values.columns["completions"])
    if "prompt" in values:
        prompt = values.take_instruction()
    else:
        prompt, *replies = _split_shared(*replies)
    if values:
        history = values.take_history(reading).messages
        earlier = [message.pop("content", "") for message in history]
        for key, value in (item for message in history for item in message.items()):
            if key not in ("role", "thinking", "reasoning"):  # Those two repeat reasoning_content.
                reading.unread.append((f"{values.columns['history']}.{key}", value))
        prompt = "\n\n".join(filter(None, [values.take_system(reading), *earlier, prompt]))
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


def _join_segments(segments: Any, reading: Reading, path: str) -> Completion:
    """[{"label": false, "text": "Q: "}, {"label": true, "text": "A"}] -> "Q: ", "A" """
    whole, untrained, start = "", [], None
    for segment in segments if isinstance(segments, list) else [None]:
        keys = Keys(segment if isinstance(segment, dict) else {}, path)
        text, trained = keys.take(("text",)), as_switch(keys.take(("label",)))
        if not isinstance(text, str) or trained is None:
            raise RecordError('write each segment as {"label": true or false, "text": "..."}')
        keys.leave_to(reading.unread)
        if not trained:
            untrained.append((len(whole), len(whole) + len(text)))
        elif start is None:
            start = len(whole)
        whole += text
    cut = len(whole) if start is None else start
    return Completion(whole[:cut], whole[cut:], untrained)
