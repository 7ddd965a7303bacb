"""Finds a tokenizer's files: in a folder, beside a tokenizer.json, or on the Hub."""

import logging
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from packprep.errors import PackprepError
from packprep.formats.manifest import MANIFEST
from packprep.pipeline.progress.observer import current_observer
from packprep.storage import hub
from packprep.storage.faults import StorageError

TOKENIZER_JSON = "tokenizer.json"
_CONFIG = "tokenizer_config.json"
_CONFIGS = (_CONFIG, "special_tokens_map.json", "config.json")
_TEMPLATES = (
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
_WORD = r"\w[\w.-]*"
_HUB_NAME = re.compile(
    rf"(?P<repository>{_WORD}(/{_WORD})?)(/(?P<subfolder>{_WORD}(/{_WORD})*))?"
    r"(@(?P<revision>\w[\w./+-]*))?"
)
_HINT = "Give a Hub name such as openai-community/gpt2, a model folder, or a tokenizer.json."


class TokenizerFiles(dict[str, Path]):
    """The files that exist, by their usual names."""

    # Those of which an offline cache cannot say whether they exist
    unknown: tuple[str, ...] = ()

    def require_known(self, name: str, files: tuple[str, ...], decides: str) -> None:
        if unknown := [file for file in files if file in self.unknown]:
            raise PackprepError(
                f"Tokenizer {name}: HF_HUB_OFFLINE is set, and the cache cannot say if it has "
                f"{' or '.join(unknown)}, which would decide {decides}. Run once with it unset. "
                f"{_way_out(self[TOKENIZER_JSON])}"
            )


def find_tokenizer_files(name: str, templates: bool, more: tuple[str, ...] = ()) -> TokenizerFiles:
    optional = _CONFIGS + _TEMPLATES * templates + more
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if path.is_dir():
        path /= TOKENIZER_JSON
        if not path.is_file():
            raise _unconverted(name, f"there is no {TOKENIZER_JSON} in this folder", path.parent)
    if path.is_file():
        if path.suffix == ".model":
            raise _unconverted(name, f"this is not a {TOKENIZER_JSON}", path.parent)
        # Under another name the file may lie anywhere, and its neighbours are not its own.
        beside = (*optional, MANIFEST) if path.name == TOKENIZER_JSON else ()
        found = {file: path.parent / file for file in beside if (path.parent / file).is_file()}
        return TokenizerFiles(found | {TOKENIZER_JSON: path})
    match = _HUB_NAME.fullmatch(name)
    # A slip in a local path must not go to the network.
    if not match or name.endswith(".json") or (match["subfolder"] and Path(path.parts[0]).exists()):
        raise PackprepError(f"Tokenizer {name}: no such file or folder. {_HINT}")
    return _download(name, optional, **match.groupdict())


def _download(
    name: str,
    optional: tuple[str, ...],
    repository: str,
    subfolder: str | None,
    revision: str | None,
) -> TokenizerFiles:
    """Going on without a file that may exist could choose another EOS or template."""
    files, prefix = (TOKENIZER_JSON, *optional), f"{subfolder}/" if subfolder else ""
    with _quiet_client(), ThreadPoolExecutor(len(files)) as threads:
        tries = {f: threads.submit(hub.download, repository, prefix + f, revision) for f in files}
    try:
        main = tries.pop(TOKENIZER_JSON).result()
    except StorageError as error:
        raise PackprepError(f"Tokenizer {name}: no such file or folder, and {error}") from error
    if main is None:
        cause = f"the Hub has no {prefix}{TOKENIZER_JSON} under that name. Check the name"
        raise _unconverted(name, cause, repository, subfolder=subfolder, revision=revision)

    found, way_out = TokenizerFiles({TOKENIZER_JSON: main}), _way_out(main)
    for file, attempt in tries.items():
        try:
            if path := attempt.result():
                found[file] = path
        except StorageError as error:
            # Other programs fill the cache too, and leave no mark for a file they never ask for.
            if not isinstance(error, hub.NotCached) or file == _CONFIG:
                raise PackprepError(f"Tokenizer {name}: {error} {way_out}") from error
            found.unknown += (file,)
    if unknown := found.unknown:
        current_observer.get().warn(
            f"HF_HUB_OFFLINE is set, and the cache cannot say if {name} has {', '.join(unknown)}, "
            f"which could change the EOS or the template. Run once with it unset. {way_out}"
        )
    return found


def _way_out(main: Path) -> str:
    return f"If the model has no such file, you can also pass --tokenizer {main.parent}"


@contextmanager
def _quiet_client() -> Iterator[None]:
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _unconverted(name: str, cause: str, model: str | Path, **keywords: str | None) -> PackprepError:
    given = [repr(str(model)), *(f"{key}={value!r}" for key, value in keywords.items() if value)]
    return PackprepError(
        f"Tokenizer {name}: {cause}. A tokenizer.model or a vocabulary must be converted: install "
        "transformers, sentencepiece and protobuf, run transformers.AutoTokenizer.from_pretrained"
        f"({', '.join(given)}).save_pretrained('converted'), and pass --tokenizer converted."
    )
