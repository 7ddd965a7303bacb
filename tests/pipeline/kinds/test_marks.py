"""What is marked "do not train" is not trained."""

import json
import random

import pytest

from packprep.errors import RecordError
from tests.building import read_segments, tiny, turns
from tests.pipeline.chat import reference as ref
from tests.pipeline.chat.reference import assistant, user

OFF = [
    *({name: 0} for name in ("weight", "loss_weight", "loss_scale", "loss_mask")),
    *({name: False} for name in ("loss", "train", "training")),
    {"masked": True},
    {"Weight": "0.0"},
    {"weight": 1, "loss": False},
]


def part(text, **mark):
    return {"type": "text", "text": text, **mark}


def trained(messages, template="qwen3", **options):
    (ours,) = ref.cached_renderer(ref.source(template), **options).render(ref.sample(messages))
    return ref.pieces(ours)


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
    call = {"role": "tool_call", "content": json.dumps({"name": "f", "arguments": {}})}
    chat = [user("q"), assistant("Wait."), call | {"loss": False}, call]
    assert trained(chat, "qwen2_5") == ["Wait."]
    (calls,) = trained([user("q"), assistant("Wait.", loss=False), call], "qwen2_5")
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
            records.append({"segments": [{"label": on, "text": own} for own, on in pieces]})
        else:
            records.append([user("q"), assistant([part(own, train=on) for own, on in pieces])])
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
            solid = [flags[at] for at in range(start, stop) if not text[at].isspace()]
            if solid:
                assert on == all(solid), (text, flags, start)


def test_the_eos_after_an_untrained_segment_is_not_trained(built):
    segments = [{"label": on, "text": t} for t, on in [("Q", False), (" a", True), (" b", False)]]
    assert built([{"segments": segments}]).clean == ["Q⟦ a⟧ b<|endoftext|>"]
