import json
import logging
import random
import subprocess
import sys
from itertools import combinations, pairwise

import numpy as np
import pytest

import packprep
from packprep.pipeline.accounting.histogram import Histogram
from packprep.pipeline.accounting.statistics import padded_slots
from packprep.pipeline.options import OPTIONS
from tests.building import (
    EOS,
    TINY,
    build,
    build_in_pieces,
    expected_documents,
    random_texts,
    read_documents,
    read_rows,
    read_segments,
    read_table,
    stored_bytes,
    tiny,
    write_jsonl,
)

STRATEGIES = OPTIONS["strategy"].choices


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("seed", range(6))
def test_every_token_comes_back_and_rows_keep_their_limits(tmp_path, strategy, seed):
    rng = random.Random(seed)
    seq_len, align = rng.choice([16, 50, 128]), rng.choice([1, 1, 4, 7])
    max_doc_len, most = rng.choice([None, 9]), rng.choice([None, 3])
    texts = [*random_texts(60, seed), "", "x"]
    out, stats = build(
        tmp_path,
        texts,
        seq_len=seq_len,
        strategy=strategy,
        align=align,
        max_doc_len=max_doc_len,
        max_docs_per_row=most,
    )
    expected, rows = expected_documents(texts), read_rows(out)
    assert read_documents(out) == expected
    padded = 0
    for row in rows:
        lengths = np.diff(row["cu_seqlens"])
        padded += (-lengths % align).sum()
        assert (lengths + -lengths % align).sum() <= seq_len
        assert lengths.max() <= (max_doc_len or seq_len) and len(lengths) <= (most or seq_len)

    total, segments = sum(map(len, expected.values())), read_segments(out)
    split = {doc for doc, pieces in segments.items() if len(pieces) > 1}
    assert stats["rows"] == len(rows) >= stats["lower_bound_rows"]
    assert stats["fill"] == total / (len(rows) * seq_len)
    assert stats["documents"] == dict(read=62, packed=61, split=len(split), truncated=0, dropped=1)
    del stats["tokens"]["in_split_documents"]
    assert stats["tokens"] == {
        "shared": 0,
        "input": total,
        "packed": total,
        "truncated": 0,
        "dropped": 0,
        "targets": total - sum(map(len, segments.values())),
        "alignment_padding": padded,
    }
    assert stats["drop_reasons"] == {"empty": 1}
    assert {row["doc_id"] for row in read_table(out) if row["fate"] == "split"} == split


def test_concat_fills_every_row_but_one(tmp_path):
    out, _ = build(tmp_path, random_texts(50), strategy="concat")
    assert sum(len(row["input_ids"]) != 64 for row in read_rows(out)) <= 1


def test_sequential_keeps_the_input_order(tmp_path):
    out, _ = build(tmp_path, random_texts(50), strategy="sequential")
    order = [x for r in read_rows(out) for x in zip(r["doc_ids"], r["doc_offsets"], strict=True)]
    assert order == sorted(order)


def test_rows_are_not_stored_by_length_and_follow_the_seed(tmp_path):
    texts = random_texts(300)
    first, second = (read_rows(build(tmp_path / str(s), texts, seed=s)[0]) for s in (0, 1))
    longest = [max(np.diff(row["cu_seqlens"])) for row in first]
    assert abs(np.corrcoef(longest, range(len(longest)))[0, 1]) < 0.3
    assert first != second


def test_bytes_depend_on_neither_workers_nor_engine(tmp_path):
    path = write_jsonl(tmp_path / "data.jsonl", random_texts(200))
    manifest = build_in_pieces(path, tmp_path / "one")
    build_in_pieces(path, tmp_path / "three", workers=3, engine="hf")
    assert len(manifest.shards) > 3
    assert stored_bytes(tmp_path / "one") == stored_bytes(tmp_path / "three")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_packing_in_groups_loses_nothing(tmp_path, strategy):
    texts = random_texts(300)
    path, out = write_jsonl(tmp_path / "data.jsonl", texts), tmp_path / "out"
    stats = build_in_pieces(path, out, sizes={"group_segments": 100}, strategy=strategy).stats
    _, whole = build(tmp_path / "whole", texts, strategy=strategy)
    assert read_documents(out) == expected_documents(texts)
    assert stats.lower_bound_rows <= whole["rows"] <= stats.rows + 1
    assert stats.rows == whole["rows"] or strategy != "concat"
    assert stats.documents.split == sum(len(s) > 1 for s in read_segments(out).values())


def test_each_record_traces_back_to_its_file_and_line(tmp_path):
    texts = random_texts(80)
    lines = [json.dumps({"id": f"d{i}", "text": text}) for i, text in enumerate(texts)]
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jsonl").write_text("\n\n".join(lines[:70]))
    (tmp_path / "in/b.jsonl").write_text("\n".join([*lines[70:], '{"text": ""}']))
    build_in_pieces(tmp_path / "in", tmp_path / "out")
    *table, empty = read_table(tmp_path / "out")
    places = [("a", 2 * i + 1) for i in range(70)] + [("b", i + 1) for i in range(10)]
    assert [(r["doc_id"], r["id"], r["source"], r["line"], r["length"]) for r in table] == [
        (i, f"d{i}", f"{tmp_path}/in/{name}.jsonl", line, len(ids))
        for (i, ids), (name, line) in zip(expected_documents(texts).items(), places, strict=True)
    ]
    assert (empty["line"], empty["fate"], empty["reason"]) == (11, "dropped", "empty")


