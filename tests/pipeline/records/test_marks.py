"""What is marked "do not train" is not trained, and what is given a weight has it."""

import json
import random
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from packprep.errors import RecordError
from tests.building import faults_in, read_rows, read_segments, tiny, turns
from tests.pipeline.chat import reference as ref
from tests.pipeline.chat.reference import assistant, call, user

CHAT = {"messages": turns("q", "a")}
OFF = [
    *({name: 0} for name in ("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")),
    *({name: False} for name in ("loss", "train", "training", "trainable")),
    {"masked": True},
    {"Weight": "0.0"},
    {"weight": 1, "loss": False},
]


def part(text, **mark):
    return {"type": "text", "text": text, **mark}


def trained(messages, template="qwen3", **options):
    (ours,) = ref.cached_renderer(ref.source(template), **options).render(ref.sample(messages))
    return ref.pieces(ours)


def version(result):
    manifest = json.loads((result.folder / "manifest.json").read_text())
    return manifest["format_version"], manifest.get("required_features")


@pytest.mark.parametrize("mark", OFF, ids=str)
def test_a_mark_switches_off_a_message_or_a_part(mark):
    end = "<|im_end|>\n"
    whole = [user("q"), assistant("Cow.", **mark), user("q"), assistant("Cod.")]
    assert trained(whole, "qwen2_5") == ["Cod." + end]
    parts = [user("q"), assistant([part("Cow.", **mark), part(" Cod.")])]
    assert trained(parts, "qwen2_5") == [" Cod." + end]
    assert trained([user("q"), assistant([part("Cow.", **mark)])], "qwen2_5") == []


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}, {"loss": False}], ids=str)
@pytest.mark.parametrize(
    "record", [{"text": "a b"}, {"messages": turns("q", "a")}, {"input_ids": [5, 6]}], ids=str
)
def test_a_mark_switches_off_a_record_however_late(built, record, mark):
    padding = record | {"id": "x" * 40_000}
    result = built([padding, padding, padding, record | mark])
    assert len(result.texts) == 3 and "1 no targets" in result.summary
    assert f"unless you pass --ignore-column {next(iter(mark))}" in result.told[1]
    assert len(built([record | mark], f"--ignore-column {next(iter(mark))}").clean) == 1


def test_ranges_end_inclusive_and_leave_the_rest_untrained():
    ranges = [(0, 8, False), (9, 18, True), (19, 22, False)]
    detail = [{"begin_offset": a, "end_offset": b, "train": on} for a, b, on in ranges]
    chat = [user("q"), assistant("I'm doing very well, thank you!", train_detail=detail)]
    assert trained(chat, "qwen2_5") == [" very well", "<|im_end|>\n"]
    with pytest.raises(RecordError, match="within the 2 characters"):
        trained([user("q"), assistant("No", train_detail=detail)])


def test_a_part_can_be_switched_on_and_so_can_a_user_s_text():
    chat = [
        user("q") | {"train": True},
        assistant([part("a "), part("b", train=True)], train=False),
    ]
    assert trained(chat, "qwen2_5") == ["q", "b"]
    assert trained(chat, "qwen2_5", train_on="last") == ["b"]


def test_reasoning_is_masked_wherever_the_template_moves_it():
    inline = [part("<think>\nWrong.\n</think>\n\n", train=False), part("Cod.")]
    assert trained([user("q"), assistant(inline)]) == ["Cod.<|im_end|>\n"]
    apart = assistant("think", reasoning_content=[part("think", weight=0), part(" again")])
    assert trained([user("q"), apart]) == ["<think>\n", " again\n</think>\n\nthink<|im_end|>\n"]


def test_a_call_is_switched_off_apart_from_the_text_before_it():
    calling = {"role": "tool_call", "content": json.dumps({"name": "f", "arguments": {}})}
    chat = [user("q"), assistant("Wait."), calling | {"loss": False}, calling]
    assert trained(chat, "qwen2_5") == ["Wait."]
    (calls,) = trained([user("q"), assistant("Wait.", loss=False), calling], "qwen2_5")
    assert calls.startswith("\n<tool_call>")


