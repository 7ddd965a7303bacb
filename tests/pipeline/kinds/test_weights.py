import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.building import faults_in, read_rows, turns
from tests.pipeline.chat.reference import assistant, call, user
from tests.pipeline.kinds.test_marks import part

CHAT = {"messages": turns("q", "a")}


def version(result):
    manifest = json.loads((result.folder / "manifest.json").read_text())
    return manifest["format_version"], manifest.get("required_features")


def test_a_part_overrides_its_message_and_a_record_multiplies_both(built):
    parts = [part("the"), part(" row ", weight=4), part("river", weight=0), part(" the", weight=1)]
    messages = [user("q"), assistant("a", loss_scale=2), user("q"), assistant(parts, weight=0.5)]
    result = built([{"messages": messages}, {"messages": messages, "weight": 0.5}, CHAT])
    own = [(2, "a>"), (0.5, "the"), (4, " row"), (1, " the"), (0.5, ">")]
    assert result.weighted == [own, [(w / 2, text) for w, text in own], [(1, "a>")]]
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
    records = [{"input_ids": [5, 6, 7, 8], name: own} for own in ([0, 0.5, 2, 1], [0, 0, 1, 1])]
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


@pytest.mark.parametrize(("weight", "flags"), [("50%", ""), (0.5, "--train-on all")])
def test_a_weight_that_is_not_applied_is_told_of(built, weight, flags):
    (warning,) = built([CHAT | {"weight": weight}], flags).told
    assert "'weight' looks like a training mark" in warning


def test_a_weight_that_is_asked_for_applies_when_all_is_trained(built):
    result = built([CHAT | {"w": 0.5}], "--train-on all --field weight=w")
    assert result.weighted == [[(0.5, "<user\nq><assistant\na>")]]
