"""Parses messages, in any of the forms that forms.py lists, into the one that templates read.

    {"from": "gpt", "value": "Wait."},
    {"from": "function_call", "value": '{"name": "tide", "arguments": {}}'}
    -> {"role": "assistant", "content": "Wait.", "tool_calls": [{"type": "function", ...}]}

Each message of the record becomes one or more `Turn`s. Neighbours that are really one turn of the
assistant are joined, as above, and each turn is then written out as a message with its weight.
What lies within a message's content is left to parts.py.
"""

import re
from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.options import fold
from packprep.pipeline.records import forms
from packprep.pipeline.records.example import Chat, MixedWeights
from packprep.pipeline.records.fields import (
    UnreadKeys,
    as_list,
    decode_python_calls,
    decoded_or_same,
    describe_type,
    fold_key,
    is_empty,
)
from packprep.pipeline.records.parts import (
    CONTENT,
    REASONING,
    PartParser,
    Turn,
    as_json,
    media_error,
)
from packprep.pipeline.records.shapes import SWITCH_NAMES
from packprep.pipeline.records.tools import (
    are_calls_to,
    order_results,
    read_tools,
    take_call,
    take_call_id,
)
from packprep.weights.marks import read_switch, read_weight, split_by_weight

_PYTHON_CALLS = fold_key(forms.PYTHON_CALLS_KEY)
# This has a name so that a test can send every message the long way.
_PLAIN_ROLES = forms.SPEAKER_ROLES
_THINK_TAGS = re.compile(r"\s*<think>\n?(.*?)\n?</think>", re.DOTALL)
_CALL_TAGS = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


