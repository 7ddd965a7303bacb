"""What is settled and checked before any record is encoded.

`run_preflight` chooses the tokenizer, its engine and the chat template, and refuses options that
cannot work for these inputs. `find_doubts` then looks for inputs that are each in order, but that
together are probably not what the user means.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from packprep.errors import PackprepError, UsageError
from packprep.formats.manifest import TOKENIZER, Manifest, read_manifest
from packprep.formats.tokenizer_config import TokenizerConfig
from packprep.pipeline.documents.document import Conversion
from packprep.pipeline.documents.filters import add_compared_columns
from packprep.pipeline.documents.images import with_inherited_processor, with_processor
from packprep.pipeline.documents.infilling import find_sentinels
from packprep.pipeline.inputs.images import wants_images
from packprep.pipeline.inputs.kept import choose_kept
from packprep.pipeline.inputs.source import Source
from packprep.pipeline.options import Options, Settings
from packprep.pipeline.progress import Observer
from packprep.pipeline.records.shapes import answer_column
from packprep.pipeline.tokenize.encoder import added_tokens, is_small
from packprep.pipeline.tokenize.spec import TokenizerSpec, has_template, load_spec, read_template
from packprep.storage.checksum import checksum_of
from packprep.storage.paths import as_location

# With more input than this, the lack of a fast engine is worth a warning.
_WORTH_A_SPEED_WARNING = 100e6
# One core encodes this much in a second with the tokenizers library.
_REFERENCE_BYTES_PER_SECOND = 1.5e6

# Each input that is a built dataset, as its path and its manifest
_BuiltInputs = list[tuple[str, Manifest]]

# A dataset of these kinds may hold plain text, which is split by default.
_KINDS_WITH_TEXT = ("text", "tokens", "mixed")


@dataclass(kw_only=True)
class Preflight:
    """How this run will turn records into tokens."""

    conversion: Conversion
    # The manifests of the inputs that are built datasets
    repacked: list[Manifest]
    # Whether every trained turn of a chat is a sequence, here or in a repacked dataset
    each_turn: bool
    # The entry for the new manifest
    template: dict[str, Any] | None
    tokenizer_json: bytes | None = None
    # The named tokens and the templates for the new records, if a tokenizer was named
    tokenizer_config: TokenizerConfig | None = None
    # A line that tells the user which engine and which EOS are used
    engine_note: str | None = None
    # Why no fast engine serves the tokenizer, if one was wanted
    why_slow: str = ""


def run_preflight(sources: list[Source], options: Options, settings: Settings) -> Preflight:
    """Settles the conversion, or raises if the options do not fit the inputs."""
    if options.where:
        add_compared_columns(sources, options.where)
    conversion = Conversion(
        options=options,
        kept=choose_kept(sources, options.keep_columns),
        prompts_by_mask=any(map(_may_bring_a_mask, sources)),
        drops_copies=options.drop_duplicates or settings.removes_records,
    )
    paths = [source.path for source in sources if source.built]
    repacked = [read_manifest(as_location(path)) for path in paths]
    built = list(zip(paths, repacked, strict=True))
    for path, manifest in built:
        if any(column.scored_by for column in manifest.kept_columns):
            _require_same_contexts(path, manifest, options)
    untokenized = [source for source in sources if source.needs_tokenizer]
    if untokenized and settings.tokenizer is None:
        raise UsageError(
            f"{untokenized[0].path} is not tokenized. Give --tokenizer: a Hub name such as "
            "openai-community/gpt2, a model folder, or a tokenizer.json."
        )
    _refuse_unused_flags(sources, options, settings)
    if options.fim:
        _require_plain_text(sources)
    each_turn = options.train_on == "each" or any(manifest.each_turn for manifest in repacked)
    if each_turn:
        _require_single_answers(sources)

    # New records beside a dataset with images are rendered in the same way as that dataset's.
    has_stored_images = any(manifest.processor for manifest in repacked)
    joins_images = has_stored_images and any(source.may_hold_images for source in untokenized)
    if wants_images(sources, options) or joins_images:
        conversion = with_processor(conversion, str(settings.tokenizer))
    preflight = Preflight(
        conversion=conversion,
        repacked=repacked,
        each_turn=each_turn,
        template=_common_template(repacked),
    )
    if settings.tokenizer:
        _load_tokenizer(preflight, untokenized, settings)
    else:
        _inherit_tokenizer(preflight, built)
    _require_one_vocabulary(preflight.conversion, built)
    preflight.conversion = with_inherited_processor(preflight.conversion, built)
    return preflight


def _may_bring_a_mask(source: Source) -> bool:
    """Whether the source is already tokenized, and may already say which tokens are trained."""
    if source.shape is None or source.needs_tokenizer:
        return False
    kind = source.shape.kind if source.built else source.shape.stored_kind
    return kind != "text"


def _refuse_unused_flags(sources: list[Source], options: Options, settings: Settings) -> None:
    """Refuses flags that cannot be applied, since the manifest would claim that they were."""
    all_tokenized = not any(source.needs_tokenizer for source in sources)
    all_built = all(source.built for source in sources)
    is_unused = {
        "--train-on": options.train_on != "assistant" and any(map(_may_bring_a_mask, sources)),
        # Together with --tokenizer it has a use, which is to name that tokenizer's EOS.
        "--eos-token": not settings.tokenizer and settings.eos_token is not None,
        "--chat-template": all_tokenized and settings.chat_template is not None,
        "--template-var": all_tokenized and options.template_vars,
        "--empty-thinking": all_tokenized and options.empty_thinking != "train",
        "--special-tokens": all_tokenized and options.special_tokens not in (None, "text"),
        "--field": all_built and options.fields,
        "--ignore-column": all_built and options.ignore_columns,
        "--kind": all_built and options.kind != "auto",
    }
    for flag, unused in is_unused.items():
        if unused:
            raise UsageError(
                f"{flag} cannot change input that is already tokenized. "
                "Leave it out, or build from the original text."
            )


def _require_same_contexts(path: str, scored: Manifest, options: Options) -> None:
    """A score holds only while its token follows the tokens that it followed when it was scored."""
    earlier_limit = min(scored.max_doc_len, scored.seq_len - scored.seq_len % scored.align)
    if options.strategy == "concat" or options.overflow == "keep-end":
        moves_cuts = True
    elif scored.stats.documents.split:
        was_concatenated = scored.options["strategy"] == "concat"
        moves_cuts = was_concatenated or options.segment_limit != earlier_limit
    else:
        splits = options.overflow_for("text") == "split" and scored.kind in _KINDS_WITH_TEXT
        longest = min(earlier_limit, scored.stats.seq_len_to_keep["100%"])
        moves_cuts = splits and longest > options.segment_limit
    if moves_cuts:
        raise UsageError(
            f"{path} holds a model's scores, which would be wrong if documents were cut at other "
            "places, as these options may do. Repack the dataset that it was scored from, and "
            "run `packprep score` on the result."
        )


def _require_plain_text(sources: list[Source]) -> None:
    for source in sources:
        if source.shape and not (source.needs_tokenizer and source.shape.kind == "text"):
            raise UsageError(
                f"--fim cuts plain text before it is tokenized, and {source.path} holds "
                f"{source.shape.name}. Build the text on its own, from the original files."
            )


def _require_single_answers(sources: list[Source]) -> None:
    """A chat's turns may lie in different rows, but a record's rival answers must share one."""
    for source in sources:
        shape = source.shape
        if shape and (shape.kind == "preference" or shape.labelled or shape.grouped):
            raise UsageError(
                f"{source.path} holds {shape.name}, whose answers are judged whole. They cannot be "
                "built with --train-on each, or beside a dataset that was. Build them apart."
            )


def _common_template(repacked: list[Manifest]) -> dict[str, Any] | None:
    """Returns the template of the repacked datasets, unless they had none or several."""
    templates = [manifest.template for manifest in repacked if manifest.template]
    if templates and all(template == templates[0] for template in templates):
        return templates[0]
    return None


def _load_tokenizer(preflight: Preflight, untokenized: list[Source], settings: Settings) -> None:
    """Adds the tokenizer that was named to the preflight, with its template and its engine."""
    name = str(settings.tokenizer)
    chats = [source for source in untokenized if source.shape and source.shape.templated]
    spec = load_spec(name, settings.eos_token, templates=bool(chats) and not settings.chat_template)
    preflight.tokenizer_json = spec.json
    preflight.conversion = replace(
        preflight.conversion, tokenizer=spec.info, named_tokens=spec.named_tokens
    )
    options = preflight.conversion.options
    if options.fim or options.parsed_tokens:
        preflight.conversion = replace(preflight.conversion, sentinels=_check_tokens(spec, options))

    if settings.chat_template:
        templates = {"default": read_template(settings.chat_template)}
    else:
        templates = spec.processor_templates if preflight.conversion.processor else spec.templates
    if chats and not templates:
        raise UsageError(
            f"{chats[0].path} needs a chat template, and {name} has none. Give an "
            "instruction-tuned model's tokenizer or --chat-template FILE. Records that are "
            "strings, not messages, can be joined without one by --kind completion."
        )
    if settings.chat_template and not chats:
        raise UsageError(
            "--chat-template would not be used: the records are not chats. Leave it out, or pass "
            "--kind chat to put prompts and completions through it."
        )
    if chats:
        named_tokens = spec.tokens_for(templates)
        preflight.conversion = replace(
            preflight.conversion, templates=templates, named_tokens=named_tokens
        )
        identity = json.dumps([templates, named_tokens], sort_keys=True).encode()
        date = preflight.conversion.options.template_date
        preflight.template = {"hash": checksum_of(identity), "date": date}
    variables = preflight.conversion.options.template_vars
    preflight.tokenizer_config = spec.config_for(templates if chats else {}, variables)
    if untokenized:
        _choose_engine(preflight, spec, untokenized, settings.engine)


def _check_tokens(spec: TokenizerSpec, options: Options) -> tuple[str, ...]:
    """Checks the tokens that --special-tokens names, and returns the sentinels for --fim."""
    known = [token["content"] for token in added_tokens(spec.json)]
    sentinels = find_sentinels(known, spec.info.name) if options.fim else ()
    for name in options.parsed_tokens:
        if name not in known:
            examples = ",".join([token for token in known if token not in sentinels][:3])
            choices = "Leave it out, or name" if sentinels else "Give text, parse, or"
            raise UsageError(
                f"--special-tokens names {name!r}, which is no control token of {spec.info.name}. "
                f"{choices} some of its tokens, such as {examples}."
            )
    parses_all = options.special_tokens == "parse"
    for sentinel in sentinels:
        if parses_all or sentinel in options.parsed_tokens:
            raise UsageError(
                f"--special-tokens would parse a typed {sentinel}, which would spoil an example of "
                "--fim. Name only the other tokens to parse, with commas between them."
            )
    return sentinels


def _choose_engine(
    preflight: Preflight, spec: TokenizerSpec, untokenized: list[Source], engine: str
) -> None:
    """A fast engine is used if the conversion names the tokenizer's family."""
    needs_masks = all(source.shape and source.shape.kind != "text" for source in untokenized)
    description = "tokenizers"
    if engine == "hf":
        pass
    elif spec.family is None:
        preflight.why_slow = spec.why_no_family
    elif spec.family == "unigram" and needs_masks:
        preflight.why_slow = "masks need offsets, which only the reference has for Unigram"
    else:
        preflight.conversion = replace(preflight.conversion, family=spec.family)
        fast_engine = "fastokens" if spec.family == "bytes" else "piece cache"
        description = f"{fast_engine}, checked against tokenizers"
        if is_small(sum(source.bytes for source in untokenized)):
            description = f"tokenizers while the text is short, then {description}"
    if preflight.why_slow:
        description += f" (no fast engine serves this tokenizer: {preflight.why_slow})"
    eos = f"{spec.named_tokens['eos_token']} (id {spec.info.eos_id})"
    preflight.engine_note = f"Engine: {description}. EOS: {eos}."


