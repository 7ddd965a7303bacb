"""Where records come from: folders, stores, pipes, Python objects and Hugging Face datasets."""

import gzip
import os
import shutil
import threading
from types import SimpleNamespace

import fsspec
import pyarrow as pa
import pytest

import packprep
from packprep import PackprepError
from packprep.errors import UsageError
from packprep.pipeline.inputs.find import changed_input, find_inputs
from packprep.pipeline.options import Options
from packprep.pipeline.progress.observer import Observer
from packprep.storage.paths import Url
from tests.building import (
    TINY,
    build_from,
    build_in_pieces,
    expected_documents,
    random_texts,
    read_documents,
    read_table,
    run_cli,
    stored_bytes,
)
from tests.pipeline.readers.reading import (
    as_arrow,
    as_csv,
    as_jsonl,
    as_parquet,
    chunks_of,
    save,
    texts,
)

TEXTS = [f"x{text}" for text in random_texts(80)]
RECORDS = [{"text": text} for text in TEXTS]


def fill(folder, files):
    for name, data in files.items():
        save(folder / name, data)
    return folder


def test_a_source_tree_gives_a_document_per_text_file(tmp_path, caplog):
    kept = {"Makefile": "all:\n", "a/license.py": "x = 1\n\ny = 2\n", "b.js": "f()", "p.json": "{}"}
    clutter = {"README.md": "no", "LICENSE": "no", ".git/HEAD": "no", "__pycache__/a.py": "no"}
    fill(tmp_path, kept | clutter | {"logo.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0"})
    assert texts(tmp_path) == texts(f"{tmp_path}/**") == list(kept.values())
    assert "1 binary file(s) were not read" in caplog.text


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_scripts_beside_records_are_not_data(tmp_path, name, caplog):
    fill(tmp_path, {name: as_jsonl(RECORDS), "make.py": "pass", "notes.md": "no", "run.sh": "ls"})
    assert texts(tmp_path) == TEXTS and "3 file(s) do not look like data" in caplog.text


def test_a_description_beside_records_is_not_data(tmp_path, caplog):
    fill(tmp_path, {"a.parquet": as_parquet(RECORDS), "manifest.json": '{"files": 1}'})
    assert texts(tmp_path) == TEXTS and "manifest.json" in caplog.text


def test_a_folder_of_text_files_says_how_it_is_read(tmp_path, caplog):
    fill(tmp_path, {"a.txt": "one\ntwo\n", "b.txt": "three\n"})
    assert texts(tmp_path, format="files") == ["one\ntwo\n", "three\n"] and not caplog.text
    assert texts(tmp_path) == ["one", "two", "three"] and "--format files" in caplog.text


def test_built_datasets_are_read_only_when_named(tmp_path, caplog):
    corpus = fill(tmp_path / "in", {"a.parquet": as_parquet(RECORDS)})
    build_from(corpus, corpus / "old")
    assert texts(corpus) == texts(f"{corpus}/**/*.parquet") == TEXTS
    assert "old is a built dataset" in caplog.text
    for given in (corpus / "old", corpus / "old/documents.parquet"):
        with pytest.raises(UsageError, match="output"):
            build_from(given, corpus / "old", overwrite=True)
    packprep.build(corpus / "old", tmp_path / "new", seq_len=32)
    assert read_documents(tmp_path / "new") == expected_documents(TEXTS)


def test_the_output_does_not_depend_on_where_the_corpus_lies(tmp_path, monkeypatch):
    fill(tmp_path / "a", {"in/x.csv.gz": gzip.compress(as_csv(RECORDS).encode())})
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for name in "ab":
        monkeypatch.chdir(tmp_path / name)
        build_from("in", "out")
    assert stored_bytes(tmp_path / "a/out") == stored_bytes(tmp_path / "b/out")
    assert read_table("out")[0]["source"] == "in/x.csv.gz"
    assert chunks_of("in", tmp_path)[0][0].span.path == str(tmp_path / "b/in/x.csv.gz")


