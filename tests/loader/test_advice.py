"""Each mistake is refused or warned of, and doing as the message says gives the right batches."""

from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import packprep
from packprep import PackedArrowDataset, PackedLoader, PackprepError, mix, pack_samples
from tests.building import CHATML, TINY, build, chatml, expected_documents, turns, write_jsonl
from tests.loader.runs import write_named
from tests.pipeline.documents.test_infilling import save_tokenizer
from tests.support import ROOT, segment
from tests.training import docs_of, flat, real_segments

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
# Every document starts with the same untrained prompt.
ROWS = [[segment([1, 2, 3, 10 + doc], [0, 0, 0, 1], doc)] for doc in range(6)]
TOKENS = [piece["ids"] for piece in flat(ROWS)]
SAMPLES = [{"input_ids": ids, "labels": [-100] * 3 + ids[3:]} for ids in TOKENS]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return PackedArrowDataset(write_named(tmp_path_factory.mktemp("advice") / "data", ROWS, 4))


def tokens_of(batches):
    return sorted(flat(map(real_segments, batches)))


def obey(advice, mistake, mended):
    with pytest.raises((PackprepError, UserWarning), match=advice):
        mistake()
    return mended()


BY_SAMPLES = {"samples_per_step": 2}
LOADERS = [
    ("Give 1 or more", {"rows_per_batch": 0}, {"rows_per_batch": 1}),
    ("Give 4 or more", {"max_tokens": 3}, {"max_tokens": 4}),
    ('Give "token" or "sample"', {"average": "row"}, {"average": "sample"}),
    ("Leave out rows_per_batch", {"rows_per_batch": 1, "max_tokens": 8}, {"max_tokens": 8}),
    ("Leave out rows_per_batch and", BY_SAMPLES | {"accumulation_steps": 2}, BY_SAMPLES),
    ("4 tokens.*Raise it", BY_SAMPLES | {"max_tokens": 3}, BY_SAMPLES | {"max_tokens": 4}),
    ("drop_last off", {"rows_per_batch": 7, "drop_last": True}, {"rows_per_batch": 7}),
    ("both rank and world_size", {"rank": 1}, {"rank": 0, "world_size": 1}),
    ("from 0 to", {"rank": 1, "world_size": 1}, {"rank": 0, "world_size": 1}),
]


@pytest.mark.parametrize(("advice", "wrong", "right"), LOADERS)
def test_a_mended_loader_gives_each_document_once(data, advice, wrong, right):
    loader = partial(PackedLoader, data)
    assert tokens_of(obey(advice, partial(loader, **wrong), partial(loader, **right))) == TOKENS


PARTS = [
    ("needs context_parallel", {"layout": "ring"}, {"layout": "ring", "context_parallel": 1}),
    ("Give a divisor", {"context_parallel": 2}, {"context_parallel": 1}),
    ("Choose from: contiguous", {"context_parallel": 1, "layout": "x"}, {"context_parallel": 1}),
    ('layout="contiguous"', {"context_parallel": 1, "layout": "zigzag"}, {"context_parallel": 1}),
]


@pytest.mark.parametrize(("advice", "wrong", "right"), PARTS)
def test_a_mended_loader_of_parts_gives_each_document_once(data, advice, wrong, right):
    loader = partial(PackedLoader, data)
    parts = obey(advice, partial(loader, **wrong), partial(loader, **right))
    assert tokens_of(part.batch for part in parts) == TOKENS


# Each case has the mistaken arguments, what mends them, and the rows that each dataset then gives.
MIXES = [
    ("Give one of 'rows'", {"by": "bytes"}, {"by": "rows"}, [6, 6]),
    ("Give a number above 0", {"max_repeats": 0}, {"max_repeats": 1}, [6, 6]),
    ("Set rows= from 1", {"rows": 0}, {"rows": 2}, [1, 1]),
    ("Raise rows=", {"weights": [1, 3], "rows": 3}, {"rows": 4}, [1, 3]),
    (
        "make that weight 0",
        {"weights": [1e-12, 1], "rows": 2**31},
        {"weights": [0, 1], "rows": 6},
        [0, 6],
    ),
    ("Make it 0", {"weights": [1e-12, 1], "by": "tokens"}, {"weights": [0, 1]}, [0, 6]),
    ("a positive weight", {"weights": [0, 0]}, {"weights": [1, 0]}, [6, 0]),
    ("one weight per dataset", {"weights": [1]}, {"weights": [1, 1]}, [6, 6]),
    ("are named", {"weights": {"a": 1, "c": 1}}, {"weights": {"a": 1, "b": 1}}, [6, 6]),
    ("one of them is 0", {"weights": {2: [1, 1]}}, {"weights": {0: [1, 1]}}, [6, 6]),
    ("set `rows` below", {"weights": [1, 3], "max_repeats": 1}, {"rows": 8}, [2, 6]),
    ("shorten the epoch with rows=", {"weights": [1, 5]}, {"rows": 12}, [2, 10]),
    ("set max_repeats=5", {"weights": [1, 5]}, {"max_repeats": 5}, [6, 30]),
]


