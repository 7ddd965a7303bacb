"""Most trainers know only ids, labels and boundaries. This refuses a dataset that holds more."""

from collections.abc import Container
from typing import Protocol

from packprep.errors import UsageError
from packprep.formats.columns import IMAGES, SHARED_PREFIXES, WEIGHTS

_OURS = "Use a trainer from packprep.trl, or PackedLoader in a loop of your own."
_WAYS_OUT = {
    IMAGES: _OURS,
    SHARED_PREFIXES: "Write them out first: packprep build DATASET -o NEW --seq-len N",
    WEIGHTS: _OURS,
}


class Contents(Protocol):
    """A manifest, or a loader's layout."""

    @property
    def pairs(self) -> bool: ...
    @property
    def labelled(self) -> bool: ...
    @property
    def features(self) -> frozenset[str]: ...


def require_supervised(taker: str, contents: Contents, but: Container[str] = ()) -> None:
    """`but` names the features that the taker does honour."""
    refuse_preferences(taker, contents.pairs, contents.labelled)
    for name in sorted(contents.features):
        if name not in but:
            raise UsageError(
                f"{taker} has no place for this dataset's {name.replace('_', ' ')}. "
                f"{_WAYS_OUT[name]}"
            )


def refuse_preferences(taker: str, pairs: bool, labelled: bool) -> None:
    if pairs or labelled:
        raise UsageError(
            f"{taker} would train on this dataset's rejected or undesirable answers too. Use "
            f"{'DPOTrainer' if pairs else 'KTOTrainer'} from packprep.trl, or segment_logprobs in "
            "a loss of your own."
        )
