import json
import re
import subprocess
import sys
from collections import Counter
from html.parser import HTMLParser
from itertools import pairwise

import fsspec
import pytest

import packprep
from packprep.cli import page
from packprep.formats import documents
from packprep.formats.manifest import read_manifest
from packprep.storage.paths import Url
from tests.building import (
    TINY,
    build,
    chatml,
    random_pairs,
    random_texts,
    read_rows,
    read_table,
    stored_bytes,
    write_jsonl,
)
from tests.cli.calling import call
from tests.support import ROOT


class ParsedPage(HTMLParser):
    """A dataset's page, with its tables' cells and its tooltips by section."""

    def __init__(self, folder):
        super().__init__()
        self.tags, self.attributes, self.cells, self.titles = set(), set(), {}, {}
        self.section, self.in_cell = None, False
        self.text = page.render_page(folder, {folder: read_manifest(folder)}, [])
        self.feed(self.text)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.attributes.update(attributes)
        if tag == "section":
            self.section = attributes["id"]
        elif tag == "tr":
            self.cells.setdefault(self.section, []).append([])
        elif tag == "td":
            self.cells[self.section][-1].append("")
            self.in_cell = True
        if "title" in attributes:
            self.titles.setdefault(self.section, []).append(attributes["title"].replace(",", ""))

    def handle_endtag(self, tag):
        self.in_cell &= tag != "td"

    def handle_data(self, data):
        if self.in_cell:
            self.cells[self.section][-1][-1] += data.replace(",", "")

    def table(self, section):
        return {row[0]: row[1:] for row in self.cells[section] if row}


@pytest.fixture(params=["text", "concat", "pairs"])
def dataset(request, tmp_path):
    if request.param == "pairs":
        options = {"chat_template": chatml(tmp_path), "overflow": "keep-end", "align": 8}
        return build(tmp_path, random_pairs(80), seq_len=128, **options)
    strategy = "concat" if request.param == "concat" else "sequential"
    return build(tmp_path, [*random_texts(200), ""], seq_len=100, strategy=strategy)


def test_the_charts_agree_with_the_stored_data(dataset):
    out, stats = dataset
    parsed, rows = ParsedPage(out), read_rows(out)

    lengths, totals = [row["length"] for row in read_table(out)], Counter()
    for title in parsed.titles["lengths"]:
        low, high, count = map(int, re.findall(r"\d+", title))
        unit = title.split()[-1]
        in_bar = [length for length in lengths if low <= length <= high]
        assert count == (len(in_bar) if unit == "documents" else sum(in_bar))
        assert not low <= stats["seq_len"] < high
        totals[unit] += count
    assert totals == {"documents": sum(map(bool, lengths)), "tokens": sum(lengths)}

    drawn = [f"{b - a} tokens" for row in rows[:12] for a, b in pairwise(row["cu_seqlens"])]
    assert parsed.titles["rows"] == drawn

    fills = [100 * len(row["input_ids"]) / stats["seq_len"] for row in rows]
    edges = pairwise([101, 100, 99, 95, 90, 75, 50, 0])
    bands = [sum(low <= fill < high for fill in fills) for high, low in edges]
    assert [int(cells[1]) for cells in parsed.table("fill").values()] == bands

    for fate in ("packed", "truncated", "dropped"):
        expected = [str(stats[unit][fate]) for unit in ("documents", "tokens")]
        assert parsed.table("ledger")[fate.capitalize()][:2] == expected
    assert f"{stats['padding']['to_seq_len']['slots']:,}" in parsed.text


def test_many_sources_are_summed_across_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "_GROUP_ROWS", 1)
    monkeypatch.setattr("packprep.pipeline.stages.chunk_reader.BATCH_BYTES", 512)
    monkeypatch.setattr(page, "_SOURCES_COUNTED", 20)
    for index in range(40):
        write_jsonl(tmp_path / f"in/{index:02}.jsonl", random_texts(1 + index % 17, index))
    packprep.build(tmp_path / "in", tmp_path / "out", tokenizer=TINY, seq_len=64, overflow="drop")
    assert len(list(documents.iter_documents(tmp_path / "out"))) > 40
    tokens, lost = Counter(), Counter()
    for row in read_table(tmp_path / "out"):
        tokens[row["source"]] += row["length"]
        lost[row["source"]] += row["length"] - row["packed_length"]
    expected = {name: (count, lost[name]) for name, count in tokens.most_common(20)}
    rest = tokens.keys() - expected.keys()
    expected["All other sources"] = (sum(map(tokens.get, rest)), sum(map(lost.get, rest)))
    table = ParsedPage(tmp_path / "out").table("sources")
    assert {name: (int(cells[0]), int(cells[2])) for name, cells in table.items()} == expected


def test_a_crowded_row_is_drawn_in_part(tmp_path):
    out, stats = build(tmp_path, 300 * ["a"], seq_len=4096)
    assert len(stats["first_rows"][0]) == 128
    assert ParsedPage(out).titles["rows"][-1] == "172 more segments"


def test_names_stay_text_and_nothing_is_fetched(tmp_path):
    name = '<img src=x onerror="a()">&amp;{{ 7*7 }}\x1b\u202e'
    path = write_jsonl(tmp_path / f"{name}.jsonl", ["a"])
    packprep.build(path, tmp_path / name, tokenizer=TINY, seq_len=64)
    parsed = ParsedPage(tmp_path / name)
    shown = name.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")
    assert list(parsed.table("sources")) == [f"{tmp_path}/{shown}.jsonl"]
    assert not parsed.tags & {"img", "script", "link"} and not parsed.attributes & {"src", "href"}
    assert "url(" not in parsed.text and "\x1b" not in parsed.text


def test_a_store_without_the_shards_is_enough(tmp_path):
    out, _ = build(tmp_path, random_texts(50))
    store = fsspec.filesystem("memory")
    for name in ("manifest.json", "documents.parquet", "rows.npy"):
        store.pipe_file(f"/page/{name}", (out / name).read_bytes())
    try:
        remote = ParsedPage(Url("memory://page")).text
    finally:
        store.rm("/page", recursive=True)
    assert remote.replace("memory://page", str(out)) == ParsedPage(out).text


def test_stats_writes_the_page_and_replaces_no_other_file(tmp_path, capsys):
    def run(*flags):
        return call(capsys, "stats", *flags)

    out, stats = build(tmp_path, random_texts(50))
    result = run(out, "--json", "--html", tmp_path / "page.html")
    assert json.loads(result.stdout) == stats
    assert (tmp_path / "page.html").read_text(encoding="utf-8") == ParsedPage(out).text

    before = stored_bytes(out)
    assert "will not be replaced" in run(out, "--html", out / "manifest.json").stderr
    assert stored_bytes(out) == before
    assert "a folder that you can write" in run(out, "--html", tmp_path / "absent/page.html").stderr
    (tmp_path / "absent").mkdir()
    assert run(out, "--html", tmp_path / "absent/page.html").status == 0


def test_cut_row_counts_are_named(tmp_path):
    out, _ = build(tmp_path, random_texts(50))
    (out / "rows.npy").write_bytes((out / "rows.npy").read_bytes()[:-20])
    with pytest.raises(packprep.PackprepError, match=r"rows\.npy has changed"):
        ParsedPage(out)


def test_plain_stats_loads_no_heavy_library():
    out = ROOT / "tests/fixtures/v3/chats"
    command = [sys.executable, "-X", "importtime", "-m", "packprep", "stats", out]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "argparse" in loaded and not loaded & {"numpy", "pyarrow", "jinja2"}
