"""An agent's trace, however it was logged, gives the chat that was meant."""

import itertools
import json

import pandas as pd
import pytest

from packprep.errors import RecordError
from packprep.pipeline.chat.template import input_variables
from packprep.pipeline.records.detect import detect
from packprep.pipeline.records.parse import parse
from packprep.pipeline.records.shapes import Shape
from tests.building import turns, write_jsonl
from tests.pipeline.chat import reference as ref
from tests.pipeline.records.test_forms import FORMS, OPENAI, TOOLS, USES, call, say

START, TURN, RESULTS, END = (
    OPENAI["messages"][:2],
    OPENAI["messages"][2],
    OPENAI["messages"][3:5],
    OPENAI["messages"][5],
)
CALLS = TURN["tool_calls"]
CHATS = Shape(
    name="", kind="chat", columns={"messages": "messages"}, templated=True, columnar=False
)


def rendered(messages, **columns):
    record = {"messages": messages, **columns}
    (ours,) = ref.renderer(ref.source("qwen3")).render(ref.sample(record))
    return ours.text, ref.pieces(ours)


def test_results_are_put_in_the_order_of_their_calls_in_every_form(built, tmp_path):
    records = {name: json.loads(json.dumps(FORMS[name])) for name in ("Anthropic", "Bedrock")}
    for record in records.values():
        record["messages"][2]["content"].reverse()
    items = FORMS["Responses"]["output"]
    records["Responses"] = FORMS["Responses"] | {"output": [items[i] for i in (0, 1, 2, 4, 3, 5)]}
    for key in ("tool_call_id", "call_id", "id", "tool_call_ids"):
        ids = [[i] if key.endswith("s") else i for i, _, _ in USES]
        results = [say("tool", use[2], **{key: i}) for use, i in zip(USES, ids, strict=True)]
        records[key] = OPENAI | {"messages": [*START, TURN, *reversed(results), END]}
    for name, record in records.items():
        write_jsonl(tmp_path / "in" / f"{name}.jsonl", [record])
    expected = built([OPENAI], template="qwen3").clean
    assert built(tmp_path / "in", template="qwen3").clean == expected * len(records)


def test_results_follow_the_calls_of_several_turns_in_a_row():
    steps = [say("assistant", "Wait.", tool_calls=[one]) for one in CALLS]
    assert rendered([*START, *steps, *RESULTS[::-1]]) == rendered([*START, *steps, *RESULTS])


def test_a_result_that_would_answer_another_call_is_refused():
    assert RESULTS[0]["content"] in rendered([*START, TURN, RESULTS[0], END])[0]
    with pytest.raises(RecordError, match="would seem to answer"):
        rendered([*START, TURN, RESULTS[1], END])


def test_names_order_results_that_have_no_ids_unless_they_repeat():
    def contents(called, answered):
        calls = [{"name": name, "arguments": {}} for name in called]
        results = [say("tool", f"{name}{n}", name=name) for n, name in enumerate(answered)]
        example = ref.sample({"messages": [*START, say("assistant", tool_calls=calls), *results]})
        return [message["content"] for message in example.sides[0].messages[3:]]

    for order in itertools.permutations("abc"):
        assert [content[0] for content in contents("abc", order)] == ["a", "b", "c"]
    assert contents("aba", "aba") == ["a0", "b1", "a2"]


def test_a_turn_gives_the_same_text_wherever_it_is_cut_into_messages():
    steps = [{"reasoning_content": "Hm."}, {"content": "Wait."}]
    steps += [{"tool_calls": [one]} for one in CALLS]

    def message(pieces):
        calls = [one for piece in pieces for one in piece.get("tool_calls", [])]
        joined = {key: value for piece in pieces for key, value in piece.items()}
        return {"role": "assistant", **joined} | ({"tool_calls": calls} if calls else {})

    expected = rendered([*START, message(steps), *RESULTS, END])
    for count in (1, 2, 3):
        for cuts in itertools.combinations((1, 2, 3), count):
            split = [message(steps[a:b]) for a, b in itertools.pairwise((0, *cuts, 4))]
            assert rendered([*START, *split, *RESULTS[::-1], END]) == expected
    tagged = [say("assistant", "<think>Hm.</think>"), say("assistant", "Cod.")]
    assert rendered([*START, *tagged]) == rendered(
        [*START, say("assistant", "Cod.", thinking="Hm.")]
    )


@pytest.mark.parametrize(
    "pair",
    [
        [say("assistant", "One."), say("assistant", "Two.")],
        [say("assistant", tool_calls=CALLS), say("assistant", "Two.")],
        [say("assistant", "One.", name="Al"), say("assistant", tool_calls=CALLS, name="Bo")],
    ],
)
def test_two_turns_stay_two(pair):
    assert len(ref.sample({"messages": [*START, *pair]}).sides[0].messages) == 4