@pytest.mark.parametrize(("advice", "wrong", "change", "rows"), MIXES)
def test_a_mended_mix_gives_its_shares(data, advice, wrong, change, rows):
    mistake = partial(mix, {"a": data, "b": data}, **{"weights": [1, 1]} | wrong)
    mixed = obey(advice, mistake, partial(mistake, **change))
    sources = flat(batch.source_ids.tolist() for batch in PackedLoader(mixed))
    assert [sources.count(0), sources.count(1)] == rows


def test_a_dataset_without_targets_is_mixed_by_tokens(data, tmp_path):
    untrained = PackedArrowDataset(write_named(tmp_path, [[segment([1] * 4, [0] * 4, 0)]] * 6, 4))
    mixing = partial(mix, [data, untrained], [1, 1])
    mixed = obey("Mix by tokens", partial(mixing, by="targets"), partial(mixing, by="tokens"))
    assert mixed.repeats == [1, 1]


def mix_of(*folders):
    return mix(map(PackedArrowDataset, folders), None)


def test_datasets_of_two_tokenizers_are_built_with_one(tmp_path):
    first, _ = build(tmp_path / "first", ["a row"])
    other, _ = build(tmp_path / "other", ["the river"], tokenizer=save_tokenizer(tmp_path))
    again, _ = build(tmp_path / "again", ["the river"])
    mixed = obey("same --tokenizer", partial(mix_of, first, other), partial(mix_of, first, again))
    assert tokens_of(mixed) == sorted(expected_documents(["a row", "the river"]).values())


def test_each_kind_gets_its_own_loader(data, tmp_path):
    labelled = write_named(tmp_path, [[row[0] | {"desirable": True}] for row in ROWS], 4)
    with pytest.raises(PackprepError, match="Give each kind its own loader"):
        mix_of(data.path, labelled)
    batches = list(PackedLoader(PackedArrowDataset(labelled)))
    assert tokens_of(batches) == tokens_of(PackedLoader(data)) == TOKENS
    assert all(batch.desirable.all() for batch in batches)


def test_a_column_of_two_levels_is_renamed(tmp_path):
    def built(folder, name, value):
        records = [{"input_ids": [5, 6], name: value}]
        return build(tmp_path / folder, records, keep_column=name)[0]

    mixing = partial(mix_of, built("tokens", "gain", [0.5, 1.5]))
    mistake, mended = built("clashing", "gain", 2.5), built("renamed", "reward", 2.5)
    mixed = obey("Rename one in its input", partial(mixing, mistake), partial(mixing, mended))
    found = [(row.columns["gain"].tolist(), row.columns["reward"].tolist()) for row in mixed]
    assert sorted(found) == [([0, 0], [2.5]), ([0.5, 1.5], [0])]


def test_chats_of_two_templates_are_given_one(tmp_path):
    chat = turns("q", "a")
    (tmp_path / "other.jinja").write_text(f"Hello {CHATML}")
    first, other, again = (
        build(tmp_path / str(number), [{"messages": chat}], chat_template=template, engine="hf")[0]
        for number, template in enumerate(
            [chatml(tmp_path), tmp_path / "other.jinja", chatml(tmp_path)]
        )
    )
    with pytest.warns(UserWarning, match="chat_template yourself, or build the records again"):
        set_by_hand = mix_of(first, other).tokenizer()
    set_by_hand.chat_template = CHATML
    mixed = mix_of(first, again)
    for tokenizer in (set_by_hand, mixed.tokenizer()):
        assert tokens_of(mixed) == [tokenizer.apply_chat_template(chat, return_dict=False)] * 2


# Each case has the saved loader's arguments, and the mistaken ones of the loader that resumes.
STATES = [
    ("in the same way", BY_SAMPLES, {}),
    (
        "needs accumulation_steps=2, rows_per_batch=1",
        {"rows_per_batch": 1, "accumulation_steps": 2},
        {},
    ),
    ("needs max_tokens=4", BY_SAMPLES, BY_SAMPLES | {"max_tokens": 8}),
]


@pytest.mark.parametrize(("advice", "saved", "wrong"), STATES)
def test_a_loader_made_as_before_gives_the_rest(data, advice, saved, wrong):
    first = PackedLoader(data, **saved)
    head = next(iter(first))

    def resume(**options):
        loader = PackedLoader(data, **options)
        loader.load_state_dict(first.state_dict())
        return loader

    rest = obey(advice, partial(resume, **wrong), partial(resume, **saved))
    assert tokens_of([head, *rest]) == TOKENS


