"""A record of a known shape becomes an example, or a clear error."""

import copy
import json
import random

import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from packprep.errors import PackprepError, RecordError
from packprep.pipeline.records import forms
from packprep.pipeline.records.detect import detect
from packprep.pipeline.records.example import Chat, Completion
from packprep.pipeline.records.parse import parse

S, U, A, U2, A2, B = (
    {"role": role, "content": content}
    for role, content in [
        ("system", "s"),
        ("user", "q"),
        ("assistant", "a"),
        ("user", "q2"),
        ("assistant", "a2"),
        ("assistant", "b"),
    ]
)


def read(record, kind="auto", columnar=True):
    return parse(detect([record], kind, {}, columnar), record)


def calling(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


@pytest.mark.parametrize(
    "record",
    [
        [S, U, A],
        {"messages": [U, A], "system": "s"},
        {"messages": json.dumps([S, U, A])},
        {"messages": [S, {" Role": " USER ", "Content": "q"}, A | {"tool_calls": None}]},
        {"messages": [S, U, A | {"tool_calls": [], "weight": 1}], "tools": "[]", "images": []},
        {"messages": [S, U | {"content": [{"type": "text", "text": "q", "image": None}]}, A]},
        {
            "conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}],
            "system": "s",
        },
        {"instruction": "q", "input": float("nan"), "output": "a", "system": "s", "history": []},
        {"prompt": [S, U], "completion": [A]},
        {"prompt": json.dumps([S, U]), "completion": "a"},
    ],
)
def test_every_dialect_gives_the_same_chat(record):
    before = repr(record)
    assert read(record).sides == (Chat([S, U, A], [False, False, True]),)
    assert repr(record) == before


def test_history_goes_before_the_instruction_and_input_after_it():
    record = {"instruction": "q2", "input": "x", "output": "a2", "history": [["q", "a"]]}
    messages = [U, A, U2 | {"content": "q2\n\nx"}, A2]
    assert read(record).sides == (Chat(messages, [False, True, False, True]),)
    assert read(record, "completion").sides == (Completion("q\n\na\n\nq2\n\nx\n\n", "a2"),)


def test_prompt_and_completion_strings_are_untouched():
    assert read({"prompt": "p", "completion": " c"}).sides == (Completion("p", " c"),)


def test_turns_in_a_prompt_are_not_trained():
    (chat,) = read({"prompt": [U, A, U2], "completion": [A2]}).sides
    assert chat.trainable == [False, False, False, True]


@pytest.mark.parametrize("key", ["weight", "loss_weight"])
def test_a_message_of_weight_0_is_not_trained(key):
    (chat,) = read([U | {key: 1}, A | {key: 0.0}, U2, A2 | {key: 1}]).sides
    assert chat == Chat([U, A, U2, A2], [False, False, False, True])


@pytest.mark.parametrize(
    "message",
    [
        calling('{"a": 1}'),
        calling(json.dumps('{"a": 1}')) | {"content": None},
        {"from": "function_call", "value": '{"name": "f", "arguments": {"a": 1}}'},
        {"role": "assistant", "function_call": {"name": "f", "arguments": '{"a": 1}'}},
        {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {"a": 1}}]},
        {
            "role": "assistant",
            "content": [{"type": "tool_call", "value": '{"name": "f", "arguments": {"a": 1}}'}],
        },
    ],
)
def test_every_form_of_call_has_object_arguments(message):
    assert read([U, message]).sides[0].messages[1] == calling({"a": 1})


def test_arguments_stay_as_written():
    for arguments in ({"a": 1}, {"b": 2}, {"a": "x"}, {"a": None}):
        for written, columnar in ((arguments, False), (json.dumps(arguments), True)):
            (chat,) = read([U, calling(written)], columnar=columnar).sides
            assert chat.messages[1] == calling(arguments)


def test_a_table_adds_no_null_keys():
    def record(name):
        tool = {"name": "f", "parameters": {"properties": {name: {"type": "integer"}}}}
        return {"messages": [U, calling({name: 1})], "tools": [tool]}

    records = [record("a"), record("b")]
    rows = pa.Table.from_pylist(records).to_pylist()
    assert rows != records
    assert [read(row) for row in rows] == [read(raw, columnar=False) for raw in records]


def test_bare_tool_definitions_are_wrapped():
    (chat,) = read({"messages": [U, A], "tools": '[{"name": "f"}]'}).sides
    assert chat.tools == [{"type": "function", "function": {"name": "f"}}]


