"""A cache that renders most chats without running the template. It never changes a result.

Chats that differ only in their words have the same layout. For a common layout, the template is run
once on a chat with blanks in place of the words (see blanks.py), and its spans are found as usual.
That gives a stencil, and the assumptions under which filling it in gives what the template would:

    template   <{{ m.role }}>{{ m.content|trim }}<eos>
    stencil    <user>_<eos><assistant>_<eos>, if no content starts or ends with white space

A chat still goes through the template in these cases:

    Renderer._render_chat    the file has images, or the chat's variables list prose that is new
    _deserves_stencil        its layout is still rare, or a message has a weight other than 0 or 1
    NeedsRealText            the template, or the search for turns, needs the real words
    Stencil.fill             its words break an assumption, hold a control token or are very long
"""

import marshal
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, count
from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.chat.blanks import (
    BLANK,
    Assumptions,
    BlankSandbox,
    BlankText,
    BlankValue,
    NeedsRealText,
    blank_number,
    fill_in,
    raw_text,
)
from packprep.pipeline.chat.contents import TypedTokens, find_omissions, to_json
from packprep.pipeline.chat.probes import without_repeated_tool_text
from packprep.pipeline.chat.spans import RenderedText, choose_spans, trained_turns
from packprep.pipeline.chat.template import BASE_LIMIT, ChatTemplate
from packprep.pipeline.chat.turns import ProbeFindings, TurnFinder
from packprep.pipeline.records.example import Chat, Message
from packprep.pipeline.records.forms import MESSAGE_TOOLS_KEY, PYTHON_CALLS_KEY

# Making a stencil takes as long as several renders, so a layout gets one only after this many.
RENDERS_BEFORE_STENCIL = 8
_MOST_LAYOUTS = 4096
# A sort of layout is no longer tried once it has failed this many more times than it has worked.
_MOST_FAILURES = 16
_JSON_ERRORS = (ValueError, TypeError, RecursionError)


class StencilCache:
    """The stencils of one template, under the `variables` of a record."""

    def __init__(
        self, turn_finder: TurnFinder, variables: dict[str, Any], typed_tokens: TypedTokens
    ) -> None:
        self._turn_finder = turn_finder
        self._variables = variables
        self._typed_tokens = typed_tokens
        # None stands for a layout that can have no stencil.
        self._stencils: dict[tuple[Any, ...], Stencil | None] = {}
        self._sightings: Counter[tuple[Any, ...]] = Counter()
        # Layouts with tools or calls are counted here, by whether they are detailed.
        self._failures = {False: 0, True: 0}

    def render(self, chat: Chat, train_on: str, detailed: bool = False) -> RenderedText | None:
        """Returns what the template would give, or None if it has to be run."""
        if self._failures[detailed] >= _MOST_FAILURES and (detailed or chat.tools):
            return None if detailed else self.render(chat, train_on, detailed=True)
        try:
            layout = ChatLayout(chat, detailed)
        except NeedsRealText:
            return None

        key = (train_on, layout.key, *chat.trainable)
        stencil = self._stencils.get(key)
        if stencil is None:
            if key not in self._stencils:
                if not self._deserves_stencil(key, chat):
                    return None
                stencil = self._stencils[key] = self._try_to_make(chat, layout, train_on)
                if detailed or layout.values:
                    self._failures[detailed] += -1 if stencil else 1
            if stencil is None:
                # The template may look inside the tools or the arguments.
                may_need_detail = layout.values and not detailed
                return self.render(chat, train_on, detailed=True) if may_need_detail else None

        rendered = stencil.fill(layout.texts, layout.values)
        if rendered and stencil.findings_to_check:
            trained = trained_turns(chat, train_on)
            rendered.omissions, emptied_turns = find_omissions(
                rendered.text, chat, stencil.findings_to_check, trained
            )
            if emptied_turns:
                return None
        return rendered

    def _deserves_stencil(self, key: tuple[Any, ...], chat: Chat) -> bool:
        """Counts the layout, and tells whether to make its stencil now, from this chat."""
        if len(self._sightings) > _MOST_LAYOUTS:
            self._sightings.clear()
            self._stencils.clear()
        self._sightings[key] += 1
        is_common = self._sightings[key] > RENDERS_BEFORE_STENCIL
        if not is_common or any(weight not in (0, 1) for weight in chat.trainable):
            return False
        try:
            # Filling in checks only the words, so the roles, keys and tools are checked here.
            return not self._typed_tokens.occur_in_json(to_json((chat.messages, chat.tools)))
        except _JSON_ERRORS:
            return False

    @cached_property
    def _sandbox(self) -> BlankSandbox:
        """This waits for the first stencil, since variables may well differ in every record."""
        return BlankSandbox(self._turn_finder.template.jinja.sandbox.date)

    @cached_property
    def _template(self) -> ChatTemplate:
        jinja = self._turn_finder.template.jinja
        return jinja.copy_into(self._sandbox).with_variables(self._variables)

    def _try_to_make(self, chat: Chat, layout: "ChatLayout", train_on: str) -> "Stencil | None":
        """Takes the steps of `Renderer._run_template` on a chat of blanks."""
        assumptions = self._sandbox.assumptions = Assumptions(len(layout.texts))
        try:
            blank_chat = layout.blank_chat(chat, assumptions)
            if without_repeated_tool_text(blank_chat, self._template) is not blank_chat:
                return None
            messages = self._turn_finder.template.adapt(blank_chat.messages)
            output = self._template.render(messages, blank_chat.tools, chat_bytes=0)
            # The search for turns reads the text too, and so adds to the assumptions.
            blank_text: Any = BlankText(output.text, assumptions)
            blank_output = replace(output, text=blank_text)
            turns, findings = self._turn_finder.find(blank_chat, blank_output, chat_bytes=None)
            rendered = choose_spans(output.text, blank_chat, turns, findings, train_on)
        except (NeedsRealText, RecordError, *_JSON_ERRORS):
            return None

        stencil = Stencil(rendered, assumptions, self._typed_tokens)
        answers = [m.get("content", "") for m in blank_chat.messages if m["role"] == "assistant"]
        if findings.has_omissions or any(raw_text(text) not in output.text for text in answers):
            stencil.findings_to_check = findings
        return stencil