@pytest.fixture
def store():
    system = fsspec.filesystem("memory")
    system.pipe(
        {
            "/corpus/a.jsonl": as_jsonl(RECORDS[:20]).encode(),
            "/corpus/b/c.csv.gz": gzip.compress(as_csv(RECORDS[20:40]).encode()),
            "/corpus/d.parquet": as_parquet(RECORDS[40:60]),
            "/corpus/e.arrow": as_arrow(RECORDS[60:]),
            "/corpus/.hidden/x.jsonl": b"no",
            "/corpus/README.md": b"no",
        }
    )
    yield system
    system.rm("/corpus", recursive=True)


@pytest.mark.parametrize("chunk_bytes", [300, 1 << 20])
def test_urls_of_files_prefixes_and_globs(store, chunk_bytes):
    for name, expected in [("", TEXTS), ("/**", TEXTS), ("/*.jsonl", TEXTS[:20])]:
        assert texts(f"memory://corpus{name}", chunk_bytes=chunk_bytes) == expected
    assert texts("memory://corpus/d.parquet", chunk_bytes=chunk_bytes) == TEXTS[40:60]
    for name in ("nothing", "*.nothing"):
        with pytest.raises(PackprepError, match="no such file or folder"):
            texts(f"memory://corpus/{name}")


def test_a_build_from_a_store_into_a_folder_inside_it(store, tmp_path, monkeypatch):
    monkeypatch.setattr("packprep.pipeline.stages.run.default_workers", lambda: 0)
    for _ in range(2):
        manifest = build_in_pieces(
            "memory://corpus",
            Url("memory://corpus/out"),
            workers=None,
            sizes={"min_chunk_bytes": 300},
        )
    assert manifest.inputs[1].path == "memory://corpus/b/c.csv.gz"
    store.get("/corpus/out", str(tmp_path / "out"), recursive=True)
    assert read_documents(tmp_path / "out") == expected_documents(TEXTS)


def test_a_changed_object_has_another_checksum_without_being_read(store, tmp_path):
    url, options = "memory://corpus/big.jsonl", Options(seq_len=8)
    store.pipe(url, as_jsonl(RECORDS * 20).encode())
    found = find_inputs([url], tmp_path, options, Observer())
    before = chunks_of(url, tmp_path)[0][0].source.checksum
    assert before.startswith("version:") and changed_input(found) is None
    store.pipe(url, as_jsonl(RECORDS[::-1] * 20).encode())
    assert chunks_of(url, tmp_path)[0][0].source.checksum != before
    assert changed_input(found) == url


def test_standard_input(tmp_path):
    path = save(tmp_path / "a", gzip.compress(as_csv(RECORDS).encode()))
    flags = ["--tokenizer", TINY, "--seq-len", 64, "--format", "csv", "--workers", 1]
    with path.open("rb") as file:
        result = run_cli("build", "-", "-o", tmp_path / "out", *flags, stdin=file)
    assert result.returncode == 0, result.stderr
    assert read_documents(tmp_path / "out") == expected_documents(TEXTS)
    assert read_table(tmp_path / "out")[0]["source"] == "<stdin>"


def test_a_named_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[as_jsonl(RECORDS)], daemon=True).start()
    assert texts(pipe, chunk_bytes=500) == TEXTS


