"""Records that say of themselves that they are not to be trained."""

from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.readers.base import Unreadable
from packprep.pipeline.shapes.fields import getter, is_empty
from packprep.pipeline.shapes.marks import read_switch


def find_switched_off(records: list[Any], marks: list[str]) -> dict[int, str]:
    """The column that says so, by index. A mark other than 0 or 1 makes its record unreadable."""
    found = {}
    for column in marks:
        for index, value in enumerate(map(getter(column), records)):
            try:
                if not is_empty(value) and not read_switch(value, column):
                    found[index] = column
            except RecordError as error:
                records[index] = Unreadable(str(error))
    return found
