"""The docs' examples run offline, their links resolve, and the reference is complete."""

import ast
import contextlib
import inspect
import io
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import tomllib
from contextvars import copy_context
from pathlib import Path

import pytest

import packprep
from packprep.cli.main import COMMANDS, command_parser, run
from tests.building import CHATML, TINY, hub_file, tiny
from tests.cli.calling import flags_of
from tests.pages import PAGES, anchors, blocks, prose, section
from tests.reference_tables import generated_parts
from tests.support import ROOT, shared

README, REFERENCE = PAGES[0], ROOT / "docs/reference.md"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOT_RUN = [block for page in PAGES for block in blocks(page) if block.why_not_run]
TUTORIAL = ROOT / "docs/tutorial.md"
SAVED_MODELS = {
    "finetune.md": "sft-model",
    "loop.md": "my-model",
    "rl.md": "rl-model",
    "pretrain.md": "base-model",
}
WITH_EXAMPLES = [
    page
    for page in PAGES[1:]
    if page.name not in (TUTORIAL.name, *SAVED_MODELS)
    and any(not block.why_not_run for block in blocks(page))
]


def run_command(line):
    """Returns standard output. packprep runs in this process, which spares it the imports."""
    program, *arguments = shlex.split(line, comments=True)
    if program != "packprep":
        return subprocess.check_output(["bash", "-ec", line], text=True)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert copy_context().run(run, arguments) == 0, line
    return output.getvalue()


def run_transcript(block):
    """Commands follow `$ `, each with its output, where a line of `...` stands for any lines."""
    for entry in re.split(r"^\$ ", block.code, flags=re.M)[1:]:
        command, *lines = entry.splitlines()
        pattern = "".join(r"(.*\n)*" if x == "..." else re.escape(f"{x}\n") for x in lines)
        output = run_command(command)
        assert re.fullmatch(pattern, output), f"{block.place}: {command} now prints\n{output}"


def run_page(page, folder):
    names = {}
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(signal, "signal", lambda *_: None)
        for block in blocks(page):
            if block.why_not_run:
                continue
            if block.language == "python":
                exec(compile(block.code, block.place, "exec"), names)
            elif block.language == "yaml":
                file_name = block.code.splitlines()[0].removeprefix("# ")
                Path(file_name).write_text(block.code)
            elif block.language == "console":
                run_transcript(block)
            else:
                assert block.language == "sh", f"{block.place}: name the block's language"
                for line in block.code.splitlines():
                    run_command(line)
    return names


@pytest.fixture(scope="module")
def after_readme(tmp_path_factory):
    """A user's folder after the README. A tiny model lies under the Hub's name."""
    import transformers

    from tests.training import tiny_model

    folder = tmp_path_factory.mktemp("docs")
    shutil.copytree(ROOT / "examples/data", folder / "examples/data")
    for file in (ROOT / "examples/data").glob("*.jsonl"):
        shutil.copy(file, folder)
    tiny_model(vocab_size=tiny().get_vocab_size()).save_pretrained(folder / MODEL)
    transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(TINY), eos_token="<|im_end|>", chat_template=CHATML
    ).save_pretrained(folder / MODEL)
    run_page(README, folder)
    return folder


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, after_readme, tmp_path):
    run_page(page, shutil.copytree(after_readme, tmp_path / "user"))


@pytest.mark.parametrize("guide", SAVED_MODELS)
def test_a_guide_ends_with_a_trained_model_that_loads(guide, after_readme, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = shutil.copytree(after_readme, tmp_path / "user")
    run_page(ROOT / "docs" / guide, folder)
    saved = folder / SAVED_MODELS[guide]
    before, after = map(AutoModelForCausalLM.from_pretrained, (folder / MODEL, saved))
    weights = zip(before.parameters(), after.parameters(), strict=True)
    assert not all(old.equal(new) for old, new in weights)
    assert AutoTokenizer.from_pretrained(saved).chat_template == CHATML


def test_the_tutorial_runs_on_the_real_file_and_tokenizer(tmp_path):
    from tests.training import tiny_model

    shutil.copy(shared("sft/gsm8k_test.jsonl"), tmp_path / "gsm8k.jsonl")
    tiny_model(vocab_size=49152, max_position_embeddings=1024).save_pretrained(tmp_path / MODEL)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hub_file(MODEL, file), tmp_path / MODEL)
    names = run_page(TUTORIAL, tmp_path)
    adapters = [value for key, value in names["model"].named_parameters() if "lora_B" in key]
    assert adapters and all(adapter.any() for adapter in adapters)
    for member in ("input_ids", "position_ids", "labels"):
        cells = " | ".join(map(str, getattr(names["row"], member).tolist()))
        assert f"| `{member}` | {cells} |" in TUTORIAL.read_text()


