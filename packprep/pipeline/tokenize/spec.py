"""Finds a tokenizer's files, and merges them into one description without loading an engine.

A tokenizer is named in one of three ways:

    models/llama/                       a folder with a tokenizer.json
    models/llama/tokenizer.json         the file itself
    owner/model/subfolder@revision      a repository on the Hub; the last two parts are optional

tokenizer.json alone does not say which token ends a document, and may lack tokens that the model
uses. The configs and chat templates beside it supply the rest. The EOS comes from --eos-token, or
else from the tokenizer's configs, the model's config, or a usual spelling such as </s>.
"""

import json
import logging
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from packprep.errors import PackprepError, StorageError, UsageError
from packprep.formats.manifest import MANIFEST, TokenizerInfo, is_dataset, vocab_hash
from packprep.formats.tokenizer_config import TokenizerConfig
from packprep.pipeline.progress import current_observer
from packprep.pipeline.tokenize.cache import cached
from packprep.pipeline.tokenize.definition import decode_definition
from packprep.pipeline.tokenize.families import NoFamily, find_family
from packprep.storage import hub
from packprep.storage.checksum import checksum_of

_TOKENIZER_JSON = "tokenizer.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_MODEL_CONFIG = "config.json"
_TEMPLATE = "chat_template.jinja"
_TEMPLATE_JSON = "chat_template.json"
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"

_NAME = r"\w[\w.-]*"
_HUB_NAME = re.compile(
    rf"(?P<repository>{_NAME}(/{_NAME})?)(/(?P<subfolder>{_NAME}(/{_NAME})*))?"
    r"(@(?P<revision>\w[\w./+-]*))?"
)

# These are the keys under which a config names its tokens.
_TOKEN_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
# A dataset records these three tokens. If no file names one, its usual spellings are tried.
_USUAL_SPELLINGS = {
    "bos": ("<|begin_of_text|>", "<s>", "<bos>"),
    "eos": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"),
    "pad": (),
}
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True, kw_only=True)
class TokenizerSpec:
    """All that a build needs to know of a tokenizer."""

    info: TokenizerInfo
    # This tokenizer.json has every declared token, and neither truncation nor padding.
    json: bytes
    # The family is None if no fast engine is proved to give this tokenizer's ids.
    family: str | None
    why_no_family: str
    # Chat templates see these, such as {"eos_token": "</s>"}.
    named_tokens: dict[str, str]
    # transformers would show a template these tokens instead. None stands for an undefined token.
    token_overrides: dict[str, str | None]
    templates: dict[str, str]
    # A processor's templates may know of images where the tokenizer's do not.
    processor_templates: dict[str, str]

    def tokens_for(self, templates: dict[str, str]) -> dict[str, str]:
        """Returns the named tokens to render these templates with.

        A token is overridden only if a template mentions it, as the manifest holds a hash of them.
        """
        source = "".join(templates.values())
        overrides = {role: token for role, token in self.token_overrides.items() if role in source}
        return {role: token for role, token in (self.named_tokens | overrides).items() if token}

    def config_for(self, templates: dict[str, str], variables: dict[str, Any]) -> TokenizerConfig:
        """Returns the config to store with a dataset. Its named tokens are transformers' own."""
        tokens = self.named_tokens | self.token_overrides
        named_tokens = {role: token for role, token in tokens.items() if token}
        return TokenizerConfig(named_tokens, templates, variables)


class TokenizerFiles(dict[str, Path]):
    """The paths of those of a tokenizer's files that exist, by the files' usual names."""

    # An offline cache could not say whether these files exist.
    unknown: tuple[str, ...] = ()

    def read_json(self, file: str) -> dict[str, Any]:
        """Returns a file's content, which is empty if there is no such file."""
        if file not in self:
            return {}
        data = self[file].read_bytes().removeprefix(b"\xef\xbb\xbf")
        try:
            if file == _TOKENIZER_JSON:
                return decode_definition(data)
            # A model's config may hold Infinity, which only Python's parser takes.
            return dict(json.loads(data))
        except (ValueError, TypeError) as error:
            raise PackprepError(
                f"{self[file]}: not a valid {file} ({error}). Download or save the tokenizer again."
            ) from error

    @property
    def advice_if_absent(self) -> str:
        """Tells the user how to go on without a file that cannot be fetched."""
        folder = self[_TOKENIZER_JSON].parent
        return f"If the model has no such file, you can also pass --tokenizer {folder}"


