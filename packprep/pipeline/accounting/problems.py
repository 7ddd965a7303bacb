"""What would make a record lose content or train wrongly. A strict build stops at any of them.

Tasks only list the problems of their records. The build stops once all input is encoded, so that
one message has every cause: see stages/stop.py.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from packprep.pipeline.accounting.notices import BAD_RECORD, TOO_LONG
from packprep.pipeline.options import Options


@dataclass(frozen=True)
class Problem:
    what: str
    # The choices that settle it, as a sentence without its full stop
    fix: str = ""
    # The same for a column that only some of the records have, if that needs other flags
    fix_if_sparse: str = ""
    # The record is sound, but could be meant in two ways. Skipping it would settle nothing.
    ambiguous: bool = False


# The indexes of the records of a batch that have each
Problems = dict[Problem, list[int]]


def may_stop(found: Iterable[str], options: Options) -> list[str]:
    """Those of a ledger's `problems` that the options do not allow."""
    stops = {BAD_RECORD: options.on_bad_record == "error", TOO_LONG: options.stops_at_long_records}
    return [what for what in found if stops.get(what, options.strict)]
