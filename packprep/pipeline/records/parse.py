"""Parses a record of a known shape into an example.

    {"instruction": "Name a fish", "input": "Of the sea", "output": "Cod", "system": "Be brief."}
    -> values by role:  prompt, input, completion, system
    -> one side:        system "Be brief.", user "Name a fish\\n\\nOf the sea", assistant "Cod"

`RecordParser` finds each role's value. `_ExampleBuilder` then takes the values out one by one, with
the methods of roles.py, to make the sides as chats or as plain text. What it leaves is unread.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from packprep.errors import RecordError
from packprep.pipeline.options import fold
from packprep.pipeline.records import forms
from packprep.pipeline.records.example import Chat, Completion, Example, Message
from packprep.pipeline.records.fields import (
    WHOLE_RECORD,
    UnreadKeys,
    column_getter,
    decode_structure,
    decoded_or_same,
    fold_key,
    is_empty,
    is_list,
    is_setting,
    may_hold,
    split_joined,
)
from packprep.pipeline.records.images import place_named_images, refuse_boxes, split_named_images
from packprep.pipeline.records.messages import with_marks
from packprep.pipeline.records.parts import media_error
from packprep.pipeline.records.roles import RoleValues, as_string
from packprep.pipeline.records.shapes import BODY_ROLES, COLUMN_ROLES, Shape
from packprep.pipeline.records.sides import (
    after_prompt,
    best_and_worst,
    make_pair,
    prompt_to_add,
    reply_start,
    shared_prompt,
    switch_off_first,
    without_prompt,
)
from packprep.pipeline.records.survey import spells_structure
from packprep.pipeline.records.tools import are_calls_to, order_results, read_tools
from packprep.weights.marks import as_switch

# The value of each of these roles is a list, so a string there must spell one.
_LIST_ROLES = ("messages", "segments", "completions", "ranked")


def parse(shape: Shape, record: Any) -> Example:
    """Parses a single record. For many, one `RecordParser` is quicker."""
    return RecordParser(shape).parse(record)


class _Lookup(NamedTuple):
    """A column in which a role's value may be."""

    role: str
    column: str
    get: Callable[[Any], Any]


