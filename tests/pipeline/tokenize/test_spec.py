"""Tokenizers from folders, and by name through the real client and a stand-in for the Hub."""

import hashlib
import json
import re
from functools import partial

import huggingface_hub
import pytest
from huggingface_hub import constants
from tokenizers import Tokenizer

from packprep import PackprepError
from packprep.pipeline.tokenize.spec import load_spec
from tests.building import TINY, build, read_documents, tiny
from tests.web_server import serve


def save_tokenizer(folder, change=lambda tokenizer: None, **configs):
    tokenizer = Tokenizer.from_file(str(TINY))
    change(tokenizer)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, config in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(config))
    return folder


def only_document(tmp_path, text, tokenizer, **options):
    return read_documents(build(tmp_path, [text], tokenizer=tokenizer, **options)[0])[0]


def test_stored_truncation_and_padding_are_off(tmp_path):
    folder = save_tokenizer(
        tmp_path / "t", lambda t: (t.enable_truncation(4), t.enable_padding(length=99))
    )
    text = "the river " * 9
    assert only_document(tmp_path, text, folder) == [*tiny().encode(text).ids, 0]


@pytest.mark.parametrize(
    ("configs", "flag", "eos"),
    [
        ({}, None, 0),
        ({"config": {"eos_token_id": [2, 1]}}, None, 2),
        (
            {"config": {"eos_token_id": 2}, "tokenizer_config": {"eos_token": "<|im_start|>"}},
            None,
            1,
        ),
        ({"special_tokens_map": {"eos_token": {"content": "<|im_end|>"}}}, None, 2),
        ({"tokenizer_config": {"eos_token": "<|im_start|>"}}, "<|im_end|>", 2),
    ],
)
def test_the_eos_comes_from_the_flag_then_the_configs_then_its_usual_spelling(
    tmp_path, configs, flag, eos
):
    assert (
        only_document(tmp_path, "a", save_tokenizer(tmp_path / "t", **configs), eos_token=flag)[-1]
        == eos
    )


def test_tokens_declared_only_in_the_config_are_used(tmp_path):
    size = tiny().get_vocab_size()
    declared = {size: {"content": "<think>"}, size + 1: {"content": "<end>", "special": True}}
    config = {"added_tokens_decoder": declared, "eos_token": "<end>"}
    folder = save_tokenizer(tmp_path / "t", tokenizer_config=config)
    assert only_document(tmp_path, "<think>", folder) == [size, size + 1]


def test_a_tokenizer_without_an_eos_asks_for_one(tmp_path):
    (tmp_path / "t.json").write_text(TINY.read_text().replace("endoftext", "stop"))
    with pytest.raises(PackprepError, match=r"--eos-token.*<\|stop\|>"):
        build(tmp_path, ["a"], tokenizer=tmp_path / "t.json")
    assert only_document(tmp_path, "a", tmp_path / "t.json", eos_token="<|stop|>")[-1] == 0


