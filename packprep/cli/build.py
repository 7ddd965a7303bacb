"""packprep build"""

import sys
from typing import Annotated, Any

import typer

from packprep.cli.progress import choose_observer
from packprep.cli.report import summary
from packprep.formats.manifest import read_manifest
from packprep.formats.storage import locate
from packprep.pipeline.observer import current_observer
from packprep.pipeline.options import CHOICES, DEFAULT_DATE, DEFAULT_STRATEGY


def _option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help)


def _choice(name: str, help: str) -> Any:
    return _option("|".join(CHOICES[name]), help)


def build(
    context: typer.Context,
    inputs: Annotated[
        list[str], typer.Argument(help="Files, folders, globs, URLs, Hub datasets, or - for stdin.")
    ],
    output: Annotated[str, _option("OUT", "The dataset's folder.", "--output", "-o")],
    seq_len: Annotated[int, _option("N", "Tokens in a row.")],
    tokenizer: Annotated[
        str | None, _option("NAME_OR_PATH", "Hub name, folder or tokenizer.json. Needed for text.")
    ] = None,
    kind: Annotated[str, _choice("kind", "What the records are.")] = "auto",
    field: Annotated[
        list[str] | None, _option("ROLE=COLUMN", "Name a column, as in text=content. Repeatable.")
    ] = None,
    format: Annotated[
        str, _choice("format", "How files hold records. The last three are for plain text.")
    ] = "auto",
    encoding: Annotated[str | None, _option("NAME", "If not UTF-8 or UTF-16, as cp1252.")] = None,
    config: Annotated[str | None, _option("NAME", "Of a Hugging Face dataset.")] = None,
    split: Annotated[str | None, _option("NAME", "Of a Hugging Face dataset; else train.")] = None,
    overflow: Annotated[
        str | None, _choice("overflow", "For long documents. Text is split, all else dropped.")
    ] = None,
    max_doc_len: Annotated[int | None, _option("N", "Longest segment; else --seq-len.")] = None,
    train_on: Annotated[str, _choice("train_on", "Which turns of a chat.")] = "assistant",
    chat_template: Annotated[str | None, _option("FILE", "Replaces the tokenizer's.")] = None,
    template_var: Annotated[
        list[str] | None, _option("NAME=VALUE", "A template variable, JSON or text. Repeatable.")
    ] = None,
    template_date: Annotated[str, _option("YYYY-MM-DD", "The date templates see.")] = DEFAULT_DATE,
    eos_token: Annotated[str | None, _option("TEXT", "Replaces the tokenizer's.")] = None,
    special_tokens: Annotated[
        str, _choice("special_tokens", "How to read control tokens typed inside content.")
    ] = "text",
    strategy: Annotated[str, _choice("strategy", "How to fill rows.")] = DEFAULT_STRATEGY,
    max_docs_per_row: Annotated[int | None, _option("N", "A pair counts as one.")] = None,
    align: Annotated[int, _option("N", "Leave room to pad each segment to a multiple.")] = 1,
    on_bad_record: Annotated[str, _choice("on_bad_record", "Stop, or count and skip.")] = "error",
    engine: Annotated[str, _choice("engine", "hf uses only the tokenizers library.")] = "auto",
    seed: Annotated[int, _option("N", "Decides the order of rows.")] = 0,
    workers: Annotated[int | None, _option("N", "Processes; else one for each core.")] = None,
    scheduler: Annotated[str | None, _option("ADDRESS", "Run on a Dask cluster.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the dataset.")] = False,
) -> None:
    """Tokenize a corpus and pack it into rows."""
    from packprep.pipeline import api

    current_observer.set(choose_observer())
    try:
        api.build(**{name: value for name, value in context.params.items() if value is not None})
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to resume.", file=sys.stderr)
        raise typer.Exit(130) from None
    print(summary(output, read_manifest(locate(output))))