def load_spec(name: str, eos_token: str | None, templates: bool) -> TokenizerSpec:
    """Describes the named tokenizer. Its template files are looked for only if `templates`."""
    files = find_tokenizer_files(name, templates)
    if files.unknown:
        _require_known(name, files, [_TEMPLATE], decides="the template")
        if eos_token is None and not files.read_json(_TOKENIZER_CONFIG).get("eos_token"):
            _require_known(name, files, [_SPECIAL_TOKENS, _MODEL_CONFIG], decides="the EOS")
    try:
        merge = partial(_merge_files, name, files, eos_token)
        return cached(TokenizerSpec, merge, name, eos_token, *files, *files.values())
    except PackprepError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise PackprepError(
            f"{files[_TOKENIZER_JSON]}: not a tokenizer that the tokenizers library wrote "
            f"({type(error).__name__}: {error}). Give a model's tokenizer.json."
        ) from error


def has_template(name: str) -> bool:
    """Whether the tokenizer has a chat template. One that cannot be read counts as none."""
    try:
        files = find_tokenizer_files(name, templates=True)
        return bool(_find_templates(files, files.read_json(_TOKENIZER_CONFIG)))
    except (PackprepError, KeyError, TypeError):
        return False


def read_configs(name: str, more: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    """Returns the model's config, the tokenizer's, and `more` such files, by their names."""
    files = find_tokenizer_files(name, templates=False, more=more)
    return {file: files.read_json(file) for file in (_MODEL_CONFIG, _TOKENIZER_CONFIG, *more)}


def read_template(path: Path) -> str:
    """Returns the text of a chat template's file."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "not UTF-8 text"
        raise PackprepError(
            f"Chat template {str(path)[:200]}: {cause}. Give the path of a Jinja file."
        ) from error


def find_tokenizer_files(name: str, templates: bool, more: tuple[str, ...] = ()) -> TokenizerFiles:
    """Finds or downloads tokenizer.json, its configs, perhaps its templates, and `more` files."""
    optional_files = [_TOKENIZER_CONFIG, _SPECIAL_TOKENS, _MODEL_CONFIG]
    if templates:
        optional_files += [_TEMPLATE, _TEMPLATE_JSON, _TOOL_TEMPLATE]
    optional_files += more

    # `Path.expanduser` would raise for an unknown user.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if path.is_dir():
        path /= _TOKENIZER_JSON
        if not path.is_file():
            raise _needs_converting(name, "there is no tokenizer.json in this folder", path.parent)
    if path.is_file():
        if path.suffix == ".model":
            raise _needs_converting(name, "this is not a tokenizer.json", path.parent)
        files = TokenizerFiles({_TOKENIZER_JSON: path})
        # A file of another name may lie anywhere, so its neighbours need not belong to it.
        if path.name == _TOKENIZER_JSON:
            for file in (*optional_files, MANIFEST):
                if (path.parent / file).is_file():
                    files[file] = path.parent / file
        return files

    match = _HUB_NAME.fullmatch(name)
    # A mistyped local path must not go to the network.
    if not match or name.endswith(".json") or (match["subfolder"] and Path(path.parts[0]).exists()):
        raise PackprepError(
            f"Tokenizer {name}: no such file or folder. "
            "Give a Hub name such as openai-community/gpt2, a model folder, or a tokenizer.json."
        )
    return _download_files(name, optional_files, **match.groupdict())


def _download_files(
    name: str,
    optional_files: list[str],
    repository: str,
    subfolder: str | None,
    revision: str | None,
) -> TokenizerFiles:
    """Fetches the files side by side.

    A file that cannot be fetched is an error, since doing without could change the EOS or template.
    """
    prefix = f"{subfolder}/" if subfolder else ""
    with _quiet_hub_client(), ThreadPoolExecutor(1 + len(optional_files)) as threads:
        downloads = {
            file: threads.submit(hub.download, repository, prefix + file, revision)
            for file in (_TOKENIZER_JSON, *optional_files)
        }
    try:
        path = downloads.pop(_TOKENIZER_JSON).result()
    except StorageError as error:
        raise PackprepError(f"Tokenizer {name}: no such file or folder, and {error}") from error
    if path is None:
        cause = f"the Hub has no {prefix}tokenizer.json under that name. Check the name"
        raise _needs_converting(name, cause, repository, subfolder=subfolder, revision=revision)

    files = TokenizerFiles({_TOKENIZER_JSON: path})
    for file, download in downloads.items():
        try:
            path = download.result()
        except StorageError as error:
            # Other programs fill the cache too, and leave no mark for a file they never ask for.
            if not isinstance(error, hub.NotCached) or file == _TOKENIZER_CONFIG:
                raise PackprepError(
                    f"Tokenizer {name}: {error} {files.advice_if_absent}"
                ) from error
            files.unknown += (file,)
        else:
            if path:
                files[file] = path
    if files.unknown:
        current_observer.get().warn(
            f"HF_HUB_OFFLINE is set, and the cache cannot say if {name} has "
            f"{', '.join(files.unknown)}, which could change the EOS or the template. "
            f"Run once with it unset. {files.advice_if_absent}"
        )
    return files


@contextmanager
def _quiet_hub_client() -> Iterator[None]:
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _needs_converting(
    name: str, cause: str, model: str | Path, **keywords: str | None
) -> PackprepError:
    """Makes the error for a model without a tokenizer.json, with the call that would write one."""
    arguments = [repr(str(model))]
    arguments += [f"{key}={value!r}" for key, value in keywords.items() if value]
    return PackprepError(
        f"Tokenizer {name}: {cause}. A tokenizer.model or a vocabulary must be converted: install "
        "transformers, sentencepiece and protobuf, run transformers.AutoTokenizer.from_pretrained"
        f"({', '.join(arguments)}).save_pretrained('converted'), and pass --tokenizer converted."
    )


def _require_known(name: str, files: TokenizerFiles, needed: list[str], decides: str) -> None:
    """Raises if an offline cache could not say whether one of the needed files exists."""
    unknown = [file for file in needed if file in files.unknown]
    if unknown:
        raise PackprepError(
            f"Tokenizer {name}: HF_HUB_OFFLINE is set, and the cache cannot say if it has "
            f"{' or '.join(unknown)}, which would decide {decides}. Run once with it unset. "
            f"{files.advice_if_absent}"
        )


def _merge_files(name: str, files: TokenizerFiles, eos_token: str | None) -> TokenizerSpec:
    definition = files.read_json(_TOKENIZER_JSON)
    definition |= {"truncation": None, "padding": None}
    tokenizer_config = files.read_json(_TOKENIZER_CONFIG)
    stated_settings = {key: value for key, value in tokenizer_config.items() if value}
    config = files.read_json(_SPECIAL_TOKENS) | stated_settings

    named_tokens = {role: _spelling_of(config.get(role)) for role in _TOKEN_ROLES}
    vocab = _add_declared_tokens(definition, config, set(named_tokens.values()))
    controls = {token["content"] for token in definition["added_tokens"] if token["special"]}
    for role, token in _find_unnamed_tokens(files, vocab, controls).items():
        named_tokens[role] = named_tokens[role] or token
    if eos_token is not None:
        if eos_token not in vocab:
            raise UsageError(
                f"--eos-token {eos_token!r} is not one token of {name}. {_list_controls(controls)}"
            )
        named_tokens["eos_token"] = eos_token
    elif named_tokens["eos_token"] not in vocab:
        raise PackprepError(
            f"Tokenizer {name} does not say which token ends a document. "
            f"Name it with --eos-token. {_list_controls(controls)}"
        )

    merged_json = msgspec.json.encode(definition)
    named_ids = {role: vocab[token] for role, token in named_tokens.items() if token in vocab}
    info = TokenizerInfo(
        name=name.rstrip("/"),
        hash=checksum_of(merged_json),
        vocab_hash=vocab_hash(vocab),
        vocab_size=max(vocab.values()) + 1,
        bos_id=named_ids.get("bos_token"),
        eos_id=named_ids.get("eos_token"),
        pad_id=named_ids.get("pad_token"),
    )
    family, why_no_family = None, ""
    try:
        family = find_family(definition)
    except NoFamily as error:
        why_no_family = str(error)
    templates = _find_templates(files, config)
    return TokenizerSpec(
        info=info,
        json=merged_json,
        family=family,
        why_no_family=why_no_family,
        named_tokens={role: token for role, token in named_tokens.items() if token},
        token_overrides=_find_token_overrides(tokenizer_config | config),
        templates=templates,
        # A processor prefers chat_template.json to the template in the tokenizer's config.
        processor_templates=_find_templates(files, {}) or templates,
    )


def _add_declared_tokens(
    definition: dict[str, Any], config: dict[str, Any], named_tokens: set[str | None]
) -> dict[str, int]:
    """Adds the tokens that only the config declares to `definition`. Returns the whole vocabulary.

    A token that the config names, or lists as special, becomes a control token.
    """
    model_vocab = definition["model"]["vocab"]
    if isinstance(model_vocab, dict):
        vocab = dict(model_vocab)
    else:
        # A Unigram model lists its tokens in the order of their ids, each with a score.
        vocab = {entry[0]: token_id for token_id, entry in enumerate(model_vocab)}

    added = {token["content"]: token for token in definition.get("added_tokens") or []}
    for token_id, token in config.get("added_tokens_decoder", {}).items():
        added.setdefault(token["content"], _make_added_token(int(token_id), token))
    vocab |= {content: token["id"] for content, token in added.items()}

    special = set(named_tokens)
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = config.get(key) or []
        special.update(map(_spelling_of, listed.values() if isinstance(listed, dict) else listed))
    for content in special.intersection(vocab):
        added.setdefault(content, _make_added_token(vocab[content], {"content": content}))
        added[content]["special"] = True
    definition["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])
    return vocab


def _make_added_token(token_id: int, token: dict[str, Any]) -> dict[str, Any]:
    flags = {flag: bool(token.get(flag)) for flag in _ADDED_TOKEN_FLAGS}
    return {"id": token_id, "content": token["content"]} | flags


def _find_unnamed_tokens(
    files: TokenizerFiles, vocab: dict[str, int], controls: set[str]
) -> dict[str, str | None]:
    """Finds the BOS, EOS and padding by their ids in the model's config, or by usual spellings."""
    model_config = files.read_json(_MODEL_CONFIG)
    if MANIFEST in files and is_dataset(files[MANIFEST].parent):
        # This is a dataset's copy of its tokenizer, and the manifest records the ids it used.
        recorded = files.read_json(MANIFEST)["tokenizer"]
        model_config = {f"{role}_token_id": recorded[f"{role}_id"] for role in _USUAL_SPELLINGS}

    token_of_id = {token_id: token for token, token_id in vocab.items()}
    tokens = {}
    for role, spellings in _USUAL_SPELLINGS.items():
        token_id = model_config.get(f"{role}_token_id", -1)
        if isinstance(token_id, list):
            token_id = token_id[0] if token_id else -1
        usual_token = next((token for token in spellings if token in controls), None)
        tokens[f"{role}_token"] = token_of_id.get(token_id) or usual_token
    return tokens


def _find_token_overrides(config: dict[str, Any]) -> dict[str, str | None]:
    """Returns the named tokens as transformers has them, which goes by this config alone.

    A token that the config leaves out has its class's default, and the generic classes have none.
    """
    entries = dict(config)
    if config.get("tokenizer_class") in ("PreTrainedTokenizerFast", "TokenizersBackend"):
        entries = dict.fromkeys(_TOKEN_ROLES) | entries
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(config.get(key), dict):
            entries |= config[key]
    return {
        key: _spelling_of(token)
        for key, token in entries.items()
        if key.endswith("_token") and key != "eos_token" and isinstance(token, str | dict | None)
    }


def _find_templates(files: TokenizerFiles, config: dict[str, Any]) -> dict[str, str]:
    """Returns the chat templates by name: from Jinja files, the config, or chat_template.json."""
    templates = {}
    for file, path in files.items():
        if file.endswith(".jinja"):
            templates["default" if file == _TEMPLATE else Path(file).stem] = read_template(path)
    stored = config.get("chat_template") or files.read_json(_TEMPLATE_JSON).get("chat_template")
    if templates or not stored:
        return templates
    if isinstance(stored, str):
        return {"default": stored}
    return {entry["name"]: entry["template"] for entry in stored}


def _spelling_of(token: Any) -> str | None:
    """A config gives a token either as its text, or as an object with its text and flags."""
    return token["content"] if isinstance(token, dict) else token


def _list_controls(controls: set[str]) -> str:
    return f"Its control tokens include: {' '.join(sorted(controls)[:12])}" if controls else ""
