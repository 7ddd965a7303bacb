"""Refuses a dataset or a batch that holds something that its taker would train on wrongly.

Most trainers and formats know only ids, labels and boundaries. Each says what else it honours:

    refuse_contents("An export to documents", manifest, but=[SHARED_PREFIXES])
"""

from collections.abc import Container
from typing import NamedTuple, Protocol

from packprep.errors import UsageError
from packprep.formats.columns import IMAGES, SHARED_PREFIXES, WEIGHTS

# A taker names this among what it honours if it has a loss for pairs or for KTO's labels.
PREFERENCES = "preferences"
_WAYS_OUT = {
    IMAGES: (
        "Use a trainer from packprep.trl, or give whole batches to a prepared model with "
        "batch.for_transformers."
    ),
    SHARED_PREFIXES: (
        "If the build shared them, repack without --share-prefixes: "
        "packprep build DATASET -o NEW --seq-len N"
    ),
    WEIGHTS: (
        'Use the loss of a prepared model, or the "nll" loss of packprep.trl\'s SFTTrainer. Or '
        'use a dataset without weights, and average="token".'
    ),
}
# A batch's prefixes may have been shared only when its step was packed.
_STOP_SHARING = (
    "Leave out the dataset's shared_prefixes=True, or pack_samples' share_prefixes=True."
)


class Contents(Protocol):
    """What rows hold beside ids and labels. A manifest and a loader's `RowLayout` both say so."""

    @property
    def pairs(self) -> bool: ...
    @property
    def labelled(self) -> bool: ...
    @property
    def features(self) -> frozenset[str]: ...


class BatchContents(NamedTuple):
    """The `Contents` of one batch."""

    pairs: bool
    labelled: bool
    features: frozenset[str]


def refuse_contents(taker: str, contents: Contents, but: Container[str] = ()) -> None:
    """Raises if the rows hold preferences or a feature, other than those named in `but`."""
    if PREFERENCES not in but and (contents.pairs or contents.labelled):
        trainer = "DPOTrainer" if contents.pairs else "KTOTrainer"
        raise UsageError(
            f"{taker} would train on this dataset's rejected or undesirable answers too. Use "
            f"{trainer} from packprep.trl, or segment_logprobs in a loss of your own."
        )
    for feature in sorted(contents.features):
        if feature not in but:
            name = feature.replace("_", " ")
            way_out = _WAYS_OUT[feature]
            if feature == SHARED_PREFIXES and isinstance(contents, BatchContents):
                way_out = f"{_STOP_SHARING} {way_out}"
            raise UsageError(f"{taker} has no place for {name}. {way_out}")
