"""packprep check"""

from enum import StrEnum
from importlib.util import find_spec
from typing import Annotated

import typer

from packprep.cli.text import printable
from packprep.errors import PackprepError
from packprep.formats.manifest import read_manifest
from packprep.formats.storage import locate


class Precision(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def check(
    dataset: Annotated[str, typer.Argument(metavar="OUT", help="A built dataset's folder.")],
    model: Annotated[
        str, typer.Option(metavar="NAME_OR_PATH", help="A transformers model, on the Hub or disk.")
    ],
    attention: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The attn_implementation: packprep, sdpa, eager, ..."),
    ] = None,
    dtype: Annotated[
        Precision, typer.Option(help="float32 finds the smallest faults.")
    ] = Precision.float32,
    max_tokens: Annotated[int, typer.Option(min=32, help="Tokens to run.")] = 1024,
) -> None:
    """Test whether a model gives the same results on packed rows as on single documents."""
    read_manifest(locate(dataset))  # Before the slow imports.
    if not (find_spec("torch") and find_spec("transformers")):
        raise PackprepError("check needs two more packages. Run: pip install torch transformers")
    from packprep.loader.check import check_model
    from packprep.loader.dataset import PackedArrowDataset
    from packprep.loader.pretrained import load_model

    loaded = load_model(model, attention, dtype.value)
    report = check_model(loaded, PackedArrowDataset(dataset), max_tokens=max_tokens)
    print("\n".join(map(printable, str(report).splitlines())))
    if not report.passed:
        raise typer.Exit(1)
