"""Decides whether the dataset that is already in the output is the one that a build asks for."""

from dataclasses import replace
from typing import Any

from packprep.errors import PackprepError
from packprep.formats.manifest import Manifest
from packprep.pipeline.accounting.notices import TOO_LONG, TYPED_CONTROLS
from packprep.pipeline.kinds.formatted import LEAST_SHARE
from packprep.pipeline.runtime.work import fingerprint
from packprep.pipeline.stages.run import Run
from packprep.storage.paths import Location

# Releases 0.1 and 0.2 recorded a loss only as a warning. Those that they stored hold one of these.
_OLD_LOSSES = (
    "dropped by the template",
    "was not read",
    "where an answer should be",
    "no end-of-turn token",
    "outside the template's generation tags",
)


def require_same(old: Manifest, asked: dict[str, Any], run: Run, folder: Location) -> None:
    """`asked` has the manifest's entries that are known before any work is done."""
    stored = vars(old) | {
        "inputs": [replace(entry, records=0) for entry in old.inputs],
        "options": _with_equivalents(old, asked["options"]),
    }
    # Compared as JSON, since 0 == False, and a template may tell them apart.
    differing = (name for name in asked if fingerprint(asked[name]) != fingerprint(stored[name]))
    if changed := [name.replace("_", " ") for name in differing]:
        raise PackprepError(
            f"{folder} already holds a dataset, which differs in its "
            f"{' and '.join(changed)}. Pass --overwrite to replace it, or use another folder."
        )
    if flags := _flags_that_accept(old, run):
        raise PackprepError(
            f"{folder} already holds a dataset of this input, but packprep {old.packprep_version} "
            "built it with a warning of a loss or a doubt that is no longer passed over. Pass "
            f"{' '.join(flags)} to keep it as it is, or --overwrite to build it again."
        )


def _with_equivalents(old: Manifest, asked: dict[str, Any]) -> dict[str, Any]:
    """The dataset's options, spelled as they are asked for where that means the same rows."""
    options = dict(old.options)
    # By default 0.1 and 0.2 warned where a build now stops, and dropped long records.
    options.setdefault("strict", asked["strict"])
    if (options["overflow"], asked["overflow"]) == (None, "drop") and not old.stats.documents.split:
        options["overflow"] = "drop"
    if "automatic_seq_len" not in asked:
        options.pop("automatic_seq_len", None)
    elif "automatic_seq_len" in options:
        options["seq_len"] = asked["seq_len"]
    return dict(sorted(options.items()))


def _flags_that_accept(old: Manifest, run: Run) -> list[str]:
    """The flags without which a build would stop at what the dataset has lost."""
    options, flags = run.prepared.recipe.options, []
    inherited = [manifest.stats for manifest in run.prepared.earlier]
    if options.strict and "strict" not in old.options:
        notes = set(old.stats.notes).difference(*(stats.notes for stats in inherited))
        if run.doubts or any(loss in note for note in notes for loss in _OLD_LOSSES):
            flags.append("--no-strict")
        elif options.special_tokens is None and _may_be_formatted(old, notes):
            flags.append("--special-tokens text")
    lost_before = sum(stats.drop_reasons.get(TOO_LONG, 0) for stats in inherited)
    if options.stops_at_long_records and old.stats.drop_reasons.get(TOO_LONG, 0) > lost_before:
        flags.append("--overflow drop")
    return flags


def _may_be_formatted(old: Manifest, notes: set[str]) -> bool:
    typed = old.stats.notes[TYPED_CONTROLS] if TYPED_CONTROLS in notes else 0
    return typed >= LEAST_SHARE * old.stats.documents.read
