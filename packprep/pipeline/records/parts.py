"""Parses the parts of a message into a `Turn`: text, reasoning, calls, results and images.

    [{"type": "thinking", "thinking": "Hm."}, {"text": "Cod", "weight": 0}, {"toolUse": {...}}]
    -> a turn with the reasoning "Hm.", the untrained content "Cod", and one call

forms.PART_FORMS says what each type of part holds. messages.py builds on this file, and is the
better one to read first.
"""

import json
from collections import Counter
from typing import Any

from packprep.errors import RecordError
from packprep.images.placement import PART_BREAK, STAND_IN, Image, image_from_string, stand_in
from packprep.pipeline.records import forms
from packprep.pipeline.records.example import Example, Message, MixedWeights, WeightedRange
from packprep.pipeline.records.fields import (
    UnreadKeys,
    decoded_or_same,
    describe_type,
    fold_key,
    is_empty,
)
from packprep.pipeline.records.shapes import Shape
from packprep.pipeline.records.tools import listed_objects, take_call, take_call_id
from packprep.weights.marks import TrainingMark, idle_marks, multiply_marks

CONTENT = "content"
REASONING = "reasoning_content"


class Turn:
    """One speaker's turn while it is put together, perhaps from several messages and parts."""

    __slots__ = ("calls", "extras", "keeps_parts", "role", "runs", "texts", "weight")

    def __init__(self, role: str, weight: float) -> None:
        self.role = role
        # This is the weight of all that has no mark: the calls, and the template's text.
        self.weight = weight
        # The texts are under CONTENT and REASONING. Each run of them is (key, text, weight).
        self.texts: dict[str, str] = {}
        self.runs: list[tuple[str, str, float]] = []
        self.calls: list[dict[str, Any]] = []
        # Keys that packprep does not know go to the template as they are.
        self.extras: dict[str, Any] = {}
        # A processor's template may write parts of text apart, so their bounds must be kept.
        self.keeps_parts = False

    def add_text(self, key: str, text: str, weight: float) -> None:
        self.texts[key] = self.texts.get(key, "") + text
        if text:
            self.runs.append((key, text, weight))

    def remove_text(self, key: str) -> str:
        self.runs = [run for run in self.runs if run[0] != key]
        return self.texts.pop(key, "")

    def add_calls(self, calls: list[dict[str, Any]], weight: float) -> None:
        """A template writes a turn's calls as one, so one that is untrained switches off all."""
        if self.calls and self.weight and weight and weight != self.weight:
            raise RecordError("the calls of one turn differ in weight; give them all the same")
        self.weight = False if self.calls and not self.weight else weight
        self.calls += calls

    def is_blank(self) -> bool:
        return not (self.calls or any(map(str.strip, self.texts.values())))

    def ends_in_text(self) -> bool:
        """Whether the content so far ends in text, and not in an image."""
        contents = [text for key, text, _ in self.runs if key == CONTENT]
        return bool(contents) and not STAND_IN.match(contents[-1])

    def is_continued_by(self, other: "Turn") -> bool:
        """A turn is reasoning, then text, then calls. Any more text starts another turn."""
        if not self.role == other.role == "assistant":
            return False
        names = self.extras.get("name"), other.extras.get("name")
        if all(names) and names[0] != names[1]:  # Two agents speak in a row.
            return False
        said = self.texts.get(CONTENT, "").rpartition("</think>")[2]
        has_spoken = self.calls or said.strip()
        return not (has_spoken and any(map(str.strip, other.texts.values())))

    def extend(self, other: "Turn") -> None:
        for key, text, weight in other.runs:
            self.add_text(key, text, weight)
        if not other.is_blank():
            self.add_calls(other.calls, other.weight)
        python_calls = [turn.extras.get(forms.PYTHON_CALLS_KEY) for turn in (self, other)]
        self.extras |= other.extras
        if all(python_calls):
            self.extras[forms.PYTHON_CALLS_KEY] = "\n".join(map(str, python_calls))

    def as_message(self) -> Message:
        message: Message = {"role": self.role}
        # Beside calls, some templates write an empty block for empty content, and none for absent.
        if CONTENT in self.texts or not self.calls:
            message[CONTENT] = self.texts.get(CONTENT, "")
        message |= self.extras
        reasoning = self.texts.get(REASONING)
        if reasoning:
            # Templates disagree on the name, so both are filled, as transformers does.
            message["thinking"] = message[REASONING] = reasoning
            if "reasoning" in message:
                message["reasoning"] = reasoning
        if self.calls:
            message["tool_calls"] = self.calls
        return message

    def weights(self) -> float | MixedWeights:
        """The turn's entry in `Chat.trainable`."""
        rest = self.weight if self.role == "assistant" else False
        for _, _, weight in self.runs:
            if weight != rest:
                break
        else:
            return rest
        # With all of its text switched off, a turn would train only its end.
        if rest and not self.calls and not any(weight for _, _, weight in self.runs):
            return False
        exceptions = []
        lengths: Counter[str] = Counter()
        for key, text, weight in self.runs:
            start = lengths[key]
            lengths[key] += len(text)
            if weight != rest:
                exceptions.append(WeightedRange(key, start, lengths[key], weight))
        return MixedWeights(rest, tuple(exceptions))


