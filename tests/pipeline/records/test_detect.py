"""A file's first records decide its shape."""

import dataclasses
import json
import pickle
import subprocess
import sys

import pytest

from packprep.errors import PackprepError, UsageError
from packprep.pipeline.options import Options
from packprep.pipeline.records.detect import detect, shape_of
from packprep.pipeline.records.example import Chat
from packprep.pipeline.records.fields import column_getter
from packprep.pipeline.records.parse import parse
from packprep.pipeline.records.shapes import KNOWN_SHAPES, KnownShape

CHAT = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
SHAREGPT = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
ALPACA = {"instruction": "i", "input": "x", "output": "o"}
SIDES = {"chosen": "c", "rejected": "r"}


@pytest.mark.parametrize(
    ("record", "kind", "templated", "columns"),
    [
        ({"text": "t", "url": "u", "label": True}, "text", False, {"text": "text"}),
        ({" Text ": "t", "ID": 3}, "text", False, {"text": " Text ", "id": "ID"}),
        ({"content": "t", "path": "p"}, "text", False, {"text": "content"}),
        ({"text": "t", "content": "c"}, "text", False, {"text": "text"}),
        ({"poem": "t"}, "text", False, {"text": "poem"}),
        ("a bare string", "text", False, {"text": ""}),
        (CHAT, "chat", True, {"messages": ""}),
        ({"messages": CHAT, "prompt": "q"}, "chat", True, {"messages": "messages"}),
        ({"turns": CHAT, "source": "s"}, "chat", True, {"messages": "turns"}),
        ({"Conversations": SHAREGPT}, "chat", True, {"messages": "Conversations"}),
        (ALPACA, "chat", True, {"prompt": "instruction", "input": "input"}),
        ({"input": "i", "output": "o"}, "chat", True, {"prompt": "input"}),
        ({"question": "q", "answer": 4}, "chat", True, {"completion": "answer"}),
        ({"prompt": "p", "completion": "c"}, "completion", False, {"prompt": "prompt"}),
        ({"prompt": "p", "completion": "c", "system": "s"}, "chat", True, {"system": "system"}),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, "chat", True, {"prompt": "prompt"}),
        ({"prompt": "p"} | SIDES, "preference", False, {"prompt": "prompt"}),
        (SIDES, "preference", False, {"chosen": "chosen"}),
        (ALPACA | SIDES, "preference", True, {"prompt": "instruction"}),
    ],
)
def test_the_shape_is_found_without_flags(record, kind, templated, columns):
    shape = detect([record], "auto", {})
    assert (shape.kind, shape.templated, shape.labelled) == (kind, templated, False)
    assert columns.items() <= shape.columns.items()


@pytest.mark.parametrize(
    ("record", "asked", "kind", "templated"),
    [
        ({"prompt": "p", "completion": "c"}, "chat", "chat", True),
        (ALPACA, "completion", "completion", False),
        ({"prompt": "p"} | SIDES, "chat", "preference", True),
        ({"question": "p"} | SIDES, "completion", "preference", False),
        (ALPACA | SIDES, "chat", "chat", True),
        ({"conversations": SHAREGPT[:1]} | SIDES, "chat", "preference", True),
        (ALPACA | {"text": "t"}, "text", "text", False),
    ],
)
def test_the_kind_that_is_asked_for_overrides_the_usual_one(record, asked, kind, templated):
    shape = detect([record], asked, {})
    assert (shape.kind, shape.templated) == (kind, templated)


@pytest.mark.parametrize(
    "record",
    [
        ALPACA | {"text": "t"},
        {"messages": CHAT, "conversations": SHAREGPT},
        {"content": "a", "body": "b"},
        {"messages": CHAT, "prompt": "p", "completion": "c"},
    ],
)
def test_each_flag_offered_for_an_ambiguity_settles_it(record):
    with pytest.raises(PackprepError, match="more than one shape") as raised:
        detect([record], "auto", {})
    message = str(raised.value)
    assert all(repr(name) in message for name in record)
    options = message.split("Choose with ")[1].split("; ")
    assert len(options) == 2
    for option in options:
        fields = dict(word.split("=") for word in option.split() if "=" in word)
        assert fields.items() <= detect([record], "auto", fields).columns.items()


