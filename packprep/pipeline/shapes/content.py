"""Judges a value that was not read: does it look like content, or like a training mark?

A strict build stops at either. Ids, URLs, titles, dates and scores are neither.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import chain
from typing import Any

from packprep.pipeline.shapes.marks import LIKELY_WEIGHT, as_number, as_switch
from packprep.pipeline.shapes.structured import decoded_or_same


def _words(listed: str) -> frozenset[str]:
    return frozenset(listed.split())


ANSWERS = _words("answer response reply replie solution output completion truth chosen rejected")
THOUGHTS = _words("reasoning thinking thought cot rationale explanation")
QUESTIONS = _words("prompt question query instruction problem")
# Under a name that ends in one of these, even "4" is content.
_CONTENT = ANSWERS | THOUGHTS | QUESTIONS
_CONTENT |= _words("text content context input passage history choice option call hint")
# Under these, two words are.
_WORDY = _words("system message code schema description")
# Under these, text of any length is a label.
_LABELS = _words("title headline name author license licence tag keyword category categorie")
_LABELS |= _words("path url link id date copyright")
# Under these, a line or two is.
_SHORT_LABELS = _words("topic subject agent source origin dataset domain publisher model section")
_LONGEST_LABEL = 300
# With one of these in its name, a value only measures the content, as in score_chosen.
_MEASURES = _words("score rating reward logp len length count num")
_SERIES_STARTS = ({"a", "b"}, {"0", "1"}, {"1", "2"})
_SETTINGS = _words("on off true false yes no none low medium high auto required")

_MARK = re.compile(r"weight|loss|(un|no)?(train|mask|supervis)|learn|skip|ignor|exclu")
# Marks under which true may mean "do not train"
_NEGATIVE = re.compile(r"skip|ignor|exclu|masked|(^|_|is)(un|not?_?|dont)(train|loss|super)|^mask$")
# Marks only as booleans within something else: a record's label is its class.
_OF_TURNS = _words("label target")
# These may follow a mark's word, as in train_on_turn and loss_scale.
_FILLERS = _words("on turn message sample example token step flag scale this for from value")

_WORD = r"[^\W\d_]\S{0,30}+"
_UNSPACED = r"[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]"
_FIVE_WORDS = re.compile(rf"(?<!\S)(?:{_WORD}\s++){{4}}[^\W\d_]")
_SENTENCE = re.compile(
    rf"(?<!\S){_WORD} {_WORD}(?<=\w\w[.?!])(?!\S)"
    rf"|{_UNSPACED}{{4}}(?:{_UNSPACED}{{12}}|[\u3002\uff01\uff1f])"
)
_HEADERS = re.compile(r"(?:[a-z][\w-]*+: [^\n]*+(?:\n|\Z)){3,}\s*")
_MODEL_NAME = re.compile(r"[A-Za-z][\w./:-]*+(?: [\w.()-]++){0,3}(?<!\.)")
_URL = re.compile(r"\w+://\S+")


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """'meta.altAnswers_2' -> ('meta', 'alt', 'answer')"""
    if name in tuple("ABCDE"):
        return ("option",)
    words = re.findall(r"[a-z]{2,}", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name).lower())
    return tuple(word if word.endswith("ss") else word.removesuffix("s") for word in words) or ("",)


def is_setting(value: Any) -> bool:
    """As in {"reasoning": "on"}"""
    return str(value).strip().lower() in _SETTINGS


def _says_content(name: str) -> bool:
    return words_of(name)[-1] in _CONTENT or "argument" in words_of(name)


def _is_content(name: str, text: str) -> bool:
    last = words_of(name)[-1]
    if _says_content(name):
        key_words = words_of(name.rpartition(".")[2])
        if _MEASURES.intersection(key_words) and as_number(text) is not None:
            return False
        # A model_response may be the response, or the name of the model that gave it.
        if "model" in key_words and _MODEL_NAME.fullmatch(text):
            return False
        is_switch = last not in ANSWERS and is_setting(text)
        return bool(text.strip()) and not is_switch and not _URL.fullmatch(text)
    if last in _WORDY:
        return " " in text.strip()
    is_label = last in _LABELS or (last in _SHORT_LABELS and len(text) <= _LONGEST_LABEL)
    if is_label or _HEADERS.fullmatch(text):
        return False
    # Saint Vincent and the Grenadines is no prose.
    if _FIVE_WORDS.search(text) and sum(not word[0].isupper() for word in text[:2000].split()) > 2:
        return True
    return _SENTENCE.search(text) is not None


def describes_document(name: str, text: str, usual_length: float) -> bool:
    """Whether a passage is only metadata, beside documents that are usually of this length."""
    last = words_of(name)[-1]
    if _says_content(name) or last in _WORDY:
        return last == "description"
    return len(text) <= min(_LONGEST_LABEL, usual_length)


def choices_in(record: dict[str, Any]) -> list[str]:
    """The keys that could hold a question's choices: a series, or one that holds several values."""
    lists = [key for key, value in record.items() if _holds_alternatives(value)]
    no_choices = _LABELS | _SHORT_LABELS | _MEASURES
    return [key for key in [*_series(record), *lists] if words_of(key)[-1] not in no_choices]