def test_the_advised_call_converts_a_vocabulary(tmp_path, monkeypatch):
    import transformers

    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").mkdir()
    tiny().model.save("old")
    (tmp_path / "old/config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(PackprepError, match="must be converted") as error:
        build(tmp_path, ["a"], tokenizer="old")
    call, name = re.search(r"run (.*), and pass --tokenizer (\w+)", str(error.value)).groups()
    eval(call, {"transformers": transformers})
    assert only_document(tmp_path, "the river", name) == [*tiny().encode("the river").ids, 0]


@pytest.mark.parametrize("content", ["", "[]", '{"model": 3}', '{"model": {"vocab": {"</s>": 0}}}'])
def test_a_broken_tokenizer_file_is_named(tmp_path, content):
    (tmp_path / "t.json").write_text(content)
    with pytest.raises(PackprepError, match=r"t\.json"):
        build(tmp_path, ["a"], tokenizer=tmp_path / "t.json", eos_token="</s>")
    assert not (tmp_path / "out").exists()


def files(eos, folder=""):
    config = json.dumps({"eos_token": eos}).encode()
    return {f"{folder}tokenizer.json": TINY.read_bytes(), f"{folder}tokenizer_config.json": config}


REPOSITORIES = {
    "owner/model": {
        "main": files("<|im_end|>") | files("<|im_start|>", "deep/er/"),
        "refs/pr/1": files("<|im_start|>") | files("<|endoftext|>", "deep/er/"),
    },
    "owner/old": {"main": {"tokenizer.model": b"pieces"}},
}


class Hub:
    def __init__(self):
        # A file that is listed here gets this status, and None makes the server hang up.
        self.faults = {}
        self.asked = []

    def __call__(self, path, headers):
        self.asked.append(path)
        asked = re.fullmatch(r"/(.+)/resolve/(refs/pr/1|[^/]+)/(.+)", path)
        name, revision, file = asked.groups() if asked else ("", "", "")
        if file in self.faults:
            status = self.faults[file]
            return None if status is None else (status, {}, b"")
        if name not in REPOSITORIES:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if revision not in REPOSITORIES[name]:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit = {"X-Repo-Commit": hashlib.sha1(revision.encode()).hexdigest()}
        data = REPOSITORIES[name][revision].get(file)
        if data is None:
            return 404, commit | {"X-Error-Code": "EntryNotFound"}, b""
        return 200, commit | {"ETag": hashlib.sha1(data).hexdigest()}, data


@pytest.fixture
def hub(tmp_path, monkeypatch):
    stand_in = Hub()
    with serve(stand_in) as address:
        download = partial(huggingface_hub.hf_hub_download, endpoint=address, token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("time.sleep", lambda _: None)  # The client pauses between its tries.
        monkeypatch.chdir(tmp_path)
        yield stand_in


def load_eos(name="owner/model"):
    return load_spec(name, None, templates=True).named_tokens["eos_token"]


@pytest.mark.parametrize(
    ("suffix", "token"),
    [
        ("", "<|im_end|>"),
        ("@refs/pr/1", "<|im_start|>"),
        ("/deep/er", "<|im_start|>"),
        ("/deep/er@refs/pr/1", "<|endoftext|>"),
    ],
)
def test_a_name_may_have_a_revision_and_a_subfolder(hub, monkeypatch, caplog, suffix, token):
    assert load_eos(f"owner/model{suffix}") == token
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_eos(f"owner/model{suffix}") == token and not caplog.text


@pytest.mark.parametrize("file", ["tokenizer_config.json", "chat_template.jinja"])
@pytest.mark.parametrize(
    ("status", "cause"), [(None, "cannot be reached"), (503, "answered 503"), (403, "answered 403")]
)
def test_a_file_that_cannot_be_fetched_is_not_absent(hub, file, status, cause):
    hub.faults = {file: status}
    with pytest.raises(PackprepError, match=f"owner/model: the Hub {cause} for {file}"):
        load_eos()
    hub.faults = {}
    assert load_eos() == "<|im_end|>"
    hub.faults = {file: status}
    assert load_eos() == "<|im_end|>"  # Now the cache knows.


def test_an_offline_cache_that_another_program_filled_is_not_guessed_from(hub, monkeypatch, caplog):
    huggingface_hub.hf_hub_download("owner/model", "tokenizer.json")
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(PackprepError, match=r"cache lacks tokenizer_config\.json") as error:
            load_eos()
        assert load_eos(str(error.value).partition("--tokenizer ")[2]) == "<|endoftext|>"
    huggingface_hub.hf_hub_download("owner/model", "tokenizer_config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(PackprepError, match="which would decide the template") as error:
        load_eos()
    assert load_eos(str(error.value).partition("--tokenizer ")[2]) == "<|im_end|>"
    assert load_spec("owner/model", None, templates=False).named_tokens["eos_token"] == "<|im_end|>"
    assert "cannot say if owner/model has special_tokens_map.json" in caplog.text


def test_a_cache_that_cannot_be_written_is_named(hub, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(PackprepError, match=r"cannot be stored in .*/cache .*Set HF_HUB_CACHE"):
        load_eos()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/old", r"must be converted.*from_pretrained\('owner/old'\)"),
        ("owner/old/a@main", r"from_pretrained\('owner/old', subfolder='a', revision='main'\)"),
        ("owner/model@v9", "has no revision 'v9'"),
        ("owner/gated", "answered 401.*hf auth login"),
        ("owner/a--b", "no name of a repository"),
    ],
)
def test_each_fault_gets_the_advice_that_fits_it(hub, name, message):
    with pytest.raises(PackprepError, match=message) as error:
        load_eos(name)
    assert ("login" in str(error.value)) == (name == "owner/gated")


def test_local_slips_do_not_go_to_the_hub(hub, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/tokenizer.model").write_bytes(b"pieces")
    for name in ("models", "models/tokenizer.model"):
        with pytest.raises(PackprepError, match=r"must be converted.*from_pretrained\('models'\)"):
            load_eos(name)
    with pytest.raises(PackprepError, match="no such file or folder"):
        load_eos("models/a/b")
    assert not hub.asked