def _inherit_tokenizer(preflight: Preflight, built: _BuiltInputs) -> None:
    """Adds the tokenizer of the first repacked dataset that has one to the preflight."""
    for path, manifest in built:
        if manifest.tokenizer:
            preflight.tokenizer_json = (as_location(path) / TOKENIZER).read_bytes()
            preflight.conversion = replace(preflight.conversion, tokenizer=manifest.tokenizer)
            return


def _require_one_vocabulary(conversion: Conversion, built: _BuiltInputs) -> None:
    chosen = conversion.tokenizer
    for path, manifest in built:
        if chosen and manifest.tokenizer and manifest.tokenizer.vocab_hash != chosen.vocab_hash:
            raise PackprepError(
                f"{path} was built with {manifest.tokenizer.name}, whose ids mean other tokens "
                f"than those of {chosen.name}. Build it again from its text."
            )


def warn_of_slow_engine(
    observer: Observer, sources: list[Source], preflight: Preflight, settings: Settings
) -> None:
    """Tells a large build what the lack of a fast engine will cost it."""
    effort = sum(source.bytes * source.effort for source in sources if source.needs_tokenizer)
    if preflight.why_slow and effort > _WORTH_A_SPEED_WARNING:
        minutes = effort / _REFERENCE_BYTES_PER_SECOND / 60
        observer.warn(
            f"No fast engine serves {settings.tokenizer}: {preflight.why_slow}. The tokenizers "
            f"library will take roughly {minutes:,.0f} minutes of CPU time "
            "for this input, 5 to 20 times as long. More --workers share that."
        )


