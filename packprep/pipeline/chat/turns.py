"""Finds the text of each assistant turn: what the model itself would write at inference.

    <user>Hi<eos><assistant>Hello<eos>
                            ^^^^^^^^^^

There are three methods, which are tried in this order:

1. By tags. The template has put {% generation %} around the assistant's text. The tags are followed
   even if they take in what the generation prompt fills in, but not if they take in the header.
2. By loop. Take what the template's loop wrote for the message, less the generation prompt.
3. By prefixes. Render the chat up to the turn and then through it, and take the difference.

A method is trusted only if it works on a probe with the same turns as the chat. There each field is
a unique word, so it is plain whether a turn holds all of the assistant's words and no others. If no
method works, the chat is refused. A mask is never guessed.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import pairwise

from packprep.errors import RecordError
from packprep.pipeline.chat.probes import (
    ANSWER,
    CALL,
    CALLS,
    PROBE_WORD,
    REASONED_REPLY,
    REASONING,
    REPLY,
    RESULT,
    RESULTS,
    USER,
    AdaptedTemplate,
    ChatTraits,
    MessageTraits,
    Probe,
    assistant_indexes,
    traits_of,
)
from packprep.pipeline.chat.template import TemplateFailure, TemplateOutput, TextRange
from packprep.pipeline.records.example import Chat

TAGS_IGNORED = "generation tags ignored: they do not mark just the assistant's text"

# For each assistant message, whether trained or not, the ranges that the model would write.
Turns = list[list[TextRange]]
_Method = Callable[[Chat, TemplateOutput, int | None], Turns]

_ENDS_IN_PROBE_WORD = re.compile(rf"{PROBE_WORD.pattern}\s*$")


class UnknownSpans(RecordError):
    """The chat's text is known, but not which of it to train."""


class _MethodFailed(Exception):
    """One method cannot tell which text is the assistant's. The message says why."""


@dataclass
class ProbeFindings:
    """What a probe showed of the template and one method. It holds for chats with its traits."""

    # Why the method cannot be trusted, if it cannot.
    failure: str | None = None
    notes: tuple[str, ...] = ()
    # The fields that the text lacks, each with its assistant turn if it has one, as (0, CALLS).
    missing: list[tuple[int | None, str]] = field(default_factory=list)
    # Those of the missing fields that the text lacks even when their turn is the last.
    never_written: set[tuple[int, str]] = field(default_factory=set)
    # The assistant's fields that are in the text, but not within the generation tags.
    outside_tags: list[tuple[int, str]] = field(default_factory=list)
    # The turns of which at least one call is in the text.
    turns_with_calls: set[int] = field(default_factory=set)
    # The turns that have reasoning although the generation prompt switches it off.
    turns_with_forbidden_reasoning: set[int] = field(default_factory=set)
    # The stop token to append, where the template leaves it for a next message to write.
    ending: str = ""
    # The last turn, if no token ends it.
    unended_turn: int | None = None

    @property
    def has_omissions(self) -> bool:
        return bool(self.missing or self.outside_tags) or self.unended_turn is not None


