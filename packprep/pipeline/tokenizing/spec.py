"""Merges a tokenizer's files into one frozen description, without loading an engine."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from packprep.errors import PackprepError, UsageError
from packprep.formats.manifest import MANIFEST, TokenizerInfo, is_dataset, vocab_hash
from packprep.pipeline.tokenizing.families import NoFamily, family_of
from packprep.pipeline.tokenizing.files import TOKENIZER_JSON, find_tokenizer_files
from packprep.storage.checksum import checksum_of

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
# For a bare tokenizer.json, which does not say which token ends a document.
_USUAL = {
    "bos": ("<|begin_of_text|>", "<s>", "<bos>"),
    "eos": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"),
    "pad": (),
}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True, kw_only=True)
class TokenizerSpec:
    info: TokenizerInfo
    # A tokenizer.json that has every declared token, and neither truncation nor padding.
    json: bytes
    # None if no fast engine is proved for it.
    family: str | None
    why_no_family: str
    # As chat templates see them: {"eos_token": "</s>", ...}
    named_tokens: dict[str, str]
    # Where transformers shows a template other tokens than those. None is undefined.
    token_changes: dict[str, str | None]
    templates: dict[str, str]
    # A processor's own, which may know images where the tokenizer's does not
    processor_templates: dict[str, str]

    def tokens_for(self, templates: dict[str, str]) -> dict[str, str]:
        """Only those that they mention change, since the manifest holds a hash of these."""
        source = "".join(templates.values())
        changes = {name: token for name, token in self.token_changes.items() if name in source}
        return {name: token for name, token in (self.named_tokens | changes).items() if token}


def load_spec(name: str, eos_token: str | None, templates: bool) -> TokenizerSpec:
    files = find_tokenizer_files(name, templates)
    if files.unknown:
        files.require_known(name, ("chat_template.jinja",), "the template")
        if eos_token is None and not _read(files, "tokenizer_config.json").get("eos_token"):
            files.require_known(name, ("special_tokens_map.json", "config.json"), "the EOS")
    try:
        return _merge(name, files, eos_token)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        if isinstance(error, PackprepError):
            raise
        raise PackprepError(
            f"{files[TOKENIZER_JSON]}: not a tokenizer that the tokenizers library wrote "
            f"({type(error).__name__}: {error}). Give a model's tokenizer.json."
        ) from error


def has_template(name: str) -> bool:
    """For a build that does not need the template, so one that cannot be read counts as none."""
    with suppress(PackprepError, KeyError, TypeError):
        files = find_tokenizer_files(name, templates=True)
        return bool(_templates(files, _read(files, "tokenizer_config.json")))
    return False


def read_configs(name: str, more: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    """The model's and the tokenizer's config, and `more` such files, by name."""
    files = find_tokenizer_files(name, False, more)
    return {file: _read(files, file) for file in ("config.json", "tokenizer_config.json", *more)}


def _merge(name: str, files: dict[str, Path], eos_token: str | None) -> TokenizerSpec:
    data = _read(files, TOKENIZER_JSON, dict[str, msgspec.Raw])
    # The merges are most of the file, and stay undecoded.
    model = msgspec.json.decode(data["model"], type=dict[str, msgspec.Raw])
    spec = {key: msgspec.json.decode(raw) for key, raw in data.items() if key != "model"}
    spec["model"] = {k: v if k == "merges" else msgspec.json.decode(v) for k, v in model.items()}
    spec["truncation"] = spec["padding"] = None

    stated_config = _read(files, "tokenizer_config.json")
    config = _read(files, "special_tokens_map.json") | {k: v for k, v in stated_config.items() if v}
    named = {f"{role}_token": _text(config.get(f"{role}_token")) for role in _ROLES}
    vocab = _add_declared_tokens(spec, config, set(named.values()))
    controls = {token["content"] for token in spec["added_tokens"] if token["special"]}
    by_id = {index: token for token, index in vocab.items()}
    model_config = _read(files, "config.json")
    if MANIFEST in files and is_dataset(files[MANIFEST].parent):
        # A dataset records what it was built with.
        built = _read(files, MANIFEST)["tokenizer"]
        model_config = {f"{role}_token_id": built[f"{role}_id"] for role in _USUAL}
    for role, usual in _USUAL.items():
        ids = model_config.get(f"{role}_token_id", -1)
        stated = by_id.get(next(iter(ids), -1) if isinstance(ids, list) else ids)
        guess = next((token for token in usual if token in controls), None)
        named[f"{role}_token"] = named[f"{role}_token"] or stated or guess

    if eos_token is not None:
        if eos_token not in vocab:
            raise UsageError(
                f"--eos-token {eos_token!r} is not one token of {name}. {_list(controls)}"
            )
        named["eos_token"] = eos_token
    elif named["eos_token"] not in vocab:
        raise PackprepError(
            f"Tokenizer {name} does not say which token ends a document. "
            f"Name it with --eos-token. {_list(controls)}"
        )

    merged = msgspec.json.encode(spec)
    info = TokenizerInfo(
        name=name.rstrip("/"),
        hash=checksum_of(merged),
        vocab_hash=vocab_hash(vocab),
        vocab_size=max(by_id) + 1,
        **{f"{r}_id": vocab.get(named[f"{r}_token"]) for r in _USUAL},  # type: ignore[arg-type]
    )
    try:
        family, why_no_family = family_of(spec), ""
    except NoFamily as error:
        family, why_no_family = None, str(error)
    return TokenizerSpec(
        info=info,
        json=merged,
        family=family,
        why_no_family=why_no_family,
        named_tokens={key: token for key, token in named.items() if token},
        token_changes=_token_changes(stated_config | config),
        templates=_templates(files, config),
        processor_templates=_templates(files, {}) or _templates(files, config),
    )


def _token_changes(config: dict[str, Any]) -> dict[str, str | None]:
    """A tokenizer's own config is all that transformers goes by, with its class's defaults."""
    no_defaults = config.get("tokenizer_class") in ("PreTrainedTokenizerFast", "TokenizersBackend")
    entries = dict.fromkeys(f"{role}_token" for role in _ROLES if no_defaults) | config
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        entries |= config[key] if isinstance(config.get(key), dict) else {}
    return {
        name: _text(token)
        for name, token in entries.items()
        if name.endswith("_token") and name != "eos_token" and isinstance(token, str | dict | None)
    }


def _add_declared_tokens(
    spec: dict[str, Any], config: dict[str, Any], named: set[str | None]
) -> dict[str, int]:
    """Some tokens are declared only in tokenizer_config.json. Returns the whole vocabulary."""
    pieces = spec["model"]["vocab"]
    vocab = dict(pieces) if isinstance(pieces, dict) else {p[0]: i for i, p in enumerate(pieces)}
    added = {token["content"]: token for token in spec.get("added_tokens") or []}
    for index, token in config.get("added_tokens_decoder", {}).items():
        added.setdefault(token["content"], _added(int(index), token))
    vocab |= {content: token["id"] for content, token in added.items()}
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = config.get(key) or []
        named = named | set(map(_text, extra.values() if isinstance(extra, dict) else extra))
    for content in named.intersection(vocab):
        added.setdefault(content, _added(vocab[content], {"content": content}))["special"] = True
    spec["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])
    return vocab


def _added(index: int, token: dict[str, Any]) -> dict[str, Any]:
    return {"id": index, "content": token["content"]} | {f: bool(token.get(f)) for f in _FLAGS}


def _templates(files: dict[str, Path], config: dict[str, Any]) -> dict[str, str]:
    own_files = {
        "default" if name == "chat_template.jinja" else Path(name).stem: read_template(path)
        for name, path in files.items()
        if name.endswith(".jinja")
    }
    stored = config.get("chat_template") or _read(files, "chat_template.json").get("chat_template")
    if own_files or not stored:
        return own_files
    if isinstance(stored, str):
        return {"default": stored}
    return {entry["name"]: entry["template"] for entry in stored}


def read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "not UTF-8 text"
        raise PackprepError(
            f"Chat template {str(path)[:200]}: {cause}. Give the path of a Jinja file."
        ) from error


def _read(files: dict[str, Path], name: str, type: Any = dict) -> dict[str, Any]:
    if name not in files:
        return {}
    data = files[name].read_bytes().removeprefix(b"\xef\xbb\xbf")
    try:
        # Model configs may hold Infinity, which only Python's parser takes.
        return dict(json.loads(data) if type is dict else msgspec.json.decode(data, type=type))
    except (ValueError, TypeError) as error:
        raise PackprepError(
            f"{files[name]}: not a valid {name} ({error}). Download or save the tokenizer again."
        ) from error


def _text(token: Any) -> str | None:
    return token["content"] if isinstance(token, dict) else token


def _list(controls: set[str]) -> str:
    return f"Its control tokens include: {' '.join(sorted(controls)[:12])}" if controls else ""