def find_doubts(sources: list[Source], preflight: Preflight, settings: Settings) -> Iterator[str]:
    """Yields messages on what would most likely train wrongly. A strict build stops at them."""
    paths = [source.path for source in sources if source.built]
    built = list(zip(paths, preflight.repacked, strict=True))
    yield from _find_different_eos(sources, built, preflight.conversion)
    if not preflight.conversion.options.drop_duplicates:
        yield from _find_repeated_files(sources, built)
    yield from _find_glued_answers(sources, settings)


def _find_different_eos(
    sources: list[Source], built: _BuiltInputs, conversion: Conversion
) -> Iterator[str]:
    """A chat ends as its template says, so only the inputs that have no template are compared."""
    tokenizers = []
    for path, manifest in built:
        if manifest.template is None or manifest.kind == "mixed":
            tokenizers.append((path, manifest.tokenizer))
    new_shapes = [source.shape for source in sources if source.needs_tokenizer]
    if any(shape and not shape.templated for shape in new_shapes):
        tokenizers.append(("the new records", conversion.tokenizer))
    users = {info.eos_id: path for path, info in tokenizers if info and info.eos_id is not None}
    if len(users) > 1:
        listed = ", ".join(f"id {eos_id} in {path}" for eos_id, path in users.items())
        yield (
            f"The inputs end their documents with different EOS tokens: {listed}. "
            "Build them all with the same --eos-token."
        )