class Stencil:
    """A rendered chat of blanks, and the assumptions about what may fill them."""

    def __init__(
        self, rendered: RenderedText, assumptions: Assumptions, typed_tokens: TypedTokens
    ) -> None:
        self._rendered = rendered
        self._typed_tokens = typed_tokens
        self._derived = assumptions.derived
        # Each entry is a blank's number, 0 or -1, and the characters that may not stand there.
        self._forbidden_edges = [(n, 0, chars) for n, chars in assumptions.never_first.items()]
        self._forbidden_edges += [(n, -1, chars) for n, chars in assumptions.never_last.items()]
        self._forbidden_parts = [
            (number, part) for number, parts in assumptions.never_holds.items() for part in parts
        ]
        # A text without any of these characters holds no forbidden part and no control token.
        self._initials = {part[0] for _, part in self._forbidden_parts} | typed_tokens.initials

        # Every second part is a blank.
        self._parts = BLANK.split(rendered.text)
        self._blank_numbers = [blank_number(blank) for blank in self._parts[1::2]]
        # A place is kept as the number of blanks before it, and that of other characters.
        self._places = []
        for place in rendered.places:
            blanks_before = len(BLANK.findall(rendered.text, 0, place))
            self._places.append((blanks_before, place - blanks_before))
        # If the template leaves something out, each chat's omissions must be found with these.
        self.findings_to_check: ProbeFindings | None = None

    def fill(self, texts: list[str], values: list[Any]) -> RenderedText | None:
        """Fills in a chat's words, unless they break an assumption or hold a control token.

        This runs for nearly every chat of a build, so it is one function, and written for speed.
        """
        try:
            if values and self._typed_tokens.occur_in_json(to_json(values)):
                return None
            for function, argument in self._derived:
                texts.append(function(fill_in(argument, texts, values)))
            all_texts = "\0".join(texts)
            if not all_texts.isascii():
                all_texts.encode()  # This raises on half of a surrogate pair, which is no text.
        except _JSON_ERRORS:
            return None
        for number, edge, forbidden in self._forbidden_edges:
            if texts[number][edge] in forbidden:
                return None
        if any(map(all_texts.__contains__, self._initials)) and (
            self._typed_tokens.occur_in(all_texts)
            or any(part in texts[number] for number, part in self._forbidden_parts)
        ):
            return None

        fillings = [texts[number] for number in self._blank_numbers]
        filled_before = [0, *accumulate(map(len, fillings))]
        blank = self._rendered
        if filled_before[-1] + len(blank.text) > BASE_LIMIT:
            return None  # So long a chat goes through the template, whose limits grow with it.
        parts = self._parts.copy()
        parts[1::2] = fillings
        places = [filled_before[blanks] + others for blanks, others in self._places]
        return RenderedText("".join(parts), places, blank.span_count, [], blank.notes)


# In a layout, each of these stands for the next of the texts, and only a gap shows it. They are
# halves of surrogate pairs, which valid text never holds.
_GAP, _HIDDEN = "\ud800", "\ud801"
_THINK_START, _THINK_END = "<think>", "</think>"
# This much of the white space at each end of a text is part of the layout.
_LONGEST_EDGE = 4


