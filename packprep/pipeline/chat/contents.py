"""Follows a record's contents into the text that the template made of them.

A template may strip, move or drop what it is given. This file answers three questions that arise:

- `find_omissions`: what did the template leave out?
- `locate_pieces`: where is this part of a message, which has a weight of its own?
- `TypedTokens.locate`: which control tokens were typed in the record, and not written by the
  template? Those must stay plain text, or a record could forge a turn.

The last two are answered by rendering a slightly changed chat, and comparing the two texts.
"""

# ruff: noqa: RUF071 (commonprefix is used on texts, not on paths)

import re
from collections.abc import Container, Iterator
from contextlib import suppress
from os.path import commonprefix
from typing import Any, NamedTuple

import msgspec

from packprep.errors import RecordError
from packprep.pipeline.chat.probes import ANSWER, CALLS, REASONING, AdaptedTemplate
from packprep.pipeline.chat.template import TemplateFailure, TemplateOutput, TextRange
from packprep.pipeline.chat.turns import ProbeFindings
from packprep.pipeline.records.example import Chat, Message, WeightedRange
from packprep.pipeline.records.forms import PYTHON_CALLS_KEY
from packprep.pipeline.tokenize.tokens import ControlTokens

# Templates act on tags such as <think> and [THINK], so only the text between tags is followed.
_TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")


class Omission(NamedTuple):
    """Something that the model should learn, but that the template dropped or left untrained."""

    what: str
    fix: str = (
        "Pass a --chat-template that writes it all, or the --tokenizer of a model that has one"
    )
    # The number of its assistant turn, if a sequence that ends sooner might keep it.
    turn: int | None = None


NO_END_TOKEN = Omission(
    "no end-of-turn token after the last answer, so the model would not learn to stop",
    "Put {{ eos_token }} after each answer in a copy of the template, and pass that as "
    "--chat-template FILE",
)


def find_omissions(
    text: str, chat: Chat, findings: ProbeFindings, trained_turns: Container[int]
) -> tuple[tuple[Omission, ...], list[int]]:
    """Returns the chat's omissions, and the assistant turns of which nothing is left.

    A turn that is not trained is history. Templates cut the reasoning and the text beside calls
    from the history at inference too, so that is no omission.
    """
    omissions = [_dropped(field) for turn, field in findings.missing if turn is None]
    emptied_turns = []
    written = _OrderedSearch(text)
    replies = (message for message in chat.messages if message["role"] == "assistant")
    for turn, message in enumerate(replies):
        content = message.get("content", "")
        if content and len(message) == 2 and not findings.missing and content in written:
            continue  # This is a plain answer that came through whole, as nearly all do.
        fields = list(_fields_of(message, turn, written, findings))
        dropped = [field for field, is_written in fields if not is_written]
        # A template may write only the first of a turn's calls.
        has_a_call = CALLS in dropped and turn in findings.turns_with_calls
        if dropped and len(dropped) == len(fields) and not has_a_call:
            emptied_turns.append(turn)
        for field in dropped:
            is_beside_calls = field == ANSWER and "tool_calls" in message
            name = f"{field} beside tool calls" if is_beside_calls else field
            if turn in trained_turns:
                may_be_kept = (turn, field) not in findings.never_written
                omissions.append(_dropped(name, turn if may_be_kept else None))
            elif field != REASONING and not is_beside_calls:
                omissions.append(_dropped(name))

    for turn, field in findings.outside_tags:
        if turn in trained_turns:
            what = f"{field} not trained: outside the template's generation tags"
            fix = "Pass a --chat-template whose tags take in the whole turn"
            omissions.append(Omission(what, fix))
    if findings.unended_turn in trained_turns:
        omissions.append(NO_END_TOKEN)
    return tuple(dict.fromkeys(omissions)), emptied_turns


