"""Divides a chat into sequences, each of which is the chat up to one of its turns.

Many templates drop a turn's reasoning once another question follows it. Such a turn is trained in
a sequence that ends before that question, and is only history in the later ones:

    q1 A1 q2 A2   ->   q1 A1,   q1 a1 q2 A2        (capitals are trained)
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise

from packprep.pipeline.chat.rendered import Rendered
from packprep.pipeline.chat.template import TemplateFailure
from packprep.pipeline.shapes.example import Chat

Render = Callable[[Chat], Rendered]


def one_for_each_turn(chat: Chat, render: Render) -> list[Rendered]:
    """As `--train-on each` asks."""
    trained = [index + 1 for index, mark in enumerate(chat.trainable) if mark]
    if not trained:
        return [render(chat)]
    ends = {end for end in trained if chat.messages[end - 1]["role"] == "assistant"}
    edges = sorted({0, *ends, trained[-1]})
    return _with_targets([_render_part(chat, *part, render) for part in pairwise(edges)])


def as_few_as_keep_every_turn(chat: Chat, whole: Rendered, render: Render) -> list[Rendered]:
    """Works back from the end, and cuts only where a shorter sequence keeps more of a turn."""
    later = []
    end, current = len(chat.messages), whole
    while cut := _latest_cut(chat, end, current, render):
        start, current = cut
        if any(chat.trainable[start:end]):
            later.append(_render_part(chat, start, end, render))
        end = start
    return _with_targets([current, *reversed(later)])


def _latest_cut(
    chat: Chat, end: int, current: Rendered, render: Render
) -> tuple[int, Rendered] | None:
    """Where to end the sequence before this one, with its render. `current` goes up to `end`."""
    replies = [i for i, message in enumerate(chat.messages) if message["role"] == "assistant"]
    lossy_turns = {loss.turn for loss in current.losses if loss.turn is not None}
    for turn in sorted(lossy_turns, reverse=True):
        cuts = []
        # The longer is tried first, since it shows the turn's reasoning to the steps that follow.
        for cut in dict.fromkeys([_end_of_reply(chat, replies[turn]), replies[turn] + 1]):
            if cut < end:
                with suppress(TemplateFailure):
                    cuts.append((cut, _render_part(chat, 0, cut, render)))
        better = [c for c in cuts if _count(c[1], turn, turn) < _count(current, turn, turn)]
        if better:
            return min(better, key=lambda candidate: _count(candidate[1], 0, turn))
    return None


def _end_of_reply(chat: Chat, start: int) -> int:
    """The index after the last trained turn that comes before the user speaks again."""
    end = start + 1
    for index in range(end, len(chat.messages)):
        role = chat.messages[index]["role"]
        if role == "user":
            break
        if role == "assistant" and chat.trainable[index]:
            end = index + 1
    return end


def _count(rendered: Rendered, first_turn: int, last_turn: int) -> int:
    """The number of losses in those turns."""
    return sum(loss.turn in range(first_turn, last_turn + 1) for loss in rendered.losses)


def _render_part(chat: Chat, start: int, end: int, render: Render) -> Rendered:
    """The chat up to `end`, trained from `start`."""
    trainable = [False] * start + chat.trainable[start:end]
    rendered = render(Chat(chat.messages[:end], trainable, chat.tools))
    rendered.message_count = end
    return rendered


def _with_targets(sequences: list[Rendered]) -> list[Rendered]:
    """Leaves out those in which the template left nothing to train, but not their losses."""
    kept = [sequence for sequence in sequences if sequence.span_count] or sequences[-1:]
    if len(kept) < len(sequences):
        kept[0].losses = tuple(loss for sequence in sequences for loss in sequence.losses)
    return kept
