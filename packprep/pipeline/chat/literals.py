"""Tells control tokens that were typed in a record from those that the template wrote."""

import json
import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any

import msgspec

from packprep.errors import RecordError
from packprep.pipeline.chat.dialect import Dialect
from packprep.pipeline.chat.template import TemplateFailure, TextRange, Trace
from packprep.pipeline.shapes.example import Chat

to_json = msgspec.json.Encoder(enc_hook=str).encode


def _any_of(tokens: Iterable[str]) -> str:
    """A pattern for the longest token at a place, as a trie: some tokenizers have thousands."""
    ordered = sorted(set(tokens))
    if len(ordered) == 1:
        return re.escape(ordered[0])
    groups = groupby(filter(None, ordered), key=lambda token: token[0])
    branches = [re.escape(head) + _any_of(t[1:] for t in group) for head, group in groups]
    if "" in ordered:
        return f"(?:{'|'.join(branches)})?"
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"


def _spoil(token: str) -> str:
    """Text of the same length that is not the token, and that no escaping changes."""
    return ("^" if token[0] == "~" else "~") + token[1:]


class ControlTokens:
    def __init__(self, tokens: list[str]) -> None:
        tokens = [token for token in tokens if token.strip()]
        self._pattern = re.compile(_any_of(tokens))
        escaped = [json.dumps(token, ensure_ascii=False)[1:-1].encode() for token in tokens]
        # Latin-1 maps bytes to characters one to one, so the trie can be built over bytes.
        over_bytes = _any_of(token.decode("latin-1") for token in escaped)
        self._in_json = re.compile(over_bytes.encode("latin-1"))
        self._first_bytes = {token[0] for token in escaped}
        self.first_characters = {token[0] for token in tokens}

    def find(self, text: str) -> list[TextRange]:
        for first in self.first_characters:
            if first in text:
                return [match.span() for match in self._pattern.finditer(text)]
        return []

    def occur_in(self, encoded: bytes) -> bool:
        """Whether a chat, encoded as JSON, holds any."""
        for first in self._first_bytes:
            if first in encoded:
                return self._in_json.search(encoded) is not None
        return False

    def separate(
        self, dialect: Dialect, chat: Chat, text: str, size: int
    ) -> tuple[list[TextRange], Chat, Trace]:
        """Where typed tokens are in `text`; and the chat with them spoiled, with its render.

        The two renders have equal lengths and differ at the typed tokens only.
        """
        found = self._compare(dialect, chat, text, size, set())
        if found is None:
            # The template acts on some, as on </think> in an answer: those are its own markup.
            answers = [m.get("content", "") for m in chat.messages if m["role"] == "assistant"]
            typed = {token for answer in answers for token in self._pattern.findall(answer)}
            markup = {token for token in typed if token in dialect.template.source}
            for token in sorted(markup):
                if self._compare(dialect, chat, text, size, markup - {token}):
                    markup.remove(token)
            found = self._compare(dialect, chat, text, size, markup)
        if found is None:
            raise RecordError(
                "the chat template acts on a control token that is typed in this chat, so it "
                "cannot be kept as text; remove the token, or use --special-tokens parse"
            )
        return found

    def _compare(
        self, dialect: Dialect, chat: Chat, text: str, size: int, markup: set[str]
    ) -> tuple[list[TextRange], Chat, Trace] | None:
        messages = [self._spoiled(message, set()) for message in chat.messages]
        for message, original in zip(messages, chat.messages, strict=True):
            if markup and original["role"] == "assistant" and "content" in original:
                message["content"] = self._spoiled(original["content"], markup)
        spoiled = Chat(messages, chat.trainable, self._spoiled(chat.tools, set()))
        try:
            trace = dialect.render(spoiled.messages, spoiled.tools, size)
        except TemplateFailure:
            return None
        if len(trace.text) != len(text):
            return None
        literals = [span for span in self.find(text) if trace.text[span[0]] != text[span[0]]]
        after = 0
        for start, _ in [*literals, (len(text), 0)]:
            if text[after:start] != trace.text[after:start]:
                return None
            after = start + 1
        return literals, spoiled, trace

    def _spoiled(self, value: Any, keep: set[str]) -> Any:
        if isinstance(value, str):
            return self._pattern.sub(lambda m: m[0] if m[0] in keep else _spoil(m[0]), value)
        if isinstance(value, dict):
            return {self._spoiled(k, keep): self._spoiled(v, keep) for k, v in value.items()}
        if isinstance(value, list):
            return [self._spoiled(item, keep) for item in value]
        return value
