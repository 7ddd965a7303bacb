"""Records that say of themselves that they are not to be trained."""

from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.options import fold
from packprep.pipeline.readers.base import Unreadable
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.shapes.fields import below, getter, is_empty
from packprep.pipeline.shapes.marks import read_switch


def find_switched_off(records: list[Any], shape: Shape, keys: set[Any]) -> set[int]:
    """Their indexes. A record with another mark than 0 or 1 is made unreadable, in place."""
    found = set()
    for column in (name for name in shape.marks if any(below([fold(name)], key) for key in keys)):
        for index, value in enumerate(map(getter(column), records)):
            try:
                if not is_empty(value) and not read_switch(value, column):
                    found.add(index)
            except RecordError as error:
                records[index] = Unreadable(str(error))
    return found