class _OrderedSearch:
    """A text that is searched from the latest find on, since passages mostly come in order."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._latest = 0

    def __contains__(self, passage: Any) -> bool:
        found = self._text.find(passage, self._latest)
        if found < 0:
            found = self._text.find(passage)
        if found >= 0:
            self._latest = found
        return found >= 0


def _dropped(field: str, turn: int | None = None) -> Omission:
    return Omission(f"{field} dropped by the template", turn=turn)


def _fields_of(
    message: Message, turn: int, text: Container[str], findings: ProbeFindings
) -> Iterator[tuple[str, bool]]:
    """Yields what an assistant's message holds, and whether the text has all of it.

    The probe shows what becomes of a whole field. What a template does with the tags within one, as
    when it keeps only what follows the last </think>, shows only in the chat's real text.
    """
    split = _TAG.split(message.get("content", ""))
    for between_tags, next_tag in zip(split[::2], [*split[1::2], ""], strict=True):
        passage = between_tags.strip()
        if passage:
            field = REASONING if next_tag.lower() in ("</think>", "[/think]") else ANSWER
            yield field, passage in text and (turn, field) not in findings.missing
    if "reasoning_content" in message:
        yield REASONING, (turn, REASONING) not in findings.missing
    if PYTHON_CALLS_KEY in message and str(message[PYTHON_CALLS_KEY]) in text:
        yield CALLS, True
    elif "tool_calls" in message or PYTHON_CALLS_KEY in message:
        yield CALLS, turn in findings.turns_with_calls and (turn, CALLS) not in findings.missing


_NUMBERED_WORD = re.compile(r"zq(\d+)qz")
# This matches from the first to the last visible character between two blanked-out tags.
_PASSAGE = re.compile(r"[^\s\0](?:[^\0]*[^\s\0])?")
# A message holds its reasoning under several keys, since templates disagree on the name.
_KEYS_WITH_SAME_TEXT = {"reasoning_content": ("reasoning_content", "thinking", "reasoning")}


class _Passage(NamedTuple):
    """Some text of a piece that lies between tags, without the white space at its ends."""

    piece_number: int
    start: int
    end: int


def locate_pieces(
    template: AdaptedTemplate,
    chat: Chat,
    text: str,
    chat_bytes: int,
    pieces: list[tuple[int, WeightedRange]],
) -> list[list[TextRange]]:
    """Returns the ranges of `text` that come from each piece, given with its message's index.

    Each passage of a piece is put between two numbered words, and the chat is rendered again:

        <think>Cow.</think> No, cod.   ->   <think>zq0qzCow.zq1qz</think> No, cod.
    """
    passages = []
    for piece_number, (index, piece) in enumerate(pieces):
        untagged = _TAG.sub(lambda tag: "\0" * len(tag[0]), chat.messages[index][piece.key])
        for match in _PASSAGE.finditer(untagged, piece.start, piece.end):
            passages.append(_Passage(piece_number, *match.span()))

    messages = [dict(message) for message in chat.messages]
    # The words go in from the end, so that they do not move the passages that are still to come.
    for number, passage in sorted(enumerate(passages), key=lambda item: -item[1].start):
        index, piece = pieces[passage.piece_number]
        old = messages[index][piece.key]
        wrapped = f"zq{2 * number}qz{old[passage.start : passage.end]}zq{2 * number + 1}qz"
        for key in messages[index].keys() & _KEYS_WITH_SAME_TEXT.get(piece.key, (piece.key,)):
            messages[index][key] = old[: passage.start] + wrapped + old[passage.end :]
    split: list[str] = []
    with suppress(TemplateFailure):
        output = template.render(Chat(messages, [], chat.tools), chat_bytes + 20 * len(passages))
        split = _NUMBERED_WORD.split(output.text)
    between_words, word_numbers = split[::2], map(int, split[1::2])
    if "".join(between_words) != text:
        raise RecordError(
            "the chat template rewrites a message that is trained in part, so the parts cannot "
            "be found; mark whole messages, or pass another template with --chat-template FILE"
        )

    ranges: list[list[TextRange]] = [[] for _ in pieces]
    position = 0
    for before_word, word_number in zip(between_words, word_numbers, strict=False):
        position += len(before_word)
        if word_number % 2 == 0:
            passage = passages[word_number // 2]
            index, piece = pieces[passage.piece_number]
            source = chat.messages[index][piece.key]
            # The tags and white space around a passage are the piece's as far as they came through.
            before = commonprefix(
                [source[piece.start : passage.start][::-1], text[:position][::-1]]
            )
            after = commonprefix([source[passage.start : piece.end], text[position:]])
            ranges[passage.piece_number].append((position - len(before), position + len(after)))
    return ranges


to_json = msgspec.json.Encoder(enc_hook=str).encode


class DisguisedChat(NamedTuple):
    """A chat whose typed control tokens are disguised, so that none can pass for the template's."""

    chat: Chat
    output: TemplateOutput
    # Where those tokens lie. The real text has the same length, and differs nowhere else.
    typed_tokens: list[TextRange]


