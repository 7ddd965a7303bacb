"""Inputs that are each in order, but probably not what the user means."""

from collections.abc import Iterator

from packprep.formats.manifest import Manifest
from packprep.pipeline.inputs.source import Source
from packprep.pipeline.options import Settings
from packprep.pipeline.shapes.detect import answer_column
from packprep.pipeline.stages.preparation import Prepared
from packprep.pipeline.tokenizing.spec import has_template

_TWICE = "so its documents would be packed twice. Leave one out, or pass --drop-duplicates."
# What one core of the tokenizers library encodes in a second, and how much is worth a warning
_REFERENCE_BYTES, _LARGE = 1.5e6, 100e6


def doubts(sources: list[Source], prepared: Prepared, settings: Settings) -> Iterator[str]:
    """What would most likely train wrongly. A strict build stops at these."""
    built = list(zip((source for source in sources if source.built), prepared.earlier, strict=True))
    yield from _different_ends(sources, built, prepared)
    if not prepared.recipe.options.drop_duplicates:
        yield from _packed_twice(sources, built)
    yield from _glued(sources, settings)


def cautions(sources: list[Source], prepared: Prepared, settings: Settings) -> Iterator[str]:
    """What costs only time."""
    size = sum(source.bytes * source.effort for source in sources if source.needs_tokenizer)
    if prepared.why_slow and size > _LARGE:
        yield (
            f"No fast engine serves {settings.tokenizer}: {prepared.why_slow}. The tokenizers "
            f"library will take roughly {size / _REFERENCE_BYTES / 60:,.0f} minutes of CPU time "
            "for this input, 5 to 20 times as long. More --workers share that."
        )


def _different_ends(
    sources: list[Source], built: list[tuple[Source, Manifest]], prepared: Prepared
) -> Iterator[str]:
    """A chat ends as its template says, so only text and plain strings are compared."""
    tokenizers = [(source.path, old.tokenizer) for source, old in built if not _only_chats(old)]
    if any(s.needs_tokenizer and s.shape and not s.shape.templated for s in sources):
        tokenizers.append(("the new records", prepared.recipe.tokenizer))
    ends = {info.eos_id: path for path, info in tokenizers if info and info.eos_id is not None}
    if len(ends) > 1:
        listed = ", ".join(f"id {eos_id} in {path}" for eos_id, path in ends.items())
        yield (
            f"The inputs end their documents with different EOS tokens: {listed}. "
            "Build them all with the same --eos-token."
        )


def _only_chats(manifest: Manifest) -> bool:
    return manifest.template is not None and manifest.kind != "mixed"


def _packed_twice(sources: list[Source], built: list[tuple[Source, Manifest]]) -> Iterator[str]:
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


def _glued(sources: list[Source], settings: Settings) -> Iterator[str]:
    glued = [source for source in sources if source.shape and source.shape.glued]
    if glued and has_template(str(settings.tokenizer)):
        columns = glued[0].shape.columns if glued[0].shape else {}
        answer = answer_column(columns)
        yield (
            f"{glued[0].path}: a {columns['prompt']!r} would be joined to its {answer!r} with "
            "nothing between them, and without the model's chat template. Pass --kind chat to use "
            "that, or --kind completion if this is meant."
        )


def _is_held_out(part: Manifest, rest: Manifest) -> bool:
    """Whether one build made both, so that they hold different records of the same files."""
    sums = [[entry.checksum for entry in own.inputs] for own in (part, rest)]
    same = sums[0] == sums[1] and part.options == rest.options
    return same and bool(rest.stats.held_out) and not part.stats.held_out
