"""Tells control tokens that were typed in a record, the literals, from the template's own.

The chat is rendered again with each typed token spoiled. The two texts differ at the literals:

    <user>Say <eos><eos>
    <user>Say ~eos><eos>
"""

from typing import Any

import msgspec

from packprep.errors import RecordError
from packprep.pipeline.chat.dialect import Dialect
from packprep.pipeline.chat.ranges import TextRange
from packprep.pipeline.chat.template import TemplateFailure, Trace
from packprep.pipeline.shapes.example import Chat
from packprep.pipeline.tokenizing.controls import Controls

to_json = msgspec.json.Encoder(enc_hook=str).encode


def _spoil(token: str) -> str:
    """Text of the same length that is not the token, and that no escaping changes."""
    return ("^" if token[0] == "~" else "~") + token[1:]


class TypedControls(Controls):
    def __init__(self, tokens: list[str]) -> None:
        super().__init__(token for token in tokens if token.strip())
        # Latin-1 maps bytes to characters one to one, and is quicker to decode than UTF-8.
        self._in_json = Controls(to_json(token)[1:-1].decode("latin-1") for token in self.tokens)

    def occur_in_json(self, encoded: bytes) -> bool:
        return self._in_json.occur_in(encoded.decode("latin-1"))

    def separate(
        self, dialect: Dialect, chat: Chat, text: str, size: int
    ) -> tuple[list[TextRange], Chat, Trace]:
        """Where the literals are in `text`; and the spoiled chat, with its render."""
        found = self._compare(dialect, chat, text, size, set())
        if found is None:
            # The template acts on some, as on </think> in an answer: those are its own markup.
            answers = [m.get("content", "") for m in chat.messages if m["role"] == "assistant"]
            typed = {token for answer in answers for token in self.pattern.findall(answer)}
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
            return self.pattern.sub(lambda m: m[0] if m[0] in keep else _spoil(m[0]), value)
        if isinstance(value, dict):
            return {self._spoiled(k, keep): self._spoiled(v, keep) for k, v in value.items()}
        if isinstance(value, list):
            return [self._spoiled(item, keep) for item in value]
        return value