def test_the_short_cuts_for_openai_s_form_change_nothing():
    """An extra key that is null sends a message or a call the long way."""
    values = itertools.product(
        [None, "", "Wait."], [None, "", "Hm."], [{}, {"id": "c"}], [None, "f"]
    )
    for content, reasoning, call_id, name in values:
        sides = []
        for extra in ({}, {"extra": None}):
            calls = [{"function": call({"port": "Hull"}), **call_id, **extra}]
            turn = say("assistant", content, reasoning_content=reasoning, tool_calls=calls, **extra)
            result = say("tool", content, tool_call_id="c", name=name, **extra)
            example = parse(CHATS, {"messages": [*START, turn, result]})
            sides.append(repr(example.sides))
        assert sides[0] == sides[1]


def test_the_forms_of_chatglm3_and_glm4_are_read(built):
    arguments, question = USES[0][1], START[1]
    plain = [question, say("assistant", tool_calls=[call(arguments)]), say("tool", "[4]"), END]
    step = {"role": "tool", "name": "tide", "parameters": arguments, "observation": [4]}
    spelled = [say("assistant", json.dumps(call(arguments))), say("observation", "[4]")]
    records = [
        {"messages": plain, "tools": TOOLS},
        {"messages": [question, step, END], "tools": TOOLS},
        {"messages": [say("system", "", tools=TOOLS), question, *spelled, END]},
        {"messages": [question, step | {"loss": False}, END], "tools": TOOLS},
    ]
    expected, *others, untrained = built(records, template="qwen2_5").clean
    assert others == [expected] * 2 and "⟦<tool_call>" in expected
    assert "⟦<tool_call>" not in untrained


def test_a_log_of_messages_is_refused_with_the_column_to_group_by(built):
    log = [message | {"sessionId": n // 2} for n, message in enumerate(turns(*"qarb"))]
    assert "Group the records by 'sessionId'" in built(log).told[0]
    grouped = built([{"messages": log[:2]}, {"messages": log[2:]}])
    assert grouped.texts == built([turns("q", "a"), turns("r", "b")]).texts and not grouped.told
    assert len(built([{"text": "q", "author": who} for who in ("human", "ai")]).texts) == 2
    tree = [{"role": "prompter", "text": "q", "parent_id": None}]
    assert "Follow 'parent_id'" in built(tree).told[0]
    assert built(tree, "--field text=text").texts == ["⟦q<|endoftext|>⟧"]


# Variables


def test_a_template_s_inputs_are_what_it_reads_before_setting_it():
    source = (
        "{% set mood = mood | default('calm') %}{% if loud %}{% set task = 1 %}{% endif %}"
        "{% for m in messages %}{{ task }}{{ m.text }}{{ loop.index }}{{ range(1) }}{% endfor %}"
    )
    assert input_variables(source) == {"mood", "loud"}


def test_a_column_or_a_key_that_the_template_reads_is_the_record_s_variable(built):
    chat = turns("q", "a")
    records = [{"messages": chat, "Reasoning_Effort": effort} for effort in ("high", None)]
    records += [{"messages": [chat[0] | {"reasoning_effort": "low"}, chat[1]]}]
    texts = built(records, template="gptoss").clean
    assert [text.split("Reasoning: ")[1].split()[0] for text in texts] == ["high", "medium", "low"]
    both = [records[2] | {"reasoning_effort": "high"}]
    assert "'messages.reasoning_effort'" in built(both, template="gptoss").told[0]


def test_a_table_s_cells_may_spell_the_variables(built, tmp_path):
    template = tmp_path / "t.jinja"
    start = "{% for d in documents or [] %}[{{ d.text }}]{% endfor %}{{ 'T' if thinking else 'F' }}"
    template.write_text(start + ref.source("smollm2"))
    documents = [{"text": "The mill opened in the spring."}]
    record = {"messages": turns("q", "a"), "documents": documents}
    pd.DataFrame([record | {"thinking": False}]).to_csv(tmp_path / "a.csv", index=False)
    [text] = built(tmp_path / "a.csv", f"--chat-template {template}").clean
    assert text.startswith("[The mill opened in the spring.]F")
    # This template takes `thinking` for a switch, so reasoning under that name would be lost.
    pair = {"prompt": turns("q"), "chosen": "a", "rejected": "b", "thinking": "It is so."}
    assert "'thinking' holds text" in built([pair], f"--chat-template {template}").told[0]
    unwritten = record | {"documents": [documents[0] | {"snippet": "It shut in the autumn."}]}
    assert "'documents' holds text" in built([unwritten], f"--chat-template {template}").told[0]
    keyed = [
        {"messages": [say("user", "q", thinking=off), say("assistant", "a")]}
        for off in ("0", "false")
    ]
    assert [text[0] for text in built(keyed, f"--chat-template {template}").clean] == ["F", "F"]


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "prefixes"])
def test_documents_that_differ_in_every_record_share_their_probes(name):
    start = "{% for d in documents %}[{{ d.id }}: {{ d.text }}]{% endfor %}"
    # This one writes its turns within a variable, so they are found by rendering prefixes.
    by_prefixes = f"{{% set all %}}{ref.source('smollm2')}{{% endset %}}{{{{ all }}}}"
    source = start + (ref.source(name) or by_prefixes)
    renderer = ref.renderer(source)
    for number in range(1, 4):
        documents = [{"id": number, "text": "The mill opened. " * number}]
        record = {"messages": turns("q", "a", "r", "b")}
        [expected] = ref.renderer(source, documents=documents).render(ref.sample(record))
        example = ref.sample(record | {"chat_template_kwargs": {"documents": documents}})
        [ours] = renderer.render(example)
        assert (ours.text, ours.spans) == (expected.text, expected.spans)
    assert renderer._turn_finder.cache_info().misses == (4 if name == "prefixes" else 1)


