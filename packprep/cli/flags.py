"""Flags that several commands take."""

from argparse import ArgumentParser
from typing import Any

from packprep.pipeline.options import CHOICES, Options, flag


def add_dataset(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="OUT", help="a built dataset's folder or URL")


def add_choice(group: Any, name: str, help: str) -> None:
    """The build checks the value, so that Python callers get the same message."""
    if default := getattr(Options, name, None):
        help += f" (default: {default})"
    group.add_argument(flag(name), metavar="|".join(CHOICES[name]), help=help)


def add_build_flags(parser: ArgumentParser) -> None:
    """Those that `build` and `plan` share."""
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="a file, folder, glob, URL, Hub dataset or built dataset; - for standard input",
    )
    parser.add_argument(
        "--tokenizer",
        metavar="NAME_OR_PATH",
        help="a Hub name, folder or tokenizer.json; not needed for token ids",
    )
    parser.add_argument("--workers", type=int, metavar="N", help="processes (default: one a core)")

    group = parser.add_argument_group("reading")
    add = group.add_argument
    add_choice(group, "kind", "what the records are")
    add("--field", action="append", metavar="ROLE=COLUMN", help="as in text=content; repeatable")
    add_choice(group, "format", "how files hold records")
    add("--encoding", metavar="NAME", help="if not UTF-8 or UTF-16, such as cp1252")
    add("--config", metavar="NAME", help="a Hugging Face dataset's config")
    add("--split", metavar="NAME", help="its split (default: the only one, or train)")
    add_choice(group, "on_bad_record", "stop, or count it and go on")

    group = parser.add_argument_group("tokenizing")
    add = group.add_argument
    add("--eos-token", metavar="TEXT", help="in place of the tokenizer's")
    add_choice(group, "special_tokens", "control tokens typed inside content")
    add_choice(group, "engine", "hf uses only the tokenizers library")

    group = parser.add_argument_group("chats")
    add = group.add_argument
    add_choice(group, "train_on", "which turns are trained")
    add("--chat-template", metavar="FILE", help="in place of the tokenizer's")
    add("--template-var", action="append", metavar="NAME=VALUE", help="JSON or text; repeatable")
    add(
        "--template-date",
        metavar="YYYY-MM-DD",
        help=f"the date that templates see (default: {Options.template_date})",
    )

    group = parser.add_argument_group("packing")
    add = group.add_argument
    add_choice(group, "overflow", "for long documents (default: split text, drop the rest)")
    add("--max-doc-len", type=int, metavar="N", help="the longest segment (default: --seq-len)")
    add("--max-docs-per-row", type=int, metavar="N", help="a pair counts as one")
    add("--align", type=int, metavar="N", help="leave room to pad segments to a multiple of N")
    add("--seed", type=int, metavar="N", help=f"for the order of rows (default: {Options.seed})")