class TurnFinder:
    """Finds the assistant's turns in what one template writes."""

    def __init__(self, template: AdaptedTemplate) -> None:
        self.template = template
        self._loop = _MessageLoop(template)
        # A probe depends on its arguments alone, so these caches change no result.
        self._findings = lru_cache(maxsize=4096)(self._try_on_probe)
        self._missing_when_last = cache(self._probe_as_last_turn)
        self._methods: tuple[_Method, ...] = (self._by_tags, self._by_loop, self._by_prefixes)

    def find(
        self, chat: Chat, output: TemplateOutput, chat_bytes: int | None
    ) -> tuple[Turns, ProbeFindings]:
        """Uses the first method that can be trusted. Without `chat_bytes`, it renders no prefix."""
        traits = traits_of(chat)
        failures = []
        for method in self._methods if output.tagged else self._methods[1:]:
            findings = self._findings(traits, method)
            if findings.failure:
                failures.append(findings.failure)
                continue
            try:
                return method(chat, output, chat_bytes), findings
            except _MethodFailed as failure:
                failures.append(str(failure))
        if any(first.role == second.role == "assistant" for first, second in pairwise(traits)):
            failures.append("the chat has two assistant messages in a row, which could be joined")
        raise UnknownSpans(
            "cannot tell which text the chat template writes for the assistant: "
            f"{'; '.join(dict.fromkeys(failures))}. Put {{% generation %}} and "
            "{% endgeneration %} around that text in a copy of the template, outside any macro or "
            "set block, and pass it with --chat-template FILE. Chats that are neither pairs nor "
            "labelled can also take --train-on all"
        )

    def _by_tags(self, chat: Chat, output: TemplateOutput, chat_bytes: int | None) -> Turns:
        turn_count = len(assistant_indexes(chat))
        if len(output.replies) != turn_count:
            # The loop does not show which turn a block belongs to, so each must be one turn.
            blocks = merge_ranges(output.tagged)
            if len(blocks) != turn_count:
                raise _MethodFailed(
                    "its generation tags do not match the assistant's messages one to one"
                )
            return [[block] for block in blocks]
        reply_starts = [start for start, _ in output.replies]
        turns: Turns = [[] for _ in reply_starts]
        for start, end in output.tagged:
            turn = bisect_right(reply_starts, start) - 1
            if turn < 0:
                raise _MethodFailed("its generation tags mark text before the first answer")
            turns[turn].append((start, end))
        return turns

    def _by_loop(self, chat: Chat, output: TemplateOutput, chat_bytes: int | None) -> Turns:
        return self._loop.find_turns(chat, output)

    def _by_prefixes(self, chat: Chat, output: TemplateOutput, chat_bytes: int | None) -> Turns:
        """This is slow, and works only where the start of a chat gives the start of its text."""
        if chat_bytes is None:
            raise _MethodFailed("the chat would have to be rendered again")
        turns = []
        for index in assistant_indexes(chat):
            before_turn = Chat(chat.messages[:index], [], chat.tools)
            through_turn = Chat(chat.messages[: index + 1], [], chat.tools)
            try:
                prompt = self.template.render(before_turn, chat_bytes, generation_prompt=True).text
                answered = self.template.render(through_turn, chat_bytes).text
            except TemplateFailure:
                raise _MethodFailed("it fails on the start of the chat") from None
            if not output.text.startswith(answered):
                # Some templates close the whole chat with an EOS.
                answered = answered.removesuffix(self.template.jinja.eos)
            if not (output.text.startswith(answered) and answered.startswith(prompt)):
                raise _MethodFailed("it writes earlier turns differently once later ones follow")
            turns.append([(len(prompt), len(answered))])
        return turns

    def _try_on_probe(self, traits: ChatTraits, method: _Method) -> ProbeFindings:
        probe = self.template.probe(traits)
        if probe.output is None:
            return ProbeFindings(failure="it fails on a test chat with the same turns")
        try:
            turns = method(probe.chat, probe.output, probe.chat_bytes)
            findings = _check_words(probe, turns, by_tags=method == self._by_tags)
            self._check_headers(probe, turns, by_prefixes=method == self._by_prefixes)
        except _MethodFailed as failure:
            return ProbeFindings(failure=str(failure))

        indexes = assistant_indexes(probe.chat)
        for turn, missing in findings.missing:
            if turn is not None and missing in self._missing_when_last(traits[indexes[turn]]):
                findings.never_written.add((turn, missing))
        if traits[-1].role == "assistant":
            if method == self._by_loop:
                findings.ending = self._loop.ending_after(traits[-1])
            if not findings.ending and _ENDS_IN_PROBE_WORD.search(probe.text):
                findings.unended_turn = len(indexes) - 1
        if method == self._by_tags:
            return findings

        if probe.output.tagged:
            findings.notes = (TAGS_IGNORED,)
        for word in probe.words:
            if word.field == REASONING and word.turn is not None:
                index = indexes[word.turn]
                opening = self._loop.opening_after(traits[index - 1].role if index else None)
                if opening and opening.forbids_reasoning and word.text in probe.text:
                    findings.turns_with_forbidden_reasoning.add(word.turn)
        return findings

    def _probe_as_last_turn(self, reply: MessageTraits) -> set[str]:
        """Returns the fields that the text lacks when such a message ends the chat."""
        probe = self.template.probe((USER, reply))
        return {word.field for word in probe.words if word.text not in probe.text}

    def _check_headers(self, probe: Probe, turns: Turns, by_prefixes: bool) -> None:
        """Fails if a turn may start with its header, such as `<assistant>`."""
        first_ranges = [ranges[0] for ranges in turns if ranges]
        leads = [PROBE_WORD.split(probe.text[start:end], 1)[0] for start, end in first_ranges]
        may_hold_header = any("assistant" in lead.lower() for lead in leads)
        if by_prefixes and any(lead.strip() for lead in leads):
            # Without a generation prompt, the difference of two prefixes takes in any header.
            question = traits_of(probe.chat)[: assistant_indexes(probe.chat)[0]]
            prompted = self.template.probe(question, generation_prompt=True)
            may_hold_header |= prompted.output == self.template.probe(question).output
        if may_hold_header:
            raise _MethodFailed("the assistant's header cannot be told from its answer")


