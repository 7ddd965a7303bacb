"""Settles which processor a build's images are for."""

from dataclasses import replace

from packprep.errors import PackprepError, UsageError
from packprep.formats.manifest import Manifest
from packprep.pipeline.inputs.source import Source
from packprep.pipeline.kinds.recipe import Recipe
from packprep.pipeline.options import Options
from packprep.pipeline.tokenizing.spec import read_configs


def wants_images(sources: list[Source], options: Options) -> bool:
    shapes = [source.shape for source in sources if source.shape and source.may_hold_images]
    flags = {
        "--image-root": options.image_root,
        "--allow-outside-images": options.allow_outside_images,
        "--processor-option": options.processor_options,
    }
    given = list(filter(flags.get, flags))
    if given and not shapes:
        raise UsageError(
            f"{given[0]} would not be used: only chats, completions and pairs that are not yet "
            "tokenized can hold images. Leave it out."
        )
    return bool(given) or any(shape.shows_images for shape in shapes)


def with_processor(recipe: Recipe, name: str) -> Recipe:
    """Without one, records with images are bad records, so that the others can still be built."""
    from packprep.vision.settings import PROCESSOR_FILES, UnknownProcessor, describe

    options = recipe.options
    try:
        found = describe(name, read_configs(name, PROCESSOR_FILES), options.processor_options)
    except UnknownProcessor as error:
        if options.processor_options or options.image_root:
            raise
        return replace(recipe, why_no_images=str(error))
    return replace(recipe, processor=found)


def with_inherited_processor(recipe: Recipe, built: list[tuple[str, Manifest]]) -> Recipe:
    """One dataset has one processor, since the loader makes all pixels with it."""
    found = [(path, manifest.processor) for path, manifest in built if manifest.processor]
    found += [("the new records", recipe.processor)] if recipe.processor else []
    for path, processor in found:
        if processor != found[0][1]:
            raise PackprepError(
                f"The images of {found[0][0]} and of {path} are for different processors. "
                "Build both with the same --tokenizer and --processor-option."
            )
    return replace(recipe, processor=found[0][1]) if found else recipe
