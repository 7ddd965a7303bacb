"""Most trainers know only ids, labels and boundaries. This refuses a dataset that holds more."""

from collections.abc import Container, Iterable

from packprep.errors import UsageError
from packprep.formats.columns import IMAGES, SHARED_PREFIXES, WEIGHTS

_OURS = "Use a trainer from packprep.trl, or PackedLoader in a loop of your own."
_WAYS_OUT = {
    IMAGES: _OURS,
    SHARED_PREFIXES: "Write them out first: packprep build DATASET -o NEW --seq-len N",
    WEIGHTS: _OURS,
}


def require_supervised(
    taker: str, *, ranked: bool, features: Iterable[str], but: Container[str] = ()
) -> None:
    """`ranked` says that the dataset holds pairs, or records with a KTO label."""
    if ranked:
        raise UsageError(
            f"{taker} would train on this dataset's rejected or undesirable answers too. {_OURS}"
        )
    for name in sorted(features):
        if name not in but:
            raise UsageError(
                f"{taker} has no place for this dataset's {name.replace('_', ' ')}. "
                f"{_WAYS_OUT[name]}"
            )
