"""Chooses how to find the assistant's text, trusting a method only where a probe bears it out."""

import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import pairwise

from packprep.errors import RecordError
from packprep.pipeline.chat.dialect import Dialect
from packprep.pipeline.chat.message_loop import MessageLoop, Unsure
from packprep.pipeline.chat.probes import (
    ANSWER,
    CALLS,
    REASONING,
    USER,
    WORD,
    Probe,
    Structure,
    structure_of,
)
from packprep.pipeline.chat.ranges import merge
from packprep.pipeline.chat.template import TemplateFailure, Tools, Trace, Turns
from packprep.pipeline.shapes.example import Message

TAGS_IGNORED = "generation tags ignored: they do not mark just the assistant's text"
_ENDS_IN_WORD = re.compile(rf"{WORD.pattern}\s*$")

Method = Callable[[Trace, list[Message], Tools, int | None], Turns]


class UnknownSpans(RecordError):
    """The text is known, but not which of it to train."""


@dataclass(frozen=True)
class Verdict:
    """What a probe showed of one method, for all chats of one structure."""

    doubt: str | None = None
    notes: tuple[str, ...] = ()
    shut_out: tuple[int, ...] = ()
    """The assistant turns with reasoning that the generation prompt rules out."""
    missing: tuple[tuple[int | None, str], ...] = ()
    """What is not in the text, with its assistant turn if it has one, such as (0, CALLS)."""
    never_written: frozenset[tuple[int, str]] = frozenset()
    """What of that is missing even when its turn is the last."""
    outside_tags: tuple[tuple[int, str], ...] = ()
    """What is in the text, but not within the template's generation tags."""
    calling_turns: frozenset[int] = frozenset()
    """The assistant turns of which at least one call is in the text."""
    ending: str = ""
    """The token that the model stops on, where the template leaves it to the next message."""
    unended_turn: int | None = None
    """The last assistant turn, if nothing ends it."""

    @property
    def lossy(self) -> bool:
        return bool(self.missing or self.outside_tags) or self.unended_turn is not None