class MessageParser(PartParser):
    """Parses the messages of one record. Errors name the message by its number."""

    __slots__ = ()

    def read_chat(self, value: Any, path: str) -> Chat:
        """The chat in a list of messages, or in a single one."""
        if not isinstance(value, list):
            if not isinstance(value, dict):
                raise RecordError(
                    f"the messages are {describe_type(value)}; "
                    "write a list of objects with role and content"
                )
            value = [value]
        chat = Chat([], [])
        # The latest turn is held back, because the next message may continue it.
        latest: Turn | None = None
        latest_role = ""
        may_have_parallel_calls = False
        for number, raw in enumerate(value, 1):
            # Most messages are only a speaker and some text, and parse several times as quickly
            # without a `Turn`.
            if type(raw) is dict and len(raw) == 2:
                speaker = raw.get("role") or raw.get("from")
                text = raw.get(CONTENT) or raw.get("value")
                role = _PLAIN_ROLES.get(speaker) if type(speaker) is str else None
                may_continue_turn = role == latest_role == "assistant"
                if role and not may_continue_turn and type(text) is str and text.strip():
                    if latest:
                        self._append(chat, latest, path)
                        latest = None
                    chat.messages.append({"role": role, CONTENT: text})
                    chat.trainable.append(role == "assistant")
                    latest_role = role
                    continue
            try:
                turns = self._read_message(raw, path)
            except RecordError as error:
                raise RecordError(f"message {number}: {error}") from None
            for turn in turns:
                if not latest and turn.role == latest_role == "assistant":
                    # The plain message before this one may be the start of its turn.
                    del chat.messages[-1], chat.trainable[-1]
                    [latest] = self._read_message(value[number - 2], path)
                if len(turn.calls) > 1 or (latest and latest.calls and turn.role == "assistant"):
                    may_have_parallel_calls = True
                if latest and latest.is_continued_by(turn):
                    latest.extend(turn)
                else:
                    if latest:
                        self._append(chat, latest, path)
                    latest = turn
                latest_role = turn.role
        if latest:
            self._append(chat, latest, path)
        if may_have_parallel_calls:
            order_results(chat)
        return chat

    def read_calls_in_answers(self, chat: Chat, path: str) -> None:
        """An answer that is only the JSON of calls to the chat's tools is those calls (GLM-4)."""
        for index, message in enumerate(chat.messages):
            if message["role"] != "assistant" or "tool_calls" in message:
                continue
            value = decoded_or_same(message[CONTENT])
            if type(value) is str or isinstance(chat.trainable[index], MixedWeights):
                continue
            if are_calls_to(chat.tools or [], value if type(value) is list else [value]):
                message["tool_calls"] = self._read_calls(message.pop(CONTENT), f"{path}.content")
                order_results(chat)

    def _append(self, chat: Chat, turn: Turn, path: str) -> None:
        if turn.role == "system" and "tools" in turn.extras:
            # GLM-4 lists the tools in the system message, which may be there for nothing else.
            tools = read_tools(turn.extras.pop("tools"), self._shape.columnar)
            if tools:
                chat.tools = [*(chat.tools or ()), *tools]
                if turn.is_blank():
                    return
        weights = turn.weights()
        if weights and not turn.extras and turn.is_blank():
            self._example.unanswered.append(f"{path}.content")
        chat.messages.append(turn.as_message())
        chat.trainable.append(weights)

    def _read_message(self, raw: Any, path: str) -> list[Turn]:
        """The turns in one entry of a list of messages."""
        if not isinstance(raw, dict):
            raise RecordError(f"it is {describe_type(raw)}; write an object with role and content")
        keys = UnreadKeys(raw, path)
        speaker = keys.take(forms.SPEAKER_KEYS)
        if speaker is not None:
            return self._read_spoken(keys, speaker)
        if forms.is_item(raw):
            turn = Turn("assistant", True)
            return self._read_part(keys, turn, CONTENT, turn.weight) or [turn]
        if forms.is_exchange(raw):
            return self._read_exchange(keys)
        if keys.get("type"):
            raise RecordError(
                f"items of type {keys['type']!r} are not known; remove them, or give a role"
            )
        raise RecordError("it has no role; use system, user, assistant or tool")

    def _read_spoken(self, keys: UnreadKeys, speaker: Any) -> list[Turn]:
        """Reads a message that names its speaker. Each step takes the keys that it knows."""
        name = fold_key(str(speaker))
        is_call = name in forms.CALL_SPEAKERS
        role = "assistant" if is_call else forms.SPEAKER_ROLES.get(name)
        if role is None:
            raise RecordError(
                f"the role {speaker!r} is not known; use system, user, assistant or tool"
            )
        if role == "tool" and forms.OBSERVATION_KEY in keys and "name" in keys:
            return self._read_call_and_result(keys)
        turn = Turn(role, role == "assistant")
        turn.keeps_parts = self._shape.takes_images

        has_rare_keys = self._shape.message_keys or not forms.RARE_KEYS.isdisjoint(keys)
        if has_rare_keys:
            images = self._take_media(keys)
            turn.weight = self._take_weight(keys, role, turn.weight)
            if images:
                turn.add_text(CONTENT, images, turn.weight)
        if keys.get("type") == "message":
            del keys["type"]
        if role == "assistant":
            self._take_reasoning(keys, turn)
        self._take_calls(keys, turn)
        results = self._take_content(keys, turn, is_call)
        if role != "assistant" and turn.calls:
            raise RecordError(f"a {role} message has tool calls; give them to the assistant")
        if role != "assistant" and turn.texts.get(REASONING):
            self._example.unread.append((f"{keys.path}.reasoning", turn.remove_text(REASONING)))
        if has_rare_keys:
            self._take_ranges(keys, turn)
        if role == "user" and turn.is_blank():
            carries_more = results or keys.get(forms.MESSAGE_TOOLS_KEY)
            if not carries_more:
                self._example.unasked.append(f"{keys.path}.content")
        if keys:
            self._pass_on(keys, turn)
        # A user's message that carries results is the tools' turn, and perhaps then the user's.
        if results and not (turn.runs or turn.calls):
            return results
        return [*results, turn]

    def _read_call_and_result(self, keys: UnreadKeys) -> list[Turn]:
        call = Turn("assistant", self._take_weight(keys, "assistant", True))
        result = Turn("tool", False)
        result.extras["name"] = keys["name"]
        observation = keys.pop(forms.OBSERVATION_KEY)
        text = observation if isinstance(observation, str) else as_json(observation)
        result.add_text(CONTENT, text, False)
        call.calls.append(take_call(keys, drop_nulls=self._shape.columnar))
        self._example.unread_keys += keys.leftovers()
        return [call, result]

    def _read_exchange(self, keys: UnreadKeys) -> list[Turn]:
        weight = self._take_weight(keys, "assistant", True)
        turns = []
        for role in ("system", "user", "assistant"):
            names = [name for name, meaning in forms.EXCHANGE_ROLES.items() if meaning == role]
            value = keys.take(names)
            if role == "system" and not value:
                continue
            turn = Turn(role, weight if role == "assistant" else False)
            turn.add_text(CONTENT, self.read_text(value, keys.path), turn.weight)
            if role == "user" and turn.is_blank():
                self._example.unasked.append(keys.path)
            turns.append(turn)
        self._example.unread_keys += keys.leftovers()
        return turns

    def _take_reasoning(self, keys: UnreadKeys, turn: Turn) -> None:
        has_short_name = "reasoning" in keys
        reasoning = keys.take(self._flagged_keys("reasoning") + forms.REASONING_KEYS)
        if not reasoning:
            return
        if not isinstance(reasoning, str | list):
            raise RecordError(f"its reasoning is {describe_type(reasoning)}; write it as a string")
        self._read_parts(reasoning, turn, REASONING, f"{keys.path}.reasoning")
        if has_short_name:  # The template may know it by that name alone.
            turn.extras["reasoning"] = turn.texts.get(REASONING, "")

    def _take_calls(self, keys: UnreadKeys, turn: Turn) -> None:
        calls = keys.take(forms.CALL_KEYS)
        if not calls and isinstance(keys.get(_PYTHON_CALLS), str):
            calls = decode_python_calls(keys[_PYTHON_CALLS])
            if calls:  # OLMo's template writes the Python as it is.
                turn.extras[forms.PYTHON_CALLS_KEY] = keys.pop(_PYTHON_CALLS)
        if calls:
            turn.calls += self._read_calls(calls, f"{keys.path}.tool_calls")

    def _take_content(self, keys: UnreadKeys, turn: Turn, is_call: bool) -> list[Turn]:
        """Adds the content to the turn. Any results of tools in it are returned as turns."""
        path = f"{keys.path}.content"
        has_parts = "parts" in keys
        content = keys.take(forms.CONTENT_KEYS)
        key = CONTENT
        if (
            "channel" in keys
            and turn.role == "assistant"
            and str(keys["channel"]) in forms.CHANNELS
        ):
            key = REASONING if forms.CHANNELS[keys.pop("channel")] else CONTENT
            if str(keys.get("recipient")).startswith(forms.CALL_RECIPIENT):
                name = keys.pop("recipient").removeprefix(forms.CALL_RECIPIENT)
                call = {"name": name, "arguments": self.read_text(content or "", path)}
                turn.calls += self._read_calls(call, path)
                return []
        elif is_call and content:
            turn.calls += self._read_calls(_split_off_calls(content, turn), path)
            return []

        results = []
        if isinstance(content, str):
            turn.add_text(key, content, turn.weight)
        elif content is None:
            self._check_missing_content(keys, turn)
        elif turn.role == "tool" and not (has_parts or _is_list_of_parts(content)):
            turn.add_text(CONTENT, as_json(content), turn.weight)
        else:
            results = self._read_parts(content, turn, key, path)
            if turn.calls and not turn.texts.get(CONTENT):
                turn.remove_text(CONTENT)

        addition = self._shape.message_keys and keys.take(self._flagged_keys("input"))
        if addition:
            turn.add_text(CONTENT, "\n\n" if turn.texts.get(CONTENT) else "", turn.weight)
            turn.add_text(CONTENT, self.read_text(addition, path), turn.weight)
        return results

    def _check_missing_content(self, keys: UnreadKeys, turn: Turn) -> None:
        if turn.calls or turn.runs or turn.role == "tool":
            return
        if keys.get(_PYTHON_CALLS) or keys.get(forms.MESSAGE_TOOLS_KEY):
            return
        if turn.role == "system" and keys.get("tools"):
            return
        if keys:
            listing = ", ".join(keys.as_spelled())
            raise RecordError(f"it has no content, only {listing}; name the text content")
        if turn.role == "assistant" and turn.weight:
            self._example.unanswered.append(f"{keys.path}.content")
            turn.weight = False

    def _pass_on(self, keys: UnreadKeys, turn: Turn) -> None:
        """Hands the keys that no step took to the template."""
        # These count as read, whether or not the template writes them.
        if turn.role == "tool":
            call_id = take_call_id(keys)
            if call_id is not None:
                turn.extras["tool_call_id"] = call_id
            if "name" in keys:
                turn.extras["name"] = keys.pop("name")
        elif turn.role == "system" and "tools" in keys:
            turn.extras["tools"] = keys.pop("tools")
        if keys:
            turn.extras |= keys.as_spelled()
            self._example.passed_on += keys.leftovers()

    def _take_media(self, keys: UnreadKeys) -> str:
        """The stand-ins for the images that a message lists. Any other media are refused."""
        listed = keys.take(forms.IMAGE_KEYS)
        stand_ins = "".join(map(self.stand_in_for, self.read_images(listed))) if listed else ""
        for name in forms.MEDIA_KEYS:
            if name in keys and keys.pop(name):
                raise media_error(repr(name))
        return stand_ins

    def _take_ranges(self, keys: UnreadKeys, turn: Turn) -> None:
        """If the message marks ranges of its characters, those replace the content's weights."""
        entries = keys.take(forms.RANGE_KEYS)
        if not entries:
            return
        content = turn.remove_text(CONTENT)
        ranges = []
        for entry in entries if isinstance(entries, list) else [None]:
            entry_keys = UnreadKeys(
                entry if isinstance(entry, dict) else {}, f"{keys.path}.train_detail"
            )
            first = entry_keys.take(forms.RANGE_FIRST_KEYS)
            last = entry_keys.take(forms.RANGE_LAST_KEYS)
            weight = self._take_weight(entry_keys, "assistant", None)
            is_complete = type(first) is int and type(last) is int and weight is not None
            if not (is_complete and 0 <= first <= last and first < len(content)):
                raise RecordError(
                    f"its train_detail holds {str(entry)[:80]}; give each range a begin_offset and "
                    f"an end_offset within the {len(content):,} characters of the text, and train "
                    "true or false"
                )
            ranges.append((first, last + 1, weight))
            self._example.unread_keys += entry_keys.leftovers()
        for text, weight in split_by_weight(content, ranges):
            turn.add_text(CONTENT, text, weight)


