"""`PackedLoader(samples_per_step=)`, against what plain pyarrow reads from the shards."""

import random
from collections import Counter
from itertools import islice

import pytest
import torch

from packprep import PackedArrowDataset, PackedLoader, PackprepError, mix
from packprep.loader.sample_steps import DocumentView
from packprep.loader.samples import pack_step
from packprep.tensors import sequence_places
from tests.building import (
    build_in_pieces,
    chatml,
    random_chats,
    random_pairs,
    random_texts,
    read_sequences,
    write_jsonl,
)
from tests.loader.runs import on_ranks, sources_and_docs, take_step, write_named
from tests.support import ROOT, segment
from tests.training import docs_of, flat, random_rows, real_segments, stored

FIXTURES = sorted(path.parent for path in (ROOT / "tests/fixtures").glob("v*/**/manifest.json"))


def steps_of(loaders, count):
    return [sorted(sources_and_docs(take_step(loaders))) for _ in range(count)]


def sequences_in(batches):
    """Each document's (offset, whole ids, targets), as they come."""
    found = {}
    for batch in batches:
        for number, places in enumerate(sequence_places(batch)):
            start, stop = batch.cu_seqlens[number : number + 2].tolist()
            targets = batch.position_ids[start:stop][batch.labels[start:stop] != -100].tolist()
            entry = (int(batch.doc_offsets[number]), batch.input_ids[places].tolist(), targets)
            found.setdefault(int(batch.doc_ids[number]), []).append(entry)
    found.pop(-1, None)
    return found


def stored_sequences(path):
    return {
        doc: [
            (offset, ids, [n for n in range(1, len(ids)) if mask is None or mask[n]])
            for offset, ids, mask in sequences
        ]
        for doc, sequences in read_sequences(path).items()
    }


def assert_serves(path, world_size, share, **options):
    """An epoch has every stored sequence once, and a step has whole documents and true totals."""
    dataset, expected = PackedArrowDataset(path, shared_prefixes=share), stored_sequences(path)
    together = dataset.pairs or dataset._source.manifest.groups
    loaders = on_ranks(dataset, world_size, **options)
    every_batch = []
    for step in range(loaders[0].steps_per_epoch):
        batches = take_step(loaders)
        found = sequences_in(batches)
        assert len(found) == min(7, len(expected))
        assert found.keys() == {entry["doc_id"] for entry in loaders[0].documents_at(step)}
        for doc, sequences in found.items():
            wanted = expected.pop(doc)
            assert sequences == wanted if together else sorted(sequences) == sorted(wanted)
        targets = sum(batch.num_targets for batch in batches)
        for batch in batches:
            assert (batch.step_targets, batch.step_segments) == (targets, len(docs_of(batches)))
            assert len(batch.input_ids) <= dataset.seq_len
            assert not (batch.cu_seqlens[:-1][batch.doc_ids >= 0] % batch.align).any()
            assert not together or all(v == found[d] for d, v in sequences_in([batch]).items())
        every_batch += batches
    assert not expected and loaders[0].epoch == 1
    return every_batch


def built(folder, records, **options):
    options = {"chat_template": chatml(folder), "seq_len": 256} | options
    build_in_pieces(write_jsonl(folder / "in.jsonl", records), folder / "out", **options)
    return folder / "out"


def random_groups(count):
    texts = iter(random_texts(4 * count, mean=4))
    return [
        {"prompt": f"{next(texts)}?", "completions": [f" {next(texts)}." for _ in range(3)]}
        | {"reward": [number, 0, 1]}
        for number in range(count)
    ]