class TurnFinder:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self._loop = MessageLoop(dialect)
        # A verdict depends on its arguments alone, so the cache changes no result.
        self._verdict = lru_cache(maxsize=4096)(self._judge)
        self._missing_when_last = cache(self._probe_last_turn)
        self._methods: tuple[Method, ...] = (self._by_tags, self._by_loop, self._by_prefixes)

    def find_turns(
        self, trace: Trace, messages: list[Message], tools: Tools, size: int | None
    ) -> tuple[Turns, Verdict]:
        """With no `size`, it does not render the chat again."""
        structure = structure_of(messages)
        doubts = []
        for method in self._methods if trace.tagged else self._methods[1:]:
            verdict = self._verdict(structure, method)
            try:
                if verdict.doubt:
                    raise Unsure(verdict.doubt)
                return method(trace, messages, tools, size), verdict
            except Unsure as doubt:
                doubts.append(str(doubt))
        if any(a[0] == b[0] == "assistant" for a, b in pairwise(structure)):
            doubts.append("the chat has two assistant messages in a row, which could be joined")
        raise UnknownSpans(
            "cannot tell which text the chat template writes for the assistant: "
            f"{'; '.join(dict.fromkeys(doubts))}. Put {{% generation %}} and "
            "{% endgeneration %} around that text in a copy of the template and pass it with "
            "--chat-template FILE, or use --train-on all"
        )

    def _by_tags(self, trace: Trace, messages: list[Message], *_: object) -> Turns:
        count = sum(message["role"] == "assistant" for message in messages)
        if len(trace.replies) == count:
            starts = [start for start, _ in trace.replies]
            turns: Turns = [[] for _ in starts]
            for span in trace.tagged:
                number = bisect_right(starts, span[0]) - 1
                if number < 0:
                    raise Unsure("its generation tags mark text before the first answer")
                turns[number].append(span)
            return turns
        spans = merge(trace.tagged)
        if len(spans) != count:
            raise Unsure("its generation tags do not match the assistant's messages one to one")
        return [[span] for span in spans]

    def _by_loop(self, trace: Trace, messages: list[Message], *_: object) -> Turns:
        return self._loop.spans(trace, messages)

    def _by_prefixes(
        self, trace: Trace, messages: list[Message], tools: Tools, size: int | None
    ) -> Turns:
        """Renders the chat up to each turn: slow, and sure where each is a prefix of the whole."""
        if size is None:
            raise Unsure("the chat would have to be rendered again")
        turns = []
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            try:
                prompt = self.dialect.render(messages[:index], tools, size, cue=True).text
                answered = self.dialect.render(messages[: index + 1], tools, size).text
            except TemplateFailure:
                raise Unsure("it fails on the start of the chat") from None
            if not trace.text.startswith(answered):
                answered = answered.removesuffix(self.dialect.template.eos)
            if not (trace.text.startswith(answered) and answered.startswith(prompt)):
                raise Unsure("it writes earlier turns differently once later ones follow")
            turns.append([(len(prompt), len(answered))])
        return turns

    def _judge(self, structure: Structure, method: Method) -> Verdict:
        probe = self.dialect.probe(structure)
        if (trace := probe.trace) is None:
            return Verdict("it fails on a test chat with the same turns")
        try:
            turns = method(trace, probe.messages, probe.tools, probe.size)
            verdict, reasoned = _check_words(probe, turns, method == self._by_tags)
            self._check_headers(structure, trace.text, turns, method == self._by_prefixes)
        except Unsure as doubt:
            return Verdict(str(doubt))
        replies = [message for message in structure if message[0] == "assistant"]
        never_written = frozenset(
            (turn, what)
            for turn, what in verdict.missing
            if turn is not None and what in self._missing_when_last(replies[turn])
        )
        verdict = replace(verdict, never_written=never_written)
        if structure[-1][0] == "assistant":
            ending = self._loop.ending(probe.messages[-1]) if method == self._by_loop else ""
            unended = not ending and _ENDS_IN_WORD.search(trace.text)
            last = len(replies) - 1
            verdict = replace(verdict, ending=ending, unended_turn=last if unended else None)
        if method == self._by_tags:
            return verdict
        roles = [None, *(message["role"] for message in probe.messages)]
        befores = [before for before, role in pairwise(roles) if role == "assistant"]
        openings = {reply: self._loop.opening(befores[reply]) for reply in reasoned}
        shut = [reply for reply, found in openings.items() if found and found.shuts_out_reasoning]
        return replace(verdict, notes=(TAGS_IGNORED,) if trace.tagged else (), shut_out=tuple(shut))

    def _probe_last_turn(self, reply: tuple[object, ...]) -> set[str]:
        probe = self.dialect.probe((USER, reply))
        return {word.what for word in probe.words if word.text not in probe.text}

    def _check_headers(
        self, structure: Structure, text: str, turns: Turns, needs_cue: bool
    ) -> None:
        leads = [WORD.split(text[slice(*spans[0])], 1)[0] for spans in turns if spans]
        unsafe = any("assistant" in lead.lower() for lead in leads)
        if needs_cue and any(lead.strip() for lead in leads):
            start = structure[: [role for role, *_ in structure].index("assistant")]
            unsafe |= self.dialect.probe(start).trace == self.dialect.probe(start, cue=True).trace
        if unsafe:
            raise Unsure("the assistant's header cannot be told from its answer")


def _check_words(probe: Probe, turns: Turns, tagged: bool) -> tuple[Verdict, set[int]]:
    """What was left out, and the turns whose reasoning was written."""
    written = set(WORD.findall(probe.text))
    owners: dict[str, set[int]] = {}
    for reply, spans in enumerate(turns):
        for start, end in spans:
            for found in WORD.findall(probe.text, start, end):
                owners.setdefault(found, set()).add(reply)
    replies = [message for message in probe.messages if message["role"] == "assistant"]
    missing, outside_tags, reasoned = [], [], set()
    for word, what, turn in probe.words:
        trained = owners.get(word, set())
        if trained - {turn}:
            raise Unsure(f"it writes {what} inside another assistant turn")
        if word not in written:
            if what == ANSWER and turn is not None and "tool_calls" not in replies[turn]:
                raise Unsure("it leaves out an assistant message")
            missing.append((turn, what))
        elif turn is not None and not trained and tagged and what != ANSWER:
            outside_tags.append((turn, what))
        elif turn is not None:
            if what == REASONING:
                reasoned.add(turn)
            if not trained:
                raise Unsure(f"it writes {what} outside the assistant's turn")
    calls = (word.reply for word in probe.words if word.what == CALLS and word.text in written)
    verdict = Verdict(
        missing=tuple(dict.fromkeys(missing)),
        outside_tags=tuple(dict.fromkeys(outside_tags)),
        calling_turns=frozenset(turn for turn in calls if turn is not None),
    )
    return verdict, reasoned
