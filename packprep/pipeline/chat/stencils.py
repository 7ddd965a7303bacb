"""Renders plain chats without running the template on each.

The template runs once for each order of roles, on blanks in place of the contents. That gives a
stencil, and the assumptions under which filling it in gives just what the template would:

    <{{ m.role }}>{{ m.content|trim }}<eos>
    -> <user>_<eos><assistant>_<eos>, if no content starts or ends with white space
"""

from collections import Counter
from dataclasses import replace
from itertools import accumulate
from operator import itemgetter
from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.chat.blank_sandbox import BlankSandbox
from packprep.pipeline.chat.blanks import (
    BLANK,
    FIRST_BLANK,
    MOST_BLANKS,
    Assumptions,
    Blanked,
    Peek,
)
from packprep.pipeline.chat.literals import TypedControls, to_json
from packprep.pipeline.chat.rendered import Rendered, choose_turns
from packprep.pipeline.chat.turn_finder import TurnFinder
from packprep.pipeline.shapes.example import Chat

# Making a stencil takes as long as several renders, so rare orders of roles get none.
RENDERS_FIRST = 8
_MOST_KEPT = 4096
# A longer chat goes through the template, whose limit of memory grows with it.
_LONGEST_FILLED = 1 << 22
_role, _content = itemgetter("role"), itemgetter("content")


class Stencil:
    def __init__(self, blanked: Rendered, assumed: Assumptions, control: TypedControls) -> None:
        self._assumed, self._control, self._blanked = assumed, control, blanked
        self._suspects = {part[0] for part in assumed.never_holds} | control.prefixes.keys()
        self._parts = BLANK.split(blanked.text)
        self._order = [ord(blank) - FIRST_BLANK for blank in self._parts[1::2]]
        # A place is known by the blanks before it, and the other characters before it.
        blanks = [len(BLANK.findall(blanked.text, 0, place)) for place in blanked.places]
        self._anchors = [(n, place - n) for n, place in zip(blanks, blanked.places, strict=True)]

    def fill(self, contents: list[Any]) -> Rendered | None:
        """None if the contents break an assumption, or hold a control token."""
        first, last = self._assumed.never_first, self._assumed.never_last
        for content in contents:
            if not content or content[0] in first or content[-1] in last:
                return None
            for suspect in self._suspects:
                if suspect in content and self._holds_markup(content):
                    return None
        parts = self._parts.copy()
        parts[1::2] = written = [contents[number] for number in self._order]
        filled = [0, *accumulate(map(len, written))]
        if filled[-1] > _LONGEST_FILLED:
            return None
        places = [filled[blanks] + others for blanks, others in self._anchors]
        return Rendered("".join(parts), places, self._blanked.span_count, [], self._blanked.notes)

    def _holds_markup(self, content: str) -> bool:
        holds = any(map(content.__contains__, self._assumed.never_holds))
        return holds or self._control.occur_in(content)


class Stencils:
    """For chats without tools. Whether one is used never changes a result."""

    def __init__(self, finder: TurnFinder, control: TypedControls) -> None:
        self._finder, self._control = finder, control
        template = finder.dialect.template
        self._sandbox = BlankSandbox(template.sandbox.date)
        self._template = template.copy_into(self._sandbox)
        self._stencils: dict[tuple[Any, ...], Stencil | None] = {}
        self._seen: Counter[tuple[Any, ...]] = Counter()

    def render(self, chat: Chat, train_on: str) -> Rendered | None:
        """None if the chat must go through the template."""
        messages = chat.messages
        if sum(map(len, messages)) != 2 * len(messages):
            return None
        roles = list(map(_role, messages))
        key = (train_on, *roles, *chat.trainable)
        if key not in self._stencils:
            if len(self._seen) > _MOST_KEPT:
                self._seen.clear()
                self._stencils.clear()
            self._seen[key] += 1
            if self._seen[key] <= RENDERS_FIRST:
                return None
            self._stencils[key] = self._make(roles, chat.trainable, train_on)
        stencil = self._stencils[key]
        try:
            return stencil.fill(list(map(_content, messages))) if stencil else None
        except KeyError:  # A message of calls alone
            return None

    def _make(self, roles: list[str], trainable: list[Any], train_on: str) -> Stencil | None:
        if len(roles) > MOST_BLANKS or self._control.occur_in_json(to_json(roles)):
            return None
        # Results may carry tags that have to go, and the pieces of a message must be looked for.
        if "tool" in roles or any(own not in (0, 1) for own in trainable):
            return None
        assumed = self._sandbox.assumptions = Assumptions()
        messages = [{"role": role, "content": assumed.blank(i)} for i, role in enumerate(roles)]
        try:
            trace = self._template.render(self._finder.dialect.adapt(messages), None, 0)
            # The search for turns also reads the text, and adds its own assumptions.
            text: Any = Blanked(trace.text, assumed)
            turns, verdict = self._finder.find_turns(
                replace(trace, text=text), messages, None, None
            )
            blanked = choose_turns(trace.text, Chat(messages, trainable), turns, verdict, train_on)
        except (Peek, RecordError):
            return None
        return Stencil(blanked, assumed, self._control)
