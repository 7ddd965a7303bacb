"""Messages in any of the `forms` to the one form that templates read."""

import re
from itertools import groupby
from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.shapes import forms
from packprep.pipeline.shapes.blocks import as_json, read_block, read_blocks, text_of
from packprep.pipeline.shapes.example import Chat, Piece
from packprep.pipeline.shapes.fields import describe
from packprep.pipeline.shapes.forms import BLOCKS, ROLES, plain
from packprep.pipeline.shapes.images import refuse_media, stand_ins
from packprep.pipeline.shapes.keys import Keys, Reading
from packprep.pipeline.shapes.marks import take_mark, take_ranges
from packprep.pipeline.shapes.structured import python_calls
from packprep.pipeline.shapes.tools import read_calls
from packprep.pipeline.shapes.turn import TEXT, THOUGHT, Turn

_THOUGHT = re.compile(r"\s*<think>\n?(.*?)\n?</think>", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_OF_RESULTS = {"role", TEXT, "tool_call_id", "name"}
_OF_REPLIES = {"role", TEXT, THOUGHT, "tool_calls"}
_TEXTS = {str, type(None)}


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(plain(key) in forms.SPEAKER for key in value)


def is_turn(value: Any, role: str | None = None) -> bool:
    """A message whose speaker is known, and has that role if one is given."""
    found = is_message(value) and ROLES.get(plain(str(Keys(value, "").take(forms.SPEAKER))))
    return bool(found) and role in (None, found)


def is_chat(value: Any) -> bool:
    if isinstance(value, list):
        return any(is_message(item) or _is_item(item) or _is_exchange(item) for item in value)
    return is_message(value) or (isinstance(value, dict) and is_chat(value.get("messages")))


def _is_item(value: Any) -> bool:
    """A block that stands among the messages, as in OpenAI's Responses."""
    block = isinstance(value, dict) and BLOCKS.get(plain(str(value.get("type"))))
    return bool(block and block.means in ("reasoning", "call", "result"))


def _is_exchange(value: Any) -> bool:
    """{"human": "Hi", "assistant": "Hello"}"""
    speakers = {ROLES.get(plain(k)) for k in value if k != "model"} if type(value) is dict else ()
    return "user" in speakers and "assistant" in speakers


def read_messages(value: Any, reading: Reading, path: str) -> Chat:
    if isinstance(value, dict):
        value = [value]
    elif not isinstance(value, list):
        raise RecordError(
            f"the messages are {describe(value)}; write a list of objects with role and content"
        )
    chat = Chat([], [])
    messages, trainable = chat.messages, chat.trainable
    last: Turn | None = None
    # The turns that were not read by the short cut
    examined: list[Turn] = []
    for number, raw in enumerate(value, 1):
        if type(raw) is dict and len(raw) == 2:
            # Nearly every message is just a known speaker and a string.
            speaker = raw.get("role") or raw.get("from")
            content = raw.get("content") or raw.get("value")
            if type(content) is str and type(speaker) is str and speaker in ROLES:
                role = ROLES[speaker]
                continues = last is not None and last.fragment and role == "assistant"
                if content and not content.isspace() and not continues:
                    messages.append({"role": role, "content": content})
                    trainable.append(role == "assistant")
                    last = None
                    continue
        try:
            turns = _read_message(raw, reading, path)
        except RecordError as error:
            raise RecordError(f"message {number}: {error}") from None
        for turn in turns:
            if turn.fragment and last is None and messages and messages[-1]["role"] == "assistant":
                last = Turn("assistant", True)
                last.add(TEXT, messages[-1]["content"], True)
            if last and last.is_continued_by(turn):
                last.extend(turn)
                del messages[-1], trainable[-1]
            else:
                last = turn
                examined.append(turn)
            messages.append(last.message())
            trainable.append(last.trainable())
    # A later message may fill a turn, so only whole turns are judged.
    if any(turn.is_blank() and turn.trainable() and not turn.extras for turn in examined):
        reading.unanswered.append(f"{path}.content")
    return chat


def _read_message(raw: Any, reading: Reading, path: str) -> list[Turn]:
    if not isinstance(raw, dict):
        raise RecordError(f"it is {describe(raw)}; write an object with role and content")
    if not reading.named and (usual := _read_usual(raw, reading, path)):
        return [usual]
    keys = Keys(raw, path)
    speaker = keys.take(forms.SPEAKER)
    if speaker is None and _is_item(raw):
        turn = Turn("assistant", True, fragment=True)
        return read_block(keys, turn, TEXT, reading, True) or [turn]
    if speaker is None and _is_exchange(raw):
        return _read_exchange(keys, reading)
    caller = plain(str(speaker)) in forms.CALLERS
    if (role := "assistant" if caller else ROLES.get(plain(str(speaker)))) is None:
        found = "it has no role" if speaker is None else f"the role {speaker!r} is not known"
        if speaker is None and (kind := keys.peek("type")):
            raise RecordError(f"items of type {kind!r} are not known; remove them, or give a role")
        raise RecordError(f"{found}; use system, user, assistant or tool")
    images = stand_ins(listed, reading) if (listed := keys.take(forms.IMAGES)) else ""
    for name in forms.MEDIA.intersection(keys.names()):
        if keys.take((name,)):
            raise refuse_media(repr(name))
    if keys.peek("type") == "message":
        keys.take(("type",))

    mark = take_mark(keys, reading, role == "assistant")
    turn = Turn(role, role == "assistant" if mark is None else mark, fragment=caller)
    turn.keeps_parts = reading.keeps_parts
    if images:
        turn.add(TEXT, images, turn.trained)
    if role == "assistant":
        _take_reasoning(keys, turn, reading)
    _take_calls(keys, turn, reading)
    results = _take_content(keys, turn, reading)
    if role != "assistant" and turn.calls:
        raise RecordError(f"a {role} message has tool calls; give them to the assistant")
    if role != "assistant" and (thought := turn.texts.pop(THOUGHT, None)):
        reading.unread.append((f"{path}.reasoning", thought))
        turn.pieces = [own for own in turn.pieces if own.key != THOUGHT]
    if (weights := take_ranges(keys, reading, len(turn.texts.get(TEXT, "")))) is not None:
        _weigh_characters(weights, turn)

    if role == "user" and turn.is_blank() and not (results or keys.peek(forms.OWN_TOOLS)):
        reading.unasked.append(f"{path}.content")

    turn.extras |= keys.rest()
    if role == "tool":
        for link in forms.LINKS:
            keys.take((link,))
    keys.leave_to(reading.passed_on)
    # A user's message that carries results is the tools' turn, and perhaps then the user's.
    return [*results, turn] if turn.pieces or turn.calls or not results else results


def _read_usual(raw: dict[str, Any], reading: Reading, path: str) -> Turn | None:
    """A short cut for the calls, reasoning and results of agent data, as OpenAI spells them."""
    role, content = raw.get("role"), raw.get(TEXT)
    if role == "tool" and type(content) is str and raw.keys() <= _OF_RESULTS:
        turn = Turn(role, False, keeps_parts=reading.keeps_parts)
        turn.extras = {k: v for k, v in raw.items() if k not in ("role", TEXT) and v is not None}
    elif role == "assistant" and raw.keys() <= _OF_REPLIES:
        calls, thought = raw.get("tool_calls"), raw.get(THOUGHT)
        filled = content or (type(calls) is list and calls)
        if not (filled and {type(content), type(thought)} <= _TEXTS):
            return None
        turn = Turn(role, True, keeps_parts=reading.keeps_parts)
        if thought:
            turn.add(THOUGHT, thought, True)
        if calls:
            turn.calls += read_calls(calls, reading, f"{path}.tool_calls")
    else:
        return None
    if content is not None:
        turn.add(TEXT, content, turn.trained)
    return turn


def _read_exchange(keys: Keys, reading: Reading) -> list[Turn]:
    turns, mark = [], take_mark(keys, reading, True)
    for role in ("system", "user", "assistant"):
        spoken = keys.take(tuple(name for name in ROLES if ROLES[name] == role and name != "model"))
        if spoken or role != "system":
            turns.append(turn := Turn(role, role == "assistant" and (mark is None or mark)))
            turn.add(TEXT, text_of(spoken, reading, keys.path), turn.trained)
        if role == "user" and turns[-1].is_blank():
            reading.unasked.append(keys.path)
    keys.leave_to(reading.unread)
    return turns


def _take_reasoning(keys: Keys, turn: Turn, reading: Reading) -> None:
    own_name = keys.peek("reasoning") is not None
    named = [plain(reading.named["reasoning"])] if "reasoning" in reading.named else []
    if reasoning := keys.take((*named, *forms.REASONING)):
        if not isinstance(reasoning, str | list):
            raise RecordError(f"its reasoning is {describe(reasoning)}; write it as a string")
        read_blocks(reasoning, turn, THOUGHT, reading, f"{keys.path}.reasoning")
        if own_name:  # The template may know it by that name alone.
            turn.extras["reasoning"] = turn.texts.get(THOUGHT, "")


def _take_calls(keys: Keys, turn: Turn, reading: Reading) -> None:
    listed, written = keys.take(forms.CALLS), keys.peek(plain(forms.PYTHON_CALLS))
    if not listed and isinstance(written, str) and (listed := python_calls(written)):
        # OLMo's own template writes them as they are.
        turn.extras[forms.PYTHON_CALLS] = keys.take((plain(forms.PYTHON_CALLS),))
    if listed:
        turn.calls += read_calls(listed, reading, f"{keys.path}.tool_calls")


def _take_content(keys: Keys, turn: Turn, reading: Reading) -> list[Turn]:
    blocks, path = keys.peek("parts") is not None, f"{keys.path}.content"
    content, key = keys.take(forms.CONTENT), TEXT
    if turn.role == "assistant" and str(keys.peek("channel")) in forms.CHANNELS:
        channel = keys.take(("channel",))
        key = THOUGHT if forms.CHANNELS[channel] == "reasoning" else TEXT
        turn.fragment = channel != "final"
        if str(keys.peek("recipient")).startswith("functions."):
            name = keys.take(("recipient",)).removeprefix("functions.")
            call = {"name": name, "arguments": text_of(content or "", reading, path)}
            turn.calls += read_calls(call, reading, path)
            return []
    elif turn.fragment and content:
        turn.calls += read_calls(_without_thought(content, turn), reading, path)
        return []

    results = []
    if content is None:
        if not (turn.calls or turn.pieces or turn.role == "tool"):
            _missing_content(keys, turn, reading)
    elif turn.role == "tool" and not (blocks or isinstance(content, str) or _is_parts(content)):
        turn.add(TEXT, as_json(content), turn.trained)
    else:
        results = read_blocks(content, turn, key, reading, path)
        if turn.calls and not isinstance(content, str) and not turn.texts.get(TEXT):
            turn.texts.pop(TEXT, None)
    if "input" in reading.named and (more := keys.take((plain(reading.named["input"]),))):
        turn.add(TEXT, "\n\n" * bool(turn.texts.get(TEXT)), turn.trained)
        turn.add(TEXT, text_of(more, reading, path), turn.trained)
    return results


def _missing_content(keys: Keys, turn: Turn, reading: Reading) -> None:
    if keys.peek(plain(forms.PYTHON_CALLS)) or keys.peek(forms.OWN_TOOLS):
        return
    if rest := keys.rest():
        raise RecordError(f"it has no content, only {', '.join(rest)}; name the text content")
    if turn.role == "assistant" and turn.trained:
        reading.unanswered.append(f"{keys.path}.content")
        turn.trained = False


def _without_thought(content: Any, turn: Turn) -> Any:
    """LLaMA-Factory lets a call follow <think>...</think>, and stand within <tool_call> tags."""
    if not isinstance(content, str):
        return content
    if thought := _THOUGHT.match(content):
        turn.add(THOUGHT, thought[1], turn.trained)
        content = content[thought.end() :]
    if not content.lstrip().startswith(("{", "[")) and (calls := _TAGGED_CALL.findall(content)):
        if text := _TAGGED_CALL.sub("", content).strip():
            turn.add(TEXT, text, turn.trained)
        return calls
    return content


def _weigh_characters(weights: list[float], turn: Turn) -> None:
    turn.pieces, end = [own for own in turn.pieces if own.key != TEXT], 0
    for weight, run in groupby(weights):
        turn.pieces.append(Piece(TEXT, end, end := end + len(list(run)), weight))


def _is_parts(content: Any) -> bool:
    """Tells typed parts from a tool's own JSON result."""
    return isinstance(content, list) and any(
        isinstance(part, dict) and part.get("type") in forms.TYPED_PARTS for part in content
    )