def _find_repeated_files(sources: list[Source], built: _BuiltInputs) -> Iterator[str]:
    """Finds the files that a repacked dataset was built from, and that another input has too."""
    effect = "so its documents would be packed twice. Leave one out, or pass --drop-duplicates."
    dataset_with: dict[str, str] = {}  # By a file's checksum
    for path, manifest in built:
        if any(_is_validation_set_of(manifest, other) for _, other in built):
            continue
        for checksum in manifest.file_checksums:
            first = dataset_with.setdefault(checksum, path)
            if first != path:
                yield f"{first} and {path} hold the same file, {effect}"
                break
    repeated = [source for source in sources if source.checksum in dataset_with]
    if repeated:
        source, *others = repeated
        more = f" (and {len(others):,} more)" if others else ""
        yield f"{dataset_with[source.checksum]} already holds {source.path}{more}, {effect}"


def _is_validation_set_of(candidate: Manifest, main: Manifest) -> bool:
    """Whether one build made both, so that they hold different records of the same files."""
    checksums = [entry.checksum for entry in candidate.inputs]
    same_inputs = checksums == [entry.checksum for entry in main.inputs]
    same_build = same_inputs and candidate.options == main.options
    return same_build and main.stats.held_out > 0 and candidate.stats.held_out == 0


def _find_glued_answers(sources: list[Source], settings: Settings) -> Iterator[str]:
    """Finds the first source that passes over the model's template, where a prompt needs it."""
    for source in sources:
        if source.shape and source.shape.glued:
            if has_template(str(settings.tokenizer)):
                columns = source.shape.columns
                yield (
                    f"{source.path}: a {columns['prompt']!r} would be joined to its "
                    f"{answer_column(columns)!r} with nothing between them, and without the "
                    "model's chat template. Pass --kind chat to use that, or --kind completion if "
                    "this is meant."
                )
            return