class RecordParser:
    """Parses the records of one file."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        # Most records of a file have the same keys, so where to look is worked out once for those.
        self._lookups = lru_cache(maxsize=256)(self._plan_lookups)

    def parse(self, record: Any) -> Example:
        """Raises RecordError for a record that lacks the shape, or holds audio or video."""
        lookups, media_keys, marks = self._lookups(
            tuple(record) if isinstance(record, dict) else ()
        )
        for key in media_keys:
            if record[key]:
                raise media_error(f"the field {key!r}")
        builder = _ExampleBuilder(self._shape)
        for role, column, get in lookups:
            value = get(record)
            if role in BODY_ROLES:
                if value is None or isinstance(value, str):
                    value = self._check_body(role, column, value)
            elif is_empty(value):
                continue
            if role not in builder.values:
                builder.values[role] = value
                builder.columns[role] = column or role
            elif value != builder.values[role]:
                builder.example.unread.append((column, value))
        for column in marks:
            value = column_getter(column)(record)
            if is_list(value) and not is_empty(value):
                builder.values["messages"] = with_marks(builder.values["messages"], value, column)
        example = builder.build()
        if self._shape.takes_images or (isinstance(record, dict) and "objects" in record):
            refuse_boxes(example, record)
        return example

    def _plan_lookups(self, keys: tuple[Any, ...]) -> tuple[list[_Lookup], list[str], list[str]]:
        """For a record with these keys: where each role may be, media, and a list of marks."""
        lookups = []
        for role in COLUMN_ROLES:
            if role not in self._shape.columns or role == "id":
                continue
            for column in (self._shape.columns[role], *self._shape.alternatives.get(role, ())):
                look_always = role in BODY_ROLES or "+" in column or column == WHOLE_RECORD
                if role == "images" and "+" in column:
                    lookups.append(_Lookup(role, column, _joined_list_getter(column)))
                elif look_always or may_hold(keys, fold(column)):
                    lookups.append(_Lookup(role, column, column_getter(column)))
        media_keys = [key for key in keys if fold_key(key) in forms.MEDIA_KEYS]
        marks = self._shape.marks if self._shape.is_whole_chat else ()
        return lookups, media_keys, [column for column in marks if may_hold(keys, fold(column))]

    def _check_body(self, role: str, column: str, text: str | None) -> Any:
        """The value of a role that every record needs, decoded if the string spells it."""
        if text is None:
            raise RecordError(
                f"the field {column!r} is missing or null; "
                f"add it, or name another with --field {role}=COLUMN"
            )
        if role in _LIST_ROLES or role in self._shape.encoded_roles:
            return decode_structure(text, f"the field {column!r}")
        if spells_structure(text):
            raise RecordError(
                f"the field {column!r} holds messages written as a string, and in the file's "
                "first records it holds prose; put such records in a file of their own"
            )
        return text


def _joined_list_getter(column: str) -> Callable[[Any], list[Any]]:
    """For --field images=front+back, where the columns make one list and not one text."""

    def get(record: Any) -> list[Any]:
        items = []
        for name in split_joined(column):
            value = column_getter(name)(record)
            if not is_empty(value):
                items += value if type(value) is list else [value]
        return items

    return get


class _ExampleBuilder(RoleValues):
    """Makes the example of one record from its values."""

    __slots__ = ()

    def build(self) -> Example:
        example = self.example
        named_images = None
        if "images" in self.values:
            names, listed = split_named_images(self.values.pop("images"))
            example.listed_images = self._parser.read_images(listed)
            if names:
                named_images = dict(zip(names, example.listed_images, strict=True))
        if "ranked" in self.values:
            column = self.columns["chosen"] = self.columns["rejected"] = self.columns["ranked"]
            pair = best_and_worst(self.values.pop("ranked"), column, example)
            self.values["chosen"], self.values["rejected"] = pair
        if self._shape.prompt_repeated:
            self._remove_repeated_prompt()
        try:
            example.sides = self._make_chats() if self._shape.templated else self._make_plain()
        except RecursionError:
            raise RecordError(
                "the record is nested too deeply; flatten its tools or calls"
            ) from None
        if self._parser.needs_listed_images and not example.listed_images:
            raise RecordError(
                "a part stands for an image, but the record lists none; "
                "name their column with --field images=COLUMN"
            )
        if self._shape.takes_images:
            place_named_images(example, named_images or {}, self._parser, self._shape)
        if self.values or self._shape.labelled:
            example.desirable = self._take_label()
            example.variables = self._take_variables()
            example.unread += [(self.columns[role], value) for role, value in self.values.items()]
        return example

    # Sides that go through the chat template

    def _make_chats(self) -> tuple[Chat, ...]:
        values = self.values
        shape = self._shape
        tools = read_tools(values.pop("tools"), shape.columnar) if "tools" in values else None
        # Most records have nothing else but messages, and the steps below would not change those.
        if len(values) == 1 and type(values.get("messages")) is list and not shape.labelled:
            chat = self._parser.read_chat(values["messages"], self.columns["messages"])
            if chat.messages:
                if tools or chat.tools:
                    self._choose_tools(chat, tools, chat.tools)
                    self._parser.read_calls_in_answers(chat, self.columns["messages"])
                values.clear()
                return (chat,)

        prompt_is_string = isinstance(values.get("prompt"), str)
        opening = self._take_opening(tools)
        if "chosen" in values:
            sides = self._take_pair(opening.messages, prompt_is_string, tools)
        elif "completion" in values or shape.grouped:
            sides = self._take_answers(opening.messages, tools)
        else:
            sides = [opening]
            if shape.labelled:
                # The label judges the reply to the last user's message, not the turns before it.
                switch_off_first(opening, reply_start(opening.messages))

        history = self._take_history()
        system = self._take_system()
        if shape.labelled or shape.grouped or len(sides) == 2:
            switch_off_first(history, len(history.messages))
        for side in sides:
            if not side.messages:
                raise RecordError("the chat has no messages; remove the record")
            self._choose_tools(side, tools, side.tools or opening.tools or history.tools)
            if side is not opening and opening.messages and opening.messages[-1]["role"] != "user":
                order_results(side)  # The calls may be in the prompt, and their results after it.
            self._insert_context(side, history, system)
            if side.tools:
                self._parser.read_calls_in_answers(side, self._chat_column())
        self._take_reasoning(sides[0].messages[-1])
        return tuple(sides)

    def _choose_tools(self, side: Chat, tools: Any, listed_within: Any) -> None:
        """The record's tools replace any that its messages list."""
        side.tools = tools or listed_within
        if listed_within and listed_within != side.tools:
            self.example.unread_keys.append((f"{self._chat_column()}.tools", listed_within))

    def _chat_column(self) -> str:
        return self.columns.get("messages") or self.columns.get("prompt") or self.columns["chosen"]

    def _take_opening(self, tools: Any) -> Chat:
        """The messages before the answers, or the whole chat if the record has no others."""
        if "messages" in self.values:
            return self._read_chat(self.values.pop("messages"), self.columns["messages"], tools)
        if isinstance(self.values.get("prompt"), list | dict):
            return self._read_chat(self.values.pop("prompt"), self.columns["prompt"], tools)
        if "prompt" in self.values:
            question = self._take_prompt_text()
            if not question.strip():
                self.example.unasked.append(self.columns["prompt"])
            return Chat([{"role": "user", "content": question}], [False])
        if isinstance(self.values["chosen"], str):
            raise RecordError(
                "strings with the prompt in both sides cannot be cut into turns; "
                "leave out --kind chat and any system column, or add --field prompt=COLUMN"
            )
        return Chat([], [])

    def _take_pair(self, prompt: list[Message], prompt_is_string: bool, tools: Any) -> list[Chat]:
        chosen, rejected = (
            self._read_answer(self.values.pop(role), role, self.columns[role], tools)
            for role in ("chosen", "rejected")
        )
        prompt, replaced = prompt_to_add(prompt, chosen.messages, prompt_is_string)
        if replaced:
            column = self.columns.get("prompt") or self.columns["messages"]
            self.example.unread.append((column, replaced))
        return make_pair(prompt, chosen, rejected)

    def _take_answers(self, prompt: list[Message], tools: Any) -> list[Chat]:
        """A side for the record's completion, or for each completion of its group."""
        if self._shape.grouped:
            answers = self._take_completions()
            column = self.columns["completions"]
            if "messages" in self.columns and prompt and prompt[-1]["role"] == "assistant":
                # The completions take the place of the answer that ends the chat.
                self.example.unread.append((self.columns["messages"], prompt[-1:]))
                prompt = prompt[:-1]
        else:
            answers = [self.values.pop("completion")]
            column = self.columns["completion"]
        replies = [self._read_answer(answer, "completion", column, tools) for answer in answers]
        return [after_prompt(prompt, without_prompt(prompt, reply)) for reply in replies]

    def _read_answer(self, value: Any, role: str, column: str, tools: Any) -> Chat:
        if tools and are_calls_to(tools, decoded_or_same(value)):
            value = {"role": "assistant", "tool_calls": value}
        if isinstance(value, list | dict):
            return self._read_chat(value, column, tools)
        text = as_string(value, role)
        is_missing = role == "completion" and not text.strip()
        if is_missing:
            self.example.unanswered.append(column)
        return Chat([{"role": "assistant", "content": text}], [not is_missing])

    def _read_chat(self, value: Any, column: str, tools: Any) -> Chat:
        """Reads messages, which may be wrapped as {"messages": [...], "tools": [...]}."""
        if type(value) is not dict or "messages" not in value or forms.is_message(value):
            return self._parser.read_chat(value, column)
        keys = UnreadKeys(value, column)
        chat = self._parser.read_chat(keys.pop("messages", None), f"{column}.messages")
        if not tools:
            chat.tools = read_tools(keys.pop("tools", None), self._shape.columnar) or chat.tools
        self.example.unread += keys.leftovers()
        return chat

    def _insert_context(self, chat: Chat, history: Chat, system: str) -> None:
        """Puts the system prompt first and the history after it, unless the chat has its prompt."""
        start = 1 if chat.messages[0]["role"] == "system" else 0
        chat.messages[start:start] = history.messages
        chat.trainable[start:start] = history.trainable
        if system and chat.messages[0]["role"] != "system":
            chat.messages.insert(0, {"role": "system", "content": system})
            chat.trainable.insert(0, False)
        elif system and chat.messages[0]["content"] != system:
            self.example.unread.append((self.columns["system"], system))

    def _take_reasoning(self, last: Message) -> None:
        """A column of reasoning belongs to the last answer, unless that has some already."""
        reasoning = self.values.get("reasoning")
        if not isinstance(reasoning, str) or is_setting(reasoning) or last["role"] != "assistant":
            return
        if "reasoning_content" not in last and "</think>" not in last.get("content", ""):
            last["thinking"] = last["reasoning_content"] = self.values.pop("reasoning")

    # Sides of plain text

    def _make_plain(self) -> tuple[Completion, ...]:
        if "segments" in self.values:
            return (self._take_segments(),)
        if read_tools(self.values.pop("tools", None), columnar=False):
            raise RecordError("plain text has no place for tools; use --kind chat")

        if "chosen" in self.values:
            answers = [self._take_text("chosen"), self._take_text("rejected")]
        else:
            role = "completions" if self._shape.grouped else "completion"
            listed = self._take_completions() if self._shape.grouped else [self.values.pop(role)]
            answers = [as_string(answer, "completion") for answer in listed]
            if not all(answers):
                self.example.unanswered.append(self.columns[role])

        if "prompt" in self.values:
            prompt = self._take_prompt_text()
        else:
            prompt = shared_prompt(*answers)
            answers = [answer.removeprefix(prompt) for answer in answers]
        if self.values:
            history = self._take_history_texts()
            prompt = "\n\n".join(filter(None, [self._take_system(), *history, prompt]))
        if self._shape.break_after_prompt and prompt and not prompt[-1].isspace():
            prompt += "\n\n"
        return tuple([Completion(prompt, answer) for answer in answers])

    def _take_history_texts(self) -> list[str]:
        texts = []
        for message in self._take_history().messages:
            texts.append(message.pop("content", ""))
            for key, value in message.items():
                # `thinking` and `reasoning` only repeat `reasoning_content`.
                if key not in ("role", "thinking", "reasoning"):
                    self.example.unread.append((f"{self.columns['history']}.{key}", value))
        return texts

    def _take_segments(self) -> Completion:
        """Joins Axolotl's segments. The prompt is all before the first one that is trained."""
        segments = self.values.pop("segments")
        joined = ""
        untrained = []
        trained_starts = []
        for segment in segments if isinstance(segments, list) else [None]:
            keys = UnreadKeys(
                segment if isinstance(segment, dict) else {}, self.columns["segments"]
            )
            text = keys.pop("text", None)
            is_trained = as_switch(keys.pop("label", None))
            if not isinstance(text, str) or is_trained is None:
                raise RecordError('write each segment as {"label": true or false, "text": "..."}')
            self.example.unread += keys.leftovers()
            if is_trained:
                trained_starts.append(len(joined))
            else:
                untrained.append((len(joined), len(joined) + len(text)))
            joined += text
        cut = min(trained_starts, default=len(joined))
        return Completion(joined[:cut], joined[cut:], untrained)
