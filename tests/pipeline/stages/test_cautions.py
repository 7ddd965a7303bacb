import json

import pytest

import packprep
from packprep.pipeline.stages.stop import BuildStopped
from tests.building import TINY, hub_file, write_jsonl


@pytest.fixture
def told(tmp_path, caplog):
    """The warnings of a build. One that is about more than speed must stop a strict build."""

    def warnings():
        return [record.message for record in caplog.records if record.levelname == "WARNING"]

    def build(inputs, name="out", **options):
        caplog.clear()
        options = {"tokenizer": TINY, "seq_len": 32, "overwrite": True} | options
        try:
            packprep.build(inputs, tmp_path / name, **options)
        except BuildStopped as stop:
            packprep.build(inputs, tmp_path / name, strict=False, **options)
            assert str(stop).startswith(warnings()[0])
        else:
            assert all("No fast engine" in line or "duplicate" in line for line in warnings())
        return warnings()

    return build


def test_different_eos_tokens_are_told_of_in_a_merge_and_a_mix(told, tmp_path):
    a, b, c = (tmp_path / name for name in "abc")
    told([{"text": "the row"}], "a")
    told([{"text": "a river"}], "b", eos_token="<|im_end|>")
    told([{"text": "a mill"}], "c")
    assert not told([a, c])
    for inputs in ([a, b], [b, write_jsonl(tmp_path / "new.jsonl", ["rain"])]):
        [warning] = told(inputs)
        assert "different EOS tokens" in warning and f"id 2 in {b}" in warning


def test_a_file_that_a_dataset_holds_is_told_of_under_any_name_and_after_a_repack(told, tmp_path):
    told(write_jsonl(tmp_path / "a.jsonl", ["the row"]), "first")
    told(tmp_path / "first", "second")
    copy = write_jsonl(tmp_path / "copy.jsonl", ["the row"])
    assert not told([tmp_path / "second", write_jsonl(tmp_path / "new.jsonl", ["rain"])])
    for name in ("first", "second"):
        [warning] = told([tmp_path / name, copy])
        assert warning.startswith(f"{tmp_path / name} already holds {copy}")
    assert "hold the same file" in told([tmp_path / "first", tmp_path / "second"])[0]
    (warning,) = told([tmp_path / "first", copy], drop_duplicates=True)
    assert "1 duplicate" in warning


def test_a_large_build_on_the_reference_says_why_and_at_what_cost(told, tmp_path, monkeypatch):
    slow = tmp_path / "slow.json"
    slow.write_text(json.dumps(json.loads(TINY.read_text()) | {"normalizer": {"type": "NFKC"}}))
    assert not told([{"text": "the row"}], tokenizer=slow)
    monkeypatch.setattr("packprep.pipeline.stages.cautions._LARGE", 1)
    [warning] = told([{"text": "the row"}], tokenizer=slow)
    assert "it has the normalizer NFKC" in warning and "minutes of CPU time" in warning
    assert not told([{"text": "the row"}], tokenizer=slow, engine="hf")
    assert not told([{"text": "the row"}])
    unigram = hub_file("google-t5/t5-small")
    [warning] = told(
        [{"prompt": "the", "completion": " row"}], tokenizer=unigram, kind="completion"
    )
    assert "masks need offsets" in warning


def test_the_two_sides_of_a_split_merge_without_a_word_but_not_in_place(told, tmp_path, caplog):
    told([{"text": f"row {n}"} for n in range(5)], "split", validation=2)
    sides = [tmp_path / "split/validation", tmp_path / "split"]
    with caplog.at_level("INFO"):
        assert not told(sides) and "not read with it" not in caplog.text
        assert not told(sides[1:]) and "not read with it" in caplog.text
    with pytest.raises(packprep.PackprepError, match="would be deleted"):
        told(sides[:1], "split")