class TypedTokens(ControlTokens):
    """Finds the control tokens that are typed in a record."""

    def __init__(self, tokens: list[str]) -> None:
        super().__init__(token for token in tokens if token.strip())
        # Latin-1 maps bytes to characters one to one, and is quicker to decode than UTF-8.
        self._in_json = ControlTokens(
            to_json(token)[1:-1].decode("latin-1") for token in self.tokens
        )

    def occur_in_json(self, encoded: bytes) -> bool:
        """Tells whether any string of a value holds one, which is quickest to see in its JSON."""
        return self._in_json.occur_in(encoded.decode("latin-1"))

    def locate(
        self, template: AdaptedTemplate, chat: Chat, text: str, chat_bytes: int
    ) -> DisguisedChat:
        """Renders the chat again with each typed token disguised, and sees where the texts differ.

        <user>Say <eos><eos>
        <user>Say ~eos><eos>
        """

        def disguise_all_but(markup: set[str]) -> DisguisedChat | None:
            disguised = self._disguise_chat(chat, markup)
            try:
                output = template.render(disguised, chat_bytes)
            except TemplateFailure:
                return None
            typed_tokens = self._disguised_tokens(text, output.text)
            return None if typed_tokens is None else DisguisedChat(disguised, output, typed_tokens)

        result = disguise_all_but(set())
        if result is None:
            # The template acts on some token, as on </think> in an answer. That one is its markup.
            answers = [m.get("content", "") for m in chat.messages if m["role"] == "assistant"]
            in_answers = {token for answer in answers for token in self.pattern.findall(answer)}
            markup = {token for token in in_answers if token in template.jinja.source}
            for token in sorted(markup):
                if disguise_all_but(markup - {token}):
                    markup.remove(token)
            result = disguise_all_but(markup)
        if result is None:
            raise RecordError(
                "the chat template acts on a control token that is typed in this chat, so it "
                "cannot be kept as text; remove the token, or use --special-tokens parse"
            )
        return result

    def _disguised_tokens(self, text: str, disguised_text: str) -> list[TextRange] | None:
        """Returns the tokens at which the texts differ, or None if they differ elsewhere too."""
        if len(text) != len(disguised_text):
            return None
        tokens = [span for span in self.find(text) if text[span[0]] != disguised_text[span[0]]]
        compared = 0
        for start, _ in tokens:
            if text[compared:start] != disguised_text[compared:start]:
                return None
            compared = start + 1
        return tokens if text[compared:] == disguised_text[compared:] else None

    def _disguise_chat(self, chat: Chat, markup: set[str]) -> Chat:
        """Disguises every token, except for the `markup` in the assistant's answers."""
        messages = self._disguise(chat.messages)
        for message, original in zip(messages, chat.messages, strict=True):
            if markup and original["role"] == "assistant" and "content" in original:
                message["content"] = self._disguise(original["content"], markup)
        return Chat(messages, chat.trainable, self._disguise(chat.tools))

    def _disguise(self, value: Any, markup: Container[str] = ()) -> Any:
        if isinstance(value, str):
            return self.pattern.sub(lambda m: m[0] if m[0] in markup else _disguised(m[0]), value)
        if isinstance(value, dict):
            return {self._disguise(key): self._disguise(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._disguise(item) for item in value]
        return value


def _disguised(token: str) -> str:
    """Returns a text of the same length that is not the token, and that no escaping changes."""
    return ("^" if token[0] == "~" else "~") + token[1:]
