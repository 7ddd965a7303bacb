"""What is stored of each token and each segment. All other code loops over this table.

    input_ids   [a b c] [d e]     per token
    loss_mask   [0 1 1] [0 1]     per token
    doc_ids     [  7  ] [ 2 ]     per segment

To add a column, list it in `COLUMNS` and let a kind of document supply its values. A user adds
one to a single dataset with `--keep-column`.
"""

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


# Unlike a pad token, id 0 is in every embedding table.
INPUT_IDS = Column("input_ids", "token", "uint32", padding=0)
DOC_IDS = Column("doc_ids", "segment", "int64", padding=-1)
DOC_OFFSETS = Column("doc_offsets", "segment", "int64", padding=-1)
LOSS_MASK = Column("loss_mask", "token", "bool", default=True)
DESIRABLE = Column("desirable", "segment", "bool")

# In the order in which shards hold them
COLUMNS = [INPUT_IDS, DOC_IDS, DOC_OFFSETS, LOSS_MASK, DESIRABLE]


# A kept column gets the first of these that holds all its values.
KEPT_DTYPES = ("bool", "int64", "float32")
RESERVED_NAMES = ("cu_seqlens", *(column.name for column in COLUMNS))


def dataset_columns(labelled: bool, kept: tuple[Column, ...] = ()) -> tuple[Column, ...]:
    """Those that a dataset's shards may have."""
    return (*(column for column in COLUMNS if labelled or column != DESIRABLE), *kept)


def wider(first: str, second: str | None) -> str:
    """The type that holds the values of both: bool and int64 give int64."""
    return first if second in (None, first) else max(first, str(second), key=KEPT_DTYPES.index)