def _check_words(probe: Probe, turns: Turns, by_tags: bool) -> ProbeFindings:
    """Fails unless each turn holds just the words of its message. Notes the words left out."""
    written = set(PROBE_WORD.findall(probe.text))
    turn_of_word = {word.text: word.turn for word in probe.words}
    in_right_turn: set[str] = set()
    in_wrong_turn: set[str] = set()
    for turn, ranges in enumerate(turns):
        for start, end in ranges:
            for text in PROBE_WORD.findall(probe.text, start, end):
                (in_right_turn if turn_of_word.get(text) == turn else in_wrong_turn).add(text)

    replies = [probe.chat.messages[index] for index in assistant_indexes(probe.chat)]
    turns_without_calls = {turn for turn, reply in enumerate(replies) if "tool_calls" not in reply}
    findings = ProbeFindings()
    for word in probe.words:
        if word.text in in_wrong_turn:
            raise _MethodFailed(f"it writes {word.field} inside another assistant turn")
        if word.text not in written:
            if word.field == ANSWER and word.turn in turns_without_calls:
                raise _MethodFailed("it leaves out an assistant message")
            findings.missing.append((word.turn, word.field))
        elif word.turn is not None:
            if word.field == CALLS:
                findings.turns_with_calls.add(word.turn)
            if word.text not in in_right_turn:
                # The author of the tags may have meant to leave reasoning or calls untrained.
                if not by_tags or word.field == ANSWER:
                    raise _MethodFailed(f"it writes {word.field} outside the assistant's turn")
                findings.outside_tags.append((word.turn, word.field))
    return findings


def merge_ranges(ranges: Iterable[TextRange]) -> list[TextRange]:
    """Joins sorted ranges that touch, and drops empty ones."""
    merged: list[TextRange] = []
    for start, end in ranges:
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        elif start < end:
            merged.append((start, end))
    return merged


# The method by loop, which serves nearly all templates.

_TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
_ANY_TAG = re.compile(_TAG)
_LEADING_TAG = re.compile(rf"\s*(?:{_TAG})")
_TAG_WORD_OR_CHARACTER = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)
_THINKING_TAG = re.compile(r"[<\[][^<>\[\]\s]*(?:think|thought|reason)|<[^<>\s]+>thought", re.I)
# The shortest chats that end in these roles. A message of any other role can stand alone.
_CHAT_ENDING_IN = {None: (), "tool": (USER, CALL, RESULT), "assistant": (USER, REPLY)}


@dataclass(frozen=True)
class _Opening:
    """A generation prompt, such as `<assistant><think>`, in its two parts."""

    # What every assistant turn starts with: `<assistant>`.
    header: str
    # The rest, which a turn may lack: `<think>`.
    prefill: str
    # Whether the prefill stands in place of reasoning, which the model then never writes.
    forbids_reasoning: bool