@pytest.mark.parametrize("shape", ["parts", "segments"])
def test_no_token_that_overlaps_untrained_text_is_trained(built, shape):
    rng, words = random.Random(0), ["the", " row", "ri", "ver", " é", "雨", ".\n", " ", "🙂"]
    records, expected = [], []
    for _ in range(60):
        pieces = [("".join(rng.choices(words, k=2)), rng.random() < 0.5) for _ in range(4)]
        pieces = [("the", False), *pieces, (" the row", True)]
        flags = [on for text, on in pieces for _ in text]
        text = "".join(text for text, _ in pieces)
        if shape == "segments":
            records.append({"segments": [{"label": on, "text": piece} for piece, on in pieces]})
        else:
            records.append([user("q"), assistant([part(piece, train=on) for piece, on in pieces])])
        expected.append((text, flags))
    segments = read_segments(built(records, "--engine auto").folder)
    for doc, (text, flags) in enumerate(expected):
        [(_, ids, mask)] = segments[doc]
        encoding = tiny().encode(text)
        end = len(ids) - (1 if shape == "segments" else 2)
        assert ids[end - len(encoding.ids) : end] == encoding.ids and all(mask[end:])
        for (start, stop), on in zip(
            encoding.offsets, mask[end - len(encoding.ids) :], strict=False
        ):
            solid = [flags[i] for i in range(start, stop) if not text[i].isspace()]
            if solid:
                assert on == all(solid), (text, flags, start)


def test_the_eos_after_an_untrained_segment_is_not_trained(built):
    segments = [{"label": on, "text": t} for t, on in [("Q", False), (" a", True), (" b", False)]]
    assert built([{"segments": segments}]).clean == ["Q⟦ a⟧ b<|endoftext|>"]


def test_a_part_overrides_its_message_and_a_record_multiplies_both(built):
    parts = [part("the"), part(" row ", weight=4), part("river", weight=0), part(" the", weight=1)]
    messages = [user("q"), assistant("a", loss_scale=2), user("q"), assistant(parts, weight=0.5)]
    result = built([{"messages": messages}, {"messages": messages, "weight": 0.5}, CHAT])
    runs = [(2, "a>"), (0.5, "the"), (4, " row"), (1, " the"), (0.5, ">")]
    assert result.weighted == [runs, [(w / 2, text) for w, text in runs], [(1, "a>")]]
    assert result.clean and version(result) == (2, ["loss_weights"])
    assert faults_in(result.folder) == []


def test_many_plain_chats_keep_their_weights(built):
    weights = [0.25, 1, 3] * 20
    result = built([{"messages": [user("q"), assistant("a", weight=w)]} for w in weights])
    assert result.weighted == [[(w, "a>")] for w in weights]


def test_ranges_and_a_user_s_text_take_weights(built):
    detail = [{"begin_offset": 3, "end_offset": 6, "train": True, "weight": 2}]
    chat = [user("the") | {"train": True, "weight": 0.5}, assistant("the row", train_detail=detail)]
    assert built([{"messages": chat}]).weighted == [[(0.5, "the"), (2, " row"), (1, ">")]]


def test_text_completions_and_pairs_take_a_record_s_weight(built):
    assert built([{"text": "a", "sample_weight": 3}]).weighted == [[(3, "a<|endoftext|>")]]
    pair = {"prompt": turns("q"), "chosen": "a", "rejected": "b", "w": "0.5"}
    assert built([pair], "--field weight=w").weighted == [[(0.5, "a>")], [(0.5, "b>")]]