def test_documents_are_excluded_once_the_step_has_ended(data):
    def resume(saved, exclude):
        loader = PackedLoader(PackedArrowDataset(data.path, exclude=exclude), **BY_SAMPLES)
        loader.load_state_dict(saved.state_dict())
        return loader

    first = PackedLoader(data, **BY_SAMPLES)
    head = next(iter(first))
    unwanted = first.documents_at(2)[0]
    mistake = partial(resume, first, [unwanted["id"]])
    finishing = obey("Finish the step without them, save", mistake, partial(resume, first, []))
    tail = next(iter(finishing))
    docs = docs_of([head, tail, *resume(finishing, [unwanted["id"]])])
    assert sorted([*docs, unwanted["doc_id"]]) == list(range(6))


def test_a_new_loop_gives_the_rest_after_a_restore(data):
    loader = PackedLoader(data, 1)
    old_loop = iter(loader)
    head, state = next(old_loop), loader.state_dict()
    next(old_loop)
    loader.load_state_dict(state)
    rest = obey("Start a new loop", partial(next, old_loop), partial(list, loader))
    assert tokens_of([head, *rest]) == TOKENS


def test_a_dataset_of_weight_0_still_names_its_past_documents(data, tmp_path):
    other = PackedArrowDataset(write_named(tmp_path, [[segment([7] * 4, doc=0)]] * 6, 4))
    first = PackedLoader(mix([data, other], [1, 1]))
    first.skip(1)

    def first_documents(dataset):
        loader = PackedLoader(dataset)
        loader.load_state_dict(first.state_dict(), allow_changes=True)
        return loader.documents_at(0)

    kept = partial(first_documents, mix([data, other], [1, 0]))
    assert obey("weight of 0", partial(first_documents, data), kept) == first.documents_at(0)


def test_a_loader_is_iterated_as_it_is_and_skips_between_steps(data):
    loader = PackedLoader(data, 1, accumulation_steps=2, shuffle=False)
    batches = obey(
        "as it is", lambda: list(DataLoader(data, sampler=loader.sampler)), loader.__iter__
    )
    next(batches)
    obey("Skip when loader.step_ended", lambda: loader.skip(1), lambda: next(batches))
    loader.skip(1)
    assert docs_of(batches) == [4, 5]


BAD_SAMPLES = [
    ("Give a flat list", {"input_ids": [TOKENS[0]]}),
    ("Give them unshifted", {"labels": [-100, -100, 10, -100]}),
    ("those of the prompt included", {"labels": [10]}),
    ("Cut that off", {"attention_mask": [1, 1, 1, 0]}),
    ("and ids as labels", {"loss_mask": [-100, -100, -100, 10]}),
    ("Leave it out", {"messages": turns("a", "b")}),
    ("another name", {"source_ids": 1}),
    ("the same columns", {"reward": 1}),
]


@pytest.mark.parametrize(("advice", "wrong"), BAD_SAMPLES)
def test_a_mended_sample_is_packed(advice, wrong):
    mistake = partial(pack_samples, [SAMPLES[0] | wrong, *SAMPLES[1:]], 8)
    assert tokens_of(obey(advice, mistake, partial(pack_samples, SAMPLES, 8))) == TOKENS


def test_prefixes_that_no_build_shared_are_turned_off_where_they_were_asked_for(data):
    def from_loader(share):
        dataset = PackedArrowDataset(data.path, shared_prefixes=share)
        return PackedLoader(dataset, samples_per_step=6, max_tokens=24)

    for batches, advice in [
        (from_loader, "Leave out the dataset's shared_prefixes=True"),
        (partial(pack_samples, SAMPLES, 24), "pack_samples' share_prefixes=True"),
    ]:
        (shared,), (plain,) = batches(True), batches(False)
        rows = obey(advice, shared.as_rows, plain.as_rows)
        assert sorted(rows["input_ids"].view(6, 4).tolist()) == TOKENS


def test_prefixes_that_the_build_shared_are_repacked_away(tmp_path):
    records = [{"prompt": "the row of a river " * 8, "completion": f"a {n}"} for n in range(4)]
    plain, _ = build(tmp_path / "plain", records)
    out, _ = build(tmp_path, records, share_prefixes=True)
    opening = partial(PackedArrowDataset, out)
    shared = obey("pass shared_prefixes=True", opening, partial(opening, shared_prefixes=True))
    repack = partial(packprep.build, out, tmp_path / "new", seq_len=64)
    obey("repack without --share-prefixes", shared[0].as_rows, repack)
    repacked = PackedArrowDataset(tmp_path / "new")
    assert tokens_of(repacked) == tokens_of(PackedArrowDataset(plain))
    rows = repacked[0].as_rows()
    assert torch.equal(rows["input_ids"][rows["segment_ids"] > 0], repacked[0].input_ids)