class PartParser:
    """Parses the parts in one record, and notes in its example what else it meets in them.

    Wherever a method takes a `path`, that is the name by which the user is told of the value.
    """

    __slots__ = ("_example", "_shape", "indexed_images", "needs_listed_images")

    def __init__(self, shape: Shape, example: Example) -> None:
        self._shape = shape
        self._example = example
        # This is set by a part that only says where an image goes.
        self.needs_listed_images = False
        # These are the listed images that parts have named by their index.
        self.indexed_images: tuple[int, ...] = ()

    def read_text(self, value: Any, path: str) -> str:
        """The text of a string, or of parts that may hold nothing but text and images."""
        if isinstance(value, str):
            return value
        turn = Turn("user", False)
        results = self._read_parts(value, turn, CONTENT, path)
        if results or turn.calls or turn.texts.get(REASONING):
            raise RecordError(f"{path!r} holds calls or reasoning; give those to the assistant")
        return turn.texts.get(CONTENT, "")

    def _read_parts(self, value: Any, turn: Turn, key: str, path: str) -> list[Turn]:
        """Adds parts to the turn, with their text under `key`. Results are returned as turns."""
        results = []
        # An untrained call changes the turn's weight, and later parts must not inherit that.
        inherited = turn.weight
        for part in value if isinstance(value, list) else [value]:
            if isinstance(part, str) or type(part) in (int, float):
                turn.add_text(key, str(part), inherited)
            elif isinstance(part, dict):
                results += self._read_part(UnreadKeys(part, path), turn, key, inherited)
            else:
                raise RecordError(
                    f"its content holds {describe_type(part)}; write a string or typed parts"
                )
        return results

    def _read_part(self, keys: UnreadKeys, turn: Turn, key: str, inherited: float) -> list[Turn]:
        part_type = _take_part_type(keys)
        form = forms.PART_FORMS[part_type]
        weight = self._take_weight(keys, turn.role, inherited)
        value = None if form.holds == "image" else keys.take((*form.value_keys, part_type))
        results = []
        match form.holds:
            case "text":
                _add_text_part(keys, value, turn, key, weight)
            case "json":
                turn.add_text(key, as_json(value), weight)
            case "reasoning":
                paragraphs = [self.read_text(item, keys.path) for item in _as_parts(value)]
                turn.add_text(REASONING, "\n\n".join(paragraphs), weight)
            case "call":
                if value:
                    calls = self._read_calls(value, keys.path)
                else:
                    calls = [take_call(keys, drop_nulls=self._shape.columnar)]
                turn.add_calls(calls, turn.weight and weight)
            case "result":
                results.append(self._take_result(keys, value))
            case "image":
                turn.add_text(key, self._take_image_part(keys), weight)
        if keys:
            self._example.unread_keys += keys.leftovers()
        return results

    def _take_result(self, keys: UnreadKeys, value: Any) -> Turn:
        turn = Turn("tool", False)
        links = {"tool_call_id": take_call_id(keys), "name": keys.pop("name", None)}
        turn.extras = {name: link for name, link in links.items() if link is not None}
        if "status" in keys:  # The result's text tells of a failure.
            self._example.unread.append((keys.path_of("status"), keys.pop("status")))
        if isinstance(value, dict):
            # Gemini's results are always objects, so it wraps any other value in `output`.
            unwrapped = value["output"] if value.keys() == {"output"} else value
            value = unwrapped if isinstance(unwrapped, str) else as_json(unwrapped)
        turn.add_text(CONTENT, self.read_text(_as_parts(value), keys.path), False)
        return turn

    def _read_calls(self, value: Any, path: str) -> list[dict[str, Any]]:
        calls = []
        for raw in listed_objects(value, "tool calls", self._shape.columnar):
            keys = UnreadKeys(raw, path)
            keys.pop("type", None)
            calls.append(take_call(keys))
            if keys:
                self._example.unread_keys += keys.leftovers()
        return calls

    def _flagged_keys(self, role: str) -> tuple[str, ...]:
        """The key, if any, that --field ROLE=messages.KEY names."""
        named = self._shape.message_keys
        return (fold_key(named[role]),) if role in named else ()

    def _take_weight(self, keys: UnreadKeys, role: str, default: Any) -> Any:
        """The weight that the marks of a message or a part give, or `default` if it has none."""
        mark_forms = forms.MARK_FORMS
        if self._shape.message_keys:
            flagged = dict.fromkeys(self._flagged_keys("weight"), forms.NAMED_MARK_FORM)
            mark_forms = mark_forms | flagged
        if mark_forms.keys().isdisjoint(keys):
            return default
        names = [name for name in keys if name in mark_forms]
        marks = [TrainingMark(keys.path_of(n), keys.pop(n), mark_forms[n]) for n in names]
        idle = [] if role == "assistant" else idle_marks(marks)
        self._example.unread += [(mark.name, mark.value) for mark in idle]
        weight = multiply_marks(m for m in marks if m not in idle and not is_empty(m.value))
        return default if weight is None else weight

    def read_images(self, value: Any) -> list[Image]:
        """The images in a value that is one image or a list, which may be written as a string."""
        value = decoded_or_same(value)
        if is_empty(value):
            return []
        images = []
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                item = self._take_image_source(UnreadKeys(item, "images"))
            images.append(_as_image(item))
        return images

    def _take_image_part(self, keys: UnreadKeys) -> str:
        source = self._take_image_source(keys)
        if source is not None:
            return self.stand_in_for(_as_image(source))
        index = keys.take(forms.IMAGE_INDEX_KEYS)
        listed = self._example.listed_images
        if index is None or not listed:
            self.needs_listed_images = True
            return stand_in(None)
        if type(index) not in (int, float) or index not in range(len(listed)):
            raise RecordError(
                f"a part's index is {index!r}, but the record lists {len(listed)} image(s); "
                "count them from 0"
            )
        self.indexed_images += (int(index),)
        return self.stand_in_for(listed[int(index)])

    def _take_image_source(self, keys: UnreadKeys) -> Any:
        source = keys.take(forms.IMAGE_SOURCE_KEYS)
        media_type = keys.take(forms.MEDIA_TYPE_KEYS)
        if isinstance(media_type, str) and not media_type.lower().startswith("image/"):
            raise media_error(f"a part of type {media_type!r}")
        # A second source is no loss: beside the bytes, `datasets` keeps the file's former name.
        for name in forms.IMAGE_SOURCE_KEYS + forms.IMAGE_HINT_KEYS:
            keys.pop(name, None)
        if isinstance(source, dict):
            inner_keys = UnreadKeys(source, keys.path)
            source = self._take_image_source(inner_keys)
            self._example.unread_keys += inner_keys.leftovers()
        return None if is_empty(source) else source

    def stand_in_for(self, image: Image) -> str:
        """Equal images get one number, so that the sides of a pair are seen to share a prompt."""
        if image not in self._example.images:
            self._example.images = [*self._example.images, image]
        return stand_in(self._example.images.index(image))


