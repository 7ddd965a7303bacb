"""Tokenize records and pack them into rows."""

import sys
from argparse import ArgumentParser, BooleanOptionalAction
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from packprep.cli.common import (
    counted,
    describe_images,
    describe_shapes,
    describe_shared_tokens,
    describe_unread,
    percent,
    printable,
    share_of,
)
from packprep.cli.progress import choose_observer
from packprep.cli.shares import recipe_lines
from packprep.errors import UsageError
from packprep.formats.manifest import VALIDATION, Manifest, read_manifest
from packprep.formats.statistics import ON_PURPOSE, Statistics, list_reasons
from packprep.pipeline.option_checks import Option, check_path, flag
from packprep.pipeline.options import GROUPS, OPTIONS, RUNNING_KEYWORDS
from packprep.pipeline.progress import Observer, current_observer
from packprep.storage.paths import as_location


def add_flags(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s INPUT... -o OUT --tokenizer NAME_OR_PATH [--seq-len N] [flags]"
    parser.usage += "\n       %(prog)s --recipe FILE.yaml -o OUT"
    add_build_options(parser).add_argument(
        "-o", "--output", required=True, metavar="OUT", help="the dataset's folder or URL"
    )


def run(*, output: str, inputs: Sequence[str] = (), recipe: str | None = None, **flags: Any) -> int:
    from packprep.pipeline.build import build
    from packprep.pipeline.stages.stop import BuildStopped

    require_inputs_or_recipe(inputs, recipe, flags)
    observer = choose_observer()
    current_observer.set(observer)
    try:
        if recipe is None:
            build(inputs, output, **flags)
            manifest = read_manifest(as_location(output))
            lines = _summary_lines(output, manifest, observer.anything_left_out)
        else:
            lines = _build_recipe(recipe, output, flags, observer)
    except BuildStopped as stop:
        # Each argument is a line of the message. A line break within one came from the input.
        for line in stop.args:
            print(f"error: {printable(line)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to resume.", file=sys.stderr)
        raise
    for line in lines:
        print(printable(line))
    return 0


def _build_recipe(
    path: str, output: str, flags: dict[str, Any], observer: Observer
) -> Iterator[str]:
    """Builds at once, and returns the lines of the summary."""
    from packprep.pipeline.recipes.file import read_recipe
    from packprep.pipeline.recipes.run import build_recipe

    folder = as_location(check_path("output", output))
    manifests, shares = build_recipe(read_recipe(path), folder, flags, observer)
    return recipe_lines({name: manifest.stats for name, manifest in manifests.items()}, shares)


def require_inputs_or_recipe(
    inputs: Sequence[str], recipe: str | None, flags: Iterable[str]
) -> None:
    """A recipe records the whole build, so only flags that change no byte may stand beside it."""
    if recipe is None and not inputs:
        raise UsageError("No input. Give at least one file, folder or glob, or else --recipe.")
    if recipe is None:
        return
    if inputs:
        raise UsageError(f"{inputs[0]} cannot stand beside --recipe. Put it in {recipe}.")
    for key in flags:
        if key not in RUNNING_KEYWORDS:
            fix = f"Set {key} in {recipe}" if key in OPTIONS else "Leave it out"
            raise UsageError(f"{flag(key)} cannot stand beside --recipe. {fix}.")


def add_build_options(parser: ArgumentParser, without: Container[str] = ()) -> Any:
    """Declares the inputs and a flag for each option. Returns the group of the main options."""
    parser.add_argument(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="a file, folder, glob, URL, Hub dataset or built dataset; - for standard input",
    )
    groups = {title: parser.add_argument_group(title) for title in GROUPS}
    for keyword, option in OPTIONS.items():
        if keyword not in without:
            groups[option.group].add_argument(flag(keyword), **_argparse_keywords(option))
    main_options = groups["main options"]
    main_options.add_argument(
        "--recipe", metavar="FILE.yaml", help="several sources and their mix, in place of inputs"
    )
    return main_options


def _argparse_keywords(option: Option) -> dict[str, Any]:
    """The build checks the values, and not argparse, so that Python gets the same messages."""
    if option.metavar is None:
        action = BooleanOptionalAction if option.default else "store_true"
        return {"action": action, "help": option.help}
    is_repeatable = option.default == ()
    help_text = option.help.replace("%", "%%")
    if is_repeatable:
        help_text += "; repeatable"
    elif option.default is not None:
        help_text += f" (default: {option.default})"
    return {
        "action": "append" if is_repeatable else "store",
        "type": int if option.metavar == "N" else str,
        "metavar": option.metavar,
        "help": help_text,
    }


def _summary_lines(output: str, manifest: Manifest, anything_left_out: bool) -> Iterator[str]:
    stats = manifest.stats
    documents, tokens = stats.documents, stats.tokens
    yield (
        f"{output}: {counted(stats.rows, 'row')} of {stats.seq_len:,} tokens, "
        f"{percent(stats.fill)} full."
    )
    split = f"{documents.split:,} split"
    if tokens.in_split_documents:
        split += f", with {share_of(tokens.in_split_documents, tokens.packed)} of the tokens"
    yield (
        f"Packed {tokens.packed:,} tokens from {counted(documents.packed, 'document')} "
        f"({describe_shapes(manifest)}); {split}."
    )
    if tokens.shared:
        yield f"Shared prefixes saved {describe_shared_tokens(tokens)}."
    if stats.images:
        yield f"Stored {describe_images(stats.images, tokens.packed)}."
    if stats.held_out:
        folder = f"{output.rstrip('/')}/{VALIDATION}"
        yield f"Held out {counted(stats.held_out, 'document')}, in {folder}."
    if documents.dropped or documents.truncated:
        yield _describe_losses(stats)
    elif stats.unread or stats.notes or anything_left_out:
        yield "No document was dropped or truncated."
    else:
        yield "Nothing was lost."
    if stats.unread:
        yield f"Not read: {describe_unread(stats, most=8)}."


def _describe_losses(stats: Statistics) -> str:
    documents = stats.documents
    on_purpose = not stats.has_cut_documents and stats.drop_reasons.keys() <= ON_PURPOSE
    verb = "Left out" if on_purpose else "Lost"
    reasons = f" ({list_reasons(stats.drop_reasons)})" if documents.dropped else ""
    return (
        f"{verb} {stats.tokens.dropped + stats.tokens.truncated:,} tokens: "
        f"{counted(documents.truncated, 'document')} truncated, "
        f"{documents.dropped:,} dropped{reasons}."
    )
