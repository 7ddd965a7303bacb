"""Finds the trained text inside what a template's message loop wrote for each assistant turn.

A turn is trained from where the model would take over at inference, the end of the generation
prompt, to where it would stop. No prefix of the chat is rendered, so it does not matter that
many templates write a turn differently once another follows it.
"""

import re
from dataclasses import dataclass
from functools import cache
from itertools import takewhile

from packprep.pipeline.chat import probes
from packprep.pipeline.chat.dialect import Dialect
from packprep.pipeline.chat.probes import ANSWER, CALL, REPLY, RESULT, THOUGHT, USER, Structure
from packprep.pipeline.chat.ranges import TextRange
from packprep.pipeline.chat.template import Trace, Turns
from packprep.pipeline.shapes.example import Message

_TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
_TAGS = re.compile(_TAG)
_NEXT_TAG = re.compile(rf"\s*(?:{_TAG})")
_UNITS = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)
_THINKING = re.compile(r"[<\[][^<>\[\]\s]*(?:think|thought|reason)|<[^<>\s]+>thought", re.I)
# The shortest chats that end in these roles. Any other role can stand alone.
_LEAD_INS = {None: (), "tool": (USER, CALL, RESULT), "assistant": (USER, REPLY)}


class Unsure(Exception):
    """A method cannot tell which text is the assistant's. The message says why."""


@dataclass(frozen=True)
class Opening:
    header: str
    """What every assistant turn starts with."""
    prefill: str
    """The rest of the generation prompt, such as an opened thinking block."""
    shuts_out_reasoning: bool
    """The prefill is there in place of reasoning, which the model then never writes."""


