"""Finds a tokenizer's files: in a folder, beside a tokenizer.json, or on the Hub."""

import logging
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from packprep.errors import PackprepError
from packprep.formats.manifest import MANIFEST

TOKENIZER_JSON = "tokenizer.json"
_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_TEMPLATES = (
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_HINT = "Give a Hub name such as openai-community/gpt2, a model folder, or a tokenizer.json."


def find_tokenizer_files(name: str, templates: bool) -> dict[str, Path]:
    """The files that exist, by their usual names."""
    optional = _CONFIGS + _TEMPLATES * templates
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if path.is_dir():
        path /= TOKENIZER_JSON
        if not path.is_file():
            raise PackprepError(
                f"{name}: there is no {TOKENIZER_JSON} in this folder. Write one with "
                "transformers: AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)."
            )
    if path.is_file():
        # Under another name the file may lie anywhere, and its neighbours are not its own.
        beside = (*optional, MANIFEST) if path.name == TOKENIZER_JSON else ()
        found = {file: path.parent / file for file in beside if (path.parent / file).is_file()}
        return found | {TOKENIZER_JSON: path}
    if not _HUB_NAME.fullmatch(name) or name.endswith(".json"):
        raise PackprepError(f"Tokenizer {name}: no such file or folder. {_HINT}")
    return _download(name, (TOKENIZER_JSON, *optional))


def _download(name: str, files: tuple[str, ...]) -> dict[str, Path]:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    def fetch(file: str) -> Path | None:
        try:
            return Path(hf_hub_download(name, file))
        except Exception as error:
            response = getattr(error, "response", getattr(error.__cause__, "response", None))
            status = getattr(response, "status_code", None)
            # A busy server is not an absent file: going on could choose another EOS.
            absent = isinstance(error, EntryNotFoundError) and status in (None, 403, 404)
            if absent and file != TOKENIZER_JSON:
                return None
            cause = f"the Hub answered {status}" if status else "the Hub cannot be reached"
            raise PackprepError(
                f"Tokenizer {name}: no such file or folder, and {cause} for its {file}. "
                f"{_HINT} A gated model needs `hf auth login`."
            ) from error

    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with ThreadPoolExecutor(len(files)) as threads:
            paths = list(threads.map(fetch, files))
    finally:
        logger.setLevel(level)
    return {file: path for file, path in zip(files, paths, strict=True) if path}
