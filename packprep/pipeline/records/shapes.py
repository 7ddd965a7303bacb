"""The shapes of record that packprep knows without flags, and the `Shape` that a file turns out
to have.

A shape gives each column a role. To add one, add a row to the table in docs/chats.md, and an
entry to `KNOWN_SHAPES`, after those with the same roles:

    KnownShape(
        "riddles",
        kind="chat",
        needs={"prompt": ("riddle",), "completion": ("solution", "key")},
        may_have=_SINGLE_EXTRAS,
    )

Then {"Riddle": "...", "key": "..."} is a chat of two messages. Write the names in lower case, with
a dot for nesting. The spelling of keys within messages is a matter for forms.py.
"""

from dataclasses import dataclass, field

from packprep.formats.columns import Column
from packprep.pipeline.records.fields import WHOLE_RECORD, possible_columns

# A column can have these roles, as in --field ROLE=COLUMN. parse.py gives each its meaning.
COLUMN_ROLES = (
    *("text", "id", "messages", "tools", "system", "history", "prompt", "input"),
    *("completion", "completions", "chosen", "rejected", "ranked", "label", "reasoning"),
    *("segments", "template_vars", "enable_thinking", "weight", "images"),
)
# Every record must have a value for each of these roles that its shape has.
BODY_ROLES = (
    *("messages", "prompt", "completion", "completions"),
    *("chosen", "rejected", "ranked", "segments"),
)
# These roles mean something only to a chat template.
TEMPLATE_ROLES = ("reasoning", "template_vars", "enable_thinking")
# Naming this as the column of an optional role switches the role off: --field label=none.
NO_COLUMN = "none"

NamesByRole = dict[str, tuple[str, ...]]


@dataclass(frozen=True)
class KnownShape:
    """The names that the columns of a shape may have. For each role, the first one found wins."""

    name: str
    """What the build calls such records in its summary and in the manifest."""
    kind: str
    """The default of --kind. With `chat`, which suits bare questions, strings go through the chat
    template. With `completion` they stay as they are, unless the records also have messages, a
    system prompt, tools, a history or images. With `text` they always do."""
    needs: NamesByRole
    may_have: NamesByRole = field(default_factory=dict)

    @property
    def paired(self) -> bool:
        """Whether a record has a chosen and a rejected answer, or a ranking that gives them."""
        return "chosen" in self.needs or "ranked" in self.needs

    @property
    def grouped(self) -> bool:
        """Whether a record has a list of answers."""
        return "completions" in self.needs


_SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
_QUESTION = ("instruction", "question", "query", "input")
_ANSWER = ("output", "response", "answer", "completion")
_SHAREGPT = ("conversations", "conversation")
_CHOSEN = ("chosen", "chosen_messages", "chosen_response", "response_chosen")
_REJECTED = ("rejected", "rejected_messages", "rejected_response", "response_rejected")
_GROUP = ("completions", "responses", "generations")
_RANKED = (*_GROUP, "answers")

# Any record for fine-tuning may have these columns.
_EXTRAS: NamesByRole = {
    "system": _SYSTEM,
    "tools": ("tools", "functions", "toolconfig.tools", "chat_template_kwargs.tools"),
    "template_vars": ("chat_template_kwargs",),
    "enable_thinking": ("enable_thinking",),
    "images": ("images", "image", "image_url"),
}
# A record with a single answer may also have a label for it, and the reasoning that led to it.
_SINGLE_EXTRAS: NamesByRole = _EXTRAS | {
    "label": ("label", "kto_tag", "desirable"),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
}
_HISTORY: NamesByRole = {"history": ("history",)}
_ALPACA: NamesByRole = _HISTORY | {"input": ("input", "context")}
# OpenAI's Responses call the system prompt `instructions`.
_INSTRUCTIONS: NamesByRole = {"system": (*_SYSTEM, "instructions")}