def _shared_start(first: str, second: str) -> str:
    pairs = zip(_UNITS.findall(first), _UNITS.findall(second), strict=False)
    return "".join(unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _before_thinking(text: str) -> str:
    found = _THINKING.search(text)
    return text[: found.start()] if found else text


class MessageLoop:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self.opening = cache(self._learn_opening)
        self._eos = dialect.template.eos
        self._watch_message_loop()
        self._stops = {
            None: self._learn_stop((USER, REPLY)),
            "user": self._learn_stop((USER, REPLY, USER)),
        }
        if self._stops["user"]:
            self._stops["tool"] = self._learn_stop((USER, CALL, RESULT), check_end=False)
        self._result_tags = self._learn_result_tags()
        answered = dialect.probe((USER, REPLY))
        self._ends_last_turn = not answered.text.rstrip().endswith(answered.last(ANSWER))

    def ending(self, last: Message) -> str:
        """What must follow a chat's last answer for the model to learn to stop.

        GLM has no end-of-turn token. It stops on the header of the message that it expects next.
        """
        expected = "tool" if "tool_calls" in last else "user"
        return "" if self._ends_last_turn else self._stops.get(expected, "")

    def spans(self, trace: Trace, messages: list[Message]) -> Turns:
        text, replies = trace.text, iter(trace.replies)
        turns = []
        before = None
        for index, message in enumerate(messages):
            role = message["role"]
            if role == "assistant":
                start, end = next(replies, (-1, -1))
                if start < 0:
                    raise Unsure("its loop does not write the assistant's messages one by one")
                start = self._after_opening(text, start, end, before)
                after = messages[index + 1]["role"] if index + 1 < len(messages) else None
                stop = self._stops.get(after)
                if stop and text.startswith(stop, end):
                    end += len(stop)
                if text.endswith("> ", start, end):
                    # A space after the end token joins the next turn's first token.
                    end -= 1
                if self._result_tags and "tool_calls" in message:
                    turns.append(_around_results(text, start, end, *self._result_tags))
                else:
                    turns.append([(start, end)])
            before = role
        if next(replies, None):
            raise Unsure("its loop writes more assistant turns than the chat has")
        return turns

    def _after_opening(self, text: str, start: int, end: int, before: str | None) -> int:
        opening = self.opening(before) or (None if before else self.opening("user"))
        if opening and before is None and not text.startswith(opening.header, start, end):
            # The pass over the first message may begin with a default system prompt.
            start = max(start, text.find(opening.header, start, end))
        if opening is None or not text.startswith(opening.header, start, end):
            raise Unsure("an assistant turn does not start with its generation prompt")
        start += len(opening.header)
        if opening.prefill and text.startswith(opening.prefill, start, end):
            start += len(opening.prefill)
            # The blank line of an empty thinking block is one token, begun by the prompt.
            if opening.prefill[-1] == "\n" and text.startswith("\n</", start, end):
                start += 1
        return start

    def _watch_message_loop(self) -> None:
        template = self._dialect.template
        for number in range(template.loops):
            template.sandbox.watched = number
            if self._dialect.probe((USER, REPLY)).around(ANSWER):
                return
        template.sandbox.watched = None

    def _learn_stop(self, structure: Structure, check_end: bool = True) -> str:
        """Text after a turn that the model must write to end it.

        That is an EOS that closes the chat or, where turns have no end token, the next tag.
        """
        probe = self._dialect.probe(structure)
        if probe.trace is None or not probe.trace.replies:
            return ""
        end = probe.trace.replies[0][1]
        turn, rest = probe.text[:end], probe.text[end:]
        if self._eos and rest.strip() == self._eos:
            return rest.rstrip()
        tag = _NEXT_TAG.match(rest)
        if tag is None or (check_end and not turn.rstrip().endswith(probe.last(ANSWER))):
            return ""
        # Some templates end every chat with the generation prompt.
        header = opening.header.strip() if (opening := self.opening("user")) else ""
        return "" if header and rest.lstrip().startswith(header) else tag.group()

    def _learn_opening(self, before: str | None) -> Opening | None:
        """How a turn starts after a message of the role `before`."""
        probe = self._dialect.probe
        lead_in = _LEAD_INS.get(before, (probes.Skeleton(before or ""),))
        around = probe((*lead_in, REPLY)).around(ANSWER)
        around = around or probe((*lead_in, REPLY, USER)).around(ANSWER)
        cued = probe(lead_in, cue=True).trace
        if around is None or cued is None or cued.loop_end is None:
            return None if before == "user" else self.opening("user")
        lead, cue = around[0], cued.text[cued.loop_end :]
        if self._eos and cue.strip() == self._eos:
            cue = ""
        header = _before_thinking(_shared_start(cue, lead))
        prefill = cue[len(header) :]
        unexplained = _before_thinking(lead[len(header) :]).strip()
        if unexplained and _before_thinking(prefill).strip():
            return None
        if unexplained and not header.strip():
            # The generation prompt has no header, so all that precedes the answer counts as one.
            header = _before_thinking(lead)
        thought = probe((*lead_in, THOUGHT)).around(probes.REASONING)
        opened = thought is None or thought[0].startswith(header + prefill)
        return Opening(header, prefill, bool(_THINKING.search(prefill)) and not opened)

    def _learn_result_tags(self) -> tuple[str, str] | None:
        """The tags around a tool's result, where it is written inside the turn that called it."""
        around = self._dialect.probe((USER, CALL, RESULT, REPLY)).around(probes.RESULTS, reply=0)
        lead, rest = around or ("", "")
        call = _shared_start(lead, self._dialect.probe((USER, CALL)).reply(0))
        openers, closers = _TAGS.findall(call), _TAGS.findall(rest)
        return (openers[-1], closers[-1]) if openers and closers else None


def _around_results(text: str, start: int, end: int, opener: str, closer: str) -> list[TextRange]:
    """The model stops by writing the first opener; what follows is the tools' until they close."""
    first, last = text.find(opener, start, end), text.rfind(closer, start, end)
    if last < 0:
        return [(start, end)]
    if not 0 <= first < last or text.count(opener, start, end) != text.count(closer, start, end):
        raise Unsure(f"it marks tool results with {opener}, which this chat also contains")
    last += len(closer)
    return [(start, first + len(opener)), *([(last, end)] if last < end else [])]
