"""The README's command builds each real file, at once or after its first message is obeyed."""

import gzip
import json
import re
from itertools import product

import pyarrow.parquet as pq
import pytest

from packprep.formats.manifest import read_manifest
from tests.building import (
    faults_in,
)
from tests.cli.calling import call
from tests.pipeline.documents.marking import trl_template
from tests.support import SHARED, shared, sweep

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOOLS = ["tool definitions dropped", "tool calls dropped"]
# Each file's longest record, where that is over 2,048 tokens, and its other causes
FILES = {
    "text/c4_demo.jsonl": (0, []),
    "text/dolma_000.json.gz": (0, []),
    "text/wiki_demo.txt": (0, []),
    "sft/fastchat_dummy_conversation.json": (0, []),
    "sft/glaive_toolcall_en_demo.json": (11632, TOOLS),
    "sft/gsm8k_messages.jsonl": (0, []),
    "sft/gsm8k_test.jsonl": (0, []),
    "sft/mlx_prompt_completion.jsonl": (0, ["with nothing between them"]),
    "sft/openai_toolcall_retail.jsonl": (5714, TOOLS),
    "sft/reason_tool_use_demo_50.jsonl": (2431, [TOOLS[0], "reasoning dropped", TOOLS[1]]),
    "sft/xtuner_messages.jsonl": (3154, []),
    "preference/dpo_en_demo.json": (9005, []),
    "preference/kto_en_demo.json": (4485, []),
    "preference/orca_dpo_openai.jsonl": (3817, []),
    "preference/rasbt_instruction_preference.json": (0, []),
    "preference/v1_dpo_demo.jsonl": (0, []),
    "images/mathv/sample.jsonl": (0, ["has images", "'options'", "'solution'"]),
    "images/mathv/bytes.parquet": (0, ["has images"]),
}
LENGTHS = [2048, None, 4096]
# Without THOROUGH=1, each file is built at one of the lengths.
CASES = [
    (name, length)
    for number, name in enumerate(FILES)
    for length in sweep((LENGTHS * 2)[number % 3 :][:3], 3)
]
NO_LENGTH = "leave --seq-len out"


def choices_in(line, closing):
    """Every choice that the message names for one cause, the first first."""
    if "--chat-template that writes" in line:
        lenient = re.findall(r"--no-strict|--on-bad-record skip", closing)
        return [f"--chat-template {trl_template('qwen3')} {NO_LENGTH}", *lenient]
    if "vision-language model" in line:
        return [f"--tokenizer {VISION_MODEL}"]
    if "too long" in line:
        policies = re.split(", | or ", re.search(r"--overflow (.*?)\.", line)[1])
        longer = re.search(r"Pass (--seq-len \d+)", line)[1]
        return [longer, NO_LENGTH, *(f"--overflow {policy}" for policy in policies)]
    return re.findall(
        r"--(?:kind|field|ignore-column|seq-len) [\w=+]+", line.split("--no-strict")[0]
    )


def records_in(path):
    if path.suffix == ".parquet":
        return pq.read_metadata(path).num_rows
    if path.suffix == ".json":
        return len(json.loads(path.read_bytes()))
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return len(data.splitlines())


def test_every_file_of_records_is_listed():
    shared("README.md")
    found = [*SHARED.glob("images/mathv/*.jsonl"), *SHARED.glob("images/mathv/*.parquet")]
    found += [path for name in ("text", "sft", "preference") for path in (SHARED / name).iterdir()]
    assert {str(path.relative_to(SHARED)) for path in found} == FILES.keys()


@pytest.mark.parametrize(("name", "length"), CASES)
def test_no_file_needs_a_second_correction(tmp_path, capsys, name, length):
    source, out = shared(name), tmp_path / "out"

    def run(*choices):
        flags = f"{f'--seq-len {length}' if length else ''} {' '.join(choices)}"
        if NO_LENGTH in flags:
            flags = re.sub(rf"{NO_LENGTH}|--seq-len \d+", "", flags)
        where = [source, "-o", out, "--overwrite", "--tokenizer", MODEL]
        result = call(capsys, "build", *where, *flags.split())
        return [line for line in result.stderr.splitlines() if line.startswith("error")]

    longest, causes = FILES[name]
    if length and longest > length:
        causes = [*causes, f"Pass --seq-len {longest} "]
    if name.startswith("text") and not length:
        causes = ["such as --seq-len"]
    message = run()
    lines = [line for line in message if str(source) in line]
    assert len(lines) == len(causes) and all(map(str.__contains__, lines, causes)), message

    # A template's losses are settled together. THOROUGH=1 tries every combination of choices.
    choices = dict.fromkeys(tuple(choices_in(line, message[-1])) for line in lines)
    for number, chosen in sweep(list(enumerate(product(*choices))), step=1000):
        assert not (message and run(*chosen)), chosen
        stats = read_manifest(out).stats
        assert stats.documents.read == records_in(source) and faults_in(out) == []
        if number == 0:  # The first choices lose nothing.
            assert stats.drop_reasons.keys() <= {"identical sides"}
            assert not stats.documents.truncated and not {"options", "solution"} & {*stats.unread}
            assert all("numbered marks" in note for note in stats.notes)