def media_error(found: str) -> RecordError:
    """The error for audio, video or a file in a record."""
    return RecordError(
        f"the chat holds {found}, and only text and images can be packed; remove the media"
    )


def _as_image(source: Any) -> Image:
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str) or not source:
        found = describe_type(source or None)
        raise RecordError(f"an image is {found}; give its path or its bytes")
    return image_from_string(source)


def _take_part_type(keys: UnreadKeys) -> str:
    """The name of the part's entry in `forms.PART_FORMS`."""
    declared = keys.pop("type", None)
    if not declared:
        return _infer_part_type(keys)
    name = fold_key(str(declared))
    if name in forms.PART_FORMS:
        return name
    if any(word in name for word in forms.MEDIA_WORDS):
        raise media_error(f"a part of type {declared!r}")
    raise RecordError(
        f"the content part type {declared!r} is not known; use text, reasoning or tool_call"
    )


def _infer_part_type(keys: UnreadKeys) -> str:
    """Without a `type`, a key tells: {"toolUse": {...}} is {"type": "tool_use", ...}."""
    known = []
    for name, value in keys.items():
        form = forms.PART_FORMS.get(name)
        if form and form.holds != "image":
            known.append(name)
        elif form and value:
            return name
        elif any(word in name for word in forms.MEDIA_WORDS) and value:
            raise media_error(f"a part of type {name!r}")
    if not known and not any(map(keys.get, forms.PART_FORMS["text"].value_keys)):
        listing = ", ".join(map(str, keys.as_spelled())) or "null keys"
        raise RecordError(f"a content part has only {listing}; use text, reasoning or tool_call")
    part_type = known[0] if known else "text"
    if part_type != "json" and isinstance(keys.get(part_type), dict):
        keys.add(keys.pop(part_type))
    return part_type


def _add_text_part(keys: UnreadKeys, text: Any, turn: Turn, key: str, weight: float) -> None:
    if not isinstance(text, str):
        raise RecordError(f"a text part's text is {describe_type(text)}; write it as a string")
    # Gemini writes reasoning as a text part with "thought": true.
    if keys.get("thought") in (True, False) and keys.pop("thought"):
        key = REASONING
    if turn.keeps_parts and key == CONTENT and text and turn.ends_in_text():
        text = PART_BREAK + text
    turn.add_text(key, text, weight)


def _as_parts(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def as_json(value: Any) -> str:
    """A value that is no text, as the text of a message."""
    return json.dumps(value, ensure_ascii=False, default=str)