def with_marks(messages: Any, marks: Any, column: str) -> list[Any]:
    """Copies of the messages, each with its entry of the list of marks that stood beside them."""
    messages, marks = as_list(messages), as_list(marks)
    if len(marks) != len(messages):
        raise RecordError(
            f"{column} has {len(marks):,} entries for {len(messages):,} messages; "
            f"give one for each, or pass over the marks with --ignore-column {column}"
        )
    is_switch = fold(column) in SWITCH_NAMES
    key, read = (fold(column), read_switch) if is_switch else ("weight", read_weight)
    any_speaker = forms.MARK_FORMS[fold_key(key)].any_speaker
    marked = []
    for message, mark in zip(messages, marks, strict=True):
        is_markable = any_speaker or forms.role_of(message) in ("assistant", None)
        if isinstance(message, dict) and is_markable and not is_empty(mark):
            weight = read(mark, column)
            if not is_empty(message.get(key)):
                weight *= read(message[key], key)
            message = message | {key: weight}
        marked.append(message)
    return marked


def _split_off_calls(content: Any, turn: Turn) -> Any:
    """The calls in the content of a call's message. Any reasoning and text go to the turn.

    LLaMA-Factory lets the calls follow <think>...</think>, and stand within <tool_call> tags.
    """
    if not isinstance(content, str):
        return content
    reasoning = _THINK_TAGS.match(content)
    if reasoning:
        turn.add_text(REASONING, reasoning[1], turn.weight)
        content = content[reasoning.end() :]
    calls = [] if content.lstrip().startswith(("{", "[")) else _CALL_TAGS.findall(content)
    if not calls:
        return content
    text = _CALL_TAGS.sub("", content).strip()
    if text:
        turn.add_text(CONTENT, text, turn.weight)
    return calls


def _is_list_of_parts(content: Any) -> bool:
    """Tells typed parts from the JSON that a tool returned."""
    return isinstance(content, list) and any(
        isinstance(part, dict) and part.get("type") in forms.RESULT_PART_TYPES for part in content
    )
