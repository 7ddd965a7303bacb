"""Why a setting that several trainers have cannot be honoured with packed rows."""

from collections.abc import Iterable

from packprep.errors import UsageError

PACKED = "The rows are packed already."
NEFTUNE = "Its noise would shrink with the whole batch's length."
CUTS_ROWS = "It would cut the boundaries apart."


def refuse_settings(trainer: str, found: Iterable[tuple[str, str]]) -> None:
    """Each is a setting that was given, and why it cannot be honoured."""
    if reasons := [f"{name}: {why}" for name, why in found]:
        raise UsageError(
            f"With packed datasets, {trainer} must do without these settings. {' '.join(reasons)}"
        )
