"""Inputs that are each in order, but probably not what the user means."""

from collections.abc import Iterator

from packprep.formats.manifest import Manifest
from packprep.pipeline.inputs.source import Source
from packprep.pipeline.options import Settings
from packprep.pipeline.shapes.detect import answer_column
from packprep.pipeline.stages.preparation import Prepared
from packprep.pipeline.tokenizing.spec import has_template

_TWICE = "so its documents are packed twice. Leave one out, unless that is meant."
# What one core of the tokenizers library encodes in a second, and how much is worth a warning
_REFERENCE_BYTES, _LARGE = 1.5e6, 100e6


def cautions(sources: list[Source], prepared: Prepared, settings: Settings) -> Iterator[str]:
    built = list(zip((source for source in sources if source.built), prepared.earlier, strict=True))
    tokenizers = [(source.path, manifest.tokenizer) for source, manifest in built]
    if any(source.needs_tokenizer for source in sources):
        tokenizers.append(("the new records", prepared.recipe.tokenizer))
    ends = {own.eos_id: path for path, own in tokenizers if own and own.eos_id is not None}
    if len(ends) > 1:
        listed = ", ".join(f"id {eos_id} in {path}" for eos_id, path in ends.items())
        yield (
            f"The inputs end their documents with different EOS tokens: {listed}. "
            "Unless that is meant, build them all with the same --eos-token."
        )

    holders: dict[str, str] = {}
    for source, manifest in built:
        if any(_is_held_out(manifest, other) for _, other in built):
            continue
        for checksum in manifest.file_checksums:
            if (first := holders.setdefault(checksum, source.path)) != source.path:
                yield f"{first} and {source.path} hold the same file, {_TWICE}"
                break
    if held := [source for source in sources if source.checksum in holders]:
        more = f" (and {len(held) - 1:,} more)" * (len(held) > 1)
        yield f"{holders[held[0].checksum]} already holds {held[0].path}{more}, {_TWICE}"

    size = sum(source.bytes * source.effort for source in sources if source.needs_tokenizer)
    if prepared.why_slow and size > _LARGE:
        yield (
            f"No fast engine serves {settings.tokenizer}: {prepared.why_slow}. The tokenizers "
            f"library will take roughly {size / _REFERENCE_BYTES / 60:,.0f} minutes of CPU time "
            "for this input, 5 to 20 times as long. More --workers share that."
        )

    glued = [source for source in sources if source.shape and source.shape.glued]
    if glued and has_template(str(settings.tokenizer)):
        columns = glued[0].shape.columns if glued[0].shape else {}
        answer = answer_column(columns)
        yield (
            f"{glued[0].path}: each {columns['prompt']!r} is joined to its {answer!r} with nothing "
            "between them, and without the model's chat template. Pass --kind chat to use that, "
            "or --kind completion if this is meant."
        )


def _is_held_out(part: Manifest, rest: Manifest) -> bool:
    """Whether one build made both, so that they hold different records of the same files."""
    sums = [[entry.checksum for entry in own.inputs] for own in (part, rest)]
    same = sums[0] == sums[1] and part.options == rest.options
    return same and bool(rest.stats.held_out) and not part.stats.held_out
