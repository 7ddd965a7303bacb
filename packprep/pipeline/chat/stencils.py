"""Renders chats without running the template on each.

The template runs once for each outline, on blanks in place of the words. That gives a stencil,
and the assumptions under which filling it in gives just what the template would:

    <{{ m.role }}>{{ m.content|trim }}<eos>
    -> <user>_<eos><assistant>_<eos>, if no content starts or ends with white space
"""

from collections import Counter
from dataclasses import replace
from itertools import accumulate
from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.chat.blank_sandbox import BlankSandbox
from packprep.pipeline.chat.blanks import (
    BLANK,
    Assumptions,
    Blanked,
    Peek,
    filled_in,
    number_of,
    outline_of,
)
from packprep.pipeline.chat.literals import TypedControls, to_json
from packprep.pipeline.chat.losses import find_losses
from packprep.pipeline.chat.outlines import Outline
from packprep.pipeline.chat.rendered import Rendered, choose_turns, trained_turns
from packprep.pipeline.chat.sandbox import BASE_LIMIT
from packprep.pipeline.chat.tool_text import without_repeats
from packprep.pipeline.chat.turn_finder import TurnFinder, Verdict
from packprep.pipeline.shapes.example import Chat

# Making a stencil takes as long as several renders, so rare outlines get none.
RENDERS_FIRST = 8
_MOST_KEPT = 4096
# After so many more failures than successes, outlines of that sort are no longer tried.
_PATIENCE = 16
_NOT_JSON = (ValueError, TypeError, RecursionError)


class Stencil:
    def __init__(self, blanked: Rendered, assumed: Assumptions, control: TypedControls) -> None:
        self._control, self._blanked, self._derived = control, blanked, assumed.derived
        self._edges = [
            (number, place, characters)
            for place, never in ((0, assumed.never_first), (-1, assumed.never_last))
            for number, characters in never.items()
        ]
        self._holds = [(n, part) for n, parts in assumed.never_holds.items() for part in parts]
        self._suspects = {part[0] for _, part in self._holds} | control.initials
        self._parts = BLANK.split(blanked.text)
        self._order = list(map(number_of, self._parts[1::2]))
        # A place is known by the blanks before it, and the other characters before it.
        blanks = [len(BLANK.findall(blanked.text, 0, place)) for place in blanked.places]
        self._anchors = [(n, place - n) for n, place in zip(blanks, blanked.places, strict=True)]
        # If the template leaves something out, what is lost must be found for each chat.
        self.lossy: Verdict | None = None

    def fill(self, texts: list[str], values: list[Any]) -> Rendered | None:
        """None if they break an assumption, or hold a control token."""
        try:
            if values and self._control.occur_in_json(to_json(values)):
                return None
            for function, argument in self._derived:
                texts.append(function(filled_in(argument, texts, values)))
            joined = "\0".join(texts)
            if not joined.isascii():
                joined.encode()  # Half of a surrogate pair is no text.
        except _NOT_JSON:
            return None
        for number, place, never in self._edges:
            if texts[number][place] in never:
                return None
        if any(map(joined.__contains__, self._suspects)) and (
            self._control.occur_in(joined) or any(part in texts[n] for n, part in self._holds)
        ):
            return None
        parts = self._parts.copy()
        parts[1::2] = written = [texts[number] for number in self._order]
        filled = [0, *accumulate(map(len, written))]
        # A longer chat goes through the template, whose limits grow with it.
        if filled[-1] + len(self._blanked.text) > BASE_LIMIT:
            return None
        places = [filled[blanks] + others for blanks, others in self._anchors]
        return Rendered("".join(parts), places, self._blanked.span_count, [], self._blanked.notes)


class Stencils:
    """For chats with tools, or for those without. Whether one is used never changes a result."""

    def __init__(self, finder: TurnFinder, control: TypedControls) -> None:
        self._finder, self._control = finder, control
        template = finder.dialect.template
        self._sandbox = BlankSandbox(template.sandbox.date)
        self._template = template.copy_into(self._sandbox)
        self._stencils: dict[tuple[Any, ...], Stencil | None] = {}
        self._seen: Counter[tuple[Any, ...]] = Counter()
        # For outlines with values, by whether they are spelled out
        self._patience = [_PATIENCE, _PATIENCE]

    def render(self, chat: Chat, train_on: str, spelled: bool = False) -> Rendered | None:
        """None if the chat must go through the template."""
        if self._patience[spelled] <= 0 and (spelled or chat.tools):
            return None if spelled else self.render(chat, train_on, True)
        try:
            outline = Outline(chat, spelled)
        except Peek:
            return None
        key = (train_on, outline.key, *chat.trainable)
        if (stencil := self._stencils.get(key)) is None:
            if key not in self._stencils and not self._is_made(key, chat, outline, spelled):
                return None
            if (stencil := self._stencils[key]) is None:
                # The template may look inside the tools or the arguments.
                return self.render(chat, train_on, True) if outline.values and not spelled else None
        rendered = stencil.fill(outline.texts, outline.values)
        if rendered and stencil.lossy:
            trained = trained_turns(chat, train_on)
            rendered.losses, emptied = find_losses(rendered.text, chat, stencil.lossy, trained)
            return None if emptied else rendered
        return rendered

    def _is_made(self, key: tuple[Any, ...], chat: Chat, outline: Outline, spelled: bool) -> bool:
        """Makes the stencil, or finds that there can be none, once its outline is common."""
        if len(self._seen) > _MOST_KEPT:
            self._seen.clear()
            self._stencils.clear()
        self._seen[key] += 1
        if self._seen[key] <= RENDERS_FIRST or any(own not in (0, 1) for own in chat.trainable):
            return False
        try:
            # Roles, keys and spelled tools are checked here alone.
            if self._control.occur_in_json(to_json((chat.messages, chat.tools))):
                return False
            self._stencils[key] = self._make(chat, outline, key[0])
        except (Peek, RecordError, *_NOT_JSON):
            self._stencils[key] = None
        if spelled or outline.values:
            self._patience[spelled] += 1 if self._stencils[key] else -1
        return True

    def _make(self, real: Chat, outline: Outline, train_on: str) -> Stencil:
        assumed = self._sandbox.assumptions = Assumptions(len(outline.texts))
        chat = outline.with_blanks(real, assumed)
        if without_repeats(chat, self._template) is not chat:
            raise Peek
        trace = self._template.render(self._finder.dialect.adapt(chat.messages), chat.tools, 0)
        # The search for turns also reads the text, and adds its own assumptions.
        text: Any = Blanked(trace.text, assumed)
        turns, verdict = self._finder.find_turns(
            replace(trace, text=text), chat.messages, chat.tools, None
        )
        blanked = choose_turns(trace.text, chat, turns, verdict, train_on)
        stencil = Stencil(blanked, assumed, self._control)
        answers = [m.get("content", "") for m in chat.messages if m["role"] == "assistant"]
        whole = all(outline_of(answer) in trace.text for answer in answers)
        if not whole or verdict.lossy:
            stencil.lossy = verdict
        return stencil