# The order matters when several fit. The rules are at the top of choose.py.
KNOWN_SHAPES = (
    KnownShape(
        "OpenAI preference pairs",
        kind="chat",
        needs={
            "prompt": ("input.messages",),
            "chosen": ("preferred_output",),
            "rejected": ("non_preferred_output",),
        },
        may_have=_EXTRAS | {"tools": ("input.tools", "tools")},
    ),
    KnownShape(
        "preference pairs",
        kind="completion",
        needs={"prompt": ("prompt",), "chosen": _CHOSEN, "rejected": _REJECTED},
        may_have=_EXTRAS | _HISTORY,
    ),
    KnownShape(
        "ShareGPT preference pairs",
        kind="chat",
        needs={"messages": (*_SHAREGPT, "messages"), "chosen": _CHOSEN, "rejected": _REJECTED},
        may_have=_EXTRAS,
    ),
    KnownShape(
        "Alpaca preference pairs",
        kind="chat",
        needs={"prompt": _QUESTION, "chosen": _CHOSEN, "rejected": _REJECTED},
        may_have=_EXTRAS | _ALPACA,
    ),
    KnownShape(
        "preference pairs",
        kind="chat",
        needs={"messages": ("context", "history"), "chosen": _CHOSEN, "rejected": _REJECTED},
        may_have=_EXTRAS,
    ),
    KnownShape(
        "preference pairs with the prompt in both sides",
        kind="completion",
        needs={"chosen": _CHOSEN, "rejected": _REJECTED},
        may_have=_EXTRAS,
    ),
    KnownShape(
        "ms-swift preference pairs",
        kind="chat",
        needs={"chosen": ("messages", *_SHAREGPT), "rejected": _REJECTED},
        may_have=_EXTRAS,
    ),
    KnownShape(
        "ms-swift preference pairs",
        kind="chat",
        needs={
            "prompt": (*_QUESTION, "prompt"),
            "chosen": _ANSWER,
            "rejected": ("rejected_response",),
        },
        may_have=_EXTRAS | _ALPACA,
    ),
    KnownShape(
        "ranked completions",
        kind="completion",
        needs={"prompt": ("prompt",), "ranked": _RANKED},
        may_have=_EXTRAS | _HISTORY,
    ),
    KnownShape(
        "ranked answers",
        kind="chat",
        needs={"prompt": (*_QUESTION, "problem"), "ranked": _RANKED},
        may_have=_EXTRAS | _ALPACA,
    ),
    KnownShape(
        "ranked replies",
        kind="chat",
        needs={"messages": ("context", "messages", *_SHAREGPT), "ranked": _RANKED},
        may_have=_EXTRAS,
    ),
    KnownShape(
        "groups of completions",
        kind="completion",
        needs={"prompt": ("prompt",), "completions": _GROUP},
        may_have=_EXTRAS | _HISTORY,
    ),
    KnownShape(
        "groups of answers",
        kind="chat",
        needs={"prompt": (*_QUESTION, "problem"), "completions": _GROUP},
        may_have=_EXTRAS | _ALPACA,
    ),
    KnownShape(
        "groups of replies",
        kind="chat",
        needs={"messages": ("messages", *_SHAREGPT), "completions": _GROUP},
        may_have=_EXTRAS,
    ),
    KnownShape(
        "chats",
        kind="chat",
        needs={"messages": ("messages", "chat", "dialog", "dialogue", "contents")},
        may_have=_SINGLE_EXTRAS | _INSTRUCTIONS,
    ),
    KnownShape(
        "ShareGPT chats", kind="chat", needs={"messages": _SHAREGPT}, may_have=_SINGLE_EXTRAS
    ),
    KnownShape(
        "prompts and completions",
        kind="completion",
        needs={"prompt": ("prompt",), "completion": ("completion", "response", "answer", "output")},
        may_have=_SINGLE_EXTRAS | _HISTORY,
    ),
    KnownShape(
        "Alpaca instructions",
        kind="chat",
        needs={"prompt": ("instruction",), "completion": _ANSWER},
        may_have=_SINGLE_EXTRAS | _ALPACA,
    ),
    KnownShape(
        "questions and answers",
        kind="chat",
        needs={
            "prompt": ("question", "query", "problem", "input"),
            "completion": (*_ANSWER, "solution"),
        },
        may_have=_SINGLE_EXTRAS | _ALPACA | _INSTRUCTIONS,
    ),
    KnownShape("Axolotl segments", kind="completion", needs={"segments": ("segments",)}),
    KnownShape("text", kind="text", needs={"text": ("text",)}),
)

