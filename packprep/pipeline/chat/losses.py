"""Finds what a template left out of one chat, or left untrained."""

import re
from collections.abc import Container, Iterator
from typing import NamedTuple

from packprep.pipeline.chat.probes import ANSWER, CALLS, REASONING
from packprep.pipeline.chat.turn_finder import Verdict
from packprep.pipeline.shapes.example import Chat, Message
from packprep.pipeline.shapes.forms import PYTHON_CALLS

TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")
_DROPPED = "dropped by the template"
_WRITE_IT = "Pass a --chat-template that writes it all, or the --tokenizer of a model that has one"


class Loss(NamedTuple):
    what: str
    fix: str = _WRITE_IT
    # The number of the assistant turn, if a sequence that ends sooner might keep what it lost
    turn: int | None = None


NO_END = Loss(
    "no end-of-turn token after the last answer, so the model would not learn to stop",
    "Put {{ eos_token }} after each answer in a copy of the template, and pass that as "
    "--chat-template FILE",
)


def find_losses(
    text: str, chat: Chat, verdict: Verdict, trained: Container[int]
) -> tuple[tuple[Loss, ...], list[int]]:
    """The chat's losses, and the numbers of the assistant turns of which nothing is left.

    `trained` has the numbers of the assistant turns that this sequence trains. The other turns are
    history. Templates cut the reasoning and asides from that at inference too, so it is no loss.
    """
    losses = [Loss(f"{what} {_DROPPED}") for turn, what in verdict.missing if turn is None]
    emptied = []
    replies = (message for message in chat.messages if message["role"] == "assistant")
    for turn, message in enumerate(replies):
        content = message.get("content", "")
        if content and len(message) == 2 and not verdict.missing and content in text:
            continue
        parts = list(_parts_of(message, turn, text, verdict))
        if parts and not any(kept or _some_calls(what, turn, verdict) for what, kept in parts):
            emptied.append(turn)
        for what in (what for what, kept in parts if not kept):
            is_aside = what == ANSWER and "tool_calls" in message
            if turn in trained or not (what == REASONING or is_aside):
                name = f"{what} beside tool calls" if is_aside else what
                may_be_kept = turn in trained and (turn, what) not in verdict.never_written
                losses.append(Loss(f"{name} {_DROPPED}", turn=turn if may_be_kept else None))
    losses += [
        Loss(
            f"{what} not trained: outside the template's generation tags",
            "Pass a --chat-template whose tags take in the whole turn",
        )
        for turn, what in verdict.outside_tags
        if turn in trained
    ]
    if verdict.unended_turn in trained:
        losses.append(NO_END)
    return tuple(dict.fromkeys(losses)), emptied


def _parts_of(
    message: Message, turn: int, text: str, verdict: Verdict
) -> Iterator[tuple[str, bool]]:
    """What an assistant's message holds, and whether the text has all of each.

    The verdict says what becomes of a field. What a template does with the tags within a text, as
    when it keeps only what follows the last </think>, shows only in the chat's own render.
    """
    for what, run in _runs(message.get("content", "")):
        yield what, run in text and (turn, what) not in verdict.missing
    if "reasoning_content" in message:
        yield REASONING, (turn, REASONING) not in verdict.missing
    if PYTHON_CALLS in message and str(message[PYTHON_CALLS]) in text:
        yield CALLS, True
    elif "tool_calls" in message or PYTHON_CALLS in message:
        yield CALLS, _some_calls(CALLS, turn, verdict) and (turn, CALLS) not in verdict.missing


def _some_calls(what: str, turn: int, verdict: Verdict) -> bool:
    """A template may write only the first of a turn's calls."""
    return what == CALLS and turn in verdict.calling_turns


def _runs(content: str) -> list[tuple[str, str]]:
    """'<think>a</think> b' -> [(REASONING, 'a'), (ANSWER, 'b')]"""
    parts, runs = TAG.split(content), []
    for index in range(0, len(parts), 2):
        closed = index + 1 < len(parts) and parts[index + 1].lower() in ("</think>", "[/think]")
        if run := parts[index].strip():
            runs.append((REASONING if closed else ANSWER, run))
    return runs