def test_python_objects_alone_and_mixed_with_paths(tmp_path):
    odd = ({"text": text, "image": object(), "x": float("nan")} for text in TEXTS[:20])
    path = save(tmp_path / "a.jsonl", as_jsonl(RECORDS[20:40]))
    build_from(
        [odd, path, pa.Table.from_pylist(RECORDS[40:60]), RECORDS[60:]], tmp_path / "a", workers=1
    )
    build_from(RECORDS, tmp_path / "b")
    for out in "ab":
        assert read_documents(tmp_path / out) == expected_documents(TEXTS)
    with pytest.raises(PackprepError, match="differs in its inputs"):
        build_from(RECORDS[::-1], tmp_path / "b")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([{"text": "a"}, {"text": b"bytes"}], "<records>, record 2: field 'text'"),
        ([{"text": "x\ud800"}], "<records>, record 1: .*surrogate"),
        (["a text, not a path"], "A string is always a path"),
        ({"text": ["a"]}, "An input is a dict"),
        (iter([]), "No input"),
    ],
)
def test_unusable_python_objects(tmp_path, given, message):
    with pytest.raises(PackprepError, match=message):
        build_from(given, tmp_path / "out")


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    import datasets as module

    monkeypatch.setattr(module.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(module.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return module


def test_dataset_objects_as_they_would_be_iterated(datasets):
    whole = datasets.Dataset.from_list(RECORDS)
    upper = whole.with_transform(lambda rows: {"text": [text.upper() for text in rows["text"]]})
    for data in (whole.shuffle(seed=1).select(range(50)), upper, whole.to_iterable_dataset()):
        assert texts([data], chunk_bytes=500) == [row["text"] for row in data]
    splits = datasets.DatasetDict(test=whole.select([3]), train=whole)
    assert texts([splits]) == texts([whole.to_pandas()]) == TEXTS
    assert texts([splits], split="test") == [TEXTS[3]]
    assert texts([splits], split="all") == [TEXTS[3], *TEXTS]


def test_save_to_disk_folders(datasets, tmp_path):
    whole, folder = datasets.Dataset.from_list(RECORDS), tmp_path / "in/saved"
    splits = datasets.DatasetDict(test=whole.select([3]), train=whole)
    splits.save_to_disk(folder, num_shards={"train": 3, "test": 1})
    datasets.load_from_disk(folder).map(lambda row: {"text": "cached beside the data"})
    assert texts(folder) == texts(folder / "train") == texts(tmp_path / "in") == TEXTS
    assert texts(folder, split="test") == texts(tmp_path / "in", split="test") == [TEXTS[3]]
    assert texts(tmp_path / "in", split="all") == [TEXTS[3], *TEXTS]
    with pytest.raises(UsageError, match=r"no split 'dev'.* test, train"):
        texts(folder, split="dev")


CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: "en/a-*"}
  - {split: test, path: "en/b.parquet"}
- config_name: de
  data_files: "de/*.jsonl"
---
"""


def test_a_repository_by_config_and_split(datasets, tmp_path):
    files = {"en/a-0.parquet": as_parquet(RECORDS[:9]), "en/a-1.parquet": as_parquet(RECORDS[9:])}
    files |= {"en/b.parquet": as_parquet(RECORDS[:1]), "de/c.jsonl": as_jsonl(RECORDS[1:3])}
    folder = fill(tmp_path / "corpus", files | {"README.md": CARD})
    assert texts(folder, config="en") == TEXTS
    assert texts(folder, config="en", split="test") == TEXTS[:1]
    assert texts(folder, config="de") == TEXTS[1:3]
    for config in (None, "fr"):
        with pytest.raises(UsageError, match=r"'en', 'de'.*--config"):
            texts(folder, config=config)
    with pytest.raises(UsageError, match="no input is one"):
        texts(folder / "de/c.jsonl", split="test")

    save(folder / "corpus.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(PackprepError, match="scripts"):
        texts(folder, config="en")
    assert not (tmp_path / "ran").exists()


def test_a_hub_name_is_resolved_and_its_files_downloaded(datasets, tmp_path, monkeypatch):
    url, calls = "hf://datasets/owner/name@abc/data/x.jsonl", []
    cached = save(tmp_path / "blob", as_jsonl(RECORDS))

    def load(*args, **options):
        calls.append((args, options))
        return SimpleNamespace(config=SimpleNamespace(data_files={"train": [url]}))

    def download(*args, **options):
        calls.append((args, options))
        return str(cached)

    monkeypatch.setattr(datasets, "load_dataset_builder", load)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    assert texts("owner/name@v2", config="en") == TEXTS
    assert calls == [
        (("owner/name", "en"), {"revision": "v2"}),
        (("owner/name", "data/x.jsonl"), {"repo_type": "dataset", "revision": "abc"}),
    ]
    (tmp_path / "data").mkdir()
    for slip in ("owner/name.jsonl", "data/trian"):
        with pytest.raises(PackprepError, match="no such file or folder"):
            texts(slip)
    assert len(calls) == 2