def test_reasoning_gets_both_its_names_and_a_result_becomes_json():
    parts = [{"type": "reasoning", "value": "r"}, {"type": "text", "value": "a"}]
    turns = [U, A | {"content": parts}, {"from": "observation", "value": [{"é": 1}]}]
    assert read(turns).sides[0].messages[1:] == [
        A | {"thinking": "r", "reasoning_content": "r"},
        {"role": "tool", "content": '[{"é": 1}]'},
    ]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [U, A, U2], "chosen": [A2], "rejected": [B]},
        {"chosen": [U, A, U2, A2], "rejected": [U, A, U2, B]},
        {"prompt": "q", "chosen": [U, A, U2, A2], "rejected": [U, A, U2, B], "messages": [U, A]},
        {"prompt": [U, A, U2], "chosen": [U, A, U2, A2], "rejected": [U, A, U2, B]},
        {"conversations": [U, A, U2], "chosen": {"from": "gpt", "value": "a2"}, "rejected": B},
        {"input": {"messages": [U, A, U2]}, "preferred_output": [A2], "non_preferred_output": [B]},
        {"instruction": "q2", "history": [["q", "a"]], "chosen": "a2", "rejected": "b"},
    ],
)
def test_a_pair_trains_its_responses_only(record):
    last = [False, False, False, True]
    assert read(record).sides == (Chat([U, A, U2, A2], last), Chat([U, A, U2, B], last))


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Sky is", "chosen": " blue", "rejected": " black"},
        {"chosen": "Sky is blue", "rejected": "Sky is black"},
        {"prompt": "Sky is", "chosen": "Sky is blue", "rejected": "Sky is black"},
    ],
)
def test_a_pair_of_strings_is_cut_where_its_prompt_ends(record):
    assert read(record).sides == (Completion("Sky is", " blue"), Completion("Sky is", " black"))


@pytest.mark.parametrize("side", ["same words", [U, A]])
def test_identical_sides_parse_so_that_they_can_be_counted(side):
    chosen, rejected = read({"chosen": side, "rejected": side}).sides
    assert chosen == rejected


@pytest.mark.parametrize(("label", "desirable"), [(True, True), (0, False), ("False", False)])
def test_a_label_judges_the_last_reply(label, desirable):
    parsed = read({"messages": [U, A, U2, A2], "label": label})
    assert parsed.desirable is desirable
    assert parsed.sides[0].trainable == [False, False, False, True]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [U | {"content": [{"type": "video", "video": "x"}]}]}, "only text"),
        ({"messages": [U | {"content": [{"type": "input_audio"}]}]}, "only text"),
        ({"messages": [U | {"content": [{"inline_data": {"mime_type": "audio/wav"}}]}]}, "only"),
        ({"messages": [U | {"videos": ["x.mp4"]}]}, "only text"),
        ({"messages": [U, A], "audios": ["x.wav"]}, "only text"),
        ({"messages": [U | {"content": [{"type": "image"}]}]}, "the record lists none"),
        ({"messages": [U, A | {"role": "narrator"}]}, "message 2: the role 'narrator'"),
        ({"messages": [U, {"role": "assistant", "txt": "a"}]}, "no content, only txt"),
        ({"messages": [U, A | {"weight": -1}]}, "give a weight from 0"),
        ({"messages": [U, calling("{oops")]}, "arguments must be valid JSON"),
        ({"messages": [U, calling('{"a": "\\ud800"}')]}, "arguments must be valid JSON"),
        ({"messages": [U, A], "label": False}, "first records of the file have none"),
        ({"messages": []}, "no messages"),
        ({"other": 1}, "'messages' is missing"),
    ],
)
def test_bad_chats_are_refused(record, cause):
    with pytest.raises(RecordError, match=cause):
        parse(detect([{"messages": [U, A]}], "auto", {}), record)


def test_bad_pairs_and_labels_are_refused():
    with pytest.raises(RecordError, match="same prompt"):
        read({"chosen": [U, A], "rejected": [U2, A]})
    with pytest.raises(RecordError, match="--field prompt="):
        read({"chosen": "yes", "rejected": "no"})
    with pytest.raises(RecordError, match="true or false"):
        parse(detect([{"messages": [U, A], "label": True}], "auto", {}), {"messages": [U, A]})


def test_messages_that_are_named_as_segments_are_refused():
    record = {"messages": [U, A]}
    with pytest.raises(RecordError, match="write each segment as"):
        parse(detect([record], "auto", {"segments": "messages"}), record)