@pytest.mark.parametrize("name", ["loss_mask", "loss_weights"])
def test_a_token_mask_may_hold_weights(built, tmp_path, name):
    records = [{"input_ids": [5, 6, 7, 8], name: mask} for mask in ([0, 0.5, 2, 1], [0, 0, 1, 1])]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "ids.parquet")
    for source in (records, tmp_path / "ids.parquet"):
        (row,) = read_rows(built(source, "--strategy sequential").folder)
        assert row["loss_weights"] == [1, 0.5, 2, 1, 1, 1, 1, 1]
        assert row["loss_mask"] == [0, 1, 1, 1, 0, 0, 1, 1]


def test_only_a_target_s_weight_makes_format_2(built):
    whole = [CHAT | {"weight": 1.0}, {"messages": [user("q"), assistant("a", weight=1.0)]}]
    assert version(built(whole)) == (1, None)
    weighted = [CHAT | {"weight": 0.5}]
    for flags in ("--train-on all --no-strict", "--keep-column weight", "--ignore-column weight"):
        assert version(built(weighted, flags)) == (1, None)
    assert version(built([{"text": "A parcel", "weight": 2.5}], "--no-strict")) == (1, None)
    assert not built([CHAT | {"loss": 2.31}]).told


def test_weights_survive_repacking_beside_unweighted_rows(built):
    first = built([CHAT | {"weight": 0.5}, CHAT])
    assert built(first.folder, "--share-prefixes").weighted == first.weighted


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (CHAT | {"weight": -1}, "weight is '-1'; give a weight from 0"),
        ({"messages": [user("q"), assistant("a", weight=1e30)]}, "--ignore-column messages.weight"),
        ({"messages": [user("q"), assistant("a", train=0.5)]}, "it is a switch"),
        ({"input_ids": [5, 6], "loss_mask": [0, -0.5]}, "holds -0.5"),
        ({"input_ids": [5, 6], "loss_mask": [1, 2]}, "write a weight as 2.0"),
        (
            {
                "messages": [
                    user("q"),
                    *({"role": "tool_call", "content": call("1"), "weight": w} for w in (1, 2)),
                ]
            },
            "differ in weight",
        ),
    ],
)
def test_what_is_no_weight_is_a_bad_record(built, record, cause):
    (error,) = built([record]).told
    assert "line 1" in error and cause in error
    for flag in re.findall(r"--ignore-column \S*[^\s.]", error):
        assert built([record], flag).weighted == [[(1, "a>")]]


@pytest.mark.parametrize(("weight", "flags"), [("50%", ""), (0.5, "--train-on all")])
def test_a_weight_that_is_not_applied_is_told_of(built, weight, flags):
    (warning,) = built([CHAT | {"weight": weight}], flags).told
    assert "'weight' looks like a training mark" in warning


def test_a_weight_that_is_asked_for_applies_when_all_is_trained(built):
    result = built([CHAT | {"w": 0.5}], "--train-on all --field weight=w")
    assert result.weighted == [[(0.5, "<user\nq><assistant\na>")]]


def test_a_list_beside_the_messages_marks_each_of_them(built, tmp_path):
    chat = {"messages": turns("q", "a", "r", "b")}
    records = [chat | {name: [0, 0, 0, 1]} for name in ("loss_mask", "step_loss_mask", "weight")]
    records += [chat | {"trainable": "[false, false, null, true]"}]
    assert built(records).weighted == [[(1, "b>")]] * 4
    pq.write_table(pa.Table.from_pylist(records[:1]), tmp_path / "a.parquet")
    assert built(tmp_path / "a.parquet").weighted == [[(1, "b>")]]

    unusual = [chat | {"turn_weights": [0, 0.5, 0, 1]}]
    assert "--field weight=turn_weights" in built(unusual).told[0]
    assert built(unusual, "--field weight=turn_weights").weighted == [[(0.5, "a>"), (1, "b>")]]
    short = [chat | {"loss_mask": [0, 1]}]
    assert "2 entries for 4 messages" in built(short).told[0]
    assert built(short, "--ignore-column loss_mask").weighted == [[(1, "a>b>")]]
