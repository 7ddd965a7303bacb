"""Tokenizers by name, through the real client and a stand-in for the Hub on loopback."""

import hashlib
import json
import re
from functools import partial

import huggingface_hub
import pytest
from huggingface_hub import constants

from packprep import PackprepError
from packprep.pipeline.tokenizing.spec import load_spec
from tests.building import TINY
from tests.web_server import serve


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
        # The status to give for a file, where None hangs up
        self.faults, self.asked = {}, []

    def __call__(self, path, headers):
        self.asked.append(path)
        asked = re.fullmatch(r"/(.+)/resolve/(refs/pr/1|[^/]+)/(.+)", path)
        name, revision, file = asked.groups() if asked else ("", "", "")
        if file in self.faults:
            return self.faults[file] and (self.faults[file], {}, b"")
        if name not in REPOSITORIES:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if revision not in REPOSITORIES[name]:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit = {"X-Repo-Commit": hashlib.sha1(revision.encode()).hexdigest()}
        if (data := REPOSITORIES[name][revision].get(file)) is None:
            return 404, commit | {"X-Error-Code": "EntryNotFound"}, b""
        return 200, commit | {"ETag": hashlib.sha1(data).hexdigest()}, data


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve(stand_in := Hub()) as address:
        download = partial(huggingface_hub.hf_hub_download, endpoint=address, token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("time.sleep", lambda _: None)  # Between the client's own tries
        monkeypatch.chdir(tmp_path)
        yield stand_in


def eos(name="owner/model"):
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
def test_a_revision_and_a_subfolder(hub, monkeypatch, caplog, suffix, token):
    assert eos(f"owner/model{suffix}") == token
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert eos(f"owner/model{suffix}") == token and not caplog.text


@pytest.mark.parametrize("file", ["tokenizer_config.json", "chat_template.jinja"])
@pytest.mark.parametrize(
    ("status", "cause"), [(None, "cannot be reached"), (503, "answered 503"), (403, "answered 403")]
)
def test_a_file_that_cannot_be_fetched_is_not_absent(hub, file, status, cause):
    hub.faults = {file: status}
    with pytest.raises(PackprepError, match=f"owner/model: the Hub {cause} for {file}"):
        eos()
    hub.faults = {}
    assert eos() == "<|im_end|>"
    hub.faults = {file: status}
    assert eos() == "<|im_end|>"  # Now the cache knows.


def test_an_offline_cache_that_another_program_filled(hub, monkeypatch, caplog):
    huggingface_hub.hf_hub_download("owner/model", "tokenizer.json")
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(PackprepError, match=r"cache lacks tokenizer_config\.json") as error:
            eos()
        assert eos(str(error.value).partition("--tokenizer ")[2]) == "<|endoftext|>"
    huggingface_hub.hf_hub_download("owner/model", "tokenizer_config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(PackprepError, match="which would decide the template") as error:
        eos()
    assert eos(str(error.value).partition("--tokenizer ")[2]) == "<|im_end|>"
    assert load_spec("owner/model", None, templates=False).named_tokens["eos_token"] == "<|im_end|>"
    assert "cannot say if owner/model has special_tokens_map.json" in caplog.text


def test_a_cache_that_cannot_be_written(hub, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(PackprepError, match=r"cannot be stored in .*/cache .*Set HF_HUB_CACHE"):
        eos()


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
def test_each_fault_has_its_own_advice(hub, name, message):
    with pytest.raises(PackprepError, match=message) as error:
        eos(name)
    assert ("login" in str(error.value)) == (name == "owner/gated")


def test_local_slips_do_not_go_to_the_hub(hub, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/tokenizer.model").write_bytes(b"pieces")
    for name in ("models", "models/tokenizer.model"):
        with pytest.raises(PackprepError, match=r"must be converted.*from_pretrained\('models'\)"):
            eos(name)
    with pytest.raises(PackprepError, match="no such file or folder"):
        eos("models/a/b")
    assert not hub.asked
