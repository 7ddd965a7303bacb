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
    "completions",
    "chosen",
    "rejected",
    "label",
    "reasoning",
    "segments",
    "template_vars",
    "enable_thinking",
    "weight",
    "images",
)
# A record must have a value for each of these that its shape has.
BODY_ROLES = ("messages", "prompt", "completion", "completions", "chosen", "rejected", "segments")
# Plain text has no place for these.
TEMPLATE_ROLES = ("reasoning", "template_vars", "enable_thinking")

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

    @property
    def grouped(self) -> bool:
        return "completions" in self.needs


_SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
_CONTEXT: Names = {
    "system": _SYSTEM,
    "tools": ("tools", "functions", "toolconfig.tools", "chat_template_kwargs.tools"),
    "template_vars": ("chat_template_kwargs",),
    "enable_thinking": ("enable_thinking",),
    "images": ("images", "image", "image_url"),
}
_UNPAIRED: Names = _CONTEXT | {
    "label": ("label", "kto_tag", "desirable"),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
}
_HISTORY: Names = {"history": ("history",)}
_ALPACA: Names = _HISTORY | {"input": ("input", "context")}
# As in OpenAI's Responses
_INSTRUCTED: Names = {"system": (*_SYSTEM, "instructions")}
_QUESTION = ("instruction", "question", "query", "input")
_SHAREGPT = ("conversations", "conversation")
_REPLY = ("output", "response", "answer", "completion")
_SIDES: Names = {
    "chosen": ("chosen", "chosen_messages", "chosen_response", "response_chosen"),
    "rejected": ("rejected", "rejected_messages", "rejected_response", "response_rejected"),
}
_GROUP: Names = {"completions": ("completions", "responses", "generations")}
_OPENAI: Names = {
    "prompt": ("input.messages",),
    "chosen": ("preferred_output",),
    "rejected": ("non_preferred_output",),
}

# The first shape of pairs that fits is taken. Among the others, two that fit are an ambiguity.
KNOWN_SHAPES = (
    KnownShape(
        "OpenAI preference pairs", "chat", _OPENAI, _CONTEXT | {"tools": ("input.tools", "tools")}
    ),
    KnownShape(
        "preference pairs", "completion", {"prompt": ("prompt",), **_SIDES}, _CONTEXT | _HISTORY
    ),
    KnownShape(
        "ShareGPT preference pairs",
        "chat",
        {"messages": (*_SHAREGPT, "messages"), **_SIDES},
        _CONTEXT,
    ),
    KnownShape(
        "Alpaca preference pairs", "chat", {"prompt": _QUESTION, **_SIDES}, _CONTEXT | _ALPACA
    ),
    KnownShape(
        "preference pairs", "chat", {"messages": ("context", "history"), **_SIDES}, _CONTEXT
    ),
    KnownShape("preference pairs with the prompt in both sides", "completion", _SIDES, _CONTEXT),
    KnownShape(
        "ms-swift preference pairs",
        "chat",
        {"chosen": ("messages", *_SHAREGPT), "rejected": _SIDES["rejected"]},
        _CONTEXT,
    ),
    KnownShape(
        "ms-swift preference pairs",
        "chat",
        {"prompt": (*_QUESTION, "prompt"), "chosen": _REPLY, "rejected": ("rejected_response",)},
        _CONTEXT | _ALPACA,
    ),
    KnownShape(
        "groups of completions",
        "completion",
        {"prompt": ("prompt",), **_GROUP},
        _CONTEXT | _HISTORY,
    ),
    KnownShape(
        "groups of answers",
        "chat",
        {"prompt": (*_QUESTION, "problem"), **_GROUP},
        _CONTEXT | _ALPACA,
    ),
    KnownShape(
        "groups of replies", "chat", {"messages": ("messages", *_SHAREGPT), **_GROUP}, _CONTEXT
    ),
    KnownShape(
        "chats",
        "chat",
        {"messages": ("messages", "chat", "dialog", "dialogue", "contents")},
        _UNPAIRED | _INSTRUCTED,
    ),
    KnownShape("ShareGPT chats", "chat", {"messages": _SHAREGPT}, _UNPAIRED),
    KnownShape(
        "prompts and completions",
        "completion",
        {"prompt": ("prompt",), "completion": ("completion", "response", "answer", "output")},
        _UNPAIRED | _HISTORY,
    ),
    KnownShape(
        "Alpaca instructions",
        "chat",
        {"prompt": ("instruction",), "completion": _REPLY},
        _UNPAIRED | _ALPACA,
    ),
    KnownShape(
        "questions and answers",
        "chat",
        {"prompt": ("question", "query", "problem", "input"), "completion": (*_REPLY, "solution")},
        _UNPAIRED | _ALPACA | _INSTRUCTED,
    ),
    KnownShape("Axolotl segments", "completion", {"segments": ("segments",)}),
    KnownShape("text", "text", {"text": ("text",)}),
)
KNOWN_NAMES = frozenset(
    name
    for known in KNOWN_SHAPES
    for own in (known.needs | known.may_have).values()
    for name in own
)


def usual_names(role: str) -> set[str]:
    """The columns that have this role in some shape that needs it."""
    return {name for known in KNOWN_SHAPES for name in known.needs.get(role, ())}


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
# A record's own training mark. A `loss` of 2.3 is no mark, but a score.
WEIGHT_NAMES = ("weight", "loss_weight", "sample_weight", "loss_scale")
SWITCH_NAMES = ("train", "training", "loss", "loss_mask")
