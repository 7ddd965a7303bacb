"""The checksums that 0.3 stored stay valid. If this fails, mend the change and not the fixture."""

import json

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

import packprep
from packprep.formats.checksums import ChecksumList
from tests.support import ROOT

V3 = ROOT / "tests/fixtures/v3"


def test_the_dataset_is_read_by_its_stored_checksums_and_the_state_resumes(monkeypatch):
    monkeypatch.delattr(ChecksumList, "recompute")
    run = json.loads((V3 / "run.json").read_text())
    loader = packprep.PackedLoader(packprep.PackedArrowDataset(V3 / "chats"), 1)
    loader.load_state_dict(run["state"])
    assert [batch.doc_ids.tolist() for _ in range(2) for batch in loader] == run["after"]
    named = [document["id"] for step in range(3) for document in loader.documents_at(step)]
    assert sorted(named) == ["chat-0", "chat-2", "chat-3"]


def test_the_method_in_the_docstring_gives_the_stored_file():
    folder = V3 / "chats"
    manifest = json.loads((folder / "manifest.json").read_text())
    texts = {file["name"]: file["checksum"] for file in manifest["shards"] + manifest["files"]}

    def seed(name, more=""):
        return xxh3_64_intdigest((texts[name] + more).encode())

    def blocks(name):
        data = (folder / name).read_bytes()
        starts = range(0, len(data), 65536)
        return [xxh3_64_intdigest(data[start : start + 65536]) ^ seed(name) for start in starts]

    expected = []
    for name in (shard["name"] for shard in manifest["shards"]):
        table = pa.ipc.open_stream((folder / name).read_bytes()).read_all()
        others = sorted(set(table.column_names) - {"cu_seqlens"})
        for row in range(len(table)):
            arrays = {c: table[c][row].values.to_numpy(False) for c in ("cu_seqlens", *others)}
            types = "".join(f" {column}:{arrays[column].dtype.str}" for column in others)
            data = b"".join(array.tobytes() for array in arrays.values())
            expected.append(xxh3_64_intdigest(data) ^ seed(name, types))
        expected += blocks(name)
    for words in np.load(folder / "rows.npy").view("<u4").reshape(-1, 5).tolist():
        terms = (word * 0x9E3779B97F4A7C15**power for power, word in enumerate(words, 1))
        expected.append((seed("rows.npy") + sum(terms)) % 2**64)
    expected += blocks("documents.parquet")
    assert np.fromfile(folder / "checksums.bin", "<u8").tolist() == expected