class _MessageLoop:
    """Finds each turn within what the template's loop wrote for the assistant's message.

    A turn runs from the end of the generation prompt to where the model would stop. Probes show
    both, once for each template. No prefix of the chat is rendered, so it does not matter that many
    templates write a turn differently once another follows it.
    """

    def __init__(self, template: AdaptedTemplate) -> None:
        self._probe = template.probe
        self._eos = template.jinja.eos
        self.opening_after = cache(self._learn_opening)

        # The loop over the messages is the first whose pass over an assistant's writes the answer.
        sandbox = template.jinja.sandbox
        for number in range(template.jinja.loop_count):
            sandbox.watched_loop = number
            if self._probe((USER, REPLY)).text_around(ANSWER):
                break
        else:
            sandbox.watched_loop = None

        # The stop token that follows the loop's pass, if any, by the role of the next message.
        self._stop_before = {
            None: self._learn_stop((USER, REPLY)),
            "user": self._learn_stop((USER, REPLY, USER)),
        }
        if self._stop_before["user"]:
            self._stop_before["tool"] = self._learn_stop((USER, CALL, RESULT))
        self._result_tags = self._learn_result_tags()
        answered = self._probe((USER, REPLY))
        self._last_turn_is_unended = answered.text.rstrip().endswith(answered.last_word(ANSWER))

    def find_turns(self, chat: Chat, output: TemplateOutput) -> Turns:
        """Trims each of the loop's passes over an assistant message to the model's part of it."""
        messages, text = chat.messages, output.text
        indexes = assistant_indexes(chat)
        turns = []
        for index, (start, end) in zip(indexes, output.replies, strict=False):
            previous_role = messages[index - 1]["role"] if index else None
            start = self._skip_opening(text, start, end, previous_role)

            next_role = messages[index + 1]["role"] if index + 1 < len(messages) else None
            stop = self._stop_before.get(next_role)
            if stop and text.startswith(stop, end):
                end += len(stop)
            if text.endswith("> ", start, end):
                # A space after the end token would join the next turn's first token.
                end -= 1

            if self._result_tags and "tool_calls" in messages[index]:
                turns.append(_around_results(text, start, end, *self._result_tags))
            else:
                turns.append([(start, end)])
        if len(output.replies) < len(indexes):
            raise _MethodFailed("its loop does not write the assistant's messages one by one")
        if len(output.replies) > len(indexes):
            raise _MethodFailed("its loop writes more assistant turns than the chat has")
        return turns

    def ending_after(self, last_reply: MessageTraits) -> str:
        """Returns what must follow a chat's last answer for the model to learn to stop.

        GLM has no end-of-turn token. It stops on the header of the message that it expects next.
        """
        if not self._last_turn_is_unended:
            return ""
        return self._stop_before.get("tool" if last_reply.call_count else "user", "")

    def _skip_opening(self, text: str, start: int, end: int, previous_role: str | None) -> int:
        """Returns where the generation prompt ends, within one pass of the loop."""
        opening = self.opening_after(previous_role)
        if previous_role is None:
            opening = opening or self.opening_after("user")
            if opening and not text.startswith(opening.header, start, end):
                # The pass over the first message may begin with a default system prompt.
                start = max(start, text.find(opening.header, start, end))
        if opening is None or not text.startswith(opening.header, start, end):
            raise _MethodFailed("an assistant turn does not start with its generation prompt")
        start += len(opening.header)
        if opening.prefill and text.startswith(opening.prefill, start, end):
            start += len(opening.prefill)
            # The blank line of an empty thinking block is one token, which the prompt has begun.
            if opening.prefill[-1] == "\n" and text.startswith("\n</", start, end):
                start += 1
        return start

    def _learn_opening(self, previous_role: str | None) -> _Opening | None:
        """Learns how a turn opens after a message of this role. It is None if no probe shows it."""
        history = _CHAT_ENDING_IN.get(previous_role, (MessageTraits(previous_role or ""),))
        prompt = self._generation_prompt(history)
        before_answer = self._text_before_answer(history)
        if prompt is None or before_answer is None:
            # The template may refuse such a short chat. The opening after a user's message serves.
            return None if previous_role == "user" else self.opening_after("user")

        parts = _split_prompt(prompt, before_answer)
        if parts is None:
            return None
        header, prefill = parts
        # A prefill such as `<think></think>` forbids reasoning if a turn that has some lacks it.
        around_reasoning = self._probe((*history, REASONED_REPLY)).text_around(REASONING)
        may_reason = around_reasoning is None or around_reasoning[0].startswith(header + prefill)
        return _Opening(header, prefill, bool(_THINKING_TAG.search(prefill)) and not may_reason)

    def _generation_prompt(self, history: ChatTraits) -> str | None:
        """Returns what the template writes after its loop, when it asks for the next answer."""
        output = self._probe(history, generation_prompt=True).output
        if output is None or output.loop_end is None:
            return None
        prompt = output.text[output.loop_end :]
        only_closes_chat = self._eos and prompt.strip() == self._eos
        return "" if only_closes_chat else prompt

    def _text_before_answer(self, history: ChatTraits) -> str | None:
        """Returns what the loop's pass over the next assistant message writes before its answer."""
        # Some templates write an answer only once another message follows it.
        for rest in ((REPLY,), (REPLY, USER)):
            around_answer = self._probe((*history, *rest)).text_around(ANSWER)
            if around_answer:
                return around_answer[0]
        return None

    def _learn_stop(self, traits: ChatTraits) -> str:
        """Returns the text after the first turn's pass that the model must write to end that turn.

        That is an EOS that closes the chat or, where turns have no end token, the next tag.
        GLM writes `<|assistant|>Hello<|user|>`, for example, and stops on `<|user|>`.
        """
        probe = self._probe(traits)
        if probe.output is None or not probe.output.replies:
            return ""
        end = probe.output.replies[0][1]
        through_turn, rest = probe.text[:end], probe.text[end:]
        if self._eos and rest.strip() == self._eos:
            return rest.rstrip()
        next_tag = _LEADING_TAG.match(rest)
        if next_tag is None:
            return ""
        if REPLY in traits and not through_turn.rstrip().endswith(probe.last_word(ANSWER)):
            return ""  # The pass has written an end token itself.
        # Some templates end every chat with the generation prompt, which is no stop.
        opening = self.opening_after("user")
        header = opening.header.strip() if opening else ""
        return "" if header and rest.lstrip().startswith(header) else next_tag.group()

    def _learn_result_tags(self) -> tuple[str, str] | None:
        """Returns the tags around a tool's result, if it is written inside the calling turn."""
        around_result = self._probe((USER, CALL, RESULT, REPLY)).text_around(RESULTS, turn=0)
        before_result, after_result = around_result or ("", "")
        call = _shared_start(before_result, self._probe((USER, CALL)).reply_text(0))
        openers, closers = _ANY_TAG.findall(call), _ANY_TAG.findall(after_result)
        return (openers[-1], closers[-1]) if openers and closers else None


