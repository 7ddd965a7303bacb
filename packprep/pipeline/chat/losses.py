"""What a template left out of one chat's answers."""

import re

from packprep.formats.statistics import DROPPED
from packprep.pipeline.chat.probes import ANSWER, CALLS, REASONING
from packprep.pipeline.chat.turn_finder import Verdict
from packprep.pipeline.shapes.example import Chat
from packprep.pipeline.shapes.forms import PYTHON_CALLS

TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")
HOLLOW = "an assistant turn that the template left empty is not trained"
_LOST = {what: f"{what} {DROPPED}" for what in (ANSWER, CALLS, REASONING)}


def find_losses(
    text: str, chat: Chat, verdict: Verdict, each: bool
) -> tuple[tuple[str, ...], list[int]]:
    """The notes on this chat, and the numbers of the assistant turns of which nothing is left.

    A probe shows what becomes of a field. What a template does with the tags within a text, as
    when it keeps only what follows the last </think>, shows only in the chat's own render.
    Where `each` turn has a sequence, its reasoning need only be in that one.
    """
    notes, hollow, lost_reasoning = dict.fromkeys(verdict.notes), [], False
    replies = (message for message in chat.messages if message["role"] == "assistant")
    for number, message in enumerate(replies):
        content = message.get("content", "")
        if content and len(message) == 2 and content in text:
            continue
        # What the turn holds, and whether the text has it
        fates = [(what, run in text) for what, run in _runs(content)]
        if "reasoning_content" in message:
            fates.append((REASONING, (number, REASONING) in verdict.written))
        if "tool_calls" in message or PYTHON_CALLS in message:
            as_typed = PYTHON_CALLS in message and str(message[PYTHON_CALLS]) in text
            fates.append((CALLS, as_typed or (number, CALLS) in verdict.written))
        if each and message is not chat.messages[-1]:
            fates = [(what, kept) for what, kept in fates if what != REASONING]
        if fates and not any(kept for _, kept in fates):
            hollow.append(number)
        for what in (what for what, kept in fates if not kept):
            lost_reasoning |= what == REASONING
            if not any(note.startswith(what) for note in notes):
                notes[_LOST[what]] = None
        if PYTHON_CALLS in message and all(kept for _, kept in fates):
            notes.pop(_LOST[CALLS], None)
    if not lost_reasoning:  # Its <think></think> was empty.
        notes.pop(_LOST[REASONING], None)
    return (*notes, *[HOLLOW] * bool(hollow)), hollow


def _runs(content: str) -> list[tuple[str, str]]:
    """'<think>a</think> b' -> [(REASONING, 'a'), (ANSWER, 'b')]"""
    parts, runs = TAG.split(content), []
    for index in range(0, len(parts), 2):
        closed = index + 1 < len(parts) and parts[index + 1].lower() in ("</think>", "[/think]")
        if run := parts[index].strip():
            runs.append((REASONING if closed else ANSWER, run))
    return runs
