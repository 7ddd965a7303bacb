"""Gives each image that a record lists its place in the text.

<image>, or the model's own mark    the next image
<image2>                            the second image, where it is first mentioned
no mark at all                      all the images, before the first question
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

from packprep.errors import RecordError
from packprep.pipeline.shapes.example import Chat, Completion, Example, Partly
from packprep.pipeline.shapes.images import STAND_IN, stand_in

SPARE_MARKS = "several numbered marks for one image: it stands at the first, and the rest stay text"
_NUMBERED = re.compile(r"<image[ _]?(\d{1,4})>")
# (start, end, what goes there), in order
Edits = Sequence[tuple[int, int, str]]


def splice(text: str, edits: Edits) -> tuple[str, Callable[[int], int]]:
    """The edited text, and what takes a place in the old text to the new one."""
    ends = [end for _, end, _ in edits]
    kept = [text[a:b] for a, b in zip([0, *ends], [*(e[0] for e in edits), None], strict=True)]
    edited = "".join(old + new for old, (_, _, new) in zip(kept, edits, strict=False)) + kept[-1]
    growth = [0, *accumulate(len(new) - (end - start) for start, end, new in edits)]
    return edited, lambda place: place + growth[bisect_right(ends, place)]


def texts_of(side: Chat | Completion) -> list[str]:
    if isinstance(side, Completion):
        return [side.prompt, side.completion]
    return [message.get("content", "") for message in side.messages]


class ImageMarks:
    def __init__(self, before: str, mark: str, after: str) -> None:
        """The model's own mark, and what its template writes around it."""
        own = f"(?:{re.escape(before)})?{re.escape(mark)}(?:{re.escape(after)})?"
        self._pattern = re.compile(f"{re.escape(stand_in(None))}|<image>|{own}")

    def place(self, example: Example) -> list[str]:
        """Numbers every stand-in of the example. Returns remarks on it."""
        listed = [stand_in(len(example.images) + n) for n in range(len(example.listed_images))]
        example.images = [*example.images, *example.listed_images]
        sides, notes = [], set[str]()
        for side in example.sides:
            edits = self._edits(side, listed, notes)
            sides.append(_edited(side, edits) if any(edits) else side)
        example.sides = tuple(sides)
        return list(notes)

    def _edits(self, side: Chat | Completion, listed: list[str], notes: set[str]) -> list[Edits]:
        """For each of the side's texts"""
        texts = texts_of(side)
        edits: list[list[tuple[int, int, str]]] = [[] for _ in texts]
        marks = [(i, m) for i, text in enumerate(texts) for m in self._pattern.finditer(text)]
        roles = [m["role"] for m in side.messages] if isinstance(side, Chat) else ["user"]
        if marks:
            if len(marks) != len(listed):
                raise _mismatch(f"{len(marks)} mark(s) such as <image>", len(listed))
            for (i, mark), own in zip(marks, listed, strict=True):
                edits[i].append((*mark.span(), own))
            return list(edits)
        # Beside images that have their places, a numbered mark only refers to one.
        asking = [i for i, role in enumerate(roles) if role != "assistant"]
        firsts: dict[int, tuple[int, re.Match[str]]] = {}
        for i in asking if listed or not any(map(STAND_IN.search, texts)) else ():
            for mark in _NUMBERED.finditer(texts[i]):
                firsts.setdefault(int(mark[1]), (i, mark))
        if len(listed) == 1 and len(firsts) > 1:  # As in MATH-Vision, one file holds all figures.
            firsts = {1: next(iter(firsts.values()))}
            notes.add(SPARE_MARKS)
        if firsts and sorted(firsts) != list(range(1, len(listed) + 1)):
            raise _mismatch(", ".join(mark[0] for _, mark in firsts.values()), len(listed))
        for number, (i, mark) in firsts.items():
            edits[i].append((*mark.span(), listed[number - 1]))
        if listed and not firsts:
            if "user" not in roles:
                raise _mismatch("neither a mark nor a user's message", len(listed))
            edits[roles.index("user")].append((0, 0, "".join(listed)))
        return list(edits)


def _mismatch(found: str, listed: int) -> RecordError:
    return RecordError(
        f"its text has {found}, but the record lists {listed} image(s); give one mark for each "
        "image, or name their column with --field images=COLUMN"
    )


def _edited(side: Chat | Completion, edits: list[Edits]) -> Chat | Completion:
    spliced = [splice(text, own) for text, own in zip(texts_of(side), edits, strict=True)]
    if isinstance(side, Completion):
        (prompt, _), (completion, _) = spliced
        return Completion(prompt, completion)
    # The sides of a pair share their prompt's messages, so those are copied.
    chat = replace(side, messages=side.messages.copy(), trainable=side.trainable.copy())
    for i, (text, move) in enumerate(spliced):
        if edits[i]:
            chat.messages[i] = chat.messages[i] | {"content": text}
            if isinstance(own := chat.trainable[i], Partly):
                moved = (
                    p._replace(start=move(p.start), end=move(p.end)) if p.key == "content" else p
                    for p in own.exceptions
                )
                chat.trainable[i] = replace(own, exceptions=tuple(moved))
    return chat