KINDS = {
    "split text": (random_texts(30), {"seq_len": 32, "chat_template": None}),
    "concat": (random_texts(30), {"seq_len": 32, "strategy": "concat", "chat_template": None}),
    "turns": (random_chats(20), {"train_on": "each", "share_prefixes": True}),
    "pairs": (random_pairs(20), {"seq_len": 512, "align": 4}),
    "shared pairs": (random_pairs(20), {"share_prefixes": True, "align": 4}),
    "groups": (random_groups(20), {"keep_column": ["reward"], "chat_template": None}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_document_is_served(kind, tmp_path):
    records, options = KINDS[kind]
    path = built(tmp_path, records, **options)
    shared = assert_serves(path, 1, share=True)
    static = assert_serves(path, 3, share=True, static_shapes=True)
    shapes = {(len(b.input_ids), len(b.doc_ids), b._keys and len(b._keys.places)) for b in static}
    assert len(shapes) == 1
    whole = sum(
        len(ids) for sequences in stored_sequences(path).values() for _, ids, _ in sequences
    )
    computed = sum(int(b.cu_seqlens.diff()[b.doc_ids >= 0].sum()) for b in shared)
    assert (computed < whole) == (kind not in ("split text", "concat"))
    if "share_prefixes" not in options:
        assert all(batch._keys is None for batch in assert_serves(path, 2, share=False))
    if kind == "groups":
        assert all(b.columns["reward"][::3].equal(b.doc_ids[::3]) for b in shared)


def columns_by_document(batches):
    """What else each document brings: the weights of its targets, its labels and its images."""
    found = {}
    for batch in batches:
        for number, doc in enumerate(batch.doc_ids.tolist()):
            tokens = slice(*batch.cu_seqlens[number : number + 2].tolist())
            values = found.setdefault(doc, Counter())
            if batch.loss_weights is not None:
                values.update(batch.loss_weights[tokens][batch.labels[tokens] != -100].tolist())
            if batch.desirable is not None:
                values[f"desirable: {batch.desirable[number]}"] += 1
            if batch.image_ids is not None:
                values.update(batch.image_ids[tokens].tolist())
        for name, pixels in (batch.pixels or {}).items():
            found.setdefault(name, Counter()).update(pixels.flatten().tolist())
    found.pop(-1, None)
    return found


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_the_datasets_of_earlier_releases_are_served_with_their_columns(path):
    dataset = PackedArrowDataset(path, shared_prefixes=True)
    expected = columns_by_document(dataset)
    assert columns_by_document(assert_serves(path, 2, share=True)) == expected

    view = DocumentView(dataset._source)
    assert [item.sequences.per_segment["doc_ids"][0] for item in view] == sorted(
        read_sequences(path)
    )
    batches = pack_step(
        view.join(list(view)),
        view.layout,
        min_batches=len(dataset) + 3,
        make_pixels=dataset._source.make_pixels,
    )
    assert len(batches) == len(dataset) + 3 and columns_by_document(batches) == expected


@pytest.fixture
def named(tmp_path):
    return write_named(tmp_path / "named", random_rows(20, masked=True), 32, rows_per_shard=6)


def test_a_step_follows_from_the_seed_and_its_number_alone(named, tmp_path):
    pieces = flat(random_rows(20, masked=True))
    random.Random(0).shuffle(pieces)
    repacked = stored(tmp_path / "wide", [pieces[:30], pieces[30:]], 1024)
    dataset = PackedArrowDataset(named)
    (loader,) = on_ranks(dataset, 1)
    epoch = loader.steps_per_epoch
    expected = steps_of([loader], 2 * epoch)
    assert sorted(flat(expected[:epoch])) == sorted(flat(expected[epoch:]))
    assert not any(step in expected[epoch:] for step in expected[: epoch - 1])
    assert steps_of(on_ranks(repacked, 1), 2 * epoch) == expected
    assert steps_of(on_ranks(dataset, 3, max_tokens=40), 2 * epoch) == expected
    assert steps_of(on_ranks(dataset, 9), 2 * epoch) == expected
    assert steps_of(on_ranks(dataset, 1, seed=1), 1) != expected[:1]


@pytest.mark.parametrize("share", [False, True])
def test_it_resumes_after_any_batch_and_between_steps_under_any_budget(named, share):
    dataset = PackedArrowDataset(named, shared_prefixes=share)
    expected = steps_of(on_ranks(dataset, 1), 20)
    (loader,) = on_ranks(dataset, 1)
    states, batches = [], []
    for batch in loader:
        batches.append(batch.input_ids.tolist())
        states.append(loader.state_dict())
    assert states[0].keys() == PackedLoader(dataset).state_dict().keys()
    for number, state in enumerate(states[:-1], 1):
        (resumed,) = on_ranks(dataset, 1, state)
        step = resumed.step
        if resumed.step_ended:
            assert steps_of(on_ranks(dataset, 2, state, max_tokens=50), 3) == expected[step:][:3]
        else:
            with pytest.raises(PackprepError, match="needs max_tokens=32 again"):
                on_ranks(dataset, 1, state, max_tokens=50)
        assert [b.input_ids.tolist() for b in islice(resumed, 4)] == batches[number:][:4]


def test_another_size_of_step_goes_on_through_the_epoch(named):
    (loader,) = on_ranks(PackedArrowDataset(named), 1)
    head = docs_of(take_step([loader]))
    (resumed,) = on_ranks(loader.dataset, 1, loader.state_dict(), samples_per_step=4)
    assert sorted(head + docs_of(resumed)) == sorted(read_sequences(named))


def test_skipped_steps_and_excluded_documents_move_no_other(named):
    expected = steps_of(on_ranks(PackedArrowDataset(named), 1), 4)
    gone = {*expected[1], expected[2][0]}
    without = PackedArrowDataset(named, exclude=[f"d{doc}" for _, doc in gone])
    (first,) = on_ranks(without, 1)
    first.skip(1)
    loaders = on_ranks(PackedArrowDataset(named), 2, first.state_dict())
    assert loaders[0].documents_at(1) == []
    assert [(b.step_targets, docs_of([b])) for b in take_step(loaders)] == [(0, [])] * 2
    assert steps_of(loaders, 2) == [expected[2][1:], expected[3]]

    (inside,) = on_ranks(PackedArrowDataset(named), 1)
    next(iter(inside))
    with pytest.raises(PackprepError, match="no more documents can be excluded yet"):
        on_ranks(without, 1, inside.state_dict())


@pytest.mark.filterwarnings("ignore:These datasets' rows differ", "ignore:An epoch of this mix")
def test_a_mix_weighs_samples_or_tokens(tmp_path):
    short = stored(tmp_path / "short", [[[1, 2]] * 4] * 5, 8)
    masked = stored(tmp_path / "masked", [[segment([3] * 6, [0, 0, 0, 0, 1, 1])]] * 9, 8)
    for by, shares in {"rows": [6, 6], "tokens": [9, 3], "targets": [8, 4]}.items():
        mixed = mix([short, mix([masked], [1])], [1, 1], by=by)
        loaders = on_ranks(mixed, 2, samples_per_step=12)
        batches = take_step(loaders)
        counts = Counter(source for source, _ in sources_and_docs(batches))
        assert [counts[0], counts[1]] == shares
        sources = [source for source, _ in sources_and_docs(batches)]
        assert flat(map(real_segments, batches)) == [[3] * 6 if s else [1, 2] for s in sources]
        assert batches[0].step_targets == sum(batch.num_targets for batch in batches)

    (changed,) = on_ranks(mix([masked, short], [0, 1], rows=24), 1, samples_per_step=12)
    changed.load_state_dict(loaders[0].state_dict(), allow_changes=True)
    seen = [doc for source, doc in sources_and_docs(batches) if source == 0]
    assert sorted(seen + docs_of(take_step([changed]))) == list(range(20))


def test_ranks_get_about_the_same_cost(tmp_path):
    rows = [[[1] * length] for length in (40, 30, 10, 10, 10, 10, 10)]
    loaders = on_ranks(stored(tmp_path, rows, 128), 3, shuffle=False)
    report = loaders[0].balance_report()
    assert report["balanced"] < 1.01 < 1.9 < report["unbalanced"]
    assert [len(batch.input_ids) for batch in take_step(loaders)] == [40, 40, 40]


def test_context_parallel_ranks_get_parts_of_the_same_batches(named):
    dataset = PackedArrowDataset(named, shared_prefixes=True)
    parts = take_step(on_ranks(dataset, 2, context_parallel=2))
    batches = take_step(on_ranks(PackedArrowDataset(named), 1))
    for first, second, batch in zip(parts[::2], parts[1::2], batches, strict=True):
        assert torch.equal(first.unshard([first.input_ids, second.input_ids]), batch.input_ids)


def test_what_cannot_work_is_refused_at_once(named):
    dataset = PackedArrowDataset(named)
    with pytest.raises(PackprepError, match=r"document \d+ needs a batch of \d+ tokens"):
        PackedLoader(dataset, samples_per_step=4, max_tokens=8)
    for options in ({"rows_per_batch": 4}, {"accumulation_steps": 2}):
        with pytest.raises(PackprepError, match="Leave out rows_per_batch"):
            PackedLoader(dataset, samples_per_step=4, **options)
    with pytest.raises(PackprepError, match="Leave out rows_per_batch"):
        PackedLoader(dataset, 2, max_tokens=32)
    by_rows, by_samples = PackedLoader(dataset), PackedLoader(dataset, samples_per_step=4)
    with pytest.raises(PackprepError, match="saved without samples_per_step"):
        by_samples.load_state_dict(by_rows.state_dict())
    with pytest.raises(PackprepError, match="saved with samples_per_step"):
        by_rows.load_state_dict(by_samples.state_dict())
    with pytest.raises(TypeError, match="steps_per_epoch"):
        len(by_samples)


def test_a_shared_pair_over_a_lowered_budget_is_refused_at_once(tmp_path):
    path = built(tmp_path, random_pairs(20), seq_len=512)
    dataset = PackedArrowDataset(path, shared_prefixes=True)
    largest = max(len(batch.input_ids) for batch in PackedLoader(dataset, samples_per_step=1))
    for source in (dataset, mix([dataset, dataset], [1, 1])):
        assert list(PackedLoader(source, samples_per_step=4, max_tokens=largest))
        with pytest.raises(PackprepError, match=f"needs a batch of {largest} tokens"):
            PackedLoader(source, samples_per_step=4, max_tokens=largest - 1)