# Judgements

PAIR = ["<user\nq><assistant\n⟦a>⟧", "<user\nq><assistant\n⟦b>⟧"]


@pytest.mark.parametrize(
    ("column", "prompt", "key", "better", "worse"),
    [("context", turns("q"), "rank", 0, 1), ("instruction", "q", "overall_score", 9, 2.5)],
)
def test_ranked_completions_become_a_pair(built, column, prompt, key, better, worse):
    ranked = [{key: worse, "response": "b"}, {key: better, "completion": [say("assistant", "a")]}]
    assert built([{column: prompt, "completions": ranked}]).clean == PAIR
    three = [{column: prompt, "completions": [{key: (better + worse) / 2, "text": "c"}, *ranked]}]
    three[0]["completions"].append({key: None, "text": "d"})
    paired = built(three)
    assert paired.texts == PAIR and "the best is paired with the worst" in paired.told[0]
    assert "Nothing was lost" not in paired.summary
    tied = [{column: prompt, "completions": [entry | {key: 1} for entry in ranked]}]
    assert "ranks above another" in built(tied).told[0]


def test_ranked_strings_that_would_run_on_from_their_prompt_are_asked_about(built):
    records = [{"prompt": "q", "answers": [{"rank": 2, "answer": "b"}, {"rank": 1, "answer": "a"}]}]
    assert "--kind chat" in built(records).told[0]
    assert built(records, "--kind chat").clean == PAIR


def test_stepwise_labels_and_verdicts_are_refused_by_name(built):
    steps = [{"prompt": "q", "completions": ["a", "b"], "labels": [True, False]}]
    assert "'labels' has a label for each" in built(steps, "--kind chat").told[0]
    assert built(steps, "--kind chat --keep-column labels").clean == PAIR
    judged = {"context": turns("q"), "response1": "b", "response2": "a", "overall_preference": 2}
    assert "'overall_preference' seems to say which" in built([judged]).told[0]
    assert built([judged | {"chosen": "a", "rejected": "b"}]).texts == PAIR


def test_a_list_of_ranks_beside_a_group_is_not_ignored(built):
    records = [{"question": "q", "generations": ["a", "b"], "ratings": [1, 5]}]
    assert "'ratings' ranks 'generations'" in built(records).told[0]
    assert built(records, "--keep-column ratings").clean == PAIR


@pytest.mark.parametrize(
    ("records", "advice"),
    [
        ([{"sessionId": 1, "message": one} for one in turns("q", "a")], "by 'sessionId'"),
        ([{"chat_id": 1, "speaker": who, "text": "q"} for who in ("user", "bot")], "by 'chat_id'"),
        ([{"prompt": say("prompter", "q", replies=[say("assistant", "a")] * 2)}], "is a tree"),
        ([{"data": [{"question": "q", "answer": "a"}] * 2}], """(jq '.["data"]')"""),
        ([{"qas": [{"question": "q", "answer": "a"}] * 2}] * 2, """(jq -c '.["qas"][]')"""),
    ],
)
def test_no_flags_are_advised_that_would_misread_nested_records(built, records, advice):
    [told] = built(records).told
    assert advice in told and ".0." not in told


def test_results_in_a_completion_follow_the_calls_in_its_prompt():
    calls = [{"id": name, "function": {"name": "tide", "arguments": {}}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in "ba"]
    record = {
        "prompt": [
            {"role": "user", "content": "When?"},
            {"role": "assistant", "tool_calls": calls},
        ],
        "completion": [*results, {"role": "assistant", "content": "Soon."}],
    }
    [chat] = parse(detect([record], "auto", {}), record).sides
    assert [message["content"] for message in chat.messages[2:]] == ["a", "b", "Soon."]


def test_placeholders_for_boxes_are_refused_without_images_too():
    messages = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "<bbox>"}]
    record = {"messages": messages, "objects": {"bbox": [[1, 2, 3, 4]]}}
    with pytest.raises(RecordError, match="'objects'"):
        parse(detect([record], "auto", {}), record)