def test_an_unknown_shape_lists_the_fields_and_the_flags():
    with pytest.raises(PackprepError, match=r"'en', 'meta\.lang'.*--field text=COLUMN"):
        detect([{"en": "a", "meta": {"lang": "x"}}], "auto", {})


def test_a_wrong_field_flag_is_named():
    with pytest.raises(UsageError, match="role must be one of"):
        detect([{"a": "x"}], "auto", {"txt": "a"})
    with pytest.raises(PackprepError, match=r"text=b names a column.*'a'"):
        detect([{"a": "x"}], "auto", {"text": "b"})
    with pytest.raises(PackprepError, match="not make a complete shape"):
        detect([{"a": "x"}], "auto", {"prompt": "a"})


def test_fields_may_be_nested_and_differ_in_case():
    record = {"Doc": {" Body": "t", "key": 7}}
    shape = detect([record], "auto", {" TEXT": "doc.body", "id": "doc.key"})
    assert [column_getter(shape.columns[role])(record) for role in ("text", "id")] == ["t", 7]


def test_a_column_s_name_is_a_path_into_the_record():
    assert column_getter("a.b")({"a.b": 1, "a": {"b": 2}}) == 1
    assert column_getter("a.1.b")({"a": [{}, {"B": 2}]}) == 2
    assert [column_getter("a.b")(record) for record in ({"a": None}, {}, [1], "a", 3)] == [None] * 5


@pytest.mark.parametrize("kind", ["auto", "chat", "preference"])
def test_a_label_is_never_ignored(kind):
    assert detect([{"messages": CHAT, "label": False}], kind, {}).labelled


def test_a_label_can_be_switched_off():
    shape = detect([{"messages": CHAT, "label": 0}], "auto", {"label": "none"})
    assert (shape.labelled, shape.name) == (False, "chats")


def test_a_category_is_not_a_label():
    records = [{"messages": CHAT, "label": value} for value in (0, 1, 2)]
    assert not detect(records, "auto", {}).labelled


def test_one_bad_record_does_not_decide():
    records = [7, {"messages": "oops"}, {"messages": CHAT}, {"messages": CHAT}]
    assert detect(records, "auto", {}).name == "chats"


def test_a_new_shape_is_one_entry_in_the_table(monkeypatch):
    record = {"Riddle": "q", "key": "a"}
    with pytest.raises(PackprepError, match="no shape that is known"):
        detect([record], "auto", {})
    riddles = KnownShape("riddles", "chat", {"prompt": ("riddle",), "completion": ("key",)})
    monkeypatch.setattr("packprep.pipeline.records.choose.KNOWN_SHAPES", (*KNOWN_SHAPES, riddles))
    assert parse(detect([record], "auto", {}), record).sides == (Chat(CHAT, [False, True]),)


@pytest.mark.parametrize("name", ["image", "Image", "IMAGE"])
def test_an_image_among_the_parts_is_seen_in_any_letter_case(name):
    record = {"messages": [{"role": "user", "content": [{"type": name, "path": "a.png"}]}]}
    shape, _ = shape_of([record], Options(seq_len=8), columnar=False)
    assert shape.shows_images


def test_a_shape_survives_pickle_and_json():
    shape = detect([ALPACA], "auto", {})
    assert pickle.loads(pickle.dumps(shape)) == shape
    assert json.loads(json.dumps(dataclasses.asdict(shape)))["columns"] == shape.columns


def test_detection_does_not_import_jinja():
    code = "import sys, packprep.pipeline.records.unread; sys.exit('jinja2' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
