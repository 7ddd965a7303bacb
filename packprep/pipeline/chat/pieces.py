"""Finds where pieces of messages lie in the text, whatever the template strips or moves.

Each run of text within a piece is put between two unique words, and the chat is rendered again:

    <think>Cow.</think> No, cod.   ->   <think>zq0qzCow.zq1qz</think> No, cod.
"""

# ruff: noqa: RUF071 (these are not paths)

import re
from contextlib import suppress
from os.path import commonprefix

from packprep.errors import RecordError
from packprep.pipeline.chat.dialect import Dialect
from packprep.pipeline.chat.losses import TAG
from packprep.pipeline.chat.ranges import TextRange
from packprep.pipeline.chat.template import TemplateFailure
from packprep.pipeline.shapes.example import Chat, Piece

_WORD = re.compile(r"zq(\d+)qz")
_TWINS = {"reasoning_content": ("reasoning_content", "thinking", "reasoning")}


def locate(
    dialect: Dialect, chat: Chat, pieces: list[tuple[int, Piece]], text: str, size: int
) -> list[list[TextRange]]:
    """For each piece, given with its message's index: the ranges of `text` that come from it."""
    runs = [
        (number, index, piece, start, end)
        for number, (index, piece) in enumerate(pieces)
        for start, end in _runs(chat.messages[index][piece.key], piece)
    ]
    messages = [dict(message) for message in chat.messages]
    # From the end, so that a word does not move the runs that are still to come.
    for run, (_, index, piece, start, end) in sorted(enumerate(runs), key=lambda own: -own[1][3]):
        old = messages[index][piece.key]
        new = f"{old[:start]}zq{2 * run}qz{old[start:end]}zq{2 * run + 1}qz{old[end:]}"
        for key in messages[index].keys() & _TWINS.get(piece.key, (piece.key,)):
            messages[index][key] = new
    parts: list[str] = []
    with suppress(TemplateFailure):
        parts = _WORD.split(dialect.render(messages, chat.tools, size + 20 * len(runs)).text)
    if "".join(parts[::2]) != text:
        raise RecordError(
            "the chat template rewrites a message that is trained in part, so the parts cannot "
            "be found; mark whole messages, or pass another template with --chat-template FILE"
        )

    found: list[list[TextRange]] = [[] for _ in pieces]
    at = 0
    for before, word in zip(parts[::2], parts[1::2], strict=False):
        at += len(before)
        if int(word) % 2 == 0:
            number, index, piece, start, _ = runs[int(word) // 2]
            source = chat.messages[index][piece.key]
            # The tags and white space around a run are the piece's as far as they came through.
            lead = commonprefix([source[piece.start : start][::-1], text[:at][::-1]])
            rest = commonprefix([source[start : piece.end], text[at:]])
            found[number].append((at - len(lead), at + len(rest)))
    return found


def _runs(source: str, piece: Piece) -> list[TextRange]:
    """The piece's text between tags, without the white space at its ends."""
    blanked = TAG.sub(lambda tag: "\0" * len(tag[0]), source)
    pattern = re.compile(r"[^\s\0](?:[^\0]*[^\s\0])?")
    return [run.span() for run in pattern.finditer(blanked, piece.start, piece.end)]
