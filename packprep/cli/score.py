"""Store a model's log-probability of each target, as a column of a new dataset."""

from argparse import ArgumentParser

from packprep.cli.common import (
    MODEL_DTYPES,
    add_dataset_argument,
    counted,
    printable,
    require_transformers,
)
from packprep.cli.progress import choose_observer
from packprep.formats.manifest import read_manifest
from packprep.pipeline.option_checks import check_path
from packprep.pipeline.progress import SilentObserver, current_observer
from packprep.storage.paths import as_location


def add_flags(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s OUT -o NEW --model NAME_OR_PATH [flags]"
    parser.epilog = "On several GPUs: torchrun --nproc-per-node gpu -m packprep score ..."
    add_dataset_argument(parser)
    add = parser.add_argument
    add("-o", "--output", required=True, metavar="NEW", help="the new dataset's folder or URL")
    add("--model", required=True, metavar="NAME_OR_PATH", help="a model or a PEFT adapter")
    add("--column", default="ref_logprobs", metavar="NAME", help="default: ref_logprobs")
    add(
        "--dtype",
        choices=MODEL_DTYPES,
        help="default: the model's own on a GPU, and float32 on a CPU",
    )
    add("--overwrite", action="store_true", help="replace a dataset that NEW already holds")


def run(
    *,
    dataset: str,
    output: str,
    model: str,
    column: str,
    dtype: str | None = None,
    overwrite: bool = False,
) -> int:
    for keyword, text in {"output": output, "model": model, "column": column}.items():
        check_path(f"--{keyword}", text)
    # The imports take seconds, so a mistyped folder is reported first.
    read_manifest(as_location(dataset))
    require_transformers("score")
    from packprep.score.ranks import current_rank, joined_ranks
    from packprep.score.run import ScoreRequest, run_scoring

    request = ScoreRequest(
        dataset=as_location(dataset),
        output=as_location(output),
        model=model,
        column=column,
        dtype=dtype,
        overwrite=overwrite,
    )
    with joined_ranks():
        is_first_rank = current_rank() == 0
        observer = choose_observer() if is_first_rank else SilentObserver()
        current_observer.set(observer)
        try:
            run_scoring(request, observer)
        except KeyboardInterrupt:
            observer.note("Interrupted. Run the same command to resume.")
            raise
    if is_first_rank:
        manifest = read_manifest(request.output)
        targets = counted(manifest.stats.tokens.targets, "target")
        scored_by = manifest.kept_columns[-1].scored_by
        print(printable(f"{output}: {column} holds the scores of {targets}, by {scored_by}."))
    return 0
