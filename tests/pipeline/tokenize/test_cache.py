import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from packprep.pipeline.tokenize import cache, spec
from packprep.pipeline.tokenize.cache import cached
from tests.building import TINY


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PACKPREP_TOKENIZER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def remember(value, *inputs):
    """Returns `value`, unless the cache has an earlier one for these inputs."""
    return cached(str, lambda: value, *inputs)


def test_an_entry_serves_only_the_same_inputs_and_code(monkeypatch):
    assert remember("first", "a", "b") == remember("second", "a", "b") == "first"
    for inputs in [("ab", ""), ("a", "b", None), ("a", "b", "None")]:
        assert remember(repr(inputs), *inputs) == repr(inputs)
    monkeypatch.setattr(cache, "_hash_code", lambda: "another version")
    assert remember("third", "a", "b") == "third"


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"x"]
)
def test_a_damaged_entry_is_replaced(folder, damage):
    remember("first", "key")
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert remember("second", "key") == remember("third", "key") == "second"


def test_a_cache_that_cannot_be_written_only_costs_time(folder):
    folder.write_text("a file in the folder's place")
    assert [remember(value, "key") for value in "ab"] == ["a", "b"]


def test_a_full_disk_is_left_its_room(folder, monkeypatch):
    write = Path.write_bytes

    def write_half(path, data):
        write(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert remember("first", "key") == "first" and not list(folder.iterdir())


def test_a_file_that_changes_while_it_is_read_leaves_no_entry(tmp_path):
    file = tmp_path / "input"
    file.write_text("old")

    def read_too_late():
        file.write_text("new")
        return file.read_text()

    assert cached(str, read_too_late, file) == "new"
    file.write_text("old")
    assert cached(str, file.read_text, file) == "old"


def test_the_least_recently_used_entries_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_BYTES", 2500)
    for key in "ab":
        remember(key * 1000, key)
    (folder / "notes.txt").write_text("not an entry")
    for file in folder.iterdir():
        os.utime(file, (0, 0))
    remember("", "a")
    remember("c" * 1000, "c")
    assert [remember("gone", key)[:4] for key in "acb"] == ["aaaa", "cccc", "gone"]
    assert (folder / "notes.txt").exists()


def test_writers_may_race_and_evict_each_others_entries(monkeypatch):
    monkeypatch.setattr(cache, "_MAX_BYTES", 25_000)
    keys = list("abcd" * 25)
    with ThreadPoolExecutor(4) as threads:
        values = list(threads.map(lambda key: remember(key * 10_000, key), keys))
    assert values == [key * 10_000 for key in keys]


def test_a_tokenizer_is_merged_again_only_once_its_files_change(tmp_path, monkeypatch):
    (tmp_path / "tokenizer.json").write_bytes(TINY.read_bytes())
    first = spec.load_spec(str(tmp_path), None, templates=True)
    with monkeypatch.context() as patch:
        patch.setattr(spec, "_merge_files", lambda *_: pytest.fail("it was merged again"))
        assert spec.load_spec(str(tmp_path), None, templates=True) == first
    assert spec.load_spec(str(tmp_path), "a", templates=True).named_tokens["eos_token"] == "a"
    for template in ("one", "two"):
        (tmp_path / "chat_template.jinja").write_text(template)
        assert spec.load_spec(str(tmp_path), None, True).templates == {"default": template}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        for eos in ("<|im_end|>", "<|im_start|>"):
            (tmp_path / file).write_text(json.dumps({"eos_token": eos}))
            assert spec.load_spec(str(tmp_path), None, False).named_tokens["eos_token"] == eos
        (tmp_path / file).unlink()
        assert spec.load_spec(str(tmp_path), None, False) == first