def test_row_counts_match_the_rows(tmp_path):
    out, _ = build(tmp_path, random_texts(50))
    lengths = [np.diff(row["cu_seqlens"]) for row in read_rows(out)]
    assert np.load(out / "rows.npy").tolist() == [
        (n.sum(), (n - 1).sum(), len(n), (n**2).sum()) for n in lengths
    ]


@pytest.mark.parametrize("overflow", ["keep-start", "keep-end", "drop"])
def test_long_text_under_other_overflow_policies(tmp_path, overflow, caplog):
    texts = ["the row", "the river " * 20]
    short, long = expected_documents(texts).values()
    out, stats = build(tmp_path, texts, seq_len=8, overflow=overflow)
    kept = {"keep-start": [(0, long[:8], None)], "keep-end": [(len(long) - 8, long[-8:], None)]}
    assert read_segments(out).get(0) == [(0, short, None)]
    assert read_segments(out).get(1) == kept.get(overflow)
    lost = (0, len(long)) if overflow == "drop" else (len(long) - 8, 0)
    assert (stats["tokens"]["truncated"], stats["tokens"]["dropped"]) == lost
    assert f"--seq-len {len(long)} would keep every document" in caplog.text


def test_typed_control_tokens_stay_text_and_are_mentioned(tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        out, stats = build(tmp_path, ["a<|endoftext|>b<|im_end|>c", "plain <|"])
    ids = read_documents(out)[0]
    assert min(ids[:-1]) > 2 and tiny().decode(ids) == "a<|endoftext|>b<|im_end|>c"
    assert list(stats["notes"].values()) == [1]
    assert "1 of 2 documents: control tokens typed" in caplog.text


def test_parsed_eos_is_no_boundary_and_is_not_doubled(tmp_path):
    out, _ = build(tmp_path, ["a<|endoftext|>b<|endoftext|>"], special_tokens="parse")
    a, b = tiny().token_to_id("a"), tiny().token_to_id("b")
    assert read_rows(out)[0]["input_ids"] == [a, EOS, b, EOS]
    assert read_rows(out)[0]["cu_seqlens"] == [0, 4]


def test_length_percentiles_match_numpy(tmp_path):
    texts = random_texts(137)
    _, stats = build(tmp_path, texts)
    lengths = [len(ids) for ids in expected_documents(texts).values()]
    wanted = np.percentile(lengths, [0, 50, 90, 99, 100], method="inverted_cdf")
    assert list(stats["document_lengths"].values()) == pytest.approx([np.mean(lengths), *wanted])


def test_padding_to_the_longest_is_the_mean_over_all_batches():
    lengths = [100, 300, 300, 400, 900, 1000, 1000, 50, 70, 2500]
    histogram = Histogram()
    histogram.add(np.array(lengths))
    pieces = [b - a for n in lengths for a, b in pairwise([*range(0, n, 1000), n])]
    mean = sum(k * np.mean([max(batch) for batch in combinations(pieces, k)]) for k in (8, 4))
    assert padded_slots(histogram, 1000) == {"to_seq_len": 12_000, "to_longest_of_8": round(mean)}


def test_a_script_without_a_main_guard_builds_in_parallel_without_torch(tmp_path):
    write_jsonl(tmp_path / "data.jsonl", ["the river " * 1000] * 450)
    (tmp_path / "script.py").write_text(
        "import sys, packprep\n"
        "assert 'numpy' not in sys.modules\n"
        f"s = packprep.build('data.jsonl', 'out', tokenizer='{TINY}', seq_len=512, workers=2)\n"
        "print(s['documents']['packed'], {'torch', 'transformers'} & set(sys.modules))\n"
    )
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert printed == "450 set()\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_len": 0}, "--seq-len is 0"),
        ({"seq_len": 8.5}, "--seq-len is 8.5"),
        ({"max_doc_len": 65}, "--max-doc-len is 65"),
        ({"strategy": "best"}, "Choose from"),
        ({"field": ["text"]}, "ROLE=COLUMN"),
        ({"overflow": "keep-turns"}, "has no turns"),
        ({"eos_token": "<none>"}, "not one token"),
        ({"workers": 0}, "--workers is 0"),
    ],
)
def test_wrong_options_are_named(tmp_path, options, message):
    with pytest.raises(packprep.PackprepError, match=message):
        build(tmp_path, ["a"], **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("strategy", ["optimal", "concat"])
def test_every_shard_mixes_a_corpus_that_is_sorted_by_source(tmp_path, strategy):
    path = write_jsonl(tmp_path / "data.jsonl", random_texts(4000, mean=3))
    sizes = {"group_segments": 500, "block_chunks": 16}
    manifest = build_in_pieces(path, tmp_path / "out", sizes=sizes, strategy=strategy)
    rows = iter(read_rows(tmp_path / "out"))
    for shard in manifest.shards:
        docs = [doc for _ in range(shard.rows) for doc in next(rows)["doc_ids"]]
        assert {doc // 1000 for doc in docs} == {0, 1, 2, 3} or shard.rows < 10


def test_a_misspelt_keyword_is_refused(tmp_path):
    with pytest.raises(TypeError, match="unexpected keyword argument 'sead'"):
        build(tmp_path, ["a"], sead=1)