def _series(keys: Collection[str]) -> list[str]:
    """Those that count up in their last character, as opa and opb, or ending1 and ending2 do."""
    ends = defaultdict(set)
    for key in keys:
        ends[key[:-1]].add(key[-1:].lower())
    return [key for key in keys if any(start <= ends[key[:-1]] for start in _SERIES_STARTS)]


def _holds_alternatives(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(_series(value))
    return isinstance(value, list) and len(value) > 1 and {*map(type, value)} <= {str, int, float}


def _takes_numbers(name: str) -> bool:
    """Whether a number under this name is content, as among the choices of a question."""
    words, last_key = words_of(name), name.rpartition(".")[2]
    is_entry = last_key.isdecimal() or last_key in tuple("ABCDE")
    return is_entry and words[-1] in ("choice", "option") and not _MEASURES.intersection(words)


def _inside(name: str, value: Any) -> Any:
    """JSON in a string is judged by its parts, unless its name says that it is content."""
    return value if _says_content(name) else decoded_or_same(value)


def _key_name(name: str, key: Any, holder: dict[Any, Any]) -> str:
    """A message's `value` is its content. Elsewhere that word says nothing."""
    return f"{name}.{'content' if key == 'value' and 'from' in holder else key}"


def passages(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """The strings in `value` that look like content, each with its path."""
    if isinstance(value := _inside(name, value), str):
        if _is_content(name, value):
            yield name, value.strip()
    elif type(value) in (int, float) and _takes_numbers(name):
        yield name, str(value)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from passages(_key_name(name, key, value), item)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from passages(f"{name}.{index}", item)


def marks_in(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The same for training marks: `is_trainable: false`, but not `training_set: "web"`."""
    if isinstance(value := _inside(name, value), dict):
        for key, item in value.items():
            yield from marks_in(f"{name}.{key}", item)
    elif _names_a_mark(name):
        if isinstance(value, list) or hasattr(value, "dtype"):
            found = len(value) > 0 and not isinstance(value[0], str)
        else:
            # A weight of 180 is a molecule's. NeMo names the speaker whose turns are masked.
            weighs = bool({"weight", "scale"} & {*words_of(name)})
            found = as_switch(value) is not None or str(value).lower() == "assistant"
            found = found or (weighs and _could_be_weight(value))
            # A loss of 0.0 is a score.
            is_score = words_of(name)[-1] == "loss" and "." in str(value)
            found = found and not (is_score or _says_train(name, value))
        yield from [(name, value)] * found
    elif value is False and "." in name and words_of(name)[-1] in _OF_TURNS:
        yield name, value


def may_be_negative(name: str) -> bool:
    """Whether a mark of this name may be true for what is not to be trained."""
    return _NEGATIVE.search(name.rpartition(".")[2].lower()) is not None


def _says_train(name: str, value: Any) -> bool:
    """Such a mark changes nothing, whether or not it is read. A bare `mask` is used both ways."""
    is_bare_mask = name.rpartition(".")[2].lower() == "mask"
    return not is_bare_mask and as_switch(value) is (not may_be_negative(name))


def _could_be_weight(value: Any) -> bool:
    """Also as a spreadsheet may write it: 0,5 or 50%."""
    number = as_number(str(value).strip().replace("%", "e-2"))
    return number is not None and abs(number) <= LIKELY_WEIGHT


@lru_cache(maxsize=4096)
def _names_a_mark(name: str) -> bool:
    words = [word for word in words_of(name.rpartition(".")[2]) if word not in _FILLERS] or [""]
    # As in in_gsm8k_train and attention_mask
    return bool(_MARK.match(words[-1])) and words[0] not in ("in", "attention", "special")


def needs_a_look(name: str, values: list[Any]) -> bool:
    """Whether a whole column may hold content or marks. This is far quicker to rule out."""
    types = set(map(type, values))
    if _names_a_mark(name) or (bool in types and "." in name and words_of(name)[-1] in _OF_TURNS):
        return True
    if not types.isdisjoint((list, dict)) and _takes_numbers(f"{name}.0"):
        return True
    if str in types:
        texts = values if len(types) == 1 else [value for value in values if type(value) is str]
        if _says_content(name):
            return True
        joined = "\0".join(texts)
        # Ids and URLs end here.
        if " " in joined or "\n" in joined or "{" in joined or not joined.isascii():
            inner = [decoded_or_same(text) for text in set(texts)]
            if any(type(own) is str and _is_content(name, own) for own in inner):
                return True
            values = [*values, *inner]
            types.update(map(type, inner))
    if list in types and needs_a_look(name, [*chain(*(v for v in values if type(v) is list))]):
        return True
    columns = defaultdict(list)
    for value in values if dict in types else ():
        for key, item in value.items() if type(value) is dict else ():
            columns[key if key != "value" or "from" not in value else "content"].append(item)
    return any(needs_a_look(f"{name}.{key}", column) for key, column in columns.items())


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)
