"""Content that is a list of blocks: text, reasoning, calls and their results."""

import json
from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.shapes import forms
from packprep.pipeline.shapes.fields import describe
from packprep.pipeline.shapes.forms import BLOCKS, plain
from packprep.pipeline.shapes.images import OWN, PART_BREAK, refuse_media, take_image
from packprep.pipeline.shapes.keys import Keys, Reading
from packprep.pipeline.shapes.marks import take_mark
from packprep.pipeline.shapes.tools import read_call, read_calls
from packprep.pipeline.shapes.turn import TEXT, THOUGHT, Turn


def read_blocks(value: Any, turn: Turn, key: str, reading: Reading, path: str) -> list[Turn]:
    """Adds a string or blocks to `turn`, text under `key`. Results come back as turns."""
    results, inherited = [], turn.trained
    for block in value if isinstance(value, list) else [value]:
        if isinstance(block, str) or type(block) in (int, float):
            turn.add(key, str(block), inherited)
        elif isinstance(block, dict):
            results += read_block(Keys(block, path), turn, key, reading, inherited)
        else:
            raise RecordError(f"its content holds {describe(block)}; write a string or typed parts")
    return results


def read_block(keys: Keys, turn: Turn, key: str, reading: Reading, inherited: float) -> list[Turn]:
    kind = _take_kind(keys)
    block, results = BLOCKS[kind], []
    mark = take_mark(keys, reading, turn.role == "assistant")
    trained = inherited if mark is None else mark
    value = None if block.means == "image" else keys.take((*block.value, kind))
    if block.means == "image":
        turn.add(key, take_image(keys, reading), trained)
    elif block.means == "call":
        own = read_calls(value, reading, keys.path) if value else [read_call(keys, reading)]
        turn.add_calls(own, turn.trained and trained)
    elif block.means == "result":
        results.append(_result(keys, value, reading))
    elif block.means == "json":
        turn.add(key, as_json(value), trained)
    elif block.means == "reasoning":
        # A summary comes in paragraphs.
        texts = [text_of(v, reading, keys.path) for v in _listed(value)]
        turn.add(THOUGHT, "\n\n".join(texts), trained)
    elif block.means == "text":
        if not isinstance(value, str):
            raise RecordError(f"a text part's text is {describe(value)}; write it as a string")
        # Gemini's mark of reasoning
        thought = keys.peek("thought") in (True, False) and keys.take(("thought",))
        if turn.keeps_parts and key == TEXT and not thought and value and _ends_in_text(turn):
            value = PART_BREAK + value
        turn.add(THOUGHT if thought else key, value, trained)
    keys.leave_to(reading.unread)
    return results


def text_of(value: Any, reading: Reading, path: str) -> str:
    """Of a string, or of blocks that may hold nothing but text."""
    if isinstance(value, str):
        return value
    turn = Turn("user", False)
    if read_blocks(value, turn, TEXT, reading, path) or turn.calls or turn.texts.get(THOUGHT):
        raise RecordError(f"{path!r} holds calls or reasoning; give those to the assistant")
    return turn.texts.get(TEXT, "")


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _ends_in_text(turn: Turn) -> bool:
    last = [piece for piece in turn.pieces if piece.key == TEXT][-1:]
    return any(not turn.texts[TEXT].startswith(f"<{OWN}image", piece.start) for piece in last)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _take_kind(keys: Keys) -> str:
    given = keys.take(("type",))
    if given is not None and plain(str(given)) in BLOCKS:
        return plain(str(given))
    for name in [plain(str(given))] if given else keys.names():
        if name in BLOCKS and BLOCKS[name].means == "image" and keys.peek(name):
            return name
        if any(word in name for word in forms.MEDIA_WORDS) and (given or keys.peek(name)):
            raise refuse_media(f"a part of type {given or name!r}")
    if given:
        raise RecordError(
            f"the content part type {given!r} is not known; use text, reasoning or tool_call"
        )
    kind = next((n for n in keys.names() if n in BLOCKS and BLOCKS[n].means != "image"), "text")
    if kind == "text" and not any(map(keys.peek, BLOCKS[kind].value)) and keys.peek(kind) is None:
        raise RecordError(
            f"a content part has only {', '.join(map(str, keys.rest())) or 'null keys'}; "
            "use text, reasoning or tool_call"
        )
    if kind != "json" and isinstance(keys.peek(kind), dict):
        keys.add(keys.take((kind,)))  # {"toolUse": {...}} is {"type": "tool_use", ...}.
    return kind


def _result(keys: Keys, value: Any, reading: Reading) -> Turn:
    turn = Turn("tool", False)
    links = {"tool_call_id": keys.take(forms.CALL_ID), "name": keys.take(("name",))}
    turn.extras = {name: link for name, link in links.items() if link is not None}
    if isinstance(value, dict):
        # Gemini's results are always objects, and `output` wraps any other.
        value = value["output"] if value.keys() == {"output"} else value
        value = value if isinstance(value, str) else as_json(value)
    turn.add(TEXT, text_of(_listed(value), reading, keys.path), False)
    return turn
