"""The shapes that are recognised without flags: one entry each."""

from dataclasses import dataclass, field

# What a column can stand for, as in --field ROLE=COLUMN
ROLES = (
    "text",
    "id",
    "messages",
    "tools",
    "system",
    "history",
    "prompt",
    "input",
    "completion",
    "chosen",
    "rejected",
    "label",
)
# A record must have a value for each of these that its shape has.
BODY_ROLES = ("messages", "prompt", "completion", "chosen", "rejected")

Names = dict[str, tuple[str, ...]]


@dataclass(frozen=True)
class KnownShape:
    """Column names by role. Of several names for a role, the first one found is used."""

    name: str
    kind: str
    """`chat` sends strings through the chat template, `completion` leaves them as they are."""
    needs: Names
    may_have: Names = field(default_factory=dict)

    @property
    def paired(self) -> bool:
        return "chosen" in self.needs


_CONTEXT: Names = {"system": ("system", "system_prompt"), "tools": ("tools", "functions")}
_LABELLED: Names = _CONTEXT | {"label": ("label", "kto_tag", "desirable")}
_ALPACA: Names = {"input": ("input", "context"), "history": ("history",)}
_SHAREGPT = ("conversations", "conversation")
_REPLY = ("output", "response", "answer", "completion")
_SIDES: Names = {
    "chosen": ("chosen", "chosen_messages", "chosen_response", "response_chosen"),
    "rejected": ("rejected", "rejected_messages", "rejected_response", "response_rejected"),
}
_OPENAI: Names = {
    "prompt": ("input.messages",),
    "chosen": ("preferred_output",),
    "rejected": ("non_preferred_output",),
}

# The first shape of pairs that fits is taken. Among the others, two that fit are an ambiguity.
KNOWN_SHAPES = (
    KnownShape("OpenAI preference pairs", "chat", _OPENAI, {"tools": ("input.tools", "tools")}),
    KnownShape("preference pairs", "completion", {"prompt": ("prompt",), **_SIDES}, _CONTEXT),
    KnownShape(
        "ShareGPT preference pairs",
        "chat",
        {"messages": (*_SHAREGPT, "messages"), **_SIDES},
        _CONTEXT,
    ),
    KnownShape(
        "Alpaca preference pairs",
        "chat",
        {"prompt": ("instruction", "question", "query", "input"), **_SIDES},
        _CONTEXT | _ALPACA,
    ),
    KnownShape("preference pairs with the prompt in both sides", "completion", _SIDES, _CONTEXT),
    KnownShape(
        "chats", "chat", {"messages": ("messages", "chat", "dialog", "dialogue")}, _LABELLED
    ),
    KnownShape("ShareGPT chats", "chat", {"messages": _SHAREGPT}, _LABELLED),
    KnownShape(
        "prompts and completions",
        "completion",
        {"prompt": ("prompt",), "completion": ("completion", "response", "answer", "output")},
        _LABELLED,
    ),
    KnownShape(
        "Alpaca instructions",
        "chat",
        {"prompt": ("instruction",), "completion": _REPLY},
        _LABELLED | _ALPACA,
    ),
    KnownShape(
        "questions and answers",
        "chat",
        {"prompt": ("question", "query", "problem", "input"), "completion": (*_REPLY, "solution")},
        _LABELLED | _ALPACA,
    ),
    KnownShape("text", "text", {"text": ("text",)}),
)

OTHER_TEXT_NAMES = (
    "content",
    "contents",
    "raw_content",
    "body",
    "document",
    "article",
    "code",
    "story",
    "passage",
    "sentence",
    "markdown",
)
"""Taken as text only when nothing else fits and the record has just one of them."""

ID_NAMES = ("id", "_id", "uuid", "doc_id")
