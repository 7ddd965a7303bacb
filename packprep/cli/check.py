"""Test a model for leaks between packed documents."""

from argparse import ArgumentParser

from packprep.cli.common import MODEL_DTYPES, add_dataset_argument, printable, require_transformers
from packprep.errors import PackprepError, UsageError
from packprep.formats.columns import IMAGES
from packprep.formats.manifest import read_manifest
from packprep.pipeline.option_checks import check_number
from packprep.storage.paths import as_location


def add_flags(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s OUT --model NAME_OR_PATH [flags]"
    add_dataset_argument(parser)
    add = parser.add_argument
    add("--model", required=True, metavar="NAME_OR_PATH", help="a transformers model")
    add("--prepare", action="store_true", help="check it after packprep.prepare")
    add("--attention", metavar="NAME", help="its attn_implementation: sdpa, eager, ...")
    add(
        "--dtype",
        choices=MODEL_DTYPES,
        default="float32",
        help="float32, the default, finds the smallest faults",
    )
    add(
        "--max-tokens",
        type=int,
        metavar="N",
        help="tokens in your batches (default: a row's, within 1,024 and 16,384)",
    )


def run(
    *,
    dataset: str,
    model: str,
    dtype: str,
    prepare: bool = False,
    max_tokens: int | None = None,
    attention: str | None = None,
) -> int:
    if max_tokens is not None:
        check_number("max_tokens", max_tokens, 32, 2**30)
    # The imports take seconds, so a mistyped folder is reported first.
    manifest = read_manifest(as_location(dataset))
    require_transformers("check")
    from packprep.loader.dataset import PackedArrowDataset
    from packprep.models.check import check_model
    from packprep.models.loading import load_model
    from packprep.models.prepare import prepare as prepare_model

    loaded_model, _ = load_model(model, attention, dtype, IMAGES in manifest.features)
    if prepare:
        try:
            prepare_model(loaded_model)
        except UsageError as error:  # The model is at fault, so the exit status is 1 and not 2.
            raise PackprepError(str(error)) from error
    packed_dataset = PackedArrowDataset(dataset, shared_prefixes=True)
    report = check_model(loaded_model, packed_dataset, max_tokens=max_tokens)
    for line in str(report).splitlines():
        print(printable(line))
    return 0 if report.passed else 1
