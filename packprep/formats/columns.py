"""What is stored of each token and each segment. All other code loops over this table.

    input_ids   [a b c] [d e]     per token
    loss_mask   [0 1 1] [0 1]     per token
    doc_ids     [  7  ] [ 2 ]     per segment

To add a column, list it in `COLUMNS` and let a kind of document supply its values. A user adds
one to a single dataset with `--keep-column`.
"""

from collections.abc import Container
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Column:
    name: str
    per: Literal["token", "segment"]
    # Holds any of its values. A shard may use a narrower type.
    dtype: str
    # Its value where a batch is padded
    padding: int = 0
    # A column with a default is left out where all its values would be that.
    default: float | None = None
    # Named if a reader that ignored the column would train wrongly, and so must refuse the dataset.
    feature: str | None = None


IMAGES, WEIGHTS, SHARED_PREFIXES = "images", "loss_weights", "shared_prefixes"

# Unlike a pad token, id 0 is in every embedding table.
INPUT_IDS = Column("input_ids", "token", "uint32", padding=0)
DOC_IDS = Column("doc_ids", "segment", "int64", padding=-1)
DOC_OFFSETS = Column("doc_offsets", "segment", "int64", padding=-1)
LOSS_MASK = Column("loss_mask", "token", "bool", default=True)
DESIRABLE = Column("desirable", "segment", "bool")
LOSS_WEIGHTS = Column("loss_weights", "token", "float32", default=1, feature=WEIGHTS)
# See images.py.
IMAGE_IDS = Column("image_ids", "token", "int64", default=0, feature=IMAGES)
# See prefixes.py.
PREFIX_LENGTHS = Column("prefix_lengths", "segment", "int32", default=0, feature=SHARED_PREFIXES)
PREFIX_PARENTS = Column("prefix_parents", "segment", "int32", default=0, feature=SHARED_PREFIXES)

# In the order in which shards hold them
COLUMNS = [
    INPUT_IDS,
    DOC_IDS,
    DOC_OFFSETS,
    LOSS_MASK,
    DESIRABLE,
    LOSS_WEIGHTS,
    IMAGE_IDS,
    PREFIX_LENGTHS,
    PREFIX_PARENTS,
]


# A kept column gets the first of these that holds all its values.
KEPT_DTYPES = ("bool", "int64", "float32")
# A batch also has these, which no shard holds: the label of no target, and a mix's column.
IGNORE, SOURCE_IDS = -100, "source_ids"
RESERVED_NAMES = ("cu_seqlens", SOURCE_IDS, *(column.name for column in COLUMNS))


def dataset_columns(
    labelled: bool, kept: tuple[Column, ...] = (), features: Container[str] = ()
) -> tuple[Column, ...]:
    """Those that a dataset's shards may have."""
    own = (column for column in COLUMNS if column.feature is None or column.feature in features)
    return (*(column for column in own if labelled or column != DESIRABLE), *kept)


def wider(first: str, second: str | None) -> str:
    """The type that holds the values of both: bool and int64 give int64."""
    return first if second in (None, first) else max(first, str(second), key=KEPT_DTYPES.index)