def test_a_dataset_is_built_again_as_its_messages_say(tmp_path):
    records = [{"name": f"n{n}", "text": f"the row {n}"} for n in range(5)]
    old, _ = build(tmp_path / "old", records, eos_token="<|im_end|>")
    options = {"align": 2, "validation": 1, "field": {"id": "name"}}
    new, _ = build(tmp_path / "new", records, **options)
    aligned, _ = build(tmp_path / "aligned", records, align=2, eos_token="<|im_end|>")

    held_out = partial(packprep.load, validation=True)
    assert len(docs_of(obey("--validation", partial(held_out, old), partial(held_out, new)))) == 1
    assert (
        obey("one --align", partial(mix_of, old, aligned), partial(mix_of, aligned, aligned))[
            0
        ].align
        == 2
    )
    without = partial(packprep.load, exclude=["n1", "n2"])
    rest = obey("--field id=COLUMN", partial(without, old), partial(without, new))
    assert 2 <= len(docs_of(rest)) <= 3 and not {1, 2} & set(docs_of(rest))
    both = obey("same --eos-token", partial(mix_of, aligned, new), partial(mix_of, new, new))
    assert len(docs_of(both)) == 8

    def zigzag(out):
        return PackedArrowDataset(out)[0].shard(0, 1, "zigzag")

    part = obey("Build it with --align 2", partial(zigzag, old), partial(zigzag, new))
    assert torch.equal(part.input_ids, PackedArrowDataset(new)[0].input_ids)


def test_token_ids_are_repacked_with_their_tokenizer(tmp_path):
    ids = write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": row} for row in TOKENS])
    packprep.build(ids, tmp_path / "bare", seq_len=8)
    repack = partial(packprep.build, tmp_path / "bare", tmp_path / "new", seq_len=8, tokenizer=TINY)
    obey("--tokenizer NAME", PackedArrowDataset(tmp_path / "bare").tokenizer, repack)
    dataset = PackedArrowDataset(tmp_path / "new")
    assert tokens_of(dataset) == TOKENS and len(dataset.tokenizer()) == dataset.vocab_size


def test_the_arguments_of_a_dataset_are_mended(data, tmp_path):
    opening = partial(PackedArrowDataset, f"local://{data.path}", cache_dir=tmp_path / "cache")
    shard_bytes = (Path(data.path) / "shard-00000000.arrow").stat().st_size
    file = tmp_path / "ids.txt"
    file.write_text("d0\nd1\n")
    for advice, wrong, right, expected in [
        ("Give 1 or more shards", {"shuffle_window": 0}, {"shuffle_window": 1}, TOKENS),
        (f"{shard_bytes:,}. Raise it", {"cache_bytes": 1}, {"cache_bytes": shard_bytes}, TOKENS),
        ("splitlines", {"exclude": file}, {"exclude": file.read_text().splitlines()}, TOKENS[2:]),
    ]:
        dataset = obey(advice, partial(opening, **wrong), partial(opening, **right))
        assert tokens_of(dataset) == expected


def test_a_small_cache_is_raised_or_given_a_window(tmp_path):
    folder = write_named(tmp_path / "data", ROWS, 4, rows_per_shard=1)
    shard_bytes = (folder / "shard-00000000.arrow").stat().st_size

    def shuffled(**options):
        options = {"cache_dir": tmp_path / "cache", "cache_bytes": 3 * shard_bytes} | options
        return tokens_of(PackedLoader(PackedArrowDataset(f"local://{folder}", **options), 1))

    advice = r"Raise cache_bytes, or pass shuffle_window=1\."
    for change in ({"cache_bytes": 6 * shard_bytes}, {"shuffle_window": 1}):
        assert obey(advice, shuffled, partial(shuffled, **change)) == TOKENS


def test_a_recipe_is_opened_with_load():
    folder = ROOT / "tests/fixtures/v3/recipe"
    with pytest.raises(PackprepError, match=r"Give one of them.*packprep\.load"):
        PackedArrowDataset(folder)
    mixed = packprep.load(folder)
    sources = [PackedArrowDataset(folder / name) for name in mixed.names]
    assert list(map(tokens_of, mixed.datasets)) == list(map(tokens_of, sources))


def test_an_item_over_the_capacity_is_given_room_or_cut():
    with pytest.raises(PackprepError, match="raise capacity to 7, or use strategy='concat'"):
        packprep.pack([7, 3], 5)
    assert packprep.pack([7, 3], 7).num_rows == packprep.pack([7, 3], 5, "concat").num_rows == 2