# One of these is taken for the text if no shape fits, and the records have no second one.
OTHER_TEXT_NAMES = (
    *("content", "contents", "raw_content", "body", "document", "article"),
    *("code", "story", "passage", "sentence", "markdown"),
)
# Records of any shape may have an id, and a training mark that is a weight or a switch.
ID_NAMES = ("id", "_id", "uuid", "doc_id")
WEIGHT_NAMES = ("weight", "loss_weight", "sample_weight", "loss_scale")
SWITCH_NAMES = ("train", "training", "trainable", "loss", "loss_mask", "step_loss_mask")


def usual_names(role: str) -> set[str]:
    """The names of the columns that have this role in any shape that needs it."""
    return {name for known in KNOWN_SHAPES for name in known.needs.get(role, ())}


def all_known_names() -> set[str]:
    """The names of the columns that have any role in any shape."""
    names: set[str] = set()
    for known in KNOWN_SHAPES:
        names.update(*known.needs.values(), *known.may_have.values())
    return names


@dataclass(frozen=True, kw_only=True)
class Shape:
    """How to read the records of one file, as detect.py found it from the first of them."""

    name: str
    kind: str
    columns: dict[str, str]
    """The column for each role."""
    alternatives: NamesByRole = field(default_factory=dict)
    """The other names of each optional role, which any record may use."""
    message_keys: dict[str, str] = field(default_factory=dict)
    """The key of the messages for each role that has one, as with --field weight=messages.keep."""
    marks: tuple[str, ...] = ()
    """The columns that may hold a training mark for the whole record, or one for each message."""
    others: dict[str, bool] = field(default_factory=dict)
    """The first records' columns that have no role, and whether each has a value in any of them."""
    labelled: bool = False
    """Each record is marked as desirable or not, for KTO."""
    grouped: bool = False
    """Each record has a list of completions."""
    templated: bool = False
    """The records go through the chat template."""
    break_after_prompt: bool = False
    """The prompt was not written to run on into its answer, so plain text needs a break there."""
    encoded_roles: tuple[str, ...] = ()
    """The roles whose messages are stored in a string, as JSON or as Python."""
    prompt_repeated: bool = False
    """The strings of a pair or a group all start with the text of the prompt's column."""
    glued: bool = False
    """The records are plain text whose prompts run on into their answers, with no space between."""
    columnar: bool = True
    """The file is a table, whose schema adds null keys to tools and arguments. They are removed."""
    shows_images: bool = False
    """The first records have images, or a column for them."""
    takes_images: bool = False
    """The build has a processor for images."""
    image_folder: str | None = None
    """The folder from which the paths of images start."""
    kept: tuple[Column, ...] = ()
    """The columns to store beside the tokens."""
    kept_as_text: bool = False
    """The numbers in the kept columns are written as text, since CSV has nothing else."""
    compared: tuple[str, ...] = ()
    """The columns that --where reads."""

    @property
    def stored_kind(self) -> str:
        """Tokenized records count as text if all their tokens are trained, else as completions."""
        if self.kind == "tokens":
            return "completion" if {"mask", "labels"} & self.columns.keys() else "text"
        return self.kind

    @property
    def is_whole_chat(self) -> bool:
        """Whether a record is one list of messages, so that a list of marks can stand beside it."""
        return self.kind == "chat" and self.columns.keys() & BODY_ROLES == {"messages"}

    @property
    def reads_image_tags(self) -> bool:
        """Whether <img>a.png</img> in the text is an image. --field images=none says it is not."""
        return "images" in self.columns or self.columns.get("messages") == WHOLE_RECORD

    @property
    def used(self) -> list[str]:
        """Every column that may be read."""
        columns = list(self.columns.values())
        for names in self.alternatives.values():
            columns += names
        columns += self.marks
        columns += self.compared
        columns += [column.name for column in self.kept]
        return [name for column in columns for name in possible_columns(column)]


def answer_column(columns: dict[str, str]) -> str:
    """Among a shape's columns, that of the answer, or of the first answer if there are several."""
    single = columns.get("completion") or columns.get("chosen")
    return single or (columns.get("completions") or columns["ranked"]) + ".0"