def test_segments_that_also_have_a_role_are_read_as_segments():
    question = {"role": "user", "text": "q", "label": False}
    record = {"turns": [question, {"role": "assistant", "text": "a", "label": True}]}
    shape = detect([record], "auto", {"segments": "turns"})
    assert parse(shape, record).sides == (Completion("q", "a", [(0, 1)]),)


WORDS = st.sampled_from(
    ["role", "content", "type", "text", "name", "function", "tool", "user", "assistant", "[]", ""]
)
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | WORDS | st.sampled_from([U, A]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
RESULT = {"role": "tool", "content": [{"type": "text", "text": "t"}]}
SEEDS = [
    {"messages": [U, calling({"a": 1}), RESULT, A | {"weight": 1}], "tools": [{"name": "f"}]},
    {"instruction": "i", "input": "x", "output": "o", "history": [["q", "a"]], "system": "s"},
    {"prompt": [U], "chosen": [A], "rejected": [B]},
    {"chosen": [U, calling({}), RESULT, A], "rejected": [U, calling({}), RESULT, B]},
    {"prompt": "p", "completion": "c", "label": True},
    {"chosen": "a b", "rejected": "a c"},
]


def places(value):
    keys = range(len(value)) if isinstance(value, list) else value
    for key in keys if isinstance(value, list | dict) else ():
        yield value, key
        yield from places(value[key])


def assert_well_formed(parsed):
    assert parsed.sides
    for side in parsed.sides:
        if isinstance(side, Completion):
            assert isinstance(side.prompt + side.completion, str)
            continue
        for message, trainable in zip(side.messages, side.trainable, strict=True):
            assert isinstance(message.get("content", ""), str)
            assert message["role"] == "assistant" or not trainable


@pytest.mark.parametrize("seed", SEEDS, ids=range(len(SEEDS)))
def test_a_mutated_record_is_an_example_or_a_clear_error(seed):
    accepted = []

    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from(range(len(list(places(seed))))), WORDS | JUNK, st.booleans())
    @example(-1, "a d", True)  # Few changes leave a pair of strings a common start.
    def mutate(where, junk, seen):
        record = json.loads(json.dumps(seed))
        owner, key = list(places(record))[where]
        owner[key] = copy.deepcopy(junk)
        try:
            parsed = parse(detect([record if seen else seed], "auto", {}), record)
        except PackprepError:
            accepted.append(False)
        else:
            accepted.append(True)
            assert_well_formed(parsed)

    assert_well_formed(read(seed))
    mutate()
    assert any(accepted) and not all(accepted)


def test_the_quick_way_with_plain_messages_changes_nothing(monkeypatch):
    rng = random.Random(0)
    shape = detect([{"messages": [U]}], "auto", {})
    speakers = [*forms.SPEAKER_ROLES, *["assistant"] * 20, "Human", "narrator", "", None]
    others = [
        {"role": "tool_call", "content": '{"name": "f", "arguments": {}}'},
        {"type": "reasoning", "summary": "r"},
        A | {"channel": "analysis"},
        A | {"weight": 0.5},
    ]
    arguments = [{}, {"a": None}, '{"a": 1}', "{'a': 1}", " {}", '"{}"', "", "{a}", "[1]", None]

    def some_of(**choices):
        return {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.6}

    def call():
        function = {"name": rng.choice("fg"), "arguments": rng.choice(arguments)}
        return {"function": function} | some_of(id=["1", "2", None], type=["function"])

    def message():
        texts = ["a", "a", "a", "<think>r</think>a", " ", "", None, ["b"]]
        calls = {"role": "assistant", "tool_calls": [call() for _ in range(rng.randint(0, 2))]}
        calls |= some_of(content=texts, reasoning_content=texts)
        result = {"role": "tool"} | some_of(content=texts, tool_call_id="12", name=["f", None])
        text_key = rng.choice(["content", "content", "value", "text", "name"])
        plain = {rng.choice(forms.SPEAKER_KEYS): rng.choice(speakers), text_key: rng.choice(texts)}
        return rng.choice([rng.choice(others), calls, result, plain, plain])

    def outcome(record):
        try:
            return repr(parse(shape, record))
        except RecordError as error:
            return str(error)

    records = [{"messages": [message() for _ in range(3)]} for _ in range(1500)]
    looked_up = list(map(outcome, records))
    monkeypatch.setattr("packprep.pipeline.records.messages._PLAIN_ROLES", {})
    assert list(map(outcome, records)) == looked_up
    assert sum("'content': 'a', 'tool_calls'" in text for text in looked_up) > 10
