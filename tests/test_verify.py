import json
import shutil
from dataclasses import asdict, replace

import pyarrow as pa
import pytest

import packprep
from packprep.formats import shard
from packprep.formats.manifest import read_manifest
from packprep.formats.statistics import Spread
from packprep.storage.checksum import describe_file
from packprep.verify import find_faults
from tests.building import (
    build,
    build_in_pieces,
    chatml,
    random_pairs,
    random_texts,
    write_jsonl,
)
from tests.cli.calling import call

SHARD = "shard-00000001.arrow"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    build_in_pieces(write_jsonl(folder / "a.jsonl", [*random_texts(90), ""]), folder / "out")
    return folder / "out"


@pytest.fixture
def out(built, tmp_path):
    """A copy of the dataset, which a test may damage."""
    return shutil.copytree(built, tmp_path / "out")


def faults(out):
    return find_faults(out, read_manifest(out), lambda amount: None)


def edit_manifest(out, change):
    manifest = json.loads((out / "manifest.json").read_text())
    change(manifest)
    (out / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("options", [{"strategy": "concat", "align": 4}, {"overflow": "keep-end"}])
def test_sound_text_datasets_pass(tmp_path, options):
    assert faults(build(tmp_path, random_texts(60), **options)[0]) == []


def test_sound_pairs_pass(tmp_path):
    options = {"chat_template": chatml(tmp_path), "overflow": "keep-end", "max_docs_per_row": 2}
    assert faults(build(tmp_path, random_pairs(60), seq_len=160, **options)[0]) == []


def test_the_command_names_each_damaged_file(built, out, capsys):
    assert call(capsys, "verify", out).stdout.startswith("OK")
    data = bytearray((out / SHARD).read_bytes())
    data[len(data) // 2] ^= 1
    (out / SHARD).write_bytes(data)
    (out / "shard-00000000.arrow").rename(out / "shard-9.arrow")
    result = call(capsys, "verify", out)
    assert result.status == 1
    assert f"{SHARD}: its checksum differs" in result.stdout
    assert "shard-00000000.arrow: missing" in result.stdout
    assert "shard-9.arrow: not in the manifest" in result.stdout

    (out / "shard-9.arrow").unlink()
    copied = shutil.copytree(out, out.parent / "copied")
    for name in (SHARD, "shard-00000000.arrow"):
        shutil.copy(built / name, copied)
    build_in_pieces(built.parent / "a.jsonl", out, overwrite=True)
    assert faults(copied) == faults(out) == []


@pytest.mark.parametrize(
    ("column", "index", "value", "fault"),
    [
        ("cu_seqlens", 0, 1, "does not start at 0"),
        ("cu_seqlens", -1, 999, "misses a row's end"),
        ("cu_seqlens", 1, 0, "does not rise"),
        ("input_ids", 0, 60_000, "outside the vocabulary"),
        ("doc_ids", 0, 10**6, "out of range"),
        ("doc_ids", 0, 90, "tokens differ from the shards'"),
        ("doc_offsets", 0, 5, "overlap or leave a gap"),
    ],
)
def test_a_broken_rule_is_found_behind_a_good_checksum(out, column, index, value, fault):
    table = pa.ipc.open_stream((out / SHARD).read_bytes()).read_all()
    rows = table.to_pylist()
    next(row for row in rows if len(row["doc_ids"]) > 1)[column][index] = value
    with pa.ipc.new_stream(str(out / SHARD), table.schema) as writer:
        writer.write_table(pa.Table.from_pylist(rows, table.schema))
    edit_manifest(out, lambda m: m["shards"][1].update(asdict(describe_file(out / SHARD))))
    [found] = faults(out)
    assert fault in found


@pytest.mark.parametrize("path", ["tokens.input", "tokens.targets", "documents.split"])
def test_a_wrong_ledger_is_found(out, path):
    section, name = path.split(".")
    edit_manifest(out, lambda m: m["stats"][section].update({name: 1}))
    [found] = faults(out)
    assert f"{path} is 1" in found


def repack(out):
    packprep.build(out, out.parent / "again", seq_len=128)


def load(out):
    list(packprep.PackedLoader(packprep.load(out, shared_prefixes=True), 1, static_shapes=True))


@pytest.mark.parametrize(
    ("column", "use", "message", "fault"),
    [
        ("doc_ids", repack, "do not hold the tokens", "tokens differ from the shards'"),
        ("prefix_parents", load, "prefixes are damaged", "parent"),
    ],
)
def test_verify_finds_the_damage_that_a_message_points_to(
    tmp_path, monkeypatch, capsys, column, use, message, fault
):
    def write_wrongly(path, segments, *arguments, write_shard=shard.write_shard):
        segments.per_segment[column][:] = 0
        return write_shard(path, segments, *arguments)

    records = [{"input_ids": [5] * 40 + [n], "labels": [-100] * 40 + [n]} for n in (6, 7)]
    with monkeypatch.context() as patch:
        patch.setattr(shard, "write_shard", write_wrongly)
        out, _ = build(tmp_path, records, share_prefixes=True)
    with pytest.raises(packprep.PackprepError, match=f"{message}.* Run `packprep verify`"):
        use(out)
    assert fault in call(capsys, "verify", out).stdout


def test_verify_finds_why_a_row_is_larger_than_the_manifest_allows(tmp_path, capsys):
    out, _ = build(tmp_path, ["a"] * 30)
    manifest = read_manifest(out)
    stats = replace(manifest.stats, segments_per_row=Spread(1, 1, 1))
    (out / "manifest.json").write_text(replace(manifest, stats=stats).to_json())
    with pytest.raises(packprep.PackprepError, match=r"larger than .* Run `packprep verify`"):
        load(out)
    assert "segments_per_row.max is 1, but the data gives 30" in call(capsys, "verify", out).stdout