class ChatLayout:
    """Takes a chat apart into its words (`texts` and `values`) and all the rest (`key`).

        {"role": "assistant", "content": "<think>\\nHm.\\n</think>No."}
        -> the layout "<think>\\n_\\n</think>_", and the texts "Hm." and "No."

    A tool, and the arguments of a call, are each taken out as one value. In a `detailed` layout the
    tools and the arguments' names stay, so that a template may look at them.

    Within the key, a value is described by one of:

        a string               a text, with a gap for each of its words
        a type                 a value of that type, which was taken out whole
        bytes                  exactly this value, marshalled
        (list, item, ...)      a list
        (dict, key, item, ...) a dict
    """

    __slots__ = ("_detailed", "key", "texts", "values")

    def __init__(self, chat: Chat, detailed: bool) -> None:
        self._detailed = detailed
        self.texts: list[str] = []
        self.values: list[Any] = []
        messages: list[Any] = []
        for message in chat.messages:
            content = message.get("content")
            # Nearly every message is just a role and a text, and is described by its role alone.
            # Looking for one character first is many times quicker than looking for the tag.
            if content and len(message) == 2 and not ("<" in content and _THINK_END in content):
                messages.append(message["role"])
                self.texts.append(content)
            else:
                messages.append(self._describe_message(message))
        tools: Any = None
        if chat.tools is not None and detailed:
            tools = _marshalled(chat.tools)
        elif chat.tools is not None:
            tools = (list, *map(self._describe_value, chat.tools))
        self.key = (tools, *messages)

    def blank_chat(self, chat: Chat, assumptions: Assumptions) -> Chat:
        """Returns the chat with blanks for its words, numbered as `texts` and `values` are."""
        text_numbers, value_numbers = count(), count()
        tools, *described = self.key
        messages = []
        for message in described:
            if isinstance(message, str):
                message = (dict, "role", message, "content", _GAP)
            messages.append(_build(message, assumptions, text_numbers, value_numbers))
        if tools is not None:
            tools = _build(tools, assumptions, text_numbers, value_numbers)
        return Chat(messages, chat.trainable, tools)

    def _describe_message(self, message: Message) -> tuple[Any, ...]:
        parts: list[Any] = [dict]
        for key, value in message.items():
            if key == "role":
                parts += key, value
            elif key == "tool_calls" and type(value) is list:
                parts += key, (list, *map(self._describe_call, value))
            elif type(value) is not str or key in (MESSAGE_TOOLS_KEY, PYTHON_CALLS_KEY):
                raise NeedsRealText
            else:
                parts += key, self._describe_text(value) if value else ""
        return tuple(parts)

    def _describe_call(self, call: dict[str, Any]) -> tuple[Any, ...]:
        """Every call has the same keys, in the order in which the parser of records puts them."""
        call_id = ("id", self._describe_value(call["id"])) if "id" in call else ()
        name = self._describe_value(call["function"]["name"])
        arguments = call["function"]["arguments"]
        if self._detailed:
            parts: list[Any] = [dict]
            for key, value in arguments.items():
                if type(key) is not str:
                    raise NeedsRealText
                parts += key, self._describe_value(value)
            described = tuple(parts)
        else:
            described = self._describe_value(arguments)
        function = (dict, "name", name, "arguments", described)
        return dict, *call_id, "type", "function", "function", function

    def _describe_value(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            if not value:
                return ""
            self.texts.append(value)
            return _GAP
        if value and kind in (dict, list, int, float):
            self.values.append(value)
            return kind
        return _marshalled(value)

    def _describe_text(self, text: str) -> str:
        """Templates strip white space and act on the tags of reasoning, so those are layout."""
        self.texts.append(text)
        if not (text[0].isspace() or text[-1].isspace() or _THINK_END in text):
            return _GAP
        # The whole text stays among the texts, hidden, as a control token may lie across its parts.
        reasoning, end_tag, answer = text.partition(_THINK_END)
        start_tag = _THINK_START if reasoning.startswith(_THINK_START) else ""
        reasoning = self._describe_edges(reasoning[len(start_tag) :])
        return _HIDDEN + start_tag + reasoning + end_tag + self._describe_edges(answer)

    def _describe_edges(self, text: str) -> str:
        """Returns the white space at the text's ends, with a gap for what lies between."""
        start = min(len(text) - len(text.lstrip()), _LONGEST_EDGE)
        stop = max(len(text.rstrip()), len(text) - _LONGEST_EDGE, start)
        if start == stop:
            return text
        self.texts.append(text[start:stop])
        return text[:start] + _GAP + text[stop:]


def _marshalled(value: Any) -> bytes:
    """Returns a key that tells 0 from False and 0.0, several times as fast as JSON would."""
    try:
        return marshal.dumps(value, 2)
    except ValueError:
        raise NeedsRealText from None


def _build(
    described: Any,
    assumptions: Assumptions,
    text_numbers: Iterator[int],
    value_numbers: Iterator[int],
) -> Any:
    """Makes the value that a part of a layout describes, with blanks in it."""
    if isinstance(described, bytes):
        return marshal.loads(described)
    if isinstance(described, type):
        return BlankValue(next(value_numbers), described, assumptions)
    if isinstance(described, str):
        if described.startswith(_HIDDEN):
            next(text_numbers)
        raw, *after_gaps = described.removeprefix(_HIDDEN).split(_GAP)
        for after_gap in after_gaps:
            raw += assumptions.blank(next(text_numbers)).raw + after_gap
        return assumptions.text(raw)
    kind, *parts = described
    if kind is list:
        return [_build(item, assumptions, text_numbers, value_numbers) for item in parts]
    items = [_build(item, assumptions, text_numbers, value_numbers) for item in parts[1::2]]
    return dict(zip(parts[::2], items, strict=True))
