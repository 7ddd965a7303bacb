"""`--train-on each`: a chat up to each of its trained turns, as the model sees it at inference.

q1 A1 q2 A2   ->   q1 A1,   q1 a1 q2 A2        (capitals are trained)
"""

from itertools import pairwise

from packprep.formats.statistics import NOT_READ
from packprep.pipeline.shapes.example import Chat, Example

LEFT_OVER = f"what follows the last trained turn {NOT_READ}, since no sequence needs it"


def split_turns(example: Example) -> None:
    (chat,) = example.sides
    assert isinstance(chat, Chat)
    marked = zip(chat.messages, chat.trainable, strict=True)
    ends = [i + 1 for i, (own, mark) in enumerate(marked) if mark and own["role"] == "assistant"]
    if not ends:
        return
    example.sides = tuple(
        Chat(chat.messages[:end], [False] * start + chat.trainable[start:end], chat.tools)
        for start, end in pairwise([0, *ends])
    )
    if ends[-1] < len(chat.messages):
        example.notes = [*example.notes, LEFT_OVER]