def _split_prompt(prompt: str, before_answer: str) -> tuple[str, str] | None:
    """Returns a generation prompt's header and prefill, or None if real turns start otherwise.

    The header is what the prompt and a real turn both start with, up to any tag of thinking:

        prompt   <assistant><think>
        turn     <assistant>Hello
                 --header---prefill
    """
    header = _before_thinking(_shared_start(prompt, before_answer))
    prefill = prompt[len(header) :]
    only_in_prompt = _before_thinking(prefill).strip()
    only_in_turn = _before_thinking(before_answer[len(header) :]).strip()
    if only_in_prompt and only_in_turn:
        return None
    if only_in_turn and not header.strip():
        # The prompt has no header, so all that precedes the answer counts as one.
        return _before_thinking(before_answer), prefill
    return header, prefill


def _around_results(text: str, start: int, end: int, opener: str, closer: str) -> list[TextRange]:
    """Cuts the tools' results out of a turn. The model stops by writing their first opener."""
    first_opener, last_closer = text.find(opener, start, end), text.rfind(closer, start, end)
    if last_closer < 0:
        return [(start, end)]
    in_order = 0 <= first_opener < last_closer
    if not in_order or text.count(opener, start, end) != text.count(closer, start, end):
        raise _MethodFailed(f"it marks tool results with {opener}, which this chat also contains")
    ranges = [(start, first_opener + len(opener))]
    if last_closer + len(closer) < end:
        ranges.append((last_closer + len(closer), end))
    return ranges


def _shared_start(first: str, second: str) -> str:
    """Returns what both texts start with, in whole tags and words."""
    shared = ""
    units = _TAG_WORD_OR_CHARACTER.findall
    for first_unit, second_unit in zip(units(first), units(second), strict=False):
        if first_unit != second_unit:
            break
        shared += first_unit
    return shared


def _before_thinking(text: str) -> str:
    tag = _THINKING_TAG.search(text)
    return text[: tag.start()] if tag else text
