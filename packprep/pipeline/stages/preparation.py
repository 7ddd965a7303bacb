"""Settles which tokenizer and template a build uses."""

import json
from dataclasses import dataclass, replace
from typing import Any

from packprep.errors import PackprepError, UsageError
from packprep.formats.manifest import TOKENIZER, Manifest, read_manifest
from packprep.pipeline.inputs.source import Source
from packprep.pipeline.kinds.recipe import Recipe
from packprep.pipeline.options import Options, Settings
from packprep.pipeline.stages.processor import (
    wants_images,
    with_inherited_processor,
    with_processor,
)
from packprep.pipeline.tokenizing.spec import load_spec, read_template
from packprep.storage.checksum import checksum_of
from packprep.storage.paths import as_location

# The reference is through less input than this about as soon as the piece cache has loaded.
_WORTH_KERNELS = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Prepared:
    recipe: Recipe
    tokenizer_json: bytes | None = None
    # The manifest's entry
    template: dict[str, Any] | None
    # The manifests of the inputs that are built datasets
    earlier: list[Manifest]
    remark: str | None = None
    # Why no fast engine serves the tokenizer, if one was wanted
    why_slow: str = ""


def prepare(sources: list[Source], recipe: Recipe, settings: Settings) -> Prepared:
    built = [(s.path, read_manifest(as_location(s.path))) for s in sources if s.built]
    raw = [source for source in sources if source.needs_tokenizer]
    if settings.tokenizer is None and raw:
        raise UsageError(
            f"{raw[0].path} is not tokenized. Give --tokenizer: a Hub name such as "
            "openai-community/gpt2, a model folder, or a tokenizer.json."
        )
    _refuse_unused(sources, recipe.options, settings, bool(raw))
    earlier = [manifest for _, manifest in built]
    recipe = replace(recipe, prompts_by_mask=any(map(_may_have_a_mask, sources)))
    recipe = replace(recipe, drops_copies=recipe.options.drop_duplicates or bool(settings.exclude))
    if recipe.options.train_on == "each" or any(old.each_turn for old in earlier):
        _require_single_answers(sources)
    templates = [manifest.template for manifest in earlier if manifest.template]
    shared = templates[0] if templates and all(t == templates[0] for t in templates) else None
    prepared = Prepared(recipe=recipe, template=shared, earlier=earlier)
    # New records beside a dataset with images are rendered as its own were.
    inherits = any(old.processor for old in earlier) and any(s.may_hold_images for s in raw)
    if wants_images(sources, recipe.options) or inherits:
        prepared = replace(prepared, recipe=with_processor(recipe, str(settings.tokenizer)))
    if settings.tokenizer:
        prepared = _load(prepared, raw, settings)
    elif inherited := [(path, old.tokenizer) for path, old in built if old.tokenizer]:
        path, info = inherited[0]
        data = (as_location(path) / TOKENIZER).read_bytes()
        prepared = replace(prepared, recipe=replace(recipe, tokenizer=info), tokenizer_json=data)
    used = prepared.recipe.tokenizer
    for path, manifest in built:
        if used and manifest.tokenizer and manifest.tokenizer.vocab_hash != used.vocab_hash:
            raise PackprepError(
                f"{path} was built with {manifest.tokenizer.name}, whose ids mean other tokens "
                f"than those of {used.name}. Build it again from its text."
            )
    recipe = with_inherited_processor(prepared.recipe, built)
    if recipe.options.share_prefixes and recipe.processor:
        raise UsageError("--share-prefixes cannot be used on records with images. Leave it out.")
    return replace(prepared, recipe=recipe)


def _require_single_answers(sources: list[Source]) -> None:
    """A chat's turns may lie in different rows, and a record's rival answers may not."""
    for source in sources:
        if (own := source.shape) and (own.kind == "preference" or own.labelled or own.grouped):
            raise UsageError(
                f"{source.path} holds {own.name}, whose answers are judged whole. They cannot be "
                "built with --train-on each, or beside a dataset that was. Build them apart."
            )


def _refuse_unused(sources: list[Source], options: Options, settings: Settings, raw: bool) -> None:
    """The manifest would otherwise claim that they were applied."""
    fixed = any(map(_may_have_a_mask, sources))
    only_built = all(source.built for source in sources)
    unused = {
        "--train-on": fixed and options.train_on != "assistant",
        # Beside --tokenizer, it also says which token that tokenizer's EOS is.
        "--eos-token": not settings.tokenizer and settings.eos_token is not None,
        "--chat-template": not raw and settings.chat_template is not None,
        "--template-var": not raw and options.template_vars,
        "--empty-thinking": not raw and options.empty_thinking != "train",
        "--special-tokens": not raw and options.special_tokens == "parse",
        "--field": only_built and options.fields,
        "--ignore-column": only_built and options.ignore_columns,
        "--kind": only_built and options.kind != "auto",
    }
    for flag in filter(unused.get, unused):
        raise UsageError(
            f"{flag} cannot change input that is already tokenized. "
            "Leave it out, or build from the original text."
        )


def _may_have_a_mask(source: Source) -> bool:
    if source.shape is None or source.needs_tokenizer:
        return False
    return (source.shape.kind if source.built else source.shape.stored_kind) != "text"


def _load(prepared: Prepared, raw: list[Source], settings: Settings) -> Prepared:
    name, chat_template, engine = str(settings.tokenizer), settings.chat_template, settings.engine
    chats = [source for source in raw if source.shape and source.shape.templated]
    spec = load_spec(name, settings.eos_token, templates=bool(chats) and not chat_template)
    templates = spec.processor_templates if prepared.recipe.processor else spec.templates
    templates = {"default": read_template(chat_template)} if chat_template else templates
    if chats and not templates:
        raise UsageError(
            f"{chats[0].path} needs a chat template, and {name} has none. Give an "
            "instruction-tuned model's tokenizer or --chat-template FILE. Records that are "
            "strings, not messages, can be joined without one by --kind completion."
        )
    if chat_template and not chats:
        raise UsageError(
            "--chat-template would not be used: the records are not chats. Leave it out, or pass "
            "--kind chat to put prompts and completions through it."
        )
    family, why_slow = (spec.family, spec.why_no_family) if engine == "auto" else (None, "")
    if family == "unigram" and raw and all(s.shape and s.shape.kind != "text" for s in raw):
        family, why_slow = None, "masks need offsets, which only the reference has for Unigram"
    used = "tokenizers"
    if family not in (None, "bytes") and sum(source.bytes for source in raw) < _WORTH_KERNELS:
        family = None
        used += " (the quickest for so little input)"
    elif family:
        used = f"{'fastokens' if family == 'bytes' else 'piece cache'}, checked against {used}"
    elif why_slow:
        used += f" (no fast engine serves this tokenizer: {why_slow})"
        prepared = replace(prepared, why_slow=why_slow)
    remark = f"Engine: {used}. EOS: {spec.named_tokens['eos_token']} (id {spec.info.eos_id})."
    recipe = replace(
        prepared.recipe, tokenizer=spec.info, family=family, named_tokens=spec.named_tokens
    )
    if chats:
        recipe = replace(recipe, templates=templates, named_tokens=spec.tokens_for(templates))
        identity = json.dumps([templates, recipe.named_tokens], sort_keys=True).encode()
        entry = {"hash": checksum_of(identity), "date": recipe.options.template_date}
        prepared = replace(prepared, template=entry)
    return replace(
        prepared, recipe=recipe, tokenizer_json=spec.json, remark=remark if raw else None
    )
