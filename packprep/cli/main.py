"""The `packprep` program. Commands import what they need when they run, so help is instant."""

import gc
import sys
from typing import Annotated

import typer

from packprep import __version__
from packprep.cli.build import build
from packprep.cli.check import check
from packprep.cli.plan import plan
from packprep.cli.show import show
from packprep.cli.stats import stats
from packprep.cli.text import printable
from packprep.cli.verify import verify
from packprep.errors import PackprepError, UsageError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command()(build)
app.command()(plan)
app.command()(stats)
app.command()(show)
app.command()(verify)
app.command()(check)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"packprep {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Fast, exact sequence packing for LLM training."""


def main() -> None:
    # Collecting during imports, and again on exit, would take a tenth of a short build.
    gc.set_threshold(100_000)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="packprep")
    except PackprepError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    finally:
        gc.freeze()