def test_the_layers_are_drawn_as_they_are_enforced():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    layers = [line for own in contracts["contracts"] for line in own.get("layers", ())]
    page = (ROOT / "docs/architecture.md").read_text().split("## Layers")[1].split("## ")[0]
    drawn = "".join(re.findall(r"```text\n(.*?)```", page, re.S)).splitlines()
    assert [line.split("  ")[0] for line in drawn] == layers


@pytest.mark.parametrize("name", packprep.__all__)
def test_help_explains_every_argument(name):
    public = getattr(packprep, name)
    words = set(re.findall(r"\w+", public.__doc__))
    arguments = () if name == "PackprepError" else inspect.signature(public).parameters
    assert [a for a in arguments if a not in words and not a.startswith("_")] == []


def test_a_wrong_sample_output_is_noticed(tmp_path):
    (tmp_path / "page.md").write_text("```console\n$ seq 3\n...\n4\n```\n")
    with pytest.raises(AssertionError, match="now prints"):
        run_page(tmp_path / "page.md", tmp_path)


@pytest.mark.parametrize("block", NOT_RUN, ids=lambda block: block.place)
def test_examples_that_cannot_run_here_fit_the_interface(block):
    if block.language == "sh":
        for program, *words in (shlex.split(x, comments=True) for x in block.code.splitlines()):
            if program == "packprep":
                command_parser(words[0]).parse_intermixed_args(words[1:])
            elif program == "python":
                assert (ROOT / words[0]).is_file()
            else:
                assert program in ("curl", "dask", "pip", "torchrun") or os.access(
                    ROOT / program, os.X_OK
                )
        return
    for node in ast.walk(ast.parse(block.code)):
        if isinstance(node, ast.Attribute) and (owner := owner_of(node)):
            assert node.attr in members(owner)
        if isinstance(node, ast.Call) and (owner := owner_of(node.func)):
            positional = node.args if owner is packprep else ["self", *node.args]
            keywords = dict.fromkeys(keyword.arg for keyword in node.keywords)
            inspect.signature(getattr(owner, node.func.attr)).bind(*positional, **keywords)


def owner_of(node):
    """What `node` is an attribute of, if that is packprep's. Variables are named for their type."""
    if not isinstance(node, ast.Attribute):
        return None
    if isinstance(node.value, ast.Call):
        owner = owner_of(node.value.func)
        return owner and {"to": owner, "shard": packprep.PackedPart}.get(node.value.func.attr)
    owners = {"packprep": packprep, "batch": packprep.PackedBatch, "part": packprep.PackedPart}
    return owners.get(getattr(node.value, "id", None))


def members(owner):
    names = {*dir(owner), *getattr(owner, "__dataclass_fields__", ())}
    return {name for name in names if not name.startswith("_")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", prose(page)):
        file = page.parent / target if target else page
        assert file.exists(), target
        assert not anchor or anchor in anchors(file), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in section(README, "Documentation") for page in PAGES[1:])


def quoted(text):
    """Every word that stands in backticks."""
    return set(re.findall(r"[\w%-]+", " ".join(re.findall(r"`([^`]+)`", text))))


def test_the_generated_reference_is_current():
    page = REFERENCE.read_text()
    for text in generated_parts().values():
        assert text in page, "Run: python -m tests.reference_tables"


@pytest.mark.parametrize("command", COMMANDS)
def test_the_reference_has_every_flag(command):
    listed = quoted(section(REFERENCE, command))
    if command == "plan":
        listed |= quoted(section(REFERENCE, "build"))
    assert flags_of(command) - listed == set()


def test_the_reference_has_every_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"].keys() <= quoted(section(REFERENCE, "Installing"))


def test_every_stored_key_is_described(tmp_path):
    corpus = ROOT / "examples/data/corpus.jsonl"
    stats = packprep.build(corpus, tmp_path, tokenizer=TINY, seq_len=256)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    keys = {*stats, *(key for value in stats.values() if isinstance(value, dict) for key in value)}
    assert keys - quoted(section(REFERENCE, "Statistics")) == set()
    keys = {*manifest, *manifest["tokenizer"], *manifest["inputs"][0], *manifest["shards"][0]}
    assert keys - quoted(section(ROOT / "docs/format.md", "manifest.json")) == set()


def test_the_places_to_extend_exist():
    text = section(ROOT / "docs/architecture.md", "Extending it")
    places = re.findall(r"(?:`([A-Z_]+)` in )?`(\w+/[\w/]+\.py)`", text)
    assert places and all(name in (ROOT / "packprep" / file).read_text() for name, file in places)
